"""Qwen3 in files."""

from refzoo.loaders.dialects.text.family import TINY_SIZES, DecisionNames, Family
from refzoo.loaders.dialects.text.folder_keys import FolderKeys, WindowRules
from refzoo.loaders.dialects.text.gguf_keys import BLOCK_ROWS, GgufKeys
from refzoo.models import Qwen3, Qwen3Config

WINDOWS = WindowRules(has_switch=True, counts_full_layers=True)
FAMILY = Family(
    config=Qwen3Config,
    language_model=Qwen3,
    folder=FolderKeys(class_prefix="Qwen3", head_dim=128, windows=WINDOWS, ignored=("mlp_bias",)),
    # There is no default RoPE base, since llama.cpp's 10,000 would give fluent, wrong answers.
    gguf=GgufKeys(architecture="qwen3", applies_biases=False, applies_rope_factors=False, ranks=True),
    block_rows=lambda config: BLOCK_ROWS,
    tiny=Qwen3Config(**TINY_SIZES, tie_word_embeddings=True),
    decision_names=DecisionNames(package="qwen3", gguf="vllm-decision2"),
)
