"""Training and measuring a classifier, on rows of text and label."""

import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from refzoo.loaders.progress import progress
from refzoo.loaders.wrappers import unwrapped
from refzoo.models import Classifier
from refzoo.ops.devices import run_where_it_lies
from refzoo.ops.errors import RefzooError, blame, require

from ..batching import groups
from ..classifying.classifying import ClassifierModel
from ..classifying.reranking import RerankModel
from ..embedding.embedding import EmbeddingModel
from ..hooks import capture
from ..model import AnyModel
from ..pooled import TOKENS_AT_ONCE
from ..text.language import LanguageModel
from .base_task import Batch, Example, Purpose, Start, importances, padded_ids
from .choice_task import ChoiceTask, check_split, with_fitting_classes
from .classifier_labels import choices_of, labels_in, row_label
from .data_files import Data, Rows, read_rows, what_it_has
from .fields import Columns, Fields
from .labels import Choices
from .losses import decision_loss
from .metrics import Judged, details, label_metrics
from .new_heads import with_classifier_head
from .trained_rows import fingerprint, trained_rows, trained_rows_note


@dataclass(frozen=True)
class ClassifierExample(Example):
    text: str
    ids: list[int]
    target: list[float] | None  # a probability for each answer; None in a row that is only run
    state: Tensor | None = None  # [D]: the backbone's row that the head reads, once the backbone is frozen

    @property
    def size(self) -> int:
        return len(self.ids) if self.state is None else 1

    @property
    def _content(self) -> object:
        return self.ids, self.target


class ClassifierTask(ChoiceTask[ClassifierModel, ClassifierExample]):
    aliases = ("classify", "classifier")
    converts = (LanguageModel.task, EmbeddingModel.task, RerankModel.task)
    unit = "texts"

    def __init__(self, model: ClassifierModel) -> None:
        super().__init__(model)
        with blame(model.source or model.name):
            self.choices = choices_of(model.config)

    @classmethod
    def starting_point(cls, model: AnyModel, data: Data, columns: Columns | None = None) -> Start:
        if isinstance(model, ClassifierModel):
            return Start(model, data)
        rows = read_rows(data, cls.shapes, columns).listed()
        return Start(with_classifier_head(model, labels_in(rows)), rows)

    @property
    def head(self) -> nn.Module:
        return unwrapped(self.model.module).score

    @property
    def labels(self) -> list[str]:
        return self.model.labels

    def rows(self, data: Data, purpose: Purpose) -> Rows:
        return with_fitting_classes(super().rows(data, purpose), self.choices)

    def examples(self, row: Fields, place: str, purpose: Purpose) -> list[ClassifierExample]:
        check_split(row, purpose)
        require("text" in row, f"there is no text; a classifier's row has text and label, and {what_it_has(row)}")
        text = row["text"]
        if not isinstance(text, str) or not text.strip():
            raise RefzooError("text must be a string that is not empty")
        if purpose == "run":
            row.get("label")  # To give one is no mistake.
        target = None if purpose == "run" else self.choices.target(row_label(row))
        return [ClassifierExample(place, text, self.model.input_ids(text), target)]

    def choices_of(self, example: ClassifierExample) -> Choices:
        return self.choices

    def target_of(self, example: ClassifierExample) -> list[float]:
        return example.target or []

    def batch(self, examples: Sequence[ClassifierExample]) -> Batch:
        device = self.model.device
        zeros = [0.0] * len(self.choices.keys)
        batch = {"targets": torch.tensor([example.target or zeros for example in examples], device=device)}
        batch |= importances(examples, device)
        kept = [example.state for example in examples if example.state is not None]
        if kept:
            return batch | {"states": torch.stack(kept).to(device)}
        return batch | padded_ids([example.ids for example in examples], device)

    def answer_logits(self, module: nn.Module, batch: Batch) -> Tensor:
        if "ids" in batch:
            logits = module(batch["ids"], batch["real"].sum(1))
        else:
            logits = run_where_it_lies(cast(Classifier, unwrapped(module)).score, batch["states"])
        return _answer_logits(logits)

    def own_loss(self, module: nn.Module, batch: Batch) -> Tensor:
        return decision_loss(self.answer_logits(module, batch), batch["targets"], brier=0, weights=batch.get("weights"))

    @torch.no_grad()
    def with_states(
        self, examples: Sequence[ClassifierExample], shuffler: random.Random | None = None
    ) -> list[ClassifierExample]:
        """Runs the backbone once, and keeps the row that the head reads."""
        module = unwrapped(self.model.module)
        shortest_first = sorted(range(len(examples)), key=lambda index: examples[index].size)
        bar = progress("Running the backbone", "rows", shortest_first)
        kept = list(examples)
        with capture(module, "pool") as seen:
            for part in groups(bar, lambda part: len(part) * examples[part[-1]].size <= TOKENS_AT_ONCE):
                batch = self.batch([examples[index] for index in part])
                module(batch["ids"], batch["real"].sum(1))
                for index, state in zip(part, seen["pool"].pop().cpu(), strict=True):
                    kept[index] = replace(examples[index], state=state)
        return kept

    def _log_probabilities(self, examples: Sequence[ClassifierExample]) -> Tensor:
        logits = self.model.logits([example.text for example in examples])
        return _answer_logits(logits).double().log_softmax(-1)

    def probabilities(self, example: ClassifierExample) -> Tensor:
        return self._log_probabilities([example]).exp()

    def judge(self, examples: Sequence[ClassifierExample]) -> list[Judged]:
        keys = list(self.choices.keys)
        return [
            Judged(keys, torch.tensor(example.target, dtype=torch.float64), log_p.clone(), place=example.place)
            for example, log_p in zip(examples, self._log_probabilities(examples).cpu(), strict=True)
        ]

    def summarise(self, judged: Sequence[Judged]) -> Mapping[str, object]:
        return {**label_metrics(judged), **details(judged)}

    def asked(self) -> dict[str, object]:
        return {"labels": self.labels}

    def trained_on(self, examples: Sequence[ClassifierExample]) -> list[ClassifierExample]:
        trained = trained_rows(self.model)
        return [example for example in examples if fingerprint(example.text) in trained]

    def notes(self, examples: Sequence[ClassifierExample]) -> dict[str, object]:
        return trained_rows_note(self.model, (fingerprint(example.text) for example in examples))


def _answer_logits(logits: Tensor) -> Tensor:
    """A single label's z becomes (0, z), whose softmax is that of no and yes under the sigmoid."""
    return F.pad(logits, (1, 0)) if logits.shape[-1] == 1 else logits
