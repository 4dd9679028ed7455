"""Mistakes in the head of an embedder, a reranker or a classifier."""

from typing import get_args

import torch
from torch import Tensor

from refzoo.goldens.record.tasks.embedding import Shortened
from refzoo.goldens.record.tasks.pooled import PooledRun
from refzoo.goldens.record.tasks.scoring import FromLogits
from refzoo.models.classifier import Score
from refzoo.ops import Pool, UnitLength
from refzoo.ops.pooling import Pooling

from .mistake import Mistake, Site, skipped

ONE_PROBABILITY = r"^probability$"  # a reranker's


def _other_pooling(site: Site[Pool, Pooling], states: Tensor, counted: Tensor) -> Tensor:
    return Pool(site.value)(states, counted)


def _before_the_norm(site: Site[Pool, None], states: Tensor, counted: Tensor) -> Tensor:
    assert isinstance(site.run, PooledRun)
    return site.right(site.run.before_norm.to(states.device), counted)


def _with_pad_tokens(site: Site[Pool, None], states: Tensor, counted: Tensor) -> Tensor:
    return site.right(states, torch.ones_like(counted))


def _without_last_tokens(site: Site[Pool, int], states: Tensor, counted: Tensor) -> Tensor:
    kept = max(1, states.shape[1] - site.value)
    return site.right(states[:, :kept], counted[:, :kept])


def _only_cut(site: Site[Shortened, None], vectors: Tensor) -> Tensor:
    return vectors[:, : site.module.dimensions]


def _reversed_rows(site: Site[Score, None], x: Tensor) -> Tensor:
    return site.right(x).flip(-1)


def _empty_head(site: Site[Score, None], x: Tensor) -> Tensor:
    return torch.zeros_like(site.right(x))


def _no_head(site: Site[FromLogits, None], logits: Tensor) -> Tensor:
    assert site.run.pooled is not None
    return site.run.pooled[None].to(logits.device).softmax(-1)[:, : site.module.kept]


def _logit_difference(site: Site[FromLogits, None], logits: Tensor) -> Tensor:
    return logits[:, :1] - logits[:, 1:]


def _logits(site: Site[FromLogits, None], logits: Tensor) -> Tensor:
    return logits[:, : site.module.kept]


def _other_activation(site: Site[FromLogits, str], logits: Tensor) -> Tensor:
    return FromLogits(site.value == "softmax", site.module.kept)(logits)


def _logarithm(site: Site[FromLogits, None], logits: Tensor) -> Tensor:
    return site.right(logits).log()


def _of_no(site: Site[FromLogits, None], logits: Tensor) -> Tensor:
    return site.right(logits.flip(-1))


MISTAKES = (
    Mistake("{} pooling, in place of the model's own", Pool, _other_pooling, get_args(Pooling)),
    Mistake("pooling before the final norm", Pool, _before_the_norm),
    Mistake("reading a pad position: the text ends in the pad token, which the head skips", Pool, _with_pad_tokens),
    Mistake("pooling without the last token, as when it is taken for padding", Pool, _without_last_tokens, (1,)),
    Mistake(
        "pooling without the last {} tokens, as when a row that is padded on the left is read by its length",
        Pool,
        _without_last_tokens,
        range(2, 9),
    ),
    Mistake("no normalisation to unit length", UnitLength, skipped),
    Mistake("a shortened vector that is not normalised again", Shortened, _only_cut),
    Mistake("the head's rows in reverse order, as when yes and no are swapped", Score, _reversed_rows),
    Mistake("a missing head: its logits are 0, so that every score is the same", Score, _empty_head),
    Mistake("a missing head: the softmax is over the hidden state, so that scores are near 0", FromLogits, _no_head),
    Mistake("the logit difference, in place of the probability", FromLogits, _logit_difference, paths=ONE_PROBABILITY),
    Mistake("the probability of no, as when yes and no are swapped", FromLogits, _of_no, paths=ONE_PROBABILITY),
    Mistake("logits, in place of probabilities", FromLogits, _logits),
    Mistake("a {}, in place of the model's own activation", FromLogits, _other_activation, ("sigmoid", "softmax")),
    Mistake("log-probabilities, in place of probabilities", FromLogits, _logarithm),
)
