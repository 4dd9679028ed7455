"""One record for each family of text backbones. Importing this package registers them."""

from refzoo.loaders.dialects.text.family import FAMILIES, Family, family_of, register

from . import llama, mistral, qwen2, qwen3, qwen3_5, qwen3_5_moe, qwen3_moe

__all__ = ["FAMILIES", "Family", "family_of", "register"]

register(qwen3.FAMILY)
register(qwen3_moe.FAMILY)
register(qwen3_5.FAMILY)
register(qwen3_5_moe.FAMILY)
register(qwen2.FAMILY)
register(llama.FAMILY)
register(mistral.FAMILY)
