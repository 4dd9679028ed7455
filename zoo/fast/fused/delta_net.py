"""`ops/delta_net.py` for one token a row, with its convolution and its rule."""

import torch
from torch import Tensor, nn

from refzoo.fast.cpu import delta_instructions, instructions
from refzoo.ops import LayerState
from refzoo.ops.causal_convolution import CausalConvolution
from refzoo.ops.delta_net import Decay, DeltaState, GatedDeltaNet
from refzoo.ops.delta_rule import DeltaRule
from refzoo.ops.norms import GatedRMSNorm, UnitNorm

from .fusion import Fusion, Unfusable


def gated_delta_net(fusion: Fusion, module: nn.Module, x: Tensor, state: LayerState | None, residual: Tensor) -> None:
    net = fusion.exact(module, GatedDeltaNet)
    if type(state) is not DeltaState:
        raise Unfusable(f"{fusion.paths[net]} keeps a {type(state).__name__}")
    key_heads, key_dim = net.key_shape
    heads, value_dim = net.value_shape
    mixed = fusion.linear(net.in_proj_qkv, x, "mixed", wait=False)
    b = fusion.linear(net.in_proj_b, x, "b", wait=False)
    a = fusion.linear(net.in_proj_a, x, "a", wait=False)
    z = fusion.linear(net.in_proj_z, x, "z")
    widths = (key_heads * key_dim, key_heads * key_dim, heads * value_dim)
    fits = [part.shape[1] for part in (mixed, b, a, z)] == [sum(widths), heads, heads, heads * value_dim]
    fusion.need(fits and tuple(net.widths) == widths and heads % key_heads == 0, net, "does not fit its parts' widths")

    convolved = fusion.activate(net.act_fn, _convolved(fusion, net.conv1d, mixed, state))
    q_channels, k_channels, v_channels = torch.arange(sum(widths)).split(widths)
    q = fusion.gather(convolved, q_channels, "q", wait=False)
    k = fusion.gather(convolved, k_channels, "k", wait=False)
    v = fusion.gather(convolved, v_channels, "v")
    ones = torch.ones(key_dim, dtype=torch.float32)
    q = fusion.scaled_norm(q, ones, fusion.exact(net.q_norm, UnitNorm).eps, "q_normed", mean=False)
    k = fusion.scaled_norm(k, ones, fusion.exact(net.k_norm, UnitNorm).eps, "k_normed", mean=False)
    beta = fusion.activate(net.beta, b)

    fusion.exact(net.decay, Decay)
    a_log = fusion.weights(net, net.A_log, heads)
    dt_bias = fusion.weights(net, net.dt_bias, heads)
    fusion.program.add(delta_instructions.decay, a, fusion.batch, heads, a_log, dt_bias)
    g = a  # The instruction works in place.

    scale = float(fusion.exact(net.rule, DeltaRule).scale)
    matrix = fusion.carry(net, state, "matrix", heads, key_dim, value_dim)
    readout = fusion.buffer("readout", heads * value_dim)
    sizes = (fusion.batch * heads, heads // key_heads, key_dim, value_dim)
    fusion.program.add(delta_instructions.delta_rule, q, k, v, g, beta, matrix, readout, *sizes, scale)
    fusion.exact(net.readout, nn.Identity)
    fusion.exact(net.state, nn.Identity)

    norm = fusion.exact(net.norm, GatedRMSNorm)
    normed = fusion.scaled_norm(readout, fusion.weights(norm, norm.weight, value_dim), norm.eps, "normed readout")
    fusion.program.add(instructions.activate, z, z.numel(), normed, instructions.Activation.SILU)
    fusion.linear(net.out_proj, z, residual=residual)


def _convolved(fusion: Fusion, module: nn.Module, x: Tensor, state: DeltaState) -> Tensor:
    convolution = fusion.exact(module, CausalConvolution)
    channels = x.shape[1]
    taps = convolution.weight.shape[-1]
    weight = fusion.weights(convolution, convolution.weight, channels, 1, taps)
    window = fusion.carry(convolution, state, "window", taps - 1, channels)
    y = fusion.buffer("convolved", channels)
    fusion.program.add(delta_instructions.convolve, x, y, fusion.batch, channels, taps, weight, window)
    return y
