"""The one error type, kept in the lowest layer so that every layer can raise it."""


class RefzooError(Exception):
    """Bad input. The message names the file or argument, the cause, and what to do."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise RefzooError(message)
