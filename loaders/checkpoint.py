"""What a dialect gives when it reads, and what it is given when it writes."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

from torch import Tensor

from refzoo.models import ModelConfig

from .containers.folders import Folder
from .containers.sources import Gguf
from .containers.stored import Stored
from .lora import Adapter, BaseName
from .other_keys import OtherKeys
from .tables import Row
from .tokenizers.tokenizer import Tokenizer

Config = TypeVar("Config", bound=ModelConfig)
Container = TypeVar("Container", Gguf, Folder, contravariant=True)


class Weights(NamedTuple):
    tensors: dict[str, Stored]  # by the file's names, without those that the maths does not use
    row: Callable[[str], Row]  # for each of our names
    skipped: Mapping[str, int] = {}  # the parts of the file that refzoo does not run, and their numbers of tensors


def set_aside(
    tensors: Mapping[str, Stored], part_of: Callable[[str], str | None]
) -> tuple[dict[str, Stored], dict[str, int]]:
    """The tensors of no skipped part, and the number in each such part."""
    used = {name: tensor for name, tensor in tensors.items() if part_of(name) is None}
    return used, dict(Counter(filter(None, map(part_of, tensors))))


@dataclass(frozen=True)
class Checkpoint:
    container: Gguf | Folder
    config: ModelConfig
    weights: Callable[[], Weights]  # This is lazy, since a hub folder has to download them.
    metadata: dict[str, Any] = field(default_factory=dict)  # what GGUF's `general.` keys say, without the prefix
    ties_equal_copies: bool = False  # The layout stores a tied head as a second copy, and no key says so.
    adapter: Adapter | None = None
    base: "Checkpoint | None" = None  # under `adapter`
    origin: BaseName | None = None  # of a checkpoint that was opened as a base
    fix_tokenizer: Callable[[Tokenizer], None] | None = None  # for the file's own, where it may have a known fault


class Quantised(NamedTuple):
    """Tensors that another program has quantised. A GGUF takes their bytes in place of the export's own values."""

    file_type: int  # for `general.file_type`
    tensors: Mapping[str, Stored]  # by the GGUF's names


@dataclass(frozen=True)
class Export(Generic[Config]):
    config: Config
    shapes: dict[str, tuple[int, ...]]  # by our names, without a tied head
    tensor: Callable[[str], Tensor]  # It gives one at a time, so that a packed model is never dense as a whole.
    kind: str  # the type to store matrices in: "F32", "Q8_0", ...
    tokenizer: Tokenizer
    metadata: dict[str, Any]
    other_keys: OtherKeys = field(default_factory=OtherKeys)
    quantised: Quantised | None = None
    kept: Mapping[str, Stored] = field(default_factory=dict)  # Matrices that keep these types and scales, by our names.


class Dialect(Protocol[Container, Config]):
    """A module in `dialects/`, for one layout of one kind of container."""

    def recognise(self, container: Container, /) -> bool: ...
    def read(self, container: Container, /) -> Checkpoint: ...
    def write(self, export: Export[Config], path: Path, /) -> None: ...
