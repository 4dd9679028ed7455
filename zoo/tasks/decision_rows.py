"""Labelled questions, from the three shapes that a row can have."""

import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from refzoo.data.fields import Fields
from refzoo.data.records import read_document
from refzoo.data.rows import some_of, what_it_has
from refzoo.decision.questions import Question, parse_question, parse_request, payload_text
from refzoo.loaders.containers.json_files import parse_json
from refzoo.loaders.plain_numbers import plain
from refzoo.ops.errors import RefzooError, blame, require

from .labels import Choices, as_number, distinct_keys, require_unambiguous, scale_numbers, spelling, yes_or_no

GivenQuestion = Mapping[str, Any] | str | os.PathLike[str]  # a question, its JSON or its file, or only its instructions
QUESTION_KEYS = ("type", "instructions", "criteria", "label")


class Labelled(NamedTuple):
    state: str
    question: Question
    target: list[float]  # in option order; one-hot for a hard label, and zeros for none
    teacher: list[float] | None = None
    id: str = ""
    is_plain: bool = False

    def reordered(self, order: Sequence[int]) -> "Labelled":
        """With its options, and their probabilities, in this order."""
        listed = list(self.question.options.items())
        return self._replace(
            question=replace(self.question, options=dict(listed[index] for index in order)),
            target=[self.target[index] for index in order],
            teacher=self.teacher and [self.teacher[index] for index in order],
        )


def is_plain(row: Mapping[str, Any]) -> bool:
    """Whether it is a text with a label, and not a request or the publisher's row."""
    is_flat = "task_type" in row or isinstance(row.get("options"), list)
    return "questions" not in row and not is_flat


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
    positions = range(len(question.options))
    is_position = label is None or (type(label) is int and label in positions)
    require(is_position, f"label must be a position in options, from 0 to {positions[-1]}, not {label!r}")
    target = [float(position == label) for position in positions]
    teacher = None
    if row.get("teacher_probs") is not None:
        teacher = choices_in(question)._replace(levels=()).distribution(row["teacher_probs"])
    return Labelled(payload_text(row.get("state"), "state"), question, target, teacher)


def _flat_question(row: Mapping[str, Any], max_options: int) -> Question:
    listed = row.get("options")
    if not isinstance(listed, list) or not all(isinstance(option, Mapping) and "key" in option for option in listed):
        raise RefzooError("options must be a list of objects, each with a key and a description")
    require(all(isinstance(option["key"], str) for option in listed), "an option's key must be a string")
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


def choices_in(question: Question) -> Choices:
    """A score's level goes by its description or its number: from 0, unless the descriptions number the levels."""
    choices = Choices(list(question.options), f"the {question.type}'s options", question.type == "noul")
    if question.type != "score":
        return choices
    keys = sorted(question.options, key=int)
    descriptions = [payload_text(question.options[key]) for key in keys]
    numbers = list(map(str, scale_numbers(descriptions))) or keys
    return choices._replace(levels=[*zip(numbers, keys, strict=True), *zip(descriptions, keys, strict=True)])


def table_question(
    given: GivenQuestion | None,
    names: Sequence[str],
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
        if training and known.get("type") == "choice" and "criteria" not in question:
            require_unambiguous(names, known["criteria"])  # A new spelling could be an old option or a new one.
        if known and "criteria" not in question and question.get("type", known["type"]) == known["type"]:
            labels_fit = all(map(choices_in(parse_question(known)).matches, set(names)))
            is_asked_the_same = question.get("instructions") == known["instructions"]
            if labels_fit or (is_asked_the_same and not training):
                question = known | question
        if "criteria" not in question and question.get("type", "choice") == "choice":
            require(names or declared, "there are no labels to take its options from; give it as JSON, with criteria")
            keys = sorted(declared, key=spelling) or distinct_keys(names)
            question |= _options_from(keys, question, known if training else {})
        question.setdefault("type", "choice")
        asked = parse_question(question)
    if known and training:
        offered = choices_in(asked)._replace(levels=())
        lost = [key for key in parse_question(known).options if not offered.matches(key)]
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
    is_noul = "type" not in question and all(yes_or_no(key) is not None for key in keys)
    if all(as_number(key) is not None for key in keys):
        assumed = "it is a yes-or-no question, with 1 as yes" if is_noul else f"its options are just {some_of(keys)}"
        advice = "use names as labels, or give the question as JSON with its type and criteria"
        warnings.warn(f"the question's labels are numbers, so {assumed}; {advice}", stacklevel=3)
    return {"type": "noul"} if is_noul else {"criteria": dict.fromkeys(keys)}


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
