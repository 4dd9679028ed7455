"""The goldens of a classifier and of a reranker: a few logits, and their probabilities."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import ClassVar, Self

import torch
from torch import Tensor, nn

from refzoo.goldens.record.measures import error_of, unit_roundoff
from refzoo.model import AnyModel
from refzoo.models import Classifier, Reranker
from refzoo.models.reranker import filled
from refzoo.ops.errors import blame, require
from refzoo.pooled.classifying import ClassifierModel
from refzoo.pooled.reranking import RerankModel

from .pooled import POOL, PooledInputs, PooledRun

SCORE = "score"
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


class FromLogits(nn.Module):
    """Logits [B, labels] to the probabilities of the first `kept` labels."""

    def __init__(self, exclusive: bool, kept: int) -> None:
        super().__init__()
        self.exclusive = exclusive
        self.kept = kept

    def forward(self, logits: Tensor) -> Tensor:
        probabilities = logits.softmax(-1) if self.exclusive else logits.sigmoid()
        return probabilities[:, : self.kept]


class ScoringRun(PooledRun):
    logits_path = SCORE
    result_path: ClassVar[str]
    module: Classifier | Reranker

    def read_out(self, output: Tensor) -> None:
        if self.result_path in self.root:  # Without it, the logits are the result.
            self.root[self.result_path](output)

    def expected_noise(
        self, exact_pooled: Tensor | None, dtype: torch.dtype, given: Collection[str]
    ) -> dict[str, float]:
        """The error of one or two numbers is often tiny by chance. That of the wide vector before them is not."""
        assert exact_pooled is not None
        assert self.pooled is not None
        pooled = exact_pooled.double()
        weight = self.module.score.weight.detach().cpu().double()
        logits = weight @ pooled
        rounding = unit_roundoff(dtype) ** 2 / 3
        channel_variance = (self.pooled.double() - pooled).square().mean() + rounding * pooled.square().mean()
        own_variances = rounding * logits.square()
        variances = weight.square().sum(1) * channel_variance + own_variances
        noise = {SCORE: error_of(SCORE, logits + variances.sqrt(), logits)}
        if self.result_path in self.root:
            from_logits = self.root[self.result_path].forward
            shifts = (own_variances if SCORE in given else variances).sqrt().diag()  # Each row moves one logit.
            (exact,) = from_logits(logits[None])
            moved = from_logits(logits + shifts)
            noise[self.result_path] = sum(error_of(self.result_path, row, exact) for row in moved)
        return {key: error for key, error in noise.items() if error < torch.inf}


class ClassificationRun(ScoringRun):
    task = ClassifierModel.task
    result_path = "probabilities"
    short_paths = (SCORE, result_path)
    heads = (POOL, *short_paths)
    model: ClassifierModel

    def __init__(self, model: AnyModel, inputs: PooledInputs) -> None:
        super().__init__(model, inputs)
        config = self.model.config
        if config.activation != "none":
            self.root[self.result_path] = FromLogits(exclusive=config.activation == "softmax", kept=len(config.labels))

    @classmethod
    def start(cls, model: ClassifierModel, prompt: str) -> Self:
        require(isinstance(prompt, str), "a classifier's prompt is one text")
        with blame("the prompt"):
            return cls(model, PooledInputs(prompt=prompt, prompt_ids=list(model.one_row(prompt).ids)))

    def other_ids(self) -> dict[str, list[int]]:
        text = self.inputs.prompt
        texts = {"the white space around the text stripped": text.strip(), "a newline after the text": f"{text}\n"}
        return super().other_ids() | {cause: self.model.tokenizer.encode(other) for cause, other in texts.items()}

    def pad_id(self) -> int:
        own = self.model.config.pad_token_id
        return own if own is not None and 0 <= own < self.model.config.backbone.vocab_size else super().pad_id()


@dataclass(frozen=True, kw_only=True)
class RerankInputs(PooledInputs):
    query: str
    document: str
    instruction: str

    adds_special_tokens = False


class RerankRun(ScoringRun):
    task = RerankModel.task
    inputs_class = RerankInputs
    result_path = "probability"
    short_paths = (SCORE, result_path)
    heads = (POOL, *short_paths)
    model: RerankModel
    inputs: RerankInputs

    def __init__(self, model: AnyModel, inputs: RerankInputs) -> None:
        super().__init__(model, inputs)
        self.root[self.result_path] = FromLogits(exclusive=True, kept=1)

    @classmethod
    def start(cls, model: RerankModel, query: str, document: str, instruction: str | None = None) -> Self:
        with blame("the query and the document"):
            ids = model.input_ids(query, document, instruction)
        if instruction is None:
            instruction = model.config.instruction
        prompt = filled(model.config.template, {"query": query, "document": document, "instruction": instruction})
        inputs = RerankInputs(prompt=prompt, prompt_ids=ids, query=query, document=document, instruction=instruction)
        return cls(model, inputs)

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
