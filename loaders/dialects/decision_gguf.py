"""Decision 2.0 in a GGUF. Reads upstream llama.cpp's dialect and the publisher's; writes upstream's."""

import math
import re
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

from refzoo.models import Decision2Config
from refzoo.models.decision2 import QUESTION_TYPES
from refzoo.ops.errors import blame, require

from ..checkpoint import Checkpoint, Export, NameTable, Weights, within
from ..gguf_writer import descriptive_metadata, entries
from ..settings import Settings
from ..sources import Gguf
from .text_gguf import BACKBONE, backbone_tensors, read_backbone, write_backbone

HEAD = {
    "candidate_norm": "option_norm",
    "query_norm": "query_norm",
    "key": "key",
    "query": "query",
    "candidate_mlp": "option_mlp",
    "query_mlp": "query_mlp",
    "scalar": "scorer_out",
}
UPSTREAM = NameTable(BACKBONE | within("head.", "decision.", HEAD))
PUBLISHER = NameTable(BACKBONE | within("head.", "decision2.", {name: name for name in HEAD}))
# By backbone. No other runtime has this head on Llama, so that name is ours, and they refuse the file.
ARCHITECTURES = {"qwen3": "vllm-decision2", "llama": "refzoo-decision2-llama"}
BACKBONES = {name: backbone for backbone, name in ARCHITECTURES.items()} | {"qwen3": "qwen3"}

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


def recognise(file: Gguf) -> bool:
    has_head = any(name.startswith("decision2.") for name in file.stored) or "qwen3.decision.type" in file.metadata
    return file.architecture in ARCHITECTURES.values() or (file.architecture == "qwen3" and has_head)


def read(file: Gguf) -> Checkpoint:
    with blame(file):
        names = PUBLISHER if file.architecture == "qwen3" else UPSTREAM
        keys, own = file.settings(f"{file.architecture}."), file.settings("refzoo.")
        backbone = read_backbone(file, keys, BACKBONES[file.architecture])
        keys.expect({"decision.type": ("vllm-decision2", "decision2"), "pooling_type": 0, "embedding_length_out": 1})
        key_matrix = file.stored.get(names("head.key.weight"))
        require(key_matrix or "decision.head_dim" in keys, f"the tensor {names('head.key.weight')} is missing")
        temperatures = keys.under("decision.temperature.")
        context = backbone.max_position_embeddings
        config = Decision2Config(
            backbone=replace(backbone, max_position_embeddings=own.size("max_position_embeddings", context)),
            head_dim=keys.size("decision.head_dim", math.prod(key_matrix.shape[:1]) if key_matrix else None),
            layer_norm_eps=keys.number("attention.layer_norm_epsilon"),
            max_input_tokens=context,
            max_options=own.size("max_options", 255),
            score_bias=_read_score_bias(keys.under("decision.score_bias.")),
            temperatures={kind: temperatures.number(kind) for kind in QUESTION_TYPES if kind in temperatures},
        )
        temperatures.refuse_unread()
        keys.refuse_unread()
        weights = Weights(backbone_tensors(file, backbone), names)
        return Checkpoint(file, config, lambda: weights, descriptive_metadata(file))


def _read_score_bias(keys: Settings) -> dict[int, tuple[float, ...]]:
    counts = sorted({int(found[1]) for key in keys.values if (found := re.fullmatch(r"(\d{1,3})\.\d+", key))})
    bias = {count: tuple(keys.number(f"{count}.{i}", above=-math.inf) for i in range(count)) for count in counts}
    keys.refuse_unread()
    return bias


def write(export: Export, path: Path) -> None:
    config: Decision2Config = export.config
    backbone = config.backbone
    if backbone.model_type != "qwen3":
        warnings.warn(
            "no other runtime knows a decision head on Llama, so only refzoo will load this file", stacklevel=2
        )
    keys: dict[str, Any] = {
        "{}.context_length": config.max_input_tokens,
        "{}.attention.layer_norm_epsilon": float(config.layer_norm_eps),
        "{}.decision.type": "vllm-decision2",
        "tokenizer.chat_template.systemone": SYSTEMONE,
        "tokenizer.chat_templates": [*export.tokenizer.other_templates, "systemone"],
        "refzoo.max_position_embeddings": backbone.max_position_embeddings,
        "refzoo.max_options": config.max_options,
    }
    keys |= {f"{{}}.decision.temperature.{kind}": float(value) for kind, value in config.temperatures.items()}
    for count, offsets in config.score_bias.items():
        keys |= {f"{{}}.decision.score_bias.{count}.{level}": float(offset) for level, offset in enumerate(offsets)}
    tensors = entries(export, UPSTREAM, lambda name: "F32" if name.startswith("head.") else export.kind)
    write_backbone(export, path, backbone, ARCHITECTURES[backbone.model_type], keys, tensors)
