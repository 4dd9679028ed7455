"""Classifying texts."""

import warnings

from torch import Tensor

from refzoo.models import Classifier, ClassifierConfig

from ..display import ITEMS_SHOWN, chip, join
from ..pooled import BATCH_SIZE, PooledModel, Texts


class ClassifierModel(PooledModel[Classifier, ClassifierConfig]):
    task = "classification"
    command = "classify"
    activity = "Classifying"

    @property
    def labels(self) -> list[str]:
        return list(self.config.labels)

    def classify(self, texts: Texts, *, batch_size: int = BATCH_SIZE) -> Tensor:
        """[N, labels] of probabilities. With one label, or as a multi-label model, each is a sigmoid of its own."""
        return self.probabilities(self.logits(texts, batch_size=batch_size))

    def logits(self, texts: Texts, *, batch_size: int = BATCH_SIZE) -> Tensor:
        """[N, labels]."""
        return self._outputs(texts, self.input_ids, len(self.config.labels), batch_size)

    def probabilities(self, logits: Tensor) -> Tensor:
        activation = self.config.activation
        if activation == "none":
            warnings.warn(f"{self.name} is a regression model, so its outputs are no probabilities", stacklevel=3)
            return logits
        return logits.softmax(-1) if activation == "softmax" else logits.sigmoid()

    def input_ids(self, text: str) -> list[int]:
        """The tokens that `classify` would run for one text."""
        return self.text_ids(text)

    def _facts(self) -> dict[str, str]:
        count = len(self.labels)
        return super()._facts() | {"outputs": "1 label" if count == 1 else f"{count:,} labels"}

    def _settings(self) -> dict[str, object]:
        more = [" …"] if len(self.labels) > ITEMS_SHOWN else []
        labels = join([*(chip(label) + " " for label in self.labels[:ITEMS_SHOWN]), *more])
        return {"activation": self.config.activation} | super()._settings() | {"labels": labels}
