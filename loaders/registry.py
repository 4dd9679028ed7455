"""The architectures, one line each, and opening a source as one of them."""

from dataclasses import dataclass
from typing import Any, Literal

from torch import nn

from refzoo.models import CohereAsr, Decision2, Llama, Qwen3
from refzoo.ops.errors import RefzooError, blame, require

from . import tokenizer, tokenizer_gguf
from .checkpoint import Checkpoint, Dialect
from .dialects import cohere_folder, cohere_gguf, decision_gguf, decision_package, text_folder, text_gguf
from .dialects.refusals import ADAPTER, refuse_model_type
from .folders import Folder
from .sources import Gguf

Task = Literal["text", "decision", "speech"]


@dataclass(frozen=True)
class Architecture:
    module: type[nn.Module]
    task: Task
    folder: Dialect
    gguf: Dialect
    tied: tuple[str, str] | None = None  # the head and the embedding, where a config can make them one


# By the config's `model_type`. The first dialect that recognises a file reads it, and the
# publisher's Decision GGUF calls itself "qwen3", so Decision stands first.
_TEXT_TIE = ("lm_head.weight", "model.embed_tokens.weight")
_SPEECH_TIE = ("proj_out.weight", "model.decoder.embed_tokens.weight")
ARCHITECTURES = {
    "decision2": Architecture(Decision2, "decision", decision_package, decision_gguf),
    "qwen3": Architecture(Qwen3, "text", text_folder, text_gguf, _TEXT_TIE),
    "llama": Architecture(Llama, "text", text_folder, text_gguf, _TEXT_TIE),
    "cohere_asr": Architecture(CohereAsr, "speech", cohere_folder, cohere_gguf, _SPEECH_TIE),
}


def architecture_of(config: Any) -> Architecture:
    return ARCHITECTURES[config.model_type]


def read_checkpoint(container: Gguf | Folder) -> Checkpoint:
    name = _declared_type(container)
    for architecture in ARCHITECTURES.values():
        dialect = architecture.gguf if isinstance(container, Gguf) else architecture.folder
        if dialect.recognise(container):
            with blame(container):
                return dialect.read(container)
    raise RefzooError(f"{container}: {refuse_model_type(name)}")


def _declared_type(container: Gguf | Folder) -> str:
    if isinstance(container, Gguf):
        require(str(container.metadata.get("general.type")) != "adapter", f"{container}: {ADAPTER}")
        return container.architecture
    is_whole = "config.json" in container and not container.glob("adapter_model.*")
    require(is_whole or "adapter_config.json" not in container, f"{container}: adapter_config.json: {ADAPTER}")
    require("config.json" in container, f"{container}: there is no config.json and no GGUF here; give a model's folder")
    with container.settings("config.json") as settings:
        advice = "use the original weights, or a GGUF"
        require(
            "quantization_config" not in settings, f"quantization_config (AWQ, GPTQ, FP8, …) is not supported; {advice}"
        )
        return settings.get("model_type", str, "")


def read_tokenizer(container: Gguf | Folder) -> tokenizer.Tokenizer:
    if isinstance(container, Gguf):
        return tokenizer_gguf.read_tokenizer(container)
    return tokenizer.read_tokenizer(container)
