"""Mistakes about experts, windows and LongRoPE, each as an edit to transformers or to the config that it reads."""

import torch
from torch.nn import functional as F

LAYER = "model.layers.{}"


def routing(weigh):
    """`weigh` takes the logits [T, E] and the chosen experts [T, k]."""

    def hook(module, inputs, output):
        logits, _, chosen = output
        return logits, weigh(logits, chosen), chosen

    return lambda mlp: mlp.gate.register_forward_hook(hook)


def halves_swapped(mlp):
    fused = mlp.experts.gate_up_proj
    fused.data = fused.data.roll(fused.shape[1] // 2, 1)


def without_shared_expert(mlp):
    def forward(x):
        _, weights, chosen = mlp.gate(x[0])
        return mlp.experts(x[0], chosen, weights)[None]

    mlp.forward = forward


def without_shared_gate(mlp):
    without_shared_expert(mlp)
    routed = mlp.forward
    mlp.forward = lambda x: routed(x) + mlp.shared_expert(x)


# The cause, the model, the first wrong tensor in `mlp`, and the edit.
EXPERT_PLANTS = [
    (
        "routing weights that are not normalised to sum to 1 (norm_topk_prob, which a GGUF implies)",
        "experts",
        ".chosen_weights",
        lambda mlp: setattr(mlp.gate, "norm_topk_prob", False),
    ),
    (
        "routing weights normalised, as by a softmax over the chosen experts only, though norm_topk_prob is false",
        "unnormalised",
        ".chosen_weights",
        routing(lambda logits, chosen: logits.gather(1, chosen).softmax(1)),
    ),
    (
        "the router's raw logits as weights",
        "experts",
        ".chosen_weights",
        routing(lambda logits, chosen: logits.gather(1, chosen)),
    ),
    (
        "the router's logits divided by their sum as weights, with no softmax",
        "experts",
        ".chosen_weights",
        routing(lambda logits, chosen: logits.gather(1, chosen) / logits.gather(1, chosen).sum(1, keepdim=True)),
    ),
    (
        "routing weights normalised by a second softmax, in place of their sum",
        "experts",
        ".chosen_weights",
        routing(lambda logits, chosen: F.softmax(logits.softmax(1).gather(1, chosen), 1)),
    ),
    ("a top-k of 2 in the router", "experts", ".chosen", lambda mlp: setattr(mlp.gate, "top_k", 2)),
    ("the gate and up halves of each expert swapped", "experts", "", halves_swapped),
    ("another activation function (ReLU)", "experts", "", lambda mlp: setattr(mlp.experts, "act_fn", torch.nn.ReLU())),
    ("the shared expert left out", "shared", "", without_shared_expert),
    ("the shared expert without its sigmoid gate", "shared", "", without_shared_gate),
]

FULL, SLIDING = "full_attention", "sliding_attention"
ORIGINAL = 16
SHORT, LONG = [1.0, 1.1, 1.3, 1.2], [1.5, 2.0, 5.0, 9.0]
LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 700.0,
    "short_factor": SHORT,
    "long_factor": LONG,
    "original_max_position_embeddings": ORIGINAL,
    "attention_factor": 1.2,
}


def rope(**changes):
    return {"rope_parameters": LONGROPE | changes}


def switched_on(window):
    return {"use_sliding_window": True, "sliding_window": window, "layer_types": [SLIDING, SLIDING]}


OFF_BY = "a sliding window that is off by {:+d}; its size counts the token itself"
ADDED = (
    "a sliding window of {0} where there is none, as when use_sliding_window is ignored, "
    "or a cache of {0} slots that wraps round"
)
NO_ATTENTION_FACTOR = "LongRoPE's attention factor left out; it applies to short inputs too"
# The cause, the model, the first wrong pass and layer, and the changed keys.
CONFIG_PLANTS = [
    ("the sliding window ignored", "late window", LAYER.format(1), {"layer_types": [FULL, FULL]}),
    ("the sliding window ignored", "mistral", LAYER.format(0), {"sliding_window": None}),
    (OFF_BY.format(1), "late window", LAYER.format(1), {"sliding_window": 6}),
    (OFF_BY.format(-1), "mistral", LAYER.format(0), {"sliding_window": 8}),
    (
        "the sliding window in the wrong layers, as when max_window_layers is not read as the count of full ones",
        "late window",
        LAYER.format(0),
        {"layer_types": [SLIDING, FULL]},
    ),
    (ADDED.format(5), "qwen2", LAYER.format(0), switched_on(5)),
    (ADDED.format(15), "qwen2", f"step.0.{LAYER.format(0)}", switched_on(15)),
    (
        "LongRoPE's long factors at exactly the original length, as when the switch is one token early",
        "short",
        f"step.0.{LAYER.format(0)}",
        rope(original_max_position_embeddings=ORIGINAL - 1),
    ),
    (
        "LongRoPE's long factors, where the golden's context takes the short ones",
        "short",
        LAYER.format(0),
        rope(short_factor=LONG),
    ),
    (
        "LongRoPE's short factors, where the golden's context takes the long ones at every position",
        "long",
        LAYER.format(0),
        rope(long_factor=SHORT),
    ),
    ("LongRoPE's factors ignored", "short", LAYER.format(0), rope(short_factor=[1.0] * 4)),
    (NO_ATTENTION_FACTOR, "short", LAYER.format(0), rope(attention_factor=1.0)),
    (NO_ATTENTION_FACTOR, "long", LAYER.format(0), rope(attention_factor=1.0)),
    (
        "plain RoPE, with neither LongRoPE's factors nor its attention factor",
        "long",
        LAYER.format(0),
        {"rope_parameters": {"rope_type": "default", "rope_theta": 700.0}},
    ),
]
