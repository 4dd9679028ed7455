"""The hashes by which an export remembers the rows that it was trained on."""

import hashlib
from collections.abc import Iterable

from ..decision.questions import canonical
from ..model import AnyModel

KEY = "trained_rows"  # in the model's metadata


def fingerprint(*parts: object) -> str:
    return hashlib.sha256(canonical(list(parts)).encode()).hexdigest()[:16]


def trained_rows(model: AnyModel) -> set[str]:
    return set(model.metadata.get(KEY, ()))


def trained_rows_note(model: AnyModel, further: Iterable[str]) -> dict[str, object]:
    """The metadata for the model once it has been trained on these rows too."""
    return {KEY: sorted(trained_rows(model).union(further))}
