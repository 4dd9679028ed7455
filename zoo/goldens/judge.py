"""Judges a port's tensors, by replay or end to end, and finds the cause of the first wrong one."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
from torch import Tensor

from ..model import AnyModel
from .arithmetic import BFLOAT16, Arithmetic, unrounded_modules
from .candidates import Candidate
from .diagnosis import FIT, NO_FIT, Diagnosis, best_cause, layout_causes
from .end_to_end import EndToEnd
from .further_blocks import further_block_cause
from .hidden_flips import hidden_flips
from .inputs import STEPS
from .measures import Line, first_wrong, limit_of
from .other_tokens import other_tokens_cause
from .replay import Replay
from .report import some_names
from .routing import Flip, Route, following, is_choices, logits_key, other_count_cause, ports_choices
from .runs import Run, split_key
from .stored_golden import Golden
from .unloaded_head import unloaded_head_cause

# Near 1 a probability has a tiny limit, which the number that a mistake gives in its place cannot meet.
LEAST_SHORT_LIMIT = 1e-8


class Finding(NamedTuple):
    lines: list[Line]
    cause: str | None = None


class _Turn(NamedTuple):
    """After a near tie, the port fed another token than the golden's into a step."""

    step: int
    token: int


@dataclass
class Judge:
    golden: Golden
    port: Candidate
    tensors: dict[str, Tensor]  # those of the port that the golden has too
    arithmetic: Arithmetic
    notes: list[str]  # The judge adds to them.
    turns: dict[int, int] = field(default_factory=dict)  # the port's own token, at each step where it is followed
    flips: list[Flip] = field(default_factory=list)

    def by_replay(self, model: AnyModel) -> Finding:
        replay, lines = self._replay(model, self.turns)
        if self.arithmetic.ggml:
            self._note_unrounded(replay.run)
        failure = first_wrong(lines)
        while failure and (turn := self._turn_before(failure)):
            turns = self.turns | {turn.step: turn.token}
            new_replay, new_lines = self._replay(model, turns)
            if not new_lines[lines.index(failure)]["passed"]:
                break
            note = f"the port fed token {turn.token} into step {turn.step}, after a near tie, so the replay did too"
            self.notes.append(note)
            self.turns = turns
            replay, lines = new_replay, new_lines
            failure = first_wrong(lines)
        self.flips = replay.excused_flips(lines)
        if failure is None:
            return Finding(lines)
        with self.port.differences(replay.run):
            cause = self._cause(replay, failure, lines)
        if not cause.startswith(FIT) and "fault" not in failure:
            self._note_ties(_hidden_ties_before(replay, failure), "a flip that the replay did not find")
        return Finding(lines, cause)

    def _cause(self, replay: Replay, failure: Line, lines: list[Line]) -> str:
        if failure["name"] in replay.run.short_paths:
            failure = failure.copy()
            failure["limit"] = max(failure["limit"], LEAST_SHORT_LIMIT)
        cause = None if is_choices(failure["name"]) else other_tokens_cause(replay, failure)
        return cause or self._cause_in_modules(replay, failure, lines)

    def _cause_in_modules(self, replay: Replay, failure: Line, lines: list[Line]) -> str:
        if failure["error"] is None:
            return self._misshapen(failure)
        if is_choices(failure["name"]):
            return self._cause_before_router(replay, failure, lines) or self._other_experts(
                failure, replay.exact_routes[failure["name"]]
            )
        if "fault" in failure:
            return Diagnosis(replay, failure).overflow_cause() or _not_diagnosed(failure)
        cause = further_block_cause(replay, failure, self.port.tensors) or Diagnosis(replay, failure).cause()
        return cause if cause.startswith(FIT) else unloaded_head_cause(replay, failure) or cause

    def _misshapen(self, failure: Line) -> str:
        key = failure["name"]
        shape = torch.Size(self.golden.stored[key].shape)
        return other_count_cause(key, self.tensors[key], shape) or _not_diagnosed(failure)

    def _cause_before_router(self, replay: Replay, failure: Line, lines: list[Line]) -> str | None:
        """Many mistakes give the same few choices, so the cause is sought in the next wrong tensor."""
        key = failure["name"]
        later = first_wrong(line for line in lines if not is_choices(line["name"]))
        if logits_key(key) in self.tensors or later is None or "fault" in later:
            return None
        if split_key(later["name"])[0] != split_key(key)[0]:
            return None
        cause = Diagnosis(replay, later).cause()
        return cause if cause.startswith(FIT) else None

    def _other_experts(self, failure: Line, ours: Route) -> str:
        key, position = failure["name"], failure["position"]
        theirs = following(ours, ports_choices(key, self.tensors[key], ours)).chosen[position]
        best = ours.logits[position].topk(len(theirs)).indices
        cause = f"At position {position} the port chose the experts {sorted(theirs.tolist())}"
        cause += f" in place of {sorted(best.tolist())}, and a gap of {failure['max_abs']:.2g} is no near tie"
        advice = "check its top-k" if logits_key(key) in self.tensors else f"save {logits_key(key)} too"
        return f"{cause}; {advice}."

    def _note_ties(self, routers: list[str], flip: str) -> None:
        if routers:
            title = (
                f"the failure may be {flip}; to tell, save the choices of these routers, which have a near tie there"
            )
            self.notes.append(some_names(title, routers))

    def end_to_end(self) -> Finding:
        judged = EndToEnd(self.golden, self.tensors, self._end_to_end_limit)
        lines = judged.lines()
        self.flips = judged.flips
        if self.flips:
            self.notes.append(
                "what follows a routing flip was not judged; give --model, and the replay follows the port"
            )
        failure = first_wrong(lines)
        if failure is None and judged.misses_the_result(lines):
            flip = f"{self.flips[0]['name']} at position {self.flips[0]['position']}"
            return Finding([], f"The port's last tensor lies behind a routing flip, in {flip}; give --model.")
        if failure is None:
            return Finding(lines)
        key = failure["name"]
        turn = self._turn_before(failure)
        is_sound = not any("fault" in line for line in lines)
        if turn and is_sound and self._logits_before(turn.step) in self.tensors:
            note = f"the port chose another token before step {turn.step}, after a near tie"
            self.notes.append(f"{note}, so the comparison ends there")
            earlier = lines[: lines.index(failure)]
            return Finding([line for line in earlier if _step_of(line) != turn.step])
        if "fault" in failure:
            return Finding(lines, self._misshapen(failure))
        self._note_ties(judged.hidden_ties(failure), "a routing flip, which cannot be followed without the model")
        if is_choices(key):
            return Finding(lines, self._other_experts(failure, self.golden.route(key)))
        can_fit = key not in self.golden.about.run_class.short_paths
        cause = best_cause(layout_causes(key, self.tensors[key], self.golden[key], None), failure) if can_fit else None
        advice = "give the model, so that the step can be replayed"
        return Finding(lines, cause or f"{NO_FIT} from the values alone; {advice}.")

    def _note_unrounded(self, run: Run) -> None:
        unrounded = unrounded_modules(run.root, run.model.stored, run.only_add_matrices)
        if unrounded:
            title = "ggml's rounding is imitated only in plain linear layers, so the limits may be too tight for these"
            self.notes.append(some_names(title, [f"{path} {what}" for path, what in unrounded.items()]))

    def _replay(self, model: AnyModel, turns: Mapping[int, int]) -> tuple[Replay, list[Line]]:
        decoding = self.golden.about.inputs.decoding
        if decoding is not None:
            fed = [turns.get(step, token) for step, token in enumerate(decoding.token_ids)]
            decoding = replace(decoding, token_ids=fed)
        replay = Replay(self.golden.run(model, decoding), self.tensors, self.arithmetic)
        with self.port.differences(replay.run):
            lines = replay.judge()
            if first_wrong(lines) and (guesses := hidden_flips(replay, lines)):
                replay.guesses = guesses
                lines = replay.judge()
        return replay, lines

    def _turn_before(self, failure: Line) -> _Turn | None:
        """The port's likely choice, where the failing step follows a near tie and that choice is not yet followed."""
        step = _step_of(failure)
        decoding = self.golden.about.inputs.decoding
        if step is None or decoding is None:
            return None
        key = self._logits_before(step)
        if key in self.tensors:
            # These logits passed, so whatever they prefer is within rounding of the best.
            vocabulary = self.golden.stored[key].shape[-1]
            choice = int(self.tensors[key].flatten()[-vocabulary:].argmax())
        elif key in self.golden.stored and decoding.leads[step] <= self._rounding_reach(key):
            choice = decoding.runners_up[step]
        else:
            return None
        fed = self.turns.get(step, decoding.token_ids[step])
        return None if choice == fed else _Turn(step, choice)

    def _logits_before(self, step: int) -> str:
        return STEPS.prefix(step) + self.golden.about.run_class.logits_path

    def _rounding_reach(self, key: str) -> float:
        """How far rounding can move two of the last position's logits towards each other."""
        mean_square = float(self.golden[key][-1].square().mean())
        return 2 * math.sqrt(self._end_to_end_limit(key, torch.float32) * mean_square)

    def _end_to_end_limit(self, key: str, stored: torch.dtype) -> float:
        noise = self.golden.about.noise
        measured = noise[self.arithmetic.name].get(key)
        if measured is None:
            # Where the reference overflows float16 and the port does not, bfloat16's noise is an upper bound.
            measured = noise[BFLOAT16.name].get(key)
        width = math.prod(self.golden.stored[key].shape[-1:])
        return limit_of(measured or 0.0, self.arithmetic, stored, width)


def _hidden_ties_before(replay: Replay, failure: Line) -> list[str]:
    """The routers since the port's last block output that have a near tie at the first wrong token."""
    prefix, _ = split_key(failure["name"])
    ties = replay.hidden_ties(replay.exact_routes)
    position = failure.get("from_position") or 0
    routers: list[str] = []
    for key in replay.order[: replay.order.index(failure["name"])]:
        own_prefix, path = split_key(key)
        if key in replay.tensors and path in replay.run.blocks:
            routers.clear()
        elif own_prefix == prefix and key in ties and ties[key][position : position + 1].any():
            routers.append(key)
    return routers


def _step_of(line: Line) -> int | None:
    """The number of the cached step that the tensor is of."""
    return STEPS.number(line["name"])


def _not_diagnosed(failure: Line) -> str:
    return f"No mistake was tried, since {failure['fault']}."
