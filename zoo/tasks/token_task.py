"""The base of the tasks whose models predict the next token: text and speech."""

from array import array
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self, TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from refzoo.batching import pad_right
from refzoo.loaders.wrappers import unwrapped
from refzoo.ops.devices import run_where_it_lies
from refzoo.ops.errors import require
from refzoo.ops.norms import at_least_float32
from refzoo.speech.transcribing import SpeechModel
from refzoo.steps import PREFILL_TOKENS
from refzoo.text.language import LanguageModel
from refzoo.watching import Prompts, running

from .base_task import Batch, Example, ItsVerdict, TrainingTask, importances, padded_ids
from .losses import IGNORED
from .token_losses import loss_in_pieces, separable_head
from .trained_rows import fingerprint


class Tokens(NamedTuple):
    """A sequence in five bytes a token, where lists would take fifty."""

    ids: "array[int]"
    is_scored: bytes

    @classmethod
    def of(cls, given: list[int], scored: list[int]) -> "Tokens":
        return cls(array("i", given + scored), bytes([False] * len(given) + [True] * len(scored)))

    def continues(self, earlier: "Tokens") -> bool:
        """Whether its given tokens start with all of `earlier`."""
        length = len(earlier.ids)
        return self.ids[:length] == earlier.ids and not any(self.is_scored[:length])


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
    def loss_terms(self) -> int:
        return self.tokens.is_scored.count(True, 1)

    @property
    def size(self) -> int:
        return len(self.tokens.ids)

    def shortened(self, loss_terms: int) -> Self:
        ends = [end for end, is_scored in enumerate(self.tokens.is_scored, 1) if is_scored and end > 1]
        end = ends[:loss_terms][-1]
        return replace(self, tokens=Tokens(self.tokens.ids[:end], self.tokens.is_scored[:end]))

    @property
    def _content(self) -> object:
        return self.ids, self.labels


def _prompts(batch: Batch) -> Prompts:
    """As in `score`, a prompt ends at the token before the scored ones."""
    is_scored = (batch["labels"] != IGNORED).cpu()
    ends = [row.nonzero()[:, 0].tolist() for row in is_scored[:, 1:] & ~is_scored[:, :-1]]
    lengths = batch["real"].sum(1).tolist() if "real" in batch else None
    return Prompts(lengths, ends if all(len(row) == 1 for row in ends) else None)


def _predicts(batch: Batch) -> Tensor:
    """[B, T]: whether the next token is scored."""
    predicts = F.pad(batch["labels"][:, 1:] != IGNORED, (0, 1))
    require(predicts.any(), "the batch has no token to score")
    return predicts


# It gets the logits [n, V] for a slice of the scored tokens, counted row after row, and gives their losses [n].
TokenLoss = Callable[[Tensor, slice], Tensor]
ItsModel = TypeVar("ItsModel", bound=LanguageModel | SpeechModel)
ItsExample = TypeVar("ItsExample", bound=TokenExample)


class TokenTask(TrainingTask[ItsModel, ItsExample, ItsVerdict]):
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

    def learn_from(self, teacher: Self) -> None:
        vocabularies = [task.model.tokenizer.backend.get_vocab() for task in (self, teacher)]
        require(vocabularies[0] == vocabularies[1], "it has another vocabulary than the model that it is to teach")
        super().learn_from(teacher)

    def own_loss(self, module: nn.Module, batch: Batch) -> Tensor:
        if self.teacher:
            return self.mean_loss(module, batch, self.teacher._kl_from_itself(batch))
        following = batch["labels"][:, 1:]
        labels = following[following != IGNORED]
        return self.mean_loss(
            module, batch, lambda logits, tokens: F.cross_entropy(logits, labels[tokens], reduction="none")
        )

    @torch.no_grad()
    def _kl_from_itself(self, batch: Batch) -> TokenLoss:
        """For a student's logits on `batch`."""
        head, states = self._scored_states(self.model.module, {key: batch[key].to(self.model.device) for key in batch})

        def kl(logits: Tensor, tokens: slice) -> Tensor:
            with torch.no_grad():
                own = run_where_it_lies(head, states[tokens]) if head else states[tokens]
            # Models of one vocabulary may pad it to different sizes, with ids that no token has.
            size = min(own.shape[1], logits.shape[1])
            log_t = own[:, :size].to(logits).log_softmax(-1)
            return F.kl_div(logits.log_softmax(-1)[:, :size], log_t, reduction="none", log_target=True).sum(-1)

        return kl

    def mean_loss(self, module: nn.Module, batch: Batch, token_loss: TokenLoss) -> Tensor:
        """The mean of `token_loss` over the scored tokens, by their rows' weights."""
        predicts = _predicts(batch)
        weights = (predicts * batch["weights"][:, None] if "weights" in batch else predicts)[predicts]
        total = weights.sum()

        def piece_loss(logits: Tensor, tokens: slice) -> Tensor:
            losses = token_loss(logits.to(at_least_float32(logits.dtype)), tokens)
            return (losses * weights[tokens]).sum() / total

        head, states = self._scored_states(module, batch)
        return loss_in_pieces(head, states, piece_loss) if head else piece_loss(states, slice(None))

    def _scored_states(self, module: nn.Module, batch: Batch) -> tuple[nn.Module | None, Tensor]:
        """The head and its input [N, D] for the scored tokens. If it cannot run apart, None and the logits [N, V]."""
        ids = batch["ids"]
        predicts = _predicts(batch)
        with running(_prompts(batch)):
            bound = self.bound(module, batch)
            if head := separable_head(module):
                return head, module.get_submodule("model")(ids, **bound)[predicts]
            start = int(predicts.any(0).int().argmax())  # A prompt that no row scores needs no logits.
            keep = torch.arange(start, ids.shape[1], device=ids.device).expand(len(ids), -1)
            return None, module(ids, keep=keep, **bound)[predicts[:, start:]]

    @torch.no_grad()
    def scored(self, example: ItsExample) -> Iterator[tuple[Tensor, Tensor]]:
        """The log-probabilities [n, V] and the labels [n] of the example's scored tokens, a piece at a time."""
        module = unwrapped(self.model.module)
        batch = self.batch([example])
        cache = module.new_cache(1, example.size)
        bound = self.bound(module, batch)
        prompts = _prompts(batch)
        id_pieces = batch["ids"][:, :-1].split(PREFILL_TOKENS, 1)
        label_pieces = batch["labels"][0, 1:].split(PREFILL_TOKENS)
        for ids, labels in zip(id_pieces, label_pieces, strict=True):
            keep = (labels != IGNORED).nonzero().T
            with running(prompts):
                logits = module(ids, cache=cache, keep=keep, **bound)[0]
            require(logits.isfinite().all(), f"{example.place}: the model's logits are not finite")
            yield logits.float().log_softmax(-1), labels[keep[0]]

    def fingerprints(self, example: ItsExample) -> Sequence[str]:
        """End tokens are left out, since only training adds one to a text."""
        end_ids = self.model.tokenizer.end_ids
        return [fingerprint(str([token for token in example.ids if token not in end_ids]))]

    def answer_name(self, example: ItsExample, choice: int) -> str:
        (piece,) = self.model.tokenizer.pieces([choice])
        return piece

    def probabilities(self, example: ItsExample) -> Tensor:
        return torch.cat([log_p.exp().cpu() for log_p, _ in self.scored(example)])
