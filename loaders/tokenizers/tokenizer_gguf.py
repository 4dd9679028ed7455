"""A tokenizer from a GGUF's metadata, and back."""

import json
import pickle
import re
import warnings
from typing import Any

import numpy as np
from gguf import TokenType

from refzoo.loaders.containers.settings import Settings
from refzoo.loaders.containers.sources import Gguf
from refzoo.ops.errors import blame, require

from .end_tokens import END_ROLES, llama_cpp_ends
from .gguf_backends import ADDED_TYPES, WHOLE_JSON, Vocabulary, byte_level_backend, sentencepiece_backend
from .pre_tokenizers import PRE_TOKENIZERS, exact_name, nearest_name
from .tokenizer import GgufRecord, Tokenizer, framing

__all__ = ["PRE_TOKENIZERS", "byte_level_backend", "read_tokenizer", "sentencepiece_backend", "tokenizer_metadata"]

GGML = "tokenizer.ggml."
TEMPLATE = "tokenizer.chat_template"
OWN_END_IDS = "refzoo.end_token_ids"
SPLITS_SPECIAL = "refzoo.split_special_tokens"
ROLE_KEYS = {"bos_token": "bos", "eos_token": "eos", "pad_token": "padding", "unk_token": "unknown"}
DEFAULT_EOS_IDS = {"llama": 2, "gpt2": 11}  # llama.cpp assumes these where a file names no end token.
BYTE = re.compile(r"<0x[0-9A-F]{2}>")


def read_tokenizer(file: Gguf) -> Tokenizer:
    with blame(file):
        metadata = file.settings()
        vocabulary = Vocabulary(metadata)
        named = {role: vocabulary.token(key) for role, key in ROLE_KEYS.items()}
        templates = metadata.under(f"{TEMPLATE}.")
        tokenizer = Tokenizer(
            vocabulary.backend(),
            origin=str(file),
            named={role: text for role, text in named.items() if text},
            chat_template=metadata.get(TEMPLATE, str, "") or None,
            other_templates={name: templates.get(name, str) for name in templates.values if name != "systemone"},
        )
        tokenizer.backend.encode_special_tokens |= metadata.get(SPLITS_SPECIAL, bool, False)

        found = [tokenizer.backend.token_to_id(text) for text in _end_texts(vocabulary)]
        eos = tokenizer.backend.token_to_id(tokenizer.named.get("eos_token", ""))
        stated = [eos, *metadata.get(OWN_END_IDS, list)] if OWN_END_IDS in metadata else found
        tokenizer.end_ids = tuple(dict.fromkeys(end for end in stated if type(end) is int))
        tokenizer.end_at_turns()
    implied = tuple(end for end in found if end is not None and end not in tokenizer.end_ids)
    tokenizer.end_ids += implied
    keys = {key: value for key, value in file.metadata.items() if key.startswith("tokenizer.")}
    tokenizer.gguf = GgufRecord(pickle.dumps(keys), implied)
    return tokenizer


def _end_texts(vocabulary: Vocabulary) -> list[str]:
    texts = {role: vocabulary.token(role) for role in END_ROLES}
    if not texts["eos"] and vocabulary.kind in DEFAULT_EOS_IDS:
        index = DEFAULT_EOS_IDS[vocabulary.kind]
        # In most byte-level vocabularies that id is a comma, which cannot have been meant.
        if index < len(vocabulary.tokens) and vocabulary.types[index] in ADDED_TYPES:
            texts["eos"] = vocabulary.tokens[index]
    return llama_cpp_ends(set(vocabulary.tokens), {role: text for role, text in texts.items() if text})


def tokenizer_metadata(tokenizer: Tokenizer, rows: int, sentencepiece_kind: str = "llama") -> dict[str, Any]:
    """The keys for an embedding of `rows` rows, keeping those of the tokenizer's own GGUF if it is unchanged."""
    text = tokenizer.backend.to_str()
    original = Vocabulary(Settings(tokenizer.gguf.keys)) if tokenizer.gguf else None
    rewritten = (TEMPLATE, *(f"{GGML}{key}_token_id" for key in ROLE_KEYS.values()))
    keys = original.metadata.values if original else {}
    kept = {key: value for key, value in keys.items() if not key.startswith(rewritten)}
    fits = original and len(original.tokens) == rows and original.kind in ("gpt2", sentencepiece_kind)
    if original and fits and original.backend().to_str() == text:
        metadata = dict(kept)
    else:
        metadata = _vocabulary_metadata(tokenizer, text, rows, sentencepiece_kind, original)
        if original:
            metadata |= _surviving_ids(kept, original.tokens, metadata[f"{GGML}tokens"])
    metadata |= _role_metadata(tokenizer)
    if lost := [key for key in kept if key not in metadata]:
        warnings.warn(f"the tokenizer has changed since it was read, so {', '.join(lost)} is left out", stacklevel=2)
    _match_end_ids(metadata, tokenizer)
    if tokenizer.backend.encode_special_tokens and metadata[f"{GGML}model"] != "bpe":  # That kind always does so.
        cause = "llama.cpp has no key for split_special_tokens"
        warnings.warn(f"{cause}, so a special token's text may get other ids there", stacklevel=2)
        metadata[SPLITS_SPECIAL] = True
    return metadata | {
        TEMPLATE: tokenizer.chat_template,
        f"{TEMPLATE}s": list(tokenizer.other_templates),
        **{f"{TEMPLATE}.{name}": template for name, template in tokenizer.other_templates.items()},
        OWN_END_IDS: np.array(tokenizer.stated_end_ids(), np.int32),
    }


def _role_metadata(tokenizer: Tokenizer) -> dict[str, Any]:
    ids = {key: tokenizer.backend.token_to_id(tokenizer.named.get(role, "")) for role, key in ROLE_KEYS.items()}
    before, after = framing(tokenizer.backend)
    if before:
        ids["bos"] = before[0]
    if after:
        ids["eos"] = after[-1]
    metadata: dict[str, Any] = {f"{GGML}{key}_token_id": index for key, index in ids.items() if index is not None}
    return metadata | {f"{GGML}add_bos_token": bool(before), f"{GGML}add_eos_token": bool(after)}


def _match_end_ids(metadata: dict[str, Any], tokenizer: Tokenizer) -> None:
    """Makes llama.cpp stop at the tokenizer's end tokens, by removing roles from tokens and giving them to others."""
    for role in END_ROLES:
        if role != "eos" and metadata.get(f"{GGML}{role}_token_id") not in tokenizer.end_ids:
            metadata.pop(f"{GGML}{role}_token_id", None)

    vocabulary = Vocabulary(Settings(metadata))
    known = _end_texts(vocabulary)
    ends = [end for end in tokenizer.end_ids if end < len(vocabulary.tokens)]
    passed = [int(end) for end in ends if vocabulary.tokens[end] not in known]
    free_keys = [key for key in (f"{GGML}eot_token_id", f"{GGML}eom_token_id") if key not in metadata]
    metadata.update(zip(free_keys, passed, strict=False))


def _surviving_ids(keys: dict[str, Any], old_tokens: list[str], tokens: list[str]) -> dict[str, int]:
    """The keys such as `fim_pre_token_id` whose ids still stand for the same text."""
    ids = {key: index for key, index in keys.items() if key.endswith("_token_id") and type(index) is int}
    return {key: index for key, index in ids.items() if tokens[index : index + 1] == old_tokens[index : index + 1]}


def _vocabulary_metadata(
    tokenizer: Tokenizer, text: str, rows: int, sentencepiece_kind: str, original: Vocabulary | None
) -> dict[str, Any]:
    """Describes the tokenizer.json in `text`. Where the keys cannot express all of it, it goes along whole."""
    document = json.loads(text)
    require(document["model"]["type"] == "BPE", "only a BPE tokenizer can go into a GGUF; save a folder instead")
    ids = tokenizer.backend.get_vocab()
    require(max(ids.values()) < rows, f"the tokenizer has more tokens than the embedding's {rows} rows")
    tokens, types = _token_table(document, ids, rows)
    keys: dict[str, Any] = {"tokens": tokens, "token_type": types}
    if document["model"]["byte_fallback"]:
        if tokenizer.named.get("unk_token") in ids:
            types[ids[tokenizer.named["unk_token"]]] = TokenType.UNKNOWN
        first_token = tokens[tokenizer.encode("a", add_special_tokens=False)[0]]
        keys["model"] = sentencepiece_kind
        keys["scores"] = _scores(document["model"]["merges"], ids, rows)
        keys["add_space_prefix"] = first_token.startswith("▁")
        if document["pre_tokenizer"]:
            cause = "llama.cpp puts a space before each text and after each special token"
            warnings.warn(f"{cause}, so some ids will differ there", stacklevel=2)
        complete = False
    else:
        pre = exact_name(document, original.keys.get("pre", str, "") if original else None)
        if not pre:
            warnings.warn("llama.cpp has no name for this pre-tokenizer, and may split text otherwise", stacklevel=2)
        keys["model"] = "gpt2"
        keys["pre"] = pre or nearest_name(document)
        keys["merges"] = [" ".join(merge) for merge in document["model"]["merges"]]
        keys["normalizer.nfc"] = document["normalizer"] == {"type": "NFC"}
        complete = bool(pre) and _is_plain(tokenizer, document)
    return {GGML + key: value for key, value in keys.items()} | {WHOLE_JSON: None if complete else text}


def _token_table(document: dict[str, Any], ids: dict[str, int], rows: int) -> tuple[list[str], np.ndarray]:
    """The text and the type of each row."""
    tokens = [f"[PAD{index}]" for index in range(rows)]
    types = np.full(rows, TokenType.UNUSED, np.int32)
    for piece, index in ids.items():
        is_byte = document["model"]["byte_fallback"] and BYTE.fullmatch(piece)
        tokens[index] = piece
        types[index] = TokenType.BYTE if is_byte else TokenType.NORMAL
    for added in document["added_tokens"]:
        types[added["id"]] = TokenType.CONTROL if added["special"] else TokenType.USER_DEFINED
    return tokens, types


def _scores(merges: list[list[str]], ids: dict[str, int], rows: int) -> np.ndarray:
    """A piece scores by the rank of the first merge that makes it."""
    scores = np.full(rows, -len(merges), np.float32)
    for rank, (left, right) in reversed(list(enumerate(merges))):
        scores[ids[left + right]] = -rank
    return scores


def _is_plain(tokenizer: Tokenizer, document: dict[str, Any]) -> bool:
    """Whether a byte-level tokenizer does nothing around its pre-tokenizer that a GGUF has no key for."""
    flags = ("lstrip", "rstrip", "single_word")
    if any(added[flag] for added in document["added_tokens"] for flag in flags):
        return False
    before, after = framing(tokenizer.backend)
    return len(before) <= 1 and len(after) <= 1 and document["normalizer"] in (None, {"type": "NFC"})
