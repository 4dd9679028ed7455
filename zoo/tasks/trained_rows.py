"""The record of the rows that a model was trained on: a hash of each, one a line.

A short text can be found from its hash by guessing, so the record is stored beside an export, not in it. The export
holds only the record's id, which is a checksum of its weights.
"""

import hashlib
import os
import zlib
from collections.abc import Iterable
from itertools import chain
from pathlib import Path

import torch

from refzoo.decision.questions import canonical
from refzoo.fast.packed import Packed
from refzoo.loaders.containers.atomic import replacing_file
from refzoo.loaders.shards import is_first_process, whole
from refzoo.model import AnyModel
from refzoo.ops.errors import blame

ID_KEY = "training_id"  # in the model's metadata
EMBEDDED_KEY = "trained_rows"  # The exports of releases up to 22496a0 have the record itself in their metadata.


def fingerprint(*parts: object) -> str:
    return hashlib.sha256(canonical(list(parts)).encode()).hexdigest()[:16]


def read_record(model: AnyModel) -> set[str]:
    """The record is found by its id, so it also serves a renamed or converted copy in the same folder."""
    rows = set(model.metadata.get(EMBEDDED_KEY, ()))
    for path in Path(os.path.expanduser(model.source)).parent.glob("*.rows-*.txt"):
        if path.name.endswith(f".rows-{model.metadata.get(ID_KEY)}.txt"):
            with blame(path):
                rows.update(path.read_text(errors="replace").split())
    return rows


def write_record(model: AnyModel, output: Path, rows: Iterable[str]) -> None:
    """Also puts the id in the metadata of `model`, which is about to be saved as `output`."""
    record_id = weights_checksum(model)
    model.metadata.pop(EMBEDDED_KEY, None)
    model.metadata[ID_KEY] = record_id
    if is_first_process():
        with replacing_file(output.with_name(f"{output.name}.rows-{record_id}.txt")) as file:
            file.write_text("\n".join(sorted(rows)))


def weights_checksum(model: AnyModel) -> str:
    """A packed weight counts by its values, since its layout depends on the device."""
    root = model.module
    matrices = dict.fromkeys(module.matrix for module in root.modules() if isinstance(module, Packed))
    pieces = (piece for matrix in matrices for _, piece in matrix.pieces())
    checksum = 0
    for values in chain(root.parameters(), root.buffers(), pieces):
        as_bytes = whole(values).detach().cpu().contiguous().flatten().view(torch.uint8)
        checksum = zlib.crc32(as_bytes.numpy().data, checksum)
    return f"{checksum:08x}"
