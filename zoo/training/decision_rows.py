"""Labelled questions, from the three shapes that a row can have."""

import hashlib
import math
import os
import re
import unicodedata
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from refzoo.loaders.containers.json_files import parse_json
from refzoo.loaders.plain_numbers import plain
from refzoo.ops.errors import RefzooError, blame, require

from ..arguments import require_number
from ..decision.questions import Question, canonical, parse_question, parse_request, payload_text
from ..records import read_document
from ..terminal import inert_line
from .data_files import LISTED, boolean

GivenQuestion = Mapping[str, Any] | str | os.PathLike[str]  # a question, its JSON or its file, or only its instructions
SUM_TOLERANCE = 0.011  # Thirds that are written as 0.33 pass.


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
        with_question, state_alone = self.fingerprints
        return state_alone if self.is_plain else with_question


def _digest(value: object) -> str:
    return hashlib.sha256(canonical(value).encode()).hexdigest()[:16]


def is_plain(row: object) -> bool:
    """Whether it is a text with a label, and not a request or the publisher's row."""
    if not isinstance(row, Mapping):
        return False
    is_request = "questions" in row
    is_flat = "task_type" in row or isinstance(row.get("options"), list)
    return not is_request and not is_flat


def parse_row(row: Mapping[str, Any], question: Mapping[str, Any] | None, max_options: int) -> Iterator[Labelled]:
    if "questions" in row:
        yield from _request_row(row, max_options)
    elif is_plain(row):
        yield _plain_row(row, question, max_options)
    else:
        yield _flat_row(row, max_options)


def _request_row(row: Mapping[str, Any], max_options: int) -> Iterator[Labelled]:
    """A request whose questions each have a label."""
    request = parse_request(row)
    for key, given in request.questions.items():
        with blame(f"question {key!r}"):
            question = parse_question(given, max_options)
            target = _target(given.get("label"), question)
        yield Labelled(request.state, question, target, id=key)


def _plain_row(row: Mapping[str, Any], asked: Mapping[str, Any] | None, max_options: int) -> Labelled:
    shapes = "text and label, or state and questions, or state, task_type and options"
    require("text" in row, f"there is no text; a row has {shapes}")
    question = parse_question(asked, max_options)
    state = payload_text(row["text"], "text")
    return Labelled(state, question, _target(row.get("label"), question), is_plain=True)


def _flat_row(row: Mapping[str, Any], max_options: int) -> Labelled:
    """The publisher's training row. Its label is a position in `options`, whose order is free for every type."""
    require("target_probs" not in row, "target_probs is not part of this format; soft targets go in teacher_probs")
    question = _flat_question(row, max_options)
    label = plain(row.get("label"))
    target = None
    if label is not None:
        positions = range(len(question.options))
        is_position = type(label) is int and label in positions
        require(is_position, f"label must be a position in options, from 0 to {positions[-1]}, not {label!r}")
        target = [float(position == label) for position in positions]
    teacher = None
    if row.get("teacher_probs") is not None:
        teacher = _distribution(row["teacher_probs"], question)
    return Labelled(payload_text(row.get("state"), "state"), question, target, teacher)


def _flat_question(row: Mapping[str, Any], max_options: int) -> Question:
    listed = row.get("options")
    if not isinstance(listed, list) or not all(map(_is_option, listed)):
        raise RefzooError("options must be a list of objects, each with a key and a description")
    options = {option["key"]: option.get("description") for option in listed}
    require(len(options) == len(listed), "two options have the same key")
    kind = row.get("task_type")
    asked = {"type": kind, "instructions": row.get("instructions"), "criteria": options}
    if kind == "score":
        levels = [str(level) for level in range(len(options))]
        require(options.keys() == set(levels), f"a score's keys must be {', '.join(levels)}")
        asked["criteria"] = [options[level] for level in levels]
    if kind == "noul":
        require(len(options) == 2, "a noul's keys must be false and true")
    checked = parse_question(asked, max_options)
    return Question(checked.type, checked.instructions, options)


def _is_option(option: object) -> bool:
    return isinstance(option, Mapping) and isinstance(option.get("key"), str)


def _target(label: object, question: Question) -> list[float] | None:
    if label is None:
        return None
    if isinstance(label, Mapping):
        return _distribution(label, question)
    key = _option_key(label, question)
    return [float(option == key) for option in question.options]


def _spelling(label: object) -> str:
    """Without what typing and spreadsheets change: case, width, a full stop at the end, or the .0 of a whole number."""
    folded = unicodedata.normalize("NFKC", str(plain(label))).strip().casefold()
    return re.sub(r"(?<=\d)\.0+$|(?<=.)\.$", "", folded)


def _matches(label: object, question: Question) -> list[str]:
    """The keys of the options that the label may mean."""
    if isinstance(label, str) and label in question.options:
        return [label]
    spelt = _spelling(label)
    if question.type == "noul":
        spelt = _spelling(boolean(spelt))
    return [key for key in question.options if _spelling(key) == spelt]


def _option_key(label: object, question: Question) -> str:
    matches = _matches(label, question)
    if len(matches) != 1:
        options = inert_line(", ".join(question.options))
        raise RefzooError(f"the label {label!r} is not one of the {question.type}'s options: {options}")
    return matches[0]


def _distribution(given: object, question: Question) -> list[float]:
    if not isinstance(given, Mapping):
        raise RefzooError("a soft label maps option keys to probabilities from 0 to 1")
    shares = {}
    for label, share in given.items():
        key = _option_key(label, question)
        shares[key] = require_number(f"the probability of {label!r}", share, allow_zero=True, most=1)
    total = math.fsum(shares.values())
    require(abs(total - 1) <= SUM_TOLERANCE, f"the probabilities add up to {total:.4g}, not 1")
    return [shares.get(key, 0.0) / total for key in question.options]


def table_question(
    given: GivenQuestion | None, labels: Iterable[object], trained: str | None, training: bool
) -> dict[str, Any]:
    """The question for rows of text and label.

    Options that are not given are those that the model was `trained` on. They come from the labels where
    there are none such, or where the labels have others and the model is to learn them or is asked something else.
    """
    known = parse_json(trained) if trained else {}
    require(given or known, "rows of text and label need a question; give --question 'What is this about?'")
    with blame("the question"):
        question = _read_question(given) if given else {"instructions": known["instructions"]}
        names = _label_names(labels)
        if known and _takes_known_options(question, known, names, training):
            question = known | question
        if "criteria" not in question and question.get("type", "choice") == "choice":
            require(names, "there are no labels to take its options from; give it as JSON, with criteria")
            all_yes_or_no = all(boolean(_spelling(name)) is not None for name in names)
            if all_yes_or_no and "type" not in question:
                question["type"] = "noul"
            else:
                question["criteria"] = _options(names)
        question.setdefault("type", "choice")
        parse_question(question)
    return question


def _read_question(given: GivenQuestion) -> dict[str, Any]:
    is_file_name = isinstance(given, str) and given.lower().endswith(".json")
    question: object = given
    if isinstance(given, str) and not is_file_name:
        question = parse_json(given) if given.lstrip().startswith("{") else {"instructions": given}
    elif isinstance(given, str | os.PathLike):
        question = read_document(Path(given))
    if not isinstance(question, Mapping):
        raise RefzooError("it must be a text, or an object with type, instructions and criteria")
    return dict(question)


def _label_names(labels: Iterable[object]) -> list[str]:
    """Each hard label, and each key of a soft one."""
    names = []
    for label in labels:
        for name in label if isinstance(label, Mapping) else [label]:
            names.append(str(plain(name)).strip())
    return names


def _takes_known_options(
    question: Mapping[str, Any], known: Mapping[str, Any], names: Sequence[str], training: bool
) -> bool:
    if "criteria" in question or question.get("type", known["type"]) != known["type"]:
        return False
    known_question = parse_question(known)
    labels_fit = all(_matches(name, known_question) for name in set(names))
    is_asked_the_same = question.get("instructions") == known["instructions"]
    return labels_fit or (is_asked_the_same and not training)


def _options(labels: Sequence[str]) -> dict[str, None]:
    """One for each label, however it is typed, under its commonest spelling."""
    spellings: dict[str, Counter[str]] = defaultdict(Counter)
    for label in sorted(labels, reverse=True):
        spellings[_spelling(label)][label] += 1
    counts = {}
    for key in sorted(spellings):
        commonest, _ = spellings[key].most_common(1)[0]
        counts[commonest] = spellings[key].total()
    rare = [label for label, count in counts.items() if count == 1]
    if 0 < len(rare) < len(counts):
        listed = inert_line(", ".join(rare[:LISTED]))
        warnings.warn(f"these labels occur once, and become options; check for typos: {listed}", stacklevel=2)
    return dict.fromkeys(counts)
