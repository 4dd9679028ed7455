"""Judges a port's tensors, by replay or end to end."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
from torch import Tensor

from refzoo.goldens.candidates.logits import log_probability_noise
from refzoo.goldens.candidates.reading import Candidate
from refzoo.goldens.record.arithmetic import BFLOAT16, Arithmetic
from refzoo.goldens.record.computing import unrounded_modules
from refzoo.goldens.record.inputs import STEPS
from refzoo.goldens.record.keys import Trait, has_trait, some_names
from refzoo.goldens.record.routing import Flip
from refzoo.goldens.record.runs import Run
from refzoo.goldens.record.stored_golden import Golden
from refzoo.model import AnyModel
from refzoo.ops.errors import RefzooError

from .end_to_end import EndToEnd
from .hidden_flips import hidden_flips
from .replay import Replay
from .verdicts import Line, first_wrong, limit_of


class Finding(NamedTuple):
    lines: list[Line]
    cause: str | None = None
    failed: Replay | EndToEnd | None = None  # the comparison to search for a cause, where a tensor is wrong
    extent: str = ""  # where the comparison had to end early: up to what it went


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
    tolerances: Mapping[str, float] = field(default_factory=dict)
    turns: dict[int, int] = field(default_factory=dict)  # the port's own token, at each step where it is followed
    flips: list[Flip] = field(default_factory=list)
    replay: Replay | None = None  # the one that gave the verdict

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
        self.replay = replay
        self.flips = replay.excused_flips(lines)
        return Finding(lines, failed=replay if failure else None)

    def end_to_end(self) -> Finding:
        judged = EndToEnd(self.golden, self.tensors, self.end_to_end_limit)
        lines = judged.lines()
        self.flips = judged.flips
        if self.flips:
            self.notes.append(
                "what follows a routing flip was not judged; give --model, and the replay follows the port"
            )
        failure = first_wrong(lines)
        if failure is None and judged.misses_the_result(lines):
            flip = f"{self.flips[0]['name']} at position {self.flips[0]['position']}"
            return Finding([], f"The port's last tensor comes after a routing flip, in {flip}; give --model.")
        if failure is None:
            return Finding(lines, extent="a routing flip" if self.flips else "")
        turn = self._turn_before(failure)
        is_sound = not any("fault" in line for line in lines)
        if turn and is_sound and self._logits_before(turn.step) in self.tensors:
            note = f"the port chose another token before step {turn.step}, after a near tie"
            self.notes.append(f"{note}, so the comparison ends there")
            earlier = lines[: lines.index(failure)]
            return Finding([line for line in earlier if _step_of(line) != turn.step], extent="a near tie")
        return Finding(lines, failed=judged)

    def _note_unrounded(self, run: Run) -> None:
        unrounded = unrounded_modules(run.root, run.model.origin.stored, run.only_add_matrices)
        if unrounded:
            title = "ggml's rounding is imitated only in plain linear layers, so the limits may be too tight for these"
            self.notes.append(some_names(title, [f"{path} {what}" for path, what in unrounded.items()]))

    def _replay(self, model: AnyModel, turns: Mapping[int, int]) -> tuple[Replay, list[Line]]:
        decoding = self.golden.about.inputs.decoding
        if decoding is not None:
            fed = [turns.get(step, token) for step, token in enumerate(decoding.token_ids)]
            decoding = replace(decoding, token_ids=fed)
        replay = Replay(self.golden.run(model, decoding), self.tensors, self.arithmetic, self.tolerances)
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
        if step is None or decoding is None or decoding.step_ids:
            return None
        key = self._logits_before(step)
        if key in self.tensors:
            # These logits passed, so whatever they prefer is within rounding of the best.
            vocabulary = self.golden.stored[key].shape[-1]
            if self.tensors[key].ndim > 1:
                vocabulary = min(vocabulary, self.tensors[key].shape[-1])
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
        return 2 * math.sqrt(self.end_to_end_limit(key, torch.float32) * mean_square)

    def end_to_end_limit(self, key: str, stored: torch.dtype = torch.float32) -> float:
        if key in self.tolerances:
            return self.tolerances[key]
        if key not in self.golden.stored:
            key = self.golden.about.order[-1]  # The last tensor is the nearest to the logits.
        names = [self.arithmetic.name]
        if self.arithmetic.cache:
            names.append(self.arithmetic.cache.no_coarser_than or "")
        noise = max(self._recorded_noise(name, key) for name in names)
        if key in self.tensors and has_trait(key, Trait.LOGITS):
            noise = max(noise, log_probability_noise(key, self.tensors[key], self.golden[key], self.arithmetic))
        width = math.prod(self.golden.stored[key].shape[-1:])
        return limit_of(noise, self.arithmetic, stored, width)

    def _recorded_noise(self, arithmetic: str, key: str) -> float:
        noise = self.golden.about.noise
        if arithmetic not in noise:
            advice = "compare tensors with the model at hand, or state a tolerance"
            raise RefzooError(f"{self.golden.path}: it records no noise for {self.arithmetic}; {advice}")
        measured = noise[arithmetic].get(key)
        if measured is None:
            # Where the reference overflows float16 and the port does not, bfloat16's noise is an upper bound.
            measured = noise[BFLOAT16.name].get(key)
        return measured or 0.0


def _step_of(line: Line) -> int | None:
    """The number of the cached step that the tensor is of."""
    return STEPS.number(line["name"])
