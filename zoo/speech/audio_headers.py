"""What FFmpeg passes over in silence: a header that does not fit the file's length, and an Ogg file with no end."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, Literal, NamedTuple

ByteOrder = Literal["little", "big"]
WAV_ORDERS: dict[bytes, ByteOrder] = {b"RIFF": "little", b"RF64": "little", b"BW64": "little", b"RIFX": "big"}
CHUNK_NAME = re.compile(rb"\w[\w ]{3}")
TAGS = (b"LIST", b"id3 ", b"ID3", b"TAG", b"APETAGEX")
MAX_CHUNKS = 1000
LEAST_SECONDS = 0.01  # Less than this is padding or rounding.
LONGEST_OGG_PAGE = 27 + 255 + 255 * 255


class Finding(NamedTuple):
    warning: str = ""
    read_to_the_end: bool = False  # The samples go on past the length in the header.


class RiffChunk(NamedTuple):
    name: bytes
    start: int  # of its contents
    length: int

    @property
    def end(self) -> int:
        return self.start + self.length + self.length % 2


def check_header(path: Path) -> Finding:
    if not path.is_file():  # A pipe can be read only once.
        return Finding()
    with path.open("rb") as file:
        head = file.read(12)
        size = file.seek(0, os.SEEK_END)
        if head[:4] in WAV_ORDERS and head[8:] == b"WAVE":
            return _check_wav(file, size, WAV_ORDERS[head[:4]])
        if head.startswith(b"RIFF") and head[8:] == b"AVI ":
            length = int.from_bytes(head[4:8], "little")
            if size < length and not _is_placeholder(length):
                return Finding(f"the header gives {length:,} bytes, and there are {size:,}; the file may be cut short")
        if head.startswith(b"OggS") and not _ogg_has_an_end(file, size):
            return Finding("the audio has no last page; the file may be cut short")
    return Finding()


def _check_wav(file: BinaryIO, size: int, order: ByteOrder) -> Finding:
    chunks = {}
    for chunk in _riff_chunks(file, 12, order):
        chunks[chunk.name] = chunk
        if chunk.name == b"data":
            break
    if b"fmt " not in chunks or b"data" not in chunks:
        return Finding()
    bytes_a_second = max(1, int.from_bytes(_read(file, chunks[b"fmt "].start + 8, 4), order))
    data = chunks[b"data"]
    if b"ds64" in chunks:
        data = data._replace(length=int.from_bytes(_read(file, chunks[b"ds64"].start + 8, 8), order))
    promised = data.length / bytes_a_second
    held = (size - data.start) / bytes_a_second

    if held < promised - LEAST_SECONDS and not _is_placeholder(data.length):
        return Finding(f"the audio ends at {held:.1f} s of {promised:.1f} s; the file may be cut short")
    if held < promised + LEAST_SECONDS:
        return Finding()
    # Some writers leave out the byte that pads an odd length.
    if any(_is_metadata(file, start, size, order) for start in (data.end, data.start + data.length)):
        if any(chunk.name == b"data" or chunk.name in WAV_ORDERS for chunk in _riff_chunks(file, data.end, order)):
            return Finding("the file holds several recordings, one after another, and only one is used")
        return Finding()
    if _is_placeholder(data.length):
        return Finding(read_to_the_end=True)
    if size - data.end <= 2**16 and not any(_read(file, data.end, 2**16)):
        return Finding()
    warning = f"the header gives {promised:.1f} s, but the file holds {held:.1f} s; all of it is read as sound"
    return Finding(warning, read_to_the_end=True)


def _is_placeholder(length: int) -> bool:
    """A program that writes to a pipe cannot know the length, and gives zero, or about 2 or 4 GiB."""
    return length == 0 or any(abs(length - limit) <= 2**16 for limit in (2**31, 2**32))


def _is_metadata(file: BinaryIO, start: int, size: int, order: ByteOrder) -> bool:
    chunk = next(_riff_chunks(file, start, order), None)
    is_chunk = chunk is not None and (chunk.start + chunk.length <= size or chunk.name in WAV_ORDERS)
    return is_chunk or _read(file, start, 8).startswith(TAGS)


def _riff_chunks(file: BinaryIO, start: int, order: ByteOrder) -> Iterator[RiffChunk]:
    for _ in range(MAX_CHUNKS):
        header = _read(file, start, 8)
        if len(header) < 8 or not CHUNK_NAME.match(header):
            return
        chunk = RiffChunk(header[:4], start + 8, int.from_bytes(header[4:], order))
        yield chunk
        start = chunk.end


def _ogg_has_an_end(file: BinaryIO, size: int) -> bool:
    """Whether the last page is whole, and has the flag that ends a stream."""
    tail = _read(file, max(0, size - LONGEST_OGG_PAGE), LONGEST_OGG_PAGE)
    page = tail[tail.rfind(b"OggS\0") :]
    if len(page) < 27:
        return False
    flags = page[5]
    segments = page[26]
    length = 27 + segments + sum(page[27 : 27 + segments])
    return bool(flags & 4) and len(page) >= length


def _read(file: BinaryIO, start: int, count: int) -> bytes:
    file.seek(min(start, file.seek(0, os.SEEK_END)))
    return file.read(count)
