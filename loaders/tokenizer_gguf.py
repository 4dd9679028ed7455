"""A tokenizer from a GGUF's metadata, and back."""

import json
import re
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tokenizers
from gguf import TokenType
from tokenizers import AddedToken, Regex, decoders, normalizers, pre_tokenizers, processors
from tokenizers.models import BPE

from refzoo.ops.errors import RefzooError, blame, require

from .settings import Settings
from .sources import Gguf
from .tokenizer import BORROW, Tokenizer, parse_backend

ROLE_KEYS = {"bos_token": "bos", "eos_token": "eos", "pad_token": "padding", "unk_token": "unknown"}
# A GGUF names one end token. llama.cpp also stops at these, which the original generation settings list.
END_TEXTS = ("<|endoftext|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "</s>")
WHOLE_JSON = "tokenizer.huggingface.json"
SPEECH_SPECIAL = re.compile(r"<\|.*\|>|<pad>|<unk>")  # transcribe.cpp's converter gives these the type "normal"
BYTE = re.compile(r"<0x[0-9A-F]{2}>")
_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|DIGITS| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


@dataclass(frozen=True)
class PreTokenizer:
    """What a value of `tokenizer.ggml.pre` stands for."""

    pattern: str | None = None  # None: GPT-2's own
    lone_digits: bool = False
    nfc: bool = False
    ignore_merges: bool = False  # a word that is in the vocabulary is one token
    add_bos: bool = False

    def build(self) -> Any:
        steps: list[Any] = [pre_tokenizers.Digits(individual_digits=True)] * self.lone_digits
        steps += [pre_tokenizers.Split(Regex(self.pattern), "isolated")] if self.pattern else []
        return pre_tokenizers.Sequence([*steps, pre_tokenizers.ByteLevel(False, use_regex=not self.pattern)])


_QWEN = PreTokenizer(_WORDS.replace("DIGITS", r"\p{N}"), nfc=True)
_LLAMA3 = PreTokenizer(_WORDS.replace("DIGITS", r"\p{N}{1,3}"), ignore_merges=True, add_bos=True)
PRE_TOKENIZERS = {
    "qwen2": _QWEN,
    "deepseek-r1-qwen": _QWEN,
    "llama-bpe": _LLAMA3,
    "llama3": _LLAMA3,
    "llama-v3": _LLAMA3,
    "smollm": PreTokenizer(lone_digits=True),
    "gpt-2": PreTokenizer(),
}


def byte_level_backend(vocabulary: dict[str, int], merges: Sequence[tuple[str, ...]], pre: PreTokenizer) -> Any:
    backend = tokenizers.Tokenizer(_bpe(vocabulary, merges, ignore_merges=pre.ignore_merges))
    backend.pre_tokenizer, backend.decoder = pre.build(), decoders.ByteLevel()
    if pre.nfc:
        backend.normalizer = normalizers.NFC()
    return backend


def sentencepiece_backend(
    vocabulary: dict[str, int], scores: dict[str, float], unknown: str | None, prefix: bool = True, nfkc: bool = False
) -> Any:
    """SentencePiece joins the neighbours whose union scores best, which ranks every split of a scored piece."""
    splits = [(piece[:cut], piece[cut:]) for piece in scores for cut in range(1, min(len(piece), 256))]
    merges = [(left, right) for left, right in splits if left in vocabulary and right in vocabulary]
    merges.sort(key=lambda pair: (-scores[pair[0] + pair[1]], vocabulary[pair[0] + pair[1]], vocabulary[pair[0]]))
    backend = tokenizers.Tokenizer(_bpe(vocabulary, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True))
    # The character map is not stored. SentencePiece's default one is NFKC, with line breaks and tabs as spaces.
    cleaning = [normalizers.Nmt(), normalizers.NFKC()] * nfkc
    backend.normalizer = normalizers.Sequence(
        [*cleaning, *[normalizers.Prepend("▁")] * prefix, normalizers.Replace(" ", "▁")]
    )
    steps = [
        decoders.Replace("▁", " "),
        decoders.ByteFallback(),
        decoders.Fuse(),
        *[decoders.Strip(" ", 1, 0)] * prefix,
    ]
    backend.decoder = decoders.Sequence(steps)
    return backend


def _bpe(vocabulary: dict[str, int], merges: Sequence[Any], **options: Any) -> Any:
    for merge in merges:  # the library would panic
        if len(merge) != 2 or not (merge[0] in vocabulary and merge[1] in vocabulary and "".join(merge) in vocabulary):
            raise RefzooError(f"the merge {' '.join(merge)!r} does not fit the vocabulary; {BORROW}")
    return BPE(vocabulary, merges, **options)


def read_tokenizer(file: Gguf) -> Tokenizer:
    with blame(file):
        keys = file.settings("tokenizer.ggml.")
        require("tokens" in keys and "model" in keys, f"there is no tokenizer in this file; {BORROW}")
        tokens = keys.texts("tokens")
        types = keys.get("token_type", list, [TokenType.NORMAL] * len(tokens))
        require(len(types) == len(tokens), "tokenizer.ggml.token_type and .tokens differ in length")

        def token(key: str) -> str | None:
            index = keys.get(f"{key}_token_id", int, -1)
            require(index < len(tokens) or index == 2**32 - 1, f"tokenizer.ggml.{key}_token_id is past the vocabulary")
            return tokens[index] if 0 <= index < len(tokens) else None

        named = {role: text for role, key in ROLE_KEYS.items() if (text := token(key))}
        if WHOLE_JSON in file.metadata:
            backend = parse_backend(file.settings().get(WHOLE_JSON, str).encode())
            _frame(backend, keys, named, add_bos=False)
        else:
            backend = _rebuild(keys, tokens, types, named)
        backend.encode_special_tokens = keys.get("model", str) == "bpe"

        controls = {added.content for added in backend.get_added_tokens_decoder().values() if added.special}
        ends = [backend.token_to_id(text) for text in map(token, ("eos", "eot", "eom")) if text]
        usual = [backend.token_to_id(text) for text in END_TEXTS if text in controls]
        ends += file.settings("refzoo.").get("end_token_ids", list, usual)
        templates = file.settings("tokenizer.chat_template.")
        return Tokenizer(
            backend,
            str(file),
            named,
            tuple(dict.fromkeys(end for end in ends if type(end) is int)),
            file.settings().get("tokenizer.chat_template", str, "") or None,
            {name: templates.get(name, str) for name in templates.values if name != "systemone"},
        )


def _rebuild(keys: Settings, tokens: list[str], types: list[Any], named: dict[str, str]) -> Any:
    kind, used = keys.get("model", str), len(tokens)
    while used and types[used - 1] == TokenType.UNUSED and tokens[used - 1].startswith("[PAD"):
        used -= 1  # rows that only pad the embedding
    vocabulary = {text: index for index, text in enumerate(tokens[:used])}
    added = {
        text: kind_of != TokenType.USER_DEFINED
        for text, kind_of in zip(tokens, types, strict=True)
        if kind_of in (TokenType.CONTROL, TokenType.USER_DEFINED, TokenType.UNKNOWN)
    }
    if kind == "gpt2":
        name = keys.get("pre", str, "(absent)")
        known = f"refzoo knows {', '.join(PRE_TOKENIZERS)}"
        require(name in PRE_TOKENIZERS, f"the pre-tokenizer tokenizer.ggml.pre = {name} is unknown ({known}); {BORROW}")
        keys.expect({"add_space_prefix": False})
        pre = PRE_TOKENIZERS[name]
        backend = byte_level_backend(vocabulary, [tuple(merge.split(" ")) for merge in keys.texts("merges", [])], pre)
        if "normalizer.nfc" in keys:
            backend.normalizer = normalizers.NFC() if keys.get("normalizer.nfc", bool) else None
        add_bos = pre.add_bos
    elif kind in ("llama", "bpe"):
        added |= {text: True for text in tokens if kind == "bpe" and SPEECH_SPECIAL.fullmatch(text)}
        scores = keys.get("scores", list)
        sound = len(scores) == len(tokens) and all(type(score) in (int, float) for score in scores)
        require(sound, "tokenizer.ggml.scores needs one number for each token")
        scored = {
            text: scores[i] for text, i in vocabulary.items() if types[i] == TokenType.NORMAL and text not in added
        }
        prefix = keys.get("add_space_prefix", bool, True)
        backend = sentencepiece_backend(vocabulary, scored, named.get("unk_token"), prefix, nfkc=kind == "bpe")
        add_bos = kind == "llama"
    else:
        raise RefzooError(f"a tokenizer of the kind tokenizer.ggml.model = {kind} cannot be rebuilt; {BORROW}")

    backend.add_tokens([AddedToken(text, special=special, normalized=False) for text, special in added.items()])
    _frame(backend, keys, named, add_bos)
    return backend


def _framing(backend: Any) -> tuple[list[int], list[int]]:
    """The ids that the tokenizer puts before and after a text."""
    encoded = backend.encode("a")
    own = [index for index, sequence in enumerate(encoded.sequence_ids) if sequence is not None] or [0]
    return encoded.ids[: own[0]], encoded.ids[own[-1] + 1 :]


def _frame(backend: Any, keys: Settings, named: dict[str, str], add_bos: bool) -> None:
    wanted = {
        "bos_token": keys.get("add_bos_token", bool, add_bos),
        "eos_token": keys.get("add_eos_token", bool, False),
    }
    if list(wanted.values()) != list(map(bool, _framing(backend))):
        ids = {role: backend.token_to_id(named.get(role, "")) for role in wanted if wanted[role]}
        specials = [{"id": role, "ids": [ids[role]], "tokens": [named[role]]} for role in ids if ids[role] is not None]
        order = [part for part in ("bos_token", "$A", "eos_token") if part == "$A" or ids.get(part) is not None]
        backend.post_processor = processors.TemplateProcessing(single=order, special_tokens=specials)


def tokenizer_metadata(tokenizer: Tokenizer, rows: int, sentencepiece_kind: str = "llama") -> dict[str, Any]:
    """The keys for an embedding of `rows` rows. What they cannot express goes along as the whole tokenizer.json."""
    backend, text = tokenizer.backend, tokenizer.backend.to_str()
    document = json.loads(text)
    require(document["model"]["type"] == "BPE", "only a BPE tokenizer can go into a GGUF; save a folder instead")
    vocabulary, merges, added = backend.get_vocab(), document["model"]["merges"], document["added_tokens"]
    require(max(vocabulary.values()) < rows, f"the tokenizer has more tokens than the embedding's {rows} rows")
    tokens, types = [f"[PAD{index}]" for index in range(rows)], np.full(rows, TokenType.UNUSED, np.int32)
    for piece, index in vocabulary.items():
        is_byte = document["model"]["byte_fallback"] and BYTE.fullmatch(piece)
        tokens[index], types[index] = piece, TokenType.BYTE if is_byte else TokenType.NORMAL
    for entry in added:
        types[entry["id"]] = TokenType.CONTROL if entry["special"] else TokenType.USER_DEFINED

    named = {
        role: vocabulary[piece] for role, piece in tokenizer.named.items() if piece in vocabulary and role in ROLE_KEYS
    }
    bare, (before, after) = tokenizer.encode("a", add_special_tokens=False), _framing(backend)
    add_bos, add_eos = bool(before), bool(after)
    named |= ({"bos_token": before[0]} if add_bos else {}) | ({"eos_token": after[-1]} if add_eos else {})
    keys: dict[str, Any] = {"tokens": tokens, "token_type": types, "add_bos_token": add_bos, "add_eos_token": add_eos}
    keys |= {f"{ROLE_KEYS[role]}_token_id": index for role, index in named.items()}
    if document["model"]["byte_fallback"]:
        scores = np.full(rows, -len(merges), np.float32)
        for rank, (left, right) in reversed(list(enumerate(merges))):
            scores[vocabulary[left + right]] = -rank
        types[[named["unk_token"]] if "unk_token" in named else []] = TokenType.UNKNOWN
        keys |= {"model": sentencepiece_kind, "scores": scores, "add_space_prefix": tokens[bare[0]].startswith("▁")}
        if document["pre_tokenizer"]:
            warnings.warn(
                "llama.cpp puts a space before each text and after each special token, so some ids will differ there",
                stacklevel=2,
            )
        complete = False
    else:
        pre = _pre_tokenizer_name(document)
        if not pre:
            warnings.warn("llama.cpp has no name for this pre-tokenizer, and may split text otherwise", stacklevel=2)
        nfc = document["normalizer"] == {"type": "NFC"}
        keys |= {
            "model": "gpt2",
            "pre": pre or "default",
            "merges": [" ".join(merge) for merge in merges],
            "normalizer.nfc": nfc,
        }
        plain = not any(entry[flag] for entry in added for flag in ("lstrip", "rstrip", "single_word"))
        framing = len(before) <= 1 and len(after) <= 1
        complete = bool(pre) and plain and framing and (nfc or not document["normalizer"])

    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()} | {
        WHOLE_JSON: None if complete else text,
        "tokenizer.chat_template": tokenizer.chat_template,
        "tokenizer.chat_templates": list(tokenizer.other_templates),
        **{f"tokenizer.chat_template.{name}": template for name, template in tokenizer.other_templates.items()},
        "refzoo.end_token_ids": np.array(tokenizer.end_ids, np.int32),
    }


def _pre_tokenizer_name(document: dict[str, Any]) -> str | None:
    def steps(described: dict[str, Any] | None) -> list[dict[str, Any]]:
        found = described.get("pretokenizers", [described]) if described else []
        return [{key: value for key, value in step.items() if key != "trim_offsets"} for step in found]

    for name, pre in PRE_TOKENIZERS.items():
        same_steps = steps(json.loads(pre.build().__getstate__())) == steps(document["pre_tokenizer"])
        if same_steps and pre.ignore_merges == document["model"]["ignore_merges"]:
            return name
    return None
