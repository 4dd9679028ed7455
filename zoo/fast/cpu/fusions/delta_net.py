"""`ops/delta_net.py` for one token a row, with its convolution and its rule."""

import torch
from torch import Tensor, nn

from refzoo.ops import LayerState
from refzoo.ops.causal_convolution import CausalConvolution
from refzoo.ops.delta_net import Decay, DeltaState, GatedDeltaNet
from refzoo.ops.delta_rule import DeltaRule
from refzoo.ops.norms import GatedRMSNorm, UnitNorm

from .. import delta_instructions, instructions
from ..fusion import Fusion, Unfusable
from ..restated import DIGESTS
from . import MIXERS, Stream


def gated_delta_net(fusion: Fusion, net: GatedDeltaNet, x: Tensor, stream: Stream, state: LayerState | None) -> None:
    if type(state) is not DeltaState:
        raise Unfusable(f"{fusion.path_of(net)} keeps a {type(state).__name__}")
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
    q = _unit_norm(fusion, net.q_norm, q, key_dim, "q_normed")
    k = _unit_norm(fusion, net.k_norm, k, key_dim, "k_normed")
    beta = fusion.activate(net.beta, b)
    g = _decay(fusion, net, a)

    scale = float(fusion.exact(net.rule, DeltaRule).scale)
    matrix = fusion.carry(net, state, "matrix", heads, key_dim, value_dim)
    readout = fusion.buffer("readout", heads * value_dim)
    sizes = (fusion.batch * heads, heads // key_heads, key_dim, value_dim)
    fusion.program.add(delta_instructions.delta_rule, q, k, v, g, beta, matrix, readout, *sizes, scale)
    fusion.exact(net.readout, nn.Identity)
    fusion.exact(net.state, nn.Identity)
    fusion.linear(net.out_proj, _gated_norm(fusion, net.norm, readout, z, value_dim), residual=stream.x)


def _convolved(fusion: Fusion, module: nn.Module, x: Tensor, state: DeltaState) -> Tensor:
    convolution = fusion.exact(module, CausalConvolution)
    channels = x.shape[1]
    taps = convolution.weight.shape[-1]
    weight = fusion.weights(convolution, convolution.weight, channels, 1, taps)
    window = fusion.carry(convolution, state, "window", taps - 1, channels)
    y = fusion.buffer("convolved", channels)
    fusion.program.add(delta_instructions.convolve, x, y, fusion.batch, channels, taps, weight, window)
    return y


def _unit_norm(fusion: Fusion, module: nn.Module, x: Tensor, width: int, name: str) -> Tensor:
    ones = torch.ones(width, dtype=torch.float32)
    return fusion.scaled_norm(x, ones, fusion.exact(module, UnitNorm).eps, name, mean=False)


def _decay(fusion: Fusion, net: GatedDeltaNet, a: Tensor) -> Tensor:
    """In place."""
    fusion.exact(net.decay, Decay)
    heads = a.shape[1]
    a_log = fusion.weights(net, net.A_log, heads)
    dt_bias = fusion.weights(net, net.dt_bias, heads)
    fusion.program.add(delta_instructions.decay, a, fusion.batch, heads, a_log, dt_bias)
    return a


def _gated_norm(fusion: Fusion, module: nn.Module, x: Tensor, z: Tensor, width: int) -> Tensor:
    """The result takes the place of z."""
    norm = fusion.exact(module, GatedRMSNorm)
    normed = fusion.scaled_norm(x, fusion.weights(norm, norm.weight, width), norm.eps, "normed readout")
    fusion.program.add(instructions.activate, z, z.numel(), normed, instructions.Activation.SILU)
    return z


MIXERS[GatedDeltaNet] = gated_delta_net
DIGESTS["refzoo.ops.causal_convolution"] = "13320d3a3df113ce"
DIGESTS["refzoo.ops.delta_net"] = "cddec2e7814e6620"
DIGESTS["refzoo.ops.delta_rule"] = "050918320b3c2909"
