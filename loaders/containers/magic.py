"""Tells files by their first bytes, whatever they are called."""

from typing import BinaryIO

from refzoo.ops.errors import RefzooError, require

_MISTAKES = {
    b"version https://git-lfs": "this is a Git LFS pointer, not the file itself; run `git lfs pull`",
    b"<": "this is an HTML or XML page, probably an error saved by a failed download; download the file again",
    b"PK\x03\x04": "this is a zip archive or a PyTorch pickle, which refzoo never opens; use safetensors or GGUF",
    b"\x80\x02": "this is a pickle, which refzoo never opens; use safetensors or GGUF",
}


def container_kind(file: BinaryIO) -> str:
    """Gives "GGUF" or "safetensors", or says what the file is instead."""
    start = file.read(64)
    file.seek(0)
    if start.startswith(b"GGUF"):
        return "GGUF"
    if start[8:9] == b"{" and b"\0" in start[:8]:
        return "safetensors"
    refuse_failed_download(start)
    raise RefzooError(f"neither a GGUF nor a safetensors file (it starts with {start[:12]!r}); it may be corrupt")


def refuse_failed_download(start: bytes) -> None:
    require(start, "the file is empty; download it again")
    for prefix, message in _MISTAKES.items():
        require(not start.lstrip().startswith(prefix), message)
