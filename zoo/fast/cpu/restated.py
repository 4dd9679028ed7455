"""The source files whose code the fused step restates, each with a digest of the text that it was written against.

After an edit to one of them the fused step gives way to the modules, and a test fails. Bring `fusion.py` and
`fusions/` in line with the edit, and only then put the new digest here, or in the family's file in `fusions/`.
"""

import hashlib
import sys
from pathlib import Path

# Every fused model goes through these.
SHARED = {
    "refzoo.ops.attention": "0474b06d0539fd30",
    "refzoo.ops.cache": "26f28c1bb9df7840",
    "refzoo.ops.placement": "9301f07737448afa",
    "refzoo.ops.states": "bf5b068dba8a8246",
}
DIGESTS = {
    **SHARED,
    "refzoo.models.decoder": "2b7b17aebbb0b062",
    "refzoo.models.parts": "0d274ed2c77eb9ec",
    "refzoo.ops.feed_forward": "02b866cdca738094",
    "refzoo.ops.norms": "07dce0f6be8d3cb3",
    "refzoo.ops.rope": "133c5b94498442bb",
}


def digest_of(module_name: str) -> str | None:
    """None where there is no source to read."""
    path = Path(sys.modules[module_name].__file__ or "")
    if path.suffix != ".py" or not path.is_file():
        return None
    return hashlib.sha256(path.read_text(encoding="utf-8").encode()).hexdigest()[:16]


def changed_source(kind: type) -> str | None:
    """A file that the class `kind` takes code from, and that is no longer as it was restated."""
    homes = {base.__module__ for base in kind.__mro__ if base.__module__.startswith("refzoo.")}
    if not homes:
        return None
    return next((name for name in sorted(homes | SHARED.keys()) if digest_of(name) != DIGESTS.get(name)), None)
