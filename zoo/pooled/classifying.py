"""Classifying texts."""

import warnings

from torch import Tensor

from refzoo.batching import TokenRow
from refzoo.models import Classifier, ClassifierConfig

from .pooled_model import BATCH_SIZE, PooledModel, Texts


class ClassifierModel(PooledModel[Classifier, ClassifierConfig]):
    task = "classification"
    command = "classify"
    activity = "Classifying"

    @property
    def labels(self) -> list[str]:
        return list(self.config.labels)

    def logit_names(self, row: TokenRow) -> list[str]:
        return self.labels

    def classify(self, texts: Texts, *, batch_size: int = BATCH_SIZE) -> Tensor:
        """[N, labels] of float64 probabilities. With one label, or in a multi-label model, each is a sigmoid."""
        return self.probabilities(self.logits(texts, batch_size=batch_size))

    def logits(self, texts: Texts, *, batch_size: int = BATCH_SIZE) -> Tensor:
        """[N, labels]."""
        return self._outputs(texts, self.input_ids, len(self.config.labels), batch_size)

    def probabilities(self, logits: Tensor) -> Tensor:
        activation = self.config.activation
        if activation == "none":
            warnings.warn(f"{self.name} is a regression model, so its outputs are not probabilities", stacklevel=3)
            return logits
        logits = logits.double()  # float32 would give 1 to every text that the model is sure of.
        return logits.softmax(-1) if activation == "softmax" else logits.sigmoid()

    def input_ids(self, text: str) -> list[int]:
        """The tokens that `classify` would run for one text."""
        return self.text_ids(text)
