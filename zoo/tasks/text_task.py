"""Training and measuring a language model, on plain texts, completions and chats."""

import re
import warnings
from array import array
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from refzoo.arguments import require_count
from refzoo.data.fields import Fields
from refzoo.data.records import Record
from refzoo.data.rows import Data, Rows, read_rows, what_it_has
from refzoo.fast.packed import Packed
from refzoo.loaders.progress import progress
from refzoo.loaders.tokenizers.messages import Message, plain_messages
from refzoo.loaders.tokenizers.tokenizer import Tokenizer
from refzoo.loaders.wrappers import unwrapped
from refzoo.ops.errors import RefzooError, blame, require
from refzoo.text.language import LanguageModel

from . import chats
from .base_task import Purpose, row_text
from .replies import exchange
from .token_task import TokenExample, Tokens, TokenTask

SHAPES = "text, prompt and completion, messages, conversations, or instruction and output"
TURNS_AT_ONCE = 4  # A long chat is rendered in excerpts of this many further replies.
BLOCK = 2**16  # characters
WORD_END = re.compile(r"(?<=[^\W\d_])[ ，。]")  # No token spans this place.
# These are shares of the median row's length. In SmolLM2-Instruct, the unused tokens' rows are 0.0001 apart, and
# tuning has taken the end token's 0.14 away from them.
NEAR_ANOTHER = 0.05
NEAR_NOTHING = 0.2
ROWS_AT_ONCE = 1024  # of the output head, so that it is never copied whole


class ScoredText(NamedTuple):
    place: str
    tokens: int
    loss: float  # the mean over those tokens


class TextTask(TokenTask[LanguageModel, TokenExample, ScoredText]):
    """With `window`, each plain text is cut into pieces of that many tokens."""

    options = ("window",)
    shapes = (
        ("text",),
        ("prompt", "completion"),
        ("instruction", "output"),
        ("instruction", "response"),
        ("messages",),
        ("conversations",),
    )
    telling_fields = (
        *("system", "system_prompt", "instruction", "context", "input", "prompt", "history", "tools", "documents"),
        *("output", "response", "answer", "summary", "target", "passage", "completion", "conversations"),
        *("enable_thinking", "chat_template_kwargs"),
    )
    telling_advice = "move it into the messages or the text, or read it as another field with --column FIELD=NAME"

    def __init__(self, model: LanguageModel, window: int | None = None) -> None:
        super().__init__(model)
        self.window = None if window is None else require_count("window", window, least=2)
        context = model.config.context
        require((self.window or 0) <= context, f"a window of {window} tokens is over the model's context, {context:,}")

    def rows(self, data: Data, purpose: Purpose) -> Rows:
        rows = read_rows(data, self.shapes, self.reading, default="text" if self.window else "json")
        return rows._replace(records=_all_or_none_completed(rows))

    def examples(self, row: Fields, place: str, purpose: Purpose) -> Iterator[TokenExample]:
        is_labelled = "questions" in row or "label" in row
        require(not is_labelled, "this row has a label; to train a head, add --task decision or --task classification")
        require(
            "text" not in row or "messages" not in row,
            "it has text and messages; leave one out, as with --column text=",
        )
        _ignore_repeated_fields(row)
        if "messages" in row:
            sequences = self._chat(row, chats.listed_chat(row))
        elif "completion" in row and ("prompt" in row or "text" in row):
            sequences = self._completion(row, purpose)
        elif "text" in row and self.window:
            for number, tokens in enumerate(self._windows(row_text(row), self.window, purpose), 1):
                yield TokenExample(f"{place}, window {number}", tokens)
            return
        elif "text" in row:
            sequences = [self._plain(row_text(row), purpose)]
        elif "conversations" in row:
            sequences = self._chat(row, chats.sharegpt_chat(row))
        elif "instruction" in row and ("output" in row or "response" in row):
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
        """Each starts with the BOS and the last token of the one before, so that every token is scored once."""
        bos = self.model.tokenizer.opened([])
        step = size - len(bos) - 1
        require(step > 0, f"a window of {size} tokens leaves nothing to predict after the BOS; make it larger")
        ids = _long_text_ids(text, self.model.tokenizer)
        ids.extend(self._end(ids[-BLOCK:].tolist(), purpose))
        if len(ids) > 1:
            yield Tokens.of([], self.model.prompt_ids(ids[:size].tolist()))
        for start in range(size, len(ids), step):
            given = [*bos, ids[start - 1]]
            scored = ids[start : start + step].tolist()
            self.model.prompt_ids(given + scored)  # This checks that the model has them.
            # Without a BOS, a window is a plain text, whose first token nothing predicts.
            yield Tokens.of(given, scored) if bos else Tokens.of([], given + scored)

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
        plain_messages(messages)  # This checks their contents.
        require(tokenizer.end_ids, "the checkpoint names no end token, so a reply cannot be ended")
        turns = [
            index
            for index, message in enumerate(messages)
            if index >= chat.first_scored and message["role"] == "assistant" and message.get("weight") != 0
        ]
        require(turns, "no message has the role assistant and follows another, so there is nothing to train on")

        # The last turn is the longest, so a chat that is too long is refused at once.
        last = self._exchange(messages[: turns[-1] + 1], options)
        if len(turns) > TURNS_AT_ONCE + 1:
            joined = self._joined_excerpts(messages, turns, options)
            if joined and joined.ids == last.ids:
                return [joined]
        sequences: list[Tokens] = []
        for turn in turns:
            tokens = last if turn == turns[-1] else self._exchange(messages[: turn + 1], options)
            if sequences and tokens.continues(sequences[-1]):
                earlier = sequences.pop()
                tokens = Tokens(tokens.ids, earlier.is_scored + tokens.is_scored[len(earlier.ids) :])
            sequences.append(tokens)
        return sequences

    def _joined_excerpts(self, messages: list[Message], turns: list[int], options: Mapping[str, Any]) -> Tokens | None:
        """All turns in one sequence, or None if the template rewrites earlier ones.

        A reply is rendered after the chat's opening and a few turns only. After all of them, the work would grow
        with the square of the chat's length.
        """
        opening = messages[: turns[0]]
        first = self._exchange(messages[: turns[0] + 1], options)
        ids = first.ids
        is_scored = bytearray(first.is_scored)
        for start in range(0, len(turns) - 1, TURNS_AT_ONCE):
            excerpt = turns[start : start + TURNS_AT_ONCE + 1]
            exchanges = [self._exchange(opening + messages[excerpt[0] : turn + 1], options) for turn in excerpt]
            for earlier, later in pairwise(exchanges):
                if not later.continues(earlier):
                    return None
                ids += later.ids[len(earlier.ids) :]
                is_scored += later.is_scored[len(earlier.ids) :]
        return Tokens(ids, bytes(is_scored))

    def _exchange(self, messages: Sequence[Message], options: Mapping[str, Any]) -> Tokens:
        """The prompt for the final message, and that message up to its end token."""
        tokenizer = self.model.tokenizer
        prompt, text = exchange(tokenizer, messages, options)
        self.model.refuse_overflow(prompt + text)
        given, reply = tokenizer.encode_pair(prompt, text)
        ends = [index for index, token in enumerate(reply) if token in tokenizer.end_ids]
        reply = reply[: ends[-1] + 1] if ends else [*reply, tokenizer.end_ids[0]]
        self.model.prompt_ids(given + reply)  # This checks that they fit.
        return Tokens.of(given, reply)

    def judge(self, examples: Sequence[TokenExample]) -> list[ScoredText]:
        found = []
        for example in progress("Scoring", "rows", examples):
            log_likelihood = 0.0
            for log_p, labels in self.scored(example):
                log_likelihood += float(log_p.gather(1, labels[:, None]).double().sum())
            found.append(ScoredText(example.place, example.loss_terms, -log_likelihood / example.loss_terms))
        return found

    def check_before_lora(self, examples: Sequence[TokenExample]) -> None:
        """LoRA does not update the embeddings or the output head, and a base model's end token may be untrained."""
        head = unwrapped(self.model.module).lm_head
        for token in self.model.tokenizer.end_ids:
            is_taught = any(token in example.tokens.ids and token in example.labels for example in examples)
            if is_taught and isinstance(head, nn.Linear | Packed) and _looks_untrained(head.weight.detach(), token):
                cause = f"the end token {self.model.tokenizer.pieces([token])[0]} looks untrained in this model"
                risk = "LoRA does not update its embedding, so the export may never stop"
                advice = "Use the method full, or start from an instruction-tuned model"
                warnings.warn(f"{cause}, and {risk}. {advice}", stacklevel=4)


def _looks_untrained(rows: Tensor, token: int) -> bool:
    """The output row of a token that was never trained is near zero, the mean row, or that of another unused token."""
    row = rows[token].float()
    usual = rows.norm(dim=1).median()
    distances = torch.cat([(piece - row).norm(dim=1) for piece in rows.split(ROWS_AT_ONCE)])
    is_blank = min(row.norm(), (row - rows.sum(0) / len(rows)).norm()) < NEAR_NOTHING * usual
    return bool(is_blank or (distances < NEAR_ANOTHER * usual).sum() > 1)


def _all_or_none_completed(rows: Rows) -> Iterator[Record]:
    """A text whose completion is missing would be trained on as a plain text."""
    firsts: dict[bool, int] = {}  # the first text with a completion, and the first without
    for record in rows.records:
        if isinstance(record.value, Mapping) and "text" in record.value:
            firsts.setdefault("completion" in record.value, record.number)
        yield record
    if len(firsts) == 2:
        cause = f"some texts lack the completion that others have, first in {rows.unit} {firsts[False]}"
        raise RefzooError(f"{rows.name}: {cause}; fill it in, or delete those rows")


def _ignore_repeated_fields(row: Fields) -> None:
    """Some data sets repeat themselves: Alpaca's text holds its other fields, and UltraChat's messages its prompt."""
    if "text" in row and "instruction" in row and "completion" not in row:
        for name in ("instruction", "input", "output"):
            if str(row.get(name, "")).strip() not in str(row["text"]):
                row.leave(name)
    if "messages" in row and "prompt" in row:
        contents = [message.get("content") for message in chats.listed_chat(row).messages]
        if row["prompt"] not in contents:
            row.leave("prompt")


def _long_text_ids(text: str, tokenizer: Tokenizer) -> "array[int]":
    """A tokenizer needs over a hundred bytes of memory for each character of its input, so it gets blocks."""
    ids = array("i")
    start = 0
    while start < len(text):
        found = WORD_END.search(text, start + BLOCK)
        end = found.start() if found else len(text)
        if start:
            block = tokenizer.encode_following(text[start:end])
        else:
            block = tokenizer.opened(tokenizer.encode(text[:end], add_special_tokens=False))
        ids.extend(block + tokenizer.closing(block) if end == len(text) else block)
        start = end
    return ids
