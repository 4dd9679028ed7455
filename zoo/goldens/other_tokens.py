"""The mistakes that come before any module: a port that ran other tokens than the golden's."""

from collections.abc import Iterator, Mapping

from torch import Tensor

from refzoo.ops.errors import require

from .inputs import IDS_KEY
from .measures import Line, error_of, has_positions_first, overlap
from .replay import Replay
from .runs import Run

TOKENS_SHOWN = 4


def port_ids(tensors: Mapping[str, Tensor]) -> list[int] | None:
    """The ids that the port says it ran."""
    if IDS_KEY not in tensors:
        return None
    values = tensors[IDS_KEY].flatten()
    are_ids = not values.is_complex() and (values.double() % 1 == 0).all()
    require(are_ids, f"the candidate's {IDS_KEY} must be whole numbers")
    return [int(value) for value in values.tolist()]


def ids_failure(theirs: list[int], ours: list[int]) -> Line:
    same = next((index for index, (a, b) in enumerate(zip(theirs, ours, strict=False)) if a != b), None)
    place = min(len(theirs), len(ours)) if same is None else same
    shown = slice(place, place + TOKENS_SHOWN)
    fault = f"from position {place} the port has the ids {theirs[shown]}, and the golden {ours[shown]}"
    fault += f" ({len(theirs)} and {len(ours)} in all)"
    return Line(
        name=IDS_KEY, passed=False, error=None, limit=0.0, shape=[len(theirs)], from_position=place, fault=fault
    )


def ids_cause(failure: Line, theirs: list[int], run: Run | None) -> str:
    """With no model, there is no tokenizer to make the known mistakes with."""
    cause = next((cause for cause, ids in _other_ids(run) if ids == theirs), None) if run else None
    return f"This matches {cause}." if cause else f"The tokens differ: {failure['fault']}."


def other_tokens_cause(replay: Replay, failure: Line) -> str | None:
    """Whether other tokens give the failing tensor. They can only if no earlier tensor of the port's is right."""
    key = failure["name"]
    given = replay.tensors[key]
    if not replay.run.checks_ids or key != next(iter(replay.exact)) or not given.isfinite().all():
        return None
    errors: dict[str, float] = {}
    with replay.exactly():
        for cause, output in _other_outputs(replay.run, key):
            if found := overlap(key, given, output.shape):
                error = error_of(key, found.values, output[found.region])
                errors[cause] = min(error, errors.get(cause, error))
    bound = failure["limit"] if failure["error"] is None else min(failure["limit"], failure["error"] / 4)
    # Of two mistakes that give the same tokens, the first is named.
    best = min(errors, key=errors.__getitem__, default=None)
    if best and errors[best] <= bound:
        return f"This matches {best}."
    return _row_count_cause(replay, key) if failure["error"] is None else None


def _other_ids(run: Run) -> Iterator[tuple[str, list[int]]]:
    seen = [list(run.inputs.passes()[""].ids), []]
    for cause, ids in run.other_ids().items():
        if ids not in seen:
            seen.append(ids)
            yield cause, ids


def _other_outputs(run: Run, key: str) -> Iterator[tuple[str, Tensor]]:
    for cause, ids in _other_ids(run):
        yield cause, run.outputs_on(ids, [key])[key]
    yield from run.outputs_with_padding(key)


def _row_count_cause(replay: Replay, key: str) -> str | None:
    """For a tensor that has rows of the right width, but not one for each of the golden's tokens."""
    shape = replay.exact[key].shape
    given = replay.tensors[key]
    if not has_positions_first(key, shape) or given.shape[-1:] != shape[-1:]:
        return None
    rows, rest = divmod(given.numel(), shape[1:].numel())
    if rest:
        return None
    alike = [cause for cause, ids in _other_ids(replay.run) if len(ids) == rows]
    example = f", as it would with {alike[0]}" if alike else ""
    return f"The port ran {rows} tokens and the golden {shape[0]}{example}; save its ids as {IDS_KEY} to see which."
