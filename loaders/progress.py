"""Progress bars, on standard error. TQDM_DISABLE=1 turns them off."""

from collections.abc import Iterable
from typing import NoReturn, TypedDict, TypeVar, Unpack, overload

from tqdm import tqdm

Item = TypeVar("Item")


class BarOptions(TypedDict, total=False):
    total: int
    initial: int
    disable: bool


@overload
def progress(title: str, unit: str, **options: Unpack[BarOptions]) -> "tqdm[NoReturn]": ...
@overload
def progress(title: str, unit: str, items: Iterable[Item], **options: Unpack[BarOptions]) -> "tqdm[Item]": ...


def progress(title: str, unit: str, items: Iterable[Item] | None = None, **options: Unpack[BarOptions]) -> "tqdm[Item]":
    """It shows only once the work has taken two seconds, and is gone when the work is done."""
    is_size = unit == "bytes"
    label = "B" if is_size else f" {unit}"
    return tqdm(items, title, unit=label, unit_scale=is_size, delay=2, mininterval=0.5, leave=False, **options)
