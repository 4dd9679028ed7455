"""Labelled questions, from the three shapes that a row can have."""

import hashlib
import math
import os
from collections.abc import Iterable, Iterator, Mapping
from numbers import Real
from pathlib import Path
from typing import Any, NamedTuple

from refzoo.loaders.json_files import parse_json
from refzoo.ops.errors import RefzooError, blame, require

from ..questions import Question, canonical, parse_question, parse_request, payload_text
from ..records import read_document
from .data_files import boolean


class Labelled(NamedTuple):
    state: str
    question: Question
    target: list[float] | None  # in option order; one-hot for a hard label
    teacher: list[float] | None = None
    id: str = ""

    @property
    def fingerprint(self) -> str:
        """The same for the same row, in whichever order its options stand."""
        row = canonical([self.state, self.question.type, self.question.instructions, self.question.options])
        return hashlib.sha256(row.encode()).hexdigest()[:16]


def parse_row(row: Mapping[str, Any], question: Mapping[str, Any] | None, max_options: int) -> Iterator[Labelled]:
    if "questions" in row:
        request = parse_request(row)
        for key, given in request.questions.items():
            with blame(f"question {key!r}"):
                parsed = parse_question(given, max_options)
                labelled = Labelled(request.state, parsed, _target(given.get("label"), parsed), id=key)
            yield labelled
    elif "task_type" in row or "options" in row:
        yield _flat_row(row, max_options)
    else:
        require("text" in row, "a row needs state and questions; or state, task_type and options; or text and label")
        parsed = parse_question(question, max_options)
        yield Labelled(payload_text(row["text"], "text"), parsed, _target(row.get("label"), parsed))


def _flat_row(row: Mapping[str, Any], max_options: int) -> Labelled:
    """The publisher's training row. Its label is a position in `options`, whose order is free for every type."""
    require("target_probs" not in row, "target_probs is not part of this format; soft targets go in teacher_probs")
    listed, kind, label = row.get("options"), row.get("task_type"), row.get("label")
    shaped = isinstance(listed, list) and all(
        isinstance(option, Mapping) and isinstance(option.get("key"), str) for option in listed
    )
    require(shaped, "options must be a list of objects, each with a key and a description")
    options = {option["key"]: option.get("description") for option in row["options"]}
    require(len(options) == len(row["options"]), "two options have the same key")
    levels = [str(level) for level in range(len(options))]
    require(kind != "score" or options.keys() == set(levels), f"a score's keys must be {', '.join(levels)}")
    require(kind != "noul" or len(options) == 2, "a noul's keys must be false and true")
    criteria = [options[level] for level in levels] if kind == "score" else options
    checked = parse_question({"type": kind, "instructions": row.get("instructions"), "criteria": criteria}, max_options)
    question = Question(checked.type, checked.instructions, options)
    is_position = type(label) is int and 0 <= label < len(options)
    require(
        label is None or is_position,
        f"label must be a position in options, from 0 to {len(options) - 1}, not {label!r}",
    )
    target = None if label is None else [float(index == label) for index in range(len(options))]
    teacher = None if row.get("teacher_probs") is None else _distribution(row["teacher_probs"], question)
    return Labelled(payload_text(row.get("state"), "state"), question, target, teacher)


def _target(label: Any, question: Question) -> list[float] | None:
    if label is None:
        return None
    if isinstance(label, Mapping):
        return _distribution(label, question)
    key = _option_key(label, question)
    return [float(option == key) for option in question.options]


def _option_key(label: Any, question: Question) -> str:
    if isinstance(label, str) and label in question.options:
        return label
    spelt = str(boolean(label) if question.type == "noul" else label).strip().casefold()
    if question.type != "choice":
        spelt = spelt.removesuffix(".0")
    matches = [key for key in question.options if key.strip().casefold() == spelt]
    if len(matches) != 1:
        raise RefzooError(
            f"the label {label!r} is not one of the {question.type}'s options: {', '.join(question.options)}"
        )
    return matches[0]


def _distribution(given: Any, question: Question) -> list[float]:
    numbers = isinstance(given, Mapping) and all(isinstance(p, Real) and 0 <= float(p) <= 1 for p in given.values())
    require(numbers, "a soft label maps option keys to probabilities from 0 to 1")
    shares = {_option_key(key, question): float(p) for key, p in given.items()}
    total = math.fsum(shares.values())
    require(abs(total - 1) <= 0.011, f"the probabilities add up to {total:.4g}, not 1")  # thirds as 0.33 pass
    return [shares.get(key, 0.0) / total for key in question.options]


def table_question(given: Any, labels: Iterable[Any], trained: str | None) -> dict[str, Any]:
    """The question for rows of text and label. `given` is a question, its JSON or its file, or only its instructions.

    Options that are not given are those of the question that the model was `trained` on, or else the labels.
    """
    known = parse_json(trained) if trained else {}
    require(given or known, "rows of text and label need a question; give --question 'What is this about?'")
    with blame("the question"):
        if isinstance(given, os.PathLike) or (isinstance(given, str) and given.lower().endswith(".json")):
            given = read_document(Path(given))
        elif isinstance(given, str):
            given = parse_json(given) if given.lstrip().startswith("{") else {"instructions": given}
        require(
            isinstance(given or known, Mapping), "it must be a text, or an object with type, instructions and criteria"
        )
        question = dict(given or known)
        if question.items() <= known.items():
            question = known
        spellings = {text.casefold(): text for text in sorted(str(label).strip() for label in labels)}
        question.setdefault(
            "type", "noul" if "criteria" not in question and None not in map(boolean, spellings) else "choice"
        )
        if question["type"] == "choice":
            question.setdefault("criteria", {spellings[key]: None for key in sorted(spellings)})
        parse_question(question)
    return question
