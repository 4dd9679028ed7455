"""Judges each step of a port alone: after every tensor that the candidate has, the reference goes on from that."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor

from .arithmetic import Arithmetic, Multiply, computing, ggml_product
from .measures import Line, by_position, error_of, limit_of, overlap, unit_roundoff, verdict
from .runs import Run, split_key

NUDGES = (1 - 2e-7, 1 + 2e-7, 1.0)  # one noise run each: implementations settle a near tie in rounding either way


class Replay:
    def __init__(self, run: Run, tensors: Mapping[str, Tensor], arithmetic: Arithmetic) -> None:
        self.run, self.tensors, self.arithmetic = run, tensors, arithmetic
        self.order: list[str] = []  # every key, the candidate's or not
        self.exact: dict[str, Tensor] = {}  # what each of the candidate's tensors should be, given those before it
        self.block_outputs: dict[str, Tensor] = {}  # lets a diagnosis skip the blocks that it does not suspect
        self._recent: list[Tensor] = []  # the latest outputs that are wholly the candidate's

    def judge(self) -> list[Line]:
        def record(key: str, output: Tensor, forced: Tensor) -> None:
            self.order.append(key)
            if key in self.tensors:
                self.exact[key] = output.clone()
            if split_key(key)[1] in self.run.blocks:
                self.block_outputs[key] = forced

        with self.exactly():
            self.trace(record)
        noise = self._noise()
        return [
            verdict(
                key,
                self.tensors[key],
                exact,
                limit_of(noise[key], self.arithmetic, self.tensors[key].dtype, by_position(key, exact).shape[1]),
            )
            for key, exact in self.exact.items()
        ]

    @contextmanager
    def exactly(self) -> Iterator[None]:
        """Float64, with ggml's rounding where the port's own input is at hand: any other would round differently."""
        as_ggml = ggml_product(self.run.model.stored)

        def product(path: str, x: Tensor, multiply: Multiply) -> Tensor:
            key, plain = self.run.prefix + path, multiply(x)
            found = overlap(key, self.tensors[key], plain.shape[1:]) if key in self.tensors else None
            if not found or not any(own.data_ptr() == x.data_ptr() for own in self._recent):
                return plain
            # Some of ggml's kernels round and some do not, by build and batch size. Either is right.
            return min(as_ggml(path, x, multiply), plain, key=lambda y: error_of(key, found[0], y[0][found[1]]))

        with computing(self.run.root, torch.float64, product if self.arithmetic.ggml else None):
            yield

    def trace(
        self, observe: Callable[[str, Tensor, Tensor], None], jitter: torch.Generator | None = None, whole: bool = False
    ) -> None:
        """Calls `observe(key, our output, the output that goes on)`. With `whole`, attention never runs in parts."""

        def visit(key: str, output: Tensor) -> Tensor:
            forced, given = output, self.tensors.get(key)
            if given is not None and given.isfinite().all() and (found := overlap(key, given, output.shape)):
                values, region = found
                if jitter:  # the port may have held more digits than it stored
                    values = values.double() * (
                        1 + unit_roundoff(given.dtype) * (torch.rand(values.shape, generator=jitter).double() - 0.5) * 2
                    )
                forced = output.clone()
                forced[region] = values.to(output)
                self._recent = [*self._recent[-15:], *[forced] * (values.shape == output.shape)]
            observe(key, output, forced)
            return forced

        self.run.trace(visit, None if whole else self.tensors)

    def _noise(self) -> dict[str, float]:
        noise: dict[str, float] = defaultdict(float)

        def measure(key: str, output: Tensor, forced: Tensor) -> None:
            if key in self.exact and (error := error_of(key, output, self.exact[key])) < torch.inf:
                noise[key] = max(noise[key], error)

        arithmetic = self.arithmetic
        for seed, nudge in enumerate(NUDGES):
            product = ggml_product(self.run.model.stored, nudge) if arithmetic.ggml else None
            steady = seed == 0 or (arithmetic.ggml and nudge != 1)
            with computing(self.run.root, arithmetic.dtype, product, arithmetic.half_attention):
                self.trace(measure, None if steady else torch.Generator().manual_seed(seed))
        return noise
