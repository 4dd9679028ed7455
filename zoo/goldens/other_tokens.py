"""The mistakes that come before any module: a port that ran other tokens than the golden's."""

from collections.abc import Iterator, Mapping, Sequence

from torch import Tensor

from refzoo.ops.errors import require

from .inputs import IDS_KEY, MASK_KEY, PROMPT_KEYS, TOKEN_KEYS
from .measures import Line, error_of, has_positions_first, overlap
from .replay import Replay
from .runs import Run, split_key
from .stored_golden import Golden

TOKENS_SHOWN = 4
LEAST_PADDING = 2  # One token more is likelier a start or an end token.


def port_ids(tensors: Mapping[str, Tensor], names: Sequence[str], prefix: str = "") -> dict[str, list[int]]:
    """The ids that the port gives for a pass, under each of those `names` that it has."""
    found = {}
    for key in (prefix + name for name in names):
        # A port that starts from a copy of the golden has the golden's own, in whatever dtype it converted all to.
        if key not in tensors or (key.startswith(f"{prefix}input.") and tensors[key].is_floating_point()):
            continue
        values = tensors[key].flatten()
        are_ids = not values.is_complex() and (values.double() % 1 == 0).all()
        require(are_ids, f"the candidate's {key} must be whole numbers")
        found[key] = [int(value) for value in values.tolist()]
    return found


def prompts_of(tensors: Mapping[str, Tensor], golden: Golden) -> dict[str, list[int]]:
    """By key, the prompts that the port says it ran, without their padding and the steps that follow them."""
    decoding = golden.about.inputs.decoding
    prompts = {}
    for prefix, one in golden.about.inputs.passes().items():
        mask = tensors.get(prefix + MASK_KEY)
        for key, ids in port_ids(tensors, PROMPT_KEYS, prefix).items():
            if mask is not None and mask.numel() == len(ids):
                ids = [token for token, is_real in zip(ids, mask.flatten().tolist(), strict=True) if is_real]
            ours = list(one.ids)
            with_steps = ours + decoding.token_ids[: len(ids) - len(ours)] if decoding and not prefix else ours
            is_padded = golden.about.run_class.takes_padding and _is_padded(ids, ours)
            prompts[key] = ours if ids == with_steps or is_padded else ids
    return prompts


def generated_ids(tensors: Mapping[str, Tensor], golden: Golden) -> dict[str, list[int]]:
    """By key, the tokens that the port went on with. They may follow a copy of the prompt."""
    prompt = list(golden.about.inputs.passes()[""].ids)
    decoding = golden.about.inputs.decoding
    if decoding is None:
        return {}
    found = port_ids(tensors, TOKEN_KEYS)
    has_prompt = {key: ids[: len(prompt)] == prompt and ids != decoding.token_ids for key, ids in found.items()}
    return {key: ids[len(prompt) :] if has_prompt[key] else ids for key, ids in found.items()}


def _is_padded(theirs: list[int], ours: list[int]) -> bool:
    spare = len(theirs) - len(ours)
    return spare >= LEAST_PADDING and theirs in (ours + theirs[-1:] * spare, theirs[:1] * spare + ours)


def ids_failure(key: str, theirs: list[int], ours: list[int], start: int = 0) -> Line:
    same = next((index for index, (a, b) in enumerate(zip(theirs, ours, strict=False)) if a != b), None)
    place = min(len(theirs), len(ours)) if same is None else same
    shown = slice(place, place + TOKENS_SHOWN)
    fault = f"from position {start + place} the port has the ids {theirs[shown]}, and the golden {ours[shown]}"
    fault += f" ({len(theirs)} and {len(ours)} in all)"
    if place < len(theirs):
        fault = f"position {start + place} is token {theirs[place]}; {fault}"
    return Line(name=key, passed=False, error=None, limit=0.0, shape=[len(theirs)], from_position=place, fault=fault)


def first_wrong_ids(prompts: Mapping[str, list[int]], golden: Golden) -> Line | None:
    passes = golden.about.inputs.passes()
    for key, theirs in prompts.items():
        ours = list(passes[split_key(key)[0]].ids)
        if theirs != ours:
            return ids_failure(key, theirs, ours, golden.about.inputs.start_of(key))
    return None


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
