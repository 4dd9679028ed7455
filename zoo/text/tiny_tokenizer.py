"""A small byte-level tokenizer with a chat template, for the tiny models that read text."""

import re
from collections.abc import Iterable

from tokenizers import pre_tokenizers

from refzoo.loaders.tokenizers.tokenizer import Tokenizer, frame
from refzoo.loaders.tokenizers.tokenizer_gguf import PRE_TOKENIZERS, byte_level_backend
from refzoo.models.reranker import ANSWERS

from ..decision.questions import OPTION, PREFIX, SUFFIX

COMMON_WORDS = "the of and to in is it you that was for on are with as be at this have from or by not what can"
SPACE = "Ġ"  # as a byte-level vocabulary spells it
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
    words = [word.replace(" ", SPACE) for word in prompt_words]
    words += [SPACE + word for word in COMMON_WORDS.split()]
    merged = prefixes([*words, *more_words])
    pieces = sorted(pre_tokenizers.ByteLevel.alphabet()) + merged
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    merges = [(piece[:-1], piece[-1]) for piece in merged]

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
