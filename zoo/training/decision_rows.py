"""Labelled questions, from the three shapes that a row can have."""

import os
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from refzoo.loaders.containers.json_files import parse_json
from refzoo.loaders.plain_numbers import plain
from refzoo.ops.errors import RefzooError, blame, require

from ..decision.questions import Question, parse_question, parse_request, payload_text
from ..records import read_document
from .data_files import some_of, what_it_has
from .fields import Fields
from .labels import Choices, as_number, distinct_keys, label_names, spelling, yes_or_no
from .trained_rows import fingerprint

GivenQuestion = Mapping[str, Any] | str | os.PathLike[str]  # a question, its JSON or its file, or only its instructions
QUESTION_KEYS = ("type", "instructions", "criteria", "label")


class Labelled(NamedTuple):
    state: str
    question: Question
    target: list[float] | None  # in option order; one-hot for a hard label
    teacher: list[float] | None = None
    id: str = ""
    is_plain: bool = False

    def reordered(self, order: Sequence[int]) -> "Labelled":
        """With its options, and their probabilities, in this order."""
        listed = list(self.question.options.items())
        return self._replace(
            question=replace(self.question, options=dict(listed[index] for index in order)),
            target=self.target and [self.target[index] for index in order],
            teacher=self.teacher and [self.teacher[index] for index in order],
        )

    @property
    def fingerprints(self) -> tuple[str, str]:
        """Of the state with its question, in whichever order the options stand; and of the state alone."""
        asked = self.question
        return fingerprint(self.state, asked.type, asked.instructions, asked.options), fingerprint(self.state)

    @property
    def fingerprint(self) -> str:
        """What training records. A plain row is its text, since its question is only an option of the run."""
        with_question, state_alone = self.fingerprints
        return state_alone if self.is_plain else with_question


def is_plain(row: object) -> bool:
    """Whether it is a text with a label, and not a request or the publisher's row."""
    if not isinstance(row, Mapping):
        return False
    is_request = "questions" in row
    is_flat = "task_type" in row or isinstance(row.get("options"), list)
    return not is_request and not is_flat


def has_null_option(row: object) -> bool:
    questions = row.get("questions") if isinstance(row, Mapping) else None
    if not isinstance(questions, Mapping):
        return False
    listed = [question.get("criteria") for question in questions.values() if isinstance(question, Mapping)]
    return any(None in criteria.values() for criteria in listed if isinstance(criteria, Mapping))


def parse_row(row: Fields, question: Mapping[str, Any] | None, max_options: int) -> Iterator[Labelled]:
    if "questions" in row:
        yield from _request_row(row, max_options)
    elif is_plain(row):
        yield _plain_row(row, question, max_options)
    else:
        yield _flat_row(row, max_options)


def _request_row(row: Fields, max_options: int) -> Iterator[Labelled]:
    """A request whose questions each have a label."""
    request = parse_request(row)
    for key, given in request.questions.items():
        with blame(f"question {key!r}"):
            question = parse_question(given, max_options)
            target = choices_in(question).target(given.get("label"))
        for name in given.keys() - QUESTION_KEYS:
            row.leave(f"a question's {name}")
        yield Labelled(request.state, question, target, id=key)


def _plain_row(row: Mapping[str, Any], asked: Mapping[str, Any] | None, max_options: int) -> Labelled:
    shapes = "text and label, or state and questions, or state, task_type and options"
    require("text" in row, f"there is no text; a row has {shapes}, and {what_it_has(row)}")
    question = parse_question(asked, max_options)
    state = payload_text(row["text"], "text")
    return Labelled(state, question, choices_in(question).target(row.get("label")), is_plain=True)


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
        teacher = choices_in(question).distribution(row["teacher_probs"])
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


def choices_in(question: Question) -> Choices:
    return Choices(list(question.options), f"the {question.type}'s options", are_yes_and_no=question.type == "noul")


def table_question(
    given: GivenQuestion | None,
    labels: Iterable[object],
    trained: str | None,
    training: bool,
    declared: Sequence[str] = (),
) -> dict[str, Any]:
    """The question for rows of text and label. `declared` are the names of a `ClassLabel`.

    Options that are not given are those that the model was `trained` on. They come from the labels where
    there are none such, or where the labels have others and the model is to learn them or is asked something else.
    """
    known = parse_json(trained) if trained else {}
    require(given or known, "rows of text and label need a question; give --question 'What is this about?'")
    with blame("the question"):
        question = _read_question(given) if given else {"instructions": known["instructions"]}
        names = label_names(labels)
        if known and _takes_known_options(question, known, names, training):
            question = known | question
        if "criteria" not in question and question.get("type", "choice") == "choice":
            require(names or declared, "there are no labels to take its options from; give it as JSON, with criteria")
            keys = sorted(declared, key=spelling) or distinct_keys(names)
            question |= _options_from(keys, question, known if training else {})
        question.setdefault("type", "choice")
        asked = parse_question(question)
    if known and training:
        lost = [key for key in parse_question(known).options if not choices_in(asked).matches(key)]
        if lost:
            cause = "the model was trained on options that this question lacks, so the export will not offer them"
            warnings.warn(f"{cause}: {some_of(lost)}", stacklevel=2)
    return question


def _options_from(keys: Sequence[str], question: Mapping[str, Any], known: Mapping[str, Any]) -> dict[str, Any]:
    """The type and the criteria that these labels imply. A model that trains on keeps its `known` options."""
    if known.get("type") == "choice":
        old = choices_in(parse_question(known))
        new = [key for key in keys if not old.matches(key)]
        if len(new) < len(keys) or question.get("instructions") == known["instructions"]:
            return {"criteria": known["criteria"] | dict.fromkeys(new)}
    are_numbers = all(as_number(key) is not None for key in keys)
    advice = "if they stand for names, use those as labels"
    if "type" not in question and all(yes_or_no(key) is not None for key in keys):
        if are_numbers:
            assumed = "the labels are 0 and 1, so the question is taken for a yes-or-no question (noul), with 1 as yes"
            warnings.warn(f"{assumed}; {advice}, and if it is one, give it as JSON with its type", stacklevel=3)
        return {"type": "noul"}
    if are_numbers:
        assumed = f"the labels are numbers, so the options that the model reads are just {some_of(keys)}"
        warnings.warn(f"{assumed}; {advice}, or give the question as JSON with criteria", stacklevel=3)
    return {"criteria": dict.fromkeys(keys)}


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


def _takes_known_options(
    question: Mapping[str, Any], known: Mapping[str, Any], names: Sequence[str], training: bool
) -> bool:
    if "criteria" in question or question.get("type", known["type"]) != known["type"]:
        return False
    known_choices = choices_in(parse_question(known))
    labels_fit = all(known_choices.matches(name) for name in set(names))
    is_asked_the_same = question.get("instructions") == known["instructions"]
    return labels_fit or (is_asked_the_same and not training)
