"""Any audio to mono 16 kHz samples, read as it goes, and cut into the chunks that the model takes."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from numbers import Real
from pathlib import Path

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from torch import Tensor

from refzoo.ops.errors import RefzooError, blame, require
from refzoo.ops.log_mel import MIN_SAMPLES, SAMPLE_RATE

from .audio_file import FRAME_SAMPLES, MAX_SECONDS, TOO_LONG, checked_rate, file_blocks, mono_frames, resample

Samples = np.ndarray | Tensor
Rate = float | np.integer | np.floating
# A file; samples; samples with their rate; or a row of a Hugging Face data set, with "array" and "sampling_rate".
Audio = str | os.PathLike[str] | Samples | tuple[Samples, Rate] | Mapping[str, object]

CHUNK = 35 * SAMPLE_RATE
# A chunk ends at the start of the quietest of these blocks. transformers never looks at a 50th.
SEARCH_START = 30 * SAMPLE_RATE
BLOCK = 1600
BLOCKS = 49
MAX_CHANNELS = 16
CANCELLED = 0.01  # Channels cancel if their mean keeps less than this share of their energy, over the whole clip.
QUIET = 1e-4  # a root mean square of -80 dB, about three steps of a 16-bit sample
HISS = 3e-3  # a root mean square of -50 dB
MOMENT = 160  # samples, which are 10 ms
SIDE_BLOCKS = 20  # A block is compared with the 2 s on each side of it.


def is_one_clip(audio: Audio | Sequence[Audio]) -> bool:
    """A list is several clips, unless it is samples with their rate."""
    return not isinstance(audio, list | tuple) or (len(audio) == 2 and isinstance(audio[1], Real))


def clip_name(audio: Audio) -> str:
    return str(audio) if isinstance(audio, str | os.PathLike) else "the audio array"


def read_audio(audio: Audio, sample_rate: Rate | None = None) -> np.ndarray:
    """A file, an array, a tensor or a pair (samples, rate), as mono float32 at 16 kHz."""
    return np.concatenate([samples for _, samples in chunks(audio, sample_rate)])


def read_chunk(audio: Audio) -> np.ndarray:
    """For what takes one chunk only: a golden or a plot."""
    pieces = chunks(audio)
    _, samples = next(pieces)
    is_whole = next(pieces, None) is None
    require(is_whole, f"{clip_name(audio)}: the clip is over 35 s, which is one chunk; cut it shorter")
    return samples


def chunks(audio: Audio, sample_rate: Rate | None = None) -> Iterator[tuple[int, np.ndarray]]:
    """Each chunk's first sample and its samples. Every sample is in exactly one."""
    start = 0
    held = np.zeros(0, np.float32)
    with blame(clip_name(audio)):
        for block in _blocks(audio, sample_rate):
            require(np.abs(block).max(initial=0) < 1e12, "the samples are not finite, or absurdly large")
            held = np.concatenate((held, block))
            require(start + len(held) <= MAX_SECONDS * SAMPLE_RATE, TOO_LONG)
            while len(held) > CHUNK:
                cut = _quietest_place(held)
                yield start, held[:cut]
                start += cut
                held = held[cut:]
        require(len(held) >= MIN_SAMPLES, f"too short: {len(held)} samples at 16 kHz, and {MIN_SAMPLES} are needed")
        yield start, held


def is_silent(samples: np.ndarray) -> bool:
    """Whether there is nothing to hear but clicks and a faint hiss. Speech, however faint, rises and falls."""
    # A block's level is the median over its moments, and a click fills too few of them to move that.
    count = len(samples) // MOMENT
    moments = samples[: count * MOMENT].reshape(count, MOMENT).std(1)
    levels = np.array([np.median(block) for block in np.array_split(moments, max(1, len(samples) // BLOCK))])
    if levels.max() >= HISS:
        return False
    # A hiss that starts or stops is still level with one of its sides. A syllable stands out from both.
    sides = sliding_window_view(np.pad(levels, SIDE_BLOCKS, mode="reflect"), SIDE_BLOCKS + 1)
    usual = np.median(sides, axis=1)
    before = usual[:-SIDE_BLOCKS]
    after = usual[SIDE_BLOCKS:]
    stands_out = levels >= 1.5 * np.maximum(before, after)
    return not np.any(stands_out & (levels >= QUIET))


def _quietest_place(samples: np.ndarray) -> int:
    candidates = samples[SEARCH_START : SEARCH_START + BLOCK * BLOCKS].reshape(BLOCKS, BLOCK)
    levels = np.sqrt(np.square(candidates).mean(1))
    return SEARCH_START + BLOCK * int(levels.argmin())


def _blocks(audio: Audio, sample_rate: Rate | None) -> Iterator[np.ndarray]:
    """Mono samples at 16 kHz."""
    if not isinstance(audio, str | os.PathLike):
        samples, rate = _samples_and_rate(audio, sample_rate)
        yield from _array_blocks(_as_columns(samples), rate)
        return
    # A file is decoded twice, so that a damaged one is refused before any of it is transcribed.
    path = Path(audio).expanduser()
    read = partial(file_blocks, path) if path.is_file() else list(file_blocks(path)).copy  # A pipe can be read once.
    channel = _channel_to_keep(read())
    for block in read():
        yield _mono(block, channel)


@np.errstate(invalid="ignore", over="ignore")  # Samples that are not finite pass through, and are refused later.
def _channel_to_keep(blocks: Iterable[np.ndarray]) -> int | None:
    """The loudest, if the channels of the blocks [n, channels] cancel, as when one is inverted."""
    of_mean = 0.0
    of_channels = 0.0
    energies: Counter[int] = Counter()
    for block in blocks:
        each = block.var(0) * len(block)
        of_mean += float(block.mean(1).var()) * len(block)
        of_channels += float(each.mean())
        energies.update(dict(enumerate(each)))
    return max(energies, key=energies.__getitem__) if of_mean < CANCELLED * of_channels else None


@np.errstate(invalid="ignore", over="ignore")
def _mono(block: np.ndarray, channel: int | None) -> np.ndarray:
    """A file may have fewer channels for a stretch."""
    return block.mean(1) if channel is None or channel >= block.shape[1] else block[:, channel]


def _samples_and_rate(audio: object, rate: object) -> tuple[np.ndarray, int]:
    """`rate` is for samples that come without one."""
    if isinstance(audio, Mapping) and "array" in audio:
        rate = audio.get("sampling_rate", rate)
        audio = audio["array"]
    elif isinstance(audio, list | tuple) and len(audio) == 2:
        audio, rate = audio
    if isinstance(audio, Tensor):
        tensor = audio.detach().float() if audio.is_floating_point() else audio
        audio = tensor.cpu().numpy()
    if not isinstance(audio, np.ndarray):
        raise RefzooError(f"audio is a file name alone, or samples in an array or a tensor, not {type(audio).__name__}")
    return audio, SAMPLE_RATE if rate is None else checked_rate(rate)


def _as_columns(samples: np.ndarray) -> np.ndarray:
    """The samples as [n, channels]."""
    has_scale = samples.dtype.kind == "f" or samples.dtype in (np.int16, np.int32)
    require(has_scale, f"samples must be int16, int32 or floats from -1 to 1, not {samples.dtype}")
    is_one = samples.ndim == 1 or (samples.ndim == 2 and min(samples.shape) <= MAX_CHANNELS)
    require(is_one, f"samples must be [n] or [n, channels], not {list(samples.shape)}; give clips as a list")
    if samples.ndim == 1:
        return samples[:, None]
    if len(samples) >= samples.shape[1]:
        return samples
    cause = f"samples {list(samples.shape)} could be several clips, or the channels of one"
    require(len(samples) <= 2, f"{cause}; give clips as a list, and channels as [n, channels]")
    return samples.T


def _array_blocks(columns: np.ndarray, rate: int) -> Iterator[np.ndarray]:
    length = len(columns)
    require(length <= MAX_SECONDS * rate, TOO_LONG)
    if columns.dtype == np.int32 and 0 < np.abs(columns).max(initial=0) <= 2**15:
        raise RefzooError(
            "int32 samples should reach towards 2³¹, and these look like 16-bit ones; convert them to int16"
        )
    if not columns.size:
        return
    full_scale = np.float32(1 if columns.dtype.kind == "f" else 2 ** (8 * columns.itemsize - 1))
    pieces = [columns[start : start + FRAME_SAMPLES] for start in range(0, length, FRAME_SAMPLES)]
    channel = _channel_to_keep(piece.astype(np.float32) for piece in pieces)
    mixed = (_mono(piece.astype(np.float32) / full_scale, channel) for piece in pieces)
    frames = (frame for mono in mixed for frame in mono_frames(mono, rate))
    for block in resample(frames):
        yield block[:, 0]
