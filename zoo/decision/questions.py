"""System One's requests, prompts and answers, as Decision 2.0's publisher defines them. No model runs here."""

import json
import math
import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from refzoo.batching import common_length
from refzoo.loaders.containers.json_files import check_depth
from refzoo.loaders.plain_numbers import is_array, json_default
from refzoo.loaders.tokenizers.tokenizer import Tokenizer
from refzoo.models.decision2 import QUESTION_TYPES, Decision2Config
from refzoo.ops.errors import RefzooError, blame, require

from .response import Answer

PREFIX = "Context:\n{state}\n\nTask type: {type}\nQuestion:\n{instructions}\nOptions:"
OPTION = "\n<option>\n{option}\n</option>"
SUFFIX = "\n\nSelect the single option best supported by the context and instructions.\nDecision:"
NOUL_DEFAULTS = {"false": "No", "true": "Yes"}
MAX_LEVELS = 10

Payload = str | Mapping[str, object] | Sequence[object]  # A state is a text, or a JSON object or array.
Questions = Mapping[str, object]


class Request(NamedTuple):
    state: str  # as it appears in the prompt
    questions: Mapping[str, Any]  # They are unchecked JSON, since a bad question fails alone.


class Row(NamedTuple):
    """One question's tokens. The head reads each option's last token, and the last of all as the query."""

    ids: list[int]
    option_rows: list[int]

    @property
    def query_row(self) -> int:
        return len(self.ids) - 1


@dataclass(frozen=True)
class Question:
    type: str
    instructions: str
    options: dict[str, Any]  # key to description, in prompt order

    def pieces(self, state: str) -> list[str]:
        """The prompt: its prefix, each option, and its suffix."""
        prefix = PREFIX.format(state=state, type=self.type, instructions=self.instructions)
        options = [canonical({"key": key, "description": description}) for key, description in self.options.items()]
        return [prefix, *(OPTION.format(option=option) for option in options), SUFFIX]

    def row(self, state: str, tokenizer: Tokenizer) -> Row:
        """Each piece is tokenized alone: in one string, its last character would merge with the next newline."""
        prefix, *options, suffix = (tokenizer.encode(piece, add_special_tokens=False) for piece in self.pieces(state))
        ids = list(prefix)
        option_rows = []
        for option in options:
            ids += option
            option_rows.append(len(ids) - 1)
        return Row(ids + suffix, option_rows)

    def checked_row(self, state: str, tokenizer: Tokenizer, config: Decision2Config) -> Row:
        """The row, if it fits. One that is far too long is refused before all of it is tokenized."""
        if tokenizer.overflows("".join(self.pieces(state)), config.context):
            raise too_long(config, f"over {config.context:,}")
        row = self.row(state, tokenizer)
        if len(row.ids) > config.context:
            raise too_long(config, f"{len(row.ids):,}")
        require(max(row.ids) < config.backbone.vocab_size, "the tokenizer gives an id that the model's embedding lacks")
        return row

    def biased(self, logits: Tensor, config: Decision2Config) -> Tensor:
        """The logits in float64, with a score's bias. Training rows may list the levels in any order."""
        offsets = config.score_bias.get(len(self.options)) if self.type == "score" else None
        logits = logits.to("cpu", torch.float64)
        if not offsets:
            return logits
        return logits + logits.new_tensor([offsets[int(key)] for key in self.options])

    def temperature(self, config: Decision2Config) -> float:
        return config.temperatures.get(self.type, 1.0)

    def probabilities(self, logits: Tensor, config: Decision2Config) -> dict[str, float]:
        scaled = self.biased(logits, config) / self.temperature(config)
        return dict(zip(self.options, scaled.softmax(-1).tolist(), strict=True))

    def answer(self, shares: dict[str, float]) -> Answer:
        if self.type == "noul":
            return Answer(type="noul", noul=shares["true"])
        confidence = _confidence(shares)
        if self.type == "choice":
            choice = max(shares, key=lambda key: shares[key])
            return Answer(type="choice", choice=choice, probabilities=shares, confidence=confidence)
        score = sum(int(level) * share for level, share in shares.items())
        legend = {level: payload_text(description) for level, description in self.options.items()}
        return Answer(type="score", score=score, probabilities=shares, confidence=confidence, legend=legend)


def _confidence(shares: Mapping[str, float]) -> float:
    """It is 0 where all options are equally likely, and 1 where one is certain."""
    entropy = -sum(share * math.log(share) for share in shares.values() if share > 0)
    highest_entropy = math.log(len(shares))
    return min(1.0, max(0.0, 1 - entropy / highest_entropy))


def canonical(value: object) -> str:
    compact = (",", ":")
    return json.dumps(
        value, sort_keys=True, separators=compact, ensure_ascii=False, allow_nan=False, default=json_default
    )


def payload_text(value: object, what: str = "a description") -> str:
    """A string as it is; an object or an array as canonical JSON."""
    require(
        isinstance(value, str | dict | list | tuple) or is_array(value),
        f"{what} must be a string, an object or an array, not {_show(value)}",
    )
    with blame(what):
        check_depth(value)
        _check_keys(value)
        try:
            text = value if isinstance(value, str) else canonical(value)
            text.encode()
        except (TypeError, ValueError) as error:
            raise RefzooError(f"not finite JSON in valid Unicode ({error})") from None
    return text


def _check_keys(value: object) -> None:
    if isinstance(value, dict):
        require(all(isinstance(key, str) for key in value), "an object's keys must be strings")
        value = list(value.values())
    if isinstance(value, list | tuple):
        for item in value:
            _check_keys(item)


def _show(value: object) -> str:
    return "null or absent" if value is None else reprlib.repr(value)


def parse_request(request: object) -> Request:
    if not isinstance(request, Mapping):
        raise RefzooError(f"a request must be an object with state and questions, not {_show(request)}")
    state = payload_text(request.get("state"), "state")
    questions = request.get("questions")
    if not isinstance(questions, Mapping) or not questions:
        raise RefzooError(f"questions must be a non-empty object, not {_show(questions)}")
    require(all(isinstance(key, str) and key for key in questions), "each question's id must be a non-empty string")
    return Request(state, questions)


def parse_question(question: object, max_options: int = 255) -> Question:
    if not isinstance(question, Mapping):
        raise RefzooError(f"a question must be an object, not {_show(question)}")
    kind = question.get("type")
    if not isinstance(kind, str) or kind not in QUESTION_TYPES:
        raise RefzooError(f"type must be choice, noul or score, not {_show(kind)}")
    instructions = payload_text(question.get("instructions"), "instructions")
    require(instructions, "instructions must not be empty")
    options = _options(kind, question.get("criteria"), max_options)
    for key, description in options.items():
        payload_text(key, "a key of criteria")
        if description is not None or kind != "choice":
            payload_text(description, f"criteria[{reprlib.repr(key)}]")
    return Question(kind, instructions, options)


def _options(kind: str, criteria: object, max_options: int) -> dict[str, object]:
    if kind == "choice":
        if not isinstance(criteria, Mapping) or not 2 <= len(criteria) <= max_options:
            raise RefzooError(f"a choice's criteria must be an object of 2 to {max_options} options")
        require(all(isinstance(key, str) and key for key in criteria), "a choice's criteria need non-empty string keys")
        return dict(criteria)
    if kind == "score":
        if not isinstance(criteria, list | tuple) or not 2 <= len(criteria) <= MAX_LEVELS:
            raise RefzooError(f"a score's criteria must be a list of 2 to {MAX_LEVELS} levels")
        return {str(level): description for level, description in enumerate(criteria)}
    given = {} if criteria is None else criteria
    if not isinstance(given, Mapping) or not given.keys() <= NOUL_DEFAULTS.keys():
        raise RefzooError('a noul\'s criteria must be null, or an object with no keys but "false" and "true"')
    if len(given) == len(NOUL_DEFAULTS):
        return dict(given)  # Where both are given, their order is the prompt's.
    return {**NOUL_DEFAULTS, **given}


def too_long(config: Decision2Config, count: str) -> RefzooError:
    longest = config.backbone.longest_context
    can_be_longer = config.backbone.context < longest
    advice = f"; load the model with a context (--context) of up to {longest:,}" if can_be_longer else ""
    name = "the chosen context" if config.backbone.chosen_context else "max_input_tokens"
    return RefzooError(f"the question's row has {count} tokens, and {name} is {config.context:,}{advice}")


def shared_length(rows: Sequence[Row]) -> int:
    """The tokens that all rows start with, short of the first one that the head reads."""
    # What the first and the last in sorted order share, all share.
    first = min(row.ids for row in rows)
    last = max(row.ids for row in rows)
    limit = min(row.option_rows[0] for row in rows)
    return min(common_length(first, last), limit)
