"""A LoRA adapter as llama.cpp stores it."""

import math
from pathlib import Path
from typing import Any

from refzoo.models import DecoderConfig
from refzoo.models.decoder import ExpertsConfig
from refzoo.ops.errors import blame, require

from ..adapter import Adapter, BaseName, Factor, TrainedAdapter, pair_up
from ..checkpoint import Export
from ..containers.gguf_writer import plain_entry, write_gguf
from ..containers.settings import FORMAT_VERSION
from ..containers.sources import Gguf
from ..families import family_of
from .expert_tensors import GGUF_STACKS, stacked, unstacked
from .gguf_model import describing, descriptive_metadata
from .text_gguf import table

EMBEDDING = "token_embd.weight"


def recognise(file: Gguf) -> bool:
    return str(file.metadata.get("general.type")) == "adapter"


def base_name(file: Gguf) -> BaseName:
    source = file.settings("general.base_model.0.").get("repo_url", str, "")
    return BaseName(source, file.settings("refzoo.").get("base_revision", str, "") or None)


def own_metadata(file: Gguf) -> dict[str, Any]:
    """What refzoo has noted in an adapter that it wrote."""
    if "refzoo.format_version" not in file.metadata:
        return {}
    return {key: value for key, value in descriptive_metadata(file).items() if not key.startswith("base_model.")}


def read(file: Gguf, base: DecoderConfig) -> Adapter:
    architecture = family_of(base).gguf.architecture
    require(
        file.architecture == architecture, f"this adapter is for {file.architecture}, and its base is {architecture}"
    )
    keys = file.settings("adapter.")
    keys.expect({"type": "lora"})
    alpha = keys.number("lora.alpha", 0.0, above=-math.inf)
    keys.refuse_unread(harmless=("lora.task_name",))

    ups: dict[str, Factor] = {}
    downs: dict[str, Factor] = {}
    stored = unstacked(file.stored, GGUF_STACKS, base.num_experts) if isinstance(base, ExpertsConfig) else file.stored
    for name, tensor in stored.items():
        weight, _, factor = name.rpartition(".")
        require(factor in ("lora_a", "lora_b"), f"{name} is no LoRA factor, and llama.cpp would not apply it")
        if weight == EMBEDDING:  # Its `lora_a` has a row for each token.
            side = ups if factor == "lora_a" else downs
            side[weight] = Factor(tensor, transposed=factor == "lora_b")
        else:
            side = ups if factor == "lora_b" else downs
            side[weight] = Factor(tensor)
    rows = table(base)
    # Without an alpha llama.cpp scales nothing.
    return Adapter(pair_up(ups, downs, lambda _, rank: alpha / rank if alpha else 1.0), rows.row)


def write(export: Export[DecoderConfig], adapter: TrainedAdapter, path: Path) -> None:
    config = export.config
    rows = table(config)
    entries = {}
    for module, factors in adapter.factors.items():
        name, transform, _ = rows.row(f"{module}.weight")
        with blame(module):
            up, down = transform.write_factors(factors.up, factors.down)
        entries[f"{name}.lora_a"] = plain_entry(down, export.kind)
        entries[f"{name}.lora_b"] = plain_entry(up, export.kind)
    tensors = stacked(entries)
    if isinstance(config, ExpertsConfig):
        are_whole = all(entry.shape[0] == config.num_experts for entry in tensors.values() if len(entry.shape) == 3)
        require(are_whole, "a GGUF adapts all of a layer's experts or none; give a folder")
    own = {key: value for key, value in describing(export.metadata).items() if not key.startswith("base_model.")}
    keys = {f"general.{key}": value for key, value in own.items()}
    keys |= {
        "general.type": "adapter",
        "general.base_model.count": 1,
        "general.base_model.0.repo_url": adapter.base.source,
        "adapter.type": "lora",
        "adapter.lora.alpha": float(adapter.alpha),
        "refzoo.format_version": FORMAT_VERSION,
        "refzoo.base_revision": adapter.base.revision,
    }
    write_gguf(path, family_of(config).gguf.architecture, keys, tensors)
