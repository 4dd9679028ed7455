"""How far transcripts are from their references."""

import unicodedata
from collections.abc import Callable, Sequence
from functools import cache
from typing import NamedTuple

from refzoo.ops.errors import require

# The scripts that put no space between words, as the names of their characters start.
UNSPACED_SCRIPTS = ("CJK", "IDEOGRAPHIC", "HIRAGANA", "KATAKANA", "THAI", "LAO", "KHMER", "MYANMAR", "TIBETAN")
ZERO_WIDTH_SPACE = "\u200b"
RATES = ("wer", "cer", "exact_wer", "exact_cer")


class Edits(NamedTuple):
    made: int
    out_of: int  # the reference's words or characters


class Normaliser(NamedTuple):
    name: str
    apply: Callable[[str], str]


@cache
def _is_unspaced(char: str) -> bool:
    return unicodedata.name(char, "").startswith(UNSPACED_SCRIPTS)


def _without_case_and_punctuation(text: str) -> str:
    """In lower case, with apostrophes dropped and other punctuation as a space."""
    folded = unicodedata.normalize("NFKC", text).casefold()
    folded = folded.replace("'", "").replace("’", "").replace(ZERO_WIDTH_SPACE, " ")
    spaced = "".join(" " if unicodedata.category(char).startswith("P") else char for char in folded)
    return " ".join(spaced.split())


@cache
def normaliser_for(language: str) -> Normaliser:
    """English has Whisper's, as on the public leaderboards. It also unifies numbers, contractions and spellings."""
    if language != "en":
        return Normaliser("case_and_punctuation", _without_case_and_punctuation)
    from whisper_normalizer.english import EnglishTextNormalizer

    whispers = EnglishTextNormalizer()

    def apply(text: str) -> str:
        # Whisper's rules know only the straight apostrophe, and leave a space where a text's last mark was.
        return str(whispers(text.replace("’", "'"))).strip()

    return Normaliser("whisper_english", apply)


def edits_of(reference: str, transcript: str, language: str) -> dict[str, Edits]:
    """For each of the `RATES`. In a script without spaces, spaces are ignored and each character is a word."""
    normalised = normaliser_for(language).apply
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
