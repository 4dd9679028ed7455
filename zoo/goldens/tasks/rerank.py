"""The golden of a reranker: one query and one document, in its template."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import ClassVar, Self

from refzoo.loaders.containers.settings import Settings
from refzoo.loaders.containers.stored import Stored
from refzoo.models import ModelConfig
from refzoo.models.reranker import filled
from refzoo.ops.errors import blame

from ...classifying.reranking import RerankModel
from ...model import AnyModel
from ..inputs import ID_LIMIT, Given, read_indices
from ..llama_graphs.graph import Graph
from ..readouts import FromLogits
from .pooled import POOL, POOLED_NODE, PooledInputs
from .scoring import SCORE, SCORE_NODE, ScoringRun

# Each is a pattern in the template, and what a port has in its place.
TEMPLATE_MISTAKES = {
    "doubled newlines between the prompt's instruction, query and document": (r"(?<=\})\n", "\n\n"),
    "all of the prompt's newlines doubled": (r"\n", "\n\n"),
    "missing newlines between the prompt's instruction, query and document": (r"(?<=\})\n", ""),
    "a missing newline at the prompt's end": (r"\n\Z", ""),
    "missing newlines at the prompt's end, as when it is stripped": (r"\s+\Z", ""),
    "a newline too many at the prompt's end": (r"\Z", "\n"),
    "single newlines where the prompt has two": (r"\n\n", "\n"),
    "no space before the query": (r" (?=\{query\})", ""),
    "no space before the instruction, the query and the document": (r" (?=\{)", ""),
    "the empty <think> block left out of the prompt": (r"<think>\s*</think>\s*", ""),
    "the system message left out of the prompt": (r"(?s)<\|im_start\|>system.*?<\|im_end\|>\n", ""),
}


@dataclass(frozen=True, kw_only=True)
class RerankInputs(PooledInputs):
    query: str
    document: str
    instruction: str

    adds_special_tokens = False


class RerankRun(ScoringRun):
    task = RerankModel.task
    argument = "query"
    further_arguments = ("document",)
    options = ("instruction",)
    result_path = "probability"
    short_paths = (SCORE, result_path)
    heads = (POOL, *short_paths)
    llama_nodes: ClassVar = {SCORE_NODE: SCORE, POOLED_NODE: result_path}
    model: RerankModel
    inputs: RerankInputs

    def __init__(self, model: AnyModel, inputs: RerankInputs) -> None:
        super().__init__(model, inputs)
        self.add_result(FromLogits(exclusive=True, kept=1))

    @classmethod
    def model_for(cls, model: AnyModel, given: Given) -> AnyModel:
        assert isinstance(model, RerankModel)
        return model.language_model if given.arguments() == ["prompt"] else model

    @classmethod
    def start(cls, model: AnyModel, given: Given) -> Self:
        assert isinstance(model, RerankModel)
        assert given.query is not None
        assert given.document is not None
        with blame("the query and the document"):
            ids = model.input_ids(given.query, given.document, given.instruction)
        instruction = model.config.instruction if given.instruction is None else given.instruction
        texts = {"query": given.query, "document": given.document, "instruction": instruction}
        prompt = filled(model.config.template, texts)
        inputs = RerankInputs(
            prompt=prompt, prompt_ids=ids, query=given.query, document=given.document, instruction=instruction
        )
        return cls(model, inputs)

    @classmethod
    def read_inputs(cls, inputs: Settings, stored: Mapping[str, Stored]) -> RerankInputs:
        return RerankInputs(
            prompt=inputs.get("prompt", str),
            prompt_ids=read_indices(inputs, "prompt_ids", ID_LIMIT),
            query=inputs.get("query", str),
            document=inputs.get("document", str),
            instruction=inputs.get("instruction", str),
        )

    @classmethod
    def llama_graph(cls, config: ModelConfig) -> Graph:
        """As `llama-server --rerank`, which ranks whatever the file says and reports the first value."""
        graph = super().llama_graph(config)
        first_value = {cls.result_path: lambda values: values[..., :1]}
        return replace(graph, rearranged={**graph.rearranged, **first_value}, ranks=True)

    def other_ids(self) -> dict[str, list[int]]:
        config = self.model.config
        query = self.inputs.query
        document = self.inputs.document
        texts = {"query": query, "document": document, "instruction": self.inputs.instruction}
        other_texts = {
            "the default instruction, in place of the given one": {"instruction": config.instruction},
            "the query and the document swapped": {"query": document, "document": query},
            "the document filled into a {document} in the query": {"query": query.replace("{document}", document)},
        }
        prompts = {cause: filled(config.template, texts | other) for cause, other in other_texts.items()}
        for cause, (pattern, replacement) in TEMPLATE_MISTAKES.items():
            prompts[cause] = filled(re.sub(pattern, replacement, config.template), texts)
        prompts["the query and the document without the template"] = query + document
        encode = self.model.tokenizer.encode
        return super().other_ids() | {cause: encode(text, add_special_tokens=False) for cause, text in prompts.items()}
