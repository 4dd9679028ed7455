"""A short convolution over the latest tokens, for each channel alone."""

import torch
from torch import Tensor, nn

from .norms import at_least_float32


class CausalConvolution(nn.Module):
    """y_t = Σ_j weight[:, 0, j] · x_(t − W + 1 + j), so the last of the W taps meets the token itself.

    `window` [B, W − 1, C] holds the inputs before x [B, T, C]. Tokens that are not `real` [B, T] are passed over,
    as if their neighbours stood side by side.
    """

    def __init__(self, channels: int, taps: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(channels, 1, taps))  # the shape that a depthwise nn.Conv1d has
        nn.init.uniform_(self.weight, -(taps**-0.5), taps**-0.5)

    def forward(self, x: Tensor, window: Tensor, real: Tensor | None = None) -> Tensor:
        wide = at_least_float32(x.dtype)
        inputs = _inputs(x, window, real).to(wide)
        y = torch.zeros_like(x, dtype=wide)
        for tap, weight in enumerate(self.weight[:, 0].to(wide).T.contiguous()):
            y.addcmul_(inputs[:, tap : tap + x.shape[1]], weight)
        if real is not None:
            y = _tokens_at(y, _real_first(real).argsort(1))
        return y.to(x.dtype)

    def next_window(self, x: Tensor, window: Tensor, real: Tensor | None = None) -> Tensor:
        inputs = _inputs(x, window, real)
        if real is None:
            return inputs[:, x.shape[1] :].clone()  # A view would keep a whole prompt's inputs alive.
        latest = real.sum(1, keepdim=True) + torch.arange(window.shape[1], device=x.device)
        return _tokens_at(inputs, latest)


def _tokens_at(x: Tensor, places: Tensor) -> Tensor:
    """x [B, T, C] at `places` [B, n]. Indexing copies whole tokens, where `take_along_dim` goes value by value."""
    return x[torch.arange(len(x), device=x.device)[:, None], places]


def _real_first(real: Tensor) -> Tensor:
    """[B, T]: the indices of each row's real tokens, and then those of the others."""
    return real.argsort(dim=1, descending=True, stable=True)


def _inputs(x: Tensor, window: Tensor, real: Tensor | None) -> Tensor:
    if real is not None:
        x = _tokens_at(x, _real_first(real))
    return torch.cat((window.to(x.dtype), x), 1)
