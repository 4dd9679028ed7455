"""A text backbone, and a head that pools its states into one vector."""

from dataclasses import dataclass, field
from typing import ClassVar, get_args

from torch import Tensor, nn

from refzoo.ops import Pool, UnitLength
from refzoo.ops.errors import require
from refzoo.ops.pooling import Pooling

from .decoder import Decoder
from .heads import PooledConfig, real_tokens

WEB_SEARCH = "Given a web search query, retrieve relevant passages that answer the query"
QWEN_PROMPTS = {"query": f"Instruct: {WEB_SEARCH}\nQuery:", "document": ""}


@dataclass(frozen=True, kw_only=True)
class EmbedderConfig(PooledConfig):
    pooling: Pooling = "last"
    normalises: bool = True  # whether the vector is brought to unit length
    # The other fields act outside the module.
    prompts: dict[str, str] = field(default_factory=QWEN_PROMPTS.copy)  # by name; each stands before the text
    default_prompt_name: str | None = None
    default_dimensions: int | None = None
    uses_chat_template: bool = False  # The prompt is then a system message, and the text a user's.
    similarity: str = "cosine"  # This is kept for sentence-transformers.

    model_type: ClassVar[str] = "embedder"

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.pooling in get_args(Pooling), f"pooling must be last, mean or first, not {self.pooling!r}")
        name = self.default_prompt_name
        require(name is None or name in self.prompts, f"the default prompt {name!r} is not among the prompts")


class Embedder(nn.Module):
    """Token ids [B, T] to vectors [B, D]. Where rows are padded on the right, `lengths` [B] are their own."""

    def __init__(self, config: EmbedderConfig) -> None:
        super().__init__()
        self.config = config
        self.model = Decoder(config.backbone)
        self.pool = Pool(config.pooling)
        self.unit = UnitLength() if config.normalises else nn.Identity()

    def forward(self, ids: Tensor, lengths: Tensor | None = None) -> Tensor:
        return self.unit(self.pool(self.model(ids), real_tokens(ids, lengths)))
