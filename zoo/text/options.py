"""The options of `generate`, `chat` and `stream`."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, TypedDict, cast

from refzoo.arguments import require_count
from refzoo.decoding import Sampling
from refzoo.loaders.plain_numbers import plain
from refzoo.ops.errors import require


class GenerateOptions(TypedDict, total=False):
    """The keywords of `generate`, for type checkers and editors."""

    temperature: float | None
    top_k: int | None
    top_p: float | None
    seed: int | None
    stop: str | Sequence[str] | None
    batch_size: int
    top_logprobs: int | None


@dataclass(frozen=True)
class Options:
    """The decoding options, checked. Any of temperature, top_k and top_p asks for sampling."""

    max_new_tokens: int = 256
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    seed: int | None = None
    stop: str | Sequence[str] | None = None
    batch_size: int = 8
    top_logprobs: int | None = None
    samples: int | None = None

    def __post_init__(self) -> None:
        require_count("max_new_tokens", self.max_new_tokens, least=0)
        require_count("batch_size", self.batch_size)
        are_texts = all(isinstance(stop, str) and stop for stop in self.stops)
        require(are_texts, "a stop string must be a text, and not empty")
        if self.top_logprobs is not None:
            require_count("top_logprobs", self.top_logprobs, least=0)
        is_greedy = self.sampling() is None
        if self.samples is not None and require_count("samples", self.samples) > 1:
            require(not is_greedy, "greedy samples would all be the same; give a temperature, top_k or top_p")

    @property
    def stops(self) -> list[str]:
        if self.stop is None:
            return []
        if isinstance(self.stop, str) or not isinstance(self.stop, Iterable):
            return [self.stop]
        return list(self.stop)

    def sampling(self) -> Sampling | None:
        is_asked_for = any(value is not None for value in (self.temperature, self.top_k, self.top_p))
        if self.temperature == 0 or not is_asked_for:
            return None
        temperature = 1.0 if self.temperature is None else self.temperature
        return Sampling(temperature, self.top_k, self.top_p, self.seed)


def split_options(max_new_tokens: int, given: Mapping[str, object], templated: bool) -> tuple[Options, dict[str, Any]]:
    """The decoding options, and the rest, which only a chat template can take."""
    names = [option.name for option in fields(Options)]
    rest = {name: value for name, value in given.items() if name not in names}
    require(templated or not rest, f"unknown option {', '.join(rest)}; the options are {', '.join(names)}")
    decoding = {name: plain(value) for name, value in given.items() if name in names}
    decoding["max_new_tokens"] = plain(max_new_tokens)
    return Options(**cast(GenerateOptions, decoding)), rest  # `Options` checks the values.
