"""The token that is appended to a text so that an embedder can read the text's vector there."""

import re
import warnings
from collections.abc import Mapping
from pathlib import PurePath

from .tokenizer import Tokenizer, frame, framing

END_OF_TEXT = "<|endoftext|>"
END_OF_TURN = "<|im_end|>"  # This is the tokenizer's `eos_token`, which faulty converters append in its place.


def is_qwen3_embedding(path: PurePath, metadata: Mapping[str, object]) -> bool:
    """Only a name tells this model from those that are trained on another end token, such as F2LLM."""
    names = [path.name, *(metadata.get(key) for key in ("name", "basename", "base_model.0.name"))]
    return any(re.search(r"qwen3[-_ ]?embed", str(name), re.IGNORECASE) for name in names)


def fix_end_token(tokenizer: Tokenizer, replaces: bool = False) -> None:
    """Makes a tokenizer that appends no end token append one, and says so. With `replaces`, a wrong one goes too."""
    backend = tokenizer.backend
    before, after = framing(backend)
    appended = [backend.id_to_token(token) for token in after]
    end = END_OF_TEXT if backend.token_to_id(END_OF_TEXT) is not None else tokenizer.named.get("eos_token")
    is_faulty = not appended or (replaces and appended == [END_OF_TURN])
    if not end or not is_faulty or appended == [end]:
        return
    fault = f"appends {END_OF_TURN}" if appended else "appends no end token"
    cause = f"{tokenizer.origin}: the tokenizer {fault}, a known fault that gives poor vectors"
    warnings.warn(f"{cause}; refzoo appends {end}, and so does a copy that it saves", stacklevel=2)
    frame(backend, before, [tokenizer.token_id(end)])
