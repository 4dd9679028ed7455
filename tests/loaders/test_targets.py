"""Folders that hold a tokenizer alone, and paths that cannot be."""

import shutil

import pytest
import torch
from transformers import AutoTokenizer

import refzoo
from helpers import ROOT, outputs
from refzoo import RefzooError

RELEASE = ROOT / "tests/release/280491e"


@pytest.fixture
def tokenizer_alone(tiny, tmp_path):
    return shutil.copytree(tiny("qwen3"), tmp_path / "out", ignore=shutil.ignore_patterns("model*", "config*", "gen*"))


@pytest.mark.parametrize("quant", [None, "f32"])
def test_a_model_joins_its_own_tokenizer(tiny, tokenizer_alone, quant):
    model = refzoo.load(tiny("qwen3", quant))
    assert torch.equal(outputs(refzoo.load(model.save(tokenizer_alone))), outputs(model))


def test_a_model_joins_its_tokenizer_as_transformers_saved_it(tiny, tmp_path, cli):
    AutoTokenizer.from_pretrained(tiny("qwen3")).save_pretrained(tmp_path)
    assert cli("convert", tiny("qwen3"), tmp_path).status == 0
    assert refzoo.load(tmp_path).chat_ids("Hi") == refzoo.load(tiny("qwen3")).chat_ids("Hi")


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("tokenizer.json", "<|endoftext|>", "<|mine|>"),
        ("tokenizer.json", "{", "["),
        ("chat_template.jinja", "assistant", "mine"),
    ],
)
def test_another_tokenizer_is_spared(tiny, tokenizer_alone, name, old, new):
    (tokenizer_alone / "tokenizer_config.json").unlink()
    text = (tokenizer_alone / name).read_text().replace(old, new)
    (tokenizer_alone / name).write_text(text)
    with pytest.raises(RefzooError, match="not part of the one here"):
        refzoo.load(tiny("qwen3")).save(tokenizer_alone)
    assert (tokenizer_alone / name).read_text() == text


@pytest.mark.parametrize("name", ["a\0b", "a\0b.gguf", "a\0/b.gguf", "~a\0/b", "a\ud800"])
@pytest.mark.parametrize(
    "write",
    [
        refzoo.op_vectors,
        lambda path: refzoo.tiny("llama", path),
        lambda path: refzoo.load(RELEASE / "text.gguf").save(path),
        lambda path: refzoo.golden(RELEASE / "text.gguf", path, prompt="It"),
        lambda path: refzoo.export_golden(RELEASE / "text.safetensors", path),
        lambda path: refzoo.export_golden(RELEASE / "speech.safetensors", path),
        lambda path: refzoo.finetune(RELEASE / "text.gguf", [{"text": "It is"}], path, "full"),
        lambda path: refzoo.calibrate(RELEASE / "decision.gguf", [], path),
    ],
)
def test_a_target_that_no_path_can_spell_is_refused(write, name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(RefzooError, match=r"no path can hold"):
        write(name)
    assert list(tmp_path.iterdir()) == []
