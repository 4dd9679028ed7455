"""Answering System One requests."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, cast

from torch import Tensor

from refzoo.loaders.progress import progress
from refzoo.loaders.wrappers import unwrapped_tree
from refzoo.models import Decision2, Decision2Config
from refzoo.ops.errors import RefzooError, blame, require

from ..batching import groups
from ..hooks import Patterns, explain_non_finite
from ..model import Model
from .branches import option_logits
from .explaining import Explanation, Method, explanation
from .questions import (
    Payload,
    Question,
    Questions,
    Request,
    Row,
    error_answer,
    overflow,
    parse_question,
    parse_request,
    payload_text,
)
from .response import Answer, Response, Usage

WINDOW = 32  # This many requests are tokenized and sorted into batches together.


class Prepared(NamedTuple):
    """A request's questions by id: those that can run, with their rows, and the errors of the others."""

    questions: dict[str, Question]
    rows: dict[str, Row]
    errors: dict[str, Answer]


class DecisionModel(Model[Decision2, Decision2Config]):
    task = "decision"
    command = "decide"
    decodes = False

    def system_one(self, state: Payload | None = None, questions: Questions | None = None) -> Response:
        """A bad request raises `RefzooError`. A bad question gets an error answer, and the others are answered."""
        is_whole_request = questions is None and isinstance(state, Mapping) and "questions" in state
        require(not is_whole_request, "give the state and the questions apart, as in system_one(**request)")
        return self._respond([parse_request({"state": state, "questions": questions})])[0]

    def system_one_batch(self, requests: Iterable[Mapping[str, object]]) -> list[Response]:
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

    def rows(self, state: Payload | None = None, questions: Questions | None = None) -> dict[str, Row]:
        """Each question's `ids`, `option_rows` and `query_row`. Here a bad question raises."""
        request = parse_request({"state": state, "questions": questions})
        rows = {}
        for key, given in request.questions.items():
            with blame(f"question {key!r}"):
                question = parse_question(given, self.config.max_options)
                rows[key] = question.checked_row(request.state, self.tokenizer, self.config)
        return rows

    def explain(
        self,
        state: Payload,
        question: Mapping[str, object],
        option: str | None = None,
        method: Method = "leave-one-out",
    ) -> Explanation:
        """The logits of one question's answer, their terms, and a weight for each token of the state.

        The weights are for `option`, by default the likeliest. Leaving out each token takes a pass for each;
        "gradient" estimates them all in one backward pass.
        """
        parsed = parse_question(question, self.config.max_options)
        module = cast(Decision2, unwrapped_tree(self.module))
        return explanation(module, self.tokenizer, payload_text(state, "state"), parsed, option, method)

    def activations(  # type: ignore[override]
        self, inputs: Iterable[object], *patterns: Patterns, batch_size: int = 16
    ) -> list[dict[str, dict[str, Tensor]]]:
        """For each request and each of its questions by id, the matching modules' outputs on that question's row."""
        return cast(list[dict[str, dict[str, Tensor]]], super().activations(inputs, *patterns, batch_size=batch_size))

    def _respond(self, requests: Sequence[Request]) -> list[Response]:
        prepared = [self._prepare(request) for request in requests]
        logits = option_logits(self.module, [list(each.rows.values()) for each in prepared])
        return [self._response(*parts) for parts in zip(requests, prepared, logits, strict=True)]

    def _prepare(self, request: Request) -> Prepared:
        prepared = Prepared(questions={}, rows={}, errors={})
        state_overflows = self.tokenizer.overflows(request.state, self.config.context)
        for key, given in request.questions.items():
            try:
                question = parse_question(given, self.config.max_options)
            except RefzooError as error:
                prepared.errors[key] = error_answer(given, "invalid_question", error)
                continue
            try:
                if state_overflows:
                    raise overflow(self.config)
                prepared.rows[key] = question.checked_row(request.state, self.tokenizer, self.config)
            except RefzooError as error:
                prepared.errors[key] = error_answer(given, "max_length_exceeded", error)
                continue
            prepared.questions[key] = question
        return prepared

    def _response(self, request: Request, prepared: Prepared, row_logits: Sequence[Tensor]) -> Response:
        answers = dict(prepared.errors)
        input_tokens = 0
        for (key, row), logits in zip(prepared.rows.items(), row_logits, strict=True):
            answers[key] = self._answer(prepared.questions[key], row, logits)
            if "error" not in answers[key]:
                input_tokens += len(row.ids)
        in_order = {key: answers[key] for key in request.questions}
        return Response(model=self.name, answers=in_order, usage=Usage(input_tokens=input_tokens, output_tokens=0))

    def _answer(self, question: Question, row: Row, logits: Tensor) -> Answer:
        def alone() -> Tensor:
            return option_logits(self.module, [[row]])[0][0]

        if not logits.isfinite().all():
            logits = alone()  # A mask does not stop a NaN, so the fault may be another branch's.
        if not logits.isfinite().all():
            return error_answer({"type": question.type}, "invalid_model_output", explain_non_finite(self.module, alone))
        return question.answer(question.probabilities(logits, self.config))
