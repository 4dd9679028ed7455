"""A linear layer that reaches the memory's bandwidth on a single row, with PyTorch alone."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

SMALL = 2**16  # weights; below it, starting the threads costs more than they save


class Linear(nn.Linear):
    """On one row, `F.linear` can use a single CPU thread. As a batch of products, each thread gets its own rows."""

    def forward(self, x: Tensor) -> Tensor:
        weight, columns = self.weight, self.in_features
        if (
            x.numel() == columns
            and x.is_cpu
            and x.dtype == torch.float32
            and weight.numel() >= SMALL
            and weight.is_contiguous()
        ):
            rows, threads = len(weight), torch.get_num_threads()
            parts = math.gcd(rows, 32) if rows % threads else threads
            # A transposed row, not a reshaped one: its strides choose a BLAS routine that is three times as fast.
            y = torch.bmm(weight.view(parts, -1, columns), x.reshape(1, columns).T.expand(parts, -1, -1))
            y = y.view(*x.shape[:-1], -1)
            return y if self.bias is None else y + self.bias
        return F.linear(x, weight, self.bias)


def speed_up_rows(module: nn.Module) -> None:
    for layer in module.modules():
        if type(layer) is nn.Linear:
            layer.__class__ = Linear
