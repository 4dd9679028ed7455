"""Gated DeltaNet: a token mixer whose state has a fixed size, however long the text."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .causal_convolution import CausalConvolution
from .delta_rule import DeltaRule
from .norms import GatedRMSNorm, UnitNorm, at_least_float32
from .placement import Placement
from .states import LayerState, Mixer


class DeltaState(LayerState):
    def __init__(self, window: Tensor, matrix: Tensor) -> None:
        self.window = window  # [B, W − 1, C]: the convolution's latest inputs
        self.matrix = matrix  # [B, H, Dk, Dv], in float32 or better


class Decay(nn.Module):
    """g = −exp(A_log) · softplus(a + dt_bias): the logarithm of the share of its state that each head keeps."""

    def forward(self, a: Tensor, a_log: Tensor, dt_bias: Tensor) -> Tensor:
        wide = at_least_float32(a.dtype)
        return -a_log.to(wide).exp() * F.softplus(a.to(wide) + dt_bias)


class GatedDeltaNet(Mixer):
    """x [B, T, D] to [B, T, D], through K key heads of width Dk and H value heads of width Dv."""

    def __init__(
        self,
        width: int,
        key_heads: int,
        value_heads: int,
        key_dim: int,
        value_dim: int,
        taps: int = 4,
        eps: float = 1e-6,
    ) -> None:
        super().__init__()
        self.key_shape = (key_heads, key_dim)
        self.value_shape = (value_heads, value_dim)
        self.widths = (key_heads * key_dim, key_heads * key_dim, value_heads * value_dim)  # of q, k and v
        self.in_proj_qkv = nn.Linear(width, sum(self.widths), bias=False)
        self.conv1d = CausalConvolution(sum(self.widths), taps)
        self.act_fn = nn.SiLU()
        self.q_norm = UnitNorm()
        self.k_norm = UnitNorm()
        self.in_proj_b = nn.Linear(width, value_heads, bias=False)
        self.beta = nn.Sigmoid()
        self.in_proj_a = nn.Linear(width, value_heads, bias=False)
        self.A_log = nn.Parameter(torch.empty(value_heads))
        self.dt_bias = nn.Parameter(torch.ones(value_heads))
        self.decay = Decay()
        self.rule = DeltaRule(key_dim**-0.5)
        self.readout = nn.Identity()  # These two name the rule's outputs.
        self.state = nn.Identity()
        self.in_proj_z = nn.Linear(width, value_heads * value_dim, bias=False)
        self.norm = GatedRMSNorm(value_dim, eps)
        self.out_proj = nn.Linear(value_heads * value_dim, width, bias=False)
        if not self.A_log.is_meta:
            self.A_log.data.uniform_(0.01, 16).log_()

    def new_state(self, batch: int, capacity: int, dtype: torch.dtype) -> DeltaState:
        channels, _, taps = self.conv1d.weight.shape
        heads, value_dim = self.value_shape
        _, key_dim = self.key_shape
        window = torch.zeros(batch, taps - 1, channels, dtype=dtype, device=self.A_log.device)
        return DeltaState(window, window.new_zeros(batch, heads, key_dim, value_dim, dtype=at_least_float32(dtype)))

    def forward(self, x: Tensor, placement: Placement | None = None, state: DeltaState | None = None) -> Tensor:
        real = None if placement is None else placement.real
        if state is None:
            state = self.new_state(len(x), 0, x.dtype)
        elif placement is not None:
            state.begin(placement)

        mixed = self.in_proj_qkv(x)
        q, k, v = self.act_fn(self.conv1d(mixed, state.window, real)).split(self.widths, -1)
        state.window = self.conv1d.next_window(mixed, state.window, real)
        q, k = self.q_norm(q.unflatten(-1, self.key_shape)), self.k_norm(k.unflatten(-1, self.key_shape))
        v = v.unflatten(-1, self.value_shape)
        beta = self.beta(self.in_proj_b(x))
        g = self.decay(self.in_proj_a(x), self.A_log, self.dt_bias)
        if real is not None:  # Padding neither fades the state nor writes to it.
            g, beta = g.masked_fill(~real[..., None], 0), beta.masked_fill(~real[..., None], 0)

        readout, matrix = self.rule(q, k, v, g, beta, state.matrix)
        readout = self.readout(readout)
        state.matrix = self.state(matrix)
        z = self.in_proj_z(x).unflatten(-1, self.value_shape)
        return self.out_proj(self.norm(readout, z).flatten(2))
