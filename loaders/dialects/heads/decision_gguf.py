"""Decision 2.0 in a GGUF. We write llama.cpp's layout where its architecture name is known, else the publisher's."""

import copy
import math
import re
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

from refzoo.loaders.checkpoint import Checkpoint, Export
from refzoo.loaders.containers.settings import Settings
from refzoo.loaders.containers.sources import Gguf
from refzoo.loaders.dialects.gguf_model import descriptive_metadata, entries
from refzoo.loaders.dialects.text.family import FAMILIES, Family, family_in_gguf, family_of
from refzoo.loaders.dialects.text.text_gguf import write_backbone
from refzoo.loaders.tables import Table, within
from refzoo.models import Decision2Config, DecoderConfig
from refzoo.models.decision2 import QUESTION_TYPES
from refzoo.ops.errors import blame, require

from .decision_package import warn_if_unknown

HEAD = {
    "candidate_norm": "option_norm",
    "query_norm": "query_norm",
    "key": "key",
    "query": "query",
    "candidate_mlp": "option_mlp",
    "query_mlp": "query_mlp",
    "scalar": "scorer_out",
}
PRE_TOKENIZER = "tokenizer.ggml.pre"
UPSTREAM_HEAD = within("head.", "decision.", HEAD)
PUBLISHER_HEAD = within("head.", "decision2.", {name: name for name in HEAD})

# llama-server cuts the output at `sep`, tokenizes the parts alone, and reads the last token of each marked one.
# Marked parts that touch would fuse, so each option's opening tag is a part of its own.
SYSTEMONE = r"""
{%- macro payload(value) -%}
    {%- if value is string -%}{{ value }}{%- else -%}{{ value | tojson(separators=[",", ":"]) }}{%- endif -%}
{%- endmacro -%}
{%- set question = questions[0] -%}
{{- "Context:\n" ~ payload(state) ~ "\n\nTask type: " ~ question.type -}}
{{- "\nQuestion:\n" ~ payload(question.instructions) ~ "\nOptions:" -}}
{%- for option in question.options -%}
    {{- sep ~ "\n<option>\n" ~ sep ~ mark_option -}}
    {%- if question.type == "noul" and option.description is none -%}
        {{- payload({"description": {"false": "No", "true": "Yes"}[option.key], "key": option.key}) -}}
    {%- else -%}
        {{- payload({"description": option.description, "key": option.key}) -}}
    {%- endif -%}
    {{- "\n</option>" -}}
{%- endfor -%}
{{- sep ~ mark_question ~ "\n\nSelect the single option best supported by the context and instructions.\nDecision:" -}}
""".strip()


def written_name(family: Family[DecoderConfig]) -> str:
    """A head that no other runtime knows gets an architecture name of our own, so that they refuse the file."""
    if not family.decision_names:
        return f"refzoo-decision2-{family.config.model_type}"
    return family.decision_names.gguf or family.gguf.architecture


def _backbone_family(file: Gguf) -> Family[DecoderConfig] | None:
    """The publisher's GGUF has its backbone's architecture, so it is recognised by a key or by its head's tensors."""
    has_key = f"{file.architecture}.decision.type" in file.metadata
    own_name = family_in_gguf(file.architecture)
    if own_name:
        return own_name if has_key or _has_publishers_head(file) else None
    for family in FAMILIES.values():
        if written_name(family) == file.architecture:
            return family
    for family in FAMILIES.values():
        known_by = family.decision_names and family.decision_names.known_by
        if has_key and known_by and f"{file.architecture}.{known_by}" in file.metadata:
            return family
    return None


def _has_publishers_head(file: Gguf) -> bool:
    return any(name.startswith("decision2.") for name in file.stored)


def with_true_pre_tokenizer(file: Gguf) -> Gguf:
    """The converters label some packages' tokenizer with their backbone's pattern, which gives other answers."""
    family = _backbone_family(file)
    if not family or not family.decision_names or "refzoo.format_version" in file.metadata:
        return file
    metadata = copy.copy(file.metadata)
    for label, true_name in family.decision_names.pre_tokenizers.items():
        if str(metadata.get(PRE_TOKENIZER)) == label:
            metadata[PRE_TOKENIZER] = true_name
    return replace(file, metadata=metadata)


def recognise(file: Gguf) -> bool:
    return _backbone_family(file) is not None


def read(file: Gguf) -> Checkpoint:
    family = _backbone_family(file)
    assert family
    with blame(file):
        keys = file.settings(f"{file.architecture}.")
        own = file.settings("refzoo.")
        keys.expect({"decision.type": ("vllm-decision2", "decision2"), "pooling_type": 0, "embedding_length_out": 1})
        backbone = family.gguf.read(file, keys, family.config)
        head_rows = PUBLISHER_HEAD if _has_publishers_head(file) else UPSTREAM_HEAD
        table = Table(family.backbone_rows(backbone) | head_rows)
        key_name = table.row("head.key.weight").name
        key_matrix = file.stored.get(key_name)
        require(key_matrix or "decision.head_dim" in keys, f"the tensor {key_name} is missing")
        temperatures = keys.under("decision.temperature.")
        context = backbone.max_position_embeddings
        backbone = replace(backbone, max_position_embeddings=own.size("max_position_embeddings", context))
        config = Decision2Config(
            backbone=backbone,
            head_dim=keys.size("decision.head_dim", math.prod(key_matrix.shape[:1]) if key_matrix else None),
            layer_norm_eps=keys.number("attention.layer_norm_epsilon"),
            max_input_tokens=min(context, backbone.context) if backbone.rope.longrope else context,
            max_options=own.size("max_options", 255),
            score_bias=_read_score_bias(keys.under("decision.score_bias.")),
            temperatures={kind: temperatures.number(kind) for kind in QUESTION_TYPES if kind in temperatures},
        )
        temperatures.refuse_unread()
        keys.refuse_unread()
        weights = family.gguf.weights(file, backbone, table)
        return Checkpoint(file, config, lambda: weights, descriptive_metadata(file))


def _read_score_bias(keys: Settings) -> dict[int, tuple[float, ...]]:
    counts = sorted({int(found[1]) for key in keys.values if (found := re.fullmatch(r"(\d{1,3})\.\d+", key))})
    bias = {count: tuple(keys.number(f"{count}.{i}", above=-math.inf) for i in range(count)) for count in counts}
    keys.refuse_unread()
    return bias


def write(export: Export[Decision2Config], path: Path) -> None:
    config = export.config
    backbone = config.backbone
    family = family_of(backbone)
    architecture = written_name(family)
    warn_if_unknown(backbone)
    keys: dict[str, Any] = {
        f"{architecture}.context_length": config.max_input_tokens,
        f"{architecture}.attention.layer_norm_epsilon": float(config.layer_norm_eps),
        "refzoo.max_position_embeddings": backbone.max_position_embeddings,
        "refzoo.max_options": config.max_options,
    }
    if architecture == family.gguf.architecture:
        cause = f"upstream llama.cpp's name for a decision head on {backbone.model_type} is unconfirmed"
        warnings.warn(f"{cause}, so this file is in the publisher's dialect, which upstream refuses", stacklevel=2)
        head_rows = PUBLISHER_HEAD
        keys[f"{architecture}.decision.type"] = "decision2"
        keys[f"{architecture}.decision.head_dim"] = config.head_dim
        keys[f"{architecture}.embedding_length_out"] = 1
        keys[f"{architecture}.pooling_type"] = 0
    else:
        head_rows = UPSTREAM_HEAD
        keys[f"{architecture}.decision.type"] = "vllm-decision2"
        keys["tokenizer.chat_template.systemone"] = SYSTEMONE
        keys["tokenizer.chat_templates"] = [*export.tokenizer.other_templates, "systemone"]
    for kind, temperature in config.temperatures.items():
        keys[f"{architecture}.decision.temperature.{kind}"] = float(temperature)
    for count, offsets in config.score_bias.items():
        for level, offset in enumerate(offsets):
            keys[f"{architecture}.decision.score_bias.{count}.{level}"] = float(offset)
    table = Table(family.backbone_rows(backbone) | head_rows)
    tensors = entries(export, table, lambda name: "F32" if name.startswith("head.") else export.kind)
    write_backbone(export, path, backbone, architecture, keys, tensors)
