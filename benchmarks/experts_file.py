"""A Q4_K_M GGUF at Qwen3-30B-A3B's dimensions, made without ever holding its weights as floats.

llama.cpp quantises a narrow model of the same depth. Each wide tensor is then a random draw from its narrow
namesake's blocks, so it has the type that Q4_K_M gives it, and the values of a real quantisation.
"""

import tempfile
from dataclasses import dataclass, replace
from math import prod
from pathlib import Path

import gguf
import torch

from files import HOME, qwen_sized_tokenizer
from refzoo.loaders.checkpoint import Export, Quantised
from refzoo.loaders.containers.atomic import replacing_file
from refzoo.loaders.containers.sources import open_source
from refzoo.loaders.containers.stored import Stored
from refzoo.loaders.dialects import text_gguf
from refzoo.loaders.dialects.gguf_model import entries
from refzoo.loaders.weights import skeleton
from refzoo.ops.blocks import block_size
from refzoo.tiny_models import tiny_model

QWEN3_30B = {
    "vocab_size": 151_936,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "max_position_embeddings": 40_960,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
}
LAYERS = 4
SPREAD = 0.02  # the standard deviation of a matrix's values


@dataclass(frozen=True)
class DrawnBlocks:
    """Stands in for a `Stored` tensor of `shape`."""

    pool: Stored
    shape: tuple[int, ...]

    @property
    def kind(self):
        return self.pool.kind

    def raw(self):
        values, nbytes = block_size(self.kind)
        blocks = self.pool.raw().view(-1, nbytes)
        return blocks[torch.randint(len(blocks), (prod(self.shape) // values,))]


def narrow_model(layers):
    """Its embedding outweighs what the layers add to it, so each token goes to experts of its own."""
    model = tiny_model("qwen3_moe", num_hidden_layers=layers, moe_intermediate_size=256, tie_word_embeddings=False)
    for weight in model.module.parameters():
        if weight.ndim > 1:
            weight.data.normal_(0, SPREAD)
    model.module.model.embed_tokens.weight.data.normal_(0, 1)
    return model


def write_experts(path, layers, sizes):
    torch.manual_seed(0)
    narrow = narrow_model(layers)
    config = replace(narrow.config, **sizes)
    shapes = {name: tuple(like.shape) for name, like in skeleton(config).state_dict().items()}

    def unquantised(name):
        """A norm or a router."""
        return torch.ones(shapes[name]) if len(shapes[name]) == 1 else SPREAD * torch.randn(shapes[name])

    export = Export(config, shapes, unquantised, "F32", qwen_sized_tokenizer(), {"name": path.stem})
    in_file = entries(export, text_gguf.table(config), lambda _: "F32")
    with tempfile.TemporaryDirectory() as scratch, replacing_file(path) as file:
        pools = open_source(narrow.save(Path(scratch, "narrow.gguf"), "q4_k_m")).tensors()
        drawn = {name: DrawnBlocks(pool, in_file[name].shape) for name, pool in pools.items() if pool.kind != "F32"}
        text_gguf.write(replace(export, quantised=Quantised(gguf.LlamaFileType.MOSTLY_Q4_K_M, drawn)), file)


def experts_file():
    path = HOME / "experts-Q4_K_M.gguf"
    if not path.exists():
        write_experts(path, LAYERS, QWEN3_30B)
    return path
