"""Answering System One requests."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from torch import Tensor

from refzoo.loaders.progress import progress
from refzoo.models import Decision2, Decision2Config
from refzoo.ops.errors import RefzooError, blame, require

from ..batching import groups
from ..display import BLUE, GREY, RED, Report, bar, chip, heading, join, note, shorten, table
from ..hooks import explain_non_finite
from ..model import Model
from .branches import option_logits
from .questions import Question, Request, Row, error_answer, overflow, parse_question, parse_request

WINDOW = 32  # requests that are tokenized and sorted into batches together


class Response(Report):
    """A dict with `model`, `answers` and `usage`."""

    def _html(self) -> str:
        parts = [heading(f"{key}: {_verdict(answer)}") + _bars(answer) for key, answer in self["answers"].items()]
        return join(parts) + note(f"{self['model']}, {self['usage']['input_tokens']:,} input tokens")

    def __repr__(self) -> str:
        verdicts = ", ".join(f"{key}: {_verdict(answer)}" for key, answer in self["answers"].items())
        return f"Response({shorten(verdicts, 160)})"


def _verdict(answer: Mapping[str, Any]) -> str:
    value = answer.get("error") or answer[answer["type"]]
    return value if isinstance(value, str) else f"{answer['type']} {value:.3f}"


def _bars(answer: Mapping[str, Any]) -> str:
    if "error" in answer:
        return chip(answer["message"], RED)
    p = answer.get("probabilities") or {"false": 1 - answer["noul"], "true": answer["noul"]}
    labels = {key: f"{key}: {shorten(text)}" for key, text in answer.get("legend", {}).items()}
    return table(
        (labels.get(key, key), bar(share, BLUE if share == max(p.values()) else GREY)) for key, share in p.items()
    )


class DecisionModel(Model[Decision2, Decision2Config]):
    task = "decision"
    command = "decide"
    decodes = False

    def system_one(self, state: Any = None, questions: Any = None) -> Response:
        """A bad request raises `RefzooError`. A bad question gets an error answer, and the others are answered."""
        whole = questions is None and isinstance(state, Mapping) and "questions" in state
        require(not whole, "give the state and the questions apart, as in system_one(**request)")
        return self._respond([parse_request({"state": state, "questions": questions})])[0]

    def system_one_batch(self, requests: Iterable[Mapping[str, Any]]) -> list[Response]:
        """Answers many requests, each a dict with `state` and `questions`, in batches and in order."""
        require(
            isinstance(requests, Iterable) and not isinstance(requests, Mapping | str),
            "give a list of requests; for one, use system_one",
        )
        parsed = []
        for index, request in enumerate(requests):
            with blame(f"request {index}"):
                parsed.append(parse_request(request))
        windows = groups(progress("Deciding", "requests", parsed), lambda window: len(window) <= WINDOW)
        return [response for window in windows for response in self._respond(window)]

    def rows(self, state: Any = None, questions: Any = None) -> dict[str, Row]:
        """Each question's `ids`, `option_rows` and `query_row`. Here a bad question raises."""
        request = parse_request({"state": state, "questions": questions})
        rows = {}
        for key, given in request.questions.items():
            with blame(f"question {key!r}"):
                question = parse_question(given, self.config.max_options)
                rows[key] = question.checked_row(request.state, self.tokenizer, self.config)
        return rows

    def _respond(self, requests: Sequence[Request]) -> list[Response]:
        prepared = [self._prepare(request) for request in requests]
        logits = option_logits(self.module, [[row for _, row in asked.values()] for _, asked in prepared])
        responses = []
        for (answers, asked), results in zip(prepared, logits, strict=True):
            answers |= {key: self._answer(*asked[key], result) for key, result in zip(asked, results, strict=True)}
            tokens = sum(len(row.ids) for key, (_, row) in asked.items() if "error" not in answers[key])
            responses.append(
                Response(model=self.name, answers=answers, usage={"input_tokens": tokens, "output_tokens": 0})
            )
        return responses

    def _prepare(self, request: Request) -> tuple[dict[str, Any], dict[str, tuple[Question, Row]]]:
        """The answers so far, which are the errors, in the request's order; and the questions that can run."""
        answers = dict.fromkeys(request.questions)
        asked = {}
        state_overflows = self.tokenizer.overflows(request.state, self.config.max_input_tokens)
        for key, given in request.questions.items():
            try:
                question = parse_question(given, self.config.max_options)
            except RefzooError as error:
                answers[key] = error_answer(given, "invalid_question", error)
                continue
            try:
                if state_overflows:
                    raise overflow(self.config)
                asked[key] = question, question.checked_row(request.state, self.tokenizer, self.config)
            except RefzooError as error:
                answers[key] = error_answer(given, "max_length_exceeded", error)
        return answers, asked

    def _answer(self, question: Question, row: Row, logits: Tensor) -> dict[str, Any]:
        def alone() -> Tensor:
            return option_logits(self.module, [[row]])[0][0]

        if not logits.isfinite().all():
            logits = alone()  # A mask does not stop a NaN, so the fault may be another branch's.
        if not logits.isfinite().all():
            return error_answer({"type": question.type}, "invalid_model_output", explain_non_finite(self.module, alone))
        return question.answer(question.probabilities(logits, self.config))
