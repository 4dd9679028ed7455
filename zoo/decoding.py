"""The one generation loop. All it knows of a model is a step from tokens to next-token logits."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from numbers import Integral, Real

import torch
from torch import Tensor

from refzoo.ops.errors import RefzooError, require

Step = Callable[[Tensor], Tensor]


@dataclass
class Decoded:
    """One row's new tokens. `stop_reason` is empty while the row runs."""

    token_ids: list[int] = field(default_factory=list)
    stop_reason: str = ""


class NonFiniteLogits(RefzooError):
    def __init__(self, row: int, token_ids: list[int]) -> None:
        super().__init__(f"the logits of row {row} are not finite after {len(token_ids)} new tokens")
        self.row, self.token_ids = row, token_ids


def require_count(name: str, value: object, least: int = 1) -> None:
    whole = isinstance(value, Integral) and not isinstance(value, bool)
    require(whole and int(value) >= least, f"{name} must be a whole number of {least} or more, not {value!r}")  # type: ignore[call-overload]


@dataclass(frozen=True)
class Sampling:
    """Temperature, then top-k, then top-p. Every row draws from `seed` afresh, so a batch changes no result."""

    temperature: float = 1.0
    top_k: int | None = None
    top_p: float | None = None
    seed: int | None = None

    def __post_init__(self) -> None:
        warm = isinstance(self.temperature, Real) and 0 < self.temperature < float("inf")
        require(warm, f"temperature must be 0 (greedy) or more, not {self.temperature!r}")
        require(
            self.top_p is None or (isinstance(self.top_p, Real) and 0 < self.top_p <= 1),
            f"top_p must be above 0 and at most 1, not {self.top_p!r}",
        )
        require_count("top_k", 1 if self.top_k is None else self.top_k)
        require_count("seed", self.seed or 0, least=0)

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

    def chooser(self, rows: int) -> Callable[[Tensor], Tensor]:
        generators = [
            None if self.seed is None else torch.Generator().manual_seed(self.seed % 2**64) for _ in range(rows)
        ]

        def choose(logits: Tensor) -> Tensor:
            draws = torch.stack([torch.rand(1, generator=generator, dtype=torch.float64) for generator in generators])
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
    sampling: Sampling | None = None,
) -> Iterator[int]:
    """Adds to `rows`, and yields a row's index after each new token. The caller can end it by setting its reason."""
    choose = sampling.chooser(len(rows)) if sampling else None
    steps_ahead = getattr(step, "steps_ahead", 1)  # a GPU is given several steps before the host reads any
    for row, limit in zip(rows, limits, strict=True):
        row.stop_reason = "" if limit else "max_new_tokens"
    ids = prompt
    while running := [
        limit - len(row.token_ids) for row, limit in zip(rows, limits, strict=True) if not row.stop_reason
    ]:
        chosen = []
        for _ in range(min(steps_ahead, max(running))):
            logits = step(ids)
            require(logits.ndim == 2, f"a step must give logits [batch, vocabulary], not {list(logits.shape)}")
            best, tokens = logits.max(-1)
            ids = (choose(logits) if choose else tokens)[:, None]
            chosen.append(torch.where(best.isfinite(), ids[:, 0], -1))
        for column in torch.stack(chosen).tolist():
            for index, (row, token) in enumerate(zip(rows, column, strict=True)):
                if row.stop_reason:
                    continue
                if token < 0:
                    raise NonFiniteLogits(index, row.token_ids)
                row.token_ids.append(token)
                if token in end_ids or len(row.token_ids) == limits[index]:
                    row.stop_reason = "end_token" if token in end_ids else "max_new_tokens"
                yield index


def generate_tokens(
    step: Step, prompt: Tensor, max_new_tokens: int, end_ids: Collection[int] = (), sampling: Sampling | None = None
) -> list[Decoded]:
    """Decodes from `prompt` [B, T], greedily unless `sampling` is given.

    `step` is called with the prompt, then with each new column [B, 1], and gives logits [B, V]. It
    keeps whatever state it needs: `CachedStep` does that for a module with a cache.
    """
    require_count("max_new_tokens", max_new_tokens, least=0)
    require(isinstance(prompt, Tensor) and prompt.ndim == 2, "the prompt must be a tensor of ids, [batch, tokens]")
    rows = [Decoded() for _ in prompt]
    for _ in token_stream(step, prompt, rows, [max_new_tokens] * len(rows), end_ids, sampling):
        pass
    return rows
