"""The registry of text backbones, with one record for each family. Every other table is derived from it."""

from typing import Any

from refzoo.models import DecoderConfig
from refzoo.ops.errors import require

from . import llama, mistral, qwen2, qwen3, qwen3_5, qwen3_5_moe, qwen3_moe
from .family import Family

__all__ = ["FAMILIES", "Family", "family_in_gguf", "family_of", "family_on_hub", "register"]

FAMILIES: dict[str, Family[Any]] = {}  # by `model_type`


def register(family: Family[Any]) -> None:
    """A family may have the very `gguf` record of an earlier one, as which its GGUFs are then read."""
    name = family.config.model_type
    namesake = family_in_gguf(family.gguf.architecture)
    taken = name in FAMILIES or (namesake and namesake.gguf is not family.gguf)
    require(not taken, f"there is already a family named {name}, or {family.gguf.architecture} in a GGUF")
    FAMILIES[name] = family


def family_of(config: DecoderConfig) -> Family[DecoderConfig]:
    known = config.model_type in FAMILIES
    require(known, f"the family {config.model_type} has no record; give one to refzoo.loaders.families.register")
    return FAMILIES[config.model_type]


def family_on_hub(model_type: str) -> Family[DecoderConfig] | None:
    others = (family for family in FAMILIES.values() if model_type in family.folder.model_types)
    return FAMILIES.get(model_type) or next(others, None)


def family_in_gguf(architecture: str) -> Family[DecoderConfig] | None:
    return next((family for family in FAMILIES.values() if family.gguf.architecture == architecture), None)


register(qwen3.FAMILY)
register(qwen3_moe.FAMILY)
register(qwen3_5.FAMILY)
register(qwen3_5_moe.FAMILY)
register(qwen2.FAMILY)
register(llama.FAMILY)
register(mistral.FAMILY)
