"""A speech row's audio. It stays on disk and is read again for each batch, so that data need not fit in memory."""

import os
import shutil
import tempfile
import weakref
import zlib
from collections.abc import Mapping
from itertools import count
from pathlib import Path
from typing import NamedTuple, cast

import numpy as np

from refzoo.loaders.plain_numbers import plain
from refzoo.ops.errors import blame, require

from ..speech.audio import Audio, chunks
from ..speech.audio_frames import checked_rate
from .fields import Fields

RATE_FIELDS = ("sample_rate", "sampling_rate", "sr")


class Spool:
    """A temporary folder for the audio that has no file of its own. It goes with the last clip that is in it."""

    def __init__(self) -> None:
        self._folder: Path | None = None
        self._numbers = count()

    def new_file(self) -> Path:
        if self._folder is None:
            self._folder = Path(tempfile.mkdtemp(prefix="refzoo-audio-"))
            weakref.finalize(self, shutil.rmtree, self._folder, ignore_errors=True)
        return self._folder / str(next(self._numbers))


class Contents(NamedTuple):
    chunks: int
    samples: int
    checksum: int


class Clip(NamedTuple):
    path: Path
    spool: Spool | None  # Where there is one, the file holds bare float32 samples at 16 kHz.
    chunks: int
    samples: int
    checksum: int

    @property
    def audio(self) -> Audio:
        return np.fromfile(self.path, np.float32) if self.spool else self.path


def read_clip(row: Fields, folder: Path, spool: Spool) -> Clip:
    """Reads the whole clip, so that a damaged one is found before training starts."""
    audio = row["audio"]
    if isinstance(audio, Mapping) and audio.get("array") is None:  # `datasets` stores a file's bytes or its name.
        audio = audio.get("bytes") or audio.get("path")
    if isinstance(audio, str | os.PathLike):
        path = folder / os.path.expanduser(audio)
        return Clip(path, None, *_read_through(path))  # A file knows its rate, so a field for that stays unused.

    with blame("audio"):
        path = spool.new_file()
        if isinstance(audio, bytes):
            encoded = spool.new_file()
            encoded.write_bytes(audio)
            facts = _read_through(encoded, keep_in=path)
            encoded.unlink()
        else:
            facts = _read_through(_with_rate(audio, row), keep_in=path)
    return Clip(path, spool, *facts)


def _with_rate(audio: object, row: Fields) -> Audio:
    rates = {checked_rate(row.number(name, 0, most=np.inf)) for name in RATE_FIELDS if name in row}
    own_rate = None
    if isinstance(audio, Mapping):
        own_rate = next((audio[name] for name in RATE_FIELDS if name in audio), None)
        for name in audio.keys() - {"array", "path", "bytes", *RATE_FIELDS}:
            row.leave(f"the audio's {name}")
        audio = audio["array"]
    elif isinstance(audio, list | tuple) and len(audio) == 2 and isinstance(plain(audio[1]), int | float):
        audio, own_rate = audio
    if own_rate is not None:
        rates.add(checked_rate(own_rate))
    require(len(rates) < 2, f"the row gives two sample rates: {' and '.join(map(str, sorted(rates)))}")
    if isinstance(audio, list):
        audio = _as_array(audio)
    return cast(Audio, (audio, *rates) if rates else audio)


def _as_array(samples: list[object]) -> np.ndarray:
    """JSON and Arrow hold samples as a list. Whole numbers that leave −1 to 1 are 16-bit samples."""
    try:
        array = np.array(samples)
    except ValueError:
        array = np.array(None)
    require(array.dtype.kind in "fi", "a list of samples must hold numbers, and equally many for each channel")
    if array.dtype.kind == "f" or np.abs(array).max() <= 1:
        return array.astype(np.float32)
    require(np.array_equal(array, array.astype(np.int16)), "whole samples must be of 16 bits; give others as floats")
    return array.astype(np.int16)


def _read_through(audio: Audio, keep_in: Path | None = None) -> Contents:
    lengths = []
    checksum = 0
    for _, samples in chunks(audio):
        lengths.append(len(samples))
        checksum += zlib.crc32(samples.tobytes())
        if keep_in:
            with keep_in.open("ab") as file:
                file.write(samples.astype(np.float32).tobytes())
    return Contents(len(lengths), sum(lengths), checksum)
