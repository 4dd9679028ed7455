"""The arithmetics that a port may compute in, and the types that it may keep its cache in."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional as F

from refzoo.loaders.dtypes import dtype_name, find_dtype
from refzoo.ops.errors import require

from .products import TINY


@dataclass(frozen=True)
class CacheType:
    name: str
    rounded: Callable[[Tensor], Tensor]  # keys or values [B, S, K, Dh], as they come back from such a cache
    no_coarser_than: str | None = None  # an arithmetic whose recorded noise covers this one's


@dataclass(frozen=True)
class Arithmetic:
    name: str
    dtype: torch.dtype
    margin: float = 16  # An error may be this many times the measured noise. Both are squared.
    ggml: bool = False  # Each product's input is rounded to suit its weights' type.
    half_attention: bool = False  # Attention and convolutions pass through float16.
    int8: bool = False  # Matrices and their inputs are rounded to 8 bits.
    cache: CacheType | None = None

    def __str__(self) -> str:
        return f"{self.name} with a {self.cache.name} cache" if self.cache else self.name

    def with_cache(self, cache: CacheType | None) -> "Arithmetic":
        return replace(self, cache=cache)


def _through(dtype: torch.dtype, values: Tensor) -> Tensor:
    top = torch.finfo(dtype).max
    return values.float().clamp(-top, top).to(dtype).to(values.dtype)


def _in_blocks(top_code: int, size: int | None, values: Tensor) -> Tensor:
    """Each block of a token's values has one scale. With no `size`, a block is a head."""
    rows = values.flatten(2)
    size = size or values.shape[-1]
    blocks = F.pad(rows, (0, -rows.shape[-1] % size)).unflatten(-1, (-1, size)).float()
    steps = (blocks.abs().amax(-1, keepdim=True) / top_code).clamp(min=TINY)
    rounded = (blocks / steps).round() * steps
    return rounded.flatten(2)[..., : rows.shape[-1]].reshape(values.shape).to(values.dtype)


FLOAT64 = Arithmetic(dtype_name(torch.float64), torch.float64)
FLOAT32 = Arithmetic(dtype_name(torch.float32), torch.float32, margin=64)
FLOAT16 = Arithmetic(dtype_name(torch.float16), torch.float16)
BFLOAT16 = Arithmetic(dtype_name(torch.bfloat16), torch.bfloat16)
GGML = Arithmetic("ggml", torch.float32, ggml=True, half_attention=True)
GGML_FLOAT32_CACHE = Arithmetic("ggml", torch.float32, margin=64, ggml=True)
# The imitation is the coarsest of the usual schemes, so it needs less of a margin.
INT8 = Arithmetic("int8", torch.float32, margin=4, int8=True)
# A golden records the noise of these. That of int8 would take as long again to measure.
RECORDED = {arithmetic.name: arithmetic for arithmetic in (FLOAT32, FLOAT16, BFLOAT16, GGML)}
ARITHMETICS = RECORDED | {INT8.name: INT8}
CACHE_TYPES = {
    cache.name: cache
    for cache in (
        CacheType(FLOAT16.name, partial(_through, torch.float16), FLOAT16.name),
        CacheType(BFLOAT16.name, partial(_through, torch.bfloat16), BFLOAT16.name),
        CacheType("q8_0", partial(_in_blocks, 127, 32), BFLOAT16.name),
        CacheType("int8", partial(_in_blocks, 127, None), BFLOAT16.name),
        CacheType("fp8", partial(_through, torch.float8_e4m3fn)),
        CacheType("q4_0", partial(_in_blocks, 8, 32)),
    )
}


def parse_arithmetic(name: object) -> Arithmetic:
    require(_spelt(name) in ARITHMETICS, f"the arithmetic must be one of {', '.join(ARITHMETICS)}, not {name}")
    return ARITHMETICS[_spelt(name)]


def parse_cache_type(name: object) -> CacheType | None:
    """A float32 cache rounds nothing, and is None."""
    if name is None or _spelt(name) == FLOAT32.name:
        return None
    require(_spelt(name) in CACHE_TYPES, f"the cache type must be one of float32, {', '.join(CACHE_TYPES)}, not {name}")
    return CACHE_TYPES[_spelt(name)]


def _spelt(name: object) -> str:
    dtype = find_dtype(name)
    return dtype_name(dtype) if dtype else str(name).lower().removeprefix("torch.")
