"""Small checkpoints with seeded random weights and working tokenizers, for tests."""

import re
import string
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from tokenizers import AddedToken, pre_tokenizers
from torch import nn

from refzoo.loaders.containers.sources import Source
from refzoo.loaders.registry import TINY_ALIASES, architecture_of, tiny_configs
from refzoo.loaders.tokenizers.tokenizer import Tokenizer
from refzoo.loaders.tokenizers.tokenizer_gguf import PRE_TOKENIZERS, byte_level_backend, sentencepiece_backend
from refzoo.models.cohere_asr import LANGUAGES
from refzoo.ops.errors import require

from .arguments import require_count
from .decision.questions import OPTION, PREFIX, SUFFIX
from .loading import LoadedModel, wrap

COMMON_WORDS = "the of and to in is it you that was for on are with as be at this have from or by not what can"
CHAT_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
SPEECH_CONTROLS = (
    "startoftranscript pnc nopnc startofcontext itn noitn timestamp notimestamp diarize nodiarize emo:undefined"
)


def tiny(architecture: str, out: Source, seed: int = 0, quant: str | None = None) -> Path:
    """Writes a random model of any `model_type` that refzoo runs, as a GGUF or a folder."""
    return tiny_model(architecture, seed).save(out, quant)


def tiny_model(architecture: str, seed: int = 0, **changes: Any) -> LoadedModel:
    """`changes` replace fields of the config."""
    configs = tiny_configs()
    spelt = str(architecture).lower().replace("-", "_")
    name = TINY_ALIASES.get(spelt, spelt)
    require(name in configs, f"the architecture {architecture!r} is not one of {', '.join(configs)}")
    seed = require_count("seed", seed, least=0)
    config = replace(configs[name], **changes)
    kind = architecture_of(config)
    with torch.random.fork_rng(devices=[]):
        module = kind.build(config).eval()
    randomise(module, seed)
    return wrap(module, TOKENIZERS[kind.task](), {"name": f"tiny-{name}"})


@torch.no_grad()
def randomise(module: nn.Module, seed: int) -> nn.Module:
    """Every tensor gets random values, norms and biases too, so that none can be skipped unnoticed."""
    generator = torch.Generator().manual_seed(seed % 2**64)
    for name, tensor in (*module.named_parameters(), *module.named_buffers()):
        if tensor.is_floating_point():
            noise = torch.randn(tensor.shape, generator=generator)
            if tensor.ndim > 1:
                tensor.copy_(noise / tensor[0].numel() ** 0.5)
            else:
                tensor.copy_((0.2 * noise).exp() if name.endswith(("weight", "running_var")) else 0.1 * noise)
    return module


def _prefixes(words: Iterable[str]) -> list[str]:
    """Each word can be merged a letter at a time."""
    return sorted(
        {word[:end] for word in words for end in range(2, len(word) + 1)}, key=lambda piece: (len(piece), piece)
    )


def _text_tokenizer() -> Tokenizer:
    prompt_words = re.findall(r" ?[A-Za-z]+", f"{PREFIX}{OPTION}{SUFFIX}\ndescription\nkey\nuser\nassistant")
    words = [word.replace(" ", "Ġ") for word in prompt_words] + ["Ġ" + word for word in COMMON_WORDS.split()]
    merged = _prefixes(words)
    vocabulary = {piece: index for index, piece in enumerate([*sorted(pre_tokenizers.ByteLevel.alphabet()), *merged])}
    backend = byte_level_backend(vocabulary, [(piece[:-1], piece[-1]) for piece in merged], PRE_TOKENIZERS["qwen2"])
    backend.add_special_tokens(["<|endoftext|>", "<|im_start|>", "<|im_end|>"])
    named = {"eos_token": "<|im_end|>", "pad_token": "<|endoftext|>"}
    tokenizer = Tokenizer(backend, named=named, chat_template=CHAT_TEMPLATE)
    tokenizer.end_ids = tuple(map(tokenizer.token_id, named.values()))
    return tokenizer


def _speech_tokenizer() -> Tokenizer:
    controls = [
        "<unk>",
        "<|nospeech|>",
        "<pad>",
        *(f"<|{name}|>" for name in ("endoftext", *SPEECH_CONTROLS.split(), *LANGUAGES)),
    ]
    pieces = [*_prefixes("▁" + word for word in COMMON_WORDS.split()), *"▁.,'?!", *string.ascii_letters]
    vocabulary = {
        piece: index for index, piece in enumerate([*controls, *(f"<0x{byte:02X}>" for byte in range(256)), *pieces])
    }
    backend = sentencepiece_backend(vocabulary, {piece: -rank for rank, piece in enumerate(pieces)}, "<unk>", nfkc=True)
    backend.add_tokens([AddedToken(piece, special=True, normalized=False) for piece in controls])
    backend.encode_special_tokens = True
    named = {
        "bos_token": "<|startoftranscript|>",
        "eos_token": "<|endoftext|>",
        "pad_token": "<pad>",
        "unk_token": "<unk>",
    }
    return Tokenizer(backend, named=named, end_ids=(vocabulary["<|endoftext|>"],))


TOKENIZERS = {"text": _text_tokenizer, "decision": _text_tokenizer, "speech": _speech_tokenizer}
