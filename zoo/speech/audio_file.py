"""Decoding and resampling, by FFmpeg. A file that is damaged or cut short is refused."""

from collections.abc import Iterable, Iterator
from itertools import chain, groupby
from numbers import Real
from pathlib import Path
from typing import Any

import av
import numpy as np
from av.container import InputContainer
from av.stream import Disposition

from refzoo.ops.errors import RefzooError, require
from refzoo.ops.log_mel import SAMPLE_RATE

MAX_SECONDS = 24 * 3600
TOO_LONG = "the recording is over the limit of 24 hours; split it"
LOWEST_RATE = 1000
HIGHEST_RATE = 1_000_000
FRAME_SAMPLES = 2**16
GAP_SECONDS = 0.2  # Smaller jumps in the timestamps are jitter or a codec's delay.
FLAC_GAP_SECONDS = 0.01  # FLAC counts every sample, so any gap is a lost frame.
# The formats that state their length, and by how many seconds a whole file may fall short of it.
STATED_LENGTHS = dict.fromkeys(("flac", "aiff", "au", "wv"), 0.02)
STATED_LENGTHS |= dict.fromkeys(("mov", "asf", "mp3", "matroska", "flv", "caf", "w64"), 0.3)
# These formats are read only as far as their header says, though more may follow.
STOP_EARLY = ("wav", "aiff", "caf", "w64", "mov", "flv", "asf")
# In these formats a recording can pause. A gap in time is damage only if more bytes than a header's were skipped.
CAN_PAUSE = ("matroska", "mov")
HEADER_BYTES = 64
LONGEST_OGG_PAGE = 27 + 255 + 255 * 255
REPAIR = "get a whole copy, or keep what can be read with `ffmpeg -i FILE repaired.flac`"
# Before av 19, a title that is not UTF-8 is an error by default. Since then it is not, and the option is gone.
LENIENT_TAGS: dict[str, Any] = {"metadata_errors": "ignore"} if int(av.__version__.split(".")[0]) < 19 else {}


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


def file_blocks(path: Path) -> Iterator[np.ndarray]:
    """Samples [n, channels] at 16 kHz."""
    require(path.exists(), "no such file")
    options = {"protocol_whitelist": "file"}  # A playlist could otherwise make FFmpeg fetch from the network.
    try:
        with av.open(str(path.absolute()), mode="r", options=options, **LENIENT_TAGS) as container:
            require(container.streams.audio, "the file has no audio stream")
            require((container.duration or 0) <= MAX_SECONDS * av.time_base, TOO_LONG)
            require(not (path.is_file() and _lacks_bytes(path)), f"the file is cut short; {REPAIR}")
            track = Track(container)
            for _, run in groupby(track.frames(), lambda frame: (frame.rate, frame.format.name, frame.layout.name)):
                yield from resample(run)
            track.require_stated_length()
            track.require_no_rest(path.stat().st_size)
    except av.FFmpegError as error:
        raise RefzooError(f"not audio that can be decoded, or damaged ({error.strerror})") from None


def _lacks_bytes(path: Path) -> bool:
    """FFmpeg gives a WAV, an AVI and an Ogg file the duration of what is left of it, so that shows no cut."""
    size = path.stat().st_size
    with path.open("rb") as file:
        head = file.read(8)
        file.seek(max(0, size - LONGEST_OGG_PAGE))
        tail = file.read()
    if head.startswith(b"OggS"):
        page = tail[tail.rfind(b"OggS") :]
        return len(page) < 27 or len(page) < 27 + page[26] + sum(page[27 : 27 + page[26]])
    stated = int.from_bytes(head[4:], "little")
    # A program that writes to a pipe cannot know the length, and gives about 2 or 4 GiB.
    is_unknown = any(abs(stated - limit) <= 2**16 for limit in (2**31, 2**32))
    return head.startswith(b"RIFF") and size < stated and not is_unknown


class Track:
    """The audio stream that a player would choose, and how far it has been read."""

    def __init__(self, container: InputContainer) -> None:
        self.container = container
        streams = container.streams.audio
        self.stream = next((stream for stream in streams if stream.disposition & Disposition.default), streams[0])
        self.format = container.format.name.split(",")[0]
        self.origin = (container.start_time or 0) / av.time_base
        self.lead = 0.0  # seconds of the file before its sound starts
        self.clock = 0.0  # seconds given out
        self.last_time = 0.0  # where the last packet of any stream ended
        self.last_byte = 0
        self.has_skipped = False  # bytes, since the last frame

    def frames(self) -> Iterator[av.AudioFrame]:
        """A tag before or after the sound may fail to decode. Within the sound, that is damage."""
        failure = None
        for packet in self.container.demux():
            self._note_progress(packet)
            if packet.stream.index != self.stream.index:
                continue
            # The last packet of a WAV of unknown length is always marked.
            self._require_intact(not packet.is_corrupt or self.format == "wav")
            try:
                frames = self.stream.decode(packet)
            except av.FFmpegError as error:
                failure = error
                continue
            for frame in frames:
                self._require_intact(not (failure and self.clock))
                failure = None
                rate = checked_rate(frame.sample_rate)
                yield from self._silence_before(frame)
                self.has_skipped = False
                self.clock += frame.samples / rate
                yield frame
        if failure and not self.clock:
            raise failure

    def require_stated_length(self) -> None:
        # An MP3 starts late only if it has the header that gives the encoder's delay, and with it the length.
        if self.format not in STATED_LENGTHS or (self.format == "mp3" and not self.stream.start_time):
            return
        if self.stream.duration and self.stream.time_base:
            stated = self.lead + float(self.stream.duration * self.stream.time_base)
            is_whole = self.clock >= stated - STATED_LENGTHS[self.format]
        else:
            # Only the whole file has a length, and its pictures may outlast its sound.
            stated = (self.container.duration or 0) / av.time_base
            slack = 0.3 if len(self.container.streams) == 1 else 1.0
            is_whole = max(self.clock, self.last_time) >= stated - slack
        require(is_whole, f"the audio is cut short at {self.clock:.1f} s of {stated:.1f} s; {REPAIR}")

    def require_no_rest(self, size: int) -> None:
        """Tags and an index may follow the sound, but they are small beside it."""
        rest = size - self.last_byte
        is_all_sound = len(self.container.streams) == 1
        if self.format in STOP_EARLY and is_all_sound and self.last_byte and rest > max(2**15, size / 3):
            cause = f"its header ends the audio at {self.clock:.1f} s, and {rest:,} more bytes follow"
            raise RefzooError(f"{cause}; split files that were joined, or export the recording again")

    def _require_intact(self, condition: bool) -> None:
        require(condition, f"the audio is damaged, interrupted or cut short at {self.clock:.1f} s; {REPAIR}")

    def _note_progress(self, packet: av.Packet) -> None:
        if packet.pts is not None and packet.time_base:
            self.last_time = max(self.last_time, float((packet.pts + (packet.duration or 0)) * packet.time_base))
        if packet.pos is not None:
            self.has_skipped |= packet.pos > self.last_byte + HEADER_BYTES
            self.last_byte = max(self.last_byte, packet.pos + packet.size)

    def _silence_before(self, frame: av.AudioFrame) -> Iterator[av.AudioFrame]:
        """Silence fills a pause, and the time before a film's sound starts, so that later times stay true."""
        gap = 0.0 if frame.time is None else frame.time - self.origin - self.clock
        if gap <= (FLAC_GAP_SECONDS if self.format == "flac" else GAP_SECONDS):
            return
        require(self.clock + gap <= MAX_SECONDS, TOO_LONG)
        if self.clock:
            self._require_intact(self.format in CAN_PAUSE and not self.has_skipped)
        else:
            self.lead = gap
        self.clock += gap
        yield from mono_frames(np.broadcast_to(np.float32(0), round(gap * SAMPLE_RATE)), SAMPLE_RATE)
