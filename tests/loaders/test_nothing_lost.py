"""A save destroys nothing that its model does not hold, and what it writes is the model that ran."""

import json
import shutil

import pytest
import torch

import refzoo
from helpers import JFK, edit_json, edit_safetensors, outputs
from refzoo import RefzooError
from refzoo.goldens.record.stored_golden import read_golden
from refzoo.ops import LongRope, RopeConfig

pytestmark = pytest.mark.filterwarnings("ignore")
ROWS = [{"prompt": f"Code {letter}:", "completion": f" {digit}"} for letter, digit in zip("abcd", "7319", strict=True)]


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def never(line):
    raise AssertionError("a step was taken")


@pytest.mark.parametrize("name", ["model.visual.pos_embed.weight", "mtp.fc.weight"])
def test_a_part_that_is_not_run_stays(tiny, tmp_path, name):
    folder = shutil.copytree(tiny("qwen3_5"), tmp_path / "model")
    edit_safetensors(folder / "model.safetensors", lambda tensors: tensors.update({name: torch.ones(4, 4)}))
    (tmp_path / "link").symlink_to(folder)
    before = contents(folder)
    for model in (refzoo.load(folder), refzoo.tiny_model("llama")):
        with pytest.raises(RefzooError, match=r"would destroy.*(vision|multi-token)"):
            model.save(tmp_path / "link")
    with pytest.raises(RefzooError, match="would destroy"):
        refzoo.finetune(folder, ROWS, folder / ".." / "model", callback=never)
    assert contents(folder) == before


@pytest.mark.parametrize(
    ("architecture", "name", "options"),
    [
        ("qwen3", "model", {"task": "embedding"}),
        ("qwen3", "model.gguf", {"task": "embedding"}),
        ("embedder", "model", {"task": "text"}),
        ("cohere_asr", "model", {"encoder": False}),
    ],
)
def test_a_part_of_a_model_does_not_replace_the_whole(tmp_path, architecture, name, options):
    path = refzoo.tiny(architecture, tmp_path / name)
    before = contents(tmp_path)
    with pytest.raises(RefzooError):
        refzoo.load(path, **options).save(path)
    assert contents(tmp_path) == before


def test_an_embedder_whose_pooling_refzoo_lacks_keeps_it(tiny, tmp_path):
    folder = shutil.copytree(tiny("embedder"), tmp_path / "model")
    edit_json(folder / "1_Pooling/config.json", pooling_mode="max")
    with pytest.raises(RefzooError, match="only a part of this checkpoint"):
        refzoo.load(folder, task="text").save(folder)


def test_a_reranker_replaces_its_own_export_but_not_a_language_head(tmp_path):
    language = refzoo.tiny_model("qwen3", tie_word_embeddings=False)
    language.tokenizer = refzoo.tiny_model("reranker").tokenizer
    reranker = refzoo.load(language.save(tmp_path / "base"), task="rerank")
    folder = refzoo.load(reranker.save(tmp_path / "out")).save(tmp_path / "out")
    assert torch.equal(outputs(refzoo.load(folder)), outputs(reranker))
    shutil.copy(tmp_path / "base/model.safetensors", folder)
    with pytest.raises(RefzooError, match="language head"):
        reranker.save(folder)


@pytest.mark.parametrize(("base", "adapter"), [("base.gguf", "lora.gguf"), ("base", "lora")])
def test_an_adapter_moves_with_its_base_and_notices_another(tmp_path, base, adapter):
    refzoo.tiny("qwen3", tmp_path / "old/models" / base)
    refzoo.finetune(tmp_path / "old/models" / base, ROWS, tmp_path / "old" / adapter, adapter_only=True, max_steps=2)
    expected = outputs(refzoo.load(tmp_path / "old" / adapter))
    shutil.copytree(tmp_path / "old", tmp_path / "new")
    shutil.rmtree(tmp_path / "old")
    base, adapter = tmp_path / "new/models" / base, tmp_path / "new" / adapter
    model = refzoo.load(adapter)
    assert torch.equal(outputs(model), expected)

    with pytest.raises(RefzooError, match="the adapter's base"):
        model.save(base)
    refzoo.load(model.save(tmp_path / "merged")).save(base)
    with pytest.raises(RefzooError, match="changed since the adapter was trained"):
        refzoo.load(adapter)
    assert not torch.equal(outputs(refzoo.load(adapter, base=base)), expected)


def test_an_adapter_of_a_changed_model_is_refused_before_the_first_step(tiny, tmp_path):
    model = refzoo.load(tiny("qwen3"))
    model.module.model.norm.weight.data *= 2
    with pytest.raises(RefzooError, match=r"model\.norm\.weight has other values"):
        refzoo.finetune(model, ROWS, tmp_path / "lora", adapter_only=True, callback=never)


def test_a_type_that_rounds_an_adapter_away_is_refused_for_one_that_keeps_it(tiny, tmp_path):
    base = tiny("qwen3", "q4_0")
    refzoo.finetune(base, ROWS, tmp_path / "lora.gguf", adapter_only=True, epochs=10)
    model = refzoo.load(tmp_path / "lora.gguf")
    with pytest.raises(RefzooError, match="Q4_0 would round away") as refusal:
        model.save(tmp_path / "merged.gguf", "q4_0")
    assert not (tmp_path / "merged.gguf").exists()
    merged = model.save(tmp_path / "merged.gguf", str(refusal.value).split("write ")[1].split(",")[0])
    before, trained, after = (refzoo.evaluate(one, ROWS).loss for one in (base, model, merged))
    assert before - after > 0.8 * (before - trained) > 0


def test_a_run_whose_export_is_refused_takes_no_step_again(tiny, tmp_path):
    arguments = (tiny("qwen3", "bf16"), ROWS, tmp_path / "tuned.gguf")
    with pytest.raises(RefzooError, match=r"BF16 would round away.*checkpoint"):
        refzoo.finetune(*arguments, quant="bf16", max_steps=2, lr=1e-6)
    assert refzoo.finetune(*arguments, max_steps=2, lr=1e-6, callback=never).resumed_at == 2


@pytest.mark.parametrize("name", ["copy", "copy.gguf"])
def test_the_long_factors_are_saved(tmp_path, name):
    half = refzoo.tiny_config("llama").head_dim // 2
    rope = RopeConfig(longrope=LongRope((1.0,) * half, (8.0,) * half, 256))
    base = refzoo.tiny_model("llama", rope=rope, max_position_embeddings=4096).save(tmp_path / "base")
    long = refzoo.load(base, context=4096)
    copy = long.save(tmp_path / name)
    torch.testing.assert_close(outputs(refzoo.load(copy)), outputs(long))
    refzoo.load(copy, context=256).save(copy)
    torch.testing.assert_close(outputs(refzoo.load(copy)), outputs(refzoo.load(base)))


def test_an_edit_that_no_file_holds_is_refused(tmp_path):
    model = refzoo.tiny_model("qwen3")
    model.module.model.norm.eps = 0.5
    with pytest.raises(RefzooError, match=r"model\.norm\.eps"):
        model.save(tmp_path / "out")
    with pytest.raises(RefzooError, match=r"model\.norm\.eps"):
        refzoo.finetune(model, ROWS, tmp_path / "out", callback=never)


def test_no_written_file_names_a_folder_of_the_user(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "alice"))
    base = refzoo.tiny("qwen3", tmp_path / "alice/client/base")
    out = tmp_path / "out"
    refzoo.finetune(base, ROWS, out / "tuned.gguf", max_steps=1)
    for name in ("lora", "lora.gguf"):
        refzoo.finetune(base, ROWS, out / name, max_steps=1, adapter_only=True)
        assert refzoo.load(out / name).base.source == str(base)
    golden = refzoo.golden(out / "lora", out / "golden.safetensors", prompt="It", patterns="lm_head", steps=0)
    assert refzoo.compare(golden, golden).method == "replay"
    for path, content in contents(out).items():
        assert not any(word.encode() in content for word in ("alice", "client/", tmp_path.name)), path


@pytest.mark.parametrize("base", ["/home/alice/base.gguf", r"C:\Users\alice\base.gguf"])
@pytest.mark.parametrize("name", ["copy", "copy.gguf"])
def test_an_older_export_loses_its_path_and_its_rows(tmp_path, base, name):
    old = refzoo.tiny("qwen3", tmp_path / "old")
    metadata = {"training": json.dumps({"base": base, "seed": 3}), "trained_rows": ["0123abcd"]}
    edit_json(old / "config.json", refzoo={"format_version": 1, "metadata": metadata})
    copy = refzoo.load(refzoo.load(old).save(tmp_path / name))
    assert json.loads(copy.metadata["training"]) == {"base": "base.gguf", "seed": 3}
    assert "trained_rows" not in copy.metadata


def test_a_golden_moves_with_its_model_and_has_only_the_name_of_its_clip(tmp_path):
    model = refzoo.tiny("cohere_asr", tmp_path / "old/models/speech.gguf")
    clip = shutil.copy(JFK, tmp_path)
    refzoo.golden(model, tmp_path / "old/goldens/one.safetensors", audio=clip, patterns="proj_out", steps=0)
    golden = (tmp_path / "old").rename(tmp_path / "new") / "goldens/one.safetensors"
    assert tmp_path.name.encode() not in golden.read_bytes()
    assert read_golden(golden).open_model(None).source == str(tmp_path / "new/models/speech.gguf")


def test_a_merged_lora_is_not_rounded_away_in_a_second_step(tiny, tmp_path):
    merged = refzoo.finetune(tiny("qwen3", "q4_0"), [{"text": "It is"}], tmp_path / "merged", max_steps=1).output
    with pytest.raises(refzoo.RefzooError, match="would undo most of the LoRA"):
        refzoo.load(merged).save(tmp_path / "small.gguf", "q4_0")
    assert refzoo.load(merged).save(tmp_path / "fine.gguf", "q8_0").exists()
