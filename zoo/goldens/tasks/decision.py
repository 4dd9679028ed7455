"""The golden of a decision model: one request, with a pass for each of its questions."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

from refzoo.loaders.containers.settings import Settings
from refzoo.loaders.containers.stored import Stored
from refzoo.loaders.plain_numbers import plain_tree
from refzoo.models import Decision2, Decision2Config, ModelConfig
from refzoo.ops.errors import RefzooError, blame

from ...decision.answering import DecisionModel
from ...decision.questions import Question, Row, parse_question, parse_request
from ...model import AnyModel
from ..inputs import ID_LIMIT, QUESTIONS, Given, Inputs, Pass, read_indices
from ..llama_graphs import graph_of
from ..llama_graphs.graph import Graph
from ..probabilities import Probabilities
from ..runs import Run


@dataclass(frozen=True, kw_only=True)
class DecisionInputs(Inputs):
    request: Mapping[str, Any]  # as JSON
    rows: dict[str, Row]  # by the question's id

    def passes(self) -> dict[str, Pass]:
        rows = enumerate(self.rows.values())
        return {QUESTIONS.prefix(index): Pass(row.ids, option_rows=row.option_rows) for index, row in rows}

    def as_json(self) -> dict[str, Any]:
        questions = [
            {"id": key, "ids": row.ids, "option_rows": row.option_rows, "query_row": row.query_row}
            for key, row in self.rows.items()
        ]
        return {"request": self.request, "questions": questions}


class DecisionRun(Run):
    task = DecisionModel.task
    argument = "request"
    pass_names = QUESTIONS
    logits_path = "head"
    heads = (logits_path,)
    takes_padding = True
    module: Decision2
    inputs: DecisionInputs

    def __init__(self, model: AnyModel, inputs: Inputs) -> None:
        super().__init__(model, inputs)
        self.probabilities = Probabilities()
        self.root["probabilities"] = self.probabilities

    @classmethod
    def start(cls, model: AnyModel, given: Given) -> Self:
        assert isinstance(model, DecisionModel)
        request = given.request
        if not isinstance(request, dict):
            raise RefzooError("a request must be an object with state and questions")
        rows = model.rows(request.get("state"), request.get("questions"))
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
            rows[key] = _read_row(Settings(listed[index], f"inputs.questions.{index}."), key, question)
        return DecisionInputs(request=request, rows=rows)

    @classmethod
    def llama_graph(cls, config: ModelConfig) -> Graph:
        assert isinstance(config, Decision2Config)
        backbone = graph_of(config.backbone)
        return replace(backbone, nodes={**backbone.nodes, "decision_scores": cls.logits_path}, gives_embeddings=True)

    def run_passes(self) -> None:
        for index, (key, row) in enumerate(self.inputs.rows.items()):
            self.prefix = QUESTIONS.prefix(index)
            ids = self.batch_of_one(row.ids)
            logits = self.module(ids, self.batch_of_one(row.option_rows), self.batch_of_one(row.query_row))
            question = parse_question(self.inputs.request["questions"][key])
            self.probabilities(logits, question, self.module.config)


def _read_row(listed: Settings, key: str, question: Question) -> Row:
    if listed.get("id", str) != key:
        raise listed.wrong("id", repr(key))
    ids = read_indices(listed, "ids", ID_LIMIT)
    row = Row(ids, read_indices(listed, "option_rows", len(ids), len(question.options)))
    if listed.get("query_row", int) != row.query_row:
        raise listed.wrong("query_row", f"{row.query_row}, the last token's place")
    return row
