"""The block types that the `gguf` package names but cannot dequantise."""

import gguf
import numpy as np
import pytest
import torch

from helpers import close
from refzoo.ops import dequantize
from refzoo.ops.blocks import block_size, can_dequantize


def test_every_type_of_the_gguf_package_is_read():
    assert [kind.name for kind in gguf.GGMLQuantizationType if not can_dequantize(kind.name)] == []


def test_q1_0_is_a_scale_and_a_bit_for_each_sign():
    signs = np.random.default_rng(0).integers(2, size=(512, 2, 128), dtype=np.uint8)
    scales = np.random.default_rng(1).random((512, 2, 1)).astype(np.float16)
    blocks = np.concatenate((scales.view(np.uint8), np.packbits(signs, -1, bitorder="little")), -1)
    expected = torch.from_numpy(np.where(signs, scales, -scales)).float().flatten(1)
    close(dequantize(torch.from_numpy(blocks).flatten(1), "Q1_0"), expected, 0)


@pytest.mark.parametrize(("kind", "first_code"), [("Q8_1", 8), ("Q8_K", 4)])
def test_the_types_with_a_float32_scale(kind, first_code):
    values, size = block_size(kind)
    blocks = torch.randint(256, (3, size), dtype=torch.uint8)
    scales = torch.tensor([[0.5], [-0.1], [3.0]])
    blocks[:, :4] = scales.view(torch.uint8)
    close(dequantize(blocks, kind), blocks[:, first_code : first_code + values].view(torch.int8) * scales, 0)
