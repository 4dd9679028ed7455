"""The record that says which of our modules each node of a llama.cpp graph stands for."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from refzoo.loaders.dialects.tables import Table


@dataclass(frozen=True, kw_only=True)
class Graph:
    """In every name, `{}` stands for a layer's number."""

    # Our path for a node, by "name.{}", by "name.{}.OPERATION" where names repeat, or by the weight that it applies.
    # Where two nodes have one path the later wins, so that a bias counts.
    nodes: Mapping[str, str]
    # For each path, the weight whose rows its channels follow. Where the file reorders those, llama.cpp's are too.
    channels_follow: Mapping[str, str]
    with_heads: str  # a pattern for the paths whose tensors have an axis of heads
    gives_embeddings: bool = False  # The graph ends in embeddings, and not in logits.

    def path_of(self, name: str, operation: str, operand: str) -> str | None:
        """Our path for a node. `operand` is the name of its first operand."""
        by_weight = self._nodes.find(operand) if operand.endswith(".weight") else None
        dotted = re.sub(r"-(\d+)$", r".\1", name)
        row = by_weight or self._nodes.find(dotted) or self._nodes.find(f"{dotted}.{operation}")
        return row.name if row else None

    def weight_followed(self, path: str) -> str | None:
        row = Table(self.channels_follow).find(path)
        return row.name if row else None

    def has_heads(self, path: str) -> bool:
        return re.search(self.with_heads, path) is not None

    @cached_property
    def _nodes(self) -> Table:
        return Table(self.nodes)
