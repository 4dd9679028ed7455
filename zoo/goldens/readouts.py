"""What the wrappers make of a pooled head's output, as modules, so that it has a place in a golden."""

from torch import Tensor, nn

from refzoo.ops import UnitLength


class Shortened(nn.Module):
    """Unit vectors [B, D] to their first `dimensions` values, at unit length again."""

    def __init__(self, dimensions: int) -> None:
        super().__init__()
        self.dimensions = dimensions

    def forward(self, vectors: Tensor) -> Tensor:
        return UnitLength()(vectors[:, : self.dimensions])


class FromLogits(nn.Module):
    """Logits [B, labels] to the probabilities of the first `kept` labels."""

    def __init__(self, exclusive: bool, kept: int) -> None:
        super().__init__()
        self.exclusive = exclusive
        self.kept = kept

    def forward(self, logits: Tensor) -> Tensor:
        probabilities = logits.softmax(-1) if self.exclusive else logits.sigmoid()
        return probabilities[:, : self.kept]
