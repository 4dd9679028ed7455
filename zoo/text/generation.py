"""What a language model gives back."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TypedDict

from refzoo.display.showing import BLUE, ORANGE, Shown, chip, join, note, shorten


class TokenChance(TypedDict):
    id: int
    token: str
    logprob: float


@dataclass(repr=False)
class Generation(Shown):
    text: str  # without special tokens, and cut before a stop string
    prompt_ids: list[int]
    token_ids: list[int]  # the new tokens, with the end token if one came
    stop_reason: str  # "end_token", "max_new_tokens", "context" or "stop_string"
    tokens: list[str] = field(default_factory=list)  # each new token as text
    # These two come with `top_logprobs`. They are the model's own, before any temperature, top-k or top-p.
    logprobs: list[float] | None = None
    top_logprobs: list[list[TokenChance]] | None = None  # for each new token, the likeliest first

    def __repr__(self) -> str:
        return f"Generation({shorten(self.text)!r}, {len(self.token_ids)} tokens, {self.stop_reason})"

    def _html(self) -> str:
        chips = []
        for index, (text, token) in enumerate(zip(self.tokens, self.token_ids, strict=False)):
            colour = ORANGE if index % 2 else BLUE
            chance = f", probability {math.exp(self.logprobs[index]):.3g}" if self.logprobs else ""
            chips.append(chip(text, colour, f"id {token}{chance}"))
        counts = f"{len(self.prompt_ids)} prompt tokens, {len(self.token_ids)} new"
        return join(chips) + note(f"{counts}, stopped by {self.stop_reason}")


class Stream:
    """An iterator over pieces of text. `generation` holds the whole result once it is exhausted."""

    def __init__(self, events: Iterator[str | Generation]) -> None:
        self.generation: Generation | None = None
        self._events = events

    def __iter__(self) -> Iterator[str]:
        return self

    def __next__(self) -> str:
        for event in self._events:
            if isinstance(event, str):
                return event
            self.generation = event
        raise StopIteration
