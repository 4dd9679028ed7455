"""What the heads on a text backbone share."""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from .decoder import DecoderConfig


@dataclass(frozen=True, kw_only=True)
class HeadConfig:
    backbone: DecoderConfig

    def with_context(self, tokens: int) -> Self:
        """This takes the place of the head's own `max_input_tokens`, which a save still keeps."""
        return replace(self, backbone=self.backbone.with_context(tokens))


@dataclass(frozen=True, kw_only=True)
class PooledConfig(HeadConfig):
    """For a head that makes one vector of a whole text."""

    max_input_tokens: int | None = None  # where the checkpoint's own limit is below the backbone's

    def __post_init__(self) -> None:
        # There is no output matrix that could be apart from the embedding.
        object.__setattr__(self, "backbone", replace(self.backbone, tie_word_embeddings=True))

    @property
    def context(self) -> int:
        """The longest text."""
        backbone = self.backbone
        return backbone.chosen_context or min(backbone.context, self.max_input_tokens or backbone.context)


def real_tokens(ids: Tensor, lengths: Tensor | None) -> Tensor:
    """[B, T], True for the first `lengths` [B] tokens of each row, and False for the padding after them."""
    if lengths is None:
        return torch.ones(ids.shape[:2], dtype=torch.bool, device=ids.device)
    return torch.arange(ids.shape[1], device=ids.device) < lengths[:, None]
