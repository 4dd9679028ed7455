"""A language model as llama.cpp stores it."""

from pathlib import Path
from typing import Any

from refzoo.loaders.checkpoint import Checkpoint, Config, Export
from refzoo.loaders.containers.gguf_writer import BLOCK_KINDS, Entry, plain_entry
from refzoo.loaders.containers.sources import Gguf
from refzoo.loaders.dialects.gguf_model import descriptive_metadata, entries, write_model
from refzoo.loaders.tables import Row, Table
from refzoo.loaders.tokenizers.tokenizer_gguf import tokenizer_metadata
from refzoo.models import DecoderConfig
from refzoo.models.decoder import ExpertsConfig
from refzoo.ops.errors import blame

from .family import family_in_gguf, family_of
from .gguf_rope import rope_tensors

UNUSED_EPSILON = "attention.layer_norm_epsilon"  # Ollama's converter copies it from a config that has both kinds.
KEYS_AND_VALUES = ("attn_k.weight", "attn_v.weight", "attn_qkv.weight")
NO_POOLING = 0
RANK_POOLING = 4


def table(config: DecoderConfig) -> Table:
    return Table(
        family_of(config).backbone_rows(config) | {"lm_head": "output", "score": Row("cls.output", kind="F32")}
    )


def pooling_type(file: Gguf) -> int:
    return file.settings(f"{file.architecture}.").get("pooling_type", int, NO_POOLING)


def recognise(file: Gguf) -> bool:
    return family_in_gguf(file.architecture) is not None


def read(file: Gguf) -> Checkpoint:
    return read_backbone(file, (NO_POOLING,))


def read_backbone(file: Gguf, pooling_types: tuple[int, ...], head_keys: tuple[str, ...] = ()) -> Checkpoint:
    """The file as a language model. A head's dialect names the pooling types and the further keys that it reads."""
    family = family_in_gguf(file.architecture)
    assert family
    with blame(file):
        keys = file.settings(f"{file.architecture}.")
        config = family.gguf.read(file, keys, family.config)
        keys.expect({"pooling_type": pooling_types, "tensor_data_layout": ("reference", "Meta AI original pth")})
        keys.refuse_unread((*head_keys, UNUSED_EPSILON))
        weights = family.gguf.weights(file, config, table(config))
        return Checkpoint(file, config, lambda: weights, descriptive_metadata(file))


def lost_maths(config: DecoderConfig) -> list[str]:
    return family_of(config).gguf.lost_maths(config)


def write(export: Export[DecoderConfig], path: Path) -> None:
    config = export.config
    tensors = entries(export, table(config), lambda _: export.kind)
    write_backbone(export, path, config, family_of(config).gguf.architecture, {}, tensors)


def write_backbone(
    export: Export[Config],
    path: Path,
    config: DecoderConfig,
    architecture: str,
    head_keys: dict[str, Any],
    tensors: dict[str, Entry],
) -> None:
    """Writes a model on the backbone `config`. Where `head_keys` has a key of the backbone's, it wins."""
    rope = config.rope
    keys = {f"{architecture}.{key}": value for key, value in family_of(config).gguf.write(config).items()}
    tensors = {name: plain_entry(values) for name, values in rope_tensors(rope, config.head_dim).items()} | tensors
    if export.kind in BLOCK_KINDS and not export.kept:
        tensors |= _finer_tensors(tensors, export.kind, config)
    if isinstance(config, ExpertsConfig) and config.router_aux_loss_coef != type(config).router_aux_loss_coef:
        keys["refzoo.router_aux_loss_coef"] = float(config.router_aux_loss_coef)
    if rope.llama3:
        keys |= {f"refzoo.rope.llama3.{key}": value for key, value in vars(rope.llama3).items()}
    keys |= tokenizer_metadata(export.tokenizer, config.vocab_size)
    write_model(export, path, architecture, keys | head_keys, tensors)


def _finer_tensors(tensors: dict[str, Entry], kind: str, config: DecoderConfig) -> dict[str, Entry]:
    """Those that llama-quantize keeps in a finer type. A tied embedding counts as the output matrix."""
    output = "output.weight" if "output.weight" in tensors else "token_embd.weight"
    kinds = {output: "Q6_K" if kind != "Q8_0" and config.hidden_size % 256 == 0 else "Q8_0"}
    if isinstance(config, ExpertsConfig) and config.num_experts == 8:  # This is llama.cpp's rule for Mixtral.
        kinds |= {name: "Q8_0" for name in tensors if name.endswith(KEYS_AND_VALUES)}
    return {name: tensors[name]._replace(kind=finer) for name, finer in kinds.items() if tensors[name].kind == kind}
