"""The mistakes that refzoo lists or derives, planted in the NumPy port, each with its cause. `numpy_bugs` has more."""

import math

import ml_dtypes
import numpy as np

from numpy_port import Qwen3


def port(**methods):
    """The port with other methods, each of which gets the right one after `self`."""

    def bound(name, method):
        return lambda self, *arguments: method(self, getattr(Qwen3, name).__get__(self), *arguments)

    return type("Planted", (Qwen3,), {name: bound(name, method) for name, method in methods.items()})


def seeing(visible):
    return port(visible=lambda self, right, keys: right(keys) & visible(self.slots[:, None], keys))


def at(moved):
    return port(positions=lambda self, right: moved(self, right()).astype(np.float32))


def in_steps(moved):
    def prefill(self, right, ids):
        self.prompt = len(ids)
        right(ids)

    def positions(self, right):
        return right() if self.length <= self.prompt else moved(right(), self.prompt)

    return port(prefill=prefill, positions=positions)


def reading(change):
    """`change` takes the port and the layer's keys and values, and gives those that a step reads."""

    def attend(self, right, q, keys, values):
        return right(q, *change(self, keys.copy(), values.copy())) if len(q) == 1 else right(q, keys, values)

    return port(attend=attend)


def with_weights(**sources):
    """Each weight of the second layer is taken from another name."""

    def reset(self, right):
        self.weights |= {f"blk.1.{name}": self.weights[source] for name, source in sources.items()}

    return port(reset=reset)


def plain_attention(weights):
    """`weights` takes the masked scores [H, T, S], and gives the shares of the values."""

    def attend(self, right, q, keys, values):
        keys, values = (cached[: self.length, self.shared_heads()] for cached in (keys, values))
        scores = np.einsum("thd,shd->hts", q, keys) / math.sqrt(self.head_dim)
        shares = weights(np.where(self.visible(np.arange(self.length)), scores, -np.inf))
        return np.einsum("hts,shd->thd", shares, values).reshape(len(q), -1).astype(np.float32)

    return port(attend=attend)


def not_rescaled(output_is_stale):
    def weights(scores):
        first = np.exp(scores[..., :32] - scores[..., :32].max(-1, keepdims=True))
        right = np.exp(scores - scores.max(-1, keepdims=True))
        stale = np.concatenate([first, right[..., 32:]], -1)
        return stale / right.sum(-1, keepdims=True) if output_is_stale else right / stale.sum(-1, keepdims=True)

    return plain_attention(weights)


def own_chunk(scores):
    _, queries, keys = scores.shape
    chunks = np.arange(keys) // 32
    shares = np.exp(scores) * (chunks[-queries:, None] == chunks)
    return shares / shares.sum(-1, keepdims=True)


def whole_tiles(self, right, keys):
    return right(keys) & (keys < self.length // 32 * 32)


def second_layers(self, keys, values):
    cached = self.length - 1
    keys[:cached], values[:cached] = self.layer_cache(1)[:, :cached]
    return keys, values


def lost_past_32(self, right, q, keys, values):
    late = right(q, *(np.concatenate([cached[:32] * 0, cached[32:]]) for cached in (keys, values)))
    return np.where(self.slots[:, None] < 32, right(q, keys, values), late)


def narrow_rope(angles=np.float32, table=np.float32):
    def rotate(self, right, x):
        turns = (self.positions()[:, None, None] * self.frequencies()).astype(angles).astype(np.float64)
        cos, sin = (
            (turn * self.magnitude()).astype(table).astype(np.float32) for turn in (np.cos(turns), np.sin(turns))
        )
        a, b = np.split(x, 2, -1)
        return np.concatenate([a * cos - b * sin, a * sin + b * cos], -1)

    return port(rotate=rotate)


def activation_last(self, right, x, layer):
    x = self.norm(x, self.weights[f"blk.{layer}.ffn_norm"])
    gate, up = np.split(x @ self.weights[f"blk.{layer}.ffn_gate_up"].T, 2, 1)
    return self.dump(f"model.layers.{layer}.mlp.gated", self.silu(gate * up)) @ self.weights[f"blk.{layer}.ffn_down"].T


def norm_over_heads(self, right, x, weight):
    return (
        right(x.reshape(len(x), -1), np.tile(weight, x.shape[1])).reshape(x.shape) if x.ndim == 3 else right(x, weight)
    )


def parallel_block(self, right, x, layer):
    return x + self.attention(x, layer) + self.feed_forward(x, layer)


def uncleared(self, right, x, layer):
    self.sum = right(x, layer) + (self.sum if layer else 0)
    return self.sum


def unrotated_cache(self, right, x, layer, part):
    """The cache gets each key before RoPE, though the pass itself attends rightly."""
    if part == "k":
        self.plain = getattr(self, "plain", {})
        normed = self.norm(x, self.weights[f"blk.{layer}.attn_k_norm"])
        if layer in self.plain:
            self.layer_cache(layer)[0][self.plain[layer][0]] = self.plain[layer][1]
        self.plain[layer] = (self.slots, normed)
    return right(x, layer, part)


def zero_rows(self, right, name, x):
    if name.endswith("1.mlp.down_proj"):
        x[32:] = 0
    return right(name, x)


def other_token(self, right, ids):
    right([*ids[:4], 5, *ids[5:]])


def turned_in_place(self, right, x):
    turned = right(x)
    half = x.shape[-1] // 2
    return np.concatenate(
        [turned[..., :half], right(np.concatenate([turned[..., :half], x[..., half:]], -1))[..., half:]], -1
    )


def turned_by_head(self, right, x):
    slots, self.slots = self.slots, np.arange(x.shape[1])
    turned = right(x.transpose(1, 0, 2)).transpose(1, 0, 2)
    self.slots = slots
    return turned


def with_inputs(kept):
    return port(product=lambda self, right, x, matrix: right(x * (np.arange(x.shape[1]) < kept(x.shape[1])), matrix))


def dumping(name, change):
    return port(dump=lambda self, right, key, x: right(key, change(self, x) if key.endswith(name) else x))


def interleaved(self, right):
    fused = self.weights["blk.0.ffn_gate_up"]
    self.weights["blk.0.ffn_gate_up"] = np.concatenate([fused[0::2], fused[1::2]])


def gate_added(self, x):
    gate, up = (self.dumps[f"model.layers.0.mlp.{part}_proj"][-1] for part in ("gate", "up"))
    return self.silu(gate) + up


def setting(key, value):
    return port(setting=lambda self, right, name, default=None: value if name == key else right(name, default))


ATTEND = "model.layers.0.self_attn.attend"
QUERIES = "model.layers.0.self_attn.q_proj"
ROPE = "model.layers.0.self_attn.q_rope"
PLANTS = [
    ("attention that sees only the first 20 keys", ATTEND, seeing(lambda own, keys: keys < 20)),
    (
        "attention that sees only its own chunk of 32 tokens, and not the cache before it",
        ATTEND,
        plain_attention(own_chunk),
    ),
    ("the first key skipped in each later tile of 32", ATTEND, seeing(lambda own, keys: (keys % 32 > 0) | (keys == 0))),
    ("the last key skipped in each tile of 16", ATTEND, seeing(lambda own, keys: keys % 16 < 15)),
    ("the keys dropped past the last whole tile, or past a limit, of 32", ATTEND, port(visible=whole_tiles)),
    (
        "a cache of 32 slots that wraps round",
        f"step.0.{ATTEND}",
        seeing(lambda own, keys: (keys > own - 32) | (len(own) > 1)),
    ),
    (
        "no causal mask within a tile of 8",
        ATTEND,
        port(visible=lambda self, right, keys: (keys // 8 <= self.slots[:, None] // 8) & (keys < self.length)),
    ),
    ("an online softmax that does not rescale its output between tiles of 32", ATTEND, not_rescaled(True)),
    ("an online softmax that does not rescale its sum between tiles of 32", ATTEND, not_rescaled(False)),
    ("a cache that loses its content when it grows past 32 slots", ATTEND, port(attend=lost_past_32)),
    ("RoPE positions that start again at 0 after 32", ROPE, at(lambda self, positions: positions % 32)),
    ("RoPE positions that stop at a table of 32", ROPE, at(lambda self, positions: positions.clip(max=31))),
    (
        "RoPE positions that count the steps from 0",
        f"step.0.{ROPE}",
        in_steps(lambda positions, prompt: positions - prompt),
    ),
    (
        "RoPE positions that stay at the prompt's length",
        f"step.1.{ROPE}",
        in_steps(lambda positions, prompt: positions * 0 + prompt),
    ),
    ("RoPE frequencies held in float16", ROPE, port(frequencies=lambda self, right: right().astype(np.float16))),
    ("RoPE angles held in bfloat16", ROPE, narrow_rope(angles=ml_dtypes.bfloat16)),
    ("RoPE cosines and sines held in bfloat16", ROPE, narrow_rope(table=ml_dtypes.bfloat16)),
    ("YaRN with its attention factor applied twice", ROPE, port(magnitude=lambda self, right: right() ** 2)),
    ("YaRN's blend with its ends rounded otherwise", ROPE, setting("rope.scaling.yarn_truncate", False)),
    (
        "head grouping in runs of 1 query heads, with the rest on the last key/value head",
        ATTEND,
        port(shared_heads=lambda self, right: np.arange(self.heads).clip(max=self.kv_heads - 1)),
    ),
    ("a Q/K norm over all heads at once", "model.layers.0.self_attn.q_norm", port(norm=norm_over_heads)),
    (
        "a norm with no epsilon, on a row of zeros",
        "model.layers.0.input_layernorm",
        setting("attention.layer_norm_rms_epsilon", 0.0),
    ),
    (
        "two steps in swapped order: the activation function after the product",
        "model.layers.0.mlp.gated",
        port(feed_forward=activation_last),
    ),
    ("RoPE done in place, so that the second half reads the rotated first half", ROPE, port(rotate=turned_in_place)),
    ("RoPE positions that run along the heads, in place of the tokens", ROPE, port(rotate=turned_by_head)),
    ("a product over only the first of 2 shards of its inputs", QUERIES, with_inputs(lambda width: width // 2)),
    ("a product that drops its last 1 inputs", QUERIES, with_inputs(lambda width: width - 1)),
    ("a soft cap of 20 on the logits", "lm_head", dumping("lm_head", lambda self, x: 20 * np.tanh(x / 20))),
    (
        "the gate added to the up projection, in place of their product",
        "model.layers.0.mlp.gated",
        dumping("0.mlp.gated", gate_added),
    ),
    # Those from here on are not listed, but follow from rules.
    (
        "the weight of input_layernorm in post_attention_layernorm",
        "model.layers.1.post_attention_layernorm",
        with_weights(ffn_norm="blk.1.attn_norm"),
    ),
    (
        "the weights of the previous layer in mlp.down_proj",
        "model.layers.1.mlp.down_proj",
        with_weights(ffn_down="blk.0.ffn_down"),
    ),
    (
        "post_attention_layernorm reading the block's input as its input",
        "model.layers.0.post_attention_layernorm",
        port(block=parallel_block),
    ),
    (
        "a buffer that is not cleared: mlp adds to its values from the previous layer",
        "model.layers.1",
        port(feed_forward=uncleared),
    ),
    ("a cache that holds self_attn.k_norm as its keys", f"step.0.{ATTEND}", port(norm_and_rotate=unrotated_cache)),
    (
        "a cache that holds keys and values swapped, in every slot",
        f"step.0.{ATTEND}",
        reading(lambda self, k, v: (v, k)),
    ),
    (
        "a cache that holds the keys and values of the next layer",
        f"step.0.{ATTEND}",
        reading(second_layers),
    ),
    (
        "rows of zeros that were never written, at position 32 to 36",
        "model.layers.1.mlp.down_proj",
        port(dump=zero_rows),
    ),
    ("a fused gate_up_proj that is split row by row", "model.layers.0.mlp.gate_proj", port(reset=interleaved)),
    (
        "model.norm applied twice",
        "model.norm",
        dumping("model.norm", lambda self, x: self.norm(x, self.weights["output_norm"])),
    ),
    (
        "rows that lie one position early",
        "model.embed_tokens",
        dumping("embed_tokens", lambda self, x: np.roll(x, -1, 0)),
    ),
    ("a wrong token: position 4 is token 5", "model.embed_tokens", port(prefill=other_token)),
]
