"""Finds a failure's cause, by replaying the failing step with each known mistake."""

import math
import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor

from refzoo.ops import Rope

from ..hooks import callable_modules, overriding
from .layouts import rearrangements
from .measures import Line, error_of, overlap
from .mistakes import MISTAKES, Mistake, Site
from .replay import Replay
from .runs import Run, split_key

BUDGET = 4000  # blocks that one diagnosis may run; a candidate with few tensors has many places to try
NO_FIT = "No known mistake reproduces it"


class Trial(NamedTuple):
    mistake: Mistake
    paths: tuple[str, ...]
    value: Any
    only_pass: str | None = None


class _Reached(Exception):
    """Ends a trial at the failing tensor."""


@contextmanager
def planted(
    run: Run, mistake: Mistake, paths: Sequence[str] | None = None, value: Any = None, only_pass: str | None = None
) -> Iterator[None]:
    """Inside the block, the modules at `paths`, or all that it applies to, make the mistake."""
    modules = callable_modules(run.root)
    rope = next((module for module in modules.values() if isinstance(module, Rope)), None)

    def call(site: Site, *arguments: Any) -> Any:
        active = only_pass in (None, run.prefix) and (run.prefix.startswith("step.") or not mistake.in_steps)
        return mistake.wrong(site, *arguments) if active else site.right(*arguments)

    with ExitStack() as stack:
        for module in (modules[path] for path in paths or modules if isinstance(modules[path], mistake.kinds)):
            site = Site(module, getattr(module, mistake.method), value, rope)
            stack.enter_context(overriding(module, mistake.method, partial(call, site)))
        yield


def sentence(cause: str) -> str:
    return f"This matches {cause}."


def best_cause(found: list[tuple[float, str]], failure: Line) -> str | None:
    """The first of (error, cause) that is within the limit, explains most of the failure, and is near the best."""
    bound = min(
        failure["limit"], (failure["error"] or 0) / 4, 4 * min((error for error, _ in found), default=0) + 1e-14
    )
    return next((sentence(cause) for error, cause in found if error <= bound), None)


def layout_causes(key: str, given: Tensor, exact: Tensor, head_dim: int | None) -> list[tuple[float, str]]:
    values, region = overlap(key, given, exact.shape)  # type: ignore[misc]
    values, exact = values.double(), exact[region].to("cpu", torch.float64)
    return [(error_of(key, values, made), cause) for cause, made in rearrangements(key, values, exact, head_dim)]


class Diagnosis:
    def __init__(self, replay: Replay, failure: Line) -> None:
        self.replay, self.failure, self.key = replay, failure, failure["name"]
        self.prefix, path = split_key(self.key)
        self.modules = callable_modules(replay.run.root)
        # Suspected: the failing block, and all that ran since the last tensor that the candidate has before it.
        earlier = [
            split_key(key)[1]
            for key in replay.order[: replay.order.index(self.key) + 1]
            if split_key(key)[0] == self.prefix
        ]
        home = self.block_of(path) or ("head" if path.startswith("head") else path)
        known = [
            i
            for i, done in enumerate(earlier)
            if self.prefix + done in replay.tensors and not f"{done}.".startswith(f"{home}.")
        ]
        ran = earlier[max(known, default=-1) + 1 :]
        self.blocks = {self.block_of(done) for done in ran} - {""}
        self.suspects = [
            name
            for name in self.modules
            if self.block_of(name) in self.blocks or any(f"{done}.".startswith(f"{name}.") for done in ran)
        ]
        self.budget = BUDGET

    def block_of(self, path: str) -> str:
        """The path of the block that a module lies in, if any."""
        return next((block for block in self.replay.run.blocks if f"{path}.".startswith(f"{block}.")), "")

    def cause(self) -> str:
        rope = next((module for module in self.modules.values() if isinstance(module, Rope)), None)
        by_layout = layout_causes(
            self.key, self.replay.tensors[self.key], self.replay.exact[self.key], rope.head_dim if rope else None
        )
        with self.replay.exactly(), self._skipping():
            for tier in range(4):
                found = []
                starts: dict[
                    Trial, tuple[float, Trial]
                ] = {}  # the best value so far, for each fitted mistake and place
                for trial in self._trials(tier):
                    error, _ = self._try(trial)
                    found.append((error, self._describe(trial)))
                    if trial.mistake.fitted and error < starts.get(place := trial._replace(value=None), (math.inf,))[0]:
                        starts[place] = error, trial
                found += by_layout
                if not best_cause(found, self.failure):
                    found += [self._fit(trial) for _, trial in starts.values()]
                if cause := best_cause(found, self.failure):
                    return cause
        if self.budget <= 0 or len(self.blocks) > 1:
            return f"{NO_FIT} in the places tried; give more of the port's tensors to narrow the search."
        return f"{NO_FIT}; check this step's code, and that the port loads the same weights."

    def _trials(self, tier: int) -> Iterator[Trial]:
        """By tier, a mistake is made everywhere, in one role of every block, in one block, or in one module."""
        for mistake in MISTAKES:
            paths = tuple(
                path
                for path in self.suspects
                if isinstance(self.modules[path], mistake.kinds) and re.search(mistake.paths, path)
            )
            if not paths or (mistake.in_steps and not self.prefix.startswith("step.")):
                continue
            groupings = (lambda path: "", lambda path: re.sub(r"\d+", "", path), self.block_of, lambda path: path)
            scopes = [
                {tuple(p for p in paths if group(p) == group(path)): None for path in paths} for group in groupings
            ]
            new = [scope for scope in scopes[tier] if not any(scope in earlier for earlier in scopes[:tier])]
            passes = (None, self.prefix) if self.prefix.startswith("step.") and not mistake.in_steps else (None,)
            yield from (Trial(mistake, *choice) for choice in product(new, mistake.values, passes))

    def _describe(self, trial: Trial) -> str:
        blocks = {self.block_of(path) for path in trial.paths}
        place = trial.paths[0] if len(trial.paths) == 1 else min(blocks) if len(blocks) == 1 else ""
        where = f" in {place}" if place and not self.key.startswith(self.prefix + place) else ""
        return trial.mistake.cause.format(trial.value) + where + (", in the cached steps" if trial.only_pass else "")

    def _try(self, trial: Trial) -> tuple[float, Tensor | None]:
        """The failing tensor's error and residual, with the mistake made."""
        outputs: list[Tensor] = []

        def stop(key: str, output: Tensor, forced: Tensor) -> None:
            if key == self.key:
                outputs.append(output)
                raise _Reached

        if self.budget > 0:
            self.budget -= max(1, len(self.blocks))
            with planted(self.replay.run, *trial), suppress(_Reached):
                self.replay.trace(stop, whole=True)
        if not outputs or not (found := overlap(self.key, self.replay.tensors[self.key], outputs[0].shape)):
            return math.inf, None
        values, made = found[0].double(), outputs[0][found[1]].cpu()
        return error_of(self.key, values, made), (made - values).flatten()

    def _fit(self, trial: Trial) -> tuple[float, str]:
        """The secant method, on the value or its logarithm, for as long as the error falls fast."""
        previous = trial._replace(value=trial.value * 1.02)
        (error, residual), (_, other) = self._try(trial), self._try(previous)
        for _ in range(12):
            if residual is None or other is None or residual.shape != other.shape or trial.value == previous.value:
                break
            slope = (residual - other) / math.log(trial.value / previous.value)
            shift = float((-(slope @ residual) / (slope @ slope)).nan_to_num().clamp(-2, 2))
            steps = [trial._replace(value=trial.value * factor) for factor in (math.exp(shift), max(1 + shift, 0.01))]
            better, (new_error, new_residual) = min(
                ((step, self._try(step)) for step in steps), key=lambda pair: pair[1][0]
            )
            if not new_error < 0.7 * error:
                break
            previous, other, trial, error, residual = trial, residual, better, new_error, new_residual
        return error, self._describe(trial)

    @contextmanager
    def _skipping(self) -> Iterator[None]:
        """Blocks that are not suspected give their recorded output without running."""

        def recorded(path: str, x: Tensor, *arguments: Any) -> Tensor:
            output = self.replay.block_outputs[self.replay.run.prefix + path][None]
            return torch.cat((output, x[:, output.shape[1] :]), 1)  # a mistake may have added a frame

        with ExitStack() as stack:
            for path in self.replay.run.blocks.keys() - self.blocks:
                stack.enter_context(overriding(self.modules[path], "forward", partial(recorded, path)))
            yield
