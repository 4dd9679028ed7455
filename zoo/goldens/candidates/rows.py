"""Cuts a port's tensors to the golden's rows: it drops padding, and separates a prompt from its steps.

Only shapes and the port's mask decide. An alignment that was chosen by the values could hide the port's fault.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

from refzoo.goldens.record.inputs import MASK_KEY, STEPS
from refzoo.goldens.record.keys import Trait, has_trait, some_names, split_key
from refzoo.goldens.record.stored_golden import Golden
from refzoo.ops.errors import require

from .shapes import has_positions_first


def fitted_rows(tensors: Mapping[str, Tensor], golden: Golden, notes: list[str]) -> dict[str, Tensor]:
    """A tensor that is not made of rows like the golden's stays as it is, and is failed by its shape."""
    fitting = _Fitting(tensors, golden)
    result = dict(tensors)
    for key in filter(tensors.__contains__, golden.about.order):
        result |= fitting.parts(key)
    done = {
        "a padded vocabulary was cut off": fitting.with_more_columns,
        "rows of padding were left out": fitting.padded,
        "the rows after the prompt's were taken for the steps'": fitting.joined,
    }
    notes += [some_names(title, sorted(keys)) for title, keys in done.items() if keys]
    return result


class _Fitting:
    def __init__(self, tensors: Mapping[str, Tensor], golden: Golden) -> None:
        self.tensors = tensors
        self.golden = golden
        self.keys = set(golden.about.order)
        self.passes = golden.about.inputs.passes()
        self.with_more_columns: set[str] = set()
        self.padded: set[str] = set()
        self.joined: set[str] = set()

    def parts(self, key: str) -> dict[str, Tensor]:
        """The port's tensor under `key`, and under those of the steps that it holds too."""
        given = self.tensors[key]
        shape = torch.Size(self.golden.stored[key].shape)
        tokens = len(self.passes[split_key(key)[0]].ids)
        if has_trait(key, Trait.LOGITS):
            given = self._without_more_columns(key, given, shape)
        if has_trait(key, Trait.PROBABILITIES):
            return {key: self._probabilities(key, given)}
        rows = _as_rows(key, given, shape) if has_positions_first(key, shape) and shape[0] == tokens else None
        if rows is None:
            return {key: given}
        if (real := self._real(key, len(rows))) is not None:
            given = rows = rows[real]
        steps = self._step_keys(key)
        if steps and len(rows) != tokens and len(rows) - len(steps) in (1, tokens):
            self.joined.add(key)
            prompt, *later = rows.split([len(rows) - len(steps)] + [1] * len(steps))
            return {key: prompt, **dict(zip(steps, later, strict=True))}
        cause = f"the candidate's {key} has {len(rows)} rows for {tokens} tokens"
        advice = f"mark the padding in {MASK_KEY}, and save each step under its own key, such as step.0.{key}"
        require(len(rows) <= tokens or not self.golden.about.run_class.takes_padding, f"{cause}; {advice}")
        return {key: given}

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

    def _probabilities(self, key: str, given: Tensor) -> Tensor:
        """The attention weights of a padded prompt have more queries, and as many more keys."""
        is_square = given.ndim > 2 and given.shape[-1] == given.shape[-2]
        real = self._real(key, given.shape[-1]) if is_square else None
        return given if real is None else given[..., real, :][..., real]

    def _real(self, key: str, count: int) -> Tensor | None:
        """Which of `count` rows are tokens, if the port has a mask for so many that marks any as padding."""
        mask = self.tensors.get(split_key(key)[0] + MASK_KEY)
        if mask is None or mask.numel() != count or mask.all():
            return None
        self.padded.add(key)
        return mask.flatten() != 0

    def _step_keys(self, key: str) -> list[str]:
        """The golden's keys for this module's steps, unless the port has any of them by name."""
        decoding = self.golden.about.inputs.decoding
        keys = [STEPS.prefix(step + 1) + key for step in range(decoding.steps if decoding else 0)]
        return keys if all(step in self.keys and step not in self.tensors for step in keys) else []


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
