"""Cuts a port's tensors to the golden's rows: it drops padding, and parts a prompt from the steps that follow it."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from .inputs import MASK_KEY, STEPS
from .key_traits import Trait, has_trait
from .logits import as_logits
from .measures import has_positions_first, position_errors
from .report import some_names
from .runs import split_key
from .stored_golden import Golden

RESEMBLES = 0.5  # Unrelated rows have an error of 1 or more.


class Fitted(NamedTuple):
    tensors: dict[str, Tensor]
    guessed_padding: bool  # Rows were left out that no mask marks as padding.


def fitted_rows(tensors: Mapping[str, Tensor], golden: Golden, notes: list[str]) -> Fitted:
    """A tensor that fits in no way stays as it is, and is failed by its shape."""
    fitting = _Fitting(tensors, golden)
    result = dict(tensors)
    for key in tensors.keys() & set(golden.about.order):
        result |= fitting.parts(key)
    done = {
        "a padded vocabulary was cut off": fitting.with_more_columns,
        "rows of padding were left out": fitting.padded,
        "the rows after the prompt's were taken for the steps'": fitting.joined,
    }
    notes += [some_names(title, sorted(keys)) for title, keys in done.items() if keys]
    return Fitted(result, fitting.guessed_padding)


class _Fitting:
    def __init__(self, tensors: Mapping[str, Tensor], golden: Golden) -> None:
        self.tensors = tensors
        self.golden = golden
        self.keys = set(golden.about.order)
        self.passes = golden.about.inputs.passes()
        self.with_more_columns: set[str] = set()
        self.padded: set[str] = set()
        self.joined: set[str] = set()
        self.guessed_padding = False

    def parts(self, key: str) -> dict[str, Tensor]:
        """The port's tensor under `key`, and under those of the steps that it holds too."""
        given = self.tensors[key]
        shape = torch.Size(self.golden.stored[key].shape)
        prefix, _ = split_key(key)
        if has_trait(key, Trait.LOGITS):
            given = self._without_more_columns(key, given, shape)
        if has_trait(key, Trait.PROBABILITIES):
            return {key: self._probabilities(key, given, shape)}
        has_token_rows = has_positions_first(key, shape) and shape[0] == len(self.passes[prefix].ids)
        rows = _as_rows(key, given, shape) if has_token_rows else None
        if rows is None:
            return {key: given}
        rows = self._unmasked(key, rows)
        steps = self._step_keys(key)
        if self._are_last_rows(key, rows, steps):
            self.joined.add(key)
            return dict(zip([key, *steps], rows.split(1), strict=True))
        if len(rows) <= shape[0]:
            return {key: rows if key in self.padded else given}
        return self._from_more_rows(key, rows, steps) or {key: given}

    def _without_more_columns(self, key: str, given: Tensor, shape: torch.Size) -> Tensor:
        tokens, width = shape
        if given.numel() == shape.numel() or (given.ndim == 1 and given.numel() % width == 0):
            return given
        if given.ndim == 1 and given.numel() % tokens == 0 and given.numel() > shape.numel():
            given = given.view(tokens, -1)
        is_wider = given.ndim > 0 and width < given.shape[-1] and (given.ndim > 1 or given.numel() < 2 * width)
        if is_wider:
            self.with_more_columns.add(key)
        return given[..., :width] if is_wider else given

    def _probabilities(self, key: str, given: Tensor, shape: torch.Size) -> Tensor:
        """Those of a padded prompt have more queries, and as many more keys."""
        heads, queries, keys = shape
        size = given.shape[-1] if given.ndim > 2 else 0
        is_padded = queries == keys < size and given.shape[-3:] == (heads, size, size)
        if not (is_padded and given.numel() == heads * size**2 and self.golden.about.run_class.takes_padding):
            return given
        self.padded.add(key)
        square = given.reshape(heads, size, size)
        corners = (square[:, :queries, :keys], square[:, -queries:, -keys:])
        return min(corners, key=lambda corner: self._distance(key, corner))

    def _unmasked(self, key: str, rows: Tensor) -> Tensor:
        mask = self.tensors.get(split_key(key)[0] + MASK_KEY)
        if mask is None or mask.numel() != len(rows) or mask.all():
            return rows
        self.padded.add(key)
        return rows[mask.flatten() != 0]

    def _step_keys(self, key: str) -> list[str]:
        """The golden's keys for this module's steps, unless the port has any of them by name."""
        decoding = self.golden.about.inputs.decoding
        keys = [STEPS.prefix(step + 1) + key for step in range(decoding.steps if decoding else 0)]
        return keys if all(step in self.keys and step not in self.tensors for step in keys) else []

    def _are_last_rows(self, key: str, rows: Tensor, steps: list[str]) -> bool:
        """Whether it has the last row of each pass, as a loop that generates keeps them."""
        if not steps or len(rows) != len(steps) + 1:
            return False
        tokens = self.golden.stored[key].shape[0]
        return len(rows) != tokens or self._distance(key, rows[:1]) < self._distance(key, rows[-1:])

    def _from_more_rows(self, key: str, rows: Tensor, steps: list[str]) -> dict[str, Tensor] | None:
        tokens = self.golden.stored[key].shape[0]
        spare = len(rows) - tokens
        starts = [start for start in (0, spare, spare - len(steps)) if start >= 0]
        start = min(starts, key=lambda start: self._distance(key, rows[start : start + tokens]))
        after = rows[start + tokens :]
        # Wrong steps must not pass for padding, so as many rows as there are steps are always judged as steps.
        written = int(after.flatten(1).ne(0).any(1).sum())
        has_mask = split_key(key)[0] + MASK_KEY in self.tensors
        are_steps = has_mask or len(steps) in (len(after), written)
        has_steps = steps and len(after) > 0 and (are_steps or self._is_step(steps[0], after[:1]))
        parts = dict(zip(steps, after.split(1), strict=False)) if has_steps else {}
        if len(parts) < spare:
            if has_mask or not self.golden.about.run_class.takes_padding:
                return None
            self.guessed_padding = True
            self.padded.add(key)
        if parts:
            self.joined.add(key)
        return {key: rows[start : start + tokens], **parts}

    def _is_step(self, key: str, row: Tensor) -> bool:
        return self._distance(key, row) < RESEMBLES

    def _distance(self, key: str, rows: Tensor) -> float:
        """The mean error of `rows` against as many of the golden's last."""
        ours = self.golden[key]
        ours = ours if has_trait(key, Trait.PROBABILITIES) else ours[-len(rows) :]
        if has_trait(key, Trait.LOGITS):
            ours = ours[:, : rows.shape[-1]]
        return float(position_errors(key, as_logits(key, rows, ours), ours).mean())


def _as_rows(key: str, given: Tensor, shape: torch.Size) -> Tensor | None:
    """[rows, …] with the golden's other axes, if the port's tensor is such rows of one sequence."""
    while given.ndim > len(shape) and len(given) == 1:
        given = given[0]
    width = shape[1:].numel()
    if has_trait(key, Trait.LOGITS) and given.ndim == 2 and given.shape[1] < width:
        return given  # It may lack the columns that only pad the vocabulary.
    is_flat = given.ndim == 1 and given.numel() % width == 0
    has_rows = given.ndim > 1 and given.shape[1:].numel() == width
    return given.reshape(-1, *shape[1:]) if given.numel() and (is_flat or has_rows) else None
