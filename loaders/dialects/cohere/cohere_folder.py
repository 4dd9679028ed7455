"""Cohere Transcribe in a folder. Reads the published layout and transformers'; writes transformers'."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from refzoo.loaders.checkpoint import Checkpoint, Export, Weights
from refzoo.loaders.containers.folders import Folder
from refzoo.loaders.containers.json_files import write_json
from refzoo.loaders.containers.settings import Settings
from refzoo.loaders.dialects.folder_writer import own_section, read_own_metadata, stored_dtype, write_weights
from refzoo.loaders.tables import Row
from refzoo.loaders.tokenizers.tokenizer_folder import token_id_settings, write_tokenizer
from refzoo.models import CohereAsrConfig, ConformerConfig
from refzoo.models.cohere_asr import LANGUAGES
from refzoo.models.conformer import SUBSAMPLING
from refzoo.ops.errors import RefzooError
from refzoo.ops.feed_forward import ACTIVATIONS
from refzoo.ops.log_mel import FFT_SIZE, HOP, PRE_EMPHASIS, SAMPLE_RATE, WINDOW

from .cohere_names import HUB, NO_ENCODER

DECODER_SIZES = {
    "hidden_size": "hidden_size",
    "intermediate_size": "inner_size",
    "num_hidden_layers": "num_layers",
    "num_attention_heads": "num_attention_heads",
    "max_position_embeddings": "max_sequence_length",
}
ENCODER_SIZES = {
    "hidden_size": "d_model",
    "num_hidden_layers": "n_layers",
    "num_attention_heads": "n_heads",
    "conv_kernel_size": "conv_kernel_size",
    "subsampling_conv_channels": "subsampling_conv_channels",
    "num_mel_bins": "feat_in",
}
# The settings that we implement one value of.
PUBLISHED_ENCODER = {
    "att_context_size": [-1, -1],
    "causal_downsampling": False,
    "conv_context_size": None,
    "conv_norm_type": "batch_norm",
    "feat_out": -1,
    "reduction": None,
    "reduction_factor": 1,
    "self_attention_model": "rel_pos",
    "subsampling": "dw_striding",
    "subsampling_factor": SUBSAMPLING,
    "untie_biases": True,
    "xscaling": False,
}
FLAT_ENCODER = {
    "attention_bias": True,
    "convolution_bias": True,
    "hidden_act": "silu",
    "scale_input": False,
    "subsampler_hidden_act": "relu",
    "subsampling_conv_kernel_size": 3,
    "subsampling_conv_stride": 2,
    "subsampling_factor": SUBSAMPLING,
}
DROPOUTS = ("dropout", "dropout_positions", "layerdrop", "activation_dropout", "attention_dropout")
CHUNKING = {"max_audio_clip_s": 35, "overlap_chunk_second": 5}
EXTRACTOR = CHUNKING | {
    "sampling_rate": SAMPLE_RATE,
    "n_fft": FFT_SIZE,
    "hop_length": HOP,
    "win_length": WINDOW,
    "preemphasis": PRE_EMPHASIS,
    "min_energy_window_samples": 1600,
    "padding_value": 0,
}
FRONT_END = EXTRACTOR | {
    "sample_rate": SAMPLE_RATE,
    "n_window_size": WINDOW,
    "n_window_stride": HOP,
    "window_size": WINDOW / SAMPLE_RATE,
    "window_stride": HOP / SAMPLE_RATE,
    "window": "hann",
    "normalize": "per_feature",
    "preemph": PRE_EMPHASIS,
    "log": True,
    "frame_splicing": 1,
}


def recognise(folder: Folder) -> bool:
    with folder.settings("config.json") as settings:
        return settings.raw("model_type", "") == "cohere_asr"


def read(folder: Folder) -> Checkpoint:
    with folder.settings("config.json") as settings:
        settings.expect(CHUNKING | {"sample_rate": SAMPLE_RATE})
        config = _read_flat(settings) if "encoder_config" in settings else _read_published(settings)
        config = replace(config, languages=tuple(settings.texts("supported_languages", list(LANGUAGES))))
        config = _with_front_end(config, settings.section("preprocessor"))
        metadata = read_own_metadata(settings)
    with folder.settings("preprocessor_config.json", optional=True) as settings:
        config = _with_front_end(config, settings)
    with folder.settings("processor_config.json", optional=True) as settings:
        config = _with_front_end(config, settings.section("feature_extractor"))

    def weights() -> Weights:
        # The stored filterbank and window are rounded to BF16. Like transformers, we compute both afresh.
        stored = {name: tensor for name, tensor in folder.tensors().items() if "preprocessor.featurizer." not in name}
        if "model.decoder.norm.weight" in stored:  # transformers saved it with save_original_format=False.
            return Weights(stored, Row)
        if _prefixed("model.decoder.norm.weight") in stored:
            return Weights(stored, lambda name: Row(_prefixed(name)))
        return Weights(stored, HUB.row)

    return Checkpoint(folder, config, weights, metadata, ties_equal_copies=True)


def _prefixed(name: str) -> str:
    """The published name, with the prefix that transformers gives it when it saves."""
    published = HUB.row(name).name
    return f"model.{published}" if name.startswith("model.") else published


def _read_published(settings: Settings) -> CohereAsrConfig:
    encoder = settings.section("encoder")
    outer = settings.section("transf_decoder")
    decoder = outer.section("config_dict")
    encoder.expect(PUBLISHED_ENCODER)
    outer.expect({"pre_ln_final_layer_norm": True})
    decoder.expect({"pre_ln": True, "num_token_types": 0, "hidden_act": tuple(ACTIVATIONS)})
    settings.section("transf_encoder").expect({"num_layers": 0})
    settings.section("head").expect({"num_layers": 1})
    sizes = encoder.sizes(ENCODER_SIZES)
    inner = int(sizes["hidden_size"] * encoder.number("ff_expansion_factor"))
    return CohereAsrConfig(
        **decoder.sizes(DECODER_SIZES),
        vocab_size=settings.size("vocab_size", settings.section("head").size("num_classes", 16_384)),
        hidden_act=decoder.get("hidden_act", str, "relu"),
        tie_word_embeddings=False,
        encoder=ConformerConfig(**sizes, intermediate_size=inner),
    )


def _read_flat(settings: Settings) -> CohereAsrConfig:
    encoder = settings.section("encoder_config")
    conformer = ConformerConfig(**{key: encoder.size(key, value) for key, value in vars(ConformerConfig()).items()})
    encoder.expect(FLAT_ENCODER | {"num_key_value_heads": conformer.num_attention_heads})
    sizes: dict[str, Any] = {
        key: settings.size(key, getattr(CohereAsrConfig, key)) for key in (*DECODER_SIZES, "vocab_size")
    }
    heads = sizes["num_attention_heads"]
    settings.expect({"num_key_value_heads": heads, "head_dim": sizes["hidden_size"] // heads})
    settings.expect({"attention_bias": True, "hidden_act": tuple(ACTIVATIONS)})
    return CohereAsrConfig(
        **sizes,
        hidden_act=settings.get("hidden_act", str, "relu"),
        tie_word_embeddings=settings.get("tie_word_embeddings", bool, False),
        encoder=conformer,
    )


def _with_front_end(config: CohereAsrConfig, settings: Settings) -> CohereAsrConfig:
    assert config.encoder
    settings.expect(FRONT_END | dict.fromkeys(("features", "feature_size"), config.encoder.num_mel_bins))
    return replace(config, dither=settings.number("dither", config.dither, above=-1e-30))


def write(export: Export[CohereAsrConfig], root: Path) -> None:
    config = export.config
    if not config.encoder:
        raise RefzooError(NO_ENCODER)
    ids = token_id_settings(export.tokenizer) | {"decoder_start_token_id": export.tokenizer.token_id("▁")}
    no_dropout = dict.fromkeys(DROPOUTS, 0.0)
    keys: dict[str, Any] = {
        "architectures": ["CohereAsrForConditionalGeneration"],
        "model_type": "cohere_asr",
        **{key: getattr(config, key) for key in (*DECODER_SIZES, "vocab_size", "hidden_act")},
        "tie_word_embeddings": False,  # The head is stored as a copy, as in the published file.
        "encoder_config": {"model_type": "parakeet_encoder"} | vars(config.encoder) | FLAT_ENCODER | no_dropout,
        "supported_languages": config.languages,
        "dtype": stored_dtype(export),
    }
    write_json(root / "config.json", keys | ids | own_section(export))
    write_json(root / "generation_config.json", ids)
    extractor = {"feature_extractor_type": "CohereAsrFeatureExtractor", "processor_class": "CohereAsrProcessor"}
    front_end = EXTRACTOR | {"feature_size": config.encoder.num_mel_bins, "dither": config.dither}
    write_json(root / "preprocessor_config.json", extractor | front_end)
    shapes = export.shapes | {"proj_out.weight": (config.vocab_size, config.hidden_size)}
    write_weights(replace(export, shapes=shapes), root / "model.safetensors", shapes, _prefixed)
    write_tokenizer(export.tokenizer, root)
