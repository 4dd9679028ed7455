"""A LoRA adapter as llama.cpp stores it."""

import math
from pathlib import Path
from typing import Any

from refzoo.loaders.checkpoint import Export
from refzoo.loaders.containers.gguf_writer import plain_entry, write_gguf
from refzoo.loaders.containers.settings import FORMAT_VERSION
from refzoo.loaders.containers.sources import Gguf
from refzoo.loaders.dialects.expert_tensors import GGUF_STACKS, stacked, unstacked
from refzoo.loaders.dialects.gguf_model import describing, descriptive_metadata
from refzoo.loaders.dialects.text.family import family_of
from refzoo.loaders.dialects.text.text_gguf import table
from refzoo.loaders.lora import Adapter, BaseName, Factor, TrainedAdapter, pair_up
from refzoo.models import DecoderConfig
from refzoo.models.decoder import ExpertsConfig
from refzoo.ops.errors import blame, require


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
    require(file.architecture == architecture, f"the adapter is for {file.architecture}, not its base's {architecture}")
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
        is_embedding = weight == "token_embd.weight"  # Its `lora_a` has a row for each token, so the roles are swapped.
        side = ups if factor == ("lora_a" if is_embedding else "lora_b") else downs
        side[weight] = Factor(tensor, transposed=is_embedding and factor == "lora_b")
    # Without an alpha llama.cpp scales nothing.
    return Adapter(pair_up(ups, downs, lambda _, rank: alpha / rank if alpha else 1.0), table(base).row)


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
