"""What a dialect gives when it reads, and what it is given when it writes."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from .folders import Folder
from .sources import Gguf
from .stored import Stored
from .tokenizer import Tokenizer

_INDEX = re.compile(r"(?<=\.)\d+(?=\.|$)")


@dataclass(frozen=True)
class NameTable:
    """Our names to a file's. An entry names a module or one tensor; `{}` stands for a layer's number."""

    entries: Mapping[str, str]

    def __call__(self, name: str) -> str:
        numbers, template = _INDEX.findall(name), _INDEX.sub("{}", name)
        if template in self.entries:
            return self.entries[template].format(*numbers)
        module, _, leaf = template.rpartition(".")
        return f"{self.entries[module].format(*numbers)}.{leaf}"


def within(ours: str, theirs: str, entries: Mapping[str, str]) -> dict[str, str]:
    return {ours + our: theirs + their for our, their in entries.items()}


class Weights(NamedTuple):
    tensors: dict[str, Stored]  # by the file's names, without those that the maths does not use
    file_name: Callable[[str], str]  # from our name


@dataclass(frozen=True)
class Checkpoint:
    container: Gguf | Folder
    config: Any
    weights: Callable[[], Weights]  # deferred, since a hub folder has to fetch them
    metadata: dict[str, Any] = field(
        default_factory=dict
    )  # descriptive, under GGUF's `general.` keys without the prefix
    ties_equal_copies: bool = False  # the layout stores a tied head as a second copy, and no key says so


@dataclass(frozen=True)
class Export:
    config: Any
    shapes: dict[str, tuple[int, ...]]  # by our names; a tied head is left out
    tensor: Callable[[str], Tensor]  # one at a time, so that a packed model is never dense as a whole
    kind: str  # the type to store matrices in: "F32", "Q8_0", ...
    tokenizer: Tokenizer
    metadata: dict[str, Any]


class Dialect(Protocol):
    """A module in `dialects/`. A container is a `Gguf` or a `Folder`, as the dialect's place in the registry says."""

    def recognise(self, container: Any, /) -> bool: ...
    def read(self, container: Any, /) -> Checkpoint: ...
    def write(self, export: Export, path: Path, /) -> None: ...
