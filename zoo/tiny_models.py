"""Small checkpoints with seeded random weights and working tokenizers, for tests."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import torch
from torch import nn

from refzoo.loaders.containers.sources import Source
from refzoo.loaders.families import FAMILIES
from refzoo.loaders.registry import Task, architecture_of, tiny_configs
from refzoo.loaders.tokenizers.tokenizer import Tokenizer
from refzoo.models import DecoderConfig, HeadConfig, ModelConfig, Reranker
from refzoo.models.reranker import ANSWERS
from refzoo.ops.errors import RefzooError, require

from .arguments import require_count
from .loading import LoadedModel, wrap
from .tiny_tokenizers import tiny_embedding_tokenizer, tiny_rerank_tokenizer, tiny_speech_tokenizer, tiny_text_tokenizer

TOKENIZERS: dict[Task, Callable[[], Tokenizer]] = {
    "embedding": tiny_embedding_tokenizer,
    "rerank": tiny_rerank_tokenizer,
    "speech": tiny_speech_tokenizer,
}
SCALES = ("weight", "running_var")  # PyTorch's names for the vectors of a norm that must stay positive


def tiny(
    architecture: str, out: Source, seed: int = 0, quant: str | None = None, *, backbone: str | None = None
) -> Path:
    """Writes a random model of any `model_type` that refzoo runs, as a GGUF or a folder.

    `backbone` is the type of the text model under a head, by default qwen3.
    """
    if backbone is None:
        return tiny_model(architecture, seed).save(out, quant)
    has_head = isinstance(tiny_config(architecture), HeadConfig)
    require(has_head, f"backbone is for a head such as decision2, not for {architecture!r}; leave it out")
    below = tiny_config(backbone)
    if not isinstance(below, DecoderConfig):
        raise RefzooError(f"the backbone {backbone!r} is not one of {', '.join(FAMILIES)}")
    headless = replace(below, tie_word_embeddings=True)  # There is no output matrix under a head.
    return tiny_model(architecture, seed, backbone=headless).save(out, quant)


def tiny_model(architecture: str, seed: int = 0, **changes: object) -> LoadedModel:
    """`changes` replace fields of the config."""
    config = replace(tiny_config(architecture), **changes)  # type: ignore[arg-type]
    return random_model(config, seed)


def random_model(config: ModelConfig, seed: int) -> LoadedModel:
    seed = require_count("seed", seed, least=0)
    kind = architecture_of(config)
    with torch.random.fork_rng(devices=[]):
        module = kind.build(config).eval()
    randomise(module, seed)
    tokenizer = TOKENIZERS.get(kind.task, tiny_text_tokenizer)()
    if isinstance(module, Reranker):  # As in a published one, the head is two rows of the tied embedding.
        rows = module.model.embed_tokens.weight[[tokenizer.token_id(answer) for answer in ANSWERS]]
        module.score.load_state_dict({"weight": rows})
    return wrap(module, tokenizer, {"name": f"tiny-{config.model_type}"})


def tiny_config(architecture: str) -> ModelConfig:
    configs = tiny_configs()
    require(architecture in configs, f"the architecture {architecture!r} is not one of {', '.join(configs)}")
    return configs[architecture]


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
