"""Tensors from the arrays of other libraries, and from .npy and .npz files."""

import os
import shutil
import tempfile
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Protocol, runtime_checkable

import numpy as np
import torch
from torch import Tensor

from refzoo.loaders.containers.sources import Source
from refzoo.loaders.containers.user_paths import user_path
from refzoo.ops.errors import RefzooError, blame, require

ZIP_MAGIC = b"PK"
USUAL_COMPRESSION = 4  # Measured values rarely shrink more than this.
SPARE_BYTES = 64 * 2**20  # for what does, such as the zeros of unused cache slots


@runtime_checkable
class ArrayLike(Protocol):
    """An array of PyTorch, NumPy or JAX. Unlike a list, it has a shape."""

    @property
    def shape(self) -> Sequence[int]: ...


def as_tensor(given: object) -> Tensor:
    if isinstance(given, Tensor):
        return given.detach().cpu()
    try:
        values = np.asarray(given)
    except ValueError:
        raise RefzooError("its rows differ in length") from None
    dtype = values.dtype
    # JAX has a bfloat16 type, which NumPy saves as two untyped bytes.
    if dtype.name in ("bfloat16", "void16") and dtype.fields is None:
        return torch.from_numpy(values.view(np.int16).copy()).view(torch.bfloat16)
    require(dtype.kind in "fiub" and dtype.itemsize <= 8, f"an array of {dtype} is not supported; save it as float32")
    return torch.from_numpy(values.astype(dtype.newbyteorder("=")))


def read_array(given: ArrayLike | Source, name: str) -> Tensor:
    """An array, or the one in a NumPy file. `name` is the argument's."""
    if not isinstance(given, str | os.PathLike):
        with blame(name):
            return as_tensor(given)
    path = user_path(given)
    arrays = list(read_numpy(path, expected_values=0).values())
    require(len(arrays) == 1, f"{path}: it must hold one array, and has {len(arrays)}")
    return arrays[0]


def read_numpy(path: Path, expected_values: int) -> dict[str, Tensor]:
    """By name. `expected_values` is about how many there should be, and bounds what a compressed file may unpack to."""
    with blame(path), path.open("rb") as file:
        is_archive = file.read(len(ZIP_MAGIC)) == ZIP_MAGIC
        room = USUAL_COMPRESSION * path.stat().st_size + 8 * expected_values + SPARE_BYTES
        try:
            return _read_archive(path, room) if is_archive else {path.stem: _read_npy(path)}
        except RefzooError:
            raise
        except Exception as error:  # A header is Python source, and NumPy lets every error of the parser through.
            raise RefzooError(f"not a NumPy file, or it is cut short or corrupt ({error!s:.200})") from None


def _read_archive(path: Path, room: int) -> dict[str, Tensor]:
    """Each member is unpacked to a file, since `np.load` would allocate whatever a member's header claims."""
    tensors = {}
    with zipfile.ZipFile(path) as archive, tempfile.TemporaryDirectory() as scratch:
        unpacked = sum(member.file_size for member in archive.infolist())
        cause = f"it unpacks to {unpacked:,} bytes, far more than the golden's tensors"
        require(unpacked <= room, f"{cause}; if that is right, save it without compression")
        copy = Path(scratch) / "member.npy"
        for name in archive.namelist():
            with archive.open(name) as member, copy.open("wb") as file:
                shutil.copyfileobj(member, file)
            with blame(repr(name)):
                tensors[name.removesuffix(".npy")] = _read_npy(copy)
    return tensors


def _read_npy(path: Path) -> Tensor:
    """Mapping the file fails if the header's shape does not fit it, before any memory is taken."""
    with path.open("rb") as file:
        version, _ = np.lib.format.read_magic(file)
        # From version 2 on, a header may claim up to 4 GB, which NumPy reads before it applies its own limit.
        require(version == 1 or int.from_bytes(file.read(4), "little") < 2**16, "its header is corrupt")
    return as_tensor(np.load(path, mmap_mode="r", allow_pickle=False))
