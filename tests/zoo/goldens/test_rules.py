"""Mistakes in wiring, at boundaries and in unpacking are named, and nothing is named that does not reproduce them."""

import json

import numpy as np
import pytest
import torch
from gguf import GGML_QUANT_SIZES
from safetensors.torch import load_file

import numpy_mistakes
import numpy_port
import refzoo
from family_mistakes import ADDED
from helpers import FIXTURES, cases, needs_fixtures
from numpy_mistakes import PLANTS, port
from refzoo.conformance.block_files import SCALES, write_random_blocks
from refzoo.ops import RopeConfig, Yarn
from refzoo.ops.blocks import FORMATS
from refzoo.tiny_models import tiny_model

SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 6, "head_dim": 16}
IDS = [(17 * place + 3) % 400 for place in range(37)]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Gives the golden, and the tensors of a port."""
    root = tmp_path_factory.mktemp("rules")
    model = tiny_model("qwen3", **SIZES, rope=RopeConfig(5000.0, yarn=Yarn(4.0, 128)), tie_word_embeddings=False)
    model.module.model.embed_tokens.weight.data[IDS[9]] = 0
    file = model.save(root / "model.gguf")
    golden = refzoo.golden(file, root / "golden.safetensors", prompt=IDS, step_ids=[8, 9, 10])

    def tensors_of(planted):
        output = tmp_path_factory.mktemp("port")
        with np.errstate(all="ignore"):
            numpy_port.main(file, golden, output, planted)
        return golden, {path.stem: torch.from_numpy(np.load(path)) for path in output.iterdir()}

    return tensors_of


@pytest.mark.parametrize(("cause", "tensor", "planted"), PLANTS, ids=[plant[0] for plant in PLANTS])
def test_a_mistake_is_placed_and_named(run, cause, tensor, planted):
    report = refzoo.compare(*run(planted))
    assert report.first_failure == tensor, str(report)
    assert report.likely_cause.startswith(f"This matches {cause}"), str(report)


def only_blocks(tensors):
    return {key: values for key, values in tensors.items() if key.split(".")[-2:-1] == ["layers"]}


@pytest.mark.parametrize("start", ["the weight of input", "a cache that holds self"])
def test_block_outputs_are_enough(run, start):
    ((cause, _, planted),) = [plant for plant in PLANTS if plant[0].startswith(start)]
    golden, tensors = run(planted)
    assert refzoo.compare(golden, only_blocks(tensors)).likely_cause.startswith(f"This matches {cause}")


def test_more_tensors_never_lose_a_cause(run):
    """This port saves its queries in an order of its own, which no mistake gives."""
    golden, tensors = run(numpy_mistakes.seeing(lambda own, keys: keys < 20))
    key = "model.layers.0.self_attn.q_norm"
    tensors[key] = tensors[key].roll(1, -1) * torch.linspace(1, 2, 37)[:, None, None]
    report = refzoo.compare(golden, tensors)
    assert (report.first_failure, "only the first 20 keys" in report.likely_cause) == (key, True)


@pytest.mark.parametrize("has_model", [True, False])
def test_a_tensor_that_is_another_of_the_goldens(run, tmp_path, has_model):
    golden, tensors = run(numpy_port.Qwen3)
    moved = {"model.layers.0": tensors["model.layers.1"]}
    if not has_model:
        data = golden.read_bytes().replace(b"model.gguf", b"other.gguf")
        (golden := tmp_path / "golden").write_bytes(data)
    report = refzoo.compare(golden, moved)
    assert report.likely_cause == "This matches another tensor in its place: it equals model.layers.1."
    assert report.method == ("replay" if has_model else "end to end")


def test_factors_that_fit_equally_well_are_all_named(run):
    golden, tensors = run(numpy_mistakes.dumping("1.mlp.down_proj", lambda self, x: x * 1.1))
    cause = refzoo.compare(golden, only_blocks(tensors)).likely_cause
    assert all(f"a constant factor of 1.1, in model.layers.1.mlp.{part}_proj." in cause for part in ("up", "down"))


def test_an_unknown_mistake_gets_its_boundary_and_no_cause(run):
    golden, tensors = run(numpy_port.Qwen3)
    key = "model.layers.0.mlp.up_proj"
    tensors[key][32:, 40:] = tensors[key][32:, 40:].sin()
    cause = refzoo.compare(golden, tensors).likely_cause
    assert cause.startswith("No known mistake")
    assert "right before position 32" in cause
    assert "only in channel 40 to 47" in cause


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_values_of_one_distribution_are_no_permutation(run, dtype):
    golden, tensors = run(numpy_port.Qwen3)
    unrelated = torch.randn(37, 512, generator=torch.Generator().manual_seed(0)) * tensors["lm_head"].std()
    report = refzoo.compare(golden, {"model.norm": tensors["model.norm"].to(dtype), "lm_head": unrelated.to(dtype)})
    assert report.likely_cause.startswith("No known mistake")


@pytest.mark.parametrize("kind", FORMATS)
def test_a_wrong_dequantiser_is_named_with_its_type(tmp_path, kind):
    sizes = {"intermediate_size": 32, "num_attention_heads": 2, "head_dim": 16, "num_hidden_layers": 1}
    file = tiny_model("qwen3", **sizes).save(tmp_path / "model.gguf")
    write_random_blocks(file, kind, seed=0)
    golden = refzoo.golden(file, tmp_path / "golden.safetensors", prompt=IDS[:3], steps=0, patterns="*.q_proj")

    def dequantize(self, right, tensor):
        if tensor.name != "blk.0.attn_q.weight":
            return right(tensor)
        data = np.array(tensor.data)
        blocks = data.reshape(-1, GGML_QUANT_SIZES[tensor.tensor_type][1])
        for place in {SCALES[kind].scale, SCALES[kind].minimum} - {None}:
            has_no_exponent = blocks[:, place + 1] & 0x7C == 0
            blocks[has_no_exponent, place] = blocks[has_no_exponent, place + 1] = 0
        return right(tensor._replace(data=data))

    numpy_port.main(file, golden, tmp_path / "port", port(dequantize=dequantize))
    cause = refzoo.compare(golden, tmp_path / "port").likely_cause
    assert cause.startswith(f"This matches a {kind} weight that is unpacked wrongly: subnormal")


TRUE_CAUSES = {
    "swap_gate_up": "the weights of mlp.gate_proj and mlp.up_proj swapped",
    "missing_residual": "a missing residual",
    "norm_after_rope": "two steps in swapped order: self_attn.q_norm after self_attn.q_rope",
    "ring64": ADDED.format(64),
    "extra_bos": "an extra token before the prompt, such as a BOS",
    "bf16_transformers_k_uses_q_norm": "the weight of self_attn.q_norm in self_attn.k_norm",
    "bf16_tile_off_by_one": "the first key skipped in each later tile of 32",
}
STATED = {"ok_numpy_f16_cache": {"cache_type": "float16"}, "ok_onnxruntime_int8": {"arithmetic": "int8"}}


@pytest.mark.parametrize("case", cases("ports/cases.json"), ids=lambda case: case["file"])
def test_the_candidates_of_other_runtimes(tmp_path, case):
    name = case["file"].partition(".")[0]
    golden = refzoo.golden(FIXTURES / "qwen3/hub", tmp_path / "golden", prompt=case["prompt"], steps=case["steps"])
    report = refzoo.compare(golden, FIXTURES / "ports" / case["file"], **STATED.get(name, {}))
    assert (report.passed, report.first_failure) == (case["bug"] is None, case["first_wrong"])
    assert case["bug"] is None or report.likely_cause.startswith(f"This matches {TRUE_CAUSES[name]}")


@needs_fixtures
def test_llama_servers_reply(tmp_path):
    golden = refzoo.golden(FIXTURES / "qwen3/model-q8_0.gguf", tmp_path / "golden", prompt="The capital of France is")
    file = FIXTURES / "ports/llama-server-top20.json"
    assert len(refzoo.assert_matches(golden, file).tensors) == 5
    reply = json.loads(file.read_text())
    for choice in reply:
        for entry in (choice, *choice["top_logprobs"]):
            del entry["id"]
    assert len(refzoo.assert_matches(golden, reply).tensors) == 5
    for entry in reply[2]["top_logprobs"][1:]:
        entry["logprob"] -= 1
    assert refzoo.compare(golden, reply).first_failure == "step.1.lm_head"


@needs_fixtures
def test_mlx_in_float32_passes_and_a_norm_off_by_a_thousandth_does_not(smol, tmp_path):
    patterns = ["model.embed_tokens", "model.layers.0", "model.layers.0.input_layernorm"]
    golden = refzoo.golden(smol, tmp_path / "golden", prompt="Who are you?", steps=0, patterns=patterns)
    tensors = load_file(FIXTURES / "ports/smollm2-mlx-f32.safetensors")
    (_, norm, _) = refzoo.assert_matches(golden, tensors, model=smol).tensors
    assert norm["limit"] < 0.001**2 / 1e4
