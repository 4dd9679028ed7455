"""Where a model was loaded from."""

from collections.abc import Mapping
from typing import NamedTuple

from .checkpoint import BaseName
from .containers.stored import Stored
from .lora import Adapter
from .other_keys import OtherKeys


class Origin(NamedTuple):
    source: str = ""  # an absolute path or a hub id
    revision: str | None = None  # the commit, for a model from the hub
    stored: Mapping[str, Stored] = {}  # where and how the checkpoint holds each weight
    other_keys: OtherKeys = OtherKeys()
    adapter: Adapter | None = None  # where the source is one
    base: BaseName | None = None  # the model that `adapter` was applied to
    kind: str | None = None  # the type that a GGUF names for the whole file, such as "Q4_K_M"

    def of_backbone(self) -> "Origin":
        """For a model that keeps the backbone, under a new head."""
        return self._replace(stored={name: tensor for name, tensor in self.stored.items() if name.startswith("model.")})


IN_MEMORY = Origin()
