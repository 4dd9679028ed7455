"""Any audio to mono 16 kHz samples, read as it goes, and cut into the chunks that the model takes."""

import os
import warnings
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain, groupby
from numbers import Real
from pathlib import Path
from typing import Any

import av
import numpy as np
import torch

from refzoo.ops.errors import RefzooError, blame, require
from refzoo.ops.log_mel import MIN_SAMPLES, SAMPLE_RATE

MAX_SECONDS = 24 * 3600
CHUNK = 35 * SAMPLE_RATE
# A chunk ends at the start of the quietest of these blocks. transformers never looks at a 50th.
SEARCH_START, BLOCK, BLOCKS = 30 * SAMPLE_RATE, 1600, 49
GAP_SECONDS = 0.2  # smaller jumps in the timestamps are jitter or a codec's delay
# Before av 19, a title that is not UTF-8 is an error by default. Since then it is not, and the option is gone.
LENIENT_TAGS: dict[str, Any] = {"metadata_errors": "ignore"} if int(av.__version__.split(".")[0]) < 19 else {}
TOO_LONG = "the recording is over the limit of 24 hours; split it"


def is_one_clip(audio: Any) -> bool:
    """A list is several clips, unless it is samples with their rate."""
    return not isinstance(audio, list | tuple) or (len(audio) == 2 and isinstance(audio[1], Real))


def clip_name(audio: Any) -> str:
    return str(audio) if isinstance(audio, str | os.PathLike) else "the audio array"


def read_audio(audio: Any, sample_rate: int | None = None) -> np.ndarray:
    """A file, an array, a tensor or a pair (samples, rate), as mono float32 at 16 kHz."""
    return np.concatenate([samples for _, samples in chunks(audio, sample_rate)])


def read_chunk(audio: Any) -> np.ndarray:
    """For what takes one chunk only: a golden or a plot."""
    pieces = chunks(audio)
    _, samples = next(pieces)
    require(
        next(pieces, None) is None, f"{clip_name(audio)}: the clip is over 35 s, which is one chunk; cut it shorter"
    )
    return samples


def chunks(audio: Any, sample_rate: int | None = None) -> Iterator[tuple[int, np.ndarray]]:
    """Each chunk's first sample and its samples. Every sample is in exactly one."""
    start, held, count = 0, [], 0
    with blame(clip_name(audio)):
        for block in (
            _file_blocks(Path(audio)) if isinstance(audio, str | os.PathLike) else _array_blocks(audio, sample_rate)
        ):
            require(np.abs(block).max(initial=0) < 1e12, "the samples are not finite, or absurdly large")
            held.append(block)
            count += len(block)
            require(start + count <= MAX_SECONDS * SAMPLE_RATE, TOO_LONG)
            while count > CHUNK:
                samples = np.concatenate(held)
                candidates = samples[SEARCH_START : SEARCH_START + BLOCK * BLOCKS].reshape(BLOCKS, BLOCK)
                cut = SEARCH_START + BLOCK * int(np.sqrt(np.square(candidates).mean(1)).argmin())
                yield start, samples[:cut]
                start, held, count = start + cut, [samples[cut:]], count - cut
        require(
            count >= MIN_SAMPLES, f"too short: {count} samples at 16 kHz, and the front end needs {MIN_SAMPLES} (20 ms)"
        )
        yield start, np.concatenate(held)


def _file_blocks(path: Path) -> Iterator[np.ndarray]:
    path = path.expanduser()
    require(
        path.exists() and not path.is_dir(), "this is a folder, not an audio file" if path.exists() else "no such file"
    )
    try:
        # A playlist could otherwise make FFmpeg fetch from the network.
        with av.open(str(path.absolute()), options={"protocol_whitelist": "file"}, **LENIENT_TAGS) as container:
            require(container.streams.audio, "the file has no audio stream")
            require((container.duration or 0) <= MAX_SECONDS * av.time_base, TOO_LONG)
            yield from _resample(_frames(container, path))
    except av.FFmpegError as error:
        raise RefzooError(f"not audio that can be decoded, or damaged ({error.strerror})") from None


def _frames(container: Any, path: Path) -> Iterator[av.AudioFrame]:
    """The first audio stream, with silence in its gaps and for damaged packets, so that later times stay true."""
    stream, origin = container.streams.audio[0], (container.start_time or 0) / av.time_base
    clock, damage = 0.0, None
    for packet in container.demux(stream):
        try:
            frames = packet.decode()
        except av.InvalidDataError as error:
            if not damage:
                warnings.warn(
                    f"{path}: the audio is damaged at {clock:.1f} s; what cannot be decoded is skipped", stacklevel=2
                )
            damage = error
            continue
        for frame in frames:
            if frame.time is not None and (gap := frame.time - origin - clock) > GAP_SECONDS:
                require(clock + gap <= MAX_SECONDS, TOO_LONG)
                yield from _array_frames(np.broadcast_to(np.float32(0), (round(gap * SAMPLE_RATE), 1)), SAMPLE_RATE)
                clock += gap
            clock += frame.samples / frame.sample_rate
            yield frame
    if damage and not clock:
        raise damage
    promised = float(stream.duration * stream.time_base) if stream.duration else 0.0
    if 0 < clock < 0.9 * promised - 0.5:  # some formats only estimate their length
        warnings.warn(
            f"{path}: the audio ends at {clock:.1f} s of {promised:.1f} s; the file may be cut short", stacklevel=2
        )


def _resample(frames: Iterable[av.AudioFrame]) -> Iterator[np.ndarray]:
    """The channels are averaged here: FFmpeg's own downmix has a gain of √2."""
    for _, run in groupby(frames, lambda frame: (frame.sample_rate, frame.format.name, frame.layout.name)):
        resampler = av.AudioResampler(format="flt", rate=SAMPLE_RATE)
        for frame in chain(run, [None]):
            for out in resampler.resample(frame):
                yield out.to_ndarray().reshape(out.samples, -1).mean(1)


def _array_blocks(audio: Any, rate: Any) -> Iterator[np.ndarray]:
    if isinstance(audio, Mapping) and "array" in audio:  # a row of a Hugging Face data set
        audio, rate = audio["array"], audio.get("sampling_rate", rate)
    elif isinstance(audio, list | tuple) and len(audio) == 2:
        audio, rate = audio
        require(not isinstance(audio, str | os.PathLike), f"{audio} knows its own sample rate; give the name alone")
    if isinstance(audio, torch.Tensor):
        audio = (audio.detach().float() if audio.is_floating_point() else audio).cpu().numpy()
    require(isinstance(audio, np.ndarray), f"audio is a file name, an array or a tensor, not {type(audio).__name__}")
    rate = SAMPLE_RATE if rate is None else rate
    require(
        isinstance(rate, Real) and 1000 <= float(rate) <= 1e6 and rate % 1 == 0,
        f"the sample rate {rate!r} is not in Hz",
    )
    require(
        audio.dtype.kind == "f" or audio.dtype in (np.int16, np.int32),
        f"samples must be float, int16 or int32, not {audio.dtype}",
    )
    is_sound = audio.ndim == 1 or (audio.ndim == 2 and min(audio.shape) <= 16)
    require(
        is_sound, f"samples must be [n], [channels, n] or [n, channels], not {list(audio.shape)}; give clips as a list"
    )
    columns = audio[:, None] if audio.ndim == 1 else audio.T if len(audio) < audio.shape[1] else audio
    require(len(columns) <= MAX_SECONDS * rate, TOO_LONG)
    if columns.shape[1] > 2:
        warnings.warn(
            f"the array is taken as {columns.shape[1]} channels of one clip; give several clips as a list", stacklevel=2
        )
    if audio.dtype == np.int32 and 0 < np.abs(audio).max(initial=0) <= 2**15:
        raise RefzooError(
            "int32 samples should reach towards 2³¹, and these look like 16-bit ones; convert them to int16"
        )
    return _resample(_array_frames(columns, int(rate)))


def _array_frames(columns: np.ndarray, rate: int) -> Iterator[av.AudioFrame]:
    full_scale = np.float32(1 if columns.dtype.kind == "f" else 2 ** (8 * columns.itemsize - 1))
    for start in range(0, len(columns) if columns.size else 0, 2**16):
        mono = columns[start : start + 2**16].astype(np.float32).mean(1) / full_scale
        frame = av.AudioFrame.from_ndarray(mono[None], format="flt", layout="mono")
        frame.sample_rate = rate
        yield frame
