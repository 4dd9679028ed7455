"""The golden of a classifier: one text."""

from collections.abc import Mapping
from typing import ClassVar, Self

from refzoo.loaders.containers.settings import Settings
from refzoo.loaders.containers.stored import Stored
from refzoo.ops.errors import blame

from ...classifying.classifying import ClassifierModel
from ...model import AnyModel
from ..inputs import ID_LIMIT, Given, read_indices
from ..readouts import FromLogits
from .pooled import POOL, POOLED_NODE, PooledInputs
from .scoring import SCORE, SCORE_NODE, ScoringRun


class ClassificationRun(ScoringRun):
    task = ClassifierModel.task
    argument = "prompt"
    result_path = "probabilities"
    short_paths = (SCORE, result_path)
    heads = (POOL, *short_paths)
    llama_nodes: ClassVar = {SCORE_NODE: SCORE, POOLED_NODE: result_path}
    model: ClassifierModel

    def __init__(self, model: AnyModel, inputs: PooledInputs) -> None:
        super().__init__(model, inputs)
        config = self.model.config
        if config.activation != "none":
            self.add_result(FromLogits(exclusive=config.activation == "softmax", kept=len(config.labels)))

    @classmethod
    def start(cls, model: AnyModel, given: Given) -> Self:
        assert isinstance(model, ClassifierModel)
        text = cls.text_of(given)
        with blame("the prompt"):
            return cls(model, PooledInputs(prompt=text, prompt_ids=model.input_ids(text)))

    @classmethod
    def read_inputs(cls, inputs: Settings, stored: Mapping[str, Stored]) -> PooledInputs:
        return PooledInputs(prompt=inputs.get("prompt", str), prompt_ids=read_indices(inputs, "prompt_ids", ID_LIMIT))

    def other_ids(self) -> dict[str, list[int]]:
        text = self.inputs.prompt
        texts = {"the white space around the text stripped": text.strip(), "a newline after the text": f"{text}\n"}
        return super().other_ids() | {cause: self.model.tokenizer.encode(other) for cause, other in texts.items()}

    def pad_id(self) -> int:
        own = self.model.config.pad_token_id
        return own if own is not None and 0 <= own < self.model.config.backbone.vocab_size else super().pad_id()
