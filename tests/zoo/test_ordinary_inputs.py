"""Inputs that other programs make, and forms that the manual of a release shows."""

import shutil
from dataclasses import dataclass, replace

import gguf
import numpy as np
import pydantic
import pytest

import refzoo
from helpers import edit_json
from refzoo.plots.probing import reading
from refzoo.tiny_models import random_model, tiny_config, tiny_model


class Reply(pydantic.BaseModel):
    role: str
    content: str


@dataclass
class Turn:
    role: str
    content: str


@pytest.mark.parametrize("kind", [Reply, Turn])
def test_a_message_may_be_a_record(kind):
    model = tiny_model("llama")
    assert model.chat([kind(role="user", content="Hi")], 1) == model.chat("Hi", 1)


def test_int32_samples_are_scaled():
    assert np.array_equal(refzoo.read_audio(np.full(800, 2**30, np.int32)), np.full(800, 0.5))


def test_sentencepiece_without_an_end_id_ends_at_the_third_token(tmp_path):
    writer = gguf.GGUFWriter(tmp_path / "m.gguf", "llama")
    writer.add_tokenizer_model("llama")
    writer.add_token_list(["<unk>", "<s>", "<stop>", "a"])
    writer.add_token_scores([0.0] * 4)
    writer.add_token_types([2, 3, 3, 1])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    assert refzoo.load_tokenizer(tmp_path / "m.gguf").end_ids == (2,)


def test_a_tag_that_fits_several_files_takes_the_first(tiny, tmp_path):
    for name in "ab":
        shutil.copy(tiny("qwen3", "q8_0"), tmp_path / f"{name}-Q8_0.gguf")
    with pytest.warns(UserWarning, match=r"a-Q8_0\.gguf is used"):
        assert refzoo.inspect(f"{tmp_path}:Q8_0")["source"].endswith("a-Q8_0.gguf")


@pytest.mark.filterwarnings("ignore:.*is ignored")
@pytest.mark.parametrize(
    ("architecture", "keys"), [("mistral", {"use_sliding_window": False}), ("qwen3_5", {"sliding_window": 8})]
)
def test_a_window_key_without_effect_changes_nothing(folder, architecture, keys):
    root = folder(architecture)
    before = refzoo.load_config(root)
    edit_json(root / "config.json", **keys)
    assert refzoo.load_config(root) == before


def test_yarns_extrapolation_factor_is_ignored(folder):
    root = folder("qwen3")
    yarn = {"rope_type": "yarn", "factor": 4.0, "extrapolation_factor": 0.5, "rope_theta": 1e6}
    edit_json(root / "config.json", rope_scaling=yarn)
    with pytest.warns(UserWarning, match="extrapolation_factor"):
        assert refzoo.load_config(root).rope.yarn.factor == 4


def test_a_plot_reads_a_rerankers_bare_text():
    assert "".join(reading(tiny_model("reranker"), "It is").tokens) == "It is"


def test_classify_numbers_labels_of_one_name(cli, tmp_path):
    model = random_model(replace(tiny_config("classifier"), labels=("a", "a")), 0).save(tmp_path / "m.gguf")
    (tmp_path / "texts.txt").write_text("It is\n")
    assert '"1: a"' in cli("classify", model, tmp_path / "texts.txt").out


@pytest.mark.filterwarnings("ignore")
def test_a_run_without_lora_shows_no_rank(tmp_path):
    rows = [{"text": text, "label": text} for text in "ab"]
    run = refzoo.finetune(tiny_model("qwen3"), rows, tmp_path / "out", "head", "classification", epochs=1)
    assert "rank 16" not in str(run)
