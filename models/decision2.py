"""Decision 2.0: a text backbone, and a head that gives one logit to each option of a question."""

import math
from dataclasses import dataclass, field
from typing import ClassVar

import torch
from torch import Tensor, nn

from refzoo.ops import KVCache, LayerNorm
from refzoo.ops.devices import run_where_it_lies
from refzoo.ops.errors import require

from .decoder import Decoder
from .heads import HeadConfig
from .parts import Float32Part

QUESTION_TYPES = ("choice", "noul", "score")


@dataclass(frozen=True, kw_only=True)
class Decision2Config(HeadConfig):
    head_dim: int = 256  # the head's width; attention has a head_dim of its own, in `backbone`
    layer_norm_eps: float = 1e-5
    max_input_tokens: int = 8192
    max_options: int = 255
    # Both act on the logits, after the module: offsets by a score's level count, divisors by question type.
    score_bias: dict[int, tuple[float, ...]] = field(default_factory=dict)
    temperatures: dict[str, float] = field(default_factory=dict)

    model_type: ClassVar[str] = "decision2"

    def __post_init__(self) -> None:
        for levels, offsets in self.score_bias.items():
            require(len(offsets) == levels, f"the score bias for {levels} levels has {len(offsets)} offsets")

    @property
    def context(self) -> int:
        """The longest row."""
        return self.backbone.chosen_context or self.max_input_tokens


class DecisionHead(Float32Part):
    """key(c) · query(q) / √width + scalar(gelu(candidate_mlp(c) + query_mlp(q))), on normed c and q."""

    def __init__(self, hidden_size: int, width: int, eps: float = 1e-5) -> None:
        super().__init__()
        self.candidate_norm = LayerNorm(hidden_size, eps)
        self.query_norm = LayerNorm(hidden_size, eps)
        self.key = nn.Linear(hidden_size, width, bias=False)
        self.query = nn.Linear(hidden_size, width, bias=False)
        self.bilinear_term = nn.Identity()
        self.candidate_mlp = nn.Linear(hidden_size, width)
        self.query_mlp = nn.Linear(hidden_size, width, bias=False)
        self.activation = nn.GELU()  # the exact form, with erf
        self.scalar = nn.Linear(width, 1, bias=False)
        self.mlp_term = nn.Identity()
        nn.init.normal_(self.scalar.weight, std=0.01)

    def forward(self, candidates: Tensor, query: Tensor) -> Tensor:
        """Hidden states of Q questions' options [Q, options, D] and queries [Q, D], to logits [Q, options]."""
        dtype = self.query_norm.weight.dtype
        with torch.autocast(query.device.type, enabled=False):
            c = self.candidate_norm(candidates.to(dtype))
            q = self.query_norm(query.to(dtype)[..., None, :])
            products = self.key(c) * self.query(q)
            bilinear = self.bilinear_term(products.sum(-1) / math.sqrt(products.shape[-1]))
            mlp = self.mlp_term(self.scalar(self.activation(self.candidate_mlp(c) + self.query_mlp(q)))[..., 0])
            return bilinear + mlp


class Decision2(nn.Module):
    def __init__(self, config: Decision2Config) -> None:
        super().__init__()
        self.config = config
        self.model = Decoder(config.backbone)
        self.head = DecisionHead(config.backbone.hidden_size, config.head_dim, config.layer_norm_eps)

    def forward(
        self,
        ids: Tensor,
        option_rows: Tensor,
        query_rows: Tensor,
        positions: Tensor | None = None,
        mask: Tensor | None = None,
        cache: KVCache | None = None,
        sequences: Tensor | None = None,
    ) -> Tensor:
        """Logits [Q, options] of the questions in `ids` [B, T].

        A question reads the tokens at `option_rows` [Q, options] and `query_rows` [Q]. An option row of
        -1 is padding and gets -inf. Question i is in sequence i, unless `sequences` [Q] says otherwise.
        """
        hidden = self.model(ids, positions, mask, cache)
        if sequences is None:
            sequences = torch.arange(len(ids), device=ids.device)
        logits = run_where_it_lies(self.head, hidden[sequences[:, None], option_rows], hidden[sequences, query_rows])
        return logits.masked_fill(option_rows < 0, -torch.inf)
