"""The task for each kind of model, and the model that is trained: a copy of the user's, which may get a new head."""

import copy
import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import cast

from torch import nn

from refzoo.data.fields import Columns
from refzoo.data.rows import Data, Reading, read_rows
from refzoo.decision.answering import DecisionModel
from refzoo.loaders.tokenizers.tokenizer import Tokenizer, framing
from refzoo.loaders.weights import skeleton
from refzoo.loaders.wrappers import unwrapped_tree
from refzoo.model import AnyModel
from refzoo.models import Classifier, ClassifierConfig, Decision2, Decision2Config, DecisionHead, ModelModule
from refzoo.models.classifier import Score
from refzoo.models.decoder import Decoder
from refzoo.ops.errors import RefzooError, require
from refzoo.peft_layers import peft_layers
from refzoo.pooled.classifying import ClassifierModel
from refzoo.pooled.embedding import EmbeddingModel
from refzoo.pooled.reranking import RerankModel
from refzoo.speech.transcribing import SpeechModel
from refzoo.text.language import LanguageModel

from .base_task import AnyTask
from .classifier_task import ClassifierTask, labels_in
from .decision_rows import GivenQuestion
from .decision_task import DecisionTask
from .speech_task import SpeechTask
from .text_task import TextTask

# Each class takes only its own kind of model and its own examples, which the type of a table cannot say.
TASKS = cast(
    dict[str, type[AnyTask]],
    {
        LanguageModel.task: TextTask,
        DecisionModel.task: DecisionTask,
        ClassifierModel.task: ClassifierTask,
        SpeechModel.task: SpeechTask,
    },
)


def training_task(
    model: AnyModel,
    *,
    question: GivenQuestion | None = None,
    brier: float | None = None,
    kl: float | None = None,
    columns: Columns | None = None,
    format: str | None = None,
    window: int | None = None,
    language: str | None = None,
) -> AnyTask:
    """The data reader, batch builder and loss for a model, to use in a loop of one's own.

    Each takes `columns` and `format`. A decision model also takes `question`, `brier` and `kl`, a language model
    `window`, and a speech model `language`.
    """
    advice = "--task text opens the language model in its folder, and finetune --task classification adds a head"
    cause = f"{model.name} is for the task {model.task}, which refzoo does not train or measure"
    require(model.task in TASKS, f"{cause}; {advice}")
    kind = TASKS[model.task]
    options = {"question": question, "brier": brier, "kl": kl, "window": window, "language": language}
    given = {name: value for name, value in options.items() if value is not None}
    misplaced = [name for name in given if name not in kind.options]
    uses = "question, brier and kl are for decisions (--task decision), window for text, and language for speech"
    require(not misplaced, f"a {model.task} model takes no {' or '.join(misplaced)}; {uses}")
    task = kind(model, **given)
    task.reading = Reading(columns, format)
    return task


def starting_point(source: AnyModel, task: str | None, data: Data, reading: Reading) -> tuple[AnyModel, Data]:
    """The copy that is trained, with a new head if `task` needs one, and its rows."""
    model = working_copy(source)
    advice = "write it with model.save, which merges them, and fine-tune that file"
    require(not peft_layers(model.module), f"{model.name} already has peft's adapters; {advice}")
    if task == DecisionModel.task and isinstance(model, LanguageModel):
        return with_decision_head(model), data
    if task == ClassifierModel.task and isinstance(model, LanguageModel | EmbeddingModel | RerankModel):
        rows = read_rows(data, ClassifierTask.shapes, reading).listed()  # A pipe or a generator gives them only once.
        return with_classifier_head(model, labels_in(rows)), rows
    require(
        task in (None, model.task), f"{model.name} is a {model.task} model, and cannot be trained for the task {task}"
    )
    if isinstance(model, DecisionModel) and (model.config.score_bias or model.config.temperatures):
        warnings.warn("the score bias and temperatures were fitted to the old weights, and are dropped", stacklevel=3)
        model.module.config = replace(model.config, score_bias={}, temperatures={})
    return model, data


def working_copy(model: AnyModel) -> AnyModel:
    """A copy that leaves the caller's model unchanged. It shares the weights' values until they are trained.

    It has none of PyTorch's wrappers: they would rename the weights, and accelerate adds its own.
    """
    module = unwrapped_tree(model.module)
    if not isinstance(module, ModelModule):
        cause = f"{type(module).__name__} is neither a model nor a wrapper that refzoo knows"
        raise RefzooError(f"{cause}; set model.module to the model inside it")
    # `deepcopy` takes whatever it finds here for a copy that it has already made.
    shared = {id(buffer): buffer for buffer in module.buffers()}
    for weight in module.parameters():
        shared[id(weight)] = nn.Parameter(weight.data, weight.requires_grad)
    twin = copy.copy(model)
    twin.module = copy.deepcopy(module, shared)
    twin.metadata = dict(model.metadata)
    return twin


def with_decision_head(model: LanguageModel) -> DecisionModel:
    backbone = replace(model.config, tie_word_embeddings=True)  # There is no output matrix any more.
    longest = backbone.chosen_context or min(backbone.context, Decision2Config.max_input_tokens)
    config = Decision2Config(backbone=backbone, max_input_tokens=longest)
    module = skeleton(config)
    assert isinstance(module, Decision2)
    module.model = model.module.model
    module.head = DecisionHead(backbone.hidden_size, config.head_dim).to(model.device)
    return DecisionModel(module.eval(), model.tokenizer, model.metadata, model.origin.of_backbone())


def with_classifier_head(model: AnyModel, labels: Sequence[str]) -> ClassifierModel:
    backbone = model.module.model
    assert isinstance(backbone, Decoder)
    config = ClassifierConfig(
        backbone=backbone.config,
        labels=tuple(labels),
        pad_token_id=_pad_token_id(model.tokenizer),
        problem_type="single_label_classification",
    )
    module = skeleton(config)
    assert isinstance(module, Classifier)
    module.model = backbone
    module.score = Score(backbone.config.hidden_size, len(labels)).to(model.device)
    nn.init.zeros_(module.score.weight)  # Hidden states can be large, so random weights would start overconfident.
    return ClassifierModel(module.eval(), model.tokenizer, model.metadata, model.origin.of_backbone())


def _pad_token_id(tokenizer: Tokenizer) -> int | None:
    """transformers needs one for a batch. It would pass over an appended pad token, which llama.cpp reads."""
    pad = tokenizer.named.get("pad_token")
    pad_id = tokenizer.backend.token_to_id(pad) if pad else None
    _, appended = framing(tokenizer.backend)
    return None if pad_id in appended else pad_id
