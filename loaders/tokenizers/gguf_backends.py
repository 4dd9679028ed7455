"""Builds the tokenizer that a GGUF's `tokenizer.*` keys describe."""

import re
from collections.abc import Sequence
from typing import cast

import tokenizers
from gguf import TokenType
from tokenizers import AddedToken, decoders, normalizers
from tokenizers.models import BPE

from refzoo.loaders.containers.settings import Settings
from refzoo.ops.errors import RefzooError, require

from .end_tokens import llama_cpp_controls
from .pre_tokenizers import PRE_TOKENIZERS, PreTokenizer
from .tokenizer import BORROW, frame, framing, parse_backend

WHOLE_JSON = "tokenizer.huggingface.json"
NO_TOKEN = 2**32 - 1
ADDED_TYPES = (TokenType.CONTROL, TokenType.USER_DEFINED, TokenType.UNKNOWN)
SPEECH_SPECIAL = re.compile(r"<\|.*\|>|<pad>|<unk>")  # transcribe.cpp's converter gives these the type "normal".


def byte_level_backend(
    vocabulary: dict[str, int], merges: Sequence[tuple[str, ...]], pre: PreTokenizer
) -> tokenizers.Tokenizer:
    for merge in merges:  # The library checks the two parts, but may panic if their union is no token.
        if len(merge) != 2 or "".join(merge) not in vocabulary:
            raise RefzooError(f"the merge {' '.join(merge)!r} does not fit the vocabulary; {BORROW}")
    try:
        model = BPE(vocabulary, cast(list[tuple[str, str]], merges), ignore_merges=pre.ignore_merges)
    except Exception as error:  # The library raises bare exceptions.
        raise RefzooError(f"a merge does not fit the vocabulary ({error}); {BORROW}") from None
    backend = tokenizers.Tokenizer(model)
    backend.pre_tokenizer = pre.build()
    backend.decoder = decoders.ByteLevel()
    if pre.nfc:
        backend.normalizer = normalizers.NFC()
    return backend


def sentencepiece_backend(
    vocabulary: dict[str, int], scores: dict[str, float], unknown: str | None, prefix: bool = True, nfkc: bool = False
) -> tokenizers.Tokenizer:
    """SentencePiece joins the neighbours whose union scores best, which ranks every split of a scored piece."""
    splits = [(piece[:cut], piece[cut:]) for piece in scores for cut in range(1, min(len(piece), 256))]
    merges = [(left, right) for left, right in splits if left in vocabulary and right in vocabulary]
    merges.sort(key=lambda pair: (-scores[pair[0] + pair[1]], vocabulary[pair[0] + pair[1]], vocabulary[pair[0]]))
    backend = tokenizers.Tokenizer(BPE(vocabulary, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True))

    before: list[normalizers.Normalizer] = []
    after: list[decoders.Decoder] = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    if nfkc:
        # The character map is not stored. SentencePiece's default one is NFKC, with line breaks and tabs as spaces.
        before += [normalizers.Nmt(), normalizers.NFKC()]
    if prefix:
        before.append(normalizers.Prepend("▁"))
        after.append(decoders.Strip(" ", 1, 0))
    backend.normalizer = normalizers.Sequence([*before, normalizers.Replace(" ", "▁")])
    backend.decoder = decoders.Sequence(after)
    return backend


class Vocabulary:
    """A GGUF's tokenizer keys, checked."""

    def __init__(self, metadata: Settings) -> None:
        self.metadata = metadata
        self.keys = metadata.under("tokenizer.ggml.")
        require("tokens" in self.keys and "model" in self.keys, f"there is no tokenizer in this file; {BORROW}")
        self.kind = self.keys.get("model", str)
        self.tokens = self.keys.texts("tokens")
        self.types = self.keys.get("token_type", list, [TokenType.NORMAL] * len(self.tokens))
        require(len(self.types) == len(self.tokens), "tokenizer.ggml.token_type and .tokens differ in length")

    def token(self, role: str) -> str | None:
        """The text of the token that `<role>_token_id` names."""
        index = self.keys.get(f"{role}_token_id", int, NO_TOKEN)
        if index < 0 or index == NO_TOKEN:
            return None
        require(index < len(self.tokens), f"tokenizer.ggml.{role}_token_id is past the vocabulary")
        return self.tokens[index]

    def backend(self) -> tokenizers.Tokenizer:
        if WHOLE_JSON in self.metadata:
            backend = parse_backend(self.metadata.get(WHOLE_JSON, str).encode())
            self._frame(backend, add_bos=False)
        elif self.kind == "gpt2":
            backend = self._byte_level()
        elif self.kind in ("llama", "bpe"):
            backend = self._sentencepiece()
        else:
            raise RefzooError(f"a tokenizer of the kind tokenizer.ggml.model = {self.kind} cannot be rebuilt; {BORROW}")
        backend.encode_special_tokens = self.kind == "bpe"
        return backend

    def _ids(self) -> dict[str, int]:
        """Leaves out the last rows, if they only pad the embedding."""
        used = len(self.tokens)
        while used and self.types[used - 1] == TokenType.UNUSED and self.tokens[used - 1].startswith("[PAD"):
            used -= 1
        return {text: index for index, text in enumerate(self.tokens[:used])}

    def _added(self) -> dict[str, bool]:
        """The tokens that are matched whole, and whether each is special."""
        typed = zip(self.tokens, self.types, strict=True)
        added = {text: token_type != TokenType.USER_DEFINED for text, token_type in typed if token_type in ADDED_TYPES}
        roles = [key.removesuffix("_token_id") for key in self.keys.values]
        return dict.fromkeys(llama_cpp_controls(set(self.tokens), roles), True) | added

    def _byte_level(self) -> tokenizers.Tokenizer:
        name = self.keys.get("pre", str, "")
        require(name, f"the file names no pre-tokenizer (tokenizer.ggml.pre), so its tokenizer is unknown; {BORROW}")
        require(name in PRE_TOKENIZERS, f"the pre-tokenizer tokenizer.ggml.pre = {name} is unknown; {BORROW}")
        self.keys.expect({"add_space_prefix": False})
        pre = PRE_TOKENIZERS[name]
        merges = [tuple(merge.split(" ")) for merge in self.keys.texts("merges", [])]
        backend = byte_level_backend(self._ids(), merges, pre)
        backend.normalizer = normalizers.NFC() if self.keys.get("normalizer.nfc", bool, pre.nfc) else None
        backend.add_tokens(
            [
                AddedToken(text, special=special, normalized=False, lstrip=pre.mask_takes_space and text == "<mask>")
                for text, special in self._added().items()
            ]
        )
        self._frame(backend, pre.add_bos)
        return backend

    def _sentencepiece(self) -> tokenizers.Tokenizer:
        is_speech = self.kind == "bpe"
        ids = self._ids()
        added = self._added()
        if is_speech:
            added |= {text: True for text in self.tokens if SPEECH_SPECIAL.fullmatch(text)}
        scores = self.keys.get("scores", list)
        sound = len(scores) == len(self.tokens) and all(type(score) in (int, float) for score in scores)
        require(sound, "tokenizer.ggml.scores needs one number for each token")
        scored = {
            text: scores[index]
            for text, index in ids.items()
            if self.types[index] == TokenType.NORMAL and text not in added
        }
        prefix = self.keys.get("add_space_prefix", bool, True)
        backend = sentencepiece_backend(ids, scored, self.token("unknown") or None, prefix, nfkc=is_speech)
        backend.add_tokens([AddedToken(text, special=special, normalized=False) for text, special in added.items()])
        self._frame(backend, add_bos=not is_speech)
        return backend

    def _frame(self, backend: tokenizers.Tokenizer, add_bos: bool) -> None:
        """Makes the backend put a BOS before a text and an EOS after it, where the keys ask for them."""
        wanted = {
            "bos": self.keys.get("add_bos_token", bool, add_bos),
            "eos": self.keys.get("add_eos_token", bool, False),
        }
        before, after = framing(backend)
        if wanted == {"bos": bool(before), "eos": bool(after)}:
            return
        ids = {role: backend.token_to_id(self.token(role) or "") for role in wanted}
        added = {role: [index] for role, index in ids.items() if wanted[role] and index is not None}
        frame(backend, added.get("bos", []), added.get("eos", []))
