"""Answering System One requests."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple, cast

from torch import Tensor

from refzoo.arguments import require_list
from refzoo.batching import TokenRow, groups
from refzoo.loaders.progress import progress
from refzoo.loaders.wrappers import unwrapped_tree
from refzoo.model import Model
from refzoo.models import Decision2, Decision2Config
from refzoo.ops.errors import RefzooError, blame
from refzoo.patterns import Patterns
from refzoo.watching import explain_non_finite

from .branches import option_logits
from .explaining import Explanation, Method, explanation
from .questions import Payload, Question, Questions, Request, Row, parse_question, parse_request, payload_text, too_long
from .response import Answer, Response, Usage

WINDOW = 32  # This many requests are tokenized and sorted into batches together.


class Asked(NamedTuple):
    """A question that can run."""

    question: Question
    row: Row


@dataclass(frozen=True)
class QuestionRow(TokenRow):
    option_rows: Sequence[int]
    question: Question

    @property
    def kind(self) -> int:
        return len(self.option_rows)


class DecisionModel(Model[Decision2, Decision2Config]):
    task = "decision"
    command = "decide"
    decodes = False
    has_questions = True

    def system_one(self, state: Payload | None = None, questions: Questions | None = None) -> Response:
        """A bad request raises `RefzooError`. A bad question gets an error answer, and the others are answered."""
        return self._respond([parse_request({"state": state, "questions": questions})])[0]

    def system_one_batch(self, requests: Iterable[Mapping[str, object]]) -> list[Response]:
        """Answers many requests, each a dict with `state` and `questions`, in batches and in order."""
        require_list(requests, "request")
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

    def input_rows(self, given: object) -> dict[str, TokenRow]:
        questions = parse_request(given).questions
        rows = self.rows(cast(Mapping[str, Payload], given)["state"], questions)
        asked = {key: parse_question(questions[key], self.config.max_options) for key in rows}
        return {key: QuestionRow(row.ids, row.option_rows, asked[key]) for key, row in rows.items()}

    def _forward(self, ids: Tensor, rows: Sequence[TokenRow], needs_output: bool) -> Tensor:
        options = ids.new_tensor([cast(QuestionRow, row).option_rows for row in rows])
        return self.module(ids, options, ids.new_tensor([len(row.ids) - 1 for row in rows]))

    def result_of(self, row: TokenRow, output: Tensor) -> Tensor:
        question = cast(QuestionRow, row).question
        return (question.biased(output, self.config) / question.temperature(self.config)).to(output)

    def logit_names(self, row: TokenRow) -> list[str]:
        return list(cast(QuestionRow, row).question.options)

    def _respond(self, requests: Sequence[Request]) -> list[Response]:
        prepared = []
        for state, questions in requests:
            overflows = self.tokenizer.overflows(state, self.config.context)  # once, for all of its questions
            prepared.append([self._prepare(state, given, overflows) for given in questions.values()])
        rows = [[one.row for one in each if isinstance(one, Asked)] for each in prepared]
        logits = chain.from_iterable(option_logits(self.module, rows))
        responses = []
        for request, each in zip(requests, prepared, strict=True):
            answers = {}
            usage = Usage(input_tokens=0, output_tokens=0)
            for key, one in zip(request.questions, each, strict=True):
                answers[key] = self._answer(*one, next(logits)) if isinstance(one, Asked) else one
                if isinstance(one, Asked) and "error" not in answers[key]:
                    usage["input_tokens"] += len(one.row.ids)
            responses.append(Response(model=self.name, answers=answers, usage=usage))
        return responses

    def _prepare(self, state: str, given: object, state_overflows: bool) -> Asked | Answer:
        try:
            question = parse_question(given, self.config.max_options)
        except RefzooError as error:
            kind = given.get("type") if isinstance(given, Mapping) else None
            return Answer(type=kind, error="invalid_question", message=str(error))
        try:
            if state_overflows:
                raise too_long(self.config, f"over {self.config.context:,}")
            return Asked(question, question.checked_row(state, self.tokenizer, self.config))
        except RefzooError as error:
            return Answer(type=question.type, error="max_length_exceeded", message=str(error))

    def _answer(self, question: Question, row: Row, logits: Tensor) -> Answer:
        def alone() -> Tensor:
            return option_logits(self.module, [[row]])[0][0]

        if not logits.isfinite().all():
            logits = alone()  # A mask does not stop a NaN, so the fault may be another branch's.
        if not logits.isfinite().all():
            cause = explain_non_finite(self.module, alone)
            return Answer(type=question.type, error="invalid_model_output", message=cause)
        return question.answer(question.probabilities(logits, self.config))
