"""The delta rule and the causal convolution against plain loops written from their formulas."""

import math

import numpy as np
import pytest
import torch

import refzoo
from helpers import DEVICES, close, nmse
from refzoo.ops import CausalConvolution, DeltaRule, OffsetRMSNorm
from refzoo.ops.norms import UnitNorm
from refzoo.tiny_models import tiny_model


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def inputs(tokens, strongest):
    """Two key heads and four value heads. Weak decays stand among strong ones."""
    q, k = (torch.nn.functional.normalize(torch.randn(2, tokens, 2, 5), dim=-1) for _ in "qk")
    g = -strongest * torch.rand(2, tokens, 4) ** 12
    return q, k, torch.randn(2, tokens, 4, 3), g, torch.rand(2, tokens, 4), torch.randn(2, 4, 5, 3)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("chunk", [1, 4, 64])
def test_the_rule_equals_a_plain_loop(device, chunk):
    given = [x.double() for x in inputs(9, 3.0)]
    q, k, v, g, beta, state = (x.numpy().copy() for x in given)
    expected = np.zeros_like(v)
    for row, token, head in np.ndindex(2, 9, 4):
        key, matrix = k[row, token, head // 2], state[row, head]
        matrix *= math.exp(g[row, token, head])
        matrix += np.outer(key, beta[row, token, head] * (v[row, token, head] - matrix.T @ key))
        expected[row, token, head] = matrix.T @ q[row, token, head // 2] * 0.3
    output, last = DeltaRule(0.3, chunk)(*(x.to(device) for x in given))
    close(output, torch.from_numpy(expected), 1e-13)
    close(last, torch.from_numpy(state), 1e-13)


@pytest.mark.parametrize("tokens", [2, 63, 64, 65, 129])
@pytest.mark.parametrize("strongest", [0.01, 316.0])
def test_chunks_in_float32_equal_the_recurrence_in_float64_with_gradients(tokens, strongest):
    def results(rule, given):
        given = [x.clone().requires_grad_() for x in given]
        output, state = rule(*given)
        return output, state, *torch.autograd.grad(output.sin().sum() + state.sin().sum(), given)

    given = inputs(tokens, strongest)
    exact = results(DeltaRule(0.3, chunk=1), [x.double() for x in given])
    for ours, expected in zip(results(DeltaRule(0.3), given), exact, strict=True):
        assert nmse(ours.detach(), expected.detach()) < 1e-11


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("taps", [1, 4])
@torch.no_grad()
def test_the_convolution_passes_over_padding(device, taps):
    convolution, x, window = CausalConvolution(3, taps).to(device), torch.randn(3, 6, 3), torch.randn(3, taps - 1, 3)
    real = torch.tensor([[1, 1, 1, 1, 1, 1], [0, 1, 0, 0, 1, 0], [0, 0, 0, 0, 0, 0]]).bool()
    given = [part.to(device) for part in (x, window, real)]
    y, last = convolution(*given), convolution.next_window(*given)
    for row in range(3):
        seen = list(window[row])
        for token in real[row].nonzero()[:, 0]:
            seen.append(x[row, token])
            close(y[row, token], sum(convolution.weight[:, 0, tap].cpu() * seen[tap - taps] for tap in range(taps)))
        assert last[row].tolist() == [value.tolist() for value in seen[len(seen) - taps + 1 :]]


def test_the_norms_keep_small_numbers():
    close(UnitNorm()(torch.tensor([3e-4, 4e-4])), torch.tensor([3e-4, 4e-4]) / math.sqrt(25e-8 + 1e-6))
    norm = OffsetRMSNorm(1000).bfloat16()
    norm.weight.data.fill_(0.003)  # 1.003 is 1 in bfloat16.
    x = torch.randn(1000).bfloat16()
    assert float((norm(x).detach().float() / (x.float() / x.float().square().mean().sqrt())).mean()) == pytest.approx(
        1.003, 3e-4
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_state_stays_float32(dtype):
    model = tiny_model("qwen3_5")
    model.module.to(dtype)
    with refzoo.capture(model.module, "*.linear_attn.state", "*.linear_attn.decay") as seen:
        model.generate("It is what", 3)
    assert {call.dtype for calls in seen.values() for call in calls} == {torch.float32}


def test_a_patched_state_is_the_one_that_goes_on():
    model = tiny_model("qwen3_5")
    cache = model.module.new_cache(1, 8)
    with refzoo.patch(model.module, {"*.0.linear_attn.state": torch.zeros_like}):
        model.module(torch.tensor([[1, 2, 3]]), cache=cache)
    assert not cache.states[0].matrix.any()
    assert cache.states[2].matrix.any()
