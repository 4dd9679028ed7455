"""Labels as users type them, matched to the keys that a model knows."""

import math
import re
import unicodedata
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple

from refzoo.loaders.plain_numbers import plain
from refzoo.ops.errors import RefzooError, require

from ..arguments import require_number
from ..terminal import inert_line
from .data_files import some_of
from .fields import boolean

SUM_TOLERANCE = 0.011  # Thirds that are written as 0.33 pass.


def spelling(label: object) -> str:
    """Without what typing and spreadsheets change: case, width, a full stop at the end, or the .0 of a whole number."""
    folded = unicodedata.normalize("NFKC", str(plain(label))).strip().casefold()
    return re.sub(r"(?<=\d)\.0+$|(?<=.)\.$", "", folded)


def yes_or_no(label: object) -> bool | None:
    return boolean(spelling(label))


def as_number(label: object) -> float | None:
    spelt = spelling(label)
    return float(spelt) if re.fullmatch(r"[-+]?\d+(\.\d+)?(e[-+]?\d+)?", spelt) else None


class Choices(NamedTuple):
    """What a label can mean."""

    keys: Sequence[str]
    called: str  # in a message, such as "the choice's options"
    are_yes_and_no: bool = False  # Any word for yes or for no then stands for its key.
    takes_indices: bool = False

    def matches(self, label: object) -> list[str]:
        """The keys that the label may mean."""
        if isinstance(label, str) and label in self.keys:
            return [label]
        meaning = yes_or_no if self.are_yes_and_no else spelling
        meant = meaning(label)
        index = spelling(label) if self.takes_indices else None
        return [key for place, key in enumerate(self.keys) if meaning(key) == meant or str(place) == index]

    def key(self, label: object) -> str:
        matches = self.matches(label)
        if len(matches) == 1:
            return matches[0]
        listed = inert_line(", ".join(matches or self.keys))
        if matches:
            raise RefzooError(f"the label {label!r} could be several of {self.called}: {listed}; give its exact name")
        indices = f"; nor is it an index from 0 to {len(self.keys) - 1}" if self.takes_indices else ""
        raise RefzooError(f"the label {label!r} is not one of {self.called}: {listed}{indices}")

    def target(self, label: object) -> list[float] | None:
        """A probability for each key: one-hot, unless the label is a map from keys to probabilities."""
        if label is None:
            return None
        if isinstance(label, Mapping):
            return self.distribution(label)
        meant = self.key(label)
        return [float(key == meant) for key in self.keys]

    def distribution(self, given: object) -> list[float]:
        if not isinstance(given, Mapping):
            raise RefzooError("a soft label maps option keys to probabilities from 0 to 1")
        shares = {}
        for label, share in given.items():
            shares[self.key(label)] = require_number(f"the probability of {label!r}", share, allow_zero=True, most=1)
        total = math.fsum(shares.values())
        require(abs(total - 1) <= SUM_TOLERANCE, f"the probabilities add up to {total:.4g}, not 1")
        return [shares.get(key, 0.0) / total for key in self.keys]


def label_names(labels: Iterable[object]) -> list[str]:
    """Each hard label, and each key of a soft one."""
    names = []
    for label in labels:
        for name in label if isinstance(label, Mapping) else [label]:
            names.append(str(plain(name)).strip())
    return names


def distinct_keys(names: Sequence[str], meaning: Callable[[str], Hashable] = spelling) -> list[str]:
    """One for each meaning, under its commonest spelling, in the order of the meanings."""
    spellings: dict[Hashable, Counter[str]] = defaultdict(Counter)
    for name in sorted(names, reverse=True):
        spellings[meaning(name)][name] += 1
    counts = {}
    for meant in sorted(spellings, key=str):
        commonest, _ = spellings[meant].most_common(1)[0]
        counts[commonest] = spellings[meant].total()
    rare = [name for name, count in counts.items() if count == 1]
    if 0 < len(rare) < len(counts):
        warnings.warn(f"these labels occur once, and become options; check for typos: {some_of(rare)}", stacklevel=2)
    return list(counts)
