"""The base class of embedders, rerankers and classifiers, which pool a whole text into one vector."""

import reprlib
from array import array
from collections.abc import Callable, Iterable, Sequence
from typing import ClassVar, TypeVar

import torch
from torch import Tensor

from refzoo.arguments import are_ids, require_count, require_list
from refzoo.batching import TokenRow, in_batches
from refzoo.loaders.plain_numbers import plain_tree
from refzoo.loaders.progress import progress
from refzoo.model import Model
from refzoo.models import ClassifierConfig, EmbedderConfig, Pooled, RerankerConfig
from refzoo.ops.errors import RefzooError, blame, require
from refzoo.ops.norms import at_least_float32
from refzoo.watching import explain_non_finite

Module = TypeVar("Module", bound=Pooled, covariant=True)
Config = TypeVar("Config", bound=EmbedderConfig | ClassifierConfig | RerankerConfig, covariant=True)
Texts = str | Iterable[str]
BATCH_SIZE = 32
MOST_PADDING = 24  # tokens in a batch; one more pass over the weights costs about as much


class PooledModel(Model[Module, Config]):
    """Results are on the CPU, in float32 at least, and in the caller's order. One text alone gives no first axis."""

    decodes = False
    activity: ClassVar[str]  # for the progress bar
    input_ids: Callable[..., list[int]]  # the tokens that run for one input

    def text_ids(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """A text's ids, checked to fit the context."""
        limit = self.config.context
        ids = None if self.tokenizer.overflows(text, limit) else self.tokenizer.encode(text, add_special_tokens)
        if ids is None or len(ids) > limit:
            count = f"over {limit:,}" if ids is None else f"{len(ids):,}"
            longest = self.config.backbone.longest_context
            more = f", or load the model with a context (--context) of up to {longest:,}" if limit < longest else ""
            raise RefzooError(f"this makes {count} tokens, and the model takes {limit:,}; shorten it{more}")
        require(ids, "this is empty, and the model needs at least one token")
        require(max(ids) < self.config.backbone.vocab_size, "this has a token that is past the model's vocabulary")
        return ids

    def _outputs(
        self, texts: Texts, ids_of: Callable[[str], list[int]], width: int, batch_size: int, unit: str = "text"
    ) -> Tensor:
        """The first `width` values of the module's output for each text. All are checked before any is run."""
        batch_size = require_count("batch_size", batch_size)
        if isinstance(texts, str):
            return self._outputs([texts], ids_of, width, batch_size, unit)[0]
        require_list(texts, unit)
        rows = []
        for index, text in enumerate(progress("Tokenizing", f"{unit}s", texts)):
            with blame(f"{unit} {index}"):
                require(isinstance(text, str), f"this must be a string, not {reprlib.repr(text)}")
                rows.append(array("i", ids_of(text)))  # A list would take nine times the memory.

        outputs = torch.empty(len(rows), width, dtype=at_least_float32(self.dtype), device="cpu")
        with progress(self.activity, f"{unit}s", total=len(rows)) as bar:
            for batch in in_batches(self.module, list(map(len, rows)), batch_size, most_padding=MOST_PADDING):
                outputs[batch] = self._finite_outputs([TokenRow(rows[index]) for index in batch])[:, :width].to(outputs)
                bar.update(len(batch))
        return outputs

    def _facts(self) -> dict[str, str]:
        return super()._facts() | {"architecture": f"{self.config.model_type} on {self.config.backbone.model_type}"}

    def _settings(self) -> dict[str, object]:
        """The head's own come first, since they say how to call the model."""
        own = {name: value for name, value in vars(self.config).items() if name != "backbone"}
        return own | {"context": self.config.context, "backbone": self.config.backbone}

    def input_rows(self, given: object) -> dict[str, TokenRow]:
        """It also takes the ids that `input_ids` makes, which is how a prompt or an instruction is given."""
        if isinstance(given, str):
            return {"": TokenRow(self.input_ids(given))}
        ids = plain_tree(given)
        fits = are_ids(ids, self.config.backbone.vocab_size, self.config.context)
        require(fits, "give a text, or the list that model.input_ids makes")
        return {"": TokenRow(ids)}

    def _forward(self, ids: Tensor, rows: Sequence[TokenRow], needs_output: bool) -> Tensor:
        return self.module(ids, ids.new_tensor([len(row.ids) for row in rows]))

    @torch.no_grad()
    def _finite_outputs(self, rows: Sequence[TokenRow]) -> Tensor:
        outputs = self.run_rows(rows)
        if not outputs.isfinite().all():
            raise RefzooError(explain_non_finite(self.module, lambda: self.run_rows(rows)))
        return outputs
