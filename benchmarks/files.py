"""Checkpoints with random weights at the real models' dimensions. Each is made once, in .benchmarks/."""

import random
from pathlib import Path

import torch
from tokenizers import pre_tokenizers

import refzoo
from refzoo.loaders.tokenizers.tokenizer import Tokenizer, frame
from refzoo.loaders.tokenizers.tokenizer_gguf import PRE_TOKENIZERS, byte_level_backend
from refzoo.models import CohereAsrConfig, Qwen3Config
from refzoo.ops import RopeConfig
from refzoo.tiny_models import tiny_model

HOME = Path(__file__).parent.parent / ".benchmarks"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QWEN = {
    "vocab_size": 151_936,
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "num_hidden_layers": 28,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 32_768,
}
QWEN3_5 = {
    "vocab_size": 248_320,
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_hidden_layers": 24,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "rope": RopeConfig(base=10_000_000.0, width=64),
    "layer_types": (),
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "max_position_embeddings": 32_768,
}
SPEECH_TOKENS = 24


def qwen_sized_tokenizer():
    """As many tokens and merges as Qwen's, and about as long."""
    seeded = random.Random(0)
    pieces = sorted(pre_tokenizers.ByteLevel.alphabet())
    merges = []
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    while len(pieces) < 151_643:
        left, right = seeded.choice(pieces), seeded.choice(pieces[:2000])
        if len(left + right) < 8 and left + right not in vocabulary:
            vocabulary[left + right] = len(pieces)
            pieces.append(left + right)
            merges.append((left, right))
    backend = byte_level_backend(vocabulary, merges, PRE_TOKENIZERS["qwen2"])
    backend.add_special_tokens(["<|endoftext|>", "<|im_start|>", "<|im_end|>"])
    return Tokenizer(backend, named={"eos_token": "<|im_end|>", "pad_token": "<|endoftext|>"}, end_ids=(151_645,))


def qwen(kind=None):
    """A BF16 folder, or a GGUF that llama.cpp quantises from it."""
    path = HOME / (f"qwen-{kind}.gguf" if kind else "qwen")
    if path.exists():
        return path
    if not kind:
        return refzoo.LanguageModel(tiny_model("qwen3", **QWEN).module, qwen_sized_tokenizer()).save(path, "bf16")
    return refzoo.load(qwen()).save(path, kind)


def embedder():
    """A BF16 folder in sentence-transformers' layout, at Qwen3-Embedding-0.6B's dimensions."""
    path = HOME / "embedder"
    if not path.exists():
        tokenizer = qwen_sized_tokenizer()
        frame(tokenizer.backend, before=[], after=[tokenizer.token_id("<|endoftext|>")])
        backbone = Qwen3Config(**QWEN | {"vocab_size": 151_669}, tie_word_embeddings=True)
        refzoo.EmbeddingModel(tiny_model("embedder", backbone=backbone).module, tokenizer).save(path, "bf16")
    return path


def qwen3_5(kind=None):
    """Like `qwen`. As in a trained model, some heads remember for long and others forget at once."""
    path = HOME / (f"qwen3_5-{kind}.gguf" if kind else "qwen3_5")
    if path.exists():
        return path
    if kind:
        return refzoo.load(qwen3_5()).save(path, kind)
    module = tiny_model("qwen3_5", **QWEN3_5).module
    for name, weight in module.named_parameters():
        if name.endswith("A_log"):
            weight.data = torch.linspace(-6, 3, len(weight))
    return refzoo.LanguageModel(module, qwen_sized_tokenizer()).save(path, "bf16")


def cohere():
    """Q8_0. Random weights never end a transcript, so the decoder is given positions for SPEECH_TOKENS of them."""
    path = HOME / "cohere-Q8_0.gguf"
    if not path.exists():
        model = tiny_model("cohere_asr", **vars(CohereAsrConfig(max_position_embeddings=10 + SPEECH_TOKENS)))
        model.module.proj_out.bias.data[list(model.tokenizer.end_ids)] = -100
        model.save(path, "q8_0")
    return path
