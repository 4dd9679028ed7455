"""Judges each step of a port alone: after every tensor that the candidate has, the reference goes on from that."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Generator, Tensor

from .arithmetic import Arithmetic, Multiply, computing, ggml_product
from .measures import Line, by_position, error_of, limit_of, overlap, unit_roundoff, verdict
from .runs import Run, split_key

Observe = Callable[[str, Tensor, Tensor], None]  # It takes a key, our output, and the output that goes on.
# Implementations settle a near tie in rounding either way, so the noise is measured once with each of these.
NUDGES = (1 - 2e-7, 1 + 2e-7, 1.0)
RECENT_OUTPUTS = 16  # A linear layer's input is never further back than this.


class Replay:
    def __init__(self, run: Run, tensors: Mapping[str, Tensor], arithmetic: Arithmetic) -> None:
        self.run = run
        self.tensors = tensors  # the candidate's
        self.arithmetic = arithmetic
        self.order: list[str] = []  # every key that ran, the candidate's or not
        self.exact: dict[str, Tensor] = {}  # what each of the candidate's tensors should be, given those before it
        self.block_outputs: dict[str, Tensor] = {}  # These let a diagnosis skip the blocks that it does not suspect.
        self._recent: deque[Tensor] = deque(maxlen=RECENT_OUTPUTS)  # outputs that are wholly the candidate's

    def judge(self) -> list[Line]:
        """A verdict on each of the candidate's tensors, in the order in which they are computed."""
        with self.exactly():
            self.trace(self._record)
        noise = self._noise()
        lines = []
        for key, exact in self.exact.items():
            given = self.tensors[key]
            _, width = by_position(key, exact).shape
            limit = limit_of(noise[key], self.arithmetic, given.dtype, width)
            lines.append(verdict(key, given, exact, limit))
        return lines

    def _record(self, key: str, output: Tensor, forced: Tensor) -> None:
        self.order.append(key)
        if key in self.tensors:
            self.exact[key] = output.clone()
        _, path = split_key(key)
        if path in self.run.blocks:
            self.block_outputs[key] = forced

    @contextmanager
    def exactly(self) -> Iterator[None]:
        """Inside the block, the run computes in float64, with the rounding that ggml is known to apply."""
        product = self._nearest_product if self.arithmetic.ggml else None
        with computing(self.run.root, torch.float64, product):
            yield

    def _nearest_product(self, path: str, x: Tensor, multiply: Multiply) -> Tensor:
        """Some of ggml's kernels round their input and some do not, by build and batch size. Either is right."""
        key = self.run.prefix + path
        plain = multiply(x)
        found = overlap(key, self.tensors[key], plain.shape[1:]) if key in self.tensors else None
        # Any input but the port's own would round differently than the port's did.
        has_ports_input = any(output.data_ptr() == x.data_ptr() for output in self._recent)
        if found is None or not has_ports_input:
            return plain
        rounded = ggml_product(self.run.model.stored)(path, x, multiply)
        return min(rounded, plain, key=lambda y: error_of(key, found.values, y[0][found.region]))

    def trace(self, observe: Observe, jitter: Generator | None = None) -> None:
        """Runs the reference, and puts each of the candidate's tensors in place of our own."""

        def visit(key: str, output: Tensor) -> Tensor:
            forced = self._forced(key, output, jitter)
            observe(key, output, forced)
            return forced

        self.run.trace(visit, self.tensors)

    def _forced(self, key: str, output: Tensor, jitter: Generator | None) -> Tensor:
        """Our output, with the candidate's values wherever it has sound ones."""
        given = self.tensors.get(key)
        if given is None or not given.isfinite().all():
            return output
        found = overlap(key, given, output.shape)
        if found is None:
            return output
        values = found.values if jitter is None else _jittered(found.values, jitter)
        # Contiguous values stay in their memory when heads are joined, so a product still knows them for the port's.
        forced = output.clone(memory_format=torch.contiguous_format)
        forced[found.region] = values.to(output)
        if values.shape == output.shape:
            self._recent.append(forced)
        return forced

    def _noise(self) -> dict[str, float]:
        """The largest error of each step, when the reference itself takes it in the port's arithmetic."""
        noise: dict[str, float] = defaultdict(float)

        def measure(key: str, output: Tensor, forced: Tensor) -> None:
            if key not in self.exact:
                return
            error = error_of(key, output, self.exact[key])
            if error < torch.inf:
                noise[key] = max(noise[key], error)

        arithmetic = self.arithmetic
        for seed, nudge in enumerate(NUDGES):
            product = ggml_product(self.run.model.stored, nudge) if arithmetic.ggml else None
            # A jitter would move the near ties that a nudge is there to tip.
            is_steady = seed == 0 or (arithmetic.ggml and nudge != 1)
            jitter = None if is_steady else Generator().manual_seed(seed)
            with computing(self.run.root, arithmetic.dtype, product, arithmetic.half_attention):
                self.trace(measure, jitter)
        return noise


def _jittered(values: Tensor, generator: Generator) -> Tensor:
    """Moves each value by up to one rounding, since the port may have held more digits than it stored."""
    uniform = torch.rand(values.shape, generator=generator).double()
    return values.double() * (1 + unit_roundoff(values.dtype) * (uniform - 0.5) * 2)
