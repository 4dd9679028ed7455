"""Mistral in files. llama.cpp takes it for a Llama, so that is what its GGUF is read as."""

from refzoo.loaders.dialects.text.family import TINY_SIZES, Family
from refzoo.loaders.dialects.text.folder_keys import FolderKeys, WindowRules
from refzoo.models import Mistral, MistralConfig

from . import llama

FAMILY = Family(
    config=MistralConfig,
    language_model=Mistral,
    folder=FolderKeys(
        class_prefix="Mistral",
        model_types=("mistral", "ministral"),  # The second is transformers' name for one with `layer_types`.
        windows=WindowRules(),
        ignored=("attention_bias", "mlp_bias"),
    ),
    gguf=llama.FAMILY.gguf,
    block_rows=llama.block_rows,
    tiny=MistralConfig(**TINY_SIZES, sliding_window=24),
)
