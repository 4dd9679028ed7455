"""The golden of a decision model: one request, with a pass for each of its questions."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self, cast

from torch import Tensor, nn

from refzoo.decision.answering import DecisionModel, QuestionRow
from refzoo.decision.questions import Question, parse_question, parse_request
from refzoo.goldens.record.inputs import ID_LIMIT, QUESTIONS, Inputs, Pass, read_indices
from refzoo.goldens.record.runs import Run
from refzoo.loaders.containers.settings import Settings
from refzoo.loaders.containers.stored import Stored
from refzoo.loaders.plain_numbers import plain_tree
from refzoo.model import AnyModel
from refzoo.models import Decision2, Decision2Config
from refzoo.ops.errors import blame


class Probabilities(nn.Module):
    """A question's logits [1, options] to its probabilities."""

    def forward(self, logits: Tensor, question: Question, config: Decision2Config) -> Tensor:
        by_option = question.probabilities(logits[0], config)
        return logits.new_tensor([list(by_option.values())])


@dataclass(frozen=True, kw_only=True)
class DecisionInputs(Inputs):
    request: Mapping[str, Any]  # as JSON
    rows: dict[str, QuestionRow]  # by the question's id

    def passes(self) -> dict[str, Pass]:
        rows = enumerate(self.rows.values())
        return {QUESTIONS.prefix(index): Pass(row.ids, option_rows=row.option_rows) for index, row in rows}

    def as_json(self) -> dict[str, Any]:
        questions = [
            {"id": key, "ids": row.ids, "option_rows": row.option_rows, "query_row": len(row.ids) - 1}
            for key, row in self.rows.items()
        ]
        return {"request": self.request, "questions": questions}


class DecisionRun(Run):
    task = DecisionModel.task
    pass_names = QUESTIONS
    logits_path = "head"
    heads = (logits_path,)
    takes_padding = True
    module: Decision2
    inputs: DecisionInputs

    def __init__(self, model: AnyModel, inputs: Inputs) -> None:
        super().__init__(model, inputs)
        self.root["probabilities"] = Probabilities()

    @classmethod
    def start(cls, model: DecisionModel, request: Mapping[str, Any]) -> Self:
        rows = cast(dict[str, QuestionRow], model.input_rows(request))
        return cls(model, DecisionInputs(request=plain_tree(request), rows=rows))

    @classmethod
    def read_inputs(cls, inputs: Settings, stored: Mapping[str, Stored]) -> DecisionInputs:
        with blame("inputs.request"):
            request = inputs.get("request", dict)
            questions = {key: parse_question(given) for key, given in parse_request(request).questions.items()}
        listed = inputs.get("questions", list)
        if len(listed) != len(questions):
            raise inputs.wrong("questions", "a list with a row for each question of the request")
        rows = {}
        for index, (key, question) in enumerate(questions.items()):
            row = Settings(listed[index], f"inputs.questions.{index}.")
            row.expect({"id": key})
            ids = read_indices(row, "ids", ID_LIMIT)
            rows[key] = QuestionRow(ids, read_indices(row, "option_rows", len(ids), len(question.options)), question)
        return DecisionInputs(request=request, rows=rows)

    def run_passes(self) -> None:
        for index, row in enumerate(self.inputs.rows.values()):
            self.prefix = QUESTIONS.prefix(index)
            self.root["probabilities"](self.eager.run_rows([row]), row.question, self.module.config)
