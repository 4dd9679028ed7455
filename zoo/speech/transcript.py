"""A transcript, and its subtitle formats."""

import html
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from refzoo.display.showing import RED, Shown, chip, shorten, table

LOOP_REPEATS = 4
LOOP_TOKENS = 24
LONGEST_PHRASE = 64
WORD_JOINER = "\u2060"


@dataclass
class Chunk:
    start: float  # seconds
    end: float
    text: str
    token_ids: list[int]
    stop_reason: str  # "end_token"; or "max_new_tokens" or "context", where the text is cut short
    looped: bool = False
    silent: bool = False  # The model invents words for silence. They stay in `token_ids`, and out of `text`.

    @property
    def warning(self) -> str:
        causes = []
        if self.silent:
            causes.append("is silent (so it has no text)")
        if self.stop_reason != "end_token":
            causes.append(f"hit the token limit ({self.stop_reason})")
        if self.looped:
            causes.append("repeats itself")
        return " and ".join(causes)


def loops(tokens: Sequence[int]) -> bool:
    """Whether some phrase occurs LOOP_REPEATS times in a row, over at least LOOP_TOKENS tokens."""
    for period in range(1, LONGEST_PHRASE + 1):
        run = 0
        for earlier, token in zip(tokens, tokens[period:], strict=False):
            run = run + 1 if earlier == token else 0
            if run + period >= max(LOOP_REPEATS * period, LOOP_TOKENS):
                return True
    return False


@dataclass(repr=False)
class Transcript(Shown):
    text: str
    token_ids: list[int]  # every chunk's, each with its end token
    chunks: list[Chunk]
    language: str
    prompt_ids: list[int]

    def srt(self) -> str:
        """SRT has no escapes, so a word joiner keeps players from reading a tag, and readers from reading a time."""
        cues = []
        for number, (times, text) in enumerate(self._cues(","), 1):
            inert = text.replace("<", f"<{WORD_JOINER}").replace("{", "{" + WORD_JOINER)
            inert = inert.replace("-->", f"--{WORD_JOINER}>")
            cues.append(f"{number}\n{times}\n{inert}\n\n")
        return "".join(cues)

    def vtt(self) -> str:
        cues = [f"{times}\n{html.escape(text, quote=False)}\n\n" for times, text in self._cues(".")]
        return "WEBVTT\n\n" + "".join(cues)

    def _cues(self, point: str) -> Iterator[tuple[str, str]]:
        for chunk in self.chunks:
            if chunk.text:
                yield f"{clock(chunk.start, point)} --> {clock(chunk.end, point)}", " ".join(chunk.text.split())

    def __repr__(self) -> str:
        return f"Transcript({shorten(self.text)!r}, {self.chunks[-1].end:.1f} s, chunks={len(self.chunks)})"

    def _html(self) -> str:
        rows = []
        for chunk in self.chunks:
            flag = chip(chunk.warning, RED) if chunk.warning else ""
            rows.append((clock(chunk.start), clock(chunk.end), chunk.text, flag))
        return table(rows, ("start", "end", f"text ({self.language})", ""))


def clock(seconds: float, point: str = ".") -> str:
    whole, milliseconds = divmod(round(seconds * 1000), 1000)
    return f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02}{point}{milliseconds:03}"
