"""How far transcripts are from their references."""

import unicodedata
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

from refzoo.ops.errors import require

from .intervals import Interval, ratio_interval

# The scripts that put no space between words, as the names of their characters start.
UNSPACED_SCRIPTS = ("CJK", "IDEOGRAPHIC", "HIRAGANA", "KATAKANA", "THAI", "LAO", "KHMER", "MYANMAR", "TIBETAN")
ZERO_WIDTH_SPACE = "\u200b"
RATES = ("wer", "cer", "exact_wer", "exact_cer")


class Edits(NamedTuple):
    made: int
    out_of: int  # the reference's words or characters


@cache
def _is_unspaced(char: str) -> bool:
    return unicodedata.name(char, "").startswith(UNSPACED_SCRIPTS)


def normalised(text: str) -> str:
    """In lower case, with apostrophes dropped and other punctuation as a space."""
    folded = unicodedata.normalize("NFKC", text).casefold()
    folded = folded.replace("'", "").replace("’", "").replace(ZERO_WIDTH_SPACE, " ")
    spaced = "".join(" " if unicodedata.category(char).startswith("P") else char for char in folded)
    return " ".join(spaced.split())


def edits_of(reference: str, transcript: str) -> dict[str, Edits]:
    """For each of the `RATES`. Where a script has no spaces, they are no characters, and each character is a word."""
    texts = [normalised(reference), normalised(transcript)]
    if any(map(_is_unspaced, texts[0])):
        characters = [text.replace(" ", "") for text in texts]
        words = ["".join(f" {char} " if _is_unspaced(char) else char for char in text) for text in texts]
    else:
        characters = texts
        words = texts
    return {
        "wer": _edits(words, by_word=True),
        "cer": _edits(characters, by_word=False),
        "exact_wer": _edits([reference, transcript], by_word=True),
        "exact_cer": _edits([reference, transcript], by_word=False),
    }


def _edits(texts: Sequence[str], by_word: bool) -> Edits:
    import jiwer

    found = (jiwer.process_words if by_word else jiwer.process_characters)(*texts)
    changed = found.substitutions + found.deletions
    return Edits(changed + found.insertions, changed + found.hits)


def error_rates(clips: Sequence[dict[str, Edits]]) -> dict[str, float]:
    require(any(clip["wer"].out_of for clip in clips), "the references have no words, so there is no error rate")
    return {rate: sum(clip[rate].made for clip in clips) / sum(clip[rate].out_of for clip in clips) for rate in RATES}


def rate_intervals(clips: Sequence[dict[str, Edits]]) -> dict[str, Interval]:
    found = {
        rate: ratio_interval([clip[rate].made for clip in clips], [clip[rate].out_of for clip in clips])
        for rate in RATES
    }
    return {rate: interval for rate, interval in found.items() if interval}
