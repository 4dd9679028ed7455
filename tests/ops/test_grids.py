import gguf
import pytest
import torch

from helpers import random_blocks
from refzoo.ops.blocks import FORMATS, block_size, dequantize
from refzoo.ops.grids import Grid, bit_places, quantize_q6_k, with_codes


def rounded(grid, values):
    return grid.values_(grid.nearest_(grid.in_steps_(values.clone())))


def by_gguf(data, kind):
    return torch.from_numpy(gguf.dequantize(data.numpy(), gguf.GGMLQuantizationType[kind]))


@pytest.mark.parametrize("kind", FORMATS)
def test_the_gguf_package_reads_the_values_that_were_rounded_onto_a_grid(kind):
    torch.manual_seed(0)
    data = random_blocks(kind, 6, 512)
    grid = Grid.of(data, kind)
    before = dequantize(data, kind)
    assert torch.equal(rounded(grid, before), before)

    moved = before + torch.randn(6, 512, generator=torch.Generator().manual_seed(0)) * before.std() / 4
    written = with_codes(data.view(-1, block_size(kind)[1]), kind, grid.codes(moved)).view(data.shape)
    assert not torch.equal(written, data)
    assert torch.equal(by_gguf(written, kind), rounded(grid, moved))


@pytest.mark.parametrize(
    ("kind", "ends"),
    [("Q8_0", (-128, 127)), ("Q4_0", (-8, 7)), ("Q4_K", (0, 15)), ("Q3_K", (-4, 3)), ("Q6_K", (-32, 31))],
)
def test_the_range_of_codes(kind, ends):
    assert (bit_places(kind).lowest, bit_places(kind).highest) == ends


def test_q6_k_is_within_a_step_and_takes_zeros():
    values = torch.randn(8, 256, generator=torch.Generator().manual_seed(0))
    values[0] = 0
    values[1, :16] = 0
    read = by_gguf(quantize_q6_k(values), "Q6_K")
    assert not read[0].any()
    assert ((read - values).abs() <= values.abs().amax(1, keepdim=True) / 31).all()
