"""The one error type, kept in the lowest layer so that every layer can raise it."""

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
        if str(error).startswith(str(where)):
            raise
        raise RefzooError(f"{where}: {error}") from None
    except OSError as error:
        raise RefzooError(f"{where}: {error.strerror or error}") from error
    except ValueError as error:
        if "embedded null" not in str(error):  # Python has no class for this error.
            raise
        raise RefzooError(f"{str(where)!r}: a path cannot hold a NUL character") from None
