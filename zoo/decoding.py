"""The one generation loop. All it knows of a model is a step from tokens to next-token logits."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol, runtime_checkable

import torch
from torch import Tensor

from refzoo.ops.errors import RefzooError, require
from refzoo.ops.norms import at_least_float32

from .arguments import require_count, require_number

Step = Callable[[Tensor], Tensor]
NOT_FINITE = -1  # This stands for the token of a row whose logits are NaN or infinite.


@runtime_checkable
class RunsAhead(Protocol):
    """A step that wants several calls before the host reads any token, as one on a GPU does."""

    steps_ahead: int


@dataclass
class Decoded:
    """One row's new tokens. `stop_reason` is empty while the row runs."""

    token_ids: list[int] = field(default_factory=list)
    stop_reason: str = ""
    logprobs: list[float] = field(default_factory=list)  # These two are filled only where they are asked for.
    best: list[dict[int, float]] = field(default_factory=list)  # the likeliest tokens' log-probabilities, by id


class _Scores(NamedTuple):
    """One step's log-probabilities: those of the chosen tokens [B], and the best ones [B, k] with their ids."""

    chosen: Tensor
    best: Tensor
    best_ids: Tensor

    @classmethod
    def of(cls, logits: Tensor, tokens: Tensor, count: int) -> "_Scores":
        log_p = logits.to(at_least_float32(logits.dtype)).log_softmax(-1)
        best, best_ids = log_p.topk(min(count, log_p.shape[-1]))
        return cls(log_p.gather(1, tokens[:, None])[:, 0], best, best_ids)

    def add_to(self, row: Decoded, index: int) -> None:
        row.logprobs.append(float(self.chosen[index]))
        row.best.append(dict(zip(self.best_ids[index].tolist(), self.best[index].tolist(), strict=True)))


class NonFiniteLogits(RefzooError):
    def __init__(self, row: int, token_ids: list[int]) -> None:
        super().__init__(f"the logits of row {row} are not finite after {len(token_ids)} new tokens")
        self.row = row
        self.token_ids = token_ids


@dataclass(frozen=True)
class Sampling:
    """Temperature, then top-k, then top-p. Every row draws from `seed` afresh, so a batch changes no result."""

    temperature: float = 1.0
    top_k: int | None = None
    top_p: float | None = None
    seed: int | None = None

    def __post_init__(self) -> None:
        checked = {"temperature": require_number("temperature", self.temperature)}
        if self.top_k is not None:
            checked["top_k"] = require_count("top_k", self.top_k)
        if self.top_p is not None:
            checked["top_p"] = require_number("top_p", self.top_p, most=1)
        if self.seed is not None:
            checked["seed"] = require_count("seed", self.seed, least=0)
        for name, number in checked.items():
            object.__setattr__(self, name, number)

    def probabilities(self, logits: Tensor) -> Tensor:
        scores = logits.double()
        scores = (scores - scores.amax(-1, keepdim=True)) / self.temperature
        if self.top_k is not None:
            kept = scores.topk(min(self.top_k, scores.shape[-1]))
            scores = torch.full_like(scores, -torch.inf).scatter(-1, kept.indices, kept.values)
        if self.top_p is not None and self.top_p < 1:
            ranked, order = scores.softmax(-1).sort(dim=-1, descending=True, stable=True)
            needless = ranked.cumsum(-1) - ranked >= self.top_p
            scores = scores.masked_fill(needless.scatter(-1, order, needless), -torch.inf)
        return scores.softmax(-1)

    def chooser(self, rows: int, seed_offsets: Sequence[int] | None = None) -> Callable[[Tensor], Tensor]:
        """A function from logits [rows, V] to a drawn token for each row. The offsets set rows' seeds apart."""
        generators = [self._generator(offset) for offset in seed_offsets or [0] * rows]

        def choose(logits: Tensor) -> Tensor:
            draws = torch.stack([torch.rand(1, generator=generator, dtype=torch.float64) for generator in generators])
            cumulative = self.probabilities(logits).cumsum(-1)
            targets = (1 - draws.to(logits.device, non_blocking=True)) * cumulative[:, -1:]
            return (cumulative < targets).sum(-1)

        return choose

    def _generator(self, offset: int) -> torch.Generator | None:
        return None if self.seed is None else torch.Generator().manual_seed((self.seed + offset) % 2**64)


@torch.inference_mode()
def token_stream(
    step: Step,
    prompt: Tensor,
    rows: list[Decoded],
    limits: Sequence[int],
    end_ids: Collection[int] = (),
    sampling: Sampling | None = None,
    top_logprobs: int | None = None,
    seed_offsets: Sequence[int] | None = None,
) -> Iterator[int]:
    """Adds to `rows`, and yields a row's index after each new token. The caller can end it by setting its reason."""
    choose = None
    if sampling:  # A user's subclass may have a `chooser` that takes no offsets.
        has_offsets = seed_offsets and any(seed_offsets)
        choose = sampling.chooser(len(rows), seed_offsets) if has_offsets else sampling.chooser(len(rows))
    steps_ahead = step.steps_ahead if isinstance(step, RunsAhead) else 1
    for row, limit in zip(rows, limits, strict=True):
        row.stop_reason = "" if limit else "max_new_tokens"
    ids = prompt
    while not all(row.stop_reason for row in rows):
        columns = []
        scores = []
        for _ in range(min(steps_ahead, _steps_left(rows, limits))):
            logits = step(ids)
            require(logits.ndim == 2, f"a step must give logits [batch, vocabulary], not {list(logits.shape)}")
            best_scores, best_tokens = logits.max(-1)
            tokens = choose(logits) if choose else best_tokens
            columns.append(torch.where(best_scores.isfinite(), tokens, NOT_FINITE))
            if top_logprobs is not None:
                scores.append(_Scores.of(logits, tokens, top_logprobs))
            ids = tokens[:, None]
        for ahead, column in enumerate(torch.stack(columns).tolist()):
            for index, (row, token) in enumerate(zip(rows, column, strict=True)):
                if row.stop_reason:
                    continue
                if token == NOT_FINITE:
                    raise NonFiniteLogits(index, row.token_ids)
                row.token_ids.append(token)
                if scores:
                    scores[ahead].add_to(row, index)
                if token in end_ids:
                    row.stop_reason = "end_token"
                elif len(row.token_ids) == limits[index]:
                    row.stop_reason = "max_new_tokens"
                yield index


def _steps_left(rows: Sequence[Decoded], limits: Sequence[int]) -> int:
    """The most tokens that a running row may still take."""
    return max(limit - len(row.token_ids) for row, limit in zip(rows, limits, strict=True) if not row.stop_reason)


def generate_tokens(
    step: Step, prompt: Tensor, max_new_tokens: int, end_ids: Collection[int] = (), sampling: Sampling | None = None
) -> list[Decoded]:
    """Decodes from `prompt` [B, T], greedily unless `sampling` is given.

    `step` is called with the prompt, then with each new column [B, 1], and gives logits [B, V]. It
    keeps whatever state it needs: `CachedStep` does that for a module with a cache.
    """
    limit = require_count("max_new_tokens", max_new_tokens, least=0)
    require(isinstance(prompt, Tensor) and prompt.ndim == 2, "the prompt must be a tensor of ids, [batch, tokens]")
    rows = [Decoded() for _ in prompt]
    for _ in token_stream(step, prompt, rows, [limit] * len(rows), end_ids, sampling):
        pass
    return rows
