"""Finds that a text is too long without tokenizing it whole, which takes some hundred bytes for each character."""

from collections.abc import Iterable
from functools import cache

import tokenizers

SLICE_CHARACTERS = 2**16
TOKENS_PER_CUT = 64  # The halves of a word that is cut can take more tokens than the word, but not this many more.


def has_more_tokens(backend: tokenizers.Tokenizer, text: str, limit: int) -> bool:
    """Counts a slice at a time until the limit is surely passed. A text that is near it, or short, gives False."""
    if len(text) <= SLICE_CHARACTERS:
        return False
    added = backend.get_added_tokens_decoder().values()
    text = _without_swallowed_space(text, added)
    # An added token that is cut falls apart, at worst into its bytes.
    allowance = TOKENS_PER_CUT + max((len(token.content.encode()) for token in added), default=0)

    @cache  # A long run of one character has the fewest tokens to a slice, so it needs the most slices.
    def count(piece: str) -> int:
        return len(backend.encode(piece, add_special_tokens=False))

    at_least = 0
    for start in range(0, len(text), SLICE_CHARACTERS):
        at_least += max(0, count(text[start : start + SLICE_CHARACTERS]) - allowance)
        if at_least > limit:
            return True
    return False


def _without_swallowed_space(text: str, added: Iterable[tokenizers.AddedToken]) -> str:
    """Some added tokens take in all the white space beside them, which a slice of that space would not show."""
    for token in added:
        if token.rstrip:
            first, *rest = text.split(token.content)
            text = token.content.join([first, *map(str.lstrip, rest)])
        if token.lstrip:
            *rest, last = text.split(token.content)
            text = token.content.join([*map(str.rstrip, rest), last])
    return text
