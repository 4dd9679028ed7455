"""A linear layer that shares one row's product among the threads, for machines on which `F.linear` does not."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from itertools import cycle, islice
from statistics import median
from timeit import timeit

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from refzoo.loaders.edits import has_shipped_forward, same_maths_as

FEWEST_WEIGHTS = 2**16  # Below this, starting the threads costs more than they save.
TIMED_WEIGHTS = 2**21  # in one trial
TRIALS = 7
NEEDED_GAIN = 1.2  # So brief a measurement is noisy, and in a draw `nn.Linear` stays.


def threaded_product(x: Tensor, weight: Tensor) -> Tensor:
    """One row x [columns] times Wᵀ, as a batch of products, so that each thread gets rows of its own."""
    rows, columns = weight.shape
    threads = torch.get_num_threads()
    parts = math.gcd(rows, 32) if rows % threads else threads
    # The strides of a transposed row choose a BLAS routine that is three times as fast as a reshaped row's.
    return torch.bmm(weight.view(parts, -1, columns), x.reshape(1, columns).T.expand(parts, -1, -1))


@same_maths_as(nn.Linear)
class ThreadedLinear(nn.Linear):
    _threads: int  # the number with which it was found to be faster

    def forward(self, x: Tensor) -> Tensor:
        weight = self.weight
        is_one_row = x.numel() == x.shape[-1] == weight.shape[1]
        # `torch.compile` cannot trace the number of threads, and chooses its own product.
        threads = None if torch.compiler.is_compiling() else torch.get_num_threads()
        as_measured = x.is_cpu and x.dtype == torch.float32 and self._threads == threads
        if not (is_one_row and as_measured and weight.is_contiguous() and has_shipped_forward(nn.Linear)):
            return super().forward(x)
        y = threaded_product(x, weight).view(*x.shape[:-1], -1)
        return y if self.bias is None else y + self.bias


def speed_up_rows(module: nn.Module) -> None:
    """Times both products on the module's own matrices, and swaps the layers of each shape for which ours wins."""
    by_shape: dict[torch.Size, list[nn.Linear]] = defaultdict(list)
    for layer in module.modules():
        if type(layer) is not nn.Linear:
            continue
        if layer.weight.is_cpu and layer.weight.dtype == torch.float32 and layer.weight.numel() >= FEWEST_WEIGHTS:
            by_shape[layer.weight.shape].append(layer)
    for layers in by_shape.values():
        if threading_gain([layer.weight.detach() for layer in layers]) >= NEEDED_GAIN:
            for layer in layers:
                layer.__class__ = ThreadedLinear
                vars(layer)["_threads"] = torch.get_num_threads()


def threading_gain(weights: Sequence[Tensor]) -> float:
    """The time of `F.linear` over ours. Each trial takes other weights, which come from memory as in decoding."""
    columns = weights[0].shape[1]
    rows = max(32, TIMED_WEIGHTS // columns // 32 * 32)
    whole = [piece for weight in weights for piece in weight.split(rows) if len(piece) == min(rows, len(weight))]
    pieces = cycle(whole)
    x = torch.ones(1, 1, columns, dtype=torch.float32, device="cpu")

    def seconds(product: Callable[[Tensor, Tensor], Tensor]) -> float:
        return timeit(partial(product, x, next(pieces)), number=1)

    gains = (seconds(F.linear) / seconds(threaded_product) for _ in range(TRIALS + 1))
    return median(islice(gains, 1, None))  # The first trial starts the threads.
