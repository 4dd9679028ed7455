"""What refzoo knows of and does not run, each with what would work instead."""

from collections.abc import Iterable

from refzoo.ops.errors import RefzooError

NO_ENCODER = "a model loaded with encoder=False cannot be saved"


def refuse_model_type(name: str, families: Iterable[str]) -> RefzooError:
    """`name` is a `model_type` or a `general.architecture`."""
    plain = name.lower().replace("_", "").replace(".", "")
    if plain == "cohereasrv2":
        reason = "Cohere Transcribe 2.0 is another network; use CohereLabs/cohere-transcribe-03-2026"
    elif plain == "cohere-transcribe":
        reason = "this is CrispASR's GGUF dialect; use transcribe.cpp's (handy-computer/cohere-transcribe-03-2026-gguf)"
    else:
        supported = f"refzoo runs {', '.join(families)}, its heads on those backbones, and Cohere Transcribe"
        reason = f"{supported}. `inspect` and load_state_dict(…, names='file') read any file"
    return RefzooError(f"the architecture {name or '(none given)'} is not supported: {reason}")
