"""What the folder dialects share: the weights file, and refzoo's own section of config.json."""

from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

from refzoo.loaders.checkpoint import Config, Export
from refzoo.loaders.containers.gguf_writer import Entry
from refzoo.loaders.containers.safetensors_writer import kind_of, write_safetensors
from refzoo.loaders.containers.settings import FORMAT_VERSION, Settings
from refzoo.loaders.dtypes import dtype_name
from refzoo.ops.blocks import PLAIN_TYPES

from .gguf_model import describing


def write_weights(
    export: Export[Config],
    path: Path,
    names: Iterable[str],
    file_name: Callable[[str], str],
    kept_wide: tuple[str, ...] = (),
) -> None:
    """The names that end in one of `kept_wide` are stored in float32."""
    tensors = {}
    for name in names:
        shape = export.shapes[name]
        kind = "F32" if name.endswith(kept_wide) else export.kind
        if not shape and not (count := export.tensor(name)).is_floating_point():  # Only batch counts are integers.
            kind = kind_of(count.dtype)
        tensors[file_name(name)] = Entry(shape, kind, partial(export.tensor, name))
    path.parent.mkdir(exist_ok=True)
    write_safetensors(path, tensors, {"format": "pt"})


def stored_dtype(export: Export[Config]) -> str:
    return dtype_name(PLAIN_TYPES[export.kind])


def own_section(export: Export[Config], **more: Any) -> dict[str, Any]:
    return {"refzoo": {"format_version": FORMAT_VERSION, "metadata": describing(export.metadata), **more}}


def read_own_metadata(config: Settings) -> dict[str, Any]:
    section = config.section("refzoo")
    section.check_version()
    return describing(section.section("metadata").values)
