"""Small checkpoints with seeded random weights and working tokenizers, for tests."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import torch
from torch import nn

from refzoo.loaders.containers.sources import Source
from refzoo.loaders.families import FAMILIES
from refzoo.loaders.registry import TINY_ALIASES, Task, architecture_of, tiny_configs
from refzoo.loaders.tokenizers.tokenizer import Tokenizer
from refzoo.models import Decision2Config, DecoderConfig, ModelConfig
from refzoo.ops.errors import RefzooError, require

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


def tiny(
    architecture: str, out: Source, seed: int = 0, quant: str | None = None, *, backbone: str | None = None
) -> Path:
    """Writes a random model of any `model_type` that refzoo runs, as a GGUF or a folder.

    `backbone` is the type of the text model under a decision head, by default qwen3.
    """
    if backbone is None:
        return tiny_model(architecture, seed).save(out, quant)
    has_head = isinstance(_tiny_config(architecture), Decision2Config)
    require(has_head, f"backbone is for decision2, not for {architecture!r}; leave it out")
    below = _tiny_config(backbone)
    if not isinstance(below, DecoderConfig):
        raise RefzooError(f"the backbone {backbone!r} is not one of {', '.join(FAMILIES)}")
    headless = replace(below, tie_word_embeddings=True)  # There is no output matrix under a decision head.
    return tiny_model(architecture, seed, backbone=headless).save(out, quant)


def tiny_model(architecture: str, seed: int = 0, **changes: object) -> LoadedModel:
    """`changes` replace fields of the config."""
    config = replace(_tiny_config(architecture), **changes)  # type: ignore[arg-type]
    seed = require_count("seed", seed, least=0)
    kind = architecture_of(config)
    with torch.random.fork_rng(devices=[]):
        module = kind.build(config).eval()
    randomise(module, seed)
    return wrap(module, TOKENIZERS[kind.task](), {"name": f"tiny-{config.model_type}"})


def _tiny_config(architecture: str) -> ModelConfig:
    configs = tiny_configs()
    spelt = str(architecture).lower().replace("-", "_")
    name = TINY_ALIASES.get(spelt, spelt)
    require(name in configs, f"the architecture {architecture!r} is not one of {', '.join(configs)}")
    return configs[name]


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
