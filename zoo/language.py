"""Text generation."""

import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from refzoo.loaders.progress import progress
from refzoo.loaders.tokenizer import Message
from refzoo.ops.errors import RefzooError, blame, require

from .batching import pad_right
from .decoding import Decoded, NonFiniteLogits, Sampling, require_count, token_stream
from .display import BLUE, ORANGE, Shown, chip, join, note, shorten
from .hooks import explain_non_finite
from .model import Model
from .text_stream import TextStream

Prompt = str | Sequence[int] | Tensor
Chat = str | Sequence[Message]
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
        require(
            all(isinstance(stop, str) and stop for stop in self.stops), "a stop string must be a text, and not empty"
        )
        self.sampling()

    @property
    def stops(self) -> list[Any]:
        return (
            [self.stop]
            if isinstance(self.stop, str)
            else list(self.stop)
            if isinstance(self.stop, Iterable)
            else [self.stop] * (self.stop is not None)
        )

    def sampling(self) -> Sampling | None:
        if self.temperature == 0 or (self.temperature, self.top_k, self.top_p) == (None, None, None):
            return None
        return Sampling(1.0 if self.temperature is None else self.temperature, self.top_k, self.top_p, self.seed)


def split_options(given: Mapping[str, Any], templated: bool) -> tuple[Options, dict[str, Any]]:
    """The decoding options, and the rest, which only a chat template can take."""
    names = [option.name for option in fields(Options)]
    rest = {name: value for name, value in given.items() if name not in names}
    require(templated or not rest, f"unknown option {', '.join(rest)}; the options are {', '.join(names)}")
    return Options(**{name: given[name] for name in names if name in given}), rest


class Stream:
    """An iterator over pieces of text. `generation` holds the whole result once it is exhausted."""

    def __init__(self, events: Iterator[str | Generation]) -> None:
        self.generation: Generation | None = None
        self._events = events

    def __iter__(self) -> Iterator[str]:
        return self

    def __next__(self) -> str:
        while not isinstance(event := next(self._events), str):
            self.generation = event
        return event


class LanguageModel(Model):
    """Decoding is greedy unless the caller asks for sampling, whatever the checkpoint's own settings say."""

    task = "text"

    def generate(self, prompt: Any, max_new_tokens: int = Options.max_new_tokens, **options: Any) -> Any:
        """Continues a text or a list of ids. A list of prompts gives a list. `Options` lists the options."""
        chosen, _ = split_options(options | {"max_new_tokens": max_new_tokens}, templated=False)
        prompt = prompt.tolist() if hasattr(prompt, "tolist") else prompt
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
        many = isinstance(messages, list | tuple) and bool(messages) and not isinstance(messages[0], Mapping)
        prompts = [self._chat_ids(chat, chosen, template) for chat in (messages if many else [messages])]
        generations = self._generate(prompts, chosen)
        return generations if many else generations[0]

    def stream(
        self, prompt: Any, max_new_tokens: int = Options.max_new_tokens, chat: bool = False, **options: Any
    ) -> Stream:
        """Yields text as it comes, in whole characters. With `chat`, or given messages, it is like `chat`."""
        chat = chat or (isinstance(prompt, list | tuple) and bool(prompt) and isinstance(prompt[0], Mapping))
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
            twice = any(isinstance(message, Mapping) and message.get("role") == "system" for message in messages[:1])
            require(not twice, "the messages already start with a system prompt; leave out `system`")
            messages = [{"role": "system", "content": system}, *messages]
        return self.tokenizer.encode(self.tokenizer.chat_prompt(messages, **template_options), add_special_tokens=False)

    def _chat_ids(self, messages: Chat, options: Options, template_options: dict[str, Any]) -> list[int]:
        ids, template = self.chat_ids(messages, **template_options), self.tokenizer.chat_template or ""
        for name in template_options.keys() - {"system", "add_generation_prompt", "continue_final_message", "tools"}:
            if name not in template:
                warnings.warn(f"the chat template has no option {name}, so it changes nothing", stacklevel=3)
        thinks = "enable_thinking" in template and template_options.get("enable_thinking") is not False
        if thinks and not options.sampling():
            warnings.warn(GREEDY_THINKING, stacklevel=3)
        return self.prompt_ids(ids, room=1)

    def prompt_ids(self, prompt: Any, room: int = 0) -> list[int]:
        """A text's ids, or the given ones, checked to fit the context with `room` to spare."""
        ids = self.tokenizer.encode(prompt) if isinstance(prompt, str) else prompt
        ids = ids.tolist() if hasattr(ids, "tolist") else ids
        listed = isinstance(ids, list | tuple) and all(isinstance(token, Integral) for token in ids)
        require(listed, "a prompt is a text or a flat list of token ids; for messages, use chat")
        require(ids, "the prompt is empty; the model needs at least one token to continue")
        context, vocabulary = self.config.context, self.config.vocab_size
        require(min(ids) >= 0 and max(ids) < vocabulary, f"the prompt has a token id outside 0 to {vocabulary - 1}")
        cause = f"the prompt has {len(ids):,} tokens, and the model's context (max_position_embeddings) is {context:,}"
        require(len(ids) + room <= context, f"{cause}{', new tokens included' * room}; shorten it")
        return [int(token) for token in ids]

    def _generate(self, prompts: list[list[int]], options: Options) -> list[Generation]:
        order = sorted(range(len(prompts)), key=lambda index: len(prompts[index]))  # like lengths pad least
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
        rows, texts = (
            [Decoded() for _ in prompts],
            [TextStream(self.tokenizer, options.stops, prompt) for prompt in prompts],
        )
        limits = [min(options.max_new_tokens, self.config.context - len(prompt)) for prompt in prompts]
        step = self._step([len(prompt) for prompt in prompts], max(limits))
        padded = pad_right(prompts, device=self.device)
        try:
            for index in token_stream(step, padded, rows, limits, self.tokenizer.end_ids, options.sampling()):
                row, text = rows[index], texts[index]
                if row.stop_reason != "end_token":
                    text.push(row.token_ids[-1])
                if row.stop_reason or text.stopped:
                    text.finish()
                if text.stopped:
                    row.stop_reason = "stop_string"
                elif row.stop_reason == "max_new_tokens" and limits[index] < options.max_new_tokens:
                    row.stop_reason = "context"
                if index == 0 and (piece := text.take()):
                    yield piece
        except NonFiniteLogits as error:
            ids = torch.tensor([prompts[error.row] + error.token_ids], device=self.device)
            raise RefzooError(explain_non_finite(self.module, lambda: self._step([ids.shape[1]], 1)(ids))) from None
        for prompt, row, text in zip(prompts, rows, texts, strict=True):
            yield Generation(text.text, prompt, row.token_ids, row.stop_reason, self.tokenizer.pieces(row.token_ids))
