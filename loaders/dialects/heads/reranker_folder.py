"""A reranker as sentence-transformers saves it. A language model's or a classifier's folder can be read as one."""

import warnings
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from torch import Tensor

from refzoo.loaders.checkpoint import Checkpoint, Export
from refzoo.loaders.containers.folders import Folder
from refzoo.loaders.containers.json_files import write_json
from refzoo.loaders.dialects.text import text_folder
from refzoo.loaders.tokenizers.rerank_template import jinja_template, plain_template
from refzoo.loaders.tokenizers.tokenizer_folder import read_tokenizer
from refzoo.models import ClassifierConfig, DecoderConfig, RerankerConfig
from refzoo.models.reranker import ANSWERS
from refzoo.ops.errors import blame

from . import classifier_folder, sentence_modules
from .pooled import backbone_in
from .reranker_head import answer_ids, from_classifier, from_language_model
from .sentence_modules import MODEL_SETTINGS, MODULES

LOGITS = {"method": "forward", "method_output_name": "logits"}


def recognise(folder: Folder) -> bool:
    return "LogitScore" in dict(sentence_modules.modules_in(folder)) and text_folder.recognise(folder)


def read(folder: Folder) -> Checkpoint:
    if classifier_folder.recognise(folder):
        below = classifier_folder.read(folder)
        assert isinstance(below.config, ClassifierConfig)
        return from_classifier(below, read_config(folder, below.config.backbone))
    below = text_folder.read(folder)
    return from_language_model(below, read_config(folder, backbone_in(below)), read_answer_ids(folder))


def read_answer_ids(folder: Folder) -> tuple[int, ...]:
    if MODULES not in folder:
        return answer_ids(read_tokenizer(folder).backend.token_to_id)
    modules = sentence_modules.require_modules(folder, ("Transformer", "LogitScore"))
    with folder.settings(modules["LogitScore"]) as settings:
        yes = settings.get("true_token_id", int)
        return (yes, settings.get("false_token_id", int)) if "false_token_id" in settings else (yes,)


def read_config(folder: Folder, backbone: DecoderConfig) -> RerankerConfig:
    """A folder with modules.json has its own reranking template. Any other folder gets Qwen's."""
    if MODULES not in folder:
        return RerankerConfig(backbone=backbone)
    prompts, default = sentence_modules.read_prompts(folder)
    tokenizer = read_tokenizer(folder)
    with blame(folder):
        template, instruction = plain_template(tokenizer, prompts.get(default or "") or None)
    limit = sentence_modules.read_limit(folder, backbone)
    return RerankerConfig(backbone=backbone, max_input_tokens=limit, template=template, instruction=instruction)


def write(export: Export[RerankerConfig], root: Path) -> None:
    config = export.config
    language_model, (yes, no) = _as_language_model(export)
    text_folder.write(language_model, root)
    transformer = {
        "transformer_task": "text-generation",
        "modality_config": {"text": LOGITS, "message": LOGITS | {"format": "flat"}},
        "module_output_name": "causal_logits",
        "max_seq_length": config.max_input_tokens or config.backbone.longest_context,
    }
    score = {"true_token_id": yes, "false_token_id": no}
    modules: dict[str, Mapping[str, object]] = {
        "sentence_transformers.base.modules.transformer.Transformer": transformer,
        "sentence_transformers.cross_encoder.modules.logit_score.LogitScore": score,
    }
    sentence_modules.write_modules(root, modules)
    settings = {
        "model_type": "CrossEncoder",
        "activation_fn": "torch.nn.modules.linear.Identity",
        "prompts": {"query": config.instruction},
        "default_prompt_name": "query",
    }
    write_json(root / MODEL_SETTINGS, settings)


def _as_language_model(export: Export[RerankerConfig]) -> tuple[Export[DecoderConfig], list[int]]:
    """Also gives the ids of yes and no. The head is tied if the embedding has both rows; else its other rows are 0."""
    config = export.config
    embedding = export.tensor("model.embed_tokens.weight")
    score = export.tensor("score.weight")
    matches = [(embedding == row.to(embedding.dtype)).all(1).nonzero() for row in score]
    is_tied = all(len(found) for found in matches)
    if is_tied:
        rows = [int(found[0]) for found in matches]
    else:
        yes, no = map(export.tokenizer.backend.token_to_id, ANSWERS)
        rows = [0, 1] if yes is None or no is None else [yes, no]  # Any two rows of such a head would serve.
    shapes = {name: shape for name, shape in export.shapes.items() if name != "score.weight"}
    if not is_tied:
        shapes["lm_head.weight"] = tuple(embedding.shape)
        cause = "a reranker keeps only the language head's rows for yes and no, so the others are saved as zeros"
        warnings.warn(f'{cause}; to keep them, load the model with task="text"', stacklevel=2)

    def tensor(name: str) -> Tensor:
        if name != "lm_head.weight":
            return export.tensor(name)
        head = score.new_zeros(embedding.shape)
        head[rows] = score.detach()
        return head

    templates = {name: text for name, text in export.tokenizer.other_templates.items() if name != "rerank"}
    jinja = jinja_template(config.template, config.instruction)
    tokenizer = replace(export.tokenizer, chat_template=jinja, other_templates=templates)
    backbone = replace(config.backbone, tie_word_embeddings=is_tied)
    return Export(backbone, shapes, tensor, export.kind, tokenizer, export.metadata), rows
