"""The token that is appended to a text so that an embedder can read the text's vector there."""

import warnings

from .tokenizer import Tokenizer, frame, framing

END_OF_TEXT = "<|endoftext|>"
END_OF_TURN = "<|im_end|>"  # This is the tokenizer's `eos_token`, which faulty converters append in its place.


def mend_end_token(tokenizer: Tokenizer) -> None:
    """Where the tokenizer appends no end token or the wrong one, makes it append the right one, and says so."""
    backend = tokenizer.backend
    before, after = framing(backend)
    appended = [backend.id_to_token(token) for token in after]
    end = END_OF_TEXT if backend.token_to_id(END_OF_TEXT) is not None else tokenizer.named.get("eos_token")
    if not end or appended not in ([], [END_OF_TURN]) or appended == [end]:
        return
    fault = f"appends {END_OF_TURN}" if appended else "appends no end token"
    cause = f"{tokenizer.origin}: the tokenizer {fault}, a known fault that gives poor vectors"
    warnings.warn(f"{cause}; refzoo appends {end}, and so does a copy that it saves", stacklevel=2)
    frame(backend, before, [tokenizer.token_id(end)])
