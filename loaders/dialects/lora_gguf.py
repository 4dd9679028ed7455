"""A LoRA adapter as llama.cpp stores it."""

import math

from refzoo.models import DecoderConfig
from refzoo.models.decoder import ExpertsConfig
from refzoo.ops.errors import require

from ..adapter import Adapter, Factor, pair_up
from ..checkpoint import BaseName
from ..containers.sources import Gguf
from ..families import family_of
from .expert_tensors import GGUF_STACKS, unstacked
from .text_gguf import table

EMBEDDING = "token_embd.weight"


def recognise(file: Gguf) -> bool:
    return str(file.metadata.get("general.type")) == "adapter"


def base_name(file: Gguf) -> BaseName:
    return BaseName(file.settings("general.base_model.0.").get("repo_url", str, ""))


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
