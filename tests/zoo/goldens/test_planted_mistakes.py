"""Every known mistake, planted in transformers or a plain loop, is found at its tensor and named."""

import math
import re
import types
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.nn import functional as F
from transformers import AutoModelForCausalLM, CohereAsrFeatureExtractor, CohereAsrForConditionalGeneration
from transformers.models.qwen3 import modeling_qwen3 as hf

import family_mistakes
import numpy_mistakes
import pooled_mistakes
import qwen3_5_mistakes
import refzoo
from helpers import REQUEST, noise
from numpy_causes import NAMED
from ports import run_transformers
from refzoo.goldens.diagnose.mistakes import MISTAKES
from refzoo.ops import RopeConfig
from refzoo.ops.blocks import FORMATS
from refzoo.tiny_models import tiny_model

ROPE, ATTEND = hf.apply_rotary_pos_emb, hf.eager_attention_forward
BASE, SCALE, HEAD = 2e4, 0.8, 16


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    root = tmp_path_factory.mktemp("planted")
    sizes = {
        "hidden_size": 48,
        "intermediate_size": 80,
        "num_hidden_layers": 3,
        "num_attention_heads": 6,
        "head_dim": HEAD,
    }
    tiny_model("qwen3", **sizes, attention_bias=True, rms_norm_eps=1e-3, rope=RopeConfig(BASE, SCALE)).save(
        root / "model"
    )
    return root / "model", refzoo.golden(root / "model", root / "golden", prompt="It is what you have for", steps=2)


def during(name, function):
    """Replaces one of transformers' functions while the layer runs."""

    def plant(layer):
        def patched(*args, forward=layer.forward, **kwargs):
            with mock.patch.object(hf, name, function):
                return forward(*args, **kwargs)

        layer.forward = patched

    return plant


def angles(base=BASE, scale=SCALE, move=lambda positions: positions, in_steps=False):
    def hook(module, args, kwargs):
        if not in_steps or kwargs["position_ids"].numel() == 1:
            turns = (
                move(kwargs["position_ids"])[..., None] * scale * base ** -(torch.arange(0, HEAD, 2) / HEAD)
            ).repeat(1, 1, 2)
            return args, kwargs | {"position_embeddings": (turns.cos(), turns.sin())}
        return None

    return lambda layer: layer.register_forward_pre_hook(hook, with_kwargs=True)


def adjacent(q, k, cos, sin):
    turn = torch.complex(cos, sin)[:, None, :, : HEAD // 2]
    return (torch.view_as_real(torch.complex(x[..., ::2], x[..., 1::2]) * turn).flatten(-2) for x in (q, k))


def half_width(q, k, cos, sin):
    turned = ROPE(q[..., : HEAD // 2], k[..., : HEAD // 2], cos[..., ::2], sin[..., ::2])
    return (torch.cat((front, x[..., HEAD // 2 :]), -1) for front, x in zip(turned, (q, k), strict=True))


def attention(change, in_steps=False):
    """`change` takes and gives keys and values [B, K, S, Dh] and the additive mask."""

    def attend(module, q, k, v, mask, **options):
        return ATTEND(module, q, *(change(k, v, mask) if not in_steps or q.shape[2] == 1 else (k, v, mask)), **options)

    return during("eager_attention_forward", attend)


def tiled(module, q, k, v, mask, **options):
    alone = types.SimpleNamespace(num_key_value_groups=1, training=False)
    return ATTEND(alone, q, torch.cat([k] * 3, 1), torch.cat([v] * 3, 1), mask, **options)


def diagonal(offset):
    return attention(
        lambda k, v, mask: (k, v, torch.full_like(mask, -1e30).triu(k.shape[2] - mask.shape[2] + offset + 1))
    )


def setting(path, **values):
    return lambda layer: [setattr(layer.get_submodule(path), name, value) for name, value in values.items()]


def forward(path, function):
    return lambda layer: setattr(module := layer.get_submodule(path), "forward", lambda x: function(module, x))


def weights(path, function):
    return lambda layer: (weight := layer.get_parameter(path)).data.copy_(function(weight.data).clone())


def slots(choose):
    return attention(
        lambda k, v, mask: (*(torch.stack(choose(list(x.unbind(2))), 2) for x in (k, v)), None), in_steps=True
    )


def to_adjacent(rows):
    return rows.view(-1, 2, HEAD // 2, *rows.shape[1:]).transpose(1, 2).reshape(rows.shape)


OUT, STEP, NORM = "{}.self_attn.o_proj", "step.0.{}.self_attn.o_proj", "{}.post_attention_layernorm"
TEXT_PLANTS = [
    ("RoPE pairing on adjacent pairs", OUT, during("apply_rotary_pos_emb", adjacent)),
    ("a RoPE base (theta) of 10,000", OUT, angles(base=1e4)),
    ("a RoPE base (theta) of 777", OUT, angles(base=777)),
    ("RoPE without the checkpoint's scale (YaRN, Llama 3 or linear)", OUT, angles(scale=1)),
    ("a RoPE frequency scale of 0.3", OUT, angles(scale=0.3)),
    ("RoPE positions off by +1", STEP, angles(move=lambda positions: positions + 1, in_steps=True)),
    ("RoPE positions that stay at 0", STEP, angles(move=torch.zeros_like, in_steps=True)),
    ("RoPE rotating the wrong way", OUT, angles(move=torch.neg)),
    ("RoPE on only half of each head", OUT, during("apply_rotary_pos_emb", half_width)),
    ("a skipped Q/K norm", "{}.self_attn.k_norm", setting("self_attn", k_norm=nn.Identity())),
    ("a norm epsilon of 1e-05", NORM, setting("post_attention_layernorm", variance_epsilon=1e-5)),
    ("a norm epsilon of 0.003", NORM, setting("post_attention_layernorm", variance_epsilon=3e-3)),
    ("a norm weight that is left out", NORM, weights("post_attention_layernorm.weight", torch.ones_like)),
    ("a norm weight applied as 1 + w", NORM, weights("post_attention_layernorm.weight", lambda w: 1 + w)),
    ("other values in the norm weight", NORM, weights("post_attention_layernorm.weight", lambda w: w.flip(0))),
    (
        "a norm that subtracts the mean, as LayerNorm does",
        NORM,
        forward("post_attention_layernorm", lambda m, x: F.layer_norm(x, (48,), m.weight, eps=1e-3)),
    ),
    ("a skipped norm", NORM, forward("post_attention_layernorm", lambda m, x: x)),
    ("another activation function (tanh GELU)", "{}.mlp.act_fn", setting("mlp", act_fn=nn.GELU("tanh"))),
    (
        "the activation function on the up projection instead of the gate",
        "{}.mlp.act_fn",
        forward("mlp", lambda m, x: m.down_proj(m.gate_proj(x) * m.act_fn(m.up_proj(x)))),
    ),
    ("an attention scale of 1, in place of 1/√(head size)", OUT, setting("self_attn", scaling=1.0)),
    ("an attention scale of 1/(head size), without the square root", OUT, setting("self_attn", scaling=1 / HEAD)),
    ("an attention scale 0.5774 times the right one", OUT, setting("self_attn", scaling=48**-0.5)),
    (
        "head grouping by h mod K, where runs of query heads should share a key/value head",
        OUT,
        during("eager_attention_forward", tiled),
    ),
    ("a stale cache slot: the step's own key and value is still zero", STEP, slots(lambda x: [*x[:-1], 0 * x[0]])),
    (
        "a stale cache slot: the step reads the previous token's key and value as its own",
        STEP,
        slots(lambda x: [*x[:-1], x[-2]]),
    ),
    ("a stale cache slot: the step does not see its own key", STEP, slots(lambda x: x[:-1])),
    ("a stale cache slot: the step overwrites the previous token's", STEP, slots(lambda x: [*x[:-2], x[-1]])),
    ("a stale cache slot: the step sees one slot past its own", STEP, slots(lambda x: [*x, 0 * x[0]])),
    ("a causal mask that ignores the cached tokens", STEP, slots(lambda x: x[:1])),
    ("no causal mask in attention", OUT, attention(lambda k, v, mask: (k, v, None))),
    ("a causal mask that is off by +1", OUT, diagonal(1)),
    ("a lost bias", "{}.self_attn.v_proj", setting("self_attn.v_proj", bias=None)),
    ("a transposed weight matrix", "{}.mlp.up_proj", weights("mlp.up_proj.weight", lambda w: w.view(48, 80).T)),
    (
        "Q and K rows permuted to adjacent order within each head",
        "{}.self_attn.q_proj",
        lambda layer: [weights(f"self_attn.q_proj.{part}", to_adjacent)(layer) for part in ("weight", "bias")],
    ),
    (
        "a norm epsilon added outside the square root",
        "{}.input_layernorm",
        forward("input_layernorm", lambda m, x: m.weight * x / (x.pow(2).mean(-1, keepdim=True).sqrt() + 1e-3)),
    ),
    ("a constant factor of 1.25", "{}.mlp.down_proj", weights("mlp.down_proj.weight", lambda w: 1.25 * w)),
]


def port(source, plant, layers):
    model = AutoModelForCausalLM.from_pretrained(source, attn_implementation="eager")
    for layer in layers:
        plant(model.model.layers[layer])
    return model


def check(report, tensor, cause):
    assert (report.passed, report.first_failure) == (False, tensor), str(report)
    assert report.likely_cause.startswith(f"This matches {cause}"), str(report)


@pytest.mark.parametrize("layer", [0, 2])
@pytest.mark.parametrize(("cause", "tensor", "plant"), TEXT_PLANTS, ids=[plant[0] for plant in TEXT_PLANTS])
def test_in_one_layer(text, cause, tensor, plant, layer):
    source, golden = text
    check(
        refzoo.compare(golden, run_transformers(port(source, plant, [layer]), golden)),
        tensor.format(f"model.layers.{layer}"),
        cause,
    )


@pytest.mark.parametrize(
    ("kept", "layers", "tensor"),
    [
        (r"layers\.\d$", [1], "model.layers.1"),
        ("lm_head", [0, 1, 2], "lm_head"),
        pytest.param("lm_head", [1], "lm_head", marks=pytest.mark.oracle),  # This search is the longest.
    ],
)
@pytest.mark.parametrize("index", [0, 2, 23])
def test_with_a_sparse_candidate(text, index, kept, layers, tensor):
    (source, golden), (cause, where, plant) = text, TEXT_PLANTS[index]
    tensors = {
        key: values
        for key, values in run_transformers(port(source, plant, layers), golden).items()
        if re.search(kept, key)
    }
    check(refzoo.compare(golden, tensors), "step.0." * (where == STEP) + tensor, cause)


def test_in_bfloat16(text):
    source, golden = text
    report = refzoo.compare(golden, run_transformers(port(source, TEXT_PLANTS[22][2], [1]).bfloat16(), golden))
    check(report, "model.layers.1.self_attn.o_proj", "head grouping")


def test_an_unknown_mistake_is_called_unknown(text):
    source, golden = text
    report = refzoo.compare(
        golden, run_transformers(port(source, weights("mlp.up_proj.weight", lambda w: w.clamp(max=0.2)), [1]), golden)
    )
    assert report.first_failure == "model.layers.1.mlp.up_proj"
    assert report.likely_cause.startswith("No known mistake")


def mel(periodic=False, padding="constant", unbiased=True, dither=1e-5, rounded=False):
    def features(x):
        x = x + dither * torch.randn(len(x), generator=torch.Generator().manual_seed(len(x)))
        x = torch.cat((x[:1], x[1:] - 0.97 * x[:-1]))
        power = (
            torch.stft(x, 512, 160, 400, torch.hann_window(400, periodic), pad_mode=padding, return_complex=True).abs()
            ** 2
        )
        filters = CohereAsrFeatureExtractor().mel_filters
        frames = torch.log((filters.bfloat16().float() if rounded else filters) @ power + 2**-24).T[:-1]
        return F.pad((frames - frames.mean(0)) / (frames.std(0, unbiased=unbiased) + 1e-5), (0, 0, 0, 1))

    return {"features": features}


def swap_biases(layer):
    layer.self_attn.bias_u, layer.self_attn.bias_v = layer.self_attn.bias_v, layer.self_attn.bias_u


def reverse_offsets(layer):
    layer.self_attn.relative_k_proj.register_forward_pre_hook(lambda _, args: args[0].flip(1))


SPEECH_PLANTS = [
    ("a biased standard deviation in the mel normalisation", "front_end", mel(unbiased=False)),
    ("a periodic Hann window, in place of the symmetric one", "front_end", mel(periodic=True)),
    ("reflect padding of the samples, in place of zeros", "front_end", mel(padding="reflect")),
    ("a front end without dither", "front_end", mel(dither=0)),
    ("the checkpoint's own mel filterbank, which is rounded to BF16", "front_end", mel(rounded=True)),
    ("no padding masks: the last mel frame is taken for audio", "model.encoder.subsampling.layers.2", {"masks": False}),
    ("the position biases u and v swapped", "{}.self_attn.o_proj", swap_biases),
    ("relative position offsets reversed", "{}.self_attn.relative_k_proj", reverse_offsets),
    (
        "batch norm in training mode, on the clip's own statistics",
        "{}.conv.norm",
        lambda layer: layer.conv.norm.train(),
    ),
    ("a lost bias", "{}.norm_conv", setting("norm_conv", bias=None)),
]


@pytest.fixture(scope="module", params=[7_450, 7_700], ids=["46 frames", "48 frames"])
def speech(tiny, tmp_path_factory, request):
    return refzoo.golden(
        tiny("cohere_asr"), tmp_path_factory.mktemp("speech") / "golden", audio=noise(request.param), steps=1
    )


@pytest.mark.parametrize(("cause", "tensor", "plant"), SPEECH_PLANTS, ids=[plant[0] for plant in SPEECH_PLANTS])
def test_in_the_speech_model(tiny, speech, cause, tensor, plant):
    if "masks" in cause and len(load_file(speech)["front_end"]) == 49:
        tensor = "{}.self_attn.o_proj"  # the extra frame is a whole state, which only attention mixes in
    for layer in (0, 1) if callable(plant) else (0,):
        model = CohereAsrForConditionalGeneration.from_pretrained(tiny("cohere_asr"))
        if callable(plant):
            plant(model.model.encoder.layers[layer])
        report = refzoo.compare(speech, run_transformers(model, speech, **({} if callable(plant) else plant)))
        check(report, tensor.format(f"model.encoder.layers.{layer}"), cause)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_correct_ports_pass(tiny, text, speech, dtype):
    model = CohereAsrForConditionalGeneration.from_pretrained(tiny("cohere_asr"), dtype=dtype)
    assert len(refzoo.assert_matches(speech, run_transformers(model, speech)).tensors) > 140
    model = AutoModelForCausalLM.from_pretrained(text[0], dtype=dtype)
    assert len(refzoo.assert_matches(text[1], run_transformers(model, text[1])).tensors) == 3 * (3 * 15 + 4)


HEAD_PLANTS = [
    ("another activation function (tanh GELU)", "head"),
    ("the score bias left out", "probabilities"),
    (None, None),
]


@pytest.mark.parametrize(("cause", "tensor"), HEAD_PLANTS)
def test_in_a_plain_loop_head(tiny, tmp_path, cause, tensor):
    request = {"state": REQUEST["state"], "questions": {"urgency": REQUEST["questions"]["urgency"]}}
    golden = refzoo.golden(tiny("decision2"), tmp_path / "golden", request=request)
    w, states = load_file(tiny("decision2") / "decision_head.safetensors"), load_file(golden)["model.norm"]
    q, logits = F.layer_norm(states[-1], (256,), w["query_norm.weight"], w["query_norm.bias"]), []
    for row in refzoo.load(tiny("decision2")).rows(**request)["urgency"].option_rows:
        c = F.layer_norm(states[row], (256,), w["candidate_norm.weight"], w["candidate_norm.bias"])
        z = w["candidate_mlp.weight"] @ c + w["candidate_mlp.bias"] + w["query_mlp.weight"] @ q
        gate = (
            torch.tanh(math.sqrt(2 / math.pi) * (z + 0.044715 * z**3))
            if tensor == "head"
            else torch.erf(z / math.sqrt(2))
        )
        logits.append(
            (w["key.weight"] @ c) @ (w["query.weight"] @ q) / math.sqrt(96)
            + w["scalar.weight"][0] @ (z * (1 + gate) / 2)
        )
    bias = torch.tensor([0.25, -0.5, 0.25]) * (tensor != "probabilities")
    report = refzoo.compare(
        golden,
        {"model.norm": states, "head": torch.stack(logits), "probabilities": (torch.stack(logits) + bias).softmax(0)},
    )
    assert report.passed == (cause is None)
    if cause:
        check(report, tensor, cause)


def test_every_mistake_in_the_table_is_planted():
    planted = [plant[0] for plant in TEXT_PLANTS + SPEECH_PLANTS + HEAD_PLANTS[:2]]
    planted += [plant[0] for plant in qwen3_5_mistakes.PLANTS + qwen3_5_mistakes.SPARSE_PLANTS]
    planted += [plant[0] for plant in family_mistakes.EXPERT_PLANTS + family_mistakes.CONFIG_PLANTS]
    planted += pooled_mistakes.CAUSES
    planted += [plant[0] for plant in numpy_mistakes.PLANTS] + [cause for _, cause in NAMED.values() if cause]
    planted += [f"a {kind} weight that is unpacked wrongly: so" for kind in FORMATS]  # test_rules.py plants each.
    for mistake in MISTAKES:
        pattern = ".+".join(map(re.escape, re.split(r"\{.*?\}", mistake.cause)))
        assert any(re.fullmatch(pattern, cause) for cause in planted), mistake.cause
