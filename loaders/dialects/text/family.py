"""The record that describes a family of text backbones, and the registry of these records."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

from refzoo.loaders.tables import Row, Rows, within
from refzoo.models import CausalLM, DecoderConfig
from refzoo.ops.errors import RefzooError, require

from .folder_keys import FolderKeys
from .gguf_keys import GgufKeys

Config = TypeVar("Config", bound=DecoderConfig)
# For tiny configs. Rows of 256 values fit every block type, and the sizes differ so that a swap of two shows.
TINY_SIZES: dict[str, Any] = {
    "vocab_size": 512,
    "hidden_size": 256,
    "intermediate_size": 768,
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "max_position_embeddings": 8192,
}
TINY_EXPERTS: dict[str, Any] = {"num_experts": 5, "num_experts_per_tok": 3, "moe_intermediate_size": 64}


class DecisionNames(NamedTuple):
    """What other programs call a Decision 2.0 model on one backbone."""

    package: str  # the start of `architecture` in decision_config.json
    gguf: str | None  # upstream llama.cpp's architecture; with None, the publisher's dialect is written
    known_by: str | None = None  # a key that only an upstream GGUF on this backbone has
    pre_tokenizers: Mapping[str, str] = {}  # from a wrong name in the published GGUFs to the packages' own


@dataclass(frozen=True, kw_only=True)
class Family(Generic[Config]):
    config: type[Config]  # Its `model_type` is the family's name, here and on the hub.
    folder: FolderKeys
    gguf: GgufKeys
    block_rows: Callable[[Config], Rows]  # a block's tensors in a GGUF
    tiny: Config
    final_norm_row: Row = Row("output_norm")
    language_model: type[CausalLM] = CausalLM
    decision_names: DecisionNames | None = None  # None where no other program has that head on this backbone

    def backbone_rows(self, config: Config) -> dict[str, str | Row]:
        return {
            "model.embed_tokens": "token_embd",
            "model.norm": self.final_norm_row,
            **within("model.layers.{}.", "blk.{}.", self.block_rows(config)),
        }


FAMILIES: dict[str, Family[Any]] = {}  # by `model_type`; importing `refzoo.loaders.families` fills it


def register(family: Family[Any]) -> None:
    """A family may share an earlier family's `gguf` record. Its GGUFs are then read as the earlier family."""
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


def refuse_model_type(name: str) -> RefzooError:
    """`name` is a `model_type` or a `general.architecture`."""
    plain = name.lower().replace("_", "").replace(".", "")
    if plain == "cohereasrv2":
        reason = "Cohere Transcribe 2.0 is another network; use CohereLabs/cohere-transcribe-03-2026"
    elif plain == "cohere-transcribe":
        reason = "this is CrispASR's GGUF dialect; use transcribe.cpp's (handy-computer/cohere-transcribe-03-2026-gguf)"
    elif plain == "refzoo":
        reason = "this is Trainer's checkpoint of an as_transformers view; write the trained model with model.save"
    else:
        supported = f"refzoo runs {', '.join(FAMILIES)}, its heads on those backbones, and Cohere Transcribe"
        reason = f"{supported}. `inspect` and load_state_dict(…, names='file') read any file"
    return RefzooError(f"the architecture {name or '(none given)'} is not supported: {reason}")
