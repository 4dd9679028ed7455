"""The golden of an embedder: one text, after one of its prompts."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import ClassVar, Self

from torch import Tensor

from refzoo.loaders.containers.settings import Settings
from refzoo.loaders.containers.stored import Stored
from refzoo.ops.errors import RefzooError, blame

from ...embedding.embedding import EmbeddingModel
from ...model import AnyModel
from ..inputs import ID_LIMIT, Given, read_indices
from ..readouts import Shortened
from .pooled import POOL, POOLED_NODE, PooledInputs, PooledRun

SHORTENED = "shortened"


@dataclass(frozen=True, kw_only=True)
class EmbeddingInputs(PooledInputs):
    prefix: str  # the embedder's own prompt, which stands before the text
    text: str
    dimensions: int | None  # where the vector is shortened


class EmbeddingRun(PooledRun):
    task = EmbeddingModel.task
    argument = "prompt"
    options = ("prompt_name", "dimensions")
    logits_path = "unit"
    heads = (POOL, logits_path, SHORTENED)
    llama_nodes: ClassVar = {POOLED_NODE: POOL}  # llama.cpp leaves it to its callers to normalise.
    model: EmbeddingModel
    inputs: EmbeddingInputs

    def __init__(self, model: AnyModel, inputs: EmbeddingInputs) -> None:
        super().__init__(model, inputs)
        if inputs.dimensions:
            self.root[SHORTENED] = Shortened(inputs.dimensions)

    @classmethod
    def model_for(cls, model: AnyModel, given: Given) -> AnyModel:
        assert isinstance(model, EmbeddingModel)
        only_a_language_model_can = given.prompt is not None and (given.chat or not isinstance(given.prompt, str))
        return model.language_model if only_a_language_model_can else model

    @classmethod
    def start(cls, model: AnyModel, given: Given) -> Self:
        assert isinstance(model, EmbeddingModel)
        text = cls.text_of(given)
        prefix = model.chosen_prompt(given.prompt_name)
        _, width = model.embed([], dimensions=given.dimensions).shape
        with blame("the prompt"):
            ids = model.input_ids(text, prompt=prefix)
        cut = width if given.dimensions or model.config.default_dimensions else None
        return cls(
            model, EmbeddingInputs(prompt=prefix + text, prompt_ids=ids, prefix=prefix, text=text, dimensions=cut)
        )

    @classmethod
    def read_inputs(cls, inputs: Settings, stored: Mapping[str, Stored]) -> EmbeddingInputs:
        return EmbeddingInputs(
            prompt=inputs.get("prompt", str),
            prompt_ids=read_indices(inputs, "prompt_ids", ID_LIMIT),
            prefix=inputs.get("prefix", str),
            text=inputs.get("text", str),
            dimensions=inputs.size("dimensions") if "dimensions" in inputs else None,
        )

    def read_out(self, output: Tensor) -> None:
        if self.inputs.dimensions:
            self.root[SHORTENED](output)

    def other_ids(self) -> dict[str, list[int]]:
        prefix = self.inputs.prefix
        text = self.inputs.text
        last_line = prefix.rpartition("\n")[2]
        prefixes = {
            "the prompt left out": "",
            f"a space after the prompt's {last_line!r}": f"{prefix} ",
            "a newline after the prompt": f"{prefix}\n",
            "the white space at the prompt's end left out": prefix.rstrip(),
            "the prompt's newlines doubled": prefix.replace("\n", "\n\n"),
            "the prompt's newlines left out": prefix.replace("\n", ""),
            "spaces for the prompt's newlines": prefix.replace("\n", " "),
            "a backslash and an n for each of the prompt's newlines": prefix.replace("\n", r"\n"),
        }
        prefixes = prefixes if prefix else {}
        prefixes |= {f"the prompt named {name!r}": other for name, other in self.model.config.prompts.items() if other}
        texts = {cause: (other, text) for cause, other in prefixes.items()}
        texts["the white space around the text stripped"] = (prefix, text.strip())
        texts["a newline after the text"] = (prefix, f"{text}\n")

        others = super().other_ids()
        for cause, (other_prefix, other_text) in texts.items():
            with suppress(RefzooError):  # That text is empty or too long.
                others[cause] = self.model.input_ids(other_text, prompt=other_prefix)
        encode = self.model.tokenizer.encode
        others["the prompt and the text tokenized apart"] = encode(prefix, add_special_tokens=False) + encode(text)
        return others
