"""Which of a repository's or a folder's GGUF files is meant, by their names. llama.cpp's common/download.cpp leads."""

import re
from pathlib import PurePosixPath
from typing import NamedTuple

SHARD = re.compile(r"-\d{5}-of-(\d{5})(?=(\.gguf)?$)", re.IGNORECASE)
DEFAULT_TAGS = ("Q4_K_M", "Q8_0")
DRAFT_MARKS = ("mtp-", "eagle3-", "dflash-", "dspark-")
COMPANION_MARKS = ("mmproj", "imatrix", *DRAFT_MARKS)
# A tag starts a word, so that F16 is not found in BF16.
WORD_START = r"(^|[-./])"
# The last word may also follow an underscore, unless that is within a tag such as Q4_K_M.
LAST_WORD_START = r"(^|[-./]|(?<![A-Z]\d)_)"


class Choice(NamedTuple):
    name: str
    doubt: str = ""  # why the user may have meant another file


def first_shards(names: list[str]) -> list[str]:
    """The files in the order of their names, with each set of shards as its first."""
    sets: dict[str, str] = {}
    for name in sorted(names):
        sets.setdefault(_stem(name), name)
    return list(sets.values())


def models_among(names: list[str]) -> list[str]:
    """Leaves out projectors, importance matrices and draft models."""
    return [name for name in names if not _is_marked(name, COMPANION_MARKS)]


def choose_sole(names: list[str]) -> Choice | None:
    for candidates in (_near_the_top(names), models_among(names)):
        if len(candidates) == 1:
            return Choice(candidates[0])
    return None


def choose_default(names: list[str]) -> Choice | None:
    models = models_among(names)
    preferred = [name for tag in DEFAULT_TAGS for name in models if _has_tag(name, tag)]
    return Choice((preferred or models)[0], f"there are {len(models)} models") if models else None


def choose_tagged(names: list[str], tag: str) -> Choice | None:
    """The one file whose name ends in `tag`; failing that, the first model with `tag` anywhere in its name."""
    endings = [name for name in _near_the_top(names) if ends_in_tag(name, tag)]
    without_drafts = [name for name in endings if not _is_marked(name, DRAFT_MARKS)]
    if len(without_drafts) == 1:
        return Choice(without_drafts[0])
    models = [name for name in models_among(names) if _has_tag(name, tag)]
    if models:
        return Choice(models[0], f"{len(models)} models match {tag}" if len(models) > 1 else "")
    if len(endings) == 1:
        return Choice(endings[0], f"the only {tag} file is named like a draft model")
    return None


def ends_in_tag(name: str, tag: str) -> bool:
    return bool(re.search(f"{LAST_WORD_START}{_tag_pattern(tag)}$", _stem(name), re.IGNORECASE))


def tags_of(names: list[str]) -> list[str]:
    """A tag that chooses each model: the last word of its name where that will do, else the whole name."""
    tags = []
    for name in models_among(names) or _near_the_top(names):
        last_word = re.split(r"[-./]", _stem(name))[-1]
        tags.append(last_word if choose_tagged(names, last_word) == Choice(name) else _stem(name))
    return sorted(tags)


def _has_tag(name: str, tag: str) -> bool:
    return bool(re.search(f"{WORD_START}{_tag_pattern(tag)}[-.]", name, re.IGNORECASE))


def _tag_pattern(tag: str) -> str:
    return re.escape(tag.removesuffix(".gguf"))


def _near_the_top(names: list[str]) -> list[str]:
    """All but projectors, at most one folder down. One of these that alone fits is meant, whatever its marks."""
    return [name for name in names if name.count("/") <= 1 and "mmproj" not in name]


def _is_marked(name: str, marks: tuple[str, ...]) -> bool:
    return any(mark in PurePosixPath(name).name for mark in marks)


def _stem(name: str) -> str:
    return SHARD.sub("", name)[: -len(".gguf")]
