"""Progress bars, on standard error. TQDM_DISABLE=1 turns them off."""

import os
import sys
from collections.abc import Iterable
from typing import NoReturn, TypeVar, overload

from tqdm import tqdm

Item = TypeVar("Item")


@overload
def progress(title: str, unit: str, /, **options: int) -> "tqdm[NoReturn]": ...
@overload
def progress(title: str, unit: str, items: Iterable[Item], /, **options: int) -> "tqdm[Item]": ...


def progress(title: str, unit: str, items: Iterable[Item] | None = None, /, **options: int) -> "tqdm[Item]":
    """It shows only once the work has taken two seconds, and is gone when the work is done.

    The options are tqdm's `total`, `initial` and `disable`.
    """
    units = {"unit": "B", "unit_scale": True} if unit == "bytes" else {"unit": f" {unit}"}
    return tqdm(items, title, delay=2, mininterval=0.5, leave=False, **units, **options)  # type: ignore[call-overload]


def say(line: str) -> None:
    """Announces a wait of unknown length, which can have no progress bar."""
    if not os.environ.get("TQDM_DISABLE"):
        tqdm.write(line, file=sys.stderr)
