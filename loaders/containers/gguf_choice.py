"""Which of a repository's or a folder's GGUF files is meant, by their names. It follows llama.cpp's download.cpp."""

import re
from pathlib import PurePosixPath

SHARD = re.compile(r"-\d{5}-of-\d{5}(?=\.gguf$)", re.IGNORECASE)
DEFAULT_TAGS = ("Q4_K_M", "Q8_0")
COMPANION_MARKS = ("mmproj", "imatrix", "mtp-", "eagle3-", "dflash-", "dspark-")
# A tag starts a word, so that F16 is not found in BF16. An underscore within a tag, as in Q4_K_M, starts no word.
WORD_START = r"(^|[-./]|(?<![A-Z]\d)_)"


def gguf_models(files: list[str]) -> list[str]:
    """The first shard of each model. Projectors, importance matrices and drafts count only if there is nothing else."""
    firsts: dict[str, str] = {}
    for name in sorted(files):
        if name.lower().endswith(".gguf"):
            firsts.setdefault(SHARD.sub("", name), name)
    names = list(firsts.values())
    return [name for name in names if not any(mark in PurePosixPath(name).name for mark in COMPANION_MARKS)] or names


def default_model(models: list[str]) -> str:
    preferred = [name for tag in DEFAULT_TAGS for name in tagged(models, tag)]
    return (preferred or models)[0]


def tagged(models: list[str], tag: str) -> list[str]:
    """The models whose names end in `tag`; failing that, those with `tag` anywhere in their names."""
    word = WORD_START + re.escape(tag)
    endings = [name for name in models if re.search(rf"{word}\.gguf$", SHARD.sub("", name), re.IGNORECASE)]
    return endings or [name for name in models if re.search(f"{word}[-.]", name, re.IGNORECASE)]
