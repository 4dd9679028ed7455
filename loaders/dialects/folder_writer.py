"""What the folder dialects share: the weights file, and refzoo's own section of config.json."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from safetensors.torch import save_file

from refzoo.ops.blocks import PLAIN_TYPES

from ..checkpoint import Config, Export
from ..containers.gguf_writer import cast
from ..containers.settings import FORMAT_VERSION, Settings
from ..dtypes import dtype_name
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
    addresses = set()
    for name in names:
        values = export.tensor(name)
        kind = "F32" if name.endswith(kept_wide) else export.kind
        dtype = PLAIN_TYPES[kind] if values.is_floating_point() else values.dtype
        stored = cast(name, values, dtype)
        shared = stored.data_ptr() in addresses or stored.untyped_storage().nbytes() != stored.nbytes
        addresses.add(stored.data_ptr())
        tensors[file_name(name)] = stored.clone() if shared else stored  # safetensors refuses shared memory.
    path.parent.mkdir(exist_ok=True)
    save_file(tensors, path, {"format": "pt"})


def stored_dtype(export: Export[Config]) -> str:
    return dtype_name(PLAIN_TYPES[export.kind])


def own_section(export: Export[Config], **more: Any) -> dict[str, Any]:
    return {"refzoo": {"format_version": FORMAT_VERSION, "metadata": describing(export.metadata), **more}}


def read_own_metadata(config: Settings) -> dict[str, Any]:
    section = config.section("refzoo")
    section.check_version()
    return describing(section.section("metadata").values)
