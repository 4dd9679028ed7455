"""Adapters as Unsloth writes them, and the options that meet a model which is already loaded."""

import json
import pickle
import shutil

import pytest
import torch
from safetensors.torch import load_file

import refzoo
from helpers import FIXTURES, close, edit_json, needs_fixtures, outputs
from refzoo import RefzooError

pytestmark = pytest.mark.filterwarnings("ignore")
LAYOUTS = FIXTURES / "real-layouts"
ROWS = [{"text": "It is what you have."}]


def check_logits(layout, adapter):
    expected = load_file(layout / "expected.safetensors")
    logits = refzoo.load(adapter, base=layout / "base").logits(expected["ids"].flatten().tolist())
    close(logits, expected["logits"].view(logits.shape))


@needs_fixtures
@pytest.mark.parametrize("name", ["adapter-unsloth-studio", "adapter-experts-unsloth-marked"])
def test_unsloths_adapters(name):
    check_logits(LAYOUTS / name, LAYOUTS / name / "lora")


@needs_fixtures
@pytest.mark.parametrize("is_nested", [False, True])
def test_unsloths_experts_need_a_marker(tmp_path, is_nested):
    layout = LAYOUTS / "adapter-experts-unsloth-unmarked"
    with pytest.raises(RefzooError, match=r"lora_B_layout.*grouped_by_expert"):
        refzoo.load(layout / "lora", base=layout / "base")
    adapter = shutil.copytree(layout / "lora", tmp_path / "lora", copy_function=shutil.copyfile)
    marker = {"lora_B_layout": "grouped_by_expert"}
    mapping = json.loads((adapter / "adapter_config.json").read_text())["auto_mapping"]
    edit_json(adapter / "adapter_config.json", **({"auto_mapping": mapping | marker} if is_nested else marker))
    check_logits(layout, adapter)


@pytest.mark.parametrize("packed", [False, True])
def test_a_model_from_a_lora_gguf_is_pickled(tiny, tmp_path, packed):
    refzoo.finetune(tiny("qwen3", "q8_0"), ROWS, tmp_path / "lora.gguf", adapter_only=True, max_steps=1)
    model = refzoo.load(tmp_path / "lora.gguf", packed=packed)
    assert torch.equal(outputs(pickle.loads(pickle.dumps(model))), outputs(model))


def test_packed_is_refused_for_a_model_that_was_loaded_dense(tiny, tmp_path):
    with pytest.raises(RefzooError, match="give packed to"):
        refzoo.evaluate(refzoo.load(tiny("qwen3", "q8_0")), ROWS, packed=True)
    packed = refzoo.load(tiny("qwen3", "q8_0"), packed=True)
    assert refzoo.finetune(packed, ROWS, tmp_path / "out", max_steps=1).steps == 1


def test_the_encoder_is_not_left_out_of_a_loaded_model(tiny, tmp_path):
    with pytest.raises(RefzooError, match="already loaded"):
        refzoo.golden(refzoo.load(tiny("qwen3")), tmp_path / "golden", prompt="It", encoder=False)
