"""Training and measuring a language model, on plain texts and on chats."""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, nn

from refzoo.loaders.progress import progress
from refzoo.loaders.tokenizers.messages import CHAT_ROLES, Message, content_text
from refzoo.loaders.wrappers import unwrapped
from refzoo.models import Pooled
from refzoo.ops.errors import require

from ..text.language import LanguageModel
from .base_task import Batch, Purpose
from .data_files import Data, read_rows
from .losses import IGNORED
from .token_task import TokenExample, TokenTask

TEMPLATE_OPTIONS = ("tools", "documents", "enable_thinking")  # that a row may have
LARGEST_EXPONENT = 700  # A little above this, `math.exp` overflows.


class LabelledIds(NamedTuple):
    ids: list[int]
    labels: list[int]


class TextTask(TokenTask[LanguageModel, TokenExample]):
    aliases = ("chat",)

    def read(self, data: Data, purpose: Purpose = "train") -> list[TokenExample]:
        return read_rows(data, ("text",)).parse(partial(self._examples, purpose=purpose))

    def _examples(self, row: Mapping[str, Any], place: str, purpose: Purpose) -> Iterator[TokenExample]:
        is_labelled = "questions" in row or "label" in row
        require(not is_labelled, "this row has a label; to train a head, add --task decision or --task classification")
        require(("text" in row) != ("messages" in row), "a row needs either text or messages")
        sequences = self._chat(row) if "messages" in row else [self._plain(row["text"], purpose)]
        for ids, labels in sequences:
            yield TokenExample(place, self.model.prompt_ids(ids), labels)

    def _plain(self, text: str, purpose: Purpose) -> LabelledIds:
        """Training adds the end token where there is none, so that the model learns where a text stops."""
        require(isinstance(text, str) and text.strip(), "text must be a string that is not empty")
        tokenizer = self.model.tokenizer
        self.model.refuse_overflow(text)
        ids = tokenizer.encode_framed(text)
        if purpose == "train" and not tokenizer.is_ended(ids):
            ids += tokenizer.end_ids[:1]
        require(len(ids) > 1, "the text is one token, which leaves nothing to predict")
        return LabelledIds(ids, ids)

    def _chat(self, row: Mapping[str, Any]) -> list[LabelledIds]:
        """Each reply follows the prompt that `chat` would give. Turns share a sequence if the template lets them."""
        tokenizer = self.model.tokenizer
        messages = _messages(row)
        options = {key: row[key] for key in TEMPLATE_OPTIONS if key in row}
        tokenizer.chat_prompt(messages, **options)  # This checks their contents.
        require(tokenizer.end_ids, "the checkpoint names no end token, so a reply cannot be ended")
        turns = [
            index
            for index, message in enumerate(messages)
            if index > 0 and message["role"] == "assistant" and message.get("weight") != 0
        ]
        require(turns, "no message has the role assistant and follows another, so there is nothing to train on")

        # The last turn is the longest, so a chat that is too long is refused at once.
        exchanges = [self._exchange(messages[: turn + 1], options) for turn in reversed(turns)]
        sequences: list[LabelledIds] = []
        for given, reply in reversed(exchanges):
            labels = []
            if sequences and given[: len(sequences[-1].ids)] == sequences[-1].ids:
                labels = sequences.pop().labels
            unscored = [IGNORED] * (len(given) - len(labels))
            sequences.append(LabelledIds(given + reply, labels + unscored + reply))
        return sequences

    def _exchange(self, messages: Sequence[Message], options: Mapping[str, Any]) -> tuple[list[int], list[int]]:
        """The ids of the prompt for the final message, and those of that message up to its end token."""
        tokenizer = self.model.tokenizer
        prompt = tokenizer.chat_prompt(messages[:-1], **options)
        whole = tokenizer.chat_prompt(messages, add_generation_prompt=False, **options)
        if whole.startswith(prompt):
            text = whole.removeprefix(prompt)
        else:
            content = messages[-1].get("content")
            require(content is not None, "a reply has no content, and the chat template does not show where it starts")
            text = content_text(content)
        self.model.refuse_overflow(prompt + text)
        given = tokenizer.encode(prompt, add_special_tokens=False)
        reply = tokenizer.encode(text, add_special_tokens=False)
        ends = [index for index, token in enumerate(reply) if token in tokenizer.end_ids]
        reply = reply[: ends[-1] + 1] if ends else [*reply, tokenizer.end_ids[0]]
        self.model.prompt_ids(given + reply)  # This checks that they fit.
        return given, reply

    def own_loss(self, module: nn.Module, batch: Batch) -> Tensor:
        """A program may pass the module of an embedder or a reranker whose language model this task has."""
        if isinstance(unwrapped(module), Pooled):
            is_own = isinstance(module, Pooled) and module.model is unwrapped(self.model.module).model
            require(is_own, 'this module has no language head; load its file with task="text"')
            module = self.model.module
        return super().own_loss(module, batch)

    def measure(self, examples: Sequence[TokenExample]) -> Mapping[str, float]:
        log_likelihood = 0.0
        for example in progress("Scoring", "rows", examples):
            for log_p, labels in self.scored(example):
                log_likelihood += float(log_p.gather(1, labels[:, None]).double().sum())
        tokens = sum(example.weight for example in examples)
        loss = -log_likelihood / tokens
        perplexity = math.exp(loss) if loss < LARGEST_EXPONENT else math.inf
        return {"perplexity": perplexity, "loss": loss, "tokens": tokens}


def _messages(row: Mapping[str, Any]) -> list[Message]:
    listed = isinstance(row["messages"], list) and all(isinstance(message, Mapping) for message in row["messages"])
    require(listed, "messages must be a list of objects")
    messages: list[Message] = []
    for message in row["messages"]:
        role = str(message.get("role")).strip().lower()
        require(role in CHAT_ROLES, f"the role {role!r} is not one of {', '.join(CHAT_ROLES)}")
        messages.append({**message, "role": role})
    return messages
