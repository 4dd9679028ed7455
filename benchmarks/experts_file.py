"""A Q4_K_M GGUF at Qwen3-30B-A3B's dimensions, made without ever holding its weights as floats.

llama.cpp quantises a narrow model of the same depth. Each wide tensor is then a random draw from its narrow
namesake's blocks, so it has the type that Q4_K_M gives it, and the values of a real quantisation.
"""

import tempfile
from dataclasses import replace
from pathlib import Path

import torch

from drawn_files import SPREAD, write_drawn
from files import HOME, qwen_sized_tokenizer
from refzoo.loaders.containers.sources import open_source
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
    with tempfile.TemporaryDirectory() as scratch:
        tensors = open_source(narrow.save(Path(scratch, "narrow.gguf"), "q4_k_m")).tensors()

        def pool_of(name):
            kind = tensors[name].kind
            return None if kind == "F32" else (kind, tensors[name].raw().view(-1, block_size(kind)[1]))

        write_drawn(path, replace(narrow.config, **sizes), qwen_sized_tokenizer(), pool_of)


def experts_file():
    path = HOME / "experts-Q4_K_M.gguf"
    if not path.exists():
        write_experts(path, LAYERS, QWEN3_30B)
    return path
