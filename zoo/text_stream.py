"""Turns tokens into text as they come."""

from collections.abc import Sequence

from refzoo.loaders.tokenizer import Tokenizer


class TextStream:
    """`text` grows by whole characters only, and ends before the first stop string."""

    def __init__(self, tokenizer: Tokenizer, stops: Sequence[str] = (), prompt: Sequence[int] = ()) -> None:
        self.tokenizer, self.stops = tokenizer, stops
        self.text, self.stopped, self.finished = "", False, False
        # A token's text depends on its neighbour, so the window starts with tokens that are already in `text`.
        self._window: list[int] = []
        self._settled = 0  # characters of the window's text that are in `text`
        self._anchor = 0  # tokens of the window that are wholly in `text`
        self._taken = 0
        if "\ufffd" not in (last := tokenizer.decode(prompt[-1:], skip_special_tokens=True)):
            self._window, self._anchor, self._settled = list(prompt[-1:]), len(prompt[-1:]), len(last)

    def push(self, token: int) -> None:
        self._window.append(token)
        decoded = self._decode()
        whole = decoded.rstrip("\ufffd")  # the bytes of a character may be spread over several tokens
        self._append(whole[self._settled :])
        if whole == decoded and len(whole) > self._settled:
            self._window = self._window[self._anchor :]
            self._anchor, self._settled = len(self._window), len(self._decode())
        else:
            self._settled = max(self._settled, len(whole))

    def finish(self) -> None:
        if not self.stopped:
            self._append(self._decode()[self._settled :])
        self.finished = True

    def take(self) -> str:
        """The text not yet taken, short of an ending that could still become a stop string."""
        starts = (size for stop in self.stops for size in range(1, len(stop)) if self.text.endswith(stop[:size]))
        end = len(self.text) - (0 if self.finished else max(starts, default=0))
        new, self._taken = self.text[self._taken : end], max(self._taken, end)
        return new

    def _decode(self) -> str:
        return self.tokenizer.decode(self._window, skip_special_tokens=True)

    def _append(self, new: str) -> None:
        old, self.text = len(self.text), self.text + new
        found = [at for stop in self.stops if (at := self.text.find(stop, max(0, old - len(stop)))) >= 0]
        if found:
            self.text, self.stopped = self.text[: min(found)], True
