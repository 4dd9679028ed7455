"""Labelled questions, from the three shapes that a row can have."""

import hashlib
import math
import os
import re
import unicodedata
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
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
    is_plain: bool = False

    @property
    def fingerprints(self) -> tuple[str, str]:
        """Of the state with its question, in whichever order the options stand; and of the state alone."""
        asked = [self.state, self.question.type, self.question.instructions, self.question.options]
        return _digest(asked), _digest([self.state])

    @property
    def fingerprint(self) -> str:
        """What training records. A plain row is its text, since its question is only an option of the run."""
        return self.fingerprints[self.is_plain]


def _digest(value: Any) -> str:
    return hashlib.sha256(canonical(value).encode()).hexdigest()[:16]


def is_plain(row: Any) -> bool:
    """Whether it is a text with a label, and not a request or the publisher's row."""
    return isinstance(row, Mapping) and not (
        "questions" in row or "task_type" in row or isinstance(row.get("options"), list)
    )


def parse_row(row: Mapping[str, Any], question: Mapping[str, Any] | None, max_options: int) -> Iterator[Labelled]:
    if "questions" in row:
        request = parse_request(row)
        for key, given in request.questions.items():
            with blame(f"question {key!r}"):
                parsed = parse_question(given, max_options)
                labelled = Labelled(request.state, parsed, _target(given.get("label"), parsed), id=key)
            yield labelled
    elif not is_plain(row):
        yield _flat_row(row, max_options)
    else:
        require(
            "text" in row,
            "there is no text; a row has text and label, or state and questions, or state, task_type and options",
        )
        parsed = parse_question(question, max_options)
        yield Labelled(payload_text(row["text"], "text"), parsed, _target(row.get("label"), parsed), is_plain=True)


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


def _spelling(label: Any) -> str:
    """Without what typing and spreadsheets change: case, width, a full stop at the end, or the .0 of a whole number."""
    return re.sub(r"(?<=\d)\.0+$|(?<=.)\.$", "", unicodedata.normalize("NFKC", str(label)).strip().casefold())


def _matches(label: Any, question: Question) -> list[str]:
    if isinstance(label, str) and label in question.options:
        return [label]
    spelt = _spelling(boolean(_spelling(label)) if question.type == "noul" else label)
    return [key for key in question.options if _spelling(key) == spelt]


def _option_key(label: Any, question: Question) -> str:
    matches = _matches(label, question)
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


def table_question(given: Any, labels: Iterable[Any], trained: str | None, training: bool) -> dict[str, Any]:
    """The question for rows of text and label. `given` is a question, its JSON or its file, or only its instructions.

    Options that are not given are those that the model was `trained` on. They come from the labels where
    there are none such, or where the labels have others and the model is to learn them or is asked something else.
    """
    known = parse_json(trained) if trained else {}
    require(given or known, "rows of text and label need a question; give --question 'What is this about?'")
    with blame("the question"):
        question = _read_question(given) if given else {"instructions": known["instructions"]}
        names = [str(name).strip() for label in labels for name in (label if isinstance(label, Mapping) else [label])]
        if known and "criteria" not in question and question.get("type", known["type"]) == known["type"]:
            fits = all(_matches(name, parse_question(known)) for name in set(names))
            if fits or (not training and question.get("instructions") == known["instructions"]):
                question = known | question
        if "criteria" not in question and question.get("type", "choice") == "choice":
            require(names, "there are no labels to take its options from; give it as JSON, with criteria")
            yes_or_no = "type" not in question and all(boolean(_spelling(name)) is not None for name in names)
            question |= {"type": "noul"} if yes_or_no else {"criteria": _options(names)}
        question.setdefault("type", "choice")
        parse_question(question)
    return question


def _read_question(given: Any) -> dict[str, Any]:
    if isinstance(given, os.PathLike) or (isinstance(given, str) and given.lower().endswith(".json")):
        given = read_document(Path(given))
    elif isinstance(given, str):
        given = parse_json(given) if given.lstrip().startswith("{") else {"instructions": given}
    require(isinstance(given, Mapping), "it must be a text, or an object with type, instructions and criteria")
    return dict(given)


def _options(labels: Sequence[str]) -> dict[str, None]:
    """One for each label, however it is typed, under its commonest spelling."""
    spellings: dict[str, Counter[str]] = defaultdict(Counter)
    for label in sorted(labels, reverse=True):
        spellings[_spelling(label)][label] += 1
    counts = {spellings[key].most_common(1)[0][0]: spellings[key].total() for key in sorted(spellings)}
    if (rare := [label for label, count in counts.items() if count == 1]) and len(rare) < len(counts):
        warnings.warn(
            f"these labels occur once, and become options; check for typos: {', '.join(rare[:20])}", stacklevel=2
        )
    return dict.fromkeys(counts)
