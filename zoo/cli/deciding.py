"""The command that runs a decision model."""

import sys
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit

import refzoo

from .common import Base, Context, Device, DType, GpuLayers, Json, Model, Packed, Revision, Tokenizer, load_as
from .printing import BAD_INPUT, print_error, print_warning, reader_has_left, to_json

if TYPE_CHECKING:
    from refzoo.decision.response import Answer
    from refzoo.records import Record


def decide(
    model: Model,
    request_file: Annotated[
        Path, Argument(help="One request, a list of them, or JSON Lines; - for standard input.")
    ] = Path("-"),
    revision: Revision = None,
    base: Base = None,
    context: Context = None,
    device: Device = "cpu",
    gpu_layers: GpuLayers = None,
    dtype: DType = "float32",
    packed: Packed = False,
    tokenizer: Tokenizer = None,
    as_json: Json = False,
) -> None:
    """Answer System One requests. JSON Lines in gives JSON Lines out."""
    from refzoo.loaders.containers.user_paths import user_path
    from refzoo.ops.errors import require
    from refzoo.records import STANDARD_INPUT, read_records

    require(request_file == STANDARD_INPUT or user_path(request_file).exists(), f"{request_file}: no such file")
    unit, records = read_records(request_file)
    loaded = load_as(
        refzoo.DecisionModel,
        model,
        revision=revision,
        base=base,
        context=context,
        device=device,
        gpu_layers=gpu_layers,
        dtype=dtype,
        packed=packed,
        tokenizer=tokenizer,
    )
    requests = RequestFile(request_file, unit)
    responses = requests.responses(loaded, records)
    indent = 2 if sys.stdout.isatty() and not as_json else None
    if unit == "line":
        for response in responses:
            print(to_json(response))
    elif unit == "item":
        print(to_json(list(responses), indent))
    else:
        (response,) = responses
        if not requests.has_bad_request:
            print(to_json(response, indent))
    if requests.is_empty:
        print_warning(f"{request_file}: there is no request in it")
    if requests.has_bad_request:
        raise Exit(BAD_INPUT)


class RequestFile:
    """Answers the requests of one file, and reports what is wrong with any by its place there."""

    def __init__(self, path: Path, unit: str) -> None:
        self.path = path
        self.unit = unit
        self.is_empty = True
        self.has_bad_request = False

    def responses(self, model: "refzoo.DecisionModel", records: Iterable["Record"]) -> Iterator[Mapping[str, object]]:
        """A response or an error for each record, for as long as someone reads them."""
        from refzoo.batching import groups
        from refzoo.decision.answering import WINDOW
        from refzoo.loaders.progress import progress

        for window in groups(progress("Deciding", "requests", records), lambda window: len(window) <= WINDOW):
            self.is_empty = False
            errors = {record.number: self._check(record) for record in window}
            if reader_has_left():
                # The rest of a file is still checked, since it decides the exit status. A pipe may never end.
                if self.path.is_file():
                    continue
                return
            sound = [record.value for record in window if not errors[record.number]]
            answered = iter(model.system_one_batch(sound))
            for number, error in errors.items():
                if error:
                    yield {"error": error, self.unit: number}
                else:
                    response = next(answered)
                    self._warn_of_unanswered(number, response.answers)
                    yield response

    def _place(self, number: int) -> str:
        return f"{self.path}, {self.unit} {number}" if self.unit else str(self.path)

    def _check(self, record: "Record") -> str | None:
        """Prints and returns the error of a record that is no request."""
        from refzoo.decision.questions import parse_request

        try:
            if isinstance(record.value, refzoo.RefzooError):
                raise record.value
            parse_request(record.value)
        except refzoo.RefzooError as error:
            message = f"{self._place(record.number)}: {error}"
            print_error(message)
            self.has_bad_request = True
            return message
        return None

    def _warn_of_unanswered(self, number: int, answers: Mapping[str, "Answer"]) -> None:
        causes = [
            f"{key!r} ({answer['error']}: {answer['message']})" for key, answer in answers.items() if "error" in answer
        ]
        if not causes:
            return
        if len(causes) == len(answers):
            summary = "no question was answered"
        else:
            summary = f"no answer to {len(causes)} of {len(answers)} questions"
        print_warning(f"{self._place(number)}: {summary}: {'; '.join(causes)}")
