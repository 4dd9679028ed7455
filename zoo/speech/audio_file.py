"""The sound in an audio or a video file. Whatever of it is not used is named in a warning."""

import warnings
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import Any

import av
import numpy as np
from av.container import InputContainer

from refzoo.ops.errors import RefzooError, require
from refzoo.ops.log_mel import SAMPLE_RATE

from .audio_channels import Mixer
from .audio_frames import MAX_SECONDS, TOO_LONG, checked_rate, mono_frames, resample
from .audio_headers import check_header

GAP_SECONDS = 0.2  # Smaller jumps in the timestamps are jitter or a codec's delay.
FLAC_GAP_SECONDS = 0.01  # FLAC counts every sample, so any gap is a lost frame.
# The formats that state their length, and by how many seconds a whole file may fall short of it.
STATED_LENGTHS = dict.fromkeys(("flac", "aiff", "au", "wv"), 0.02) | dict.fromkeys(("wav", "mov", "ogg", "asf"), 0.3)
# These formats are read only as far as their header says, though more may follow.
STOP_EARLY = ("aiff", "caf", "w64", "mov", "flv", "asf")
# Before av 19, a title that is not UTF-8 is an error by default. Since then it is not, and the option is gone.
LENIENT_TAGS: dict[str, Any] = {"metadata_errors": "ignore"} if int(av.__version__.split(".")[0]) < 19 else {}


def file_blocks(path: Path, mixer: Mixer) -> Iterator[np.ndarray]:
    """Mono samples at 16 kHz."""
    path = path.expanduser()
    require(path.exists(), "no such file")
    require(not path.is_dir(), "this is a folder, not an audio file")
    header = check_header(path)
    options = {"protocol_whitelist": "file"}  # A playlist could otherwise make FFmpeg fetch from the network.
    if header.read_to_the_end:
        options["ignore_length"] = "1"
    try:
        with av.open(str(path.absolute()), mode="r", options=options, **LENIENT_TAGS) as container:
            require(container.streams.audio, "the file has no audio stream")
            require((container.duration or 0) <= MAX_SECONDS * av.time_base, TOO_LONG)
            track = Track(container, path)
            for _, run in groupby(track.frames(), _frame_format):
                yield from mixer.mix(resample(run), SAMPLE_RATE)
            warning = header.warning or track.cut_short() or track.unread_rest()
    except av.FFmpegError as error:
        raise RefzooError(f"not audio that can be decoded, or damaged ({error.strerror})") from None
    if warning:
        track.warn(warning)


def _frame_format(frame: av.AudioFrame) -> tuple[int, str, str]:
    return frame.sample_rate, frame.format.name, frame.layout.name


class Track:
    """A file's first audio stream, and how far it has been read."""

    def __init__(self, container: InputContainer, path: Path) -> None:
        self.container = container
        self.path = path
        self.stream = container.streams.audio[0]
        self.format = container.format.name.split(",")[0]
        self.origin = (container.start_time or 0) / av.time_base
        self.lead = 0.0  # seconds of the file before its sound starts
        self.clock = 0.0  # seconds given out
        self.last_time = 0.0  # where the last packet of any stream ended
        self.last_byte = 0
        self.damage: av.FFmpegError | None = None
        self.told_of_damage = False

    def warn(self, message: str) -> None:
        warnings.warn(f"{self.path}: {message}", stacklevel=2)

    def frames(self) -> Iterator[av.AudioFrame]:
        """The frames, with silence in the gaps between them, so that later times stay true."""
        tracks = len(self.container.streams.audio)
        if tracks > 1:
            self.warn(f"the file has {tracks} audio tracks, and only the first is used")
        for packet in self.container.demux():
            self._note_progress(packet)
            if packet.stream.index != self.stream.index:
                continue
            for frame in self._decode(packet):
                rate = checked_rate(frame.sample_rate)
                yield from self._silence_before(frame)
                self.clock += frame.samples / rate
                yield frame
        if self.damage and not self.clock:
            raise self.damage

    def cut_short(self) -> str:
        if self.stream.duration and self.stream.time_base:
            promised = self.lead + float(self.stream.duration * self.stream.time_base)
            is_short = self.clock < promised - self._slack(promised)
        else:
            # Only the whole file has a length, and its pictures may outlast its sound.
            promised = (self.container.duration or 0) / av.time_base
            slack = 0.3 if len(self.container.streams) == 1 else 1.0
            is_short = max(self.clock, self.last_time) < promised - slack
        if self.clock and is_short:
            return f"the audio ends at {self.clock:.1f} s of {promised:.1f} s; the file may be cut short"
        return ""

    def unread_rest(self) -> str:
        """Tags and an index may follow the sound, but they are small beside it."""
        size = self.path.stat().st_size
        rest = size - self.last_byte
        is_all_sound = len(self.container.streams) == 1
        if self.format in STOP_EARLY and is_all_sound and self.last_byte and rest > max(2**15, size / 3):
            return f"{rest:,} bytes follow the end of the audio at {self.clock:.1f} s, and are not used"
        return ""

    def _slack(self, promised: float) -> float:
        # An MP3 starts late only if it has the header that gives the encoder's delay, and with it the length.
        if self.format == "mp3" and self.stream.start_time:
            return 0.25
        return STATED_LENGTHS.get(self.format, 0.1 * promised + 0.5)  # The others' lengths are estimates.

    def _note_progress(self, packet: av.Packet) -> None:
        if packet.pts is not None and packet.time_base:
            self.last_time = max(self.last_time, float((packet.pts + (packet.duration or 0)) * packet.time_base))
        if packet.pos is not None:
            self.last_byte = max(self.last_byte, packet.pos + packet.size)

    def _decode(self, packet: av.Packet) -> list[av.AudioFrame]:
        # The last packet of a WAV of unknown length is always marked.
        if packet.is_corrupt and self.format != "wav":
            self._tell_of_damage(f"the audio is damaged at {self.clock:.1f} s, or cut short there")
        try:
            return self.stream.decode(packet)
        except av.FFmpegError as error:
            self.damage = error
            self._tell_of_damage(f"the audio is damaged at {self.clock:.1f} s; what cannot be decoded is skipped")
            return []

    def _silence_before(self, frame: av.AudioFrame) -> Iterator[av.AudioFrame]:
        gap = 0.0 if frame.time is None else frame.time - self.origin - self.clock
        if gap <= (FLAC_GAP_SECONDS if self.format == "flac" else GAP_SECONDS):
            return
        require(self.clock + gap <= MAX_SECONDS, TOO_LONG)
        if self.clock:
            self._tell_of_damage(f"the audio is paused or damaged at {self.clock:.1f} s; silence fills {gap:.1f} s")
        else:
            self.lead = gap
        self.clock += gap
        yield from mono_frames(np.broadcast_to(np.float32(0), round(gap * SAMPLE_RATE)), SAMPLE_RATE)

    def _tell_of_damage(self, message: str) -> None:
        """A damaged file can have thousands of bad packets, and the first stands for all."""
        if not self.told_of_damage:
            self.warn(message)
        self.told_of_damage = True
