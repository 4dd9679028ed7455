"""GGUFs whose matrices are random blocks. They use every bit of a format, which a quantiser's output seldom does."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from gguf import LlamaFileType
from torch import Generator, Tensor

from refzoo.loaders.containers.atomic import replacing_file
from refzoo.loaders.containers.gguf_reader import read_gguf
from refzoo.loaders.containers.gguf_writer import Entry, TypedValue, write_gguf
from refzoo.loaders.containers.stored import Stored
from refzoo.ops.blocks import block_size, dequantize

SUBNORMAL = 3e-5  # One block in so many has this scale or less, which float16 holds only as a subnormal number.
SUBNORMAL_EVERY = 7
KEPT_DENSE = ("ffn_gate_inp", "ssm_conv1d")  # llama.cpp never quantises these.


@dataclass(frozen=True)
class Scales:
    """Where a block's float16 numbers are, in bytes. A negative place counts from the block's end."""

    scale: int = 0
    minimum: int | None = None


SCALES = {
    "Q8_0": Scales(),
    "Q5_1": Scales(0, 2),
    "Q5_0": Scales(),
    "Q4_1": Scales(0, 2),
    "Q4_0": Scales(),
    "Q6_K": Scales(-2),
    "Q5_K": Scales(0, 2),
    "Q4_K": Scales(0, 2),
    "Q3_K": Scales(-2),
    "Q2_K": Scales(-4, -2),
    **dict.fromkeys(("IQ4_NL", "IQ4_XS", "IQ3_S", "IQ3_XXS", "IQ2_S", "IQ2_XS", "IQ2_XXS", "IQ1_S"), Scales()),
    "TQ1_0": Scales(-2),
    "TQ2_0": Scales(-2),
}
BLOCK_TYPES = ("F16", "BF16", *SCALES)


def write_random_blocks(path: Path, kind: str, seed: int) -> None:
    """Rewrites an F32 file. Each matrix whose rows are whole blocks becomes random blocks of the same size of value."""
    with path.open("rb") as file:
        metadata, stored = read_gguf(file, path)
    generator = Generator().manual_seed(seed % 2**64)
    tensors = {name: _entry(tensor, kind, generator) for name, tensor in stored.items()}
    architecture = metadata.pop("general.architecture")
    # Some types are only named as a mixture, of which the small one is the purest.
    name = f"MOSTLY_{kind}"
    file_type = LlamaFileType[name if name in LlamaFileType.__members__ else f"{name}_S"]
    values = {**metadata, "general.file_type": int(file_type)}
    keys = {key: TypedValue(value, metadata.types[key]) for key, value in values.items()}
    with replacing_file(path) as new:
        write_gguf(new, architecture, keys, tensors)


def _entry(tensor: Stored, kind: str, generator: Generator) -> Entry:
    values_in_block, _ = block_size(kind)
    is_matrix = len(tensor.shape) > 1 and not any(name in tensor.name for name in KEPT_DENSE)
    if not is_matrix or tensor.shape[-1] % values_in_block:
        return Entry(tensor.shape, tensor.kind, tensor.raw, is_encoded=True)
    size = float(tensor.read().std())
    blocks = partial(random_blocks, kind, tensor.numel // values_in_block, size, generator)
    return Entry(tensor.shape, kind, blocks, is_encoded=True)


def random_blocks(kind: str, count: int, size: float, generator: Generator) -> Tensor:
    """Bytes [count, n], whose values are centred on 0 with a spread of about `size`."""
    _, block_bytes = block_size(kind)
    blocks = torch.randint(256, (count, block_bytes), dtype=torch.uint8, generator=generator)

    def with_scales(scale: Tensor, minimum: Tensor) -> Tensor:
        for place, values in ((SCALES[kind].scale, scale), (SCALES[kind].minimum, minimum)):
            if place is not None:
                start = place % block_bytes
                blocks[:, start : start + 2] = values.half().view(torch.uint8).view(count, 2)
        return blocks

    ones = torch.ones(count)
    by_scale = dequantize(with_scales(ones, 0 * ones), kind)
    by_minimum = dequantize(with_scales(0 * ones, ones), kind)
    has_minimum = SCALES[kind].minimum is not None
    ratio = -by_scale.mean() / by_minimum.mean() if has_minimum else torch.tensor(0.0)
    spread = (by_scale + ratio * by_minimum).square().mean().sqrt()
    scales = size / spread * (0.5 + torch.rand(count, generator=generator))
    if not has_minimum:
        scales *= torch.randint(2, (count,), generator=generator) * 2 - 1
    scales[::SUBNORMAL_EVERY] = scales[::SUBNORMAL_EVERY].clamp(-SUBNORMAL, SUBNORMAL)
    return with_scales(scales, ratio * scales)
