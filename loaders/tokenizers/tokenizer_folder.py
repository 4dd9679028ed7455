"""A tokenizer's files in a folder, read and written."""

from pathlib import Path
from typing import Any

import tokenizers

from refzoo.loaders.containers.folders import Folder
from refzoo.loaders.containers.json_files import write_json
from refzoo.loaders.containers.magic import refuse_failed_download
from refzoo.loaders.containers.settings import Settings
from refzoo.ops.errors import blame, require

from .tokenizer import BORROW, Tokenizer, parse_backend


def read_tokenizer(folder: Folder) -> Tokenizer:
    require("tokenizer.json" in folder, f"{folder}: there is no tokenizer.json; {BORROW}")
    folder.json("tokenizer.json")  # This applies the limits, and names a failed download.
    with blame(folder.root / "tokenizer.json"):
        tokenizer = Tokenizer(parse_backend(folder.content("tokenizer.json")), str(folder))
    return with_settings(tokenizer, folder)


def with_settings(tokenizer: Tokenizer, folder: Folder) -> Tokenizer:
    """Applies what the folder's other files say: special tokens, templates and end tokens."""
    for name in ("special_tokens_map.json", "tokenizer_config.json"):
        with folder.settings(name, optional=True) as settings:
            _apply(settings, tokenizer)
    if "chat_template.jinja" in folder:
        tokenizer.chat_template = _template(folder, "chat_template.jinja")
    for name in folder.glob("additional_chat_templates/*.jinja"):
        tokenizer.other_templates[Path(name).stem] = _template(folder, name)

    eos = tokenizer.backend.token_to_id(tokenizer.named.get("eos_token", ""))
    ends = [*tokenizer.end_ids, eos, *_named_end_ids(folder)]
    tokenizer.end_ids = tuple(dict.fromkeys(end for end in ends if end is not None))
    with blame(folder):
        tokenizer.end_at_turns()
    return tokenizer


def _named_end_ids(folder: Folder) -> list[int]:
    """The end tokens that the model's settings name. A multimodal model has them in its text model's section."""
    ends = []
    for name in ("generation_config.json", "config.json"):
        with folder.settings(name, optional=True) as settings:
            for section in (settings, settings.section("text_config")):
                named = section.raw("eos_token_id", [])
                ends += named if isinstance(named, list) else [named]
            require(all(end is None or type(end) is int for end in ends), "eos_token_id must be an id or a list of ids")
    return [end for end in ends if end is not None and end >= 0]


def _template(folder: Folder, name: str) -> str:
    content = folder.content(name)
    with blame(folder.root / name):
        if b"{%" not in content and b"{{" not in content:
            refuse_failed_download(content[:64])
    return content.decode("utf-8-sig", errors="replace")


def _apply(settings: Settings, tokenizer: Tokenizer) -> None:
    backend = tokenizer.backend
    _add_tokens(settings.section("added_tokens_decoder"), backend)
    for role, value in settings.values.items():
        if role.endswith("_token") and isinstance(value, str):
            tokenizer.named[role] = value
        elif role.endswith("_token") and isinstance(value, dict):
            tokenizer.named[role] = settings.section(role).get("content", str)

    is_sentencepiece = isinstance(backend.model, tokenizers.models.BPE) and backend.model.byte_fallback
    if is_sentencepiece and settings.get("tokenizer_class", str, "").startswith("LlamaTokenizer"):
        # transformers rebuilds this class from these two keys, whatever tokenizer.json says of spaces.
        scheme = "always" if settings.get("legacy", bool, False) else "first"
        if not settings.get("add_prefix_space", bool, True):
            scheme = "never"
        backend.normalizer = None
        backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace("▁", scheme, split=False)
    backend.encode_special_tokens = settings.get("split_special_tokens", bool, backend.encode_special_tokens)

    templates = settings.raw("chat_template", [])
    if not isinstance(templates, list):
        templates = [{"template": templates}]
    for entry in map(Settings, templates):
        tokenizer.other_templates[entry.get("name", str, "default")] = entry.get("template", str)
    tokenizer.chat_template = tokenizer.other_templates.pop("default", tokenizer.chat_template)


def _add_tokens(added: Settings, backend: tokenizers.Tokenizer) -> None:
    """Adds those that tokenizer.json lacks, in the order of their ids."""
    for key in sorted(added.values, key=lambda key: (len(key), key)):
        entry = added.section(key)
        text = entry.get("content", str)
        if backend.token_to_id(text) is None:
            flags = {flag: entry.get(flag, bool, False) for flag in ("lstrip", "rstrip", "normalized", "special")}
            backend.add_tokens([tokenizers.AddedToken(text, **flags)])
            require(str(backend.token_to_id(text)) == key, f"the added token {text} cannot have the id {key}")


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
    ends = tokenizer.stated_end_ids()
    return ids | {"eos_token_id": ends[0] if len(ends) == 1 else ends or None}
