"""Tokenizers for the tiny models: byte-level BPE with a chat template for text, and SentencePiece for speech."""

import re
import string
from collections.abc import Iterable

from tokenizers import AddedToken, pre_tokenizers

from refzoo.loaders.tokenizers.tokenizer import Tokenizer, frame
from refzoo.loaders.tokenizers.tokenizer_gguf import PRE_TOKENIZERS, byte_level_backend, sentencepiece_backend
from refzoo.models.cohere_asr import LANGUAGES
from refzoo.models.reranker import ANSWERS

from .decision.questions import OPTION, PREFIX, SUFFIX

COMMON_WORDS = "the of and to in is it you that was for on are with as be at this have from or by not what can"
BPE_SPACE = "Ġ"
SENTENCEPIECE_SPACE = "▁"
CONTROLS = "startoftranscript pnc nopnc startofcontext itn noitn timestamp notimestamp diarize nodiarize emo:undefined"
CHAT_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def prefixes(words: Iterable[str]) -> list[str]:
    """The pieces by which each word can be merged a letter at a time, the shortest first."""
    pieces = {word[:end] for word in words for end in range(2, len(word) + 1)}
    return sorted(pieces, key=lambda piece: (len(piece), piece))


def tiny_text_tokenizer(more_words: Iterable[str] = ()) -> Tokenizer:
    """The fixed words of a chat's prompt and of a question's are single tokens, which keeps those prompts short."""
    prompt_words = re.findall(r" ?[A-Za-z]+", f"{PREFIX}{OPTION}{SUFFIX}\ndescription\nkey\nuser\nassistant")
    words = [word.replace(" ", BPE_SPACE) for word in prompt_words]
    words += [BPE_SPACE + word for word in COMMON_WORDS.split()]
    return _with_merges([(piece[:-1], piece[-1]) for piece in prefixes([*words, *more_words])])


def trained_tokenizer(more_words: Iterable[str]) -> Tokenizer:
    """As in a published tokenizer, the merges make each token of its own text. tiktoken relies on that."""
    words = [list(word) for word in (*more_words, *(BPE_SPACE + word for word in COMMON_WORDS.split()))]
    merges = []
    for word in words:
        while len(word) > 1:
            first, second = word[:2]
            merges.append((first, second))
            for pieces in words:
                for place in range(len(pieces) - 1):
                    if pieces[place : place + 2] == [first, second]:
                        pieces[place : place + 2] = [first + second]
    return _with_merges(merges)


def _with_merges(merges: list[tuple[str, str]]) -> Tokenizer:
    pieces = sorted(pre_tokenizers.ByteLevel.alphabet()) + [first + second for first, second in merges]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    backend = byte_level_backend(vocabulary, merges, PRE_TOKENIZERS["qwen2"])
    backend.add_special_tokens(["<|endoftext|>", "<|im_start|>", "<|im_end|>"])
    named = {"eos_token": "<|im_end|>", "pad_token": "<|endoftext|>"}
    tokenizer = Tokenizer(backend, named=named, chat_template=CHAT_TEMPLATE)
    tokenizer.end_ids = tuple(map(tokenizer.token_id, named.values()))
    return tokenizer


def tiny_embedding_tokenizer() -> Tokenizer:
    tokenizer = tiny_text_tokenizer()
    frame(tokenizer.backend, before=[], after=[tokenizer.token_id("<|endoftext|>")])
    return tokenizer


def tiny_rerank_tokenizer() -> Tokenizer:
    return tiny_text_tokenizer(ANSWERS)


def tiny_speech_tokenizer() -> Tokenizer:
    controls = ["<unk>", "<|nospeech|>", "<pad>", "<|endoftext|>"]
    controls += [f"<|{name}|>" for name in (*CONTROLS.split(), *LANGUAGES)]
    single_bytes = [f"<0x{byte:02X}>" for byte in range(256)]
    merged = prefixes(SENTENCEPIECE_SPACE + word for word in COMMON_WORDS.split())
    pieces = [*merged, SENTENCEPIECE_SPACE, *".,'?!", *string.ascii_letters]
    vocabulary = {piece: index for index, piece in enumerate(controls + single_bytes + pieces)}
    scores: dict[str, float] = {piece: -rank for rank, piece in enumerate(pieces)}

    backend = sentencepiece_backend(vocabulary, scores, "<unk>", nfkc=True)
    backend.add_tokens([AddedToken(piece, special=True, normalized=False) for piece in controls])
    backend.encode_special_tokens = True
    named = {
        "bos_token": "<|startoftranscript|>",
        "eos_token": "<|endoftext|>",
        "pad_token": "<pad>",
        "unk_token": "<unk>",
    }
    return Tokenizer(backend, named=named, end_ids=(vocabulary["<|endoftext|>"],))
