"""Describing, training and measuring a model whose source is an adapter."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import refzoo
from helpers import JFK, REQUEST, edit_json, nmse, outputs
from refzoo.tasks.registry import with_decision_head
from refzoo.training import loop
from training_data import CHATS, DECISIONS, write_lines

pytestmark = pytest.mark.filterwarnings("ignore:the score bias", "ignore:upstream llama.cpp")


def write_adapter(root, base, ending="_proj.weight"):
    """A peft folder that names no base."""
    generator = torch.Generator().manual_seed(0)
    factors = {}
    for name, weight in refzoo.load_state_dict(base).items():
        if name.endswith(ending):
            path = f"base_model.model.{name.removesuffix('.weight')}"
            factors[f"{path}.lora_A.weight"] = torch.randn(2, weight.shape[1], generator=generator) / 20
            factors[f"{path}.lora_B.weight"] = torch.randn(weight.shape[0], 2, generator=generator) / 20
    root.mkdir(exist_ok=True)
    save_file(factors, root / "adapter_model.safetensors")
    (root / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": 2, "lora_alpha": 4}))
    return root


@pytest.fixture(scope="module")
def adapter(tiny, tmp_path_factory):
    return write_adapter(tmp_path_factory.mktemp("adapter"), tiny("qwen3_5"))


@pytest.fixture(scope="module")
def package(adapter, tmp_path_factory):
    root = refzoo.tiny("decision2", tmp_path_factory.mktemp("package"), backbone="qwen3_5")
    shutil.rmtree(root / "backbone")
    shutil.copytree(adapter, root / "adapter")
    files = {"config": "adapter/adapter_config.json", "weights": ["adapter/adapter_model.safetensors"]}
    edit_json(root / "config.json", adapter=files, backbone={"repository": "/no/such/base"})
    edit_json(root / "decision_config.json", checkpoint_format="peft-lora/1")
    return root


@pytest.mark.parametrize("quant", [None, "q8_0"])
def test_inspect_describes_an_adapter_on_its_base(adapter, tiny, quant):
    base = tiny("qwen3_5", quant)
    summary = refzoo.inspect(adapter, base=base)
    whole = refzoo.inspect(base)
    factors = load_file(adapter / "adapter_model.safetensors").values()
    assert summary.base == {"source": str(base), "revision": None}
    assert str(base) in str(summary)
    assert "base" not in whole
    for key in ("refusal", "architecture", "parameters", "tokenizer", "config"):
        assert summary[key] == whole[key]
    assert summary.tensor_count == len(factors)
    assert summary.memory == whole.memory | {"packed": whole.memory["packed"] + sum(each.nbytes for each in factors)}


def test_inspect_lists_a_packages_adapter_and_head(package, tiny):
    summary = refzoo.inspect(package, tensors=True, base=tiny("qwen3_5"))
    names = [name for file in package.rglob("*.safetensors") for name in load_file(file)]
    assert sorted(tensor["name"] for tensor in summary.tensors) == sorted(names)


def test_inspect_reports_a_base_that_cannot_be_opened(adapter, package):
    assert "names no base" in refzoo.inspect(adapter).refusal
    assert refzoo.inspect(adapter, metadata=True).metadata["peft_type"] == "LORA"
    assert "/no/such/base" in refzoo.inspect(package).refusal
    assert "/another/base" in refzoo.inspect(package, base="/another/base").refusal


@pytest.mark.parametrize("packed", [False, pytest.param(True, marks=pytest.mark.oracle)])
@pytest.mark.parametrize(("task", "method"), [("text", "lora"), ("decision", "head"), ("decision", "lora")])
def test_training_an_adapter_equals_training_its_merged_model(adapter, package, tiny, tmp_path, task, method, packed):
    source, rows = (adapter, CHATS) if task == "text" else (package, DECISIONS[:1])
    base = tiny("qwen3_5", "q8_0")
    merged = refzoo.load(source, base=base).save(tmp_path / "merged")
    settings = {"method": method, "epochs": 2, "lr": 1e-3}
    ours = refzoo.finetune(source, rows, tmp_path / "ours", base=base, packed=packed, **settings)
    expected = refzoo.finetune(merged, rows, tmp_path / "expected", **settings)
    assert ours.last_epoch_loss == pytest.approx(expected.last_epoch_loss, rel=1e-3)
    assert ours.export["largest_probability_change"] < 1e-4
    reloaded = outputs(refzoo.load(ours.output))
    assert nmse(reloaded, outputs(refzoo.load(expected.output))) < 1e-6 < nmse(reloaded, outputs(refzoo.load(merged)))


@pytest.mark.parametrize("packed", [False, pytest.param(True, marks=pytest.mark.oracle)])
def test_a_run_resumes_only_on_its_own_base(adapter, tiny, tmp_path, monkeypatch, packed):
    def train(base):
        return refzoo.finetune(adapter, CHATS[:1], tmp_path / "out", base=base, packed=packed, epochs=2)

    with monkeypatch.context() as patched:
        patched.setattr(loop, "schedule", lambda step, steps: 1 / (step != 2))
        patched.setattr("refzoo.training.finetuning.export", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            train(tiny("qwen3_5", "q8_0"))
    other = refzoo.tiny("qwen3_5", tmp_path / "other.gguf", seed=1, quant="q8_0")
    with pytest.warns(UserWarning, match="a run with another model"):
        assert train(other).resumed_at == 0
    assert train(tiny("qwen3_5", "q8_0")).resumed_at > 0


def test_a_new_head_keeps_where_the_backbone_came_from(adapter, tiny):
    language = refzoo.load(adapter, base=tiny("qwen3_5"))
    decider = with_decision_head(language)
    assert decider.origin.adapter is language.origin.adapter
    assert decider.base.source == str(tiny("qwen3_5"))
    backbone = [name for name in decider.module.state_dict() if not name.startswith("head.")]
    assert decider.origin.stored == {name: language.origin.stored[name] for name in backbone}


def test_each_command_passes_its_base_on(adapter, package, tiny, tmp_path, cli):
    chats = write_lines(tmp_path / "chats.jsonl", CHATS[:1])
    decisions = write_lines(tmp_path / "decisions.jsonl", DECISIONS[:1])
    for command in (
        ("decide", package, write_lines(tmp_path / "requests.jsonl", [REQUEST])),
        ("evaluate", adapter, chats),
        ("calibrate", package, decisions, "-o", tmp_path / "calibrated.gguf"),
        ("finetune", adapter, decisions, "--task", "decision", "--method", "head", "-o", tmp_path / "tuned"),
    ):
        assert "--base" in cli(*command).err
        assert cli(*command, "--base", tiny("qwen3_5")).status == 0
    speech = write_adapter(tmp_path / "speech", tiny("cohere_asr"), "q_proj.weight")
    assert cli("transcribe", speech, JFK, "--max-new-tokens", 1, "--base", tiny("cohere_asr")).status == 0


def test_compare_and_export_take_a_base_that_has_moved(adapter, tiny, tmp_path, cli):
    base = shutil.copytree(tiny("qwen3_5"), tmp_path / "base")
    golden = refzoo.golden(adapter, tmp_path / "golden", prompt="It", steps=0, patterns=["lm_head"], base=base)
    moved = base.rename(tmp_path / "moved")
    assert json.loads(cli("compare", golden, golden, "--json").out)["method"] != "replay"
    assert json.loads(cli("compare", golden, golden, "--json", "--base", moved).out)["method"] == "replay"
    assert "leave out base" in cli("export", golden, tmp_path / "out.gguf", "--base", moved).err


def test_drift_takes_a_base_for_each_model(adapter, tiny, tmp_path, cli):
    def change(other, *flags):
        rows = write_lines(tmp_path / "rows.jsonl", CHATS[:1])
        run = cli("drift", adapter, other, rows, "--json", "--base", tiny("qwen3_5"), *flags)
        return json.loads(run.out)["largest_probability_change"]

    assert change(adapter, "--other-base", tiny("qwen3_5")) == 0
    assert change(adapter, "--other-base", tiny("qwen3_5", "q8_0")) > 0
    assert change(tiny("qwen3_5")) > 0
