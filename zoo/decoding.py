"""The one generation loop. All it knows of a model is a step from tokens to next-token logits."""

import random
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from refzoo.ops.errors import RefzooError, require
from refzoo.ops.norms import at_least_float32

from .arguments import require_count, require_number
from .steps import CachedStep

Step = Callable[[Tensor], Tensor]
Chooser = Callable[[Tensor], Tensor]  # from logits [B, V] to tokens [B]
NOT_FINITE = -1  # This stands for the token of a row whose logits are NaN or infinite.


@dataclass
class Decoded:
    """One row's new tokens. `stop_reason` is empty while the row runs."""

    token_ids: list[int] = field(default_factory=list)
    stop_reason: str = ""
    logprobs: list[float] = field(default_factory=list)  # These two are filled only where they are asked for.
    best: list[dict[int, float]] = field(default_factory=list)  # the likeliest tokens' log-probabilities, by id

    def add_scores(self, log_p: Tensor, count: int) -> None:
        """For the latest token, from its step's log-probabilities [V]."""
        best, best_ids = log_p.topk(min(count, len(log_p)))
        self.logprobs.append(float(log_p[self.token_ids[-1]]))
        self.best.append(dict(zip(best_ids.tolist(), best.tolist(), strict=True)))


class NonFiniteLogits(RefzooError):
    def __init__(self, row: int, token_ids: list[int]) -> None:
        super().__init__(f"the logits of row {row} are not finite after {len(token_ids)} new tokens")
        self.row = row
        self.token_ids = token_ids


class Repeat(NamedTuple):
    prompt: list[int]
    number: int  # how often the same prompt occurs before it


def numbered_repeats(prompts: Iterable[list[int]]) -> list[Repeat]:
    seen: Counter[tuple[int, ...]] = Counter()
    repeats = []
    for prompt in prompts:
        repeats.append(Repeat(prompt, seen[tuple(prompt)]))
        seen[tuple(prompt)] += 1
    return repeats


@dataclass(frozen=True)
class Sampling:
    """Temperature, then top-k, then top-p.

    With a seed, a row's draws depend only on that seed, on its prompt, and on which repeat of the prompt it is.
    """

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

    def chooser(self, rows: Sequence[Repeat]) -> Chooser:
        # Python hashes a text to seed a generator, so seeds that are near each other share no draws.
        generators = [random.Random(f"{self.seed} {row.number} {row.prompt}") for row in rows]

        def choose(logits: Tensor) -> Tensor:
            if self.seed is None:
                draws = torch.rand(len(rows), 1, dtype=torch.float64)
            else:
                draws = torch.tensor([[generator.random()] for generator in generators], dtype=torch.float64)
            cumulative = self.probabilities(logits).cumsum(-1)
            targets = (1 - draws.to(logits.device, non_blocking=True)) * cumulative[:, -1:]
            return (cumulative < targets).sum(-1)

        return choose


@torch.inference_mode()
def token_stream(
    step: Step,
    prompt: Tensor,
    rows: list[Decoded],
    limits: Sequence[int],
    end_ids: Collection[int] = (),
    choose: Chooser | None = None,
    top_logprobs: int | None = None,
) -> Iterator[int]:
    """Adds to `rows`, and yields a row's index after each new token. The caller can end it by setting its reason."""
    for row, limit in zip(rows, limits, strict=True):
        row.stop_reason = "" if limit else "max_new_tokens"
    ids = prompt
    while not all(row.stop_reason for row in rows):
        columns = []
        log_p = []
        left = [limit - len(row.token_ids) for row, limit in zip(rows, limits, strict=True) if not row.stop_reason]
        for _ in range(step.steps_ahead(max(left)) if isinstance(step, CachedStep) else 1):
            logits = step(ids)
            require(logits.ndim == 2, f"a step must give logits [batch, vocabulary], not {list(logits.shape)}")
            best_scores, best_tokens = logits.max(-1)
            tokens = choose(logits) if choose else best_tokens
            columns.append(torch.where(best_scores.isfinite(), tokens, NOT_FINITE))
            if top_logprobs is not None:
                log_p.append(logits.to(at_least_float32(logits.dtype)).log_softmax(-1))
            ids = tokens[:, None]
        for ahead, column in enumerate(torch.stack(columns).tolist()):
            for index, (row, token) in enumerate(zip(rows, column, strict=True)):
                if row.stop_reason:
                    continue
                if token == NOT_FINITE:
                    raise NonFiniteLogits(index, row.token_ids)
                row.token_ids.append(token)
                if top_logprobs is not None:
                    row.add_scores(log_p[ahead][index], top_logprobs)
                if token in end_ids:
                    row.stop_reason = "end_token"
                elif len(row.token_ids) == limits[index]:
                    row.stop_reason = "max_new_tokens"
                yield index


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
    prompts = prompt.tolist()
    if isinstance(step, CachedStep) and step.lengths:  # The padding must not change a row's draws.
        prompts = [ids[:length] for ids, length in zip(prompts, step.lengths, strict=True)]
    choose = sampling.chooser(numbered_repeats(prompts)) if sampling else None
    for _ in token_stream(step, prompt, rows, [limit] * len(rows), end_ids, choose):
        pass
    return rows
