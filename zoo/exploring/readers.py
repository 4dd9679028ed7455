"""How each kind of model takes an input in one pass, with no cache."""

import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Generic, TypeVar, cast

import numpy as np
from torch import Tensor
from torch.nn import functional as F

from refzoo.loaders.plain_numbers import plain_tree
from refzoo.loaders.wrappers import unwrapped_tree
from refzoo.ops.errors import RefzooError, require
from refzoo.ops.log_mel import HOP

from ..batching import pad_right
from ..classifying.classifying import ClassifierModel
from ..classifying.reranking import RerankModel
from ..decision.answering import DecisionModel
from ..decision.questions import Question, parse_question
from ..embedding.embedding import EmbeddingModel
from ..model import AnyModel
from ..sites import Prompts, running
from ..speech.audio import Audio, read_chunk
from ..speech.transcribing import SpeechModel, pad_clips
from ..text.language import LanguageModel, Prompt

Kind = TypeVar("Kind", bound=AnyModel)


@dataclass(frozen=True)
class Row:
    ids: Sequence[int]
    option_rows: Sequence[int] = ()
    clip: np.ndarray | None = field(default=None, compare=False)
    question: Question | None = None

    @property
    def kind(self) -> int:
        """Rows can share a batch if they have as many options, or as many samples, since those are not unpadded."""
        return len(self.option_rows) if self.clip is None else len(self.clip)

    @property
    def size(self) -> int:
        """About as many tokens would take as much memory."""
        return len(self.ids) if self.clip is None else len(self.clip) // HOP


class Reader(Generic[Kind]):
    has_questions = False  # An input then has a row for each, by its id. Any other has one row.

    def __init__(self, model: Kind) -> None:
        self.model = model
        self.module = unwrapped_tree(model.module)  # A compiled module can skip a hook.

    def rows(self, given: object) -> dict[str, Row]:
        raise NotImplementedError

    def run(self, rows: Sequence[Row], needs_output: bool = True) -> Tensor:
        """The module's output, with a batch axis and any padding."""
        lengths = [len(row.ids) for row in rows]
        with running(Prompts.of(lengths)):
            return self._forward(pad_right([row.ids for row in rows], device=self.model.device), rows, needs_output)

    def _forward(self, ids: Tensor, rows: Sequence[Row], needs_output: bool) -> Tensor:
        return self.module(ids, ids.new_tensor([len(row.ids) for row in rows]))

    def as_answered(self, row: Row, output: Tensor) -> Tensor:
        """One row's output, with what the wrapper does to it before any softmax."""
        return output


class TextReader(Reader[LanguageModel]):
    def rows(self, given: object) -> dict[str, Row]:
        return {"": Row(self.model.prompt_ids(cast(Prompt, given)))}

    def _forward(self, ids: Tensor, rows: Sequence[Row], needs_output: bool) -> Tensor:
        return self.module(ids, keep=None if needs_output else ids[:, :0])


class PooledReader(Reader[EmbeddingModel | ClassifierModel | RerankModel]):
    """It also takes the ids that the model's `input_ids` makes, which is how a prompt or an instruction is given."""

    def rows(self, given: object) -> dict[str, Row]:
        model = self.model
        if isinstance(model, RerankModel):
            if isinstance(given, list | tuple) and len(given) == 2 and all(isinstance(text, str) for text in given):
                return {"": Row(model.input_ids(*given))}
            require(not isinstance(given, str), "a reranker's input is a pair of a query and a document")
        elif isinstance(given, str):
            return {"": Row(model.input_ids(given))}
        return {"": Row(model.checked_ids(given))}

    def as_answered(self, row: Row, output: Tensor) -> Tensor:
        kept = self.model.config.default_dimensions if isinstance(self.model, EmbeddingModel) else None
        return F.normalize(output[:kept], dim=-1) if kept and kept < len(output) else output


class DecisionReader(Reader[DecisionModel]):
    has_questions = True

    def rows(self, given: object) -> dict[str, Row]:
        if not isinstance(given, Mapping):
            raise RefzooError(f"a request is a dict with state and questions, not {reprlib.repr(given)}")
        rows = self.model.rows(given.get("state"), given.get("questions"))
        asked = {key: parse_question(given["questions"][key], self.model.config.max_options) for key in rows}
        return {key: Row(row.ids, row.option_rows, question=asked[key]) for key, row in rows.items()}

    def as_answered(self, row: Row, output: Tensor) -> Tensor:
        assert row.question
        config = self.model.config
        return (row.question.biased(output, config) / row.question.temperature(config)).to(output)

    def _forward(self, ids: Tensor, rows: Sequence[Row], needs_output: bool) -> Tensor:
        options = ids.new_tensor([row.option_rows for row in rows])
        return self.module(ids, options, ids.new_tensor([len(row.ids) - 1 for row in rows]))


class SpeechReader(Reader[SpeechModel]):
    """The decoder reads the English prompt, or the ids in a dict with `audio` and `ids`."""

    def rows(self, given: object) -> dict[str, Row]:
        fields = given if isinstance(given, Mapping) else {"audio": given}
        require("audio" in fields and fields.keys() <= {"audio", "ids"}, "give a clip, or a dict with audio and ids")
        config = self.model.config
        ids = cast(Sequence[int], plain_tree(fields.get("ids", self.model.prompt_ids())))
        are_ids = isinstance(ids, list | tuple) and all(
            type(token) is int and 0 <= token < config.vocab_size for token in ids
        )
        require(are_ids and 0 < len(ids) <= config.max_position_embeddings, "ids must be a list of tokens that fits")
        return {"": Row(ids, clip=read_chunk(cast(Audio, fields["audio"])))}

    def _forward(self, ids: Tensor, rows: Sequence[Row], needs_output: bool) -> Tensor:
        samples, lengths = pad_clips([row.clip for row in rows if row.clip is not None], self.model.device)
        memory = self.module.encode(samples, lengths)  # type: ignore[operator]
        return self.module(ids, memory, keep=None if needs_output else ids[:, :0])


def reader_of(model: object) -> Reader[AnyModel]:
    readers: dict[type, type[Reader]] = {
        LanguageModel: TextReader,
        DecisionModel: DecisionReader,
        SpeechModel: SpeechReader,
        **dict.fromkeys((EmbeddingModel, ClassifierModel, RerankModel), PooledReader),
    }
    for kind, reader in readers.items():
        if isinstance(model, kind):
            return reader(model)
    raise RefzooError(f"this needs a model from refzoo.load, not a {type(model).__name__}")


def one_row(reader: Reader[AnyModel], given: object) -> Row:
    rows = reader.rows(given)
    require(len(rows) == 1, f"the request has {len(rows)} questions; give it one")
    return next(iter(rows.values()))
