"""Writing a .npy file whose number of rows is not known at the start."""

from collections.abc import Iterable
from pathlib import Path
from typing import BinaryIO

import numpy as np
from numpy.lib import format as npy
from torch import Tensor

from refzoo.loaders.containers.atomic import replacing_file
from refzoo.loaders.containers.user_paths import require_replaceable, user_path
from refzoo.ops.errors import require


def npy_target(given: Path) -> Path:
    path = user_path(given)
    require(path.suffix.lower() == ".npy", f"{path}: the name must end in .npy; for JSON, redirect standard output")
    require_replaceable(path, "a .npy file", _is_npy)
    return path


def write_rows(path: Path, no_rows: Tensor, parts: Iterable[Tensor]) -> int:
    """Writes the `parts` [n, D] as one array, and counts its rows. `no_rows` [0, D] gives the width and the dtype."""
    empty = no_rows.numpy()
    rows = 0
    with replacing_file(path) as temporary, temporary.open("wb") as file:
        _write_header(file, empty, rows)
        for part in parts:
            file.write(part.numpy().tobytes())
            rows += len(part)
        file.seek(0)
        _write_header(file, empty, rows)  # NumPy pads a header so that its first axis can grow in place.
    return rows


def _write_header(file: BinaryIO, empty: np.ndarray, rows: int) -> None:
    npy.write_array_header_1_0(file, npy.header_data_from_array_1_0(empty) | {"shape": (rows, empty.shape[1])})


def _is_npy(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(npy.MAGIC_PREFIX)) == npy.MAGIC_PREFIX
