"""What files and arrays of audio share: the limits, and resampling."""

from collections.abc import Iterable, Iterator
from itertools import chain
from numbers import Real

import av
import numpy as np

from refzoo.ops.errors import RefzooError
from refzoo.ops.log_mel import SAMPLE_RATE

MAX_SECONDS = 24 * 3600
TOO_LONG = "the recording is over the limit of 24 hours; split it"
LOWEST_RATE = 1000
HIGHEST_RATE = 1_000_000
FRAME_SAMPLES = 2**16


def checked_rate(rate: object) -> int:
    if isinstance(rate, Real) and LOWEST_RATE <= float(rate) <= HIGHEST_RATE and float(rate).is_integer():
        return int(float(rate))
    raise RefzooError(f"the sample rate {rate!r} is not in Hz, a whole number from {LOWEST_RATE:,} to {HIGHEST_RATE:,}")


def mono_frames(samples: np.ndarray, rate: int) -> Iterator[av.AudioFrame]:
    for start in range(0, len(samples), FRAME_SAMPLES):
        piece = np.ascontiguousarray(samples[start : start + FRAME_SAMPLES], np.float32)
        frame = av.AudioFrame.from_ndarray(piece[None], format="flt", layout="mono")
        frame.sample_rate = rate
        yield frame


def resample(frames: Iterable[av.AudioFrame]) -> Iterator[np.ndarray]:
    """Frames of one format to blocks [n, channels] at 16 kHz. FFmpeg's own downmix has a gain of √2, so is not used."""
    resampler = av.AudioResampler(format="flt", rate=SAMPLE_RATE)
    for frame in chain(frames, [None]):
        for resampled in resampler.resample(frame):
            yield resampled.to_ndarray().reshape(resampled.samples, -1)
