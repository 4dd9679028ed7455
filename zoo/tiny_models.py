"""Small checkpoints with seeded random weights and working tokenizers, for tests."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import torch
from torch import nn

from refzoo.loaders.containers.sources import Source
from refzoo.loaders.registry import TINY_ALIASES, Task, architecture_of, tiny_configs
from refzoo.loaders.tokenizers.tokenizer import Tokenizer
from refzoo.ops.errors import require

from .arguments import require_count
from .decision.answering import DecisionModel
from .loading import LoadedModel, wrap
from .speech.tiny_tokenizer import tiny_speech_tokenizer
from .speech.transcribing import SpeechModel
from .text.language import LanguageModel
from .text.tiny_tokenizer import tiny_text_tokenizer

TOKENIZERS: dict[Task, Callable[[], Tokenizer]] = {
    LanguageModel.task: tiny_text_tokenizer,
    DecisionModel.task: tiny_text_tokenizer,
    SpeechModel.task: tiny_speech_tokenizer,
}
SCALES = ("weight", "running_var")  # PyTorch's names for the vectors of a norm that must stay positive


def tiny(architecture: str, out: Source, seed: int = 0, quant: str | None = None) -> Path:
    """Writes a random model of any `model_type` that refzoo runs, as a GGUF or a folder."""
    return tiny_model(architecture, seed).save(out, quant)


def tiny_model(architecture: str, seed: int = 0, **changes: object) -> LoadedModel:
    """`changes` replace fields of the config."""
    configs = tiny_configs()
    spelt = str(architecture).lower().replace("-", "_")
    name = TINY_ALIASES.get(spelt, spelt)
    require(name in configs, f"the architecture {architecture!r} is not one of {', '.join(configs)}")
    seed = require_count("seed", seed, least=0)
    config = replace(configs[name], **changes)  # type: ignore[arg-type]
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
        if not tensor.is_floating_point():
            continue
        noise = torch.randn(tensor.shape, generator=generator)
        if tensor.ndim > 1:
            tensor.copy_(noise / tensor[0].numel() ** 0.5)
        elif name.endswith(SCALES):
            tensor.copy_((0.2 * noise).exp())
        else:
            tensor.copy_(0.1 * noise)
    return module
