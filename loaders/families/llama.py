"""Llama in files."""

import torch
from torch import Tensor

from refzoo.loaders.dialects.text.family import TINY_SIZES, Family
from refzoo.loaders.dialects.text.folder_keys import FolderKeys
from refzoo.loaders.dialects.text.gguf_keys import BLOCK_ROWS, GgufKeys
from refzoo.loaders.tables import ReorderedRows, Row, Rows
from refzoo.models import Llama, LlamaConfig


def block_rows(config: LlamaConfig) -> Rows:
    """llama.cpp rotates adjacent pairs in this family, so its converter reorders the rows of Q and K to suit."""
    width = config.rope.width or config.head_dim

    def adjacent_order(rows: int) -> Tensor:
        heads = torch.arange(rows).view(-1, config.head_dim)
        return torch.cat((heads[:, 0:width:2], heads[:, 1:width:2], heads[:, width:]), 1).flatten()

    adjacent = ReorderedRows(adjacent_order)
    return {**BLOCK_ROWS, "self_attn.q_proj": Row("attn_q", adjacent), "self_attn.k_proj": Row("attn_k", adjacent)}


FAMILY = Family(
    config=LlamaConfig,
    language_model=Llama,
    folder=FolderKeys(class_prefix="Llama"),
    gguf=GgufKeys(architecture="llama", rope_base=10_000.0),  # Early files leave the base out.
    block_rows=block_rows,
    tiny=LlamaConfig(**TINY_SIZES),
)
