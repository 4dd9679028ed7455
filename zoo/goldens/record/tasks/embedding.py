"""The golden of an embedder: one text, after one of its prompts."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Self

from torch import Tensor, nn

from refzoo.model import AnyModel
from refzoo.ops import UnitLength
from refzoo.ops.errors import RefzooError, blame, require
from refzoo.pooled.embedding import EmbeddingModel

from .pooled import POOL, PooledInputs, PooledRun

UNIT = "unit"
SHORTENED = "shortened"


class Shortened(nn.Module):
    """Vectors [B, D] to their first `dimensions` values, at unit length again if the model `normalises`."""

    def __init__(self, dimensions: int, normalises: bool) -> None:
        super().__init__()
        self.dimensions = dimensions
        self.normalises = normalises

    def forward(self, vectors: Tensor) -> Tensor:
        kept = vectors[:, : self.dimensions]
        return UnitLength()(kept) if self.normalises else kept


@dataclass(frozen=True, kw_only=True)
class EmbeddingInputs(PooledInputs):
    prefix: str  # the embedder's own prompt, which stands before the text
    text: str
    dimensions: int | None = None  # where the vector is shortened


class EmbeddingRun(PooledRun):
    task = EmbeddingModel.task
    inputs_class = EmbeddingInputs
    logits_path = UNIT
    heads = (POOL, logits_path, SHORTENED)
    model: EmbeddingModel
    inputs: EmbeddingInputs

    def __init__(self, model: AnyModel, inputs: EmbeddingInputs) -> None:
        super().__init__(model, inputs)
        if inputs.dimensions:
            self.root[SHORTENED] = Shortened(inputs.dimensions, self.model.config.normalises)

    @classmethod
    def start(
        cls, model: EmbeddingModel, prompt: str, prompt_name: str | None = None, dimensions: int | None = None
    ) -> Self:
        require(isinstance(prompt, str), "an embedder's prompt is one text")
        prefix = model.chosen_prompt(prompt_name)
        _, width = model.embed([], dimensions=dimensions).shape
        with blame("the prompt"):
            ids = model.input_ids(prompt, prompt=prefix)
        cut = width if dimensions or model.config.default_dimensions else None
        inputs = EmbeddingInputs(prompt=prefix + prompt, prompt_ids=ids, prefix=prefix, text=prompt, dimensions=cut)
        return cls(model, inputs)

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
