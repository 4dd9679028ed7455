"""A reranker as llama.cpp stores it: a classifier of yes and no, with a template. A language model can serve too."""

import re
import warnings
from dataclasses import replace
from pathlib import Path

from refzoo.loaders.checkpoint import Checkpoint, Export
from refzoo.loaders.containers.sources import Gguf
from refzoo.loaders.dialects.text import text_gguf
from refzoo.loaders.dialects.text.text_gguf import NO_POOLING, RANK_POOLING
from refzoo.models import ClassifierConfig, DecoderConfig, RerankerConfig
from refzoo.models.reranker import ANSWERS, PLACEHOLDER, QWEN_TEMPLATE, filled
from refzoo.ops.errors import blame

from . import classifier_gguf, pooled
from .classifier_gguf import HEAD, LABELS
from .reranker_head import answer_ids, from_classifier, from_language_model

TEMPLATE = "tokenizer.chat_template.rerank"  # It has the instruction filled in.
OWN = "refzoo.rerank."
INSTRUCTION = re.compile(r"(?<=<Instruct>: ).*(?=\n<Query>)")


def recognise(file: Gguf) -> bool:
    return classifier_gguf.recognise(file) and TEMPLATE in file.metadata


def read(file: Gguf) -> Checkpoint:
    with blame(file):
        if HEAD in file.stored:
            below = classifier_gguf.read(file)
            assert isinstance(below.config, ClassifierConfig)
            return from_classifier(below, _read_config(file, below.config.backbone))
        below = text_gguf.read_backbone(file, (NO_POOLING, RANK_POOLING), (LABELS,))
        config = _read_config(file, pooled.backbone_in(below))
        tokens = file.settings().texts("tokenizer.ggml.tokens")
        ids = answer_ids({token: index for index, token in enumerate(tokens) if token in ANSWERS}.get)
    cause = f"{file} has no {HEAD}, a known fault that makes llama.cpp's scores meaningless"
    warnings.warn(f"{cause}; refzoo reads the language head, and a copy that it saves has the tensor", stacklevel=2)
    return from_language_model(below, config, ids)


def _read_config(file: Gguf, backbone: DecoderConfig) -> RerankerConfig:
    template = file.settings().get(TEMPLATE, str, QWEN_TEMPLATE)
    instruction = RerankerConfig.instruction
    if TEMPLATE in file.metadata and (found := INSTRUCTION.search(template)):
        instruction = found[0]
        template = INSTRUCTION.sub("{instruction}", template, count=1)
    own = file.settings(OWN)
    return RerankerConfig(
        backbone=backbone,
        max_input_tokens=pooled.limit_in_gguf(file),
        template=own.get("template", str, template),
        instruction=own.get("instruction", str, instruction),
    )


def lost_maths(config: RerankerConfig) -> list[str]:
    lost = classifier_gguf.lost_in_ranking(config)
    if PLACEHOLDER.search(config.instruction):
        lost.append("an instruction with a placeholder's name in braces")
    return lost


def write(export: Export[RerankerConfig], path: Path) -> None:
    config = export.config
    template = filled(config.template, {"instruction": config.instruction})
    templates = export.tokenizer.other_templates | {"rerank": template}
    export = replace(export, tokenizer=replace(export.tokenizer, other_templates=templates))
    own_keys = {f"{OWN}template": config.template, f"{OWN}instruction": config.instruction}
    pooled.write_gguf(export, path, {"pooling_type": RANK_POOLING, LABELS: list(ANSWERS)}, own_keys)
