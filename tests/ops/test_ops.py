"""The ops against plain loops written from their formulas, and against other people's code."""

import ctypes
import math

import gguf
import librosa
import numpy as np
import pytest
import torch

from helpers import DEVICES, close, noise
from refzoo import RefzooError
from refzoo.ops import Attention, KVCache, LogMel, RMSNorm, Rope, RopeConfig, Rotate, dequantize
from refzoo.ops.blocks import FORMATS, PLAIN_TYPES, block_size, can_dequantize
from refzoo.ops.log_mel import mel_filterbank

BLOCK_TYPES = [kind.name for kind in gguf.quants._type_traits]
LEFT_TO_GGUF = [kind for kind in BLOCK_TYPES if kind not in FORMATS and kind not in PLAIN_TYPES]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("pairing", ["half", "adjacent"])
@pytest.mark.parametrize(
    ("head_dim", "width", "base", "scale"), [(8, 8, 1e4, 1), (12, 6, 500, 0.25), (160, 160, 1e6, 1)]
)
def test_rope_equals_a_plain_loop(device, pairing, head_dim, width, base, scale):
    positions = [0, 1, 77]
    rotation = Rope(RopeConfig(base, scale, pairing, width), head_dim)(torch.tensor([positions], device=device))
    for heads in (4, 1):
        x = torch.randn(1, len(positions), heads, head_dim)
        expected = x.clone()
        for token, position in enumerate(positions):
            for pair in range(width // 2):
                angle = position * scale / base ** (2 * pair / width)
                i, j = (pair, pair + width // 2) if pairing == "half" else (2 * pair, 2 * pair + 1)
                a, b = x[0, token, :, i], x[0, token, :, j]
                expected[0, token, :, i] = a * math.cos(angle) - b * math.sin(angle)
                expected[0, token, :, j] = a * math.sin(angle) + b * math.cos(angle)
        close(Rotate(pairing)(x.to(device), rotation), expected, 3e-5)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("explicit", [False, True])
@pytest.mark.parametrize(("queries", "keys", "shared"), [(5, 5, 2), (1, 7, 3), (3, 9, 6), (1, 4, 1)])
def test_attention_equals_a_plain_loop(device, explicit, queries, keys, shared):
    q, k, v = torch.randn(2, queries, 6, 8), torch.randn(2, keys, shared, 8), torch.randn(2, keys, shared, 8)
    mask, bias = torch.rand(2, queries, keys) < 0.7, torch.randn(2, 6, queries, keys)
    mask[:, :, 0], mask[1, 0] = True, False  # one query sees nothing
    expected = torch.zeros(2, queries, 6, 8)
    for row, token, head in np.ndindex(2, queries, 6):
        seen, group = mask[row, token], head // (6 // shared)
        scores = k[row, seen, group] @ q[row, token, head] * 0.3 + bias[row, head, token, seen]
        expected[row, token, head] = scores.softmax(0) @ v[row, seen, group]
    close(Attention(0.3, explicit=explicit)(*(x.to(device) for x in (q, k, v, mask, bias))), expected.flatten(2))


def test_rms_norm_does_not_overflow_float16():
    close(RMSNorm(4).half()(torch.full((4,), 3e4).half()).float(), torch.ones(4), 1e-3)


def test_a_full_cache_is_refused():
    cache = KVCache(1, 1, 4, 1, 2)
    cache.claim(3)
    with pytest.raises(RefzooError, match="holds 4 tokens"):
        cache.next_slots(2)


def test_filterbank_equals_librosas():
    close(mel_filterbank(128).float(), torch.from_numpy(librosa.filters.mel(sr=16000, n_fft=512, n_mels=128)), 1e-7)


def test_log_mel_ignores_padding_and_survives_silence():
    clip = torch.from_numpy(noise(4321))
    padded = torch.stack([torch.cat((clip, torch.ones(900))), torch.zeros(5221)])
    features = LogMel()(padded, torch.tensor([4321, 5221]))
    close(features[0, :28], LogMel()(clip[None])[0])
    assert features.isfinite().all()
    assert not LogMel()(padded[1:], dither=False).any()


def random_blocks(kind):
    return torch.randint(0, 256, (37, 3 * block_size(kind)[1]), dtype=torch.uint8)


def same_bits(ours, theirs):
    numbers = ~theirs.isnan()
    assert torch.equal(ours.isnan(), ~numbers)
    assert torch.equal(ours[numbers].view(torch.int32), theirs[numbers].view(torch.int32))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kind", [kind for kind in BLOCK_TYPES if kind not in LEFT_TO_GGUF])
def test_our_own_dequantisers_equal_ggufs_bit_for_bit(device, kind):
    data = random_blocks(kind)
    with np.errstate(all="ignore"):
        theirs = torch.from_numpy(gguf.dequantize(data.numpy(), gguf.GGMLQuantizationType[kind]))
    same_bits(dequantize(data.to(device), kind).float().cpu(), theirs)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kind", LEFT_TO_GGUF)
def test_types_left_to_gguf_come_back_in_their_rows_and_on_their_device(device, kind):
    """gguf computes these values, so it cannot also judge them. The next test does that."""
    data = random_blocks(kind).to(device)
    values = dequantize(data, kind)
    assert (values.shape, values.dtype, values.device) == ((37, 3 * block_size(kind)[0]), torch.float32, data.device)
    same_bits(values[5:6], dequantize(data[5:6], kind))


@pytest.mark.oracle
@pytest.mark.parametrize("kind", [*FORMATS, *LEFT_TO_GGUF])
def test_dequantised_blocks_equal_ggmls_c_code(kind):
    from llama_cpp import llama_cpp

    blocks = torch.randint(0, 256, (999, block_size(kind)[1]), dtype=torch.uint8)
    ours = dequantize(blocks, kind)
    theirs = torch.empty_like(ours)
    name = kind.lower().replace("_k", "_K")
    dequantize_row = getattr(llama_cpp._lib, f"dequantize_row_{name}")
    dequantize_row.argtypes = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64)
    dequantize_row.restype = None
    dequantize_row(blocks.data_ptr(), theirs.data_ptr(), theirs.numel())
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0, equal_nan=True)


def test_the_common_types_are_written_in_torch():
    common = "Q4_0 Q4_1 Q5_0 Q5_1 Q8_0 Q2_K Q3_K Q4_K Q5_K Q6_K IQ4_NL IQ4_XS"
    assert set(common.split()) == FORMATS.keys()
    assert all(map(can_dequantize, BLOCK_TYPES))
