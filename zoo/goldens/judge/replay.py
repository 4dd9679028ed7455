"""Judges each step of a port alone: after every tensor that the candidate has, the reference goes on from that."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager

import torch
from torch import Generator, Tensor

from refzoo.goldens.candidates.experts import following, in_our_order, ports_choices
from refzoo.goldens.candidates.logits import as_logits, log_probability_noise
from refzoo.goldens.candidates.shapes import WHOLE, overlap
from refzoo.goldens.record.arithmetic import FLOAT64, Arithmetic
from refzoo.goldens.record.computing import computing
from refzoo.goldens.record.keys import Trait, choices_key, has_trait, is_choices, logits_key, split_key
from refzoo.goldens.record.measures import by_position, error_of, unit_roundoff
from refzoo.goldens.record.products import Multiply, ggml_product
from refzoo.goldens.record.routing import Flip, Route
from refzoo.goldens.record.runs import Run

from .verdicts import Line, choices_verdict, limit_of, verdict

Observe = Callable[[str, Tensor, Tensor], None]  # It takes a key, our output, and the output that goes on.
# These are the experts that a port may have chosen, by a router's key and a position.
Guesses = Mapping[str, Mapping[int, Tensor]]
# Implementations settle a near tie in rounding either way, so the noise is measured once with each of these.
NUDGES = (1 - 2e-7, 1 + 2e-7, 1.0)
RECENT_OUTPUTS = 16  # A linear layer's input is never further back than this.


class Replay:
    def __init__(
        self, run: Run, tensors: Mapping[str, Tensor], arithmetic: Arithmetic, tolerances: Mapping[str, float] = {}
    ) -> None:
        self.run = run
        self.tensors = tensors  # the candidate's
        self.arithmetic = arithmetic
        self.tolerances = tolerances  # the limits that the user has set, by key
        self.order: list[str] = []  # every key that ran, the candidate's or not
        self.exact: dict[str, Tensor] = {}  # what each of the candidate's tensors should be, given those before it
        self.block_outputs: dict[str, Tensor] = {}  # These let a diagnosis skip the blocks that it does not suspect.
        self.limits: dict[str, float] = {}  # those of the latest verdicts
        self.wrong_keys: set[str] = set()
        self.guesses: Guesses = {}  # These are followed wherever they are a near tie.
        self.tie_limits: dict[str, float] = {}  # the limit of each router's logits, by the key of its choices
        self.routes: dict[str, Route] = {}  # those of the latest trace
        self.exact_routes: dict[str, Route] = {}
        self._tokens = len(run.model.tokenizer)
        self._routers = {logits_key(path) for path in run.keyed_modules() if is_choices(path)}
        self._own_logits: dict[str, Tensor] = {}  # each router's, before the candidate's take their place
        self.shown: set[str] = set()  # the routers whose choices the candidate has for every token
        self._recent: deque[Tensor] = deque(maxlen=RECENT_OUTPUTS)  # outputs that are wholly the candidate's

    def judge(self) -> list[Line]:
        """A verdict on each of the candidate's tensors, in the order in which they are computed."""
        self.record_exactly()
        noise = self._noise()
        self.tie_limits = {
            key: self._limit(logits_key(key), route.logits, noise[key]) for key, route in self.exact_routes.items()
        }
        lines = [self._verdict(key, noise[key]) for key in self.exact]
        self.limits = {line["name"]: line["limit"] for line in lines}
        self.wrong_keys = {line["name"] for line in lines if not line["passed"]}
        return lines

    def record_exactly(self) -> None:
        self.order = []
        with self.exactly():
            self.trace(self._record)
        self.exact_routes = self.routes

    def _verdict(self, key: str, noise: float) -> Line:
        if is_choices(key):
            return choices_verdict(key, self.tensors[key], self.exact_routes[key], self.tie_limits[key])
        exact = self.exact[key]
        return verdict(key, self.given(key, exact), exact, self._limit(key, exact, noise))

    def _limit(self, key: str, exact: Tensor, noise: float) -> float:
        if key in self.tolerances:
            return self.tolerances[key]
        stored = torch.float32
        if key in self.tensors:
            stored = self.tensors[key].dtype
            noise = max(noise, log_probability_noise(key, self.tensors[key], exact, self.arithmetic))
        _, width = by_position(key, exact).shape
        return limit_of(noise, self.arithmetic, stored, width)

    def given(self, key: str, ours: Tensor) -> Tensor:
        """The candidate's tensor, in the form of ours. If it does not show the order of its experts, it gets ours."""
        if has_trait(key, Trait.IN_CHOSEN_ORDER) and choices_key(key) not in self.shown:
            return in_our_order(key, self.tensors[key], ours)
        return as_logits(key, self.tensors[key], ours, self._tokens)

    def hidden_ties(self, routes: Mapping[str, Route]) -> dict[str, Tensor]:
        """Which tokens [T] have a near tie, for each router that has any and whose choices the candidate hides."""
        ties = {key: route.near_ties(self.tie_limits[key]) for key, route in routes.items() if key not in self.shown}
        return {key: is_near for key, is_near in ties.items() if is_near.any()}

    def excused_flips(self, lines: Sequence[Line]) -> list[Flip]:
        """Where the replay followed the port away from our own choices, within the limits."""
        wrong = {line["name"] for line in lines if not line["passed"]}
        flips = []
        for key, route in self.exact_routes.items():
            if wrong.isdisjoint((key, logits_key(key))):
                logits = self._own_logits[logits_key(key)]
                flips += Route(logits, route.chosen).flips(key, logits.topk(route.chosen.shape[-1]).indices)
        return flips

    def _record(self, key: str, output: Tensor, forced: Tensor) -> None:
        self.order.append(key)
        if key in self.tensors:
            self.exact[key] = output.clone()
        _, path = split_key(key)
        if path in self.run.blocks:
            self.block_outputs[key] = forced
        if path in self._routers:
            self._own_logits[key] = output

    @contextmanager
    def exactly(self) -> Iterator[None]:
        """Inside the block, the run computes in float64, with the rounding that ggml is known to apply."""
        product = self._nearest_product if self.arithmetic.ggml else None
        with computing(self.run.root, FLOAT64, product):
            yield

    def _nearest_product(self, path: str, x: Tensor, multiply: Multiply) -> Tensor:
        """Some of ggml's kernels round their input and some do not, by build and batch size. Either is right."""
        key = self.run.prefix + path
        plain = multiply(x)
        found = overlap(key, self.tensors[key], plain.shape[1:]) if key in self.tensors else None
        # Any input but the port's own would round differently than the port's did.
        if found is None or not any(_same_values(output, x) for output in self._recent):
            return plain
        rounded = ggml_product(self.run.model.origin.stored)(path, x, multiply)
        return min(rounded, plain, key=lambda y: error_of(key, found.values, y[0].cpu()[found.region]))

    def trace(
        self, observe: Observe, jitter: Generator | None = None, guesses: Guesses | None = None, pinned: bool = False
    ) -> None:
        """Runs the reference, and puts each of the candidate's tensors in place of our own.

        `guesses` stand in for the replay's own. With `pinned`, every token keeps the experts of the exact run.
        """
        followed = self.guesses if guesses is None else guesses
        logits: dict[str, Tensor] = {}
        self.routes = {}

        def visit(key: str, output: Tensor) -> Tensor:
            if is_choices(key):
                ours = Route(logits.pop(logits_key(key)), self.exact_routes[key].chosen if pinned else output)
                self.routes[key] = ours if pinned else self._routed(key, ours, followed.get(key, {}))
                forced = self.routes[key].chosen
            else:
                forced = self._forced(key, output, jitter)
            if split_key(key)[1] in self._routers:
                logits[key] = forced
            observe(key, output, forced)
            return forced

        self.run.trace(visit, self.tensors)

    def _routed(self, key: str, ours: Route, guesses: Mapping[int, Tensor]) -> Route:
        """The candidate's choices where it has valid ones, then the guesses that are near ties, and else ours."""
        chosen = ours.chosen.clone()
        for position, experts in guesses.items():
            is_near = Route(ours.logits[position], experts).errors() <= self.tie_limits[key]
            if is_near and len(experts) == chosen.shape[-1]:  # A mistake may have changed the count.
                chosen[position] = experts
        theirs = ports_choices(key, self.tensors.get(key), ours)
        if theirs and theirs.region == WHOLE:
            self.shown.add(key)
        return following(Route(ours.logits, chosen), theirs)

    def _forced(self, key: str, output: Tensor, jitter: Generator | None) -> Tensor:
        """Our output, with the candidate's values wherever it has finite ones."""
        given = self.tensors.get(key)
        if given is None or has_trait(key, Trait.LOGITS) or not given.isfinite().all():  # Nothing reads the logits.
            return output
        found = overlap(key, self.given(key, output), output.shape)
        if found is None:
            return output
        values = found.values if jitter is None else _jittered(found.values, jitter)
        forced = output.clone(memory_format=torch.contiguous_format)
        forced[found.region] = values.to(output)
        if values.shape == output.shape:
            self._recent.append(forced)
        return forced

    def _noise(self) -> dict[str, float]:
        """The largest error of each step, when the reference itself takes it in the port's arithmetic.

        The experts stay those of the exact run, since a flip is no rounding. The noise of a router's choices is
        that of the logits they were made from.
        """
        noise: dict[str, float] = defaultdict(float)

        def measure(key: str, output: Tensor, forced: Tensor) -> None:
            if is_choices(key):
                error = error_of(logits_key(key), self.routes[key].logits, self.exact_routes[key].logits)
            elif key in self.exact:
                error = error_of(key, output, self.exact[key])
            else:
                return
            if error < torch.inf:
                noise[key] = max(noise[key], error)

        arithmetic = self.arithmetic
        exact_pooled = self.run.pooled
        for seed, nudge in enumerate(NUDGES):
            product = ggml_product(self.run.model.origin.stored, nudge) if arithmetic.ggml else None
            # Jitter would move the inputs off the rounding ties that a nudge is meant to break.
            is_steady = seed == 0 or (arithmetic.ggml and nudge != 1)
            jitter = None if is_steady else Generator().manual_seed(seed)
            with computing(self.run.root, arithmetic, product):
                self.trace(measure, jitter, pinned=True)
            for key, expected in self.run.expected_noise(exact_pooled, arithmetic.dtype, self.tensors).items():
                noise[key] = max(noise[key], expected)
        return noise


def _same_values(output: Tensor, x: Tensor) -> bool:
    """The shapes may differ, since heads may have been joined on the way."""
    return output.numel() == x.numel() and torch.equal(output.flatten(), x.flatten().cpu())


def _jittered(values: Tensor, generator: Generator) -> Tensor:
    """Moves each value by up to one rounding, since the port may have held more digits than it stored."""
    uniform = torch.rand(values.shape, generator=generator).double()
    return values.double() * (1 + unit_roundoff(values.dtype) * (uniform - 0.5) * 2)
