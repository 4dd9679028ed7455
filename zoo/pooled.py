"""What the wrappers share whose model makes one vector of a whole text."""

import reprlib
import warnings
from array import array
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from numbers import Integral
from typing import TYPE_CHECKING, ClassVar, TypeVar, cast

import torch
from torch import Tensor

from refzoo.loaders.plain_numbers import plain_tree
from refzoo.loaders.progress import progress
from refzoo.models import ClassifierConfig, EmbedderConfig, Pooled, RerankerConfig
from refzoo.ops.errors import RefzooError, blame, require
from refzoo.ops.norms import at_least_float32

from .arguments import require_count
from .batching import groups, pad_right
from .hooks import explain_non_finite
from .model import Model
from .sites import Prompts, is_hooked, running, warn_of_padding
from .text.language import LanguageModel

Module = TypeVar("Module", bound=Pooled, covariant=True)
Config = TypeVar("Config", bound=EmbedderConfig | ClassifierConfig | RerankerConfig, covariant=True)
Texts = str | Iterable[str]
BATCH_SIZE = 32
TOKENS_AT_ONCE = 1024  # in a batch of several texts, with its padding
MOST_PADDING = 24  # tokens in a batch; one more pass over the weights costs about as much


class PooledModel(Model[Module, Config]):
    """Results are on the CPU, in float32 at least, and in the caller's order. One text alone gives no first axis."""

    decodes = False
    activity: ClassVar[str]  # for the progress bar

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

    def checked_ids(self, given: object) -> list[int]:
        ids = plain_tree(cast(Sequence[int], given))
        known = range(self.config.backbone.vocab_size)
        is_list = isinstance(ids, list | tuple) and 0 < len(ids) <= self.config.context
        are_ids = is_list and all(isinstance(token, Integral) and token in known for token in ids)
        require(are_ids, "give a text, or the list that model.input_ids makes")
        return list(ids)

    def _outputs(
        self, texts: Texts, ids_of: Callable[[str], list[int]], width: int, batch_size: int, unit: str = "text"
    ) -> Tensor:
        """The first `width` values of the module's output for each text. All are checked before any is run."""
        batch_size = require_count("batch_size", batch_size)
        if isinstance(texts, str):
            return self._outputs([texts], ids_of, width, batch_size, unit)[0]
        is_list = isinstance(texts, Iterable) and not isinstance(texts, bytes | Mapping | set | frozenset)
        require(is_list, f"give a {unit} or a list of them, not {reprlib.repr(texts)}")
        rows = []
        for index, text in enumerate(progress("Tokenizing", f"{unit}s", texts)):
            with blame(f"{unit} {index}"):
                require(isinstance(text, str), f"this must be a string, not {reprlib.repr(text)}")
                rows.append(array("i", ids_of(text)))  # A list would take nine times the memory.

        def fits(batch: list[int]) -> bool:
            lengths = [len(rows[index]) for index in batch]
            padded = len(batch) * max(lengths)
            return len(batch) <= batch_size and padded <= min(TOKENS_AT_ONCE, sum(lengths) + MOST_PADDING)

        outputs = torch.empty(len(rows), width, dtype=at_least_float32(self.dtype), device="cpu")
        order = list(range(len(rows)))
        if not is_hooked(self.module):
            order.sort(key=lambda index: -len(rows[index]))
        with progress(self.activity, f"{unit}s", total=len(rows)) as bar:
            for batch in groups(order, fits):
                outputs[batch] = self._run([rows[index] for index in batch])[:, :width].to(outputs)
                bar.update(len(batch))
        return outputs

    def _facts(self) -> dict[str, str]:
        return super()._facts() | {"architecture": f"{self.config.model_type} on {self.config.backbone.model_type}"}

    def _settings(self) -> dict[str, object]:
        """The head's own come first, since they say how to call the model."""
        own = {name: value for name, value in vars(self.config).items() if name != "backbone"}
        return own | {"context": self.config.context, "backbone": self.config.backbone}

    @torch.no_grad()
    def _run(self, rows: Sequence[Sequence[int]]) -> Tensor:
        ids = pad_right(rows, device=self.device)
        counts = [len(row) for row in rows]
        lengths = torch.tensor(counts, device=self.device)
        warn_of_padding(self.module, counts)
        with running(Prompts.of(counts)):
            outputs: Tensor = self.module(ids, lengths)
        if not outputs.isfinite().all():
            raise RefzooError(explain_non_finite(self.module, lambda: self.module(ids, lengths)))
        return outputs


class FromLanguageModel(PooledModel[Module, Config]):
    """A head whose file may also be a whole language model. A program can go on calling that model's methods here."""

    @cached_property
    def language_model(self) -> LanguageModel:
        """The source opened with task="text", on this model's own backbone."""
        from .loading import language_model_under  # That module imports the wrappers.

        language = language_model_under(self)
        cause = f"{self.name} is for the task {self.task}, and is used here as a language model"
        warnings.warn(f'{cause}; to say that you mean it, load it with task="text"', stacklevel=2)
        return language

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> object:
            if name in vars(LanguageModel) and not name.startswith("_"):
                return getattr(self.language_model, name)
            return object.__getattribute__(self, name)
