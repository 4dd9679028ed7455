"""An adapter trains on as an adapter."""

import pytest
import torch
from safetensors.torch import load_file

import refzoo
from helpers import edit_json, edit_safetensors, nmse, outputs
from refzoo import RefzooError
from training_data import CHATS, DECISIONS, write_lines

pytestmark = pytest.mark.filterwarnings("ignore:the score bias")
FIRST = {"max_steps": 2, "lr": 0.02, "rank": 3, "alpha": 5, "adapter_only": True}
AGAIN = {"max_steps": 1, "adapter_only": True}
LABELLED = [{"text": text, "label": label} for text, label in zip("abcd", ["up", "down"] * 2, strict=True)]
WEIGHTS = "adapter_model.safetensors"
QUERY = "base_model.model.model.layers.0.self_attn.q_proj"


@pytest.fixture(scope="module")
def first(tiny, tmp_path_factory):
    output = tmp_path_factory.mktemp("first") / "lora"
    refzoo.finetune(tiny("qwen3"), CHATS, output, targets="q_proj", **FIRST)
    return output


@pytest.mark.parametrize(
    ("base", "name", "rows", "options", "packed"),
    [
        (("llama",), "lora.gguf", CHATS, {}, False),
        (("qwen3_moe",), "lora", CHATS, {"targets": ["q_proj", "up_proj"]}, False),
        (("qwen3",), "lora", LABELLED, {"task": "classification"}, False),
        (("decision2",), "lora", DECISIONS[:1], {}, False),
        pytest.param(("qwen3", "q8_0"), "lora.gguf", CHATS, {}, True, marks=pytest.mark.oracle),
    ],
)
def test_a_run_starts_at_the_adapter_and_names_its_base(tiny, tmp_path, base, name, rows, options, packed):
    refzoo.finetune(tiny(*base), rows, tmp_path / name, **FIRST, **options)
    adapter = refzoo.load(tmp_path / name, packed=packed)
    before = outputs(adapter)
    still = refzoo.finetune(adapter, rows, tmp_path / f"still-{name}", lr=1e-20, head_lr=1e-20, **AGAIN)
    assert (still.recipe["rank"], still.recipe["alpha"]) == (3, 5)
    assert nmse(outputs(refzoo.load(still.output, packed=packed)), before) < 1e-12
    assert torch.equal(outputs(adapter), before)

    moved = refzoo.finetune(tmp_path / name, rows, tmp_path / name, lr=0.02, packed=packed, **AGAIN)
    assert moved.first_epoch_loss == pytest.approx(still.first_epoch_loss, rel=1e-6)
    assert moved.export["largest_probability_change"] < 1e-5
    reloaded = refzoo.load(moved.output, packed=packed)
    assert reloaded.base == adapter.base
    assert nmse(outputs(reloaded), before) > 1e-6


def test_the_command_trains_the_adapters_own_factors(first, tmp_path, cli):
    rows = write_lines(tmp_path / "rows.jsonl", CHATS)
    assert cli("finetune", first, rows, "-o", tmp_path / "next", "--adapter-only", "--max-steps", 1).status == 0
    before, after = load_file(first / WEIGHTS), load_file(tmp_path / "next" / WEIGHTS)
    assert before.keys() == after.keys()
    assert all(0 < (after[name] - before[name]).abs().max() < 3e-4 for name in before)  # one step at a rate of 2e-4


def test_a_checkpoint_belongs_to_one_adapter(first, tmp_path, monkeypatch):
    other = refzoo.finetune(first, CHATS, tmp_path / "other", **AGAIN).output
    with monkeypatch.context() as patched:
        patched.setattr("refzoo.training.finetuning.export", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            refzoo.finetune(first, CHATS, tmp_path / "out", **AGAIN)
    with pytest.warns(UserWarning, match="a run with another model"):
        assert refzoo.finetune(other, CHATS, tmp_path / "out", **AGAIN).resumed_at == 0
    assert refzoo.finetune(first, CHATS, tmp_path / "out", rank=3, alpha=5, **AGAIN).resumed_at == 1


@pytest.mark.parametrize("setting", [{"rank": 16}, {"alpha": 6}, {"targets": "v_proj"}])
def test_a_setting_that_contradicts_the_adapter_is_refused(first, tmp_path, setting):
    with pytest.raises(RefzooError, match=f"leave out {next(iter(setting))}"):
        refzoo.finetune(first, CHATS, tmp_path / "out", **AGAIN, **setting)


def test_what_cannot_train_on_exactly_is_refused(tiny, tmp_path):
    def refused(cause):
        with pytest.raises(RefzooError, match=cause):
            refzoo.finetune(root, CHATS, tmp_path / "out", **AGAIN)

    def put(tensors):
        edit_safetensors(root / WEIGHTS, lambda stored: stored.update(tensors))

    root = tmp_path / "lora"
    refzoo.finetune(tiny("qwen3_moe"), CHATS[:1], root, **FIRST)
    stored = load_file(root / WEIGHTS)
    stack = next(name for name in stored if name.endswith("experts.base_layer.lora_B.weight"))
    put({stack: torch.ones_like(stored[stack])})
    refused("shares one factor between .*gate_proj.* and .*up_proj")
    put(stored)
    edit_json(root / "adapter_config.json", alpha_pattern={"gate_up_proj": 10, "q_proj": 7})
    refused("one rank and one alpha")
    put({"base_model.model.model.norm.weight": torch.ones(stored[f"{QUERY}.lora_A.weight"].shape[1])})
    refused("replaces model.norm.weight")
