"""A language model that is asked whether a document answers a query, with only its rows for "yes" and "no"."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor, nn

from refzoo.ops import Pool
from refzoo.ops.devices import run_where_it_lies
from refzoo.ops.errors import require

from .classifier import Score
from .decoder import Decoder
from .embedder import WEB_SEARCH
from .heads import PooledConfig, real_tokens

ANSWERS = ("yes", "no")  # the order of the head's rows
PLACEHOLDER = re.compile(r"\{(instruction|query|document)\}")
QWEN_TEMPLATE = (
    "<|im_start|>system\n"
    "Judge whether the Document meets the requirements based on the Query and the Instruct provided. "
    'Note that the answer can only be "yes" or "no".<|im_end|>\n'
    "<|im_start|>user\n"
    "<Instruct>: {instruction}\n<Query>: {query}\n<Document>: {document}<|im_end|>\n"
    "<|im_start|>assistant\n<think>\n\n</think>\n\n"
)


def filled(template: str, values: Mapping[str, str]) -> str:
    """One pass fills them all, so a placeholder inside a value stays text. One with no value stays too."""
    return PLACEHOLDER.sub(lambda found: values.get(found[1], found[0]), template)


@dataclass(frozen=True, kw_only=True)
class RerankerConfig(PooledConfig):
    template: str = QWEN_TEMPLATE
    instruction: str = WEB_SEARCH  # where the caller gives none

    model_type: ClassVar[str] = "reranker"

    def __post_init__(self) -> None:
        super().__post_init__()
        has_places = {"query", "document"} <= set(PLACEHOLDER.findall(self.template))
        require(has_places, "a reranker's template needs a place for the query and one for the document")


class Reranker(nn.Module):
    """Token ids [B, T] to the logits [B, 2] of yes and no. With padding on the right, `lengths` [B] are the rows'."""

    def __init__(self, config: RerankerConfig) -> None:
        super().__init__()
        self.config = config
        self.model = Decoder(config.backbone)
        self.pool = Pool("last")
        self.score = Score(config.backbone.hidden_size, len(ANSWERS))

    def forward(self, ids: Tensor, lengths: Tensor | None = None) -> Tensor:
        return run_where_it_lies(self.score, self.pool(self.model(ids), real_tokens(ids, lengths)))
