"""Text generation."""

import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields
from numbers import Integral
from typing import Any

import numpy as np
import torch
from torch import Tensor

from refzoo.loaders.progress import progress
from refzoo.loaders.tokenizers.messages import Message, is_message, plain_messages
from refzoo.models import CausalLM, DecoderConfig
from refzoo.ops.errors import RefzooError, blame, require

from ..arguments import require_count
from ..batching import pad_right
from ..decoding import Decoded, NonFiniteLogits, Sampling, token_stream
from ..display import BLUE, ORANGE, Shown, chip, join, note, shorten
from ..hooks import explain_non_finite
from ..model import Model
from .text_stream import TextStream

Prompt = str | Sequence[int] | Tensor
Chat = str | Sequence[Message]
# A template need not mention these options, or `chat_prompt` itself warns if it does not.
CHAT_OPTIONS = ("system", "add_generation_prompt", "continue_final_message", "tools", "documents")
GREEDY_THINKING = (
    "Qwen advises against greedy decoding while the model thinks, as it tends to repeat itself. Turn thinking off "
    "(enable_thinking=False, --no-thinking), or sample with temperature 0.6, top-k 20 and top-p 0.95"
)


@dataclass(repr=False)
class Generation(Shown):
    text: str  # without special tokens, and cut before a stop string
    prompt_ids: list[int]
    token_ids: list[int]  # the new tokens, with the end token if one came
    stop_reason: str  # "end_token", "max_new_tokens", "context" or "stop_string"
    tokens: list[str] = field(default_factory=list)  # each new token as text

    def __repr__(self) -> str:
        return f"Generation({shorten(self.text)!r}, {len(self.token_ids)} tokens, {self.stop_reason})"

    def _html(self) -> str:
        pairs = enumerate(zip(self.tokens, self.token_ids, strict=False))
        chips = join(chip(text, (BLUE, ORANGE)[index % 2], f"id {token}") for index, (text, token) in pairs)
        return chips + note(
            f"{len(self.prompt_ids)} prompt tokens, {len(self.token_ids)} new, stopped by {self.stop_reason}"
        )


@dataclass(frozen=True)
class Options:
    """What `generate`, `chat` and `stream` take. Any of temperature, top_k and top_p asks for sampling."""

    max_new_tokens: int = 256
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    seed: int | None = None
    stop: str | Sequence[str] | None = None
    batch_size: int = 8

    def __post_init__(self) -> None:
        require_count("max_new_tokens", self.max_new_tokens, least=0)
        require_count("batch_size", self.batch_size)
        texts = all(isinstance(stop, str) and stop for stop in self.stops)
        require(texts, "a stop string must be a text, and not empty")
        self.sampling()

    @property
    def stops(self) -> list[str]:
        if self.stop is None:
            return []
        if isinstance(self.stop, str) or not isinstance(self.stop, Iterable):
            return [self.stop]
        return list(self.stop)

    def sampling(self) -> Sampling | None:
        if self.temperature == 0 or (self.temperature, self.top_k, self.top_p) == (None, None, None):
            return None
        return Sampling(1.0 if self.temperature is None else self.temperature, self.top_k, self.top_p, self.seed)


def split_options(given: Mapping[str, Any], templated: bool) -> tuple[Options, dict[str, Any]]:
    """The decoding options, and the rest, which only a chat template can take."""
    names = [option.name for option in fields(Options)]
    rest = {name: value for name, value in given.items() if name not in names}
    require(templated or not rest, f"unknown option {', '.join(rest)}; the options are {', '.join(names)}")
    return Options(**{name: _without_numpy(given[name]) for name in names if name in given}), rest


def _without_numpy(value: Any) -> Any:
    """A NumPy or torch number or array as Python's own. A narrow integer would overflow in the loop's sums."""
    return value.tolist() if isinstance(value, np.generic | np.ndarray | Tensor) else value


def _is_messages(value: object) -> bool:
    return isinstance(value, list | tuple) and bool(value) and is_message(value[0])


class Stream:
    """An iterator over pieces of text. `generation` holds the whole result once it is exhausted."""

    def __init__(self, events: Iterator[str | Generation]) -> None:
        self.generation: Generation | None = None
        self._events = events

    def __iter__(self) -> Iterator[str]:
        return self

    def __next__(self) -> str:
        for event in self._events:
            if isinstance(event, str):
                return event
            self.generation = event
        raise StopIteration


class LanguageModel(Model[CausalLM, DecoderConfig]):
    """Decoding is greedy unless the caller asks for sampling, whatever the checkpoint's own settings say."""

    task = "text"
    command = "generate"

    def generate(self, prompt: Any, max_new_tokens: int = Options.max_new_tokens, **options: Any) -> Any:
        """Continues a text or a list of ids. A list of prompts gives a list. `Options` lists the options."""
        chosen, _ = split_options(options | {"max_new_tokens": max_new_tokens}, templated=False)
        prompt = _without_numpy(prompt)
        if not isinstance(prompt, list | tuple) or (prompt and isinstance(prompt[0], Integral)):
            return self._generate([self.prompt_ids(prompt, room=1)], chosen)[0]
        prompts = []
        for index, one in enumerate(prompt):
            with blame(f"prompt {index}"):
                prompts.append(self.prompt_ids(one, room=1))
        return self._generate(prompts, chosen)

    def chat(self, messages: Any, max_new_tokens: int = Options.max_new_tokens, **options: Any) -> Any:
        """Answers a user's text, or a list of messages. A list of either gives a list.

        It takes `system`, the options of `generate`, and any of the template's, such as `enable_thinking`.
        """
        chosen, template = split_options(options | {"max_new_tokens": max_new_tokens}, templated=True)
        many = isinstance(messages, list | tuple) and bool(messages) and not _is_messages(messages)
        prompts = [self._chat_ids(chat, chosen, template) for chat in (messages if many else [messages])]
        generations = self._generate(prompts, chosen)
        return generations if many else generations[0]

    def stream(
        self, prompt: Any, max_new_tokens: int = Options.max_new_tokens, chat: bool = False, **options: Any
    ) -> Stream:
        """Yields text as it comes, in whole characters. With `chat`, or given messages, it is like `chat`."""
        chat = chat or _is_messages(prompt)
        chosen, template = split_options(options | {"max_new_tokens": max_new_tokens}, templated=chat)
        ids = self._chat_ids(prompt, chosen, template) if chat else self.prompt_ids(prompt, room=1)
        return Stream(self._run([ids], chosen))

    @torch.no_grad()
    def logits(self, text_or_ids: Prompt) -> Tensor:
        """[T, V]: row t scores the token after token t."""
        ids = torch.tensor([self.prompt_ids(text_or_ids)], device=self.device)
        logits = self.module(ids)[0]
        if not torch.stack(logits.aminmax()).isfinite().all():
            raise RefzooError(explain_non_finite(self.module, lambda: self.module(ids)))
        return logits

    def chat_ids(self, messages: Chat, system: str | None = None, **template_options: Any) -> list[int]:
        """The prompt that `chat` would use."""
        if isinstance(messages, str):
            messages = [{"role": "user", "content": messages}]
        if system is not None and isinstance(messages, list | tuple):
            twice = bool(messages) and plain_messages(messages[:1])[0]["role"] == "system"
            require(not twice, "the messages already start with a system prompt; leave out `system`")
            messages = [{"role": "system", "content": system}, *messages]
        text = self.tokenizer.chat_prompt(messages, **template_options)
        self.refuse_overflow(text)
        return self.tokenizer.encode(text, add_special_tokens=False)

    def _chat_ids(self, messages: Chat, options: Options, template_options: dict[str, Any]) -> list[int]:
        ids = self.chat_ids(messages, **template_options)
        template = self.tokenizer.template_for(template_options.get("tools"))
        for name in template_options:
            if name not in CHAT_OPTIONS and name not in template:
                warnings.warn(f"the chat template has no option {name}, so it changes nothing", stacklevel=3)
        thinking_is_off = _without_numpy(template_options.get("enable_thinking")) is False
        if "enable_thinking" in template and not thinking_is_off and not options.sampling():
            warnings.warn(GREEDY_THINKING, stacklevel=3)
        return self.prompt_ids(ids, room=1)

    def prompt_ids(self, prompt: Any, room: int = 0) -> list[int]:
        """A text's ids, or the given ones, checked to fit the context with `room` to spare."""
        if isinstance(prompt, str):
            self.refuse_overflow(prompt)
            ids = self.tokenizer.encode_framed(prompt)
        else:
            ids = _without_numpy(prompt)
        wrong_kind = "a prompt is a text or a flat list of token ids; for messages, use chat"
        require(isinstance(ids, list | tuple), wrong_kind)
        require(ids, "the prompt is empty; the model needs at least one token to continue")
        if len(ids) + room > self.config.context:
            raise self._too_long(f"{len(ids):,}", room)
        require(all(isinstance(token, Integral) for token in ids), wrong_kind)
        last_id = self.config.vocab_size - 1
        require(min(ids) >= 0 and max(ids) <= last_id, f"the prompt has a token id outside 0 to {last_id}")
        return [int(token) for token in ids]

    def refuse_overflow(self, text: str) -> None:
        """Refuses a text that is far past the context, before all of it is tokenized."""
        if self.tokenizer.overflows(text, self.config.context):
            raise self._too_long(f"over {self.config.context:,}")

    def _too_long(self, tokens: str, room: int = 0) -> RefzooError:
        limit = f"the model's context (max_position_embeddings) is {self.config.context:,}"
        if room:
            limit += ", new tokens included"
        return RefzooError(f"the prompt has {tokens} tokens, and {limit}; shorten it")

    def _generate(self, prompts: list[list[int]], options: Options) -> list[Generation]:
        order = sorted(range(len(prompts)), key=lambda index: len(prompts[index]))  # Like lengths pad least.
        done: dict[int, Generation] = {}
        with progress("Generating", "prompts", total=len(order)) as bar:
            for start in range(0, len(order), options.batch_size):
                batch = order[start : start + options.batch_size]
                events = self._run([prompts[index] for index in batch], options)
                done |= zip(batch, (event for event in events if isinstance(event, Generation)), strict=True)
                bar.update(len(batch))
        return [done[index] for index in range(len(prompts))]

    def _run(self, prompts: list[list[int]], options: Options) -> Iterator[str | Generation]:
        """Decodes one batch. Yields the first row's text as it comes, and then every row's result."""
        rows = [Decoded() for _ in prompts]
        texts = [TextStream(self.tokenizer, options.stops, prompt) for prompt in prompts]
        limits = [min(options.max_new_tokens, self.config.context - len(prompt)) for prompt in prompts]
        step = self._step(self.module, [len(prompt) for prompt in prompts], max(limits))
        padded = pad_right(prompts, device=self.device)
        try:
            for index in token_stream(step, padded, rows, limits, self.tokenizer.end_ids, options.sampling()):
                row = rows[index]
                text = texts[index]
                if row.stop_reason == "end_token":
                    text.finish(end_token=row.token_ids[-1])
                else:
                    text.push(row.token_ids[-1])
                    if row.stop_reason or text.stopped:
                        text.finish()
                if text.stopped:
                    row.stop_reason = "stop_string"
                elif row.stop_reason == "max_new_tokens" and limits[index] < options.max_new_tokens:
                    row.stop_reason = "context"
                piece = text.take() if index == 0 else ""
                if piece:
                    yield piece
        except NonFiniteLogits as error:
            ids = torch.tensor([prompts[error.row] + error.token_ids], device=self.device)
            raise RefzooError(
                explain_non_finite(self.module, lambda: self._step(self.module, [ids.shape[1]], 1)(ids))
            ) from None
        for prompt, row, text in zip(prompts, rows, texts, strict=True):
            yield Generation(text.text, prompt, row.token_ids, row.stop_reason, self.tokenizer.pieces(row.token_ids))
