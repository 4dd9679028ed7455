"""Readable PyTorch reference modules for Qwen3, Llama, Decision 2.0 and Cohere Transcribe."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from . import plots
    from .decision.answering import DecisionModel
    from .decoding import Sampling, generate_tokens
    from .goldens.comparison import assert_matches, compare
    from .goldens.exports import export_golden
    from .goldens.golden_file import golden
    from .goldens.vectors import op_vectors
    from .hooks import capture, patch
    from .inspection import inspect
    from .loading import load, load_config, load_state_dict, load_tokenizer
    from .ops.errors import RefzooError
    from .speech.audio import read_audio
    from .speech.transcribing import SpeechModel
    from .speech.transcript import Transcript
    from .steps import CachedStep
    from .text.language import Generation, LanguageModel
    from .tiny_models import tiny
    from .training.calibration import calibrate
    from .training.evaluation import drift, evaluate
    from .training.finetuning import finetune
    from .training.losses import decision_loss, next_token_loss
    from .training.tasks import training_task

__version__ = "0.1.0"
__all__ = [
    "CachedStep",
    "DecisionModel",
    "Generation",
    "LanguageModel",
    "RefzooError",
    "Sampling",
    "SpeechModel",
    "Transcript",
    "assert_matches",
    "calibrate",
    "capture",
    "compare",
    "decision_loss",
    "drift",
    "evaluate",
    "export_golden",
    "finetune",
    "generate_tokens",
    "golden",
    "inspect",
    "load",
    "load_config",
    "load_state_dict",
    "load_tokenizer",
    "next_token_loss",
    "op_vectors",
    "patch",
    "plots",
    "read_audio",
    "tiny",
    "training_task",
]

# Each name is imported on first use, so that `refzoo --help` does not wait for torch.
_HOMES = {
    "speech.audio": ("read_audio",),
    "decision.answering": ("DecisionModel",),
    "decoding": ("Sampling", "generate_tokens"),
    "goldens.comparison": ("assert_matches", "compare"),
    "goldens.exports": ("export_golden",),
    "goldens.golden_file": ("golden",),
    "goldens.vectors": ("op_vectors",),
    "hooks": ("capture", "patch"),
    "inspection": ("inspect",),
    "text.language": ("Generation", "LanguageModel"),
    "loading": ("load", "load_config", "load_state_dict", "load_tokenizer"),
    "ops.errors": ("RefzooError",),
    "speech.transcribing": ("SpeechModel",),
    "steps": ("CachedStep",),
    "tiny_models": ("tiny",),
    "training.calibration": ("calibrate",),
    "training.evaluation": ("drift", "evaluate"),
    "training.finetuning": ("finetune",),
    "training.losses": ("decision_loss", "next_token_loss"),
    "training.tasks": ("training_task",),
    "speech.transcript": ("Transcript",),
}


def __getattr__(name: str) -> Any:
    if name in ("models", "ops", "plots"):
        return import_module(f".{name}", __name__)
    for home, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f".{home}", __name__), name)
    raise AttributeError(f"module 'refzoo' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "models", "ops"]
