"""Text to token ids and back, and a tokenizer's files in a folder."""

import reprlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import tokenizers

from refzoo.ops.errors import RefzooError, blame, require

from .chat_template import render
from .folders import Folder
from .json_files import write_json
from .magic import refuse_failed_download
from .settings import Settings

CHAT_ROLES = ("system", "user", "assistant", "tool")
BORROW = "give one with load(…, tokenizer=SOURCE) or --tokenizer"
Message = Mapping[str, Any]


@dataclass(repr=False, eq=False)
class Tokenizer:
    backend: tokenizers.Tokenizer
    origin: str = "the tokenizer"  # for messages
    named: dict[str, str] = field(default_factory=dict)  # "eos_token" and the like, to their text
    end_ids: tuple[int, ...] = ()
    chat_template: str | None = None
    other_templates: dict[str, str] = field(default_factory=dict)  # by name, such as "tool_use"

    def __repr__(self) -> str:
        return f"Tokenizer({len(self):,} tokens, {'with' if self.chat_template else 'no'} chat template)"

    def __len__(self) -> int:
        return self.backend.get_vocab_size()

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """With `add_special_tokens`, the ids include what the checkpoint puts around a text, such as a BOS."""
        require(isinstance(text, str), f"a text must be a string, not {reprlib.repr(text)}")
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise RefzooError(f"the text is not valid Unicode: character {error.start} is a lone surrogate") from None
        return self.backend.encode(text, add_special_tokens=add_special_tokens).ids

    def decode(self, ids: Iterable[int], skip_special_tokens: bool | None = None) -> str:
        """Special tokens are shown, unless the tokenizer takes their text for ordinary text, as Cohere's does."""
        skip = self.backend.encode_special_tokens if skip_special_tokens is None else skip_special_tokens
        try:
            return self.backend.decode([int(token) for token in ids], skip_special_tokens=skip)
        except (OverflowError, TypeError, ValueError, RuntimeError):
            raise RefzooError("token ids must be a flat list of whole numbers, from 0") from None

    def pieces(self, ids: Iterable[int]) -> list[str]:
        """Each token as readable text. Neighbours that spell one character between them all show it, as "🦙 1/3"."""
        tokens, texts, start = [int(token) for token in ids], [], 0
        while start < len(tokens):
            count = next((n for n in range(1, 7) if "\ufffd" not in self.decode(tokens[start : start + n], False)), 1)
            text, name = (
                self.decode(tokens[start : start + count], False),
                self.backend.id_to_token(tokens[start]) or "",
            )
            alone = name.replace("▁", " ") if "▁" in name else text  # decoding drops a first token's space
            texts += [alone] if count == 1 else [f"{text} {part + 1}/{count}" for part in range(count)]
            start += count
        return texts

    def token_id(self, piece: str) -> int:
        if (token := self.backend.token_to_id(piece)) is None:
            raise RefzooError(f"{self.origin}: the vocabulary has no {piece}")
        return token

    def chat_prompt(
        self,
        messages: Sequence[Message],
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        **options: Any,
    ) -> str:
        """The messages under the checkpoint's template. `options`, such as `enable_thinking`, go to the template."""
        template = self.other_templates.get("tool_use" if options.get("tools") else "", self.chat_template)
        if not template:
            raise RefzooError(f"{self.origin}: there is no chat template; use plain generation")
        require(isinstance(messages, list | tuple) and messages, "a chat needs a list with at least one message")
        for message in messages:
            whole = isinstance(message, Mapping) and isinstance(message.get("role"), str)
            whole = whole and (isinstance(message.get("content"), str) or "tool_calls" in message)
            require(whole, f"a message needs a role and a content, both strings, not {reprlib.repr(message)}")
        require(isinstance(options.get("tools") or [], list | tuple), "tools must be a list")
        messages = [{**message, "content": message.get("content") or ""} for message in messages]
        variables = {"tools": None, "documents": None, **self.named, **options, "messages": messages}
        with blame(self.origin):
            prompt = render(
                template, variables | {"add_generation_prompt": add_generation_prompt and not continue_final_message}
            )
        for message in messages:
            kept = message["role"] in CHAT_ROLES or message["content"].strip() in prompt
            require(
                kept,
                f"the chat template drops a message with the role {message['role']!r}; use {', '.join(CHAT_ROLES)}",
            )
        if not continue_final_message:
            return prompt
        last = messages[-1]["content"]
        start = prompt.rfind(last.strip())
        require(
            last.strip() and start >= 0,
            "the final message is empty, or the template changes it, so it cannot be continued",
        )
        return prompt[:start] + (last.lstrip() if prompt.startswith(last.lstrip(), start) else last.strip())


def parse_backend(document: bytes) -> tokenizers.Tokenizer:
    try:
        backend = tokenizers.Tokenizer.from_buffer(document)
    except (KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:  # the library raises bare exceptions, and panics
        raise RefzooError(f"not a tokenizer that can be read ({error}); {BORROW}") from None
    backend.no_truncation()  # a trainer's setting, left in the file, would cut prompts silently
    backend.no_padding()
    return backend


def read_tokenizer(folder: Folder) -> Tokenizer:
    require("tokenizer.json" in folder, f"{folder}: there is no tokenizer.json; {BORROW}")
    folder.json("tokenizer.json")  # for the limits, and the messages about failed downloads
    with blame(folder.root / "tokenizer.json"):
        tokenizer = Tokenizer(parse_backend(folder.content("tokenizer.json")), str(folder))
    for name in ("special_tokens_map.json", "tokenizer_config.json"):
        with folder.settings(name, optional=True) as settings:
            _apply(settings, tokenizer)
    if "chat_template.jinja" in folder:
        tokenizer.chat_template = _template(folder, "chat_template.jinja")
    for name in folder.glob("additional_chat_templates/*.jinja"):
        tokenizer.other_templates[Path(name).stem] = _template(folder, name)

    ends = [tokenizer.backend.token_to_id(tokenizer.named.get("eos_token", ""))]
    for name in ("generation_config.json", "config.json"):
        with folder.settings(name, optional=True) as settings:
            named = settings.raw("eos_token_id", [])
            ends += named if isinstance(named, list) else [named]
            require(all(end is None or type(end) is int for end in ends), "eos_token_id must be an id or a list of ids")
    tokenizer.end_ids = tuple(dict.fromkeys(end for end in ends if end is not None and end >= 0))
    return tokenizer


def _template(folder: Folder, name: str) -> str:
    content = folder.content(name)
    with blame(folder.root / name):
        if b"{%" not in content and b"{{" not in content:
            refuse_failed_download(content[:64])
    return content.decode("utf-8-sig", errors="replace")


def _apply(settings: Settings, tokenizer: Tokenizer) -> None:
    backend, added = tokenizer.backend, settings.section("added_tokens_decoder")
    for key in sorted(added.values, key=lambda key: (len(key), key)):
        entry = added.section(key)
        if backend.token_to_id(text := entry.get("content", str)) is None:
            flags = {flag: entry.get(flag, bool, False) for flag in ("lstrip", "rstrip", "normalized", "special")}
            backend.add_tokens([tokenizers.AddedToken(text, **flags)])
            require(str(backend.token_to_id(text)) == key, f"the added token {text} cannot have the id {key}")
    for role in (
        key for key, value in settings.values.items() if key.endswith("_token") and isinstance(value, str | dict)
    ):
        plain = isinstance(settings.raw(role), str)
        tokenizer.named[role] = settings.get(role, str) if plain else settings.section(role).get("content", str)
    if settings.get("tokenizer_class", str, "").startswith("LlamaTokenizer") and getattr(
        backend.model, "byte_fallback", False
    ):
        # transformers rebuilds this class from these two keys, whatever tokenizer.json says of spaces.
        scheme = "always" if settings.get("legacy", bool, False) else "first"
        scheme = scheme if settings.get("add_prefix_space", bool, True) else "never"
        backend.normalizer, backend.pre_tokenizer = None, tokenizers.pre_tokenizers.Metaspace("▁", scheme, split=False)
    backend.encode_special_tokens = settings.get("split_special_tokens", bool, False)
    templates = settings.raw("chat_template", [])
    for entry in map(Settings, templates if isinstance(templates, list) else [{"template": templates}]):
        tokenizer.other_templates[entry.get("name", str, "default")] = entry.get("template", str)
    tokenizer.chat_template = tokenizer.other_templates.pop("default", None)


def write_tokenizer(tokenizer: Tokenizer, root: Path) -> None:
    (root / "tokenizer.json").write_text(tokenizer.backend.to_str(), encoding="utf-8")
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "clean_up_tokenization_spaces": False,
        "split_special_tokens": tokenizer.backend.encode_special_tokens,
    }
    write_json(root / "tokenizer_config.json", settings | tokenizer.named)
    if tokenizer.chat_template:
        (root / "chat_template.jinja").write_bytes(tokenizer.chat_template.encode())
    for name, template in tokenizer.other_templates.items():
        require(name.replace("-", "_").isidentifier(), f"the chat template name {name!r} cannot be a file name")
        (root / "additional_chat_templates").mkdir(exist_ok=True)
        (root / "additional_chat_templates" / f"{name}.jinja").write_bytes(template.encode())


def token_id_settings(tokenizer: Tokenizer) -> dict[str, Any]:
    """The ids that transformers looks for in config.json and generation_config.json."""
    ids = {
        f"{role}_id": tokenizer.backend.token_to_id(tokenizer.named.get(role, ""))
        for role in ("bos_token", "pad_token")
    }
    ends = list(tokenizer.end_ids)
    return ids | {"eos_token_id": ends[0] if len(ends) == 1 else ends or None}
