"""Turns tokens into text as they come."""

from collections.abc import Sequence

from refzoo.loaders.tokenizers.tokenizer import Tokenizer


class _StopSearch:
    """Looks for stop strings in a growing text, of which the reader may see only a part."""

    def __init__(self, stops: Sequence[str]) -> None:
        self.stops = stops
        self._text = ""
        self._places: list[int] = []  # For each character, how many shown ones come before it.
        self._shown = 0

    def add(self, new: str, shown: bool = True) -> list[int]:
        """Where, in the shown text, the stop strings that `new` completes start."""
        old_length = len(self._text)
        self._text += new
        if shown:
            self._places += range(self._shown, self._shown + len(new))
            self._shown += len(new)
        else:
            self._places += [self._shown] * len(new)
        starts = [self._text.find(stop, max(0, old_length - len(stop) + 1)) for stop in self.stops]
        return [self._places[start] for start in starts if start >= 0]

    def safe_length(self) -> int:
        """The length of the shown text, short of an ending that could still become a stop string."""
        sizes = [size for stop in self.stops for size in range(1, len(stop)) if self._text.endswith(stop[:size])]
        return self._places[-max(sizes)] if sizes else self._shown


def _reaches_into(stop: str, special: str) -> bool:
    """Whether the stop string holds all of a special token's text, or ends part of the way through it."""
    return special in stop or any(stop.endswith(special[:size]) for size in range(1, len(special)))


class TextStream:
    """`text` grows by whole characters only, has no special tokens, and ends before the first stop string."""

    def __init__(self, tokenizer: Tokenizer, stops: Sequence[str] = (), prompt: Sequence[int] = ()) -> None:
        self.tokenizer = tokenizer
        self.text = ""
        self.stopped = False
        self.finished = False
        self._taken = 0

        # Only a stop string that holds the start of a special token sees them, or "end" would stop at <|im_end|>.
        self._special = tokenizer.special_tokens() if stops else {}
        special_stops = [stop for stop in stops if any(_reaches_into(stop, text) for text in self._special.values())]
        self._in_text = _StopSearch(stops)
        self._with_special = _StopSearch(special_stops)

        # A token's text depends on its neighbour, so the window starts with tokens that are already in `text`.
        self._window = list(prompt[-1:])
        if "\ufffd" in self._decode():  # This token is a part of a character, so a whole one stands in for it.
            self._window = tokenizer.encode("a", add_special_tokens=False)
        self._settled = len(self._decode())  # This many characters of the window's text are in `text`.
        self._anchor = len(self._window)  # This many tokens of the window are wholly in `text`.

    def push(self, token: int) -> None:
        if token in self._special:
            self._cut(self._with_special.add(self._special[token], shown=False))
            return
        self._window.append(token)
        decoded = self._decode()
        whole = decoded.rstrip("\ufffd")  # The bytes of a character may be spread over several tokens.
        self._append(whole[self._settled :])
        if whole == decoded and len(whole) > self._settled:
            self._window = self._window[self._anchor :]
            self._anchor = len(self._window)
            self._settled = len(self._decode())
        else:
            self._settled = max(self._settled, len(whole))

    def finish(self, end_token: int | None = None) -> None:
        """The end token adds no text, but it can complete a stop string that began before it."""
        if not self.stopped:
            self._append(self._decode()[self._settled :])
        if not self.stopped and end_token in self._special:
            starts = self._with_special.add(self._special[end_token], shown=False)
            self._cut([start for start in starts if start < len(self.text)])
        self.finished = True

    def take(self) -> str:
        """The text not yet taken, short of an ending that could still become a stop string."""
        end = len(self.text)
        if not self.finished:
            end = min(end, self._in_text.safe_length(), self._with_special.safe_length())
        new = self.text[self._taken : end]
        self._taken = max(self._taken, end)
        return new

    def _decode(self) -> str:
        return self.tokenizer.decode(self._window, skip_special_tokens=True)

    def _append(self, new: str) -> None:
        self.text += new
        self._cut(self._in_text.add(new) + self._with_special.add(new))

    def _cut(self, starts: list[int]) -> None:
        if starts:
            self.text = self.text[: min(starts)]
            self.stopped = True
