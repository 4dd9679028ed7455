"""Quantised folders. Those in Qwen's FP8 are read, and the others are refused by name."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from refzoo.loaders.containers.folders import Folder
from refzoo.loaders.containers.settings import Settings
from refzoo.loaders.containers.stored import Stored
from refzoo.ops.errors import RefzooError, require

FP8 = "safetensors F8_E4M3"
SCALES = "_scale_inv"
METHODS = {"gptq": "GPTQ", "awq": "AWQ", "mlx": "MLX"}
QUANTISED_ENDING = re.compile(r"(-(unsloth|bnb|mlx|gptq|awq|dwq|int\d|\dbit))+$", re.IGNORECASE)


def fp8_block(folder: Folder, settings: Settings) -> tuple[int, int] | None:
    """The rows and columns that share a scale. None where the folder is not quantised."""
    quantised = settings.section("quantization_config")
    if not quantised.values and "quantization" not in settings:
        return None
    # MLX has a key of its own, and early releases of bitsandbytes name no method.
    unnamed = (
        "bitsandbytes"
        if {"load_in_4bit", "load_in_8bit"} & quantised.values.keys()
        else "an unnamed method (quantization_config)"
    )
    method = "mlx" if "quantization" in settings else quantised.get("quant_method", str, unnamed)
    if method != "fp8":
        name = settings.get("_name_or_path", str, "") or folder.root.name
        base = QUANTISED_ENDING.sub("", name)
        example = f" ({base})" if "_name_or_path" in settings or base != name else ""
        cause = f"the weights are quantised with {METHODS.get(method, method)}, which refzoo does not read"
        raise RefzooError(f"{cause}; use the base model that they were made from{example}, or a GGUF of it")
    quantised.expect({"fmt": "e4m3"})
    rows, columns = map(math.ceil, quantised.numbers("weight_block_size", 2))
    return rows, columns


@dataclass(frozen=True, kw_only=True)
class ScaledFp8(Stored):
    """FP8 codes with a scale for each block, seen as an F32 tensor. The last block along an axis may be partial."""

    codes: Stored  # a matrix, or a stack of them
    scales: Stored
    block: tuple[int, int]
    first_row: int = 0  # among all the rows of `codes`

    def raw(self, start: int = 0, stop: int | None = None) -> Tensor:
        stop = self.first_row + (self._rows if stop is None else min(stop, self._rows))
        start += self.first_row
        height, width = self.codes.shape[-2:]
        rows = torch.arange(start, stop, device="cpu")
        by_matrix = self.scales.read().view(-1, *self.scales.shape[-2:])
        scales = by_matrix[rows // height, rows % height // self.block[0]].repeat_interleave(self.block[1], 1)
        values = self.codes.raw(start, stop).view(torch.float8_e4m3fn).float() * scales[:, :width]
        return values.view(torch.uint8)

    def part(self, start: int, shape: tuple[int, ...]) -> Stored:
        return replace(self, first_row=start // shape[-1], shape=shape, nbytes=4 * math.prod(shape))


def dequantised(tensors: Mapping[str, Stored], block: tuple[int, int]) -> dict[str, Stored]:
    """`tensors`, with each FP8 one and its scales as one tensor."""
    found = dict(tensors)
    for name, codes in tensors.items():
        if codes.kind != FP8:
            continue
        require(len(codes.shape) > 1 and codes.nbytes == codes.numel, f"{name} is FP8, but is no whole matrix")
        *stack, height, width = codes.shape
        shape = (*stack, math.ceil(height / block[0]), math.ceil(width / block[1]))
        scales = found.pop(name + SCALES, None)
        if scales is None or scales.shape != shape or not scales.is_float:
            raise RefzooError(f"{name} is FP8, and needs the floats {name}{SCALES} of shape {list(shape)}")
        as_floats = replace(codes, kind="F32", nbytes=4 * codes.numel)
        found[name] = ScaledFp8(**vars(as_floats), codes=codes, scales=scales, block=block)
    return found
