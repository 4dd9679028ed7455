"""The command that runs a decision model."""

import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Unpack

from typer import Argument, Exit, Option

import refzoo
from refzoo.load_options import LoadOptions

from .common import Column, Format, Json, Model, load_as, loads, pairs_in
from .printing import BAD_INPUT, print_error, print_text, print_warning, to_json

if TYPE_CHECKING:
    from refzoo.decision.response import Answer

    from .text_jobs import TextFile

TEXTS_ADVICE = "to label texts instead of answering requests, give --format"


@loads()
def decide(
    model: Model,
    file: Annotated[
        Path,
        Argument(
            help="Requests: one in JSON, a JSON list or JSON Lines. Or texts to label: a file with one per line, "
            "or JSON, CSV, TSV or Parquet rows with a column 'text'. - is standard input, where texts need --format."
        ),
    ] = Path("-"),
    question: Annotated[
        str | None,
        Option(help="The question to ask of each text, as JSON or a .json file. Default: the one it was tuned on."),
    ] = None,
    columns: Column = None,
    format: Format = None,
    as_json: Json = False,
    **options: Unpack[LoadOptions],
) -> None:
    """Answer questions with a decision model.

    Each request has a state and questions, in the System One format. JSON Lines input gives JSON Lines output.
    For a file of texts, it prints one line of JSON per text, in the file's order."""
    from .text_jobs import TextFile

    if question is not None or columns or format or _holds_texts(file):
        texts = TextFile(file, ("text",), pairs_in(columns), format)
        _label(load_as(refzoo.DecisionModel, model, options), texts, question, as_json)
    else:
        _respond(model, file, as_json, options)


def _holds_texts(file: Path) -> bool:
    """Whether it is a table, or its first rows have texts and no questions. A pipe cannot be looked into."""
    from refzoo.data.records import LINES_TRIED, STANDARD_INPUT, first_filled, json_or_error, json_records, text_lines
    from refzoo.data.rows import FORMATS
    from refzoo.loaders.containers.user_paths import user_path

    path = user_path(file)
    form = FORMATS.get(path.suffix.lower())
    if form in ("csv", "tsv", "parquet"):
        return True
    if path == STANDARD_INPUT or not os.path.isfile(path):
        return False
    first, lines = first_filled(text_lines(path))
    if first and form != "json" and not first.startswith(("{", "[")):
        return not any(_has_questions(json_or_error(line)) for line in islice(lines, LINES_TRIED))
    with suppress(refzoo.RefzooError):  # Reading it as requests then reports the fault.
        rows = [row for _, row in islice(json_records(path, lines).records, LINES_TRIED)]
        return any(map(_is_text, rows)) and not any(map(_has_questions, rows))
    return False


def _has_questions(row: object) -> bool:
    return isinstance(row, Mapping) and "questions" in row


def _is_text(row: object) -> bool:
    from refzoo.data.fields import column_name

    return isinstance(row, str) or (isinstance(row, Mapping) and "text" in map(column_name, row))


def _label(model: "refzoo.DecisionModel", texts: "TextFile", given: str | None, as_json: bool) -> None:
    from refzoo.decision.questions import parse_question, payload_text
    from refzoo.ops.errors import blame, require
    from refzoo.tasks.decision_rows import table_question

    trained = model.metadata.get("trained_question")
    example = '{"type": "choice", "instructions": "Which team?", "criteria": {"billing": null, "returns": null}}'
    require(given or trained, f"{model.name} remembers no question to ask of texts; give --question '{example}'")
    question = table_question(given, (), trained, training=False)
    with blame("the question"):
        parsed = parse_question(question, model.config.max_options)

    def check(text: str) -> None:
        parsed.checked_row(payload_text(text, "its text"), model.tokenizer, model.config)

    def run(states: list[str]) -> list["Answer"]:
        responses = model.system_one_batch([{"state": state, "questions": {"q": question}} for state in states])
        return [response.answers["q"] for response in responses]

    def describe(answer: "Answer") -> "Answer":
        if "error" in answer:
            print_warning(f"{texts.path}: a text has no answer: {answer['message']}")
        return answer

    texts.print(texts.windows("Deciding", check, run), describe, as_json)


def _respond(model: str, request_file: Path, as_json: bool, options: LoadOptions) -> None:
    from refzoo.batching import groups
    from refzoo.data.records import first_filled, json_records, text_lines
    from refzoo.decision.answering import WINDOW
    from refzoo.loaders.containers.user_paths import user_path
    from refzoo.loaders.progress import progress

    first, lines = first_filled(text_lines(user_path(request_file)))
    try:
        unit, records = json_records(user_path(request_file), lines)
    except refzoo.RefzooError as error:
        raise refzoo.RefzooError(error if first.startswith("{") else f"{error}; {TEXTS_ADVICE}") from None
    loaded = load_as(refzoo.DecisionModel, model, options)
    faults: dict[int, str] = {}

    def responses() -> Iterator[Mapping[str, object]]:
        for window in groups(progress("Deciding", "requests", records), lambda window: len(window) <= WINDOW):
            faults.update({number: fault for number, request in window if (fault := _fault(request))})
            answered = iter(loaded.system_one_batch([request for number, request in window if number not in faults]))
            for number, _ in window:
                place = f"{request_file}, {unit} {number}" if unit else request_file
                if number in faults:
                    print_error(f"{place}: {faults[number]}")
                    yield {"error": f"{place}: {faults[number]}", unit or "item": number}
                    continue
                response = next(answered)
                for key, answer in response.answers.items():
                    if "error" in answer:
                        print_warning(f"{place}: no answer to {key!r}: {answer['message']}")
                yield response

    indent = 2 if sys.stdout.isatty() and not as_json and unit != "line" else None
    documents = [list(responses())] if unit == "item" else responses()
    for document in documents:
        if not print_text(to_json(document, indent)):
            break
    if user_path(request_file).is_file():  # After a closed pipe, the rest of a file still decides the exit status.
        faults.update({number: fault for number, request in records if (fault := _fault(request))})
    if faults:
        raise Exit(BAD_INPUT)


def _fault(request: object) -> str | None:
    from refzoo.decision.questions import parse_request

    if isinstance(request, refzoo.RefzooError):  # Its line is not JSON.
        return str(request)
    try:
        parse_request(request)
    except refzoo.RefzooError as error:
        return f"{error}; {TEXTS_ADVICE}" if _is_text(request) else str(error)
    return None
