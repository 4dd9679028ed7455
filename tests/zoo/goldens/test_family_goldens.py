"""Goldens of experts, windows, LongRoPE and Qwen2, with transformers and llama.cpp as the ports."""

import json
import re
from functools import cache

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

import refzoo
from family_mistakes import CONFIG_PLANTS, EXPERT_PLANTS, LONG, ORIGINAL, SHORT, halves_swapped
from helpers import FIXTURES, needs_fixtures
from ports import about, run_transformers
from refzoo.goldens.opening import read_candidate
from refzoo.goldens.record.measures import error_of
from refzoo.goldens.record.stored_golden import read_golden
from refzoo.ops import RopeConfig
from refzoo.ops.rope import LongRope
from refzoo.tiny_models import tiny_model

SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "head_dim": 8}
EXPERTS = {"num_experts": 12, "moe_intermediate_size": 16}
LONGROPE = RopeConfig(700.0, longrope=LongRope(SHORT, LONG, ORIGINAL, 1.2))
ATTENDING = {"num_hidden_layers": 2, "layer_types": ("full_attention",) * 2, "rope": RopeConfig(1e4, width=4)}
IDS = torch.randint(400, (96,), generator=torch.Generator().manual_seed(1)).tolist()
# The architecture, its changes, and the prompt's length.
MODELS = {
    "experts": ("qwen3_moe", EXPERTS, 15),
    "many tokens": ("qwen3_moe", EXPERTS, 96),
    "unnormalised": ("qwen3_moe", EXPERTS | {"norm_topk_prob": False}, 15),
    "shared": ("qwen3_5_moe", EXPERTS | ATTENDING, 15),
    "tied": ("qwen3_moe", EXPERTS | {"tie_word_embeddings": True}, 15),
    "late window": ("qwen3", {"sliding_window": 5, "full_layers": (0,)}, 15),
    "mistral": ("mistral", {"sliding_window": 9}, 15),
    "qwen2": ("qwen2", {}, 15),
    "short": ("llama", {"rope": LONGROPE}, ORIGINAL - 1),
    "long": ("llama", {"rope": LONGROPE}, ORIGINAL + 4),
}
LAYERS = r"layers\.\d$"
MLP = "model.layers.1.mlp"


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """A model's folder and its golden, by name."""

    @cache
    def make(name):
        root = tmp_path_factory.mktemp("family")
        architecture, changes, tokens = MODELS[name]
        folder = tiny_model(architecture, **SIZES | changes).save(root / "model")
        context = 64 if name == "long" else None
        return folder, refzoo.golden(folder, root / "golden", prompt=IDS[:tokens], steps=1, context=context)

    return make


def theirs(folder, dtype=torch.float32, **keys):
    config = AutoConfig.from_pretrained(folder)
    config.update(keys)
    return AutoModelForCausalLM.from_pretrained(folder, config=config, dtype=dtype)


def only(tensors, pattern):
    return {key: values for key, values in tensors.items() if re.search(pattern, key)}


def check(report, tensor, cause):
    assert report.first_failure == tensor, str(report)
    assert report.likely_cause.startswith(f"This matches {cause}"), str(report)


def rewritten(golden, path, tensors=None, **model):
    metadata = about(golden)
    metadata["model"] |= model
    save_file(load_file(golden) | (tensors or {}), path, {"refzoo": json.dumps(metadata)})
    return path


@pytest.fixture
def alone(tmp_path):
    """A copy of a golden whose model cannot be had."""
    return lambda golden: rewritten(golden, tmp_path / "alone", source="")


def test_the_routers_are_in_every_golden_and_single_experts_in_none(made, tmp_path):
    folder, golden = made("experts")
    tensors = load_file(golden)
    assert (tensors[f"{MLP}.chosen"].dtype, tensors[f"{MLP}.experts"].shape) == (torch.int32, (15, 3, 32))
    assert not only(tensors, r"experts\.")
    few = refzoo.golden(folder, tmp_path / "few", prompt=IDS[:3], steps=0, patterns="lm_head")
    assert {key.split(".")[-1] for key in load_file(few)} == {"gate", "chosen", "lm_head", "prompt_ids", "token_ids"}
    with pytest.raises(refzoo.RefzooError, match=r"up_proj' matches only single experts"):
        refzoo.golden(folder, tmp_path / "none", prompt=IDS[:3], patterns=["lm_head", "*.up_proj"])


@pytest.mark.parametrize("damage", [lambda x: x + 12, torch.zeros_like, lambda x: x.float(), lambda x: x[:2]])
def test_damaged_choices_are_refused(made, tmp_path, damage):
    _, golden = made("experts")
    tensors = load_file(golden)
    damaged = rewritten(golden, tmp_path / "damaged", {f"{MLP}.chosen": damage(tensors[f"{MLP}.chosen"])})
    with pytest.raises(refzoo.RefzooError, match=r"damaged.*mlp\.chosen"):
        refzoo.compare(damaged, tensors)


@pytest.mark.parametrize("name", [name for name in MODELS if name != "many tokens"])
def test_transformers_passes(made, name):
    folder, golden = made(name)
    report = refzoo.assert_matches(golden, run_transformers(theirs(folder), golden))
    assert (report.method, report.routing_flips) == ("replay", [])
    assert all(key.endswith("mlp.experts") for key in report.not_in_golden)


@pytest.mark.parametrize("has_model", [True, False])
@pytest.mark.parametrize("shows_choices", [True, False])
def test_the_order_of_a_tokens_experts_is_the_ports_own(made, alone, has_model, shows_choices):
    _, golden = made("experts")
    tensors = load_file(golden)
    golden = golden if has_model else alone(golden)
    turned = {key: x.roll(1, 1) for key, x in only(tensors, r"\.(chosen|chosen_weights|experts)$").items()}
    port = only(tensors | turned, "" if shows_choices else r"(?<!chosen)$")
    assert not refzoo.assert_matches(golden, port).routing_flips
    if shows_choices:
        key = f"{MLP}.chosen_weights"
        assert refzoo.compare(golden, port | {key: tensors[key]}).first_failure == key


@pytest.fixture(scope="module")
def rounded(made):
    """A correct port in bfloat16, which routes some tokens otherwise."""
    folder, golden = made("many tokens")
    return golden, run_transformers(theirs(folder, torch.bfloat16), golden)


def places(flips):
    return {(flip["name"], flip["position"], *flip["theirs"]) for flip in flips}


@pytest.mark.parametrize("kept", [LAYERS, "lm_head", rf"{LAYERS}|mlp\.gate$", "self_attn$|lm_head"])
def test_hidden_flips_are_found_and_are_the_ports_own(rounded, kept):
    golden, tensors = rounded
    shown = refzoo.assert_matches(golden, only(tensors, f"{kept}|chosen$"))
    hidden = refzoo.assert_matches(golden, only(tensors, kept))
    # A flip whose effect is within the limit needs no excuse.
    assert set() < places(hidden.routing_flips) <= places(shown.routing_flips)
    assert "routing flips excused as near ties" in str(hidden)


def test_no_limit_has_room_for_a_flip(rounded, alone):
    golden, tensors = rounded
    flipped = error_of("lm_head", tensors["lm_head"], load_file(golden)["lm_head"])
    for either in (golden, alone(golden)):
        (line,) = refzoo.compare(either, {"lm_head": tensors["lm_head"]}).tensors
        assert line["limit"] < flipped / 4


def second_best_set(mlp):
    """One token takes its next best expert for its last, at the widest gap."""

    def hook(module, inputs, output):
        logits, _, chosen = output
        ranked = logits.topk(4)
        token = (ranked.values[:, 2] - ranked.values[:, 3]).argmax()
        chosen[token, 2] = ranked.indices[token, 3]
        return logits, logits.gather(1, chosen).softmax(1), chosen

    mlp.gate.register_forward_hook(hook, prepend=True)


@pytest.mark.parametrize("has_model", [True, False])
def test_a_flip_at_no_near_tie_fails(made, alone, has_model):
    folder, golden = made("experts")
    golden = golden if has_model else alone(golden)
    port = theirs(folder, torch.bfloat16)
    second_best_set(port.get_submodule(MLP))
    tensors = run_transformers(port, golden)
    report = refzoo.compare(golden, tensors)
    assert report.first_failure == f"{MLP}.chosen"
    assert "is no near tie; check its top-k" in report.likely_cause
    assert refzoo.compare(golden, only(tensors, LAYERS)).first_failure == "model.layers.1"


@pytest.mark.parametrize("damage", [lambda x: x + 12, lambda x: x * 0, lambda x: x + 0.5, lambda x: x / 0])
def test_choices_that_are_no_experts_fail(made, damage):
    _, golden = made("experts")
    key = f"{MLP}.chosen"
    assert (
        "different whole numbers from 0 to 11"
        in refzoo.compare(golden, {key: damage(load_file(golden)[key])}).likely_cause
    )


def test_without_the_model_a_flip_ends_the_comparison_or_is_suspected(rounded, alone):
    golden, tensors = rounded
    golden = alone(golden)
    report = refzoo.assert_matches(golden, tensors)
    assert "but only up to a routing flip" in str(report).splitlines()[0]
    assert "step.0.lm_head" in report.not_compared
    assert refzoo.compare(golden, tensors | {"lm_head": tensors["lm_head"] * 2}).first_failure == "lm_head"
    hidden = refzoo.compare(golden, only(tensors, LAYERS))
    assert not hidden.passed
    assert "may be a routing flip" in hidden.notes[-1]
    unjudged = refzoo.compare(golden, only(tensors, "chosen$") | {"lm_head": 0 * tensors["lm_head"][-1]})
    assert not unjudged.passed
    assert "comes after a routing flip" in unjudged.likely_cause


def test_a_flip_in_the_prompt_is_found_from_a_later_steps_logits(tmp_path):
    sizes = SIZES | EXPERTS | {"num_experts": 16, "num_hidden_layers": 4}
    folder = tiny_model("qwen3_moe", 16, **sizes).save(tmp_path / "model")
    prompt = torch.randint(400, (12,), generator=torch.Generator().manual_seed(16))
    golden = refzoo.golden(folder, tmp_path / "golden", prompt=prompt, steps=2)
    logits = only(run_transformers(theirs(folder, torch.bfloat16), golden), "lm_head")
    refzoo.assert_matches(golden, {key: values.flatten(0, -2)[-1] for key, values in logits.items()})


@pytest.mark.parametrize(("cause", "name", "part", "plant"), EXPERT_PLANTS, ids=[row[0] for row in EXPERT_PLANTS])
@pytest.mark.parametrize("kept", ["", pytest.param(LAYERS, marks=pytest.mark.oracle)], ids=["all", "layers"])
def test_a_mistake_in_the_experts(made, cause, name, part, plant, kept):
    folder, golden = made(name)
    port = theirs(folder)
    plant(port.get_submodule(MLP))
    report = refzoo.compare(golden, only(run_transformers(port, golden), kept))
    check(report, "model.layers.1" if kept else MLP + part, cause)


@pytest.mark.oracle
def test_a_mistake_is_named_among_hidden_flips(made):
    folder, golden = made("many tokens")
    port = theirs(folder, torch.bfloat16)
    for layer in port.model.layers:
        halves_swapped(layer.mlp)
    report = refzoo.compare(golden, only(run_transformers(port, golden), LAYERS))
    check(report, "model.layers.0", "the gate and up halves")


@pytest.mark.oracle
def test_a_mistake_before_the_router_is_named_at_its_choices(made):
    folder, golden = made("experts")
    port = theirs(folder)
    port.model.layers[1].self_attn.scaling = 1.0
    report = refzoo.compare(golden, only(run_transformers(port, golden), f"{LAYERS}|chosen$"))
    check(report, f"{MLP}.chosen", "an attention scale of 1,")


@pytest.mark.oracle
@pytest.mark.parametrize(("cause", "name", "layer", "keys"), CONFIG_PLANTS, ids=[row[0] for row in CONFIG_PLANTS])
def test_a_mistake_in_the_window_or_longrope(made, cause, name, layer, keys):
    folder, golden = made(name)
    report = refzoo.compare(golden, only(run_transformers(theirs(folder, **keys), golden), LAYERS))
    check(report, layer, cause)


def test_qwen2_without_its_biases(made):
    folder, golden = made("qwen2")
    port = theirs(folder)
    for layer in port.model.layers:
        layer.self_attn.q_proj.bias = layer.self_attn.k_proj.bias = layer.self_attn.v_proj.bias = None
    tensors = run_transformers(port, golden)
    check(refzoo.compare(golden, tensors), "model.layers.0.self_attn.q_proj", "a lost bias")
    check(refzoo.compare(golden, only(tensors, "lm_head")), "lm_head", "a lost bias")


def test_a_tied_model_with_a_random_head(made):
    folder, golden = made("tied")
    port = theirs(folder)
    port.lm_head.weight = torch.nn.Parameter(torch.randn(512, 32, generator=torch.Generator().manual_seed(7)))
    check(refzoo.compare(golden, run_transformers(port, golden)), "lm_head", "an output matrix that was never loaded")


def check_live(file, tmp_path, length=40, **options):
    report = refzoo.assert_matches(
        refzoo.golden(file, tmp_path / "golden", prompt=IDS[:length], steps=2, **options), file
    )
    # llama.cpp has no node for an activation alone. The others only hand on the output of a part.
    absent = {"model", "self_attn", "linear_attn", "shared_expert", "act_fn"}
    is_dense = not only({line["name"]: 0 for line in report.tensors}, "chosen$")
    unnamed = "linear_attn.norm"  # The graph with experts gives this node no name.
    assert {key.split(".")[-1] for key in report.not_compared if not key.endswith(unnamed)} <= absent | (
        {"mlp"} if is_dense else set()
    )
    assert len(report.notes) == 1


@pytest.mark.oracle
@pytest.mark.parametrize("quant", ["f32", "q8_0"])
@pytest.mark.parametrize("architecture", ["qwen3_moe", "qwen3_5_moe"])
def test_llama_cpp_passes_on_our_experts(tiny, tmp_path, architecture, quant):
    check_live(tiny(architecture, quant), tmp_path)


@pytest.mark.oracle
@needs_fixtures
@pytest.mark.parametrize(
    ("name", "context"),
    [("moe-f32", None), ("moe-q8_0", None), ("qwen2-f32", None), ("longrope-f32", None), ("longrope-f32", 300)],
)
def test_llama_cpp_passes_on_the_fixtures(tmp_path, name, context):
    check_live(FIXTURES / "qwen3-family" / f"{name}.gguf", tmp_path, context=context)


@pytest.mark.oracle
def test_llama_cpps_flips_are_found_from_its_layers_alone(tiny, tmp_path):
    file = tiny("qwen3_moe", "q8_0")
    golden = refzoo.golden(file, tmp_path / "golden", prompt=IDS * 3, steps=0, patterns="model.layers.*")
    tensors = read_candidate(file, read_golden(golden)).tensors
    shown = refzoo.assert_matches(golden, only(tensors, f"{LAYERS}|chosen$"), arithmetic="ggml")
    hidden = refzoo.assert_matches(golden, only(tensors, LAYERS), arithmetic="ggml")
    assert set() < places(hidden.routing_flips) <= places(shown.routing_flips)


@pytest.mark.oracle
def test_llama_cpp_cannot_take_the_short_factors_of_a_very_short_context(made, tmp_path):
    file = refzoo.load(made("short")[0]).save(tmp_path / "model.gguf")
    with pytest.raises(refzoo.RefzooError, match="make the golden with a context over 16"):
        check_live(file, tmp_path, length=4)
    check_live(file, tmp_path, context=64)
