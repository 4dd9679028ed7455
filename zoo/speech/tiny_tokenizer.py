"""A small SentencePiece tokenizer with the control tokens of the prompt, for the tiny speech model."""

import string

from tokenizers import AddedToken

from refzoo.loaders.tokenizers.tokenizer import Tokenizer
from refzoo.loaders.tokenizers.tokenizer_gguf import sentencepiece_backend
from refzoo.models.cohere_asr import LANGUAGES

from ..text.tiny_tokenizer import COMMON_WORDS, prefixes

CONTROLS = "startoftranscript pnc nopnc startofcontext itn noitn timestamp notimestamp diarize nodiarize emo:undefined"
SPACE = "▁"  # as SentencePiece spells it


def tiny_speech_tokenizer() -> Tokenizer:
    controls = ["<unk>", "<|nospeech|>", "<pad>", "<|endoftext|>"]
    controls += [f"<|{name}|>" for name in (*CONTROLS.split(), *LANGUAGES)]
    single_bytes = [f"<0x{byte:02X}>" for byte in range(256)]
    merged = prefixes(SPACE + word for word in COMMON_WORDS.split())
    pieces = [*merged, SPACE, *".,'?!", *string.ascii_letters]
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
