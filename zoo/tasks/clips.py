"""A speech row's audio. It stays on disk and is read again for each batch, so that data need not fit in memory."""

import os
import shutil
import tempfile
import weakref
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple, cast
from uuid import uuid4

import numpy as np

from refzoo.data.fields import Fields
from refzoo.loaders.plain_numbers import plain
from refzoo.ops.errors import blame, require
from refzoo.ops.log_mel import SAMPLE_RATE
from refzoo.speech.audio import Audio, chunks
from refzoo.speech.audio_file import checked_rate

RATE_FIELDS = ("sample_rate", "sampling_rate", "sr")
START_FIELDS = ("offset", "start", "start_time", "begin_time")
END_FIELDS = ("end", "end_time")
SLACK_SECONDS = 0.1  # Manifests round their times, and encoders pad a clip.


class Spool:
    """A temporary folder for audio that has no file of its own. It is deleted when its last clip is."""

    def __init__(self) -> None:
        self.folder = Path(tempfile.mkdtemp(prefix="refzoo-audio-"))
        weakref.finalize(self, shutil.rmtree, self.folder, ignore_errors=True)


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
        return _read_through(path, path)  # A file knows its rate, so a field for that stays unused.

    path = spool.folder / uuid4().hex
    with blame("audio"):
        if not isinstance(audio, bytes):
            return _read_through(_with_rate(audio, row), path, spool)
        encoded = spool.folder / "encoded"
        encoded.write_bytes(audio)
        return _read_through(encoded, path, spool)


def require_whole(clip: Clip, row: Fields) -> None:
    """A manifest may name a part of a recording. Such a row is taken only where the clip is already cut to it."""
    start = next((row.number(name, 0) for name in START_FIELDS if name in row), 0)
    lengths = [row.number(name, 0) - start for name in END_FIELDS if name in row]
    lengths += [row.number("duration", 0)] if "duration" in row else []
    seconds = clip.samples / SAMPLE_RATE
    is_whole = all(abs(length - seconds) < SLACK_SECONDS for length in lengths) if lengths else start == 0
    names = ", ".join(name for name in (*START_FIELDS, *END_FIELDS, "duration") if name in row)
    advice = "cut the clip to that part, or leave such a field out with --column NAME="
    require(is_whole, f"by its {names}, the row is not of the whole clip, which lasts {seconds:.2f} s; {advice}")


def _with_rate(audio: object, row: Fields) -> Audio:
    rates = {checked_rate(row.number(name, 0)) for name in RATE_FIELDS if name in row}
    if isinstance(audio, Mapping):
        rates |= {checked_rate(audio[name]) for name in RATE_FIELDS if audio.get(name) is not None}
        audio = audio["array"]
    elif isinstance(audio, list | tuple) and len(audio) == 2 and isinstance(plain(audio[1]), int | float):
        rates.add(checked_rate(audio[1]))
        audio = audio[0]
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


def _read_through(audio: Audio, path: Path, spool: Spool | None = None) -> Clip:
    """With a spool, it also stores the samples at `path`."""
    lengths = []
    checksum = 0
    for _, samples in chunks(audio):
        lengths.append(len(samples))
        checksum += zlib.crc32(samples.tobytes())
        if spool:
            with path.open("ab") as file:
                file.write(samples.astype(np.float32).tobytes())
    return Clip(path, spool, len(lengths), sum(lengths), checksum)
