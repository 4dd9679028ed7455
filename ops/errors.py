"""The one error type, kept in the lowest layer so that every layer can raise it."""

import os
from collections.abc import Iterator
from contextlib import contextmanager


class RefzooError(Exception):
    """Bad input. The message names the file or argument, the cause, and what to do."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise RefzooError(message)


@contextmanager
def blame(where: object) -> Iterator[None]:
    """Names `where` in a `RefzooError` raised inside, and makes one of a failed read or write."""
    try:
        yield
    except RefzooError as error:
        if str(error).startswith((str(where), repr(str(where)))):
            raise
        raise RefzooError(f"{where}: {error}") from None
    except OSError as error:
        raise RefzooError(f"{where}: {error.strerror or error}") from error
    except ValueError:
        if _can_be_a_path(str(where)):
            raise
        raise RefzooError(f"{str(where)!r}: this holds a character that no path can hold") from None


def _can_be_a_path(text: str) -> bool:
    try:
        return b"\0" not in os.fsencode(text)
    except UnicodeEncodeError:
        return False
