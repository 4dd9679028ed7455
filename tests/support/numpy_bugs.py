"""Bugs planted in examples/numpy_port.py, each of a kind that the linked thread reports.

They were chosen without a look at the mistakes that refzoo can name, so they are a fair test of what it finds.
Run one with `numpy_port.main(model, input, output, bug)`.
"""

import math

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

from numpy_port import PREFILL_TOKENS, Qwen3


def is_type(tensor, name):
    return tensor.tensor_type == GGMLQuantizationType[name]


def writable(tensor):
    """A copy of a quantised tensor, and a view of its bytes with a block in each row."""
    data = np.array(tensor.data)
    _, block_bytes = GGML_QUANT_SIZES[tensor.tensor_type]
    return tensor._replace(data=data), data.reshape(-1, block_bytes)


# Weights and loading


class Q40NibblesInterleaved(Qwen3):
    """A Q4_0 byte is taken to hold two neighbours, and not values j and j + 16.

    https://github.com/1bit-MONSTER/1bit-MONSTER/pull/572
    """

    def dequantize(self, tensor):
        values = super().dequantize(tensor)
        if is_type(tensor, "Q4_0"):
            return values.reshape(-1, 2, 16).transpose(0, 2, 1).reshape(values.shape)
        return values


class Q41ShortHeader(Qwen3):
    """The codes of a Q4_1 block are read from byte 2, as in Q4_0, and not from byte 4.

    https://github.com/ml-explore/mlx/pull/3664
    """

    def dequantize(self, tensor):
        if is_type(tensor, "Q4_1"):
            tensor, blocks = writable(tensor)
            blocks[:, 4:20] = blocks[:, 2:18].copy()
        return super().dequantize(tensor)


class Q4KSplitScales(Qwen3):
    """The last four scales and minima of a Q4_K block lose their top two bits, which are stored apart.

    https://github.com/paiml/trueno/issues/182
    """

    def dequantize(self, tensor):
        if is_type(tensor, "Q4_K"):
            tensor, blocks = writable(tensor)
            blocks[:, 4:12] &= 0x3F
        return super().dequantize(tensor)


class Q6KQuarterWritten(Qwen3):
    """Only the first 32 values of each half of a Q6_K block are written, and the rest stay zero.

    https://github.com/1bit-MONSTER/1bit-MONSTER/issues/734
    """

    def dequantize(self, tensor):
        values = super().dequantize(tensor)
        if is_type(tensor, "Q6_K"):
            values.reshape(-1, 128)[:, 32:] = 0
        return values


class Q80SubnormalScales(Qwen3):
    """A Q8_0 block's scale becomes zero if it is a subnormal float16.

    https://github.com/kekzl/imp/pull/808
    """

    def dequantize(self, tensor):
        if is_type(tensor, "Q8_0"):
            tensor, blocks = writable(tensor)
            exponents = blocks[:, 1] & 0x7C
            blocks[exponents == 0, :2] = 0
        return super().dequantize(tensor)


class AlwaysTied(Qwen3):
    """The logits come from the embedding, even where the file has an output matrix.

    https://github.com/pegainfer-project/pegainfer/pull/544
    """

    def output_matrix(self):
        return self.weights["token_embd"]


# Norms


class FixedEpsilon(Qwen3):
    """Every norm has an epsilon of 1e-6, whatever the file says.

    https://github.com/NVIDIA/cutlass/pull/1112
    """

    def setting(self, key, default=None):
        return 1e-6 if key == "attention.layer_norm_rms_epsilon" else super().setting(key, default)


class NormAfterRope(Qwen3):
    """Queries and keys are rotated first, and normalised afterwards.

    https://github.com/meta-pytorch/torchtune/issues/2809
    """

    def norm_and_rotate(self, x, layer, part):
        name = f"model.layers.{layer}.self_attn.{part}"
        x = self.dump(f"{name}_rope", self.rotate(x))
        return self.dump(f"{name}_norm", self.norm(x, self.weights[f"blk.{layer}.attn_{part}_norm"]))


# RoPE and its scalings


class AdjacentPairs(Qwen3):
    """RoPE turns neighbouring channels together, as for a Llama's GGUF.

    https://github.com/huggingface/candle/issues/3410
    """

    def rotate(self, x):
        width = 2 * len(self.frequencies())
        order = np.r_[0:width:2, 1:width:2, width : self.head_dim]
        return super().rotate(x[..., order])[..., np.argsort(order)]


class LinearScaleTwice(Qwen3):
    """A linear RoPE scaling is applied twice.

    https://github.com/ggml-org/ggml/issues/835
    """

    def frequencies(self):
        if self.setting("rope.scaling.type") == "linear":
            return super().frequencies() / self.setting("rope.scaling.factor")
        return super().frequencies()


class YarnWithoutMagnitude(Qwen3):
    """YaRN slows the frequencies, but does not enlarge cos and sin.

    https://github.com/turboderp-org/exllamav3/issues/259
    """

    def magnitude(self):
        return 1.0 if self.setting("rope.scaling.type") == "yarn" else super().magnitude()


class YarnFromExtendedContext(Qwen3):
    """YaRN's ramp is placed by the extended context, and not by the original one.

    https://github.com/NVIDIA/Megatron-LM/issues/1418
    """

    def yarn_share(self, width, context):
        return super().yarn_share(width, self.setting("context_length"))


class Bfloat16Positions(Qwen3):
    """Positions are rounded to bfloat16, which holds every whole number only up to 256.

    https://github.com/nkalyanv99/UNI-D2/pull/6
    """

    def positions(self):
        fractions, exponents = np.frexp(super().positions())
        return np.ldexp(np.round(fractions * 256) / 256, exponents)


# Attention


class TiledSharedHeads(Qwen3):
    """Query heads take the key heads in rotation, and not in groups.

    https://github.com/onnx/onnx/pull/7274
    """

    def shared_heads(self):
        return np.arange(self.heads) % self.kv_heads


class PowerOfTwoGroups(Qwen3):
    """A query head finds its key head by a shift, which is right only for groups of a power of two.

    https://github.com/paiml/aprender/issues/559
    """

    def shared_heads(self):
        shift = math.ceil(math.log2(self.heads // self.kv_heads))
        return np.arange(self.heads) >> shift


class ScaleByModelWidth(Qwen3):
    """Scores are divided by the root of the model's width, and not of a head's.

    https://github.com/karpathy/ng-video-lecture/pull/6
    """

    def attend(self, q, keys, values):
        return super().attend(q * math.sqrt(self.head_dim / self.setting("embedding_length")), keys, values)


# Tiles and chunks


class ProductDropsTail(Qwen3):
    """A product sums whole groups of 16 columns, and drops those left over.

    https://github.com/1bit-MONSTER/1bit-MONSTER/issues/301
    """

    def product(self, x, matrix):
        columns = x.shape[1] // 16 * 16
        return super().product(x[:, :columns], matrix[:, :columns])


class LastTileUnmasked(Qwen3):
    """A single token gets no mask, so it also attends to the unused slots of the last key tile.

    https://github.com/flashinfer-ai/flashinfer/pull/5090
    """

    def visible(self, key_slots):
        return super().visible(key_slots) | (len(self.slots) == 1)


class SmallRiseNotRescaled(Qwen3):
    """The online softmax rescales its sums only after a large rise of the peak, but always uses the new peak.

    https://github.com/ROCm/rocm-libraries/pull/7194
    """

    def fade(self, peak, new_peak):
        return np.where(new_peak - peak > math.log(256), super().fade(peak, new_peak), 1)


class ChunkMaskFromZero(Qwen3):
    """Each chunk of a prompt is masked as if nothing came before it.

    https://github.com/gittensor-ai-lab/sparkinfer/issues/3
    """

    def visible(self, key_slots):
        if len(self.slots) == 1:
            return super().visible(key_slots)
        return key_slots <= np.arange(len(self.slots))[:, None]


class ChunkOffsetTwice(Qwen3):
    """A chunk's offset in the prompt is added to positions that already count the cached tokens.

    https://github.com/mlx-node/mlx-node/pull/33
    """

    def positions(self):
        # Until a prompt is saved, its earlier chunks are among the dumps. A step has none.
        earlier_chunks = len(self.dumps["model.embed_tokens"]) - 1
        return super().positions() + earlier_chunks * PREFILL_TOKENS


# The cache, and a second request


class HoleAfterPrompt(Qwen3):
    """The first step goes one slot too far, and leaves a slot that is read but was never written.

    https://github.com/microsoft/onnxruntime-genai/pull/2354
    """

    def prefill(self, ids):
        super().prefill(ids)
        self.length += 1


class GrownCacheNotMoved(Qwen3):
    """The cache grows by 1,024 tokens at a time, but its contents are not moved to suit the new strides.

    https://github.com/karpathy/nanochat/issues/187
    """

    def layer_cache(self, layer):
        room = min(math.ceil(self.length / 1024) * 1024, self.capacity)
        shape = (self.layers, 2, room, self.kv_heads, self.head_dim)
        return self.cache[: math.prod(shape)].reshape(shape)[layer]


class CacheNotReset(Qwen3):
    """A request goes on from the tokens of the one before.

    https://github.com/mudler/LocalAI/issues/6747
    """

    def reset(self):
        pass


# Residual wiring


class NormInPlace(Qwen3):
    """A norm writes over its input, which is also the residual.

    https://github.com/GeeeekExplorer/nano-vllm/issues/170
    """

    def norm(self, x, weight):
        x[...] = super().norm(x, weight)
        return x


class StaleResidual(Qwen3):
    """The feed-forward's output is added to the block's input, and not to the stream after attention.

    https://github.com/strutive07/transformer-tensorflow2.0/issues/14
    """

    def block(self, x, layer):
        attended = self.dump(f"model.layers.{layer}.attn_residual", x + self.attention(x, layer))
        return x + self.feed_forward(attended, layer)


# Overflow


class SoftmaxWithoutPeak(Qwen3):
    """The softmax does not subtract the highest score, so `exp` overflows above 88.

    https://github.com/pytorch/executorch/pull/18407
    """

    def raise_peak(self, peak, scores):
        return np.zeros_like(peak)


class SquaresOverflow(Qwen3):
    """A norm's squares have the range of float16, so a value of 256 or more turns its whole row to zeros.

    https://github.com/pytorch/pytorch/pull/133085
    """

    def norm(self, x, weight):
        # The rounding of float16 is left out, since it would give the bug away on any input.
        overflows = (x * x > np.finfo(np.float16).max).any(axis=-1, keepdims=True)
        return np.where(overflows, 0, super().norm(x, weight))


class SigmoidOverflow(Qwen3):
    """The sigmoid is exp(x) / (1 + exp(x)), which is NaN above 88.

    https://github.com/clab/dynet/issues/1525
    """

    def silu(self, x):
        return x * (np.exp(x) / (1 + np.exp(x)))


# Tokens


class ExtraBos(Qwen3):
    """A BOS token is put before the prompt, though Qwen takes none.

    https://github.com/olafurjohannsson/kjarni/issues/50
    """

    def prefill(self, ids):
        # Qwen's configs name the end of a text as their BOS, so a file with no BOS falls back on its end token.
        token = self.file.get_field("tokenizer.ggml.bos_token_id") or self.file.get_field("tokenizer.ggml.eos_token_id")
        super().prefill([token.contents(), *ids])


BUGS = [
    Q40NibblesInterleaved,
    Q41ShortHeader,
    Q4KSplitScales,
    Q6KQuarterWritten,
    Q80SubnormalScales,
    AlwaysTied,
    FixedEpsilon,
    NormAfterRope,
    AdjacentPairs,
    LinearScaleTwice,
    YarnWithoutMagnitude,
    YarnFromExtendedContext,
    Bfloat16Positions,
    TiledSharedHeads,
    PowerOfTwoGroups,
    ScaleByModelWidth,
    ProductDropsTail,
    LastTileUnmasked,
    SmallRiseNotRescaled,
    ChunkMaskFromZero,
    ChunkOffsetTwice,
    HoleAfterPrompt,
    GrownCacheNotMoved,
    CacheNotReset,
    NormInPlace,
    StaleResidual,
    SoftmaxWithoutPeak,
    SquaresOverflow,
    SigmoidOverflow,
    ExtraBos,
]


# A second sample, chosen in the same way


class QuantisedEmbeddingSkipped(Qwen3):
    """The loader skips an embedding that is quantised, so its table stays as it was allocated, all zeros.

    https://github.com/sgl-project/sglang/pull/38363
    """

    def dequantize(self, tensor):
        values = super().dequantize(tensor)
        block_size, _ = GGML_QUANT_SIZES[tensor.tensor_type]
        return np.zeros_like(values) if tensor.name == "token_embd.weight" and block_size > 1 else values


class Q6KUnsignedScales(Qwen3):
    """The signed scales of a Q6_K block's groups are read as unsigned, so a negative one is 256 too high.

    https://github.com/vllm-project/vllm/pull/48926
    """

    def dequantize(self, tensor):
        if not is_type(tensor, "Q6_K"):
            return super().dequantize(tensor)
        tensor, blocks = writable(tensor)
        scales = blocks[:, 192:208].copy()
        blocks[:, 192:208] = 1
        unscaled = super().dequantize(tensor)
        return (unscaled.reshape(-1, 16) * scales.reshape(-1, 1)).reshape(unscaled.shape)


class NormAcrossHeads(Qwen3):
    """The norm of queries and keys takes one mean over all of a token's heads, and not one for each.

    https://github.com/vllm-project/vllm/pull/16311
    """

    def norm(self, x, weight):
        rows = x.reshape(len(x), -1)
        return super().norm(rows, np.tile(weight, rows.shape[1] // len(weight))).reshape(x.shape)


class PartialRopeByHeadWidth(Qwen3):
    """A partial RoPE turns the right number of pairs, but takes their frequencies and partners from the whole head.

    https://github.com/pie-project/pie/issues/602
    """

    def setting(self, key, default=None):
        return self.head_dim if key == "rope.dimension_count" else super().setting(key, default)

    def frequencies(self):
        pairs = super().setting("rope.dimension_count", self.head_dim) // 2
        return super().frequencies() * (np.arange(self.head_dim // 2) < pairs)


class LongRopeByCapacity(Qwen3):
    """LongRoPE's factors are chosen by the size of the cache, so a short request gets the long ones.

    https://github.com/ggml-org/llama.cpp/issues/24823
    """

    def __init__(self, file, longest):
        super().__init__(file, longest)
        self.longest = self.capacity


class HeadsMergedUntransposed(Qwen3):
    """Attention's output is reshaped to a row for each token while the heads are still its first axis.

    https://github.com/jsbaan/transformer-from-scratch/pull/6
    """

    def attend(self, q, keys, values):
        return super().attend(q, keys, values).reshape(q.shape).transpose(1, 0, 2).reshape(len(q), -1)


class UnwantedWindow(Qwen3):
    """A sliding window of 4,096 tokens is applied, though the model has it turned off.

    https://github.com/huggingface/transformers/issues/38002
    """

    def visible(self, key_slots):
        return super().visible(key_slots) & (key_slots > self.slots[:, None] - 4096)

    def raise_peak(self, peak, scores):
        # The window can hide all of the first tile, and a peak of minus infinity would then give NaN.
        return np.maximum(super().raise_peak(peak, scores), np.finfo(np.float32).min)


class RotatedOnlyInCache(Qwen3):
    """Rotated keys are written only to the cache, so a chunk of a prompt attends to its own keys unrotated.

    https://github.com/kvcache-ai/sglang/pull/66
    """

    def rotate(self, x):
        self.unrotated = x  # The keys are rotated after the queries, so they are what is kept.
        return super().rotate(x)

    def attend(self, q, keys, values):
        if len(self.slots) > 1:
            keys = keys.copy()
            keys[self.slots] = self.unrotated
        return super().attend(q, keys, values)


class SiluOnUp(Qwen3):
    """SwiGLU gets its arguments in the wrong order, so the activation goes on the up projection.

    https://github.com/ml-explore/mlx-lm/pull/767
    """

    def feed_forward(self, x, layer):
        name = f"model.layers.{layer}"
        x = self.dump(f"{name}.post_attention_layernorm", self.norm(x, self.weights[f"blk.{layer}.ffn_norm"]))
        gate, up = np.split(self.product(x, self.weights[f"blk.{layer}.ffn_gate_up"]), 2, axis=1)
        self.dump(f"{name}.mlp.gate_proj", gate)
        self.dump(f"{name}.mlp.up_proj", up)
        x = self.dump(f"{name}.mlp.gated", self.silu(up) * gate)
        return self.dump(f"{name}.mlp.down_proj", self.product(x, self.weights[f"blk.{layer}.ffn_down"]))


class FinalNormSkipped(Qwen3):
    """The last block's output goes to the output matrix without the final norm.

    https://github.com/awslabs/keys_values/issues/139
    """

    def norm(self, x, weight):
        return x if weight is self.weights["output_norm"] else super().norm(x, weight)


LATER_BUGS = [
    QuantisedEmbeddingSkipped,
    Q6KUnsignedScales,
    NormAcrossHeads,
    PartialRopeByHeadWidth,
    LongRopeByCapacity,
    HeadsMergedUntransposed,
    UnwantedWindow,
    RotatedOnlyInCache,
    SiluOnUp,
    FinalNormSkipped,
]
