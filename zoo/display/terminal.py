"""Text from files and models, made safe to print: a terminal shows it and does not obey it."""

import re

# The C0 and C1 controls but for tab and line feed, Unicode's own line breaks, and what reorders text.
_OBEYED = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")


def inert(text: str) -> str:
    r"""With each control character spelt out, as in \x1b. Tabs and line feeds stay."""
    return _OBEYED.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def inert_line(text: str) -> str:
    """The same on one line, for a name that must not pass for a line of a report."""
    return inert(text).replace("\n", r"\n").replace("\t", r"\t")


def inert_json(document: str) -> str:
    """The same in JSON's own escapes, which leave the values as they are."""
    return _OBEYED.sub(lambda found: f"\\u{ord(found[0]):04x}", document)
