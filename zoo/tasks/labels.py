"""Labels as users type them, matched to the keys that a model knows."""

import math
import re
import unicodedata
import warnings
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

from refzoo.arguments import require_number
from refzoo.data.fields import boolean
from refzoo.data.rows import some_of
from refzoo.loaders.plain_numbers import is_array, plain
from refzoo.ops.errors import RefzooError, require

SUM_TOLERANCE = 0.011  # Thirds that are written as 0.33 pass.
# A list as JSON or Python writes it into a table's cell. A name such as [other] is not one.
WRITTEN_LIST = re.compile(r"""[\[({]+\s*["'].*|\[([-\d\s.,\[\]]|true|false)*\]""", re.DOTALL | re.IGNORECASE)


def label_name(label: object) -> str:
    name = str(plain(label)).strip()
    if isinstance(label, list | tuple | set) or is_array(label) or WRITTEN_LIST.fullmatch(name):
        advice = "give one label, or a map from labels to probabilities"
        raise RefzooError(f"the label {label!r} is a list, and refzoo has no multi-label training; {advice}")
    return name


def spelling(label: object) -> str:
    """Normalises what typing and spreadsheets change: case, width, a final full stop, and the .0 of a whole number."""
    folded = unicodedata.normalize("NFKC", str(plain(label))).strip().casefold()
    return re.sub(r"(?<=\d)\.0+$|(?<=.)\.$", "", folded)


def yes_or_no(label: object) -> bool | None:
    return boolean(spelling(label))


def as_number(label: object) -> float | None:
    spelt = spelling(label)
    return float(spelt) if re.fullmatch(r"[-+]?\d+(\.\d+)?(e[-+]?\d+)?", spelt) else None


def scale_numbers(names: Sequence[object]) -> list[int]:
    """The numbers of a scale such as 1 star, 2 stars, 3 stars. Empty unless the names count up by one."""
    starts = [re.match(r"\s*[-+]?\d{1,9}\b", str(name)) for name in names]
    numbers = [int(start[0]) for start in starts if start]
    counts_up = all(low + 1 == high for low, high in pairwise(numbers))
    return numbers if counts_up and all(starts) else []


class Choices(NamedTuple):
    """What a label can mean."""

    keys: Sequence[str]
    called: str  # in a message, such as "the choice's options"
    are_yes_and_no: bool = False  # Any word for yes or for no then stands for its key.
    takes_indices: bool = False
    levels: Sequence[tuple[str, str]] = ()  # A score's labels are not its keys: these pair each name with its key.

    @property
    def are_numbered(self) -> bool:
        """Whether the keys only count from 0, as transformers' LABEL_0 and LABEL_1 do."""
        return all(key.removeprefix("LABEL_") == str(place) for place, key in enumerate(self.keys))

    def matches(self, label: object) -> list[str]:
        """The keys that the label may mean."""
        if isinstance(label, str) and label in self.keys and not self.levels:
            return [label]
        meaning = yes_or_no if self.are_yes_and_no else spelling
        meant = meaning(label_name(label))
        named = self.levels or zip(self.keys, self.keys, strict=True)
        found = {key for name, key in named if meaning(name) == meant}
        index = spelling(label) if self.takes_indices else None
        return [key for place, key in enumerate(self.keys) if key in found or str(place) == index]

    def key(self, label: object) -> str:
        matches = self.matches(label)
        if len(matches) == 1:
            return matches[0]
        if matches:
            advice = "number every level or none" if self.levels else "give its exact name"
            raise RefzooError(f"the label {label!r} could be several of {self.called}: {some_of(matches)}; {advice}")
        listed = some_of(dict(self.levels) or self.keys)
        indices = f"; nor is it an index from 0 to {len(self.keys) - 1}" if self.takes_indices else ""
        raise RefzooError(f"the label {label!r} is not one of {self.called}: {listed}{indices}")

    def target(self, label: object) -> list[float]:
        """A probability for each key: one-hot, unless the label maps keys to probabilities. No label gives zeros."""
        if label is None:
            return [0.0] * len(self.keys)
        if isinstance(label, Mapping):
            return self.distribution(label)
        return one_hot(self.keys.index(self.key(label)), len(self.keys))

    def distribution(self, given: object) -> list[float]:
        if not isinstance(given, Mapping):
            raise RefzooError("a soft label maps option keys to probabilities from 0 to 1")
        shares = {}
        for label, share in given.items():
            shares[self.key(label)] = require_number(f"the probability of {label!r}", share, allow_zero=True, most=1)
        total = math.fsum(shares.values())
        require(abs(total - 1) <= SUM_TOLERANCE, f"the probabilities add up to {total:.4g}, not 1")
        return [shares.get(key, 0.0) / total for key in self.keys]


@lru_cache(maxsize=1024)
def one_hot(place: int, count: int) -> list[float]:
    """Rows with the same label share one list, so nothing may change it."""
    return [1.0 if other == place else 0.0 for other in range(count)]


def label_names(labels: Iterable[object]) -> list[str]:
    """Each hard label, and each key of a soft one."""
    names = []
    for label in labels:
        for name in label if isinstance(label, Mapping) else [label]:
            names.append(label_name(name))
    return names


def require_unambiguous(names: Iterable[str], known: Collection[str] = ()) -> None:
    """Only the user knows that Spam and spam are one class, and that mW and MW are two."""
    new = sorted(set(names).difference(known))
    if all(yes_or_no(name) is not None for name in (*new, *known)):
        return
    first_spelt = {spelling(name): name for name in known}
    for name in new:
        other = first_spelt.setdefault(spelling(name), name)
        if other != name and as_number(name) is None:
            advice = "spell them alike if they are one class, and rename one of them if they are two"
            raise RefzooError(f"the labels {other!r} and {name!r} differ only in spelling; {advice}")


def distinct_keys(names: Sequence[str], meaning: Callable[[str], Hashable] = spelling) -> list[str]:
    """One for each meaning, under its commonest spelling, in the order of the meanings."""
    require_unambiguous(names)
    counts = Counter(map(meaning, names))
    rare = [name for name in sorted(names) if counts[meaning(name)] == 1]
    if 0 < len(rare) < len(counts):
        warnings.warn(
            f"these labels occur once, and each becomes a class; check for typos: {some_of(rare)}", stacklevel=2
        )
    commonest: dict[Hashable, str] = {}
    for name, _ in Counter(sorted(names, reverse=True)).most_common():
        commonest.setdefault(meaning(name), name)
    return [commonest[meant] for meant in sorted(commonest, key=str)]
