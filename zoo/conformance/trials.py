"""Runs one token of a request again, with other keys, positions or sums than the right ones."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from refzoo.models import CausalLM
from refzoo.ops import Attention, KVCache
from refzoo.watching import overriding

Keys = list[int]  # Each number stands for one token's keys and values, in every layer.
EMPTY = 0  # zeros
NEWEST = -1  # those of a trial's last token
# From each part's sum and the exp of its peak, which is relative to the highest, to the weight of its own output.
Weights = Callable[[Tensor, Tensor], Tensor]


class Trial(NamedTuple):
    cause: str
    first: int  # The request's tokens before this position run correctly.
    past: Keys  # what the tokens from there on see, besides each other
    shift: int = 0  # is added to their positions
    reach: int = 0  # Each sees this many more keys than it should.
    unwritten: int = 0  # So many empty slots come after their own.
    ids: list[int] | None = None  # in place of the request's own
    row: int = -1  # the token whose logits are wanted
    merge: tuple[int, Weights] | None = None  # the keys in each part of a split softmax, and how the parts are joined


class Trials:
    def __init__(self, module: CausalLM, ids: list[int]) -> None:
        """`ids` end in the token whose logits are wrong."""
        self.module = module
        self.ids = ids
        self.attentions = [part for part in module.modules() if isinstance(part, Attention)]
        self.stored: dict[Attention, Tensor] = {}  # [2, tokens, K, Dh]
        self.count = EMPTY + 1
        self.caches: dict[int, KVCache] = {}

    def keys_of(self, ids: Sequence[int]) -> Keys:
        """Runs a text correctly, and keeps its keys and values."""

        def keep(attention: Attention, q: Tensor, k: Tensor, v: Tensor, mask: Tensor) -> Tensor:
            new = torch.cat((k, v))
            self.stored[attention] = torch.cat((self.stored.get(attention, new[:, :1] * 0), new), 1)
            return Attention.forward(attention, q, k, v, mask)

        with self._attending(keep):
            self.module(torch.tensor([ids]))
        self.count += len(ids)
        return list(range(self.count - len(ids), self.count))

    def logits(self, trial: Trial) -> Tensor:
        ids = trial.ids or self.ids[trial.first :]
        cache = self._cache(trial.first)
        cache.grow(trial.first + len(ids))
        rope = self.module.model.rope
        rotation = rope.forward
        with (
            self._attending(partial(self._attend, trial)),
            overriding(rope, "forward", lambda positions, dtype: rotation(positions + trial.shift, dtype)),
        ):
            logits: Tensor = self.module(torch.tensor([ids]), cache=cache)
        return logits[0, trial.row]

    def _cache(self, tokens: int) -> KVCache:
        if tokens not in self.caches:
            self.caches[tokens] = self.module.new_cache(1, tokens)
            if tokens:
                self.module(torch.tensor([self.ids[:tokens]]), cache=self.caches[tokens])
        return self.caches[tokens].copy()

    def _attending(self, attend: Callable[..., Tensor]) -> ExitStack:
        stack = ExitStack()
        for attention in self.attentions:
            stack.enter_context(overriding(attention, "forward", partial(attend, attention)))
            # A hook makes a long pass attend in one call.
            stack.enter_context(attention.register_forward_hook(lambda *_: None))
        return stack

    def _attend(self, trial: Trial, attention: Attention, q: Tensor, k: Tensor, v: Tensor, _: Tensor) -> Tensor:
        count = q.shape[1]
        known = torch.cat((self.stored[attention], torch.cat((k, v))[:, -count:]), 1)
        k, v = known[:, [*trial.past, *range(-count, 0), *[EMPTY] * trial.unwritten]].chunk(2)
        last_seen = len(trial.past) + torch.arange(count) + trial.reach
        mask = torch.arange(k.shape[1]) <= last_seen[:, None]
        if trial.merge:
            return _merged(q[0] * attention.scale, k[0], v[0], mask, *trial.merge)[None]
        return Attention.forward(attention, q, k, v, mask[None])


def _merged(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, size: int, weights: Weights) -> Tensor:
    """Attention to each `size` keys alone, and then a weighted sum of those outputs."""
    group = q.shape[1] // k.shape[1]
    k, v = k.repeat_interleave(group, 1), v.repeat_interleave(group, 1)
    scores = torch.einsum("thd,shd->hts", q, k).masked_fill(~mask, -torch.inf)
    parts = F.pad(scores, (0, -len(k) % size), value=-torch.inf).unflatten(-1, (-1, size))
    peaks = parts.amax(-1)
    sums = (parts - peaks[..., None]).exp().nan_to_num().sum(-1)
    fades = (peaks - peaks.amax(-1, keepdim=True)).exp()
    shares = parts.softmax(-1).nan_to_num() * weights(sums, fades)[..., None]
    return torch.einsum("hts,shd->thd", shares.flatten(2)[..., : len(k)], v).flatten(1)
