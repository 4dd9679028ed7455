"""The head that a peft folder brings along, whatever its base is stored as."""

from dataclasses import replace

from refzoo.loaders.checkpoint import Checkpoint
from refzoo.loaders.containers.folders import Folder
from refzoo.loaders.dialects.heads import embedder_folder, reranker_folder
from refzoo.loaders.dialects.heads.classifier_folder import numbered_labels
from refzoo.loaders.dialects.heads.pooled import with_config
from refzoo.loaders.dialects.heads.reranker_head import answer_ids
from refzoo.loaders.dialects.heads.sentence_modules import modules_in
from refzoo.loaders.lora import Adapter
from refzoo.loaders.tokenizers.tokenizer_folder import read_tokenizer
from refzoo.models import ClassifierConfig, DecoderConfig, EmbedderConfig, RerankerConfig
from refzoo.ops.errors import RefzooError, require

from . import peft_folder


def own_task(folder: Folder) -> str | None:
    """The task that sentence-transformers' files beside the adapter are for."""
    kinds = dict(modules_in(folder))
    if kinds.keys() <= {"Transformer"}:
        return None
    return "rerank" if "LogitScore" in kinds else "embedding"


def with_own_head(folder: Folder, checkpoint: Checkpoint, adapter: Adapter) -> Checkpoint:
    """`checkpoint` has the base's config and weights."""
    config = checkpoint.config
    if peft_folder.classifies(folder):
        return _with_classifier(folder, checkpoint, adapter)
    if isinstance(config, EmbedderConfig) and own_task(folder):
        return replace(checkpoint, config=embedder_folder.read_config(folder, config.backbone), fix_tokenizer=None)
    if isinstance(config, RerankerConfig) and own_task(folder):
        is_usual = reranker_folder.read_answer_ids(folder) == answer_ids(read_tokenizer(folder).backend.token_to_id)
        require(is_usual, 'the adapter\'s LogitScore reads other tokens than "yes" and "no"; merge it first')
        return replace(checkpoint, config=reranker_folder.read_config(folder, config.backbone))
    return checkpoint


def _with_classifier(folder: Folder, checkpoint: Checkpoint, adapter: Adapter) -> Checkpoint:
    """peft saves the head's rows, but not the labels' names. refzoo keeps those in a file of its own."""
    config = checkpoint.config
    if isinstance(config, ClassifierConfig):
        return checkpoint
    head = adapter.replaced.get("score.weight")
    if not isinstance(config, DecoderConfig) or head is None or len(head.shape) != 2:
        needs = "a classifier as its base, or a language model and a score.weight of its own"
        raise RefzooError(f"an adapter with the task_type SEQ_CLS needs {needs}")
    with folder.settings(peft_folder.OWN_FILE, optional=True) as settings:
        own = settings.section("refzoo")
        labels = tuple(own.texts("labels", [])) or numbered_labels(head.shape[0])
        pad_token_id = own.get("pad_token_id", int) if "pad_token_id" in own else None
    return with_config(checkpoint, ClassifierConfig(backbone=config, labels=labels, pad_token_id=pad_token_id))
