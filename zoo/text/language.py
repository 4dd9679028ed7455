"""Text generation."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from numbers import Integral
from typing import Unpack, cast, overload

import numpy as np
import torch
from torch import Tensor

from refzoo.loaders.progress import progress
from refzoo.loaders.tokenizers.messages import GivenMessage, is_message, plain_messages
from refzoo.loaders.wrappers import unwrapped
from refzoo.models import CausalLM, DecoderConfig
from refzoo.ops.errors import RefzooError, blame, require

from ..arguments import require_count
from ..batching import pad_right
from ..decoding import Decoded, NonFiniteLogits, token_stream
from ..hooks import KEEPS_GRAPH, explain_non_finite
from ..model import Model
from ..sites import is_hooked, warn_of_padding
from .generation import Generation, Stream, TokenChance
from .options import ChatOptions, GenerateOptions, Options, split_options, without_numpy
from .scoring import Pair, Score, continuation_logprobs
from .text_stream import TextStream

Array = Tensor | np.ndarray
Prompt = str | Sequence[int] | Array
Chat = str | Sequence[GivenMessage]
MAX_NEW_TOKENS = Options.max_new_tokens
# A template need not mention these options, or `chat_prompt` itself warns if it does not.
CHAT_OPTIONS = ("system", "add_generation_prompt", "continue_final_message", "tools", "documents")
GREEDY_THINKING = (
    "Qwen advises against greedy decoding while the model thinks, as it tends to repeat itself. Turn thinking off "
    "(enable_thinking=False, --no-thinking), or sample with temperature 0.6, top-k 20 and top-p 0.95"
)


def _as_many(given: object) -> Sequence[Prompt] | None:
    """None for one text or one list of ids."""
    plain = without_numpy(given)
    return plain if isinstance(plain, list | tuple) and not (plain and isinstance(plain[0], Integral)) else None


def _is_messages(value: object) -> bool:
    return isinstance(value, list | tuple) and bool(value) and is_message(value[0])


class LanguageModel(Model[CausalLM, DecoderConfig]):
    """Decoding is greedy unless the caller asks for sampling, whatever the checkpoint's own settings say."""

    task = "text"
    command = "generate"

    # To a type checker a text is also a sequence of texts, so the overloads for one input must stand first.
    @overload
    def generate(  # type: ignore[overload-overlap]
        self,
        prompt: str | Sequence[int],
        max_new_tokens: int = ...,
        *,
        samples: int,
        **options: Unpack[GenerateOptions],
    ) -> list[Generation]: ...
    @overload
    def generate(
        self, prompt: Sequence[Prompt], max_new_tokens: int = ..., *, samples: int, **options: Unpack[GenerateOptions]
    ) -> list[list[Generation]]: ...
    @overload
    def generate(  # type: ignore[overload-overlap]
        self, prompt: str | Sequence[int], max_new_tokens: int = ..., **options: Unpack[GenerateOptions]
    ) -> Generation: ...
    @overload
    def generate(
        self, prompt: Sequence[Prompt], max_new_tokens: int = ..., **options: Unpack[GenerateOptions]
    ) -> list[Generation]: ...
    @overload
    def generate(
        self, prompt: Array, max_new_tokens: int = ..., **options: Unpack[GenerateOptions]
    ) -> Generation | list[Generation]: ...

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
        With `samples`, each prompt gives a list of so many generations, from the seeds `seed`, `seed + 1` and so on.
        """
        chosen, _ = split_options(max_new_tokens, {**options, "samples": samples}, templated=False)
        given = without_numpy(prompt)
        if not isinstance(given, list | tuple) or (given and isinstance(given[0], Integral)):
            return self._results([self.prompt_ids(cast(Prompt, given), room=1)], chosen)[0]
        prompts = []
        for index, one in enumerate(given):
            with blame(f"prompt {index}"):
                prompts.append(self.prompt_ids(one, room=1))
        return self._results(prompts, chosen)

    @overload
    def chat(  # type: ignore[overload-overlap]
        self, messages: Chat, max_new_tokens: int = ..., *, samples: int, **options: object
    ) -> list[Generation]: ...
    @overload
    def chat(  # type: ignore[overload-overlap]
        self, messages: Sequence[Chat], max_new_tokens: int = ..., *, samples: int, **options: object
    ) -> list[list[Generation]]: ...
    @overload
    def chat(  # type: ignore[overload-overlap]
        self, messages: Chat, max_new_tokens: int = ..., **options: Unpack[ChatOptions]
    ) -> Generation: ...
    @overload  # This and the last one serve a template's own options.
    def chat(  # type: ignore[overload-overlap]
        self, messages: Chat, max_new_tokens: int = ..., **options: object
    ) -> Generation: ...
    @overload
    def chat(
        self, messages: Sequence[Chat], max_new_tokens: int = ..., **options: Unpack[ChatOptions]
    ) -> list[Generation]: ...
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
        prompts = [self._chat_ids(chat, chosen, template) for chat in chats]
        generations = self._results(prompts, chosen)
        return generations if are_many else generations[0]

    @overload
    def stream(
        self, prompt: Prompt | Chat, max_new_tokens: int = ..., chat: bool = ..., **options: Unpack[ChatOptions]
    ) -> Stream: ...
    @overload
    def stream(
        self, prompt: Prompt | Chat, max_new_tokens: int = ..., chat: bool = ..., **options: object
    ) -> Stream: ...

    def stream(
        self, prompt: Prompt | Chat, max_new_tokens: int = MAX_NEW_TOKENS, chat: bool = False, **options: object
    ) -> Stream:
        """Yields text as it comes, in whole characters. With `chat`, or given messages, it is like `chat`."""
        is_chat = chat or _is_messages(prompt)
        chosen, template = split_options(max_new_tokens, options, templated=is_chat)
        require(chosen.samples is None, "a stream has one sample; generate and chat give several")
        if is_chat:
            ids = self._chat_ids(cast(Chat, prompt), chosen, template)
        else:
            ids = self.prompt_ids(cast(Prompt, prompt), room=1)
        return Stream(self._run([ids], chosen))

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
        """The log-probability of each token of a continuation. Lists give a list; one of the two may serve for all."""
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
        found = continuation_logprobs(unwrapped(self.module), pairs, require_count("batch_size", batch_size))
        scores = [
            Score(pair.continuation, values, self.tokenizer.pieces(pair.continuation))
            for pair, values in zip(pairs, found, strict=True)
        ]
        return scores if counts else scores[0]

    def continuation_ids(self, prompt: Prompt, continuation: Prompt) -> Pair:
        """As `score` runs them. Two texts are tokenized as one, unless a token would then span both."""
        ids = self.prompt_ids(prompt)
        rest = without_numpy(continuation)
        if isinstance(rest, str):
            self.refuse_overflow(rest)
            whole = self.prompt_ids(prompt + rest) if isinstance(prompt, str) else []
            rest = whole[len(ids) :] if whole[: len(ids)] == ids else self.tokenizer.encode_following(rest)
        if not isinstance(rest, list | tuple) or not rest:
            raise RefzooError("a continuation is a text or a list of token ids, and is not empty")
        return Pair(ids, self.prompt_ids([*ids, *rest])[len(ids) :])

    def logits(self, text_or_ids: Prompt) -> Tensor:
        """[T, V]: row t scores the token after token t."""
        ids = torch.tensor([self.prompt_ids(text_or_ids)], device=self.device)
        with torch.set_grad_enabled(KEEPS_GRAPH.get() and torch.is_grad_enabled()):
            logits = self.module(ids)[0]
        if not torch.stack(logits.detach().aminmax()).isfinite().all():
            raise RefzooError(explain_non_finite(self.module, lambda: self.module(ids)))
        return logits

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

    def _chat_ids(self, messages: Chat, options: Options, template_options: Mapping[str, object]) -> list[int]:
        ids = self.chat_ids(messages, **cast(ChatOptions, template_options))
        template = self.tokenizer.template_for(template_options.get("tools"))
        for name in template_options:
            if name not in CHAT_OPTIONS and name not in template:
                warnings.warn(f"the chat template has no option {name}, so it changes nothing", stacklevel=3)
        if "enable_thinking" in template and not options.sampling():
            # Whether thinking is on by default differs from template to template.
            thinking_off = cast(ChatOptions, {**template_options, "enable_thinking": False})
            if ids != self.chat_ids(messages, **thinking_off):
                warnings.warn(GREEDY_THINKING, stacklevel=3)
        return self.prompt_ids(ids, room=1)

    def prompt_ids(self, prompt: Prompt, room: int = 0) -> list[int]:
        """A text's ids, or the given ones, checked to fit the context with `room` to spare."""
        if isinstance(prompt, str):
            self.refuse_overflow(prompt)
        ids = self.tokenizer.encode_framed(prompt) if isinstance(prompt, str) else without_numpy(prompt)
        wrong_kind = "a prompt is a text or a flat list of token ids; for messages, use chat"
        if not isinstance(ids, list | tuple):
            raise RefzooError(wrong_kind)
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
        context = self.config.context
        longest = self.config.longest_context
        if context < longest:
            limit = f"the model was loaded with a context of {context:,}"
            advice = f"shorten it, or load the model with a context (--context) of up to {longest:,}"
        else:
            limit = f"the model's context (max_position_embeddings) is {context:,}"
            advice = "shorten it"
        if room:
            limit += ", new tokens included"
        return RefzooError(f"the prompt has {tokens} tokens, and {limit}; {advice}")

    def _results(self, prompts: list[list[int]], options: Options) -> list[Generation] | list[list[Generation]]:
        count = options.samples or 1
        generations = self._generate([prompt for prompt in prompts for _ in range(count)], options)
        if options.samples is None:
            return generations
        return [generations[start : start + count] for start in range(0, len(generations), count)]

    def _generate(self, prompts: list[list[int]], options: Options) -> list[Generation]:
        """Each prompt stands there once for each of its samples."""
        order = list(range(len(prompts)))
        if not is_hooked(self.module):
            order.sort(key=lambda index: len(prompts[index]))  # Like lengths pad least.
        done: dict[int, Generation] = {}
        with progress("Generating", "prompts", total=len(order)) as bar:
            for start in range(0, len(order), options.batch_size):
                batch = order[start : start + options.batch_size]
                warn_of_padding(self.module, [len(prompts[index]) for index in batch])
                numbers = [index % (options.samples or 1) for index in batch]
                events = self._run([prompts[index] for index in batch], options, numbers)
                generations = [event for event in events if isinstance(event, Generation)]
                done.update(zip(batch, generations, strict=True))
                bar.update(len(batch))
        return [done[index] for index in range(len(prompts))]

    def _run(
        self, prompts: list[list[int]], options: Options, sample_numbers: Sequence[int] | None = None
    ) -> Iterator[str | Generation]:
        """Decodes one batch. Yields the first row's text as it comes, and then every row's result."""
        rows = [Decoded() for _ in prompts]
        texts = [TextStream(self.tokenizer, options.stops, prompt) for prompt in prompts]
        limits = [min(options.max_new_tokens, self.config.context - len(prompt)) for prompt in prompts]
        step = self._step(self.module, [len(prompt) for prompt in prompts], max(limits))
        padded = pad_right(prompts, device=self.device)
        end_ids = self.tokenizer.end_ids
        tokens = token_stream(
            step, padded, rows, limits, end_ids, options.sampling(), options.top_logprobs, sample_numbers
        )
        try:
            for index in tokens:
                row = rows[index]
                text = texts[index]
                _add_last_token(row, text)
                if text.stopped:
                    row.stop_reason = "stop_string"
                elif row.stop_reason == "max_new_tokens" and limits[index] < options.max_new_tokens:
                    row.stop_reason = "context"
                piece = text.take() if index == 0 else ""
                if piece:
                    yield piece
        except NonFiniteLogits as error:
            raise self._explain_non_finite(prompts[error.row] + error.token_ids) from None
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

    def _explain_non_finite(self, tokens: list[int]) -> RefzooError:
        ids = torch.tensor([tokens], device=self.device)

        def run_again() -> Tensor:
            step = self._step(self.module, [len(tokens)], 1)
            return step(ids)

        return RefzooError(explain_non_finite(self.module, run_again))


def _add_last_token(row: Decoded, text: TextStream) -> None:
    token = row.token_ids[-1]
    if row.stop_reason == "end_token":
        text.finish(end_token=token)
        return
    text.push(token)
    if row.stop_reason or text.stopped:
        text.finish()
