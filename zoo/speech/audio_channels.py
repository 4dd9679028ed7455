"""Mixing channels down to one, without losing a sound that two of them hold with opposite signs."""

from collections.abc import Iterable, Iterator
from itertools import combinations

import numpy as np

SLICES_A_SECOND = 20
SPAN_SECONDS = 10  # judged at once
# Two channels cancel where their sum keeps less than this share of their energy, over this many slices. Microphones
# that stand apart cancel for a vowel or two, so a short stretch has to cancel almost wholly.
CANCELLING = ((0.02, 2), (0.1, 20), (0.25, 80))
QUIET = 1e-4  # a root mean square of -80 dB, about three steps of a 16-bit sample
LEAST_SHARE = 0.05  # of all the channels' energy; a fainter pair is ambience


class Mixer:
    """Averages the channels of one clip. Where two of them cancel, it leaves the later one out, and keeps count."""

    def __init__(self) -> None:
        self.seconds = 0.0
        self.cancelled_seconds = 0.0
        self.first_cancelled: float | None = None

    def mix(self, blocks: Iterable[np.ndarray], rate: int) -> Iterator[np.ndarray]:
        """Float32 blocks [n, channels] to blocks [n], which may have other lengths."""
        for span in _spans(blocks, SPAN_SECONDS * rate):
            # Samples that are not finite pass through, and are refused later.
            with np.errstate(invalid="ignore", over="ignore"):
                mono = self._mix_span(span, rate)
            self.seconds += len(span) / rate
            yield mono

    @property
    def warning(self) -> str:
        if self.first_cancelled is None:
            return ""
        return (
            f"two channels cancel each other for {self.cancelled_seconds:.1f} s, from {self.first_cancelled:.1f} s on, "
            "as when one is inverted; one of them is left out there"
        )

    def _mix_span(self, span: np.ndarray, rate: int) -> np.ndarray:
        mono = span.mean(1)
        if span.shape[1] == 1:
            return mono
        used = _used_channels(span, rate // SLICES_A_SECOND)
        cancelled = np.flatnonzero(~used.all(1))
        if len(cancelled):
            mono[cancelled] = span[cancelled].mean(1, where=used[cancelled])
            self.cancelled_seconds += len(cancelled) / rate
            if self.first_cancelled is None:
                self.first_cancelled = self.seconds + cancelled[0] / rate
        return mono


def _spans(blocks: Iterable[np.ndarray], length: int) -> Iterator[np.ndarray]:
    """The same samples, `length` at a time. The rest joins the last span, since a few samples can cancel by chance."""
    held = []
    count = 0
    for block in blocks:
        held.append(block)
        count += len(block)
        while count >= 2 * length:
            samples = np.concatenate(held)
            yield samples[:length]
            held = [samples[length:]]
            count -= length
    if count:
        yield np.concatenate(held)


def _used_channels(span: np.ndarray, slice_length: int) -> np.ndarray:
    """Booleans [n, channels], which are False where a channel cancels an earlier one."""
    slices = np.array_split(span, max(1, len(span) // slice_length))
    covariance = np.stack([np.cov(each, rowvar=False, bias=True) for each in slices])  # [slices, channels, channels]
    total = np.trace(covariance, axis1=1, axis2=2)
    used = np.ones((len(slices), span.shape[1]), bool)
    for first, second in combinations(range(span.shape[1]), 2):
        apart = covariance[:, first, first] + covariance[:, second, second]
        together = apart + 2 * covariance[:, first, second]
        used[used[:, first] & _cancelling(apart, together, total), second] = False
    return np.repeat(used, [len(each) for each in slices], axis=0)


def _cancelling(apart: np.ndarray, together: np.ndarray, total: np.ndarray) -> np.ndarray:
    """For each slice, whether a pair cancels there, given the energies of the pair, of its sum and of all channels."""
    found = np.zeros(len(apart), bool)
    for share, slices in CANCELLING:
        window = np.ones(min(slices, len(apart)))
        energy, kept, everything = (np.convolve(each, window, "valid") for each in (apart, together, total))
        is_heard = (energy > len(window) * QUIET**2) & (energy > LEAST_SHARE * everything)
        starts = is_heard & (kept < share * energy)
        # A stretch seldom starts on the edge of a slice, so the slice on either side of a window counts too.
        found |= np.convolve(starts, np.ones(len(window) + 2))[1:-1] > 0
    return found
