"""Goldens of a model with Gated DeltaNet layers: its state, ggml's rounding, and llama.cpp run live."""

import gguf
import pytest
import torch
import transformers
from safetensors.torch import load_file

import refzoo
from helpers import FIXTURES, REQUEST, close, needs_fixtures
from ports import run_transformers
from refzoo.goldens.record.products import ggml_product
from refzoo.tiny_models import tiny_model

PROMPT = "It is what you have"
LINEAR = "model.layers.0.linear_attn"
# Three value heads share each key head, and a block of 32 columns spans two of them.
SIZES = {"linear_num_key_heads": 2, "linear_num_value_heads": 6, "linear_key_head_dim": 16, "linear_value_head_dim": 16}


@pytest.fixture(scope="module")
def model():
    return tiny_model("qwen3_5", **SIZES, hidden_size=64, intermediate_size=64)


@pytest.fixture(scope="module")
def golden(model, tmp_path_factory):
    root = tmp_path_factory.mktemp("delta")
    return refzoo.golden(model.save(root / "model"), root / "golden", prompt=PROMPT, steps=1)


def test_each_pass_records_the_state_that_it_leaves(golden):
    tensors = load_file(golden)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(golden.parent / "model")
    ids = refzoo.load_tokenizer(golden.parent / "model").encode(PROMPT)
    for prefix, fed in (("", ids), ("step.0.", [*ids, int(tensors["lm_head"][-1].argmax())])):
        cache = theirs(torch.tensor([fed]), use_cache=True).past_key_values
        close(tensors[f"{prefix}{LINEAR}.state"], cache.layers[0].recurrent_states[0].view(6, 16, 16))


def test_a_state_has_no_last_position(golden):
    key = f"{LINEAR}.state"
    state = load_file(golden)[key]
    (line,) = refzoo.compare(golden, {key: state[-1]}).tensors
    assert not line["passed"]
    assert "the shape is [16, 16]" in line["fault"]


@pytest.mark.parametrize("dtype", [torch.float32, pytest.param(torch.bfloat16, marks=pytest.mark.oracle)])
def test_transformers_passes(golden, dtype):
    theirs = transformers.AutoModelForCausalLM.from_pretrained(golden.parent / "model", dtype=dtype)
    report = refzoo.assert_matches(golden, run_transformers(theirs, golden))
    assert f"step.0.{LINEAR}.out_proj" not in report.not_compared


def test_a_decision_on_this_backbone_replays(tmp_path):
    decider = tiny_model("decision2", backbone=tiny_model("qwen3_5", **SIZES, hidden_size=64).config)
    request = {"state": "It is", "questions": dict(list(REQUEST["questions"].items())[:2])}
    golden = refzoo.golden(decider, tmp_path / "golden", request=request, patterns=["*.state", "*.out_proj", "head"])
    tensors = load_file(golden)
    assert refzoo.assert_matches(golden, tensors, model=decider).method == "replay"
    key = f"question.1.{LINEAR}.state"
    assert refzoo.compare(golden, tensors | {key: tensors[key].mT}, model=decider).first_failure == key


def test_a_products_input_is_rounded_along_the_files_columns(model, tmp_path):
    path = model.save(tmp_path / "model.gguf", "q8_0")
    loaded = refzoo.load(path)
    layer = loaded.module.get_submodule(f"{LINEAR}.out_proj")
    x = torch.randn(3, 2, 3, 16, generator=torch.Generator().manual_seed(0))  # [T, key heads, their value heads, Dv]
    tiled = x.transpose(1, 2).flatten(1).numpy()
    stored = next(tensor for tensor in gguf.GGUFReader(path).tensors if tensor.name == "blk.0.ssm_out.weight")
    rounded = gguf.dequantize(gguf.quantize(tiled, stored.tensor_type), stored.tensor_type)
    expected = rounded @ gguf.dequantize(stored.data, stored.tensor_type).T
    close(ggml_product(loaded.origin.stored)(f"{LINEAR}.out_proj", x.flatten(1), layer), torch.from_numpy(expected))


def check_live(file, tmp_path, prompt):
    report = refzoo.assert_matches(refzoo.golden(file, tmp_path / "golden", prompt=prompt, steps=2), file)
    wholes = {"model", "linear_attn", "self_attn", "mlp"}  # Each of these only hands on the output of a part.
    assert {key for key in report.not_compared if key.split(".")[-1] not in wholes and "mlp.act_fn" not in key} == set()
    assert len(report.notes) == 1
    # Rounding in other blocks than llama.cpp does would leave an error of about 1e-4.
    assert max(line["error"] for line in report.tensors if line["name"].endswith("out_proj")) < 1e-6


@pytest.mark.oracle
@pytest.mark.parametrize("prompt", [PROMPT, list(range(5, 75))], ids=["short", "two chunks"])
@pytest.mark.parametrize("quant", ["f32", "f16", "q8_0", "q4_1"])
def test_llama_cpp_passes_on_our_files(model, tmp_path, quant, prompt):
    check_live(model.save(tmp_path / "model.gguf", quant), tmp_path, prompt)


@pytest.mark.oracle
@needs_fixtures
@pytest.mark.parametrize("name", ["model-f32.gguf", "model-q8_0.gguf"])
def test_llama_cpp_passes_on_both_of_its_layouts(tmp_path, name):
    check_live(FIXTURES / "qwen3.5" / name, tmp_path, PROMPT)


@pytest.mark.oracle
def test_llama_cpp_on_other_weights_is_caught_where_they_differ(model, golden, tmp_path):
    edited = refzoo.load(golden.parent / "model")
    taps = edited.module.get_parameter("model.layers.2.linear_attn.conv1d.weight")
    taps.data = taps.data.flip(-1)
    report = refzoo.compare(golden, edited.save(tmp_path / "reversed.gguf"))
    assert report.first_failure == "model.layers.2.linear_attn.conv1d"
