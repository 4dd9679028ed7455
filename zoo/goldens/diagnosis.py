"""Finds a failure's cause, by replaying the failing step with each known mistake."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor

from ..hooks import callable_modules, overriding
from .inputs import STEPS
from .key_traits import Trait, has_trait
from .layouts import rearrangements
from .measures import Line, error_of, has_positions_first, overlap, position_errors
from .mistakes import MISTAKES
from .mistakes.mistake import Mistake, Setting, planted
from .replay import Replay
from .runs import split_key

BLOCK_BUDGET = 4000  # One diagnosis runs no more blocks, though a candidate with few tensors leaves many to try.
FIT = "This matches"
NO_FIT = "No known mistake reproduces it"
FIT_STEPS = 12
FIT_FIRST_STEP = 1.02  # as a factor on the value
FIT_PROGRESS = 0.7  # A fit goes on while each step leaves less than this share of the error.

Scope = tuple[str, ...]  # the paths of the modules that make a mistake together
Grouping = Callable[[str], str]  # Paths for which it gives the same text are one scope.


class Explanation(NamedTuple):
    cause: str
    error: float  # what is left of the failure if the reference has that fault too
    is_rough: bool = False  # The fault is a rounding, so what is left may be over the limit.


class Trial(NamedTuple):
    mistake: Mistake
    scope: Scope
    value: Setting
    only_pass: str | None  # the prefix of the one pass that makes the mistake; None for all passes


class Outcome(NamedTuple):
    """How the failing tensor compares in a trial."""

    trial: Trial
    error: float = math.inf
    residual: Tensor | None = None  # None if the trial gave no tensor to compare


class _Reached(Exception):
    """Ends a trial at the failing tensor."""


def best_cause(explanations: Sequence[Explanation], failure: Line) -> str | None:
    """The first that is within the limit, explains most of the failure, and is near the best, as a sentence."""
    least = min((explanation.error for explanation in explanations), default=0)
    explains_most = (failure["error"] or 0) / 4
    near_the_best = 4 * least + 1e-14
    rough_bound = min(explains_most, near_the_best)
    bound = min(failure["limit"], rough_bound)
    for cause, error, is_rough in explanations:
        if error <= (rough_bound if is_rough else bound):
            return f"This matches {cause}."
    return None


def layout_causes(key: str, given: Tensor, exact: Tensor, head_dim: int | None) -> list[Explanation]:
    """The explanations that need no model. The shape of `given` must fit."""
    found = overlap(key, given, exact.shape)
    assert found is not None
    theirs = found.values.double()
    ours = exact[found.region].to("cpu", torch.float64)
    guesses = rearrangements(key, theirs, ours, head_dim)
    return [Explanation(guess.cause, error_of(key, theirs, guess.values)) for guess in guesses]


def _lies_in(path: str, parent: str) -> bool:
    return path == parent or path.startswith(f"{parent}.")


def _scopes(paths: Sequence[str], grouping: Grouping) -> list[Scope]:
    groups = defaultdict(list)
    for path in paths:
        groups[grouping(path)].append(path)
    return [tuple(group) for group in groups.values()]


class Diagnosis:
    def __init__(self, replay: Replay, failure: Line) -> None:
        self.replay = replay
        self.run = replay.run
        self.failure = failure
        self.key = failure["name"]
        self.prefix, self.path = split_key(self.key)
        self.modules = callable_modules(self.run.root)
        self.budget = BLOCK_BUDGET
        self.can_fit = self.path not in self.run.short_paths
        unchecked = self._unchecked_paths()
        self.suspected_blocks = {self._block_of(path) for path in unchecked} - {""}
        self.suspects = [
            path
            for path in self.modules
            if self._block_of(path) in self.suspected_blocks or any(_lies_in(inner, path) for inner in unchecked)
        ]

    def cause(self) -> str:
        head_dim = self.run.rope.head_dim if self.run.rope else None
        exact = self.replay.exact[self.key]
        by_layout = layout_causes(self.key, self.replay.given(self.key, exact), exact, head_dim)
        by_layout = by_layout if self.can_fit else []
        # The widest scope comes first, since a port that makes a mistake mostly makes it everywhere.
        groupings: list[Grouping] = [
            lambda path: "",  # everywhere
            lambda path: re.sub(r"\d+", "", path),  # in one role of every block
            self._block_of,  # in one block
            lambda path: self.run.expert_parts.get(path, path),  # in one module, or in one of every expert
        ]
        with self.replay.exactly(), self._skipping_other_blocks():
            # A mistake of a head's own needs no search of the blocks, all of which may be suspects.
            in_heads = (trial for trial in self._trials(self._head_of, []) if trial.scope[0] in self.run.heads)
            if cause := self._search(in_heads, []):
                return cause
            for tier, grouping in enumerate(groupings):
                cause = self._search(self._trials(grouping, groupings[:tier]), by_layout)
                if cause:
                    return cause
        if self.budget <= 0 or len(self.suspected_blocks) > 1:
            return f"{NO_FIT} in the places tried; give more of the port's tensors to narrow the search."
        advice = f"{NO_FIT}; check this step's code, and that the port loads the same weights."
        if has_trait(self.key, Trait.READS_A_STATE):
            advice += " Check too that no padding, other sample or rejected token is left in the layer's state."
        return advice

    def overflow_cause(self) -> str | None:
        """For a tensor that is not finite: the first mistake that gives NaN wherever it is not."""
        with self.replay.exactly(), self._skipping_other_blocks():
            for mistake in MISTAKES:
                scope = self._suspects_for(mistake)
                if mistake.overflows and scope and self._loses_as_much(Trial(mistake, scope, None, None)):
                    return f"This matches {mistake.cause}. Only the places of the NaNs could be checked."
        return None

    def _loses_as_much(self, trial: Trial) -> bool:
        output = self._failing_output(trial)
        found = None if output is None else overlap(self.key, self.replay.tensors[self.key], output.shape)
        if output is None or found is None:
            return False
        return bool(output[found.region].cpu()[~found.values.isfinite()].isnan().all())

    def _unchecked_paths(self) -> list[str]:
        """All that ran in the failing pass since the candidate's last tensor from before the failing block or head."""
        order = self.replay.order
        home = self._block_of(self.path) or self._head_of(self.path) or self.path
        unchecked: list[str] = []
        for key in order[: order.index(self.key) + 1]:
            prefix, path = split_key(key)
            if prefix != self.prefix:
                continue
            if key in self.replay.tensors and not _lies_in(path, home):
                unchecked.clear()
            else:
                unchecked.append(path)
        return unchecked

    def _block_of(self, path: str) -> str:
        """The path of the block that a module lies in, or ""."""
        return next((block for block in self.run.blocks if _lies_in(path, block)), "")

    def _head_of(self, path: str) -> str:
        return next((head for head in self.run.heads if _lies_in(path, head)), "")

    def _trials(self, grouping: Grouping, tried: Sequence[Grouping]) -> Iterator[Trial]:
        """Each mistake with each of its values, in each scope that the groupings already `tried` did not give."""
        is_step = STEPS.number(self.prefix) is not None
        for mistake in MISTAKES:
            if mistake.overflows or (mistake.in_steps and not is_step):
                continue
            paths = self._suspects_for(mistake)
            old_scopes = {scope for earlier in tried for scope in _scopes(paths, earlier)}
            new_scopes = [scope for scope in _scopes(paths, grouping) if scope not in old_scopes]
            # A port may have other code for its cached steps than for the prompt.
            passes = (None, self.prefix) if is_step and not mistake.in_steps else (None,)
            for scope, value, only_pass in product(new_scopes, self._values_of(mistake), passes):
                yield Trial(mistake, scope, value, only_pass)

    def _suspects_for(self, mistake: Mistake) -> Scope:
        return tuple(path for path in self.suspects if mistake.applies_to(self.run, path, self.modules[path]))

    def _values_of(self, mistake: Mistake) -> Sequence[Setting]:
        if mistake.values_at:
            start = self.run.inputs.passes()[self.prefix].start
            return mistake.values_at(start + (self.failure.get("from_position") or 0))
        if not mistake.from_failure:
            return mistake.values
        position = self.failure.get("from_position")
        return [position] if position else []

    def _search(self, trials: Iterator[Trial], by_layout: list[Explanation]) -> str | None:
        """Tries the listed values first. Only if none of them explains the failure are other values fitted."""
        explanations = []
        starts: dict[Trial, Outcome] = {}  # the best value so far, for each fitted mistake in each place
        for trial in trials:
            outcome = self._try(trial)
            explanations.append(self._explain(outcome))
            place = trial._replace(value=None)
            least_error = starts[place].error if place in starts else math.inf
            if trial.mistake.fitted and self.can_fit and outcome.error < least_error:
                starts[place] = Outcome(trial, outcome.error)
        explanations += by_layout
        if not best_cause(explanations, self.failure):
            explanations += [self._explain(self._fit(start.trial)) for start in starts.values()]
        return best_cause(explanations, self.failure)

    def _explain(self, outcome: Outcome) -> Explanation:
        trial = outcome.trial
        cause = trial.mistake.cause.format(trial.value)
        place = self._place_of(trial.scope)
        if place and not self.path.startswith(place) and place not in self.run.heads:
            cause += f" in {place}"
        if trial.only_pass:
            cause += ", in the cached steps"
        return Explanation(cause, outcome.error, trial.mistake.rounds)

    def _place_of(self, scope: Scope) -> str:
        """The one module or the one block that a scope lies in, or ""."""
        if len(scope) == 1:
            return scope[0]
        blocks = {self._block_of(path) for path in scope}
        return blocks.pop() if len(blocks) == 1 else ""

    def _try(self, trial: Trial) -> Outcome:
        if self.budget <= 0:
            return Outcome(trial)
        self.budget -= max(1, len(self.suspected_blocks))
        output = self._failing_output(trial)
        if output is None:
            return Outcome(trial)
        found = overlap(self.key, self.replay.given(self.key, output), output.shape)
        if found is None:
            return Outcome(trial)
        theirs = found.values.double()
        ours = output[found.region].to(theirs, copy=True)
        undecided = self._undecided_rows(theirs)
        if undecided is not None:
            ours[undecided] = theirs[undecided]
        return Outcome(trial, error_of(self.key, theirs, ours), (ours - theirs).flatten())

    def _undecided_rows(self, theirs: Tensor) -> Tensor | None:
        """The tokens that the port may have routed otherwise than the last trial did, and that it is not judged on.

        None unless that leaves a wrong row for the trial to explain.
        """
        routes = {key: route for key, route in self.replay.routes.items() if split_key(key)[0] == self.prefix}
        ties = list(self.replay.hidden_ties(routes).values())
        exact = self.replay.exact[self.key]
        if not ties or not has_positions_first(self.key, exact.shape) or not len(theirs) == len(exact) == len(ties[0]):
            return None
        undecided = torch.stack(ties).any(0)
        is_wrong = position_errors(self.key, theirs, exact) > self.failure["limit"]
        return undecided if (is_wrong & ~undecided).any() else None

    def _failing_output(self, trial: Trial) -> Tensor | None:
        """Our own output at the failing key, with the mistake made."""
        reached = None

        def stop(key: str, output: Tensor, forced: Tensor) -> None:
            nonlocal reached
            if key == self.key:
                reached = output
                raise _Reached

        with planted(self.run, trial.mistake, trial.scope, trial.value, trial.only_pass), suppress(_Reached):
            self.replay.trace(stop)
        return reached

    def _fit(self, start: Trial) -> Outcome:
        """The secant method, for as long as the error falls fast."""
        best = self._try(start)
        previous = self._try(_scaled(start, FIT_FIRST_STEP))
        for _ in range(FIT_STEPS):
            shift = _secant_shift(best, previous)
            if shift is None:
                break
            # The residual may be linear in the value's logarithm or in the value itself, so both steps are tried.
            factors = (math.exp(shift), max(1 + shift, 0.01))
            steps = [self._try(_scaled(best.trial, factor)) for factor in factors]
            step = min(steps, key=lambda outcome: outcome.error)
            if not step.error < FIT_PROGRESS * best.error:
                break
            previous = best
            best = step
        return best

    @contextmanager
    def _skipping_other_blocks(self) -> Iterator[None]:
        """Inside the block, the blocks that are not suspected give their recorded output without running."""

        def recorded(path: str, x: Tensor, *arguments: object) -> Tensor:
            output = self.replay.block_outputs[self.run.prefix + path][None]
            added_frames = x[:, output.shape[1] :]  # A mistake may have added one.
            return torch.cat((output, added_frames), 1)

        with ExitStack() as stack:
            for path in self.run.blocks.keys() - self.suspected_blocks:
                stack.enter_context(overriding(self.modules[path], "forward", partial(recorded, path)))
            yield


def _number(trial: Trial) -> float:
    assert isinstance(trial.value, int | float)
    return trial.value


def _scaled(trial: Trial, factor: float) -> Trial:
    return trial._replace(value=_number(trial) * factor)


def _secant_shift(best: Outcome, previous: Outcome) -> float | None:
    """The change in the value's logarithm that leaves the least residual, on the line through two outcomes."""
    if best.residual is None or previous.residual is None or best.residual.shape != previous.residual.shape:
        return None
    if best.trial.value == previous.trial.value:
        return None
    distance = math.log(_number(best.trial) / _number(previous.trial))
    slope = (best.residual - previous.residual) / distance
    shift = -(slope @ best.residual) / (slope @ slope)
    return float(shift.nan_to_num().clamp(-2, 2))
