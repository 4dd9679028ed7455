"""Arrays from .npy and .npz files. A header is checked before any memory is taken for its array."""

import io
import lzma
import math
import zipfile
import zlib
from pathlib import Path
from typing import IO

import numpy as np
from numpy.lib import format as npy

from refzoo.ops.errors import RefzooError, blame, require

HEADER_LIMIT = 2**14  # NumPy itself reads no header of more than 10,000 bytes.
ZIP_MAGIC = b"PK"
USUAL_COMPRESSION = 4  # Measured values rarely shrink more than this.
SPARE_BYTES = 64 * 2**20  # for what does, such as the zeros of unused cache slots
# zipfile raises the last two for a method that it lacks, and for a member that is encrypted.
_DAMAGE = (ValueError, EOFError, zipfile.BadZipFile, zlib.error, lzma.LZMAError, NotImplementedError, RuntimeError)


def read_numpy(path: Path, expected_values: int) -> dict[str, np.ndarray]:
    """By name. `expected_values` is about how many there should be, and bounds what a compressed file may unpack to."""
    with blame(path), path.open("rb") as file:
        size = path.stat().st_size
        is_archive = file.read(len(ZIP_MAGIC)) == ZIP_MAGIC
        try:
            if is_archive:
                return _read_archive(file, USUAL_COMPRESSION * size + 8 * expected_values + SPARE_BYTES)
            return {path.stem: _read_array(file, size)}
        except _DAMAGE as error:
            raise RefzooError(f"not a NumPy file that can be read ({error})") from None


def is_bfloat16(dtype: np.dtype) -> bool:
    """JAX's arrays have a type of that name, which NumPy saves as two bytes with no meaning."""
    return dtype.name in ("bfloat16", "void16") and dtype.fields is None


def require_real(dtype: np.dtype) -> None:
    is_real = (dtype.kind in "fiub" and dtype.itemsize <= 8) or is_bfloat16(dtype)
    require(is_real, f"an array of {dtype} is not supported; save it as float32")


def _read_archive(file: IO[bytes], room: int) -> dict[str, np.ndarray]:
    arrays = {}
    with zipfile.ZipFile(file) as archive:
        unpacked = sum(member.file_size for member in archive.infolist())
        cause = f"it unpacks to {unpacked:,} bytes, far more than the golden's tensors"
        require(unpacked <= room, f"{cause}; if it is sound, save it without compression")
        for member in archive.infolist():
            with blame(repr(member.filename)), archive.open(member) as content:
                arrays[member.filename.removesuffix(".npy")] = _read_array(content, member.file_size)
    return arrays


def _read_array(file: IO[bytes], size: int) -> np.ndarray:
    file.seek(0)
    start = io.BytesIO(file.read(HEADER_LIMIT))
    shape, dtype = _parse_header(start)
    require_real(dtype)
    is_shape = all(type(length) is int and length >= 0 for length in shape)
    # An axis of 0 must not hide an absurd one.
    span = math.prod(length for length in shape if length)
    fits = span < 2**48 and start.tell() + math.prod(shape) * dtype.itemsize <= size
    require(is_shape and fits, f"the shape {shape} does not fit its {size:,} bytes, so it is cut short or corrupt")
    file.seek(0)
    return npy.read_array(file, allow_pickle=False)


def _parse_header(start: IO[bytes]) -> tuple[tuple[int, ...], np.dtype]:
    try:
        major, _ = npy.read_magic(start)
        read_header = npy.read_array_header_1_0 if major == 1 else npy.read_array_header_2_0
        shape, _, dtype = read_header(start)
    except Exception as error:  # A header is Python source, and NumPy lets every error of the parser through.
        raise RefzooError(f"not a NumPy file, or its header is corrupt ({type(error).__name__})") from None
    return shape, dtype
