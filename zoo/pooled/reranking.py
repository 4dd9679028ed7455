"""Scoring documents against a query."""

import reprlib
from functools import partial

from torch import Tensor

from refzoo.batching import TokenRow
from refzoo.models import Reranker, RerankerConfig
from refzoo.models.reranker import ANSWERS, filled
from refzoo.ops.errors import blame, require

from .pooled_model import BATCH_SIZE, PooledModel, Texts


class RerankModel(PooledModel[Reranker, RerankerConfig]):
    task = "rerank"
    command = "rerank"
    activity = "Reranking"

    def rerank(
        self, query: str, documents: Texts, instruction: str | None = None, *, batch_size: int = BATCH_SIZE
    ) -> Tensor:
        """[N]: for each document, the probability of yes against no. `instruction` replaces `config.instruction`.

        The result is float64, since float32 gives 1 to every document whose logit of yes exceeds that of no by 17.
        """
        logits = self.answer_logits(query, documents, instruction, batch_size=batch_size).double()
        scores = logits.softmax(-1)[..., 0]
        cause = "the model is so sure of several documents that their probabilities all round to 1"
        require(len(logits.diff()[scores == 1].unique()) < 2, f"{cause}; rank them by yes − no of answer_logits")
        return scores

    def answer_logits(
        self, query: str, documents: Texts, instruction: str | None = None, *, batch_size: int = BATCH_SIZE
    ) -> Tensor:
        """[N, 2]: the logits of yes and no. Their difference tells apart documents whose probability rounds to 1."""
        with blame("the query"):
            self.input_ids(query, "", instruction)
        ids_of = partial(self.input_ids, query, instruction=instruction)
        return self._outputs(documents, ids_of, len(ANSWERS), batch_size, unit="document")

    def input_ids(self, query: str, document: str, instruction: str | None = None) -> list[int]:
        """The tokens that `rerank` would run for one document."""
        template = self.config.template
        has_place = instruction is None or "{instruction}" in template
        require(has_place, "the model's template has no place for an instruction; leave it out")
        texts = {
            "instruction": self.config.instruction if instruction is None else instruction,
            "query": query,
            "document": document,
        }
        for name, text in texts.items():
            require(isinstance(text, str), f"the {name} must be a string, not {reprlib.repr(text)}")
        return self.text_ids(filled(template, texts), add_special_tokens=False)

    def logit_names(self, row: TokenRow) -> list[str]:
        return list(ANSWERS)

    def input_rows(self, given: object) -> dict[str, TokenRow]:
        require(not isinstance(given, str), "a reranker's input is a pair of a query and a document")
        if isinstance(given, list | tuple) and len(given) == 2 and all(isinstance(text, str) for text in given):
            return {"": TokenRow(self.input_ids(*given))}
        return super().input_rows(given)
