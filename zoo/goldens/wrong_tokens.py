"""The mistakes in a decoder's tokens, for a port that does not say which ones it ran."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from .explanations import FIT, Explanation, best_cause
from .inputs import Decoding
from .measures import Line, error_of, has_positions_first, overlap
from .replay import Replay
from .routing import is_choices
from .runs import Run, split_key
from .tasks.decoding import DecodingRun

NEAREST_TOKENS = 4


def unseen_tokens_cause(replay: Replay, lines: Sequence[Line], earlier_ids: Sequence[int]) -> str | None:
    """Whether tokens before the prompt mend its whole pass. Where only RoPE is wrong, the positions are the cause."""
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
        errors = _errors(Replay(other, tensors, replay.arithmetic))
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


def wrong_token_cause(replay: Replay, failure: Line) -> str | None:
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
    """Its neighbours, and the tokens whose embeddings point most nearly the way of a stream's row, or of its error."""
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


def _errors(replay: Replay) -> dict[str, float]:
    """Of each tensor whose shape fits."""
    replay.record_exactly()
    errors = {}
    for key, exact in replay.exact.items():
        if found := overlap(key, replay.given(key, exact), exact.shape):
            errors[key] = error_of(key, found.values, exact[found.region])
    return errors
