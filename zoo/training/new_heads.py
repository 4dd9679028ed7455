"""An untrained head on the backbone of another model."""

from collections.abc import Sequence
from dataclasses import replace

from torch import nn

from refzoo.loaders.tokenizers.tokenizer import Tokenizer, framing
from refzoo.loaders.weights import skeleton
from refzoo.models import Classifier, ClassifierConfig, Decision2, Decision2Config, DecisionHead
from refzoo.models.classifier import Score
from refzoo.models.decoder import Decoder

from ..classifying.classifying import ClassifierModel
from ..decision.answering import DecisionModel
from ..model import AnyModel
from ..text.language import LanguageModel


def with_decision_head(model: LanguageModel) -> DecisionModel:
    backbone = replace(model.config, tie_word_embeddings=True)  # There is no output matrix any more.
    longest = backbone.chosen_context or min(backbone.context, Decision2Config.max_input_tokens)
    config = Decision2Config(backbone=backbone, max_input_tokens=longest)
    module = skeleton(config)
    assert isinstance(module, Decision2)
    module.model = model.module.model
    module.head = DecisionHead(backbone.hidden_size, config.head_dim).to(model.device)
    decider = DecisionModel(module.eval(), model.tokenizer, model.metadata, model.source)
    _keep_origin(decider, model)
    return decider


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
    nn.init.zeros_(module.score.weight)  # A backbone's states can be large, so random rows would start sure and wrong.
    classifier = ClassifierModel(module.eval(), model.tokenizer, model.metadata, model.source)
    _keep_origin(classifier, model)
    return classifier


def _pad_token_id(tokenizer: Tokenizer) -> int | None:
    """transformers needs one for a batch. It would pass over an appended pad token, which llama.cpp reads."""
    pad = tokenizer.named.get("pad_token")
    pad_id = tokenizer.backend.token_to_id(pad) if pad else None
    _, appended = framing(tokenizer.backend)
    return None if pad_id in appended else pad_id


def _keep_origin(new: AnyModel, old: AnyModel) -> None:
    new.revision = old.revision
    new.adapter = old.adapter
    new.base = old.base
    new.stored = {name: tensor for name, tensor in old.stored.items() if name.startswith("model.")}
    new.other_keys = old.other_keys
