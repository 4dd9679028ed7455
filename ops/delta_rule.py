"""The gated delta rule, in two forms that agree.

Each head keeps a matrix S [Dk, Dv] that maps keys to values. A token lets it fade by exp(g), and then moves what
it holds for the token's key a share β of the way to its value. The token's output is what S holds for its query.

Both forms take q, k [B, H, T, Dk], v [B, H, T, Dv], g, β [B, H, T] and S [B, H, Dk, Dv]. They give the outputs
[B, H, T, Dv] and the last S. A token with g = 0 and β = 0 leaves S as it was.
"""

import torch
from torch import Tensor, nn

from .norms import at_least_float32


def recurrence(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
    """A token at a time. This is the definition."""
    outputs = []
    for t in range(q.shape[2]):
        query, key, value = q[:, :, t, None], k[:, :, t, None], v[:, :, t, None]  # Each is one row.
        state = state * g[:, :, t, None, None].exp()
        correction = beta[:, :, t, None, None] * (value - key @ state)
        state = torch.addcmul(state, key.mT, correction)
        outputs.append(query @ state)
    return torch.cat(outputs, 2), state


def in_chunks(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: Tensor, size: int
) -> tuple[Tensor, Tensor]:
    """`size` tokens at a time, as matrix products."""
    outputs = []
    for chunk in zip(*(x.split(size, 2) for x in (q, k, v, g, beta)), strict=True):
        output, state = _one_chunk(*chunk, state=state)
        outputs.append(output)
    return torch.cat(outputs, 2), state


def _one_chunk(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, *, state: Tensor) -> tuple[Tensor, Tensor]:
    """Each token's correction depends on those before it, so together they solve one triangular system."""
    beta = beta[..., None]
    since_start = g.cumsum(-1).exp()[..., None]  # [B, H, T, 1]: what is left of the incoming state
    # between[i, j] is what is left at token i of what token j wrote. Each sum of g is taken by itself, since the
    # difference of two running sums would lose a weak decay's digits behind a strong one.
    between = g[..., None].expand(*g.shape, g.shape[-1]).tril(-1).cumsum(-2).exp().tril()
    earlier = (beta * (k @ k.mT) * between).tril(-1)
    missing = beta * (v - since_start * (k @ state))
    corrections = torch.linalg.solve_triangular(earlier, missing, upper=False, unitriangular=True)
    output = since_start * (q @ state) + (q @ k.mT * between) @ corrections
    until_end = between[..., -1, :, None]
    return output, since_start[..., -1:, :] * state + (until_end * k).mT @ corrections


class DeltaRule(nn.Module):
    """The rule for q, k [B, T, K, Dk] and v [B, T, H, Dv], where each run of H / K value heads shares a key head.

    It computes in float32 or better. A `chunk` of 1 makes it the plain recurrence.
    """

    def __init__(self, scale: float, chunk: int = 64) -> None:
        super().__init__()
        self.scale = scale  # of the queries
        self.chunk = chunk

    def forward(self, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """With g, β [B, T, H] and the state [B, H, Dk, Dv], gives the outputs [B, T, H, Dv] and the next state."""
        wide = at_least_float32(v.dtype)
        group = v.shape[2] // k.shape[2]
        q, k = q.repeat_interleave(group, 2), k.repeat_interleave(group, 2)
        with torch.autocast(v.device.type, enabled=False):
            q, k, values, g, beta = (x.transpose(1, 2).to(wide) for x in (q, k, v, g, beta))
            if min(self.chunk, v.shape[1]) == 1:
                output, state = recurrence(q * self.scale, k, values, g, beta, state.to(wide))
            else:
                output, state = in_chunks(q * self.scale, k, values, g, beta, state.to(wide), self.chunk)
        return output.transpose(1, 2).to(v.dtype), state
