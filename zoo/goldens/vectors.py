"""Inputs, parameters and outputs of single ops, for someone who writes one kernel."""

import json
from collections.abc import Callable, Iterator
from itertools import product
from pathlib import Path
from typing import Any

import gguf
import torch
from safetensors.torch import save_file
from torch import Tensor
from torch.func import functional_call

from refzoo.loaders.atomic import replacing_file
from refzoo.loaders.sources import Source
from refzoo.ops import Attention, LayerNorm, RMSNorm, Rope, RopeConfig, Rotate, causal_mask, dequantize
from refzoo.ops.blocks import PLAIN_TYPES, block_size, can_dequantize

from ..decoding import require_count
from .golden_file import METADATA_KEY

Random = Callable[..., Tensor]
Case = tuple[str, dict[str, Any], dict[str, Tensor]]  # the op, its parameters, and its tensors
# Query heads, key heads, head size, rotated width, position, base, scale.
ROPES = (
    (4, 4, 64, 64, 0, 1e4, 1.0),
    (16, 8, 128, 128, 37, 1e6, 1.0),
    (6, 2, 80, 32, 5, 1e4, 1.0),
    (2, 3, 96, 96, 1000, 5e5, 0.25),
    (3, 1, 256, 256, 11, 1e4, 1.0),
    (2, 2, 320, 192, 4095, 1e6, 0.5),
)
# Queries, keys, query heads, key heads, head size, causal.
ATTENTIONS = (
    (7, 7, 4, 4, 32, True),
    (5, 5, 6, 2, 128, True),
    (1, 33, 8, 2, 64, True),
    (3, 20, 4, 1, 160, True),
    (4, 9, 2, 2, 48, False),
)


def op_vectors(out: Source, seed: int = 0) -> Path:
    """Writes one safetensors file. Inputs are float32; outputs are computed in float64 and stored as float32."""
    require_count("seed", seed, least=0)
    generator, path = torch.Generator().manual_seed(seed % 2**64), Path(out).expanduser()

    def random(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator).double()

    cases: list[dict[str, Any]] = []
    tensors: dict[str, Tensor] = {}
    for op, parameters, values in (*_rope(random), *_norms(random), *_attention(random), *_blocks(generator)):
        name = f"{op}.{sum(case['op'] == op for case in cases)}"
        cases.append({"name": name, "op": op, "parameters": parameters, "tensors": list(values)})
        tensors |= {
            f"{name}.{key}": (x.float() if x.is_floating_point() else x).contiguous() for key, x in values.items()
        }
    with replacing_file(path) as file:
        save_file(
            tensors,
            file,
            {METADATA_KEY: json.dumps({"format": "refzoo-op-vectors", "format_version": 1, "cases": cases})},
        )
    return path


def _rope(random: Random) -> Iterator[Case]:
    for settings, neox in product(ROPES, (0, 1)):
        q_heads, k_heads, size, width, position, base, scale = settings
        config = RopeConfig(base, scale, "half" if neox else "adjacent", width)
        rotation = Rope(config, size)(torch.tensor([[position]]), torch.float64)
        inputs = {"q": random(q_heads, size), "k": random(k_heads, size)}
        outputs = {f"{key}_out": Rotate(config.pairing)(x[None, None], rotation)[0, 0] for key, x in inputs.items()}
        names = ("num_q_heads", "num_k_heads", "head_dim", "rope_dims", "position", "freq_base", "freq_scale")
        yield "rope", dict(zip(names, settings, strict=True)) | {"use_neox": neox}, inputs | outputs


def _norms(random: Random) -> Iterator[Case]:
    for (op, kind), (width, eps) in product(
        (("rms_norm", RMSNorm), ("layer_norm", LayerNorm)), ((100, 1e-5), (1024, 1e-6))
    ):
        x = (
            (random(3, width) * torch.tensor([[1e-3], [1.0], [300.0]])).float().double()
        )  # the first row shows the epsilon
        norm = kind(width, eps)
        weights = {name: random(width) for name, _ in norm.named_parameters()}
        yield op, {"eps": eps}, {"x": x, **weights, "out": functional_call(norm, weights, x)}


def _attention(random: Random) -> Iterator[Case]:
    for queries, keys, heads, shared, size, causal in ATTENTIONS:
        q, k, v = random(queries, heads, size), random(keys, shared, size), random(keys, shared, size)
        mask = (
            causal_mask(torch.arange(keys - queries, keys), keys)
            if causal
            else (torch.arange(keys) < keys - 2).expand(queries, -1)
        )
        out = Attention(size**-0.5, explicit=True)(q[None], k[None], v[None], mask[None])[0]
        yield "attention", {"scale": size**-0.5}, {"q": q, "k": k, "v": v, "mask": mask.to(torch.uint8), "out": out}


def _blocks(generator: torch.Generator) -> Iterator[Case]:
    for kind in gguf.GGMLQuantizationType:
        if kind.name not in PLAIN_TYPES and can_dequantize(kind.name):
            blocks = torch.randint(256, (256, block_size(kind.name)[1]), generator=generator, dtype=torch.uint8)
            blocks = blocks[dequantize(blocks, kind.name).abs().amax(1) < 1e4][:8]  # random scales can be NaN or huge
            yield (
                "dequantize",
                {"type": kind.name, "ggml_type": kind.value},
                {"blocks": blocks, "out": dequantize(blocks, kind.name)},
            )
