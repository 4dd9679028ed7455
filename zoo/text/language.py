"""Text generation."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from numbers import Integral
from typing import Any, Unpack, cast, overload

import numpy as np
import torch
from torch import Tensor

from refzoo.arguments import require_count
from refzoo.batching import TokenRow, in_batches, pad_right
from refzoo.decoding import Decoded, NonFiniteLogits, Repeat, numbered_repeats, token_stream
from refzoo.loaders.extras import require_extra
from refzoo.loaders.plain_numbers import plain
from refzoo.loaders.progress import progress
from refzoo.loaders.tokenizers.messages import GivenMessage, is_message, plain_messages
from refzoo.loaders.wrappers import unwrapped
from refzoo.model import Model
from refzoo.models import CausalLM, DecoderConfig
from refzoo.ops.errors import RefzooError, blame, require
from refzoo.watching import KEEPS_GRAPH, explain_non_finite

from .generation import Generation, Stream, TokenChance
from .options import GenerateOptions, Options, split_options
from .scoring import Pair, Score, scored
from .text_stream import TextStream

Array = Tensor | np.ndarray
Prompt = str | Sequence[int] | Array
Chat = str | Sequence[GivenMessage]
MAX_NEW_TOKENS = Options.max_new_tokens


def _as_many(given: object) -> Sequence[Prompt] | None:
    """None for one text or one list of ids."""
    items = plain(given)
    return items if isinstance(items, list | tuple) and not (items and isinstance(items[0], Integral)) else None


def _is_messages(value: object) -> bool:
    return isinstance(value, list | tuple) and bool(value) and is_message(value[0])


class LanguageModel(Model[CausalLM, DecoderConfig]):
    """Decoding is greedy unless the caller asks for sampling, whatever the checkpoint's own settings say."""

    task = "text"
    command = "generate"

    # To a type checker a text is also a sequence of texts, so the overloads for one input must come first.
    @overload
    def generate(  # type: ignore[overload-overlap]
        self, prompt: str | Sequence[int], max_new_tokens: int = ..., **options: Unpack[GenerateOptions]
    ) -> Generation: ...
    @overload
    def generate(
        self, prompt: Sequence[Prompt], max_new_tokens: int = ..., **options: Unpack[GenerateOptions]
    ) -> list[Generation]: ...
    @overload  # With an array or with `samples`, the result's type depends on more than a type checker sees.
    def generate(
        self,
        prompt: Prompt | Sequence[Prompt],
        max_new_tokens: int = ...,
        *,
        samples: int = ...,
        **options: Unpack[GenerateOptions],
    ) -> Any: ...

    def generate(
        self,
        prompt: Prompt | Sequence[Prompt],
        max_new_tokens: int = MAX_NEW_TOKENS,
        *,
        samples: int | None = None,
        **options: Unpack[GenerateOptions],
    ) -> Generation | list[Generation] | list[list[Generation]]:
        """Continues a text or a list of ids. A list of prompts, or an array with two axes, gives a list.

        The options are `temperature`, `top_k`, `top_p`, `seed`, `stop`, `batch_size` and `top_logprobs`.
        With `samples`, each prompt gives a list of that many generations, as if it were repeated that often.
        """
        chosen, _ = split_options(max_new_tokens, {**options, "samples": samples}, templated=False)
        many = _as_many(prompt)
        if many is None:
            return self._generate([self.prompt_ids(cast(Prompt, prompt), room=1)], chosen)[0]
        prompts = []
        for index, one in enumerate(many):
            with blame(f"prompt {index}"):
                prompts.append(self.prompt_ids(one, room=1))
        return self._generate(prompts, chosen)

    @overload
    def chat(
        self, messages: Chat | Sequence[Chat], max_new_tokens: int = ..., *, samples: int, **options: object
    ) -> Any: ...
    @overload
    def chat(  # type: ignore[overload-overlap]
        self, messages: Chat, max_new_tokens: int = ..., **options: object
    ) -> Generation: ...
    @overload
    def chat(self, messages: Sequence[Chat], max_new_tokens: int = ..., **options: object) -> list[Generation]: ...

    def chat(
        self, messages: Chat | Sequence[Chat], max_new_tokens: int = MAX_NEW_TOKENS, **options: object
    ) -> Generation | list[Generation] | list[list[Generation]]:
        """Answers a user's text, or a list of messages. A list of either gives a list.

        It takes `system`, the options of `generate`, and any of the template's, such as `enable_thinking`.
        """
        chosen, template = split_options(max_new_tokens, options, templated=True)
        are_many = isinstance(messages, list | tuple) and bool(messages) and not _is_messages(messages)
        chats = cast(Sequence[Chat], messages if are_many else [messages])
        prompts = [self.prompt_ids(self.chat_ids(chat, **template), room=1) for chat in chats]
        generations = self._generate(prompts, chosen)
        return generations if are_many else generations[0]

    def stream(
        self, prompt: Prompt | Chat, max_new_tokens: int = MAX_NEW_TOKENS, chat: bool = False, **options: object
    ) -> Stream:
        """Yields text as it comes, in whole characters. With `chat`, or given messages, it is like `chat`."""
        is_chat = chat or _is_messages(prompt)
        chosen, template = split_options(max_new_tokens, options, templated=is_chat)
        require(chosen.samples is None, "a stream has one sample; generate and chat give several")
        given = self.chat_ids(cast(Chat, prompt), **template) if is_chat else cast(Prompt, prompt)
        ids = self.prompt_ids(given, room=1)
        return Stream(self._run([Repeat(ids, 0)], chosen))

    @overload
    def score(  # type: ignore[overload-overlap]
        self, prompt: str | Sequence[int], continuation: str | Sequence[int], *, batch_size: int = ...
    ) -> Score: ...
    @overload
    def score(
        self, prompt: Prompt | Sequence[Prompt], continuation: Prompt | Sequence[Prompt], *, batch_size: int = ...
    ) -> list[Score]: ...

    def score(
        self, prompt: Prompt | Sequence[Prompt], continuation: Prompt | Sequence[Prompt], *, batch_size: int = 8
    ) -> Score | list[Score]:
        """The log-probability of each token of a continuation. If either argument is a list, so is the result."""
        prompts, continuations = _as_many(prompt), _as_many(continuation)
        require(continuations is None or len(continuations) or prompts is not None, "the continuation is empty")
        counts = {len(many) for many in (prompts, continuations) if many is not None}
        require(len(counts) < 2, "give as many prompts as continuations, or one of either for all")
        pairs = []
        for index in range(max(counts, default=1)):
            with blame(f"pair {index}") if counts else nullcontext():
                first = cast(Prompt, prompt) if prompts is None else prompts[index]
                second = cast(Prompt, continuation) if continuations is None else continuations[index]
                pairs.append(self.continuation_ids(first, second))
        scores = scored(unwrapped(self.module), self.tokenizer, pairs, require_count("batch_size", batch_size))
        return scores if counts else scores[0]

    def continuation_ids(self, prompt: Prompt, continuation: Prompt) -> Pair:
        """The ids that `score` and training use. Spaces at the end of the prompt go with the continuation."""
        rest = plain(continuation)
        if isinstance(rest, str):
            self.refuse_overflow(rest)
        if isinstance(prompt, str):
            self.refuse_overflow(prompt)
            if isinstance(rest, str) and rest:
                prompt, rest = self.tokenizer.encode_continued(prompt, rest)
            else:
                prompt = self.tokenizer.encode(prompt, add_special_tokens=False)
            prompt = self.tokenizer.opened(prompt)
        elif isinstance(rest, str):
            rest = self.tokenizer.encode_following(rest)
        ids = self.prompt_ids(prompt)
        if not isinstance(rest, list | tuple) or not rest:
            raise RefzooError("a continuation is a text or a list of token ids, and is not empty")
        return Pair(ids, self.prompt_ids([*ids, *rest])[len(ids) :])

    def input_rows(self, given: object) -> dict[str, TokenRow]:
        return {"": TokenRow(self.prompt_ids(cast(Prompt, given)))}

    def _forward(self, ids: Tensor, rows: Sequence[TokenRow], needs_output: bool) -> Tensor:
        return self.module(ids, keep=None if needs_output else ids[:, :0])

    def logits(self, text_or_ids: Prompt) -> Tensor:
        """[T, V]: row t scores the token after token t."""
        ids = torch.tensor([self.prompt_ids(text_or_ids)], device=self.device)
        with torch.set_grad_enabled(KEEPS_GRAPH.get() and torch.is_grad_enabled()):
            logits = self.module(ids)[0]
        if not torch.stack(logits.detach().aminmax()).isfinite().all():
            raise RefzooError(explain_non_finite(self.module, lambda: self.module(ids)))
        return logits

    def as_transformers(self) -> tuple[Any, Any]:
        """A `PreTrainedModel` that runs this model's own module, with no copy, and a tokenizer for it."""
        require_extra("train", "as_transformers", only=["peft"])
        from .transformers_view import view_and_tokenizer  # This imports transformers.

        return view_and_tokenizer(unwrapped(self.module), self.tokenizer, self.source)

    def chat_ids(self, messages: Chat, system: str | None = None, **template_options: object) -> list[int]:
        """The prompt that `chat` would use."""
        if isinstance(messages, str):
            messages = [{"role": "user", "content": messages}]
        if system is not None and isinstance(messages, list | tuple):
            has_system = bool(messages) and plain_messages(messages[:1])[0]["role"] == "system"
            require(not has_system, "the messages already start with a system prompt; leave out `system`")
            messages = [{"role": "system", "content": system}, *messages]
        text = self.tokenizer.chat_prompt(messages, **template_options)  # type: ignore[arg-type]
        self.refuse_overflow(text)
        return self.tokenizer.encode(text, add_special_tokens=False)

    def prompt_ids(self, prompt: Prompt, room: int = 0) -> list[int]:
        """A text's ids, or the given ones, checked to fit the context with `room` to spare."""
        if isinstance(prompt, str):
            self.refuse_overflow(prompt)
        ids = self.tokenizer.encode_framed(prompt) if isinstance(prompt, str) else plain(prompt)
        wrong_kind = "a prompt is a text or a flat list of token ids; for messages, use chat"
        if not isinstance(ids, list | tuple):
            raise RefzooError(wrong_kind)
        require(ids, "the prompt is empty; the model needs at least one token to continue")
        if len(ids) + room > self.config.context:
            raise self._too_long(f"{len(ids):,}")
        require(all(isinstance(token, Integral) for token in ids), wrong_kind)
        last_id = self.config.vocab_size - 1
        require(min(ids) >= 0 and max(ids) <= last_id, f"the prompt has a token id outside 0 to {last_id}")
        return [int(token) for token in ids]

    def refuse_overflow(self, text: str) -> None:
        """Refuses a text that is far past the context, before all of it is tokenized."""
        if self.tokenizer.overflows(text, self.config.context):
            raise self._too_long(f"over {self.config.context:,}")

    def _too_long(self, tokens: str) -> RefzooError:
        context = self.config.context
        longest = self.config.longest_context
        limit = f"the model has a context of {context:,}, new tokens included"
        more = f", or load the model with a context (--context) of up to {longest:,}" if context < longest else ""
        return RefzooError(f"the prompt has {tokens} tokens, and {limit}; shorten it{more}")

    def _generate(self, given: list[list[int]], options: Options) -> list[Generation] | list[list[Generation]]:
        count = options.samples or 1
        prompts = [prompt for prompt in given for _ in range(count)]
        repeats = numbered_repeats(prompts)
        lengths = [len(prompt) for prompt in prompts]
        done: dict[int, Generation] = {}
        with progress("Generating", "prompts", total=len(prompts)) as bar:
            for batch in in_batches(self.module, lengths, options.batch_size, tokens=math.inf):
                events = self._run([repeats[index] for index in batch], options)
                generations = [event for event in events if isinstance(event, Generation)]
                done.update(zip(batch, generations, strict=True))
                bar.update(len(batch))
        in_order = [done[index] for index in range(len(prompts))]
        if options.samples is None:
            return in_order
        return [in_order[start : start + count] for start in range(0, len(prompts), count)]

    def _run(self, repeats: list[Repeat], options: Options) -> Iterator[str | Generation]:
        """Decodes one batch. Yields the first row's text as it comes, and then every row's result."""
        prompts = [repeat.prompt for repeat in repeats]
        rows = [Decoded() for _ in prompts]
        texts = [TextStream(self.tokenizer, options.stops, prompt) for prompt in prompts]
        limits = [min(options.max_new_tokens, self.config.context - len(prompt)) for prompt in prompts]
        step = self._step(self.module, [len(prompt) for prompt in prompts], max(limits))
        padded = pad_right(prompts, device=self.device)
        sampling = options.sampling()
        choose = sampling.chooser(repeats) if sampling else None
        tokens = token_stream(step, padded, rows, limits, self.tokenizer.end_ids, choose, options.top_logprobs)
        try:
            for index in tokens:
                row = rows[index]
                text = texts[index]
                end_token = row.token_ids[-1] if row.stop_reason == "end_token" else None
                if end_token is None:
                    text.push(row.token_ids[-1])
                if row.stop_reason or text.stopped:
                    text.finish(end_token)
                if text.stopped:
                    row.stop_reason = "stop_string"
                elif row.stop_reason == "max_new_tokens" and limits[index] < options.max_new_tokens:
                    row.stop_reason = "context"
                piece = text.take() if index == 0 else ""
                if piece:
                    yield piece
        except NonFiniteLogits as error:
            ids = torch.tensor([prompts[error.row] + error.token_ids], device=self.device)
            cause = explain_non_finite(self.module, lambda: self._step(self.module, [ids.shape[1]], 1)(ids))
            raise RefzooError(cause) from None
        for prompt, row, text in zip(prompts, rows, texts, strict=True):
            generation = Generation(
                text.text, prompt, row.token_ids, row.stop_reason, self.tokenizer.pieces(row.token_ids)
            )
            if options.top_logprobs is not None:
                generation.logprobs = row.logprobs
                generation.top_logprobs = [self._chances(best) for best in row.best]
            yield generation

    def _chances(self, best: Mapping[int, float]) -> list[TokenChance]:
        return [
            TokenChance(id=token, token=self.tokenizer.pieces([token])[0], logprob=value)
            for token, value in best.items()
        ]
