"""What a server says that it generated: an OpenAI-style reply, its list of log-probabilities, or bare tokens."""

import math
from collections.abc import Mapping
from numbers import Integral
from typing import NamedTuple

from refzoo.goldens.record.inputs import FIGURE_LIMIT, PROMPT_KEYS
from refzoo.loaders.containers.settings import Settings
from refzoo.ops.errors import RefzooError, require

Token = int | str  # an id, or the token's text
ID_PREFIX = "token_id:"  # With this, vLLM gives an id in place of a text.
# Any of these keys tells a reply from a dict of tensors.
REPLY_KEYS = ("choices", "completion_probabilities", "content", "tokens", "text")


class Choice(NamedTuple):
    token: Token
    log_probabilities: list[tuple[Token, float]]  # of the token, and of the best ones; empty for a bare token


class Reply(NamedTuple):
    choices: list[Choice]
    text: str = ""  # where the reply has no tokens
    prompt_ids: list[int] | None = None
    prompt_length: int | None = None


def is_reply(value: Mapping[str, object]) -> bool:
    has_section = isinstance(value.get("logprobs"), Mapping) or isinstance(value.get("error"), Mapping | str)
    return has_section or any(isinstance(value.get(key), list | str) for key in REPLY_KEYS)


def parse_reply(value: object) -> Reply:
    if isinstance(value, list | tuple):
        return Reply([_choice(item) for item in value])
    whole = Settings(value)
    require("error" not in whole, f"the reply is an error: {whole.raw('error', '')!s:.200}")
    section = whole
    if "choices" in whole:
        choices = whole.get("choices", list)
        require(len(choices) == 1, f"the reply has {len(choices)} choices; ask for one")
        section = Settings(choices[0], "choices.0.")
    listed = (part.get(key, list, []) for part in (section, whole) for key in ("prompt_token_ids", *PROMPT_KEYS))
    prompt_ids: list[int] = next(filter(None, listed), [])
    require(all(type(token) is int for token in prompt_ids), "the prompt's ids must be whole numbers")
    prompt_length = whole.section("usage").get("prompt_tokens", int, 0) or whole.get("tokens_evaluated", int, 0)
    return Reply(_choices(section), _text(section), prompt_ids or None, prompt_length or None)


def _choices(section: Settings) -> list[Choice]:
    listed = section.section("logprobs") if "logprobs" in section else section
    for key in ("completion_probabilities", "content"):
        if isinstance(listed.raw(key, ""), list):
            return [_choice(item) for item in listed.raw(key)]
    if "token_logprobs" in listed:
        return _from_columns(listed)
    tokens = section.get("token_ids", list, []) or listed.get("tokens", list, [])
    return [_choice(token) for token in tokens]


def _from_columns(listed: Settings) -> list[Choice]:
    """The form of /v1/completions, with a list for each field."""
    tokens = listed.get("tokens", list)
    own = listed.get("token_logprobs", list)
    best = listed.get("top_logprobs", list, [{}] * len(tokens))
    require(len(tokens) == len(own) == len(best), "tokens, token_logprobs and top_logprobs differ in length")
    choices = []
    for token, log_probability, others in zip(tokens, own, best, strict=True):
        pairs = [(token, log_probability), *Settings(others or {}, "top_logprobs.").values.items()]
        choices.append(Choice(_token(token), [(_token(other), _number(value)) for other, value in pairs]))
    return choices


def _text(section: Settings) -> str:
    texts = (section.raw("text", ""), section.section("message").raw("content", ""), section.raw("content", ""))
    return next((text for text in texts if text and isinstance(text, str)), "")


def _choice(item: object) -> Choice:
    if not isinstance(item, Mapping):
        return Choice(_token(item), [])
    entry = Settings(item)
    entries = [entry, *(Settings(other, "top_logprobs.") for other in entry.get("top_logprobs", list, []))]
    pairs = [(_named(one), _number(one.raw("logprob"))) for one in entries if "logprob" in one]
    return Choice(_named(entry), pairs)


def _named(entry: Settings) -> Token:
    if "id" in entry:
        return entry.get("id", int)
    token = _token(entry.raw("token"))
    data = entry.get("bytes", list, [])
    if isinstance(token, str) and data and all(type(byte) is int and 0 <= byte < 256 for byte in data):
        return bytes(data).decode(errors="replace")  # The text leaves out what is only part of a character.
    return token


def _token(given: object) -> Token:
    if isinstance(given, Integral) and not isinstance(given, bool):
        return int(given)
    if not isinstance(given, str):
        raise RefzooError(f"a token is an id or a text, not a {type(given).__name__}")
    number = given.removeprefix(ID_PREFIX)
    return int(number) if number != given and number.isdecimal() and len(number) < 12 else given


def _number(given: object) -> float:
    if given == -math.inf:
        return -FIGURE_LIMIT
    if not isinstance(given, int | float) or not abs(given) < FIGURE_LIMIT:
        raise RefzooError(f"a log-probability must be a finite number, not {given!r:.40}")
    return float(given)
