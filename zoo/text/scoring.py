"""How likely a language model finds a given continuation."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from refzoo.batching import in_batches, pad_right
from refzoo.display.showing import ORANGE, Shown, chip, join, note, shade, shorten
from refzoo.loaders.progress import progress
from refzoo.loaders.tokenizers.tokenizer import Tokenizer
from refzoo.models import CausalLM
from refzoo.ops.errors import require
from refzoo.ops.norms import at_least_float32
from refzoo.steps import PREFILL_TOKENS
from refzoo.watching import Prompts, running

SURPRISING = 10  # nats, at which a token gets the full colour


@dataclass(repr=False)
class Score(Shown):
    token_ids: list[int]  # the continuation's
    logprobs: list[float]
    tokens: list[str]

    @property
    def total(self) -> float:
        return math.fsum(self.logprobs)

    def __repr__(self) -> str:
        return f"Score({shorten(''.join(self.tokens))!r}, {len(self.token_ids)} tokens, total {self.total:.4g})"

    def _html(self) -> str:
        pairs = zip(self.tokens, self.logprobs, strict=True)
        chips = [chip(text, shade(ORANGE, -value / SURPRISING), f"{value:.3g}") for text, value in pairs]
        return join(chips) + note(f"log-probability {self.total:.4g}; a darker token is less likely")


class Pair(NamedTuple):
    prompt: list[int]
    continuation: list[int]

    @property
    def inputs(self) -> list[int]:
        """Nothing is predicted from the last token."""
        return self.prompt + self.continuation[:-1]


def scored(module: CausalLM, tokenizer: Tokenizer, pairs: Sequence[Pair], batch_size: int) -> list[Score]:
    scores = [Score(pair.continuation, [], tokenizer.pieces(pair.continuation)) for pair in pairs]
    with progress("Scoring", "texts", total=len(pairs)) as bar:
        for batch in in_batches(module, [len(pair.inputs) for pair in pairs], batch_size):
            for index, values in zip(batch, _of_batch(module, [pairs[index] for index in batch]), strict=True):
                scores[index].logprobs = values
            bar.update(len(batch))
    return scores


@torch.inference_mode()
def _of_batch(module: CausalLM, pairs: Sequence[Pair]) -> list[list[float]]:
    """The tokens go through a piece at a time, so that a long text's logits are never all in memory."""
    device = next(module.parameters()).device
    ids = pad_right([pair.inputs for pair in pairs], device=device)
    targets = pad_right([(pair.prompt + pair.continuation)[1:] for pair in pairs], device=device)
    first = min(len(pair.prompt) for pair in pairs) - 1
    places = torch.arange(ids.shape[1], device=device)
    cache = module.new_cache(*ids.shape)
    pieces = []
    with running(Prompts([len(pair.inputs) for pair in pairs], [[len(pair.prompt) - 1] for pair in pairs])):
        for piece in places.split(PREFILL_TOKENS):
            kept = piece[piece >= first]
            logits = module(ids[:, piece], cache=cache, keep=(kept - piece[0]).expand(len(ids), -1))
            log_p = logits.to(at_least_float32(logits.dtype)).log_softmax(-1)
            pieces.append(log_p.gather(2, targets[:, kept, None])[..., 0])
    rows = torch.cat(pieces, 1).tolist()
    found = [
        row[len(pair.prompt) - 1 - first :][: len(pair.continuation)] for row, pair in zip(rows, pairs, strict=True)
    ]
    require(not any(math.isnan(value) for row in found for value in row), "the model's logits are not finite")
    return found
