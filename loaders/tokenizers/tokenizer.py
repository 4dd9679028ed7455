"""Text to token ids and back."""

import pickle
import reprlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, takewhile
from typing import Any, NamedTuple

import tokenizers

from refzoo.ops.errors import RefzooError, blame, require

from .chat_template import TemplateFailure, render, variable_names
from .messages import MARK, GivenMessage, chat_text, plain_messages, plain_options

BORROW = "give one with load(…, tokenizer=SOURCE) or --tokenizer"
MAX_TOKENS_PER_CHARACTER = 6
SLICE_CHARACTERS = 2**16
TOKENS_PER_CUT = 128  # The halves of a word or an added token can take more tokens than it, but not this many more.
# A byte-level vocabulary spells a visible byte as itself, and the others as the characters from U+0100 on.
VISIBLE_BYTES = (*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100))
OTHER_BYTES = {0x100 + place: byte for place, byte in enumerate(sorted(set(range(0x100)) - set(VISIBLE_BYTES)))}


class GgufRecord(NamedTuple):
    """What a tokenizer's GGUF held, so that a save can write the same keys again."""

    pickled_keys: bytes  # As Python's strings, a large vocabulary would take six times the memory.
    implied_end_ids: tuple[int, ...]  # Those that llama.cpp's rules added to the list that refzoo wrote there.

    @property
    def keys(self) -> dict[str, Any]:
        """All of the file's `tokenizer.*` keys."""
        return dict(pickle.loads(self.pickled_keys))


@dataclass(repr=False, eq=False)
class Tokenizer:
    backend: tokenizers.Tokenizer
    origin: str = "the tokenizer"  # for messages
    named: dict[str, str] = field(default_factory=dict)  # "eos_token" and the like, to their text
    end_ids: tuple[int, ...] = ()
    chat_template: str | None = None
    other_templates: dict[str, str] = field(default_factory=dict)  # by name, such as "tool_use"
    gguf: GgufRecord | None = None

    def __repr__(self) -> str:
        template = "with chat template" if self.chat_template else "no chat template"
        return f"Tokenizer({len(self):,} tokens, {template})"

    def __len__(self) -> int:
        return self.backend.get_vocab_size()

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """With `add_special_tokens`, the ids include what the checkpoint puts around a text, such as a BOS."""
        _require_text(text)
        return self.backend.encode(text, add_special_tokens=add_special_tokens).ids

    def encode_framed(self, text: str) -> list[int]:
        """As `encode`, but a text that a template has already given its BOS or its end token gets no second one."""
        ids = self.encode(text, add_special_tokens=False)
        return self.opened(ids) + self.closing(ids)

    def opened(self, ids: list[int]) -> list[int]:
        """The ids with the checkpoint's opening tokens, such as a BOS, in front, unless they are there already."""
        before, _ = framing(self.backend)
        return ids if ids[: len(before)] == before else before + ids

    def closing(self, ids: Sequence[int]) -> list[int]:
        """The tokens that the checkpoint puts after a text, or none if the ids already finish with an end token."""
        _, after = framing(self.backend)
        return [] if self.is_ended(ids) else after

    def encode_continued(self, prompt: str, continuation: str) -> tuple[list[int], list[int]]:
        """As `encode_pair`, but the prompt's last spaces go with the continuation, since a word's token has them."""
        whole = prompt + continuation
        # Other white space goes along only where a token joins it to the continuation.
        for stem in (prompt.rstrip(" ") or prompt, prompt.rstrip() or prompt):
            first, second = self.encode_pair(stem, whole.removeprefix(stem))
            if first + second == self.encode(whole, add_special_tokens=False):
                return first, second
        stem = prompt.rstrip(" ") or prompt
        return self.encode_pair(stem, whole.removeprefix(stem))

    def encode_pair(self, first: str, second: str) -> tuple[list[int], list[int]]:
        """Two texts are tokenized as one, unless a token would then span both. Nothing is put around them."""
        ids = self.encode(first, add_special_tokens=False)
        whole = self.encode(first + second, add_special_tokens=False)
        return ids, whole[len(ids) :] if whole[: len(ids)] == ids else self.encode_following(second)

    def encode_following(self, text: str) -> list[int]:
        """The ids of a text that follows other tokens. At a text's start, SentencePiece would add a space."""
        for lead in ("\n", "0", "a"):
            before = self.encode(lead, add_special_tokens=False)
            ids = self.encode(lead + text, add_special_tokens=False)
            if ids[: len(before)] == before:
                return ids[len(before) :]
        return self.encode(text, add_special_tokens=False)

    def is_ended(self, ids: Sequence[int]) -> bool:
        """Whether the last token, white space aside, is an end token."""
        for token in reversed(ids):
            if token in self.end_ids:
                return True
            if self.decode([token], skip_special_tokens=False).strip():
                return False
        return False

    def overflows(self, text: str, limit: int) -> bool:
        """True if the text is sure to have over `limit` tokens. If not, it is short enough to encode and count.

        It counts a slice at a time, since tokenizing takes some hundred bytes of memory for each character.
        """
        _require_text(text)
        if len(text) <= SLICE_CHARACTERS:
            return False
        slices = (text[start : start + SLICE_CHARACTERS] for start in range(0, len(text), SLICE_CHARACTERS))
        counts = (len(self.encode(part, add_special_tokens=False)) - TOKENS_PER_CUT for part in slices)
        return any(total > limit for total in accumulate(counts))

    def decode(self, ids: Iterable[int], skip_special_tokens: bool | None = None) -> str:
        """Special tokens are shown, unless the tokenizer takes their text for ordinary text, as Cohere's does."""
        skip = self.backend.encode_special_tokens if skip_special_tokens is None else skip_special_tokens
        try:
            return self.backend.decode([int(token) for token in ids], skip_special_tokens=skip)
        except (OverflowError, TypeError, ValueError, RuntimeError):
            raise RefzooError("token ids must be a flat list of whole numbers, from 0") from None

    def pieces(self, ids: Iterable[int]) -> list[str]:
        r"""Each token as readable text.

        Neighbours that spell one character between them all show it, as "🦙 1/3". A part alone shows as "\xf0\x9f".
        """
        tokens = [int(token) for token in ids]
        texts: list[str] = []
        while len(texts) < len(tokens):
            texts += self._first_pieces(tokens[len(texts) : len(texts) + MAX_TOKENS_PER_CHARACTER])
        return texts

    def _first_pieces(self, tokens: list[int]) -> list[str]:
        """The first token's text, with that of the neighbours which complete its last character."""
        alone = self.decode(tokens[:1], skip_special_tokens=False)
        name = self.backend.id_to_token(tokens[0]) or ""
        if "\ufffd" in alone and "\ufffd" not in name:
            for count in range(2, len(tokens) + 1):
                text = self.decode(tokens[:count], skip_special_tokens=False)
                if "\ufffd" not in text:
                    return [f"{text} {part + 1}/{count}" for part in range(count)]
            return [_token_bytes(name).decode(errors="backslashreplace")]
        return [name.replace("▁", " ") if "▁" in name else alone]  # Decoding drops a first token's space.

    def token_id(self, piece: str) -> int:
        token = self.backend.token_to_id(piece)
        if token is None:
            raise RefzooError(f"{self.origin}: the vocabulary has no {piece}")
        return token

    def special_tokens(self) -> dict[int, str]:
        added = self.backend.get_added_tokens_decoder()
        return {index: token.content for index, token in added.items() if token.special}

    def template_for(self, tools: object = None) -> str:
        """The template that a chat with these tools gets."""
        template = self.chat_template
        if tools is not None:
            template = self.other_templates.get("tool_use", template)
        if not template:
            raise RefzooError(f"{self.origin}: there is no chat template; use plain generation")
        return str(template)

    def chat_prompt(
        self,
        messages: Sequence[GivenMessage],
        add_generation_prompt: bool = True,
        continue_final_message: bool | str = False,
        **options: object,
    ) -> str:
        """The messages under the checkpoint's template. `options`, such as `enable_thinking`, go to the template.

        `continue_final_message` can also name the field to continue, such as "reasoning_content".
        """
        template = self.template_for(options.get("tools"))
        continued = None
        if continue_final_message:
            continued = continue_final_message if isinstance(continue_final_message, str) else "content"
        chat = plain_messages(messages)
        variables = plain_options({**self.named, **options})
        variables["add_generation_prompt"] = bool(add_generation_prompt) and not continued
        with blame(self.origin):
            unread = options.keys() - variable_names(template) - {"tools", "documents"}  # `chat_text` checks those.
            cause = f"unknown option {', '.join(sorted(unread))}: the chat template does not read it"
            require(not unread, f"{cause}; correct the name, or leave it out")
            return chat_text(template, chat, variables, continued)

    def end_at_turns(self) -> None:
        """Adds the token with which the chat template ends a reply. A base model's settings often leave it out."""
        if not self.chat_template:
            return
        question = {"role": "user", "content": "Hello"}
        reply = {"role": "assistant", "content": MARK}
        variables = plain_options(self.named) | {"add_generation_prompt": False}
        # Some templates have no such token, and a reply ends with the one that opens the next turn.
        for messages in ([question, reply], [question, reply, question]):
            try:
                prompt = render(self.chat_template, variables | {"messages": messages})
            except TemplateFailure:
                return  # The model still serves for plain text, and a chat will name the fault.
            end = self._closing_token(prompt.partition(MARK)[2])
            if end is not None:
                self.end_ids = tuple(dict.fromkeys([*self.end_ids, end]))
                return

    def _closing_token(self, after_reply: str) -> int | None:
        """The first special token of the added ones that follow a reply. Any before it are tags, such as </answer>."""
        added = self.backend.get_added_tokens_decoder()
        ids = self.encode(after_reply.lstrip()[:1000], add_special_tokens=False)
        closing = list(takewhile(lambda token: token in added and added[token].content.strip(), ids))
        if not closing:
            return None
        return next((token for token in closing if added[token].special), closing[-1])

    def stated_end_ids(self) -> list[int]:
        """The end tokens to save. Those that only a GGUF implied stay out, so that a round trip adds none."""
        implied = self.gguf.implied_end_ids if self.gguf else ()
        return [int(end) for end in self.end_ids if end not in implied]


def _token_bytes(name: str) -> bytes:
    """For SentencePiece's token of one byte, such as <0xF0>, or any token of a byte-level vocabulary."""
    if name.startswith("<0x"):
        return bytes.fromhex(name[3:5])
    return name.translate(OTHER_BYTES).encode("latin-1")


def _require_text(text: str) -> None:
    if not isinstance(text, str):
        raise RefzooError(f"a text must be a string, not {reprlib.repr(text)}")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise RefzooError(f"the text is not valid Unicode: character {error.start} is a lone surrogate") from None


def framing(backend: tokenizers.Tokenizer) -> tuple[list[int], list[int]]:
    """The ids that the tokenizer puts before and after a text."""
    encoded = backend.encode("a")
    own = [index for index, sequence in enumerate(encoded.sequence_ids) if sequence is not None] or [0]
    return encoded.ids[: own[0]], encoded.ids[own[-1] + 1 :]


def frame(backend: tokenizers.Tokenizer, before: list[int], after: list[int]) -> None:
    """Makes the tokenizer put these ids before and after a text."""
    parts = {name: ids for name, ids in (("before", before), ("after", after)) if ids}
    specials = [{"id": name, "ids": ids, "tokens": list(map(backend.id_to_token, ids))} for name, ids in parts.items()]
    order = [part for part in ("before", "$A", "after") if part == "$A" or part in parts]
    backend.post_processor = tokenizers.processors.TemplateProcessing(single=order, special_tokens=specials)


def parse_backend(document: bytes) -> tokenizers.Tokenizer:
    try:
        backend = tokenizers.Tokenizer.from_buffer(document)
    except (KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:  # The library raises bare exceptions, and panics.
        raise RefzooError(f"not a tokenizer that can be read ({error}); {BORROW}") from None
    backend.no_truncation()  # A trainer's setting, left in the file, would cut prompts silently.
    backend.no_padding()
    return backend
