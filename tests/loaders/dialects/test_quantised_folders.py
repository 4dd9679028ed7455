"""Qwen's FP8 folders are read, and other quantised folders are refused by name."""

import re

import pytest
import torch

import refzoo
from helpers import close, edit_json, edit_safetensors

# The tiny models' sizes are no multiples of these, so that the last blocks are partial.
ROWS, COLUMNS = 48, 80
FP8 = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [ROWS, COLUMNS]}
NAME = "model.layers.0.mlp.up_proj.weight"
PARTS = ("gate", "up")


def quantise(weight):
    """The codes, the scales, and the values that they stand for."""
    *stack, height, width = weight.shape
    scales = torch.rand(*stack, -(-height // ROWS), -(-width // COLUMNS)) / 100 + 0.01
    spread = scales[..., torch.arange(height) // ROWS, :][..., torch.arange(width) // COLUMNS]
    codes = (weight / spread).to(torch.float8_e4m3fn)
    return codes, scales, codes.float() * spread


def as_fp8(root):
    """Gives the values of each weight that was quantised."""
    expected = {}

    def change(tensors):
        for name in [name for name in tensors if re.search(r"_proj\w*(\.weight)?$", name)]:
            tensors[name], tensors[f"{name}_scale_inv"], expected[name] = quantise(tensors[name])

    edit_safetensors(root / "model.safetensors", change)
    edit_json(root / "config.json", quantization_config=FP8)
    return expected


@pytest.mark.parametrize("family", ["qwen3", "qwen3_5_moe"])
def test_fp8_weights_are_multiplied_by_their_blocks_scales(family, folder, tmp_path):
    root = folder(family)
    expected = as_fp8(root)
    model = refzoo.load(root)
    for weights in (model.module.state_dict(), refzoo.load_state_dict(model.save(tmp_path / "copy"))):
        close({name: weights[name] for name in expected}, expected, 0)
    with pytest.raises(refzoo.RefzooError, match="leave out packed"):
        refzoo.load(root, packed=True)


def test_fp8_experts_in_a_stack(folder):
    root = folder("qwen3_moe")

    def stack(tensors):
        names = [f"model.layers.1.mlp.experts.{expert}.{part}_proj.weight" for expert in range(5) for part in PARTS]
        joined = torch.cat([tensors.pop(name) for name in names])
        tensors["model.layers.1.mlp.experts.gate_up_proj"] = joined.view(5, 128, 256)

    edit_safetensors(root / "model.safetensors", stack)
    stacked = as_fp8(root)["model.layers.1.mlp.experts.gate_up_proj"]
    close(refzoo.load_state_dict(root)["model.layers.1.mlp.experts.3.up_proj.weight"], stacked[3, 64:], 0)


def test_an_fp8_weight_needs_its_scales(folder):
    root = folder("qwen3")
    as_fp8(root)
    edit_safetensors(root / "model.safetensors", lambda tensors: tensors.pop(f"{NAME}_scale_inv"))
    with pytest.raises(refzoo.RefzooError, match=f"{NAME} is FP8, and needs"):
        refzoo.load(root)


@pytest.mark.parametrize(
    ("ending", "keys", "method"),
    [
        ("unsloth-bnb-4bit", {"quantization_config": {"quant_method": "bitsandbytes"}}, "bitsandbytes"),
        ("bnb-8bit", {"quantization_config": {"load_in_8bit": True}}, "bitsandbytes"),
        ("MLX-4bit", {"quantization": {"group_size": 64, "bits": 4}}, "MLX"),
        ("4bit-DWQ", {"quantization": {"bits": 4}, "quantization_config": {"bits": 4}}, "MLX"),
        ("GPTQ-Int4", {"quantization_config": {"quant_method": "gptq"}}, "GPTQ"),
        ("AWQ", {"quantization_config": {"quant_method": "awq"}}, "AWQ"),
    ],
)
def test_another_method_is_refused_with_its_name_and_its_base(ending, keys, method, folder, tmp_path):
    root = folder("qwen3").rename(tmp_path / f"Qwen3-8B-{ending}")
    edit_json(root / "config.json", **keys)
    with pytest.raises(refzoo.RefzooError, match=rf"quantised with {method},.*base model.*\(Qwen3-8B\)"):
        refzoo.load(root)
