"""The record that says which of our modules each node of a llama.cpp graph stands for."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from torch import Tensor

from refzoo.loaders.dialects.tables import ReorderedRows, Row, Table

LAYER_NUMBER = re.compile(r"(?<=\.)\d+")


class Follows(NamedTuple):
    """One axis of a tensor has a channel for each row of a weight."""

    weight: str
    axis: int = -1


@dataclass(frozen=True, kw_only=True)
class Graph:
    """In every name, `{}` stands for a layer's number."""

    # Our path for a node, by "name.{}", by "name.{}.OPERATION" where names repeat, or by the weight that it applies.
    # Where two nodes have one path the later wins, so that a bias counts.
    nodes: Mapping[str, str]
    # For each path, the weight whose rows its channels follow. Where the file reorders those, llama.cpp's are too.
    channels_follow: Mapping[str, Follows]
    # For each path whose node has its three axes in another order than ours, what puts them right.
    rearranged: Mapping[str, Callable[[Tensor], Tensor]] = field(default_factory=dict)
    with_heads: str  # a pattern for the paths whose tensors have an axis of heads
    gives_embeddings: bool = False  # The graph ends in embeddings, and not in logits.
    pools: bool = False  # It then pools them, as the file says.
    ranks: bool = False  # Its pooling is rank pooling, whatever the file says.

    def path_of(self, name: str, operation: str, operand: str) -> str | None:
        """Our path for a node. `operand` is the name of its first operand."""
        by_weight = self._nodes.find(operand) if operand.endswith(".weight") else None
        dotted = re.sub(r"-(\d+)$", r".\1", name)
        row = by_weight or self._nodes.find(dotted) or self._nodes.find(f"{dotted}.{operation}")
        return row.name if row else None

    def in_our_layout(self, path: str, values: Tensor, row_of: Callable[[str], Row]) -> Tensor:
        """`values` are a node's first three axes. `row_of` says how the file holds one of our weights."""
        template = LAYER_NUMBER.sub("{}", path)
        if template in self.rearranged:
            values = self.rearranged[template](values)
        if template in self.channels_follow:
            weight, axis = self.channels_follow[template]
            transform = row_of(weight.format(*LAYER_NUMBER.findall(path))).transform
            if isinstance(transform, ReorderedRows):
                values = values.index_select(axis, transform.order(values.shape[axis]))
        return values if re.search(self.with_heads, path) else values[0]

    @cached_property
    def _nodes(self) -> Table:
        return Table(self.nodes)
