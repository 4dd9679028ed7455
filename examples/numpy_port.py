"""A port of Qwen3 to float32 NumPy, which saves its tensors under a golden's names.

    python numpy_port.py MODEL.gguf INPUT OUTPUT

INPUT is a golden, or the JSON that `refzoo check` writes. OUTPUT is a folder, which gets a `.npy` file for each tensor.
In shapes, T is the tokens of a pass, H the query heads, K the key and value heads, and Dh a head's width.
"""

import json
import math
import sys
from collections import defaultdict
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy import ndarray
from safetensors import safe_open

CONTEXT = 4096  # the least that the cache holds, in tokens
PREFILL_TOKENS = 128
KEY_TILE = 32
ROW_TILE = 256
UNSUPPORTED = 77  # `refzoo check` reports a case with this exit status as skipped.
FUSED = {"attn_qkv": ("attn_q", "attn_k", "attn_v"), "ffn_gate_up": ("ffn_gate", "ffn_up")}


class Qwen3:
    def __init__(self, file: gguf.GGUFReader, longest: int) -> None:
        """`longest` is the most tokens that a request will have, with its steps."""
        self.file = file
        self.longest = longest
        self.layers = self.setting("block_count")
        self.heads = self.setting("attention.head_count")
        self.kv_heads = self.setting("attention.head_count_kv", self.heads)
        self.head_dim = self.setting("attention.key_length", self.setting("embedding_length") // self.heads)
        self.eps = self.setting("attention.layer_norm_rms_epsilon")
        self.weights = {tensor.name.removesuffix(".weight"): self.dequantize(tensor) for tensor in file.tensors}
        for layer in range(self.layers):
            for fused, parts in FUSED.items():
                matrices = [self.weights.pop(f"blk.{layer}.{part}") for part in parts]
                self.weights[f"blk.{layer}.{fused}"] = np.concatenate(matrices)
        self.capacity = math.ceil(max(longest, CONTEXT) / KEY_TILE) * KEY_TILE
        self.cache = np.zeros(self.layers * 2 * self.capacity * self.kv_heads * self.head_dim, np.float32)
        self.length = 0  # the tokens in the cache, with those of the current pass
        self.slots = np.arange(0)  # where the current pass's tokens go
        self.dumps: dict[str, list[ndarray]] = defaultdict(list)

    def setting(self, key: str, default: Any = None) -> Any:
        field = self.file.get_field(f"qwen3.{key}")
        return default if field is None else field.contents()

    def dequantize(self, tensor: gguf.ReaderTensor) -> ndarray:
        return np.asarray(gguf.dequantize(tensor.data, tensor.tensor_type))

    def output_matrix(self) -> ndarray:
        return self.weights.get("output", self.weights["token_embd"])  # A tied model stores only the embedding.

    def dump(self, name: str, x: ndarray) -> ndarray:
        self.dumps[name].append(x.copy())
        return x

    def reset(self) -> None:
        self.length = 0  # The old keys can stay, since the mask hides them.

    def reject(self, count: int) -> None:
        self.length -= count

    def prefill(self, ids: list[int]) -> None:
        for start in range(0, len(ids), PREFILL_TOKENS):
            self.forward(ids[start : start + PREFILL_TOKENS])

    def forward(self, ids: list[int]) -> ndarray:
        self.slots = self.length + np.arange(len(ids))
        self.length += len(ids)
        x = self.dump("model.embed_tokens", self.weights["token_embd"][ids])
        for layer in range(self.layers):
            x = self.dump(f"model.layers.{layer}", self.block(x, layer))
        x = self.dump("model.norm", self.norm(x, self.weights["output_norm"]))
        return self.dump("lm_head", self.product(x, self.output_matrix()))

    def block(self, x: ndarray, layer: int) -> ndarray:
        x = self.dump(f"model.layers.{layer}.attn_residual", x + self.attention(x, layer))
        return x + self.feed_forward(x, layer)

    def attention(self, x: ndarray, layer: int) -> ndarray:
        name = f"model.layers.{layer}"
        x = self.dump(f"{name}.input_layernorm", self.norm(x, self.weights[f"blk.{layer}.attn_norm"]))
        qkv = self.product(x, self.weights[f"blk.{layer}.attn_qkv"]).reshape(len(x), -1, self.head_dim)
        q, k, v = np.split(qkv, [self.heads, self.heads + self.kv_heads], axis=1)
        for part, heads in {"q": q, "k": k, "v": v}.items():
            self.dump(f"{name}.self_attn.{part}_proj", heads.reshape(len(x), -1))
        q = self.norm_and_rotate(q, layer, "q")
        keys, values = self.layer_cache(layer)
        keys[self.slots] = self.norm_and_rotate(k, layer, "k")
        values[self.slots] = v
        x = self.dump(f"{name}.self_attn.attend", self.attend(q, keys, values))
        return self.dump(f"{name}.self_attn.o_proj", self.product(x, self.weights[f"blk.{layer}.attn_output"]))

    def feed_forward(self, x: ndarray, layer: int) -> ndarray:
        name = f"model.layers.{layer}"
        x = self.dump(f"{name}.post_attention_layernorm", self.norm(x, self.weights[f"blk.{layer}.ffn_norm"]))
        gate, up = np.split(self.product(x, self.weights[f"blk.{layer}.ffn_gate_up"]), 2, axis=1)
        self.dump(f"{name}.mlp.gate_proj", gate)
        self.dump(f"{name}.mlp.up_proj", up)
        x = self.dump(f"{name}.mlp.gated", self.silu(gate) * up)
        return self.dump(f"{name}.mlp.down_proj", self.product(x, self.weights[f"blk.{layer}.ffn_down"]))

    def product(self, x: ndarray, matrix: ndarray) -> ndarray:
        tiles = [x @ matrix[start : start + ROW_TILE].T for start in range(0, len(matrix), ROW_TILE)]
        return np.concatenate(tiles, axis=1)

    def norm(self, x: ndarray, weight: ndarray) -> ndarray:
        return x / np.sqrt(np.mean(x * x, axis=-1, keepdims=True) + self.eps) * weight

    def silu(self, x: ndarray) -> ndarray:
        with np.errstate(over="ignore"):  # An infinite divisor gives 0, which is right.
            return x / (1 + np.exp(-x))

    def norm_and_rotate(self, x: ndarray, layer: int, part: str) -> ndarray:
        name = f"model.layers.{layer}.self_attn.{part}"
        x = self.dump(f"{name}_norm", self.norm(x, self.weights[f"blk.{layer}.attn_{part}_norm"]))
        return self.dump(f"{name}_rope", self.rotate(x))

    def rotate(self, x: ndarray) -> ndarray:
        angles = self.positions()[:, None, None] * self.frequencies().astype(np.float32)  # [T, 1, pairs]
        cos = np.cos(angles) * self.magnitude()
        sin = np.sin(angles) * self.magnitude()
        pairs = angles.shape[-1]
        a, b, rest = np.split(x, [pairs, 2 * pairs], axis=-1)
        return np.concatenate([a * cos - b * sin, a * sin + b * cos, rest], axis=-1)

    def positions(self) -> ndarray:
        return self.slots.astype(np.float32)

    def frequencies(self) -> ndarray:
        width = self.setting("rope.dimension_count", self.head_dim)
        plain = self.setting("rope.freq_base") ** -(np.arange(0, width, 2) / width)
        slowed = plain / self.setting("rope.scaling.factor", 1.0)
        kind = self.setting("rope.scaling.type", "linear")
        original = self.setting("rope.scaling.original_context_length", self.setting("context_length"))
        if kind == "longrope":
            return slowed / self.weights["rope_factors_long" if self.longest > original else "rope_factors_short"]
        share = self.yarn_share(width, original) if kind == "yarn" else float(kind == "linear")
        return (slowed * share + plain * (1 - share)) / self.weights.get("rope_freqs", 1.0)

    def yarn_share(self, width: int, context: int) -> ndarray:
        """How much of the slowing each pair gets: none if it turns often in the context, and all if it turns seldom."""
        turns = [self.setting("rope.scaling.yarn_beta_fast", 32), self.setting("rope.scaling.yarn_beta_slow", 1)]
        low, high = (width / 2 * math.log(context / (n * math.tau), self.setting("rope.freq_base")) for n in turns)
        if self.setting("rope.scaling.yarn_truncate", True):
            low, high = math.floor(low), math.ceil(high)
        low, high = max(low, 0), min(high, width - 1)
        return np.clip((np.arange(width // 2) - low) / (high - low or 1e-3), 0, 1)

    def magnitude(self) -> float:
        gain = self.setting("rope.scaling.attn_factor", 1.0)
        if self.setting("rope.scaling.type") == "yarn":
            return gain * (1 + 0.1 * math.log(max(self.setting("rope.scaling.factor"), 1)))
        return gain

    def layer_cache(self, layer: int) -> ndarray:
        """A view of the layer's keys and values, [2, capacity, K, Dh]."""
        return self.cache.reshape(self.layers, 2, self.capacity, self.kv_heads, self.head_dim)[layer]

    def attend(self, q: ndarray, keys: ndarray, values: ndarray) -> ndarray:
        """An online softmax: the sums are kept relative to the highest score so far, so that no `exp` overflows."""
        q = q.transpose(1, 0, 2) / math.sqrt(self.head_dim)  # [H, T, Dh]
        shared = self.shared_heads()
        peak = np.full_like(q[..., :1], -np.inf)
        total = np.zeros_like(peak)
        mixed = np.zeros_like(q)
        for start in range(0, self.length, KEY_TILE):
            tile = slice(start, start + KEY_TILE)
            scores = q @ keys[tile, shared].transpose(1, 2, 0)  # [H, T, KEY_TILE]
            scores = np.where(self.visible(start + np.arange(KEY_TILE)), scores, -np.inf)
            new_peak = self.raise_peak(peak, scores)
            fade = self.fade(peak, new_peak)
            shares = np.exp(scores - new_peak)
            total = total * fade + shares.sum(axis=-1, keepdims=True)
            mixed = mixed * fade + shares @ values[tile, shared].transpose(1, 0, 2)
            peak = new_peak
        return (mixed / total).transpose(1, 0, 2).reshape(len(self.slots), -1)

    def shared_heads(self) -> ndarray:
        """The key and value head that each query head reads."""
        return np.arange(self.heads) // (self.heads // self.kv_heads)

    def visible(self, key_slots: ndarray) -> ndarray:
        return key_slots <= self.slots[:, None]

    def raise_peak(self, peak: ndarray, scores: ndarray) -> ndarray:
        return np.maximum(peak, scores.max(axis=-1, keepdims=True))

    def fade(self, peak: ndarray, new_peak: ndarray) -> ndarray:
        return np.exp(peak - new_peak)

    def save(self, folder: Path, prefix: str, rows: slice = slice(None)) -> None:
        """Writes what was dumped, with a prompt's chunks joined."""
        for name, chunks in self.dumps.items():
            np.save(folder / f"{prefix}{name}.npy", np.concatenate(chunks)[rows])


def is_supported(file: gguf.GGUFReader) -> bool:
    is_qwen3 = file.fields["general.architecture"].contents() == "qwen3"
    is_pooled = "qwen3.pooling_type" in file.fields  # An embedder or a reranker has another head.
    has_biases = any(tensor.name.endswith(".bias") for tensor in file.tensors)
    return is_qwen3 and not is_pooled and not has_biases


def read_requests(path: Path) -> list[dict[str, Any]]:
    if path.suffix != ".safetensors":
        return json.loads(path.read_text())["requests"]
    with safe_open(path, "numpy") as golden:
        inputs = json.loads(golden.metadata()["refzoo"])["inputs"]
    return [{"prompt_ids": inputs["prompt_ids"], "step_ids": inputs["token_ids"][: inputs["steps"]]}]


def main(model: str | Path, input: str | Path, output: str | Path, port: type[Qwen3] = Qwen3) -> int:
    if Path(model).is_dir() or not is_supported(file := gguf.GGUFReader(model)):
        print("This port runs only a GGUF of a Qwen3 language model with no biases.", file=sys.stderr)
        return UNSUPPORTED
    requests = read_requests(Path(input))
    engine = port(file, max(len(request["prompt_ids"]) + len(request["step_ids"]) for request in requests))
    folder = Path(output)
    folder.mkdir(parents=True, exist_ok=True)
    for number, request in enumerate(requests):
        prefix = f"request.{number}." if number else ""
        engine.reset()
        engine.dumps.clear()
        engine.prefill(request["prompt_ids"])
        engine.save(folder, prefix)
        # A case for `--features rollback` gives its steps in rounds, whose last tokens may be rejected.
        rounds = request.get("rounds") or [{"ids": [token], "accepted": 1} for token in request["step_ids"]]
        step = 0
        for one in rounds:
            engine.dumps.clear()
            engine.forward(one["ids"])
            engine.reject(len(one["ids"]) - one["accepted"])
            for row in range(one["accepted"]):
                engine.save(folder, f"{prefix}step.{step}.", slice(row, row + 1))
                step += 1
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]) if len(sys.argv) == 4 else __doc__)
