"""Training and measuring a language model, on plain texts, completions and chats."""

import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from refzoo.loaders.progress import progress
from refzoo.loaders.tokenizers.messages import Message
from refzoo.loaders.wrappers import unwrapped
from refzoo.models import Pooled
from refzoo.ops.errors import RefzooError, blame, require

from ..arguments import require_count
from ..records import Record
from ..text.language import LanguageModel
from . import chats
from .base_task import Batch, Purpose
from .corpus import ids_in_blocks, windows
from .data_files import Data, Rows, as_corpus, what_it_has
from .fields import Fields
from .intervals import ratio_interval
from .replies import exchange
from .token_task import TokenExample, Tokens, TokenTask

SHAPES = "text, prompt and completion, messages, conversations, or instruction and output"
LARGEST_EXPONENT = 700  # A little above this, `math.exp` overflows.


class ScoredRow(NamedTuple):
    place: str
    tokens: int
    loss: float  # their mean


class TextTask(TokenTask[LanguageModel, TokenExample, ScoredRow]):
    """With `window`, each plain text is cut into pieces of that many tokens."""

    aliases = ("chat",)
    options = ("window",)
    shapes = (("text",), ("prompt", "completion"), ("instruction", "output"), ("messages",), ("conversations",))

    def __init__(self, model: LanguageModel, window: int | None = None) -> None:
        super().__init__(model)
        self.window = None if window is None else require_count("window", window, least=2)
        context = model.config.context
        require((self.window or 0) <= context, f"a window of {window} tokens is over the model's context, {context:,}")

    def rows(self, data: Data, purpose: Purpose) -> Rows:
        rows = super().rows(as_corpus(data, self.shapes, self.columns, is_cut=bool(self.window)), purpose)
        return rows._replace(records=self._watched(rows))

    def _watched(self, rows: Rows) -> Iterator[Record]:
        """Passes the records on, and then warns of what only all of them together show."""
        first_plain = None
        has_completed_text = False
        for number, row in rows.records:
            if isinstance(row, Mapping) and "text" in row:
                has_completed_text |= "completion" in row
                if "completion" not in row:
                    first_plain = first_plain or number
            yield Record(number, row)
        if first_plain and has_completed_text:
            cause = f"some texts lack the completion that others have, first in {rows.unit} {first_plain}"
            warnings.warn(f"{rows.name}: {cause}, and are scored whole", stacklevel=2)
        if self.window and not first_plain:
            warnings.warn(f"{rows.name}: no row is a plain text, so window is not used", stacklevel=2)

    def examples(self, row: Fields, place: str, purpose: Purpose) -> Iterator[TokenExample]:
        is_labelled = "questions" in row or "label" in row
        require(not is_labelled, "this row has a label; to train a head, add --task decision or --task classification")
        require("text" not in row or "messages" not in row, "a row needs either text or messages")
        if "messages" in row:
            sequences = self._chat(row, chats.listed_chat(row))
        elif "completion" in row and ("prompt" in row or "text" in row):
            sequences = self._completion(row, purpose)
        elif "text" in row and self.window:
            for number, tokens in enumerate(self._windows(_text(row), self.window, purpose), 1):
                yield TokenExample(f"{place}, window {number}", tokens)
            return
        elif "text" in row:
            sequences = [self._plain(_text(row), purpose)]
        elif "conversations" in row:
            sequences = self._chat(row, chats.sharegpt_chat(row))
        elif "instruction" in row and "output" in row:
            sequences = self._chat(row, chats.alpaca_chat(row))
        else:
            raise RefzooError(f"a row has {SHAPES}; {what_it_has(row)}")
        for tokens in sequences:
            yield TokenExample(place, tokens)

    def _end(self, ids: Sequence[int], purpose: Purpose) -> list[int]:
        """Training adds the end token where there is none, so that the model learns where a text stops."""
        tokenizer = self.model.tokenizer
        return list(tokenizer.end_ids[:1]) if purpose == "train" and not tokenizer.is_ended(ids) else []

    def _plain(self, text: str, purpose: Purpose) -> Tokens:
        try:
            ids = self.model.prompt_ids(text)
            ids = self.model.prompt_ids(ids + self._end(ids, purpose))
        except RefzooError as error:
            raise RefzooError(f"{error}. A long text can be cut into windows, with --window") from None
        require(len(ids) > 1, "the text is one token, which leaves nothing to predict")
        return Tokens.of([], ids)

    def _windows(self, text: str, size: int, purpose: Purpose) -> Iterator[Tokens]:
        def blocks() -> Iterator[list[int]]:
            last: list[int] = []
            for block in ids_in_blocks(text, self.model.tokenizer):
                last = block or last
                yield block
            yield self._end(last, purpose)

        for ids in windows(blocks(), size):
            yield Tokens.of([], self.model.prompt_ids(ids))

    def _completion(self, row: Fields, purpose: Purpose) -> list[Tokens]:
        name = "prompt" if "prompt" in row else "text"
        if chats.holds_messages(row, name) or chats.holds_messages(row, "completion"):
            return self._chat(row, chats.completed_chat(row, name))
        prompt = chats.typed_text(row, name)
        completion = chats.typed_text(row, "completion")
        with blame("completion"):
            given, scored = self.model.continuation_ids(prompt, completion)
        scored += self._end(scored, purpose)
        self.model.prompt_ids(given + scored)  # This checks that they fit.
        return [Tokens.of(given, scored)]

    def _chat(self, row: Fields, chat: chats.Chat) -> list[Tokens]:
        """Each reply follows the prompt that `chat` would give. Turns share a sequence if the template lets them."""
        tokenizer = self.model.tokenizer
        messages = chat.messages
        options = chats.template_options(row, chat, tokenizer)
        tokenizer.chat_prompt(messages, **options)  # This checks their contents.
        require(tokenizer.end_ids, "the checkpoint names no end token, so a reply cannot be ended")
        turns = [
            index
            for index, message in enumerate(messages)
            if index >= chat.first_scored and message["role"] == "assistant" and message.get("weight") != 0
        ]
        require(turns, "no message has the role assistant and follows another, so there is nothing to train on")

        # The last turn is the longest, so a chat that is too long is refused at once.
        exchanges = [self._exchange(row, messages[: turn + 1], options) for turn in reversed(turns)]
        sequences: list[Tokens] = []
        for tokens in reversed(exchanges):
            if sequences and tokens.continues(sequences[-1]):
                tokens = tokens.also_scoring(sequences.pop())
            sequences.append(tokens)
        return sequences

    def _exchange(self, row: Fields, messages: Sequence[Message], options: Mapping[str, Any]) -> Tokens:
        """The prompt for the final message, and that message up to its end token."""
        tokenizer = self.model.tokenizer
        prompt, text, lacks_reasoning = exchange(tokenizer, messages, options)
        if lacks_reasoning:
            row.leave("a reply's reasoning (the chat template has no place for it)")
        self.model.refuse_overflow(prompt + text)
        given = tokenizer.encode(prompt, add_special_tokens=False)
        reply = tokenizer.encode(text, add_special_tokens=False)
        ends = [index for index, token in enumerate(reply) if token in tokenizer.end_ids]
        reply = reply[: ends[-1] + 1] if ends else [*reply, tokenizer.end_ids[0]]
        self.model.prompt_ids(given + reply)  # This checks that they fit.
        return Tokens.of(given, reply)

    def own_loss(self, module: nn.Module, batch: Batch) -> Tensor:
        """A program may pass the module of an embedder or a reranker whose language model this task has."""
        if isinstance(unwrapped(module), Pooled):
            is_own = isinstance(module, Pooled) and module.model is unwrapped(self.model.module).model
            require(is_own, 'this module has no language head; load its file with task="text"')
            module = self.model.module
        return super().own_loss(module, batch)

    def judge(self, examples: Sequence[TokenExample]) -> list[ScoredRow]:
        found = []
        for example in progress("Scoring", "rows", examples):
            log_likelihood = 0.0
            for log_p, labels in self.scored(example):
                log_likelihood += float(log_p.gather(1, labels[:, None]).double().sum())
            found.append(ScoredRow(example.place, example.weight, -log_likelihood / example.weight))
        return found

    def summarise(self, judged: Sequence[ScoredRow]) -> Mapping[str, object]:
        tokens = [row.tokens for row in judged]
        losses = [row.loss * row.tokens for row in judged]
        loss = math.fsum(losses) / sum(tokens)
        interval = ratio_interval(losses, tokens)
        return {
            "perplexity": _perplexity(loss),
            "loss": loss,
            "tokens": sum(tokens),
            "intervals": {"perplexity": list(map(_perplexity, interval)), "loss": interval} if interval else {},
            "predictions": [row._asdict() for row in judged],
        }


def _text(row: Fields) -> str:
    text = row["text"]
    require(isinstance(text, str) and text.strip(), "text must be a string that is not empty")
    return str(text)


def _perplexity(loss: float) -> float:
    return math.exp(loss) if loss < LARGEST_EXPONENT else math.inf
