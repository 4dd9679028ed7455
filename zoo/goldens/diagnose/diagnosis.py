"""Finds a failure's cause, by replaying the failing step with each listed mistake, and each that a rule derives."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property, partial
from itertools import product

import torch
from torch import Tensor

from refzoo.goldens.candidates.shapes import has_positions_first, overlap
from refzoo.goldens.judge.replay import Replay
from refzoo.goldens.judge.verdicts import Line
from refzoo.goldens.record.inputs import STEPS
from refzoo.goldens.record.keys import Trait, has_trait, is_choices, split_key
from refzoo.goldens.record.measures import error_of, position_errors
from refzoo.loaders.progress import progress
from refzoo.patterns import callable_modules
from refzoo.watching import overriding

from .explanations import Cause, Explanation, best_cause, is_conclusive
from .layouts import Layouts
from .mistakes import MISTAKES
from .mistakes.mistake import Mistake, planted
from .recording import Recording
from .rules import derived_mistakes
from .rules.scene import NEIGHBOURS, Scene, neighbour
from .trials import Outcome, Scope, Trial, best_fit

BLOCK_BUDGET = 10_000  # One diagnosis runs no more blocks, though a candidate with few tensors leaves many to try.
SHORT_PROMPT = 128  # tokens
LATE_POSITION = 64  # A failure that starts this late is first sought among the mistakes at a boundary.
MOST_RECORDED = 2**13  # tokens times suspected blocks; past it, the rules' recording would take too much memory
NAN_SLACK = 8  # Near the edge of a range, and in a sum, a port loses fewer values than a trial does.

Grouping = Callable[[str], str]  # Paths for which it gives the same text are one scope.


class _Reached(Exception):
    """Ends a trial at the failing tensor."""


def _lies_in(path: str, parent: str) -> bool:
    return path == parent or path.startswith(f"{parent}.")


def _scopes(paths: Sequence[str], grouping: Grouping) -> list[Scope]:
    groups = defaultdict(list)
    for path in paths:
        groups[grouping(path)].append(path)
    return [tuple(group) for group in groups.values()]


class Diagnosis:
    def __init__(self, replay: Replay, failure: Line, budget: float = BLOCK_BUDGET) -> None:
        self.wrong_keys = replay.wrong_keys
        self.recording: Recording | None = None
        self.replay = replay
        self.run = replay.run
        self.failure = failure
        self.key = failure["name"]
        self.prefix, self.path = split_key(self.key)
        self.modules = callable_modules(self.run.root)
        self.budget = budget
        self.can_fit = self.path not in self.run.short_paths
        unchecked = self._unchecked_paths()
        self.suspected_blocks = {self._block_of(path) for path in unchecked} - {""}
        cleared = self._cleared_paths()
        self.suspects = [
            path
            for path in self.modules
            if (self._block_of(path) in self.suspected_blocks or any(_lies_in(inner, path) for inner in unchecked))
            and path not in cleared
        ]
        self.trial_cost = self._trial_cost()

    def cause(self) -> Cause | None:
        exact = self.replay.exact[self.key]
        layouts = Layouts(self.failure, self.replay.given(self.key, exact), exact)
        by_layout = layouts.definite(self.run.rope.head_dim if self.run.rope else None) if self.can_fit else []
        with self.replay.exactly():
            cause = self._from_trials(by_layout)
        if cause or not self.can_fit:
            return cause
        twins = self.recording.twins if self.recording else []
        return best_cause([*twins, *layouts.general(self.run.inputs.start_of(self.key))], self.failure)

    @property
    def is_wide(self) -> bool:
        """Whether more of the port's tensors would narrow the search."""
        return len(self.suspected_blocks) > 1

    def _from_trials(self, by_layout: list[Explanation]) -> Cause | None:
        def everywhere(path: str) -> str:
            return ""

        def by_role(path: str) -> str:
            return re.sub(r"\d+", "", path)

        def by_module(path: str) -> str:
            """The same module of every expert counts as one."""
            return self.run.expert_parts.get(path, path)

        # A mistake of a head's own needs no search of the blocks, all of which may be suspects.
        in_heads = [trial for trial in self._trials(MISTAKES, self._head_of, []) if trial.scope[0] in self.run.heads]
        if cause := self._search(in_heads, []):
            return cause

        def listed(grouping: Grouping, *tried: Grouping) -> Cause | None:
            return self._search(self._trials(MISTAKES, grouping, tried), by_layout)

        def derived(grouping: Grouping, *tried: Grouping) -> Cause | None:
            return self._search(self._trials(self._derived_mistakes, grouping, tried), [])

        # The widest scope comes first, since a port that makes a mistake mostly makes it everywhere.
        by_block = self._block_of
        return (
            listed(everywhere)
            or derived(everywhere)
            or listed(by_role, everywhere)
            or listed(by_block, everywhere, by_role)
            or derived(by_block, everywhere)
            or listed(by_module, everywhere, by_role, by_block)
        )

    @cached_property
    def _derived_mistakes(self) -> list[Mistake]:
        blocks = [block for block in self.run.blocks if block in self.suspected_blocks]
        tokens = sum(len(one.ids) for one in self.run.inputs.passes().values())
        keyed = self.run.keyed_modules()
        if tokens * len(blocks) > MOST_RECORDED:
            self.recording = Recording(self.replay, self.key, ())
            return []
        near = {*blocks, *(neighbour(self.run, block, which) for block in blocks for which in NEIGHBOURS)}
        recorded = {
            path
            for path in keyed
            if (path in self.run.blocks or self._block_of(path) in {"", *near})
            and not has_trait(path, Trait.PROBABILITIES)
        }
        self.recording = Recording(self.replay, self.key, recorded)
        return derived_mistakes(
            Scene(self.run, self.recording, keyed, self.key, blocks, self.suspects, self.wrong_keys)
        )

    def overflow_cause(self) -> Cause | None:
        """For a tensor that is not finite: the first mistake that gives NaN there, and at few other places."""
        with self.replay.exactly(), self._skipping_other_blocks():
            for mistake in MISTAKES:
                scope = self._suspects_for(mistake)
                if mistake.overflows and scope and self._loses_as_much(Trial(mistake, scope, None, None)):
                    return f"This matches {mistake.cause}. Only the places of the NaNs could be checked."
        return None

    def _loses_as_much(self, trial: Trial) -> bool:
        output = self._output_at(self.key, trial)
        found = None if output is None else overlap(self.key, self.replay.tensors[self.key], output.shape)
        if output is None or found is None:
            return False
        ours = output[found.region].isnan()
        theirs = ~found.values.isfinite()
        return bool(ours[theirs].all() and ours.sum() <= NAN_SLACK * theirs.sum())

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

    def _cleared_paths(self) -> set[str]:
        """The modules that cannot have made the failure: the port's output of them is right, or they run after it."""
        place = self.replay.order.index(self.key)
        in_pass = [key for key in self.replay.order if split_key(key)[0] == self.prefix]
        later = set(self.replay.order[place + 1 :])
        paths = {split_key(key)[1] for key in in_pass if key in later or key in self.replay.tensors}
        has_state = has_trait(self.key, Trait.READS_A_STATE)  # A later module of an earlier pass may have spoilt it.
        return set() if has_state else {path for path in paths if not _lies_in(self.path, path)}

    def _trial_cost(self) -> float:
        """In runs of one block on a short prompt."""
        passes = self.run.inputs.passes()
        tokens = len(passes[""].ids)
        later_passes = list(passes).index(self.prefix)
        return max(1, len(self.suspected_blocks)) * (1 + later_passes / 4 + (tokens / SHORT_PROMPT) ** 2)

    def _block_of(self, path: str) -> str:
        """The path of the block that contains a module, or ""."""
        return next((block for block in self.run.blocks if _lies_in(path, block)), "")

    def _head_of(self, path: str) -> str:
        return next((head for head in self.run.heads if _lies_in(path, head)), "")

    def _trials(self, mistakes: Sequence[Mistake], grouping: Grouping, tried: Sequence[Grouping]) -> Iterator[Trial]:
        """Each mistake with each of its values, in each scope that the groupings already `tried` did not give."""
        is_step = STEPS.number(self.prefix) is not None
        first_wrong = self.run.inputs.start_of(self.key) + (self.failure.get("from_position") or 0)
        if first_wrong >= LATE_POSITION:
            mistakes = sorted(mistakes, key=lambda mistake: mistake.values_at is None)
        in_this_pass = []
        for mistake in mistakes:
            if mistake.overflows or (mistake.in_steps and not is_step):
                continue
            paths = self._suspects_for(mistake)
            old_scopes = {scope for earlier in tried for scope in _scopes(paths, earlier)}
            new_scopes = [scope for scope in _scopes(paths, grouping) if scope not in old_scopes]
            values = mistake.values_at(first_wrong) if mistake.values_at else mistake.values
            for scope, value in product(new_scopes, values):
                yield Trial(mistake, scope, value, None)
                # A port may have other code for its cached steps than for the prompt.
                if is_step and not mistake.in_steps:
                    in_this_pass.append(Trial(mistake, scope, value, self.prefix))
        yield from in_this_pass

    def _suspects_for(self, mistake: Mistake) -> Scope:
        return tuple(path for path in self.suspects if mistake.applies_to(self.run, path, self.modules[path]))

    def _search(self, trials: Iterable[Trial], by_layout: list[Explanation]) -> Cause | None:
        with self._skipping_other_blocks():
            return self._best_of(list(trials), by_layout)

    def _best_of(self, trials: Sequence[Trial], by_layout: list[Explanation]) -> Cause | None:
        """Tries the listed values first. Only if none of them explains the failure are other values fitted."""
        explanations = []
        starts: dict[Trial, Outcome] = {}  # the best value so far, for each fitted mistake in each place
        for trial in progress("Searching for the cause", "mistakes", trials):
            outcome = self._try(trial)
            if outcome.error <= self.failure["limit"] and self._fails_the_next_step(trial):
                continue
            explanations.append(self._explain(outcome))
            if is_conclusive(outcome.error, self.failure):
                return best_cause(explanations, self.failure)
            place = trial._replace(value=None)
            least_error = starts[place].error if place in starts else math.inf
            if trial.mistake.fitted and self.can_fit and outcome.error < least_error:
                starts[place] = Outcome(trial, outcome.error)
        explanations += by_layout
        if not best_cause(explanations, self.failure):
            explanations += [self._explain(best_fit(start.trial, self._try)) for start in starts.values()]
        return best_cause(explanations, self.failure)

    def _fails_the_next_step(self, trial: Trial) -> bool:
        """One step is one row, which several mistakes may give. The next wrong one tells them apart."""
        later = (key for key in self.replay.exact if key in self.wrong_keys and split_key(key)[1] == self.path)
        key = next((key for key in later if key != self.key), None)
        if key is None or STEPS.number(self.key) is None or trial.only_pass or trial.mistake.rounds:
            return False
        output = self._output_at(key, trial)
        return output is not None and self._is_over_its_limit(key, output)

    def _explain(self, outcome: Outcome) -> Explanation:
        trial = outcome.trial
        cause = trial.mistake.cause.format(trial.value)
        place = self._place_of(trial.scope)
        if place and not self.path.startswith(place) and place not in self.run.heads and place not in cause:
            cause += f", in {place}"
        if trial.only_pass:
            cause += ", in the cached steps"
        return Explanation(cause, outcome.error, trial.mistake.rounds, trial.mistake.fitted)

    def _place_of(self, scope: Scope) -> str:
        """The one module or the one block that contains a scope, or ""."""
        if len(scope) == 1:
            return scope[0]
        blocks = {self._block_of(path) for path in scope}
        return blocks.pop() if len(blocks) == 1 else ""

    def _try(self, trial: Trial) -> Outcome:
        if self.budget <= 0:
            return Outcome(trial)
        self.budget -= self.trial_cost
        output = self._output_at(self.key, trial)
        found = None if output is None else overlap(self.key, self.replay.given(self.key, output), output.shape)
        if output is None or found is None:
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

    def _output_at(self, wanted: str, trial: Trial) -> Tensor | None:
        """Our own output, with the mistake made. None if that spoils a pass that the port has right."""
        reached = None

        def stop(key: str, output: Tensor, forced: Tensor) -> None:
            nonlocal reached
            if self.recording:
                self.recording.follow_trial(key, forced)
            if key == wanted:
                reached = output
                raise _Reached
            is_right_in_port = key in self.replay.exact and key not in self.wrong_keys
            can_refute = is_right_in_port and split_key(key)[1] == self.path and not trial.mistake.fitted
            if can_refute and self._is_over_its_limit(key, output):
                raise _Reached

        if self.recording:
            self.recording.start_trial()
        with planted(self.run, trial.mistake, trial.scope, trial.value, trial.only_pass), suppress(_Reached):
            self.replay.trace(stop)
        return reached

    def _is_over_its_limit(self, key: str, output: Tensor) -> bool:
        found = overlap(key, self.replay.given(key, output), output.shape)
        if found is None or is_choices(key):
            return False
        return error_of(key, found.values, output[found.region]) > self.replay.limits.get(key, math.inf)

    @contextmanager
    def _skipping_other_blocks(self) -> Iterator[None]:
        """Inside the block, the blocks that are not suspected give their recorded output without running."""

        def recorded(path: str, x: Tensor, *arguments: object) -> Tensor:
            output = self.replay.block_outputs[self.run.prefix + path][None].to(x.device)
            added_frames = x[:, output.shape[1] :]  # A mistake may have added one.
            return torch.cat((output, added_frames), 1)

        with ExitStack() as stack:
            logits_path = self.run.logits_path
            if self.path != logits_path and has_trait(logits_path, Trait.LOGITS):  # Nothing reads the logits.
                stack.enter_context(overriding(self.modules[logits_path], "forward", lambda x: x))
            for path in self.run.blocks.keys() - self.suspected_blocks:
                stack.enter_context(overriding(self.modules[path], "forward", partial(recorded, path)))
            yield
