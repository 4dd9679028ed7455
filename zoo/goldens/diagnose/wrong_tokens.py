"""The mistakes that come before any module: a port that ran other tokens than the golden's."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from refzoo.goldens.candidates.shapes import has_positions_first, overlap, overlap_error
from refzoo.goldens.judge.replay import Replay
from refzoo.goldens.judge.verdicts import Line
from refzoo.goldens.record.inputs import IDS_KEY, Decoding
from refzoo.goldens.record.keys import is_choices, split_key
from refzoo.goldens.record.measures import error_of
from refzoo.goldens.record.runs import Run
from refzoo.goldens.record.tasks.decoding import DecodingRun

from .explanations import FIT, Cause, Explanation, best_cause

NEAREST_TOKENS = 4


def unseen_tokens_cause(replay: Replay, lines: Sequence[Line], earlier_ids: Sequence[int]) -> Cause | None:
    """Whether tokens before the prompt explain its pass. Where only RoPE is wrong, the positions are the cause."""
    run = replay.run
    wrong = {line["name"] for line in lines if not line["passed"] and not split_key(line["name"])[0]}
    if not isinstance(run, DecodingRun) or all(key.endswith("_rope") for key in wrong):
        return None
    tensors = {key: values for key, values in replay.tensors.items() if not split_key(key)[0]}
    failures = [
        line for line in lines if line["name"] in wrong and "fault" not in line and not is_choices(line["name"])
    ]
    if not failures or failures[0].get("from_position") not in (0, len(run.inputs.decoding.prompt_ids) - 1):
        return None
    for cause, ids in _unseen_ids(run, earlier_ids):
        other = _with_decoding(run, replace(run.inputs.decoding, steps=0))
        if len(ids) + len(other.inputs.decoding.prompt_ids) > _positions_of(run):
            continue
        other.unseen_ids = ids
        trial = Replay(other, tensors, replay.arithmetic)
        trial.record_exactly()
        errors = {key: overlap_error(key, trial.given(key, exact), exact) for key, exact in trial.exact.items()}
        if all(best_cause([Explanation(cause, errors.get(line["name"], torch.inf))], line) for line in failures):
            return f"{FIT} {cause}."
    return None


def _positions_of(run: Run) -> float:
    """A table of learned positions has an end, and RoPE has none."""
    return torch.inf if run.rope else min(table.num_embeddings for table in _tables(run))


def _unseen_ids(run: Run, earlier_ids: Sequence[int]) -> Iterator[tuple[str, list[int]]]:
    if earlier_ids:
        yield "a cache that still holds the request before, since it is not cleared", list(earlier_ids)
    tokenizer = run.model.tokenizer
    named = [tokenizer.named[name] for name in ("bos_token", "eos_token", "pad_token") if name in tokenizer.named]
    first = run.inputs.passes()[""].ids[0]
    for token in dict.fromkeys([*map(tokenizer.token_id, named), first, 0, 1]):
        (piece,) = tokenizer.pieces([token])
        cause = f"an extra token before the prompt, such as a BOS: token {token} ({piece!r}) shifts every position by 1"
        yield cause, [token]


def wrong_token_cause(replay: Replay, failure: Line) -> Cause | None:
    """Whether one other token, at the first wrong row, gives the tensor. That must be the port's first in its pass."""
    run = replay.run
    key = failure["name"]
    prefix, _ = split_key(key)
    exact = replay.exact[key]
    position = failure.get("from_position")
    if not isinstance(run, DecodingRun) or position is None or not has_positions_first(key, exact.shape):
        return None
    ids = run.inputs.passes()[prefix].ids
    is_first = key == next(other for other in replay.exact if split_key(other)[0] == prefix)
    found = overlap(key, replay.given(key, exact), exact.shape)
    if not is_first or len(exact) != len(ids) or found is None or len(found.values) != len(ids):
        return None
    row = found.values[position : position + 1]
    place = run.inputs.start_of(key) + position
    explanations = []
    for token in _likely_tokens(run, row, exact[position], place) - {ids[position]}:
        other = Replay(_with_token(run, place, token), replay.tensors, replay.arithmetic)
        other.record_exactly()
        theirs = other.given(key, other.exact[key]).reshape(exact.shape)
        error = error_of(key, theirs, other.exact[key])
        cause = f"a wrong token: position {place} is token {token}, and the golden's is {ids[position]}"
        explanations.append(Explanation(cause, error))
    return best_cause(explanations, failure)


def _likely_tokens(run: DecodingRun, row: Tensor, right_row: Tensor, place: int) -> set[int]:
    """The token's neighbours, and those whose embeddings are nearest to the port's row or to its error."""
    decoding = run.inputs.decoding
    sequence = decoding.prompt_ids + decoding.token_ids
    likely = set(sequence[max(place - 1, 0) : place + 2])
    table = max(_tables(run), key=lambda table: table.num_embeddings)
    values = row.flatten().float()
    if len(values) == table.embedding_dim:
        weight = table.weight.detach().cpu().float()
        for direction in (values, values - right_row.flatten().to(values) + weight[sequence[place]]):
            cosines = weight @ direction / weight.norm(dim=1).clamp(min=1e-30)
            likely.update(cosines.topk(NEAREST_TOKENS).indices.tolist())
    return likely


def _tables(run: Run) -> list[nn.Embedding]:
    return [module for module in run.root.modules() if isinstance(module, nn.Embedding)]


def _with_token(run: DecodingRun, place: int, token: int) -> DecodingRun:
    """The run up to the pass of that place."""
    decoding = run.inputs.decoding
    length = len(decoding.prompt_ids)
    sequence = decoding.prompt_ids + decoding.token_ids
    sequence[place] = token
    steps = max(0, place - length + 1)
    return _with_decoding(
        run, replace(decoding, prompt_ids=sequence[:length], token_ids=sequence[length:], steps=steps)
    )


def _with_decoding(run: DecodingRun, decoding: Decoding) -> DecodingRun:
    return type(run)(run.model, replace(run.inputs, decoding=decoding))


def ids_cause(failure: Line, theirs: list[int], run: Run | None) -> str:
    """With no model, there is no tokenizer to make the known mistakes with."""
    cause = next((cause for cause, ids in _other_ids(run) if ids == theirs), None) if run else None
    return f"This matches {cause}." if cause else f"The tokens differ: {failure['fault']}."


def other_tokens_cause(replay: Replay, failure: Line) -> Cause | None:
    """Whether other tokens give the failing tensor. They can only if no earlier tensor of the port's is right."""
    key = failure["name"]
    given = replay.tensors[key]
    if not replay.run.checks_ids or key != next(iter(replay.exact)) or not given.isfinite().all():
        return None
    with replay.exactly():
        outputs = _other_outputs(replay.run, key)
        explanations = [Explanation(cause, overlap_error(key, given, output)) for cause, output in outputs]
    bound = failure["limit"] if failure["error"] is None else min(failure["limit"], failure["error"] / 4)
    # Of two mistakes that give the same tokens, the first is named.
    best = min(explanations, key=lambda one: one.error, default=None)
    if best and best.error <= bound:
        return f"This matches {best.cause}."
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


def _row_count_cause(replay: Replay, key: str) -> Cause | None:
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
