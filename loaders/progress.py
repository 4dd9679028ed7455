"""Progress bars, on standard error. TQDM_DISABLE=1 turns them off."""

from collections.abc import Iterable
from typing import Any

from tqdm import tqdm


def progress(title: str, unit: str, items: Iterable[Any] | None = None, **options: Any) -> "tqdm[Any]":
    """It shows only once the work has taken two seconds, and is gone when the work is done."""
    units: dict[str, Any] = {"unit": "B", "unit_scale": True} if unit == "bytes" else {"unit": f" {unit}"}
    return tqdm(items, title, delay=2, mininterval=0.5, leave=False, **units, **options)
