"""What the tasks share whose models predict the next token."""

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
from .base_task import Batch, Task, padded_ids
from .losses import IGNORED, next_token_loss


@dataclass(frozen=True)
class TokenExample:
    place: str
    ids: list[int]
    labels: list[int]  # the ids, with IGNORED where a token is given and not scored

    @property
    def weight(self) -> int:
        return sum(label != IGNORED for label in self.labels[1:])

    @property
    def size(self) -> int:
        return len(self.ids)

    @property
    def identity(self) -> object:
        return self.ids, self.labels


class ScoredTokens(NamedTuple):
    log_p: Tensor  # [n, V]
    labels: Tensor  # [n]


ItsModel = TypeVar("ItsModel", bound=LanguageModel | SpeechModel)
ItsExample = TypeVar("ItsExample", bound=TokenExample)


class TokenTask(Task[ItsModel, ItsExample]):
    def batch(self, examples: Sequence[ItsExample]) -> Batch:
        device = self.model.device
        return {
            **padded_ids([example.ids for example in examples], device),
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
        return next_token_loss(logits, labels[:, start:])

    @torch.no_grad()
    def scored(self, example: ItsExample) -> Iterator[ScoredTokens]:
        """The predictions for the example's scored tokens, a piece at a time."""
        module = unwrapped(self.model.module)
        batch = self.batch([example])
        cache = module.new_cache(1, len(example.ids))
        bound = self.bound(module, batch)
        id_pieces = batch["ids"][:, :-1].split(PREFILL_TOKENS, 1)
        label_pieces = batch["labels"][0, 1:].split(PREFILL_TOKENS)
        for ids, labels in zip(id_pieces, label_pieces, strict=True):
            keep = (labels != IGNORED).nonzero().T
            logits = module(ids, cache=cache, keep=keep, **bound)[0]
            require(logits.isfinite().all(), f"{example.place}: the model's logits are not finite")
            yield ScoredTokens(logits.float().log_softmax(-1), labels[keep[0]])

    def change(self, example: ItsExample, index: int, before: int, after: int) -> dict[str, str]:
        (was,) = self.model.tokenizer.pieces([before])
        (now,) = self.model.tokenizer.pieces([after])
        return {"place": f"{example.place}, scored token {index}", "before": was, "after": now}

    def probabilities(self, example: ItsExample) -> Tensor:
        return torch.cat([piece.log_p.exp().cpu() for piece in self.scored(example)])
