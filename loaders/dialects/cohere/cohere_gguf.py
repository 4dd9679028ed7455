"""Cohere Transcribe as transcribe.cpp stores it."""

import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from refzoo.loaders.checkpoint import Checkpoint, Export, Weights
from refzoo.loaders.containers.gguf_writer import plain_entry
from refzoo.loaders.containers.sources import Gguf
from refzoo.loaders.dialects.gguf_model import descriptive_metadata, entries, write_model
from refzoo.loaders.tokenizers.tokenizer_gguf import tokenizer_metadata
from refzoo.models import CohereAsrConfig, ConformerConfig
from refzoo.models.cohere_asr import LANGUAGES
from refzoo.models.conformer import SUBSAMPLING
from refzoo.ops.errors import RefzooError, blame, require
from refzoo.ops.feed_forward import ACTIVATIONS
from refzoo.ops.log_mel import FFT_SIZE, HOP, PRE_EMPHASIS, SAMPLE_RATE, WINDOW, mel_filterbank

from .cohere_names import NO_ENCODER, TRANSCRIBE_CPP

ENCODER_SIZES = {
    "hidden_size": "encoder.d_model",
    "intermediate_size": "encoder.d_ff",
    "num_hidden_layers": "encoder.n_layers",
    "num_attention_heads": "encoder.n_heads",
    "conv_kernel_size": "encoder.conv_kernel",
    "subsampling_conv_channels": "encoder.subsampling_channels",
}
DECODER_SIZES = {
    "hidden_size": "decoder.hidden_size",
    "intermediate_size": "decoder.inner_size",
    "num_hidden_layers": "decoder.n_layers",
    "num_attention_heads": "decoder.n_heads",
    "max_position_embeddings": "decoder.max_seq_len",
}
FIXED = {"encoder.subsampling_factor": SUBSAMPLING, "encoder.use_bias": True, "head.tied_weights": True}
FRONT_END = {
    "type": "mel",
    "window": "hann",
    "normalize": "per_feature",
    "pad_mode": "constant",
    "sample_rate": SAMPLE_RATE,
    "n_fft": FFT_SIZE,
    "win_length": WINDOW,
    "hop_length": HOP,
    "pre_emphasis": PRE_EMPHASIS,
    "f_min": 0.0,
    "f_max": SAMPLE_RATE / 2,
}
RECOMPUTED = ("frontend.mel_filterbank", "frontend.window")


def recognise(file: Gguf) -> bool:
    return file.architecture == "cohere_asr"


def read(file: Gguf) -> Checkpoint:
    with blame(file):
        keys = file.settings("stt.cohere.")
        front_end = file.settings("stt.frontend.")
        keys.expect(FIXED | {"decoder.activation": tuple(ACTIVATIONS)})
        front_end.expect(FRONT_END)
        embedding = file.stored.get("dec.embed.token.weight")
        if not (embedding and embedding.numel and embedding.shape):
            raise RefzooError("the tensor dec.embed.token.weight is missing")
        encoder = keys.sizes(ENCODER_SIZES)
        config = CohereAsrConfig(
            **keys.sizes(DECODER_SIZES),
            vocab_size=embedding.shape[0],
            hidden_act=keys.get("decoder.activation", str, "relu"),
            encoder=ConformerConfig(**encoder, num_mel_bins=front_end.size("num_mels", 128)),
            dither=file.settings("refzoo.").number("dither", CohereAsrConfig.dither, above=-1e-30),
            languages=tuple(file.settings("general.").texts("languages", list(LANGUAGES))),
        )
        # The dither here is transcribe.cpp's own, not the model's. The other three cannot change a greedy result.
        front_end.refuse_unread(harmless=("dither",))
        keys.refuse_unread(harmless=("head.log_softmax", "encoder.pos_emb_max_len", "decoder_start_token_id"))
        used = {name: tensor for name, tensor in file.stored.items() if name not in RECOMPUTED}
        weights = Weights(used, TRANSCRIBE_CPP.row)
        return Checkpoint(file, config, lambda: weights, descriptive_metadata(file))


def write(export: Export[CohereAsrConfig], path: Path) -> None:
    config = export.config
    if not config.encoder:
        raise RefzooError(NO_ENCODER)
    mels = config.encoder.num_mel_bins
    cause = "the head (proj_out.weight) differs from the embedding, and transcribe.cpp's GGUF has no place for it"
    require(config.tie_word_embeddings, f"{cause}; save a folder instead")
    if mels != 128:
        warnings.warn("transcribe.cpp needs 128 mel bins, so only refzoo will load this file", stacklevel=2)
    keys: dict[str, Any] = {
        **{theirs: getattr(config.encoder, ours) for ours, theirs in ENCODER_SIZES.items()},
        **{theirs: getattr(config, ours) for ours, theirs in DECODER_SIZES.items()},
        **FIXED,
        "encoder.pos_emb_max_len": 5000,
        "decoder.activation": config.hidden_act,
        "decoder_start_token_id": export.tokenizer.token_id("▁"),
        "head.log_softmax": True,
    }
    metadata = {
        "general.languages": list(config.languages),
        "stt.variant": export.other_keys.values.get("stt.variant", "cohere-transcribe-03-2026"),
        **{f"stt.cohere.{key}": value for key, value in keys.items()},
        **{f"stt.frontend.{key}": value for key, value in (FRONT_END | {"num_mels": mels, "dither": 0.0}).items()},
        "refzoo.dither": float(config.dither),
        **tokenizer_metadata(export.tokenizer, config.vocab_size, "bpe"),
    }
    shapes = {name: shape for name, shape in export.shapes.items() if shape}  # A batch norm's counter is left out.
    tensors = {
        "frontend.mel_filterbank": plain_entry(mel_filterbank(mels)),
        "frontend.window": plain_entry(torch.hann_window(WINDOW, periodic=False)),
        **entries(replace(export, shapes=shapes), TRANSCRIBE_CPP, lambda name: _kind(name, shapes[name], export.kind)),
    }
    write_model(export, path, "cohere_asr", metadata, tensors)


def _kind(name: str, shape: tuple[int, ...], wanted: str) -> str:
    """transcribe.cpp reads tables and convolution kernels only as F32 or F16."""
    if "pointwise_conv" in name and wanted not in ("F32", "BF16"):
        return "F16"
    return "F32" if len(shape) > 2 or name.endswith(("bias_u", "bias_v", "pos_emb.weight")) else wanted
