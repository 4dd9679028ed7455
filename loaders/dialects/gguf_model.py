"""What the GGUF dialects share: a model's tensors under a table's names, and the keys that describe it."""

from collections.abc import Callable, Mapping
from functools import partial
from math import prod
from pathlib import Path
from typing import Any

import gguf
from torch import Tensor

from refzoo.loaders.checkpoint import Config, Export
from refzoo.loaders.containers.gguf_writer import Entry, write_gguf
from refzoo.loaders.containers.kept_scales import blocks_holding
from refzoo.loaders.containers.settings import FORMAT_VERSION
from refzoo.loaders.containers.sources import Gguf
from refzoo.loaders.other_keys import ABOUT_THE_FILE
from refzoo.loaders.tables import Table, Transform
from refzoo.ops.blocks import PLAIN_TYPES, block_size
from refzoo.ops.errors import RefzooError

from .expert_tensors import stacked


def entries(export: Export[Config], table: Table, kind_of: Callable[[str], str]) -> dict[str, Entry]:
    """The export's tensors as the file is to have them. Vectors are F32, and rows that are not whole blocks F16."""

    def values(name: str, transform: Transform) -> Tensor:
        return transform.write(export.tensor(name))

    def kept_blocks(name: str, transform: Transform) -> Tensor:
        blocks = blocks_holding(export.kept[name], values(name, transform))
        if blocks is None:
            raise RefzooError(f"{name} is laid out otherwise than in its source; save it in another type")
        return blocks

    found = {}
    for name, our_shape in export.shapes.items():
        file_name, transform, fixed_kind = table.row(name)
        shape = transform.shape_in_file(our_shape)
        kind = fixed_kind or (kind_of(name) if len(shape) > 1 else "F32")
        is_kept = name in export.kept and kind == export.kind
        if is_kept:
            kind = export.kept[name].kind
        if is_kept and kind not in PLAIN_TYPES:
            found[file_name] = Entry(shape, kind, partial(kept_blocks, name, transform), is_encoded=True)
        else:
            fits = prod(shape[-1:]) % block_size(kind)[0] == 0
            found[file_name] = Entry(shape, kind if fits else "F16", partial(values, name, transform))
    return stacked(found)


def descriptive_metadata(file: Gguf) -> dict[str, Any]:
    """The `general.` keys that describe the model, and so go along when it is saved again."""
    file.settings("refzoo.").check_version()
    return describing(file.settings("general.").values)


def describing(metadata: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in metadata.items() if _is_plain(value) and key not in ABOUT_THE_FILE}


def _is_plain(value: object) -> bool:
    """Whether both JSON and a GGUF hold it as it is."""
    if type(value) is list:
        return all(type(item) is str for item in value)
    return type(value) in (bool, int, float, str)


def write_model(
    export: Export[Config], path: Path, architecture: str, keys: Mapping[str, Any], tensors: Mapping[str, Entry]
) -> None:
    """Writes a model's `keys` between the `general.` ones and the other keys that its source had."""
    file_type: int = gguf.LlamaFileType["ALL_F32" if export.kind == "F32" else f"MOSTLY_{export.kind}"]
    if export.quantised:
        file_type = export.quantised.file_type
        tensors = dict(tensors)
        for name, stored in export.quantised.tensors.items():
            tensors[name] = Entry(tensors[name].shape, stored.kind, stored.raw, is_encoded=True)
    general = describing(export.metadata) | {
        "type": "model",
        "file_type": int(file_type),
        "quantization_version": gguf.GGML_QUANT_VERSION,
    }
    metadata = {f"general.{key}": value for key, value in general.items()}
    metadata["refzoo.format_version"] = FORMAT_VERSION
    metadata.update(keys)
    for key, other in export.other_keys.still_true(architecture, export.config).items():
        # A plain `general.` key is in the model's metadata, where the user may have changed or removed it.
        if key.startswith("general.") and _is_plain(other.value):
            if metadata.get(key) == other.value:
                metadata[key] = other
        else:
            metadata.setdefault(key, other)
    write_gguf(path, architecture, metadata, tensors)
