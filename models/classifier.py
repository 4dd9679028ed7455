"""A text backbone, and a head that gives each label a logit at the text's last token."""

from dataclasses import dataclass
from typing import ClassVar, Literal, get_args

import torch
from torch import Tensor, nn

from refzoo.ops import Pool
from refzoo.ops.devices import run_where_it_lies
from refzoo.ops.errors import require

from .decoder import Decoder
from .heads import PooledConfig, real_tokens
from .parts import Float32Part

Problem = Literal["single_label_classification", "multi_label_classification", "regression"]


@dataclass(frozen=True, kw_only=True)
class ClassifierConfig(PooledConfig):
    labels: tuple[str, ...]
    pad_token_id: int | None = None  # The head reads the last token that is not this one.
    problem_type: Problem | None = None

    model_type: ClassVar[str] = "classifier"

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "labels", tuple(self.labels))
        require(self.labels, "a classifier needs at least one label")
        known = get_args(Problem)
        require(self.problem_type in (None, *known), f"problem_type must be one of {', '.join(known)}")

    @property
    def activation(self) -> Literal["softmax", "sigmoid", "none"]:
        """What is applied to the logits, as in transformers' pipeline. Under a softmax one label would always get 1."""
        if self.problem_type == "regression":
            return "none"
        labels_stand_alone = self.problem_type == "multi_label_classification" or len(self.labels) == 1
        return "sigmoid" if labels_stand_alone else "softmax"


class Score(Float32Part, nn.Linear):
    """A row for each label, and no bias."""

    def __init__(self, width: int, labels: int) -> None:
        super().__init__(width, labels, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        with torch.autocast(x.device.type, enabled=False):
            return super().forward(x.to(self.weight.dtype))


class Classifier(nn.Module):
    """Token ids [B, T] to logits [B, labels]. Where rows are padded on the right, `lengths` [B] are their own."""

    def __init__(self, config: ClassifierConfig) -> None:
        super().__init__()
        self.config = config
        self.model = Decoder(config.backbone)
        self.pool = Pool("last")
        self.score = Score(config.backbone.hidden_size, len(config.labels))

    def forward(self, ids: Tensor, lengths: Tensor | None = None) -> Tensor:
        counted = real_tokens(ids, lengths)
        if self.config.pad_token_id is not None:
            counted = counted & (ids != self.config.pad_token_id)
        return run_where_it_lies(self.score, self.pool(self.model(ids), counted))
