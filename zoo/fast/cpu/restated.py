"""The source files whose code the fused step restates, each with a digest of the text that it was written against.

After an edit to one of them the fused step gives way to the modules, and a test fails. Bring `fusion.py` and
`fusions/` in line with the edit, and only then put the digest that the test shows here,
or in the family's file in `fusions/`.
"""

import hashlib
import sys
from pathlib import Path

from .patches import patched_name

# Every fused model goes through these.
SHARED = {
    "refzoo.ops.attention": "c894caf5c01c8aa1",
    "refzoo.ops.cache": "647b16de871134d1",
    "refzoo.ops.devices": "6c6df67c42d9de01",
    "refzoo.ops.placement": "722d8b0efc69f414",
    "refzoo.ops.states": "bf5b068dba8a8246",
}
DIGESTS = {
    **SHARED,
    "refzoo.models.decoder": "69ffd8f0c5f70067",
    "refzoo.models.parts": "2466142f4dee517b",
    "refzoo.ops.feed_forward": "02b866cdca738094",
    "refzoo.ops.norms": "07dce0f6be8d3cb3",
    "refzoo.ops.rope": "f83d765d0b7ca19f",
}


def _source_of(module_name: str) -> str:
    """Empty where there is none to read."""
    path = Path(sys.modules[module_name].__file__ or "")
    return path.read_text(encoding="utf-8") if path.suffix == ".py" and path.is_file() else ""


def digest_of(module_name: str) -> str:
    return hashlib.sha256(_source_of(module_name).encode()).hexdigest()[:16]


def sources_of(kind: type) -> set[str]:
    """The files of ours whose code runs with the class `kind`."""
    homes = {base.__module__ for base in kind.__mro__ if base.__module__.startswith("refzoo.")}
    return homes | SHARED.keys()


def change_in(module_name: str) -> str | None:
    """How the code of a file differs from the code that was restated, on disk or as it is loaded."""
    if digest_of(module_name) != DIGESTS.get(module_name):
        return "which has been edited"
    patched = patched_name(sys.modules[module_name], _source_of(module_name))
    return patched and f"in which {patched} has been replaced"
