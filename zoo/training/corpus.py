"""A long text's ids, in windows."""

import re
from collections.abc import Iterable, Iterator

from refzoo.loaders.tokenizers.tokenizer import Tokenizer, framing

BLOCK = 2**16  # characters. A tokenizer takes a hundred bytes and more for each that it is given at once.
WORD_END = re.compile(r"(?<=[^\W\d_])[ ，。]")  # No token spans this place.


def ids_in_blocks(text: str, tokenizer: Tokenizer) -> Iterator[list[int]]:
    """Together they are the ids of the whole text."""
    before, after = framing(tokenizer.backend)
    yield before
    start = 0
    while start < len(text):
        found = WORD_END.search(text, start + BLOCK)
        end = found.start() if found else len(text)
        block = text[start:end]
        yield tokenizer.encode_following(block) if start else tokenizer.encode(block, add_special_tokens=False)
        start = end
    yield after


def windows(blocks: Iterable[list[int]], size: int) -> Iterator[list[int]]:
    """Each starts with the last token of the one before, so that every token after the first is scored once."""
    held: list[int] = []
    for block in blocks:
        held += block
        start = 0
        while len(held) - start >= size:
            yield held[start : start + size]
            start += size - 1
        held = held[start:]
    if len(held) > 1:
        yield held
