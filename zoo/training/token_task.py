"""What the tasks share whose models predict the next token."""

from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from refzoo.loaders.wrappers import unwrapped
from refzoo.ops.errors import require

from ..batching import pad_right
from ..speech.transcribing import SpeechModel
from ..steps import PREFILL_TOKENS
from ..text.language import LanguageModel
from .base_task import Batch, Example, ItsVerdict, Task, importances, padded_ids
from .losses import IGNORED, next_token_loss


class Tokens(NamedTuple):
    """Five bytes a token, where lists would take fifty."""

    ids: "array[int]"
    is_scored: bytes

    @classmethod
    def of(cls, given: list[int], scored: list[int]) -> "Tokens":
        return cls(array("i", given + scored), bytes([False] * len(given) + [True] * len(scored)))

    def continues(self, earlier: "Tokens") -> bool:
        """Whether its given tokens start with all of `earlier`."""
        length = len(earlier.ids)
        return self.ids[:length] == earlier.ids and not any(self.is_scored[:length])

    def also_scoring(self, earlier: "Tokens") -> "Tokens":
        return Tokens(self.ids, earlier.is_scored + self.is_scored[len(earlier.ids) :])


@dataclass(frozen=True)
class TokenExample(Example):
    tokens: Tokens

    @property
    def ids(self) -> list[int]:
        return self.tokens.ids.tolist()

    @property
    def labels(self) -> list[int]:
        """The ids, with IGNORED where a token is given and not scored."""
        return [token if is_scored else IGNORED for token, is_scored in zip(*self.tokens, strict=True)]

    @property
    def weight(self) -> int:
        return self.tokens.is_scored.count(True, 1)

    @property
    def size(self) -> int:
        return len(self.tokens.ids)

    @property
    def _content(self) -> object:
        return self.ids, self.labels


class ScoredTokens(NamedTuple):
    log_p: Tensor  # [n, V]
    labels: Tensor  # [n]


ItsModel = TypeVar("ItsModel", bound=LanguageModel | SpeechModel)
ItsExample = TypeVar("ItsExample", bound=TokenExample)


class TokenTask(Task[ItsModel, ItsExample, ItsVerdict]):
    def batch(self, examples: Sequence[ItsExample]) -> Batch:
        device = self.model.device
        return {
            **padded_ids([example.ids for example in examples], device),
            **importances(examples, device),
            "labels": pad_right([example.labels for example in examples], IGNORED, device),
        }

    def bound(self, module: nn.Module, batch: Batch) -> dict[str, object]:
        """What the module takes besides the ids."""
        return {}

    def own_loss(self, module: nn.Module, batch: Batch) -> Tensor:
        ids = batch["ids"]
        labels = batch["labels"]
        # A prompt that no row scores needs no logits.
        predicts_a_label = (labels[:, 1:] != IGNORED).any(0)
        start = int(predicts_a_label.int().argmax())
        keep = torch.arange(start, ids.shape[1], device=ids.device).expand(len(ids), -1)
        logits = module(ids, keep=keep, **self.bound(module, batch))
        return next_token_loss(logits, labels[:, start:], batch.get("weights"))

    @torch.no_grad()
    def scored(self, example: ItsExample) -> Iterator[ScoredTokens]:
        """The predictions for the example's scored tokens, a piece at a time."""
        module = unwrapped(self.model.module)
        batch = self.batch([example])
        cache = module.new_cache(1, example.size)
        bound = self.bound(module, batch)
        id_pieces = batch["ids"][:, :-1].split(PREFILL_TOKENS, 1)
        label_pieces = batch["labels"][0, 1:].split(PREFILL_TOKENS)
        for ids, labels in zip(id_pieces, label_pieces, strict=True):
            keep = (labels != IGNORED).nonzero().T
            logits = module(ids, cache=cache, keep=keep, **bound)[0]
            require(logits.isfinite().all(), f"{example.place}: the model's logits are not finite")
            yield ScoredTokens(logits.float().log_softmax(-1), labels[keep[0]])

    def answer_place(self, example: ItsExample, index: int) -> str:
        return f"{example.place}, scored token {index}"

    def answer_name(self, example: ItsExample, choice: int) -> str:
        (piece,) = self.model.tokenizer.pieces([choice])
        return piece

    def probabilities(self, example: ItsExample) -> Tensor:
        return torch.cat([piece.log_p.exp().cpu() for piece in self.scored(example)])
