"""The logits that llama.cpp's tools save: `llama-results`, both ways, and `llama-debug --save-logits`."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from refzoo.goldens.record.stored_golden import Golden
from refzoo.loaders.containers.atomic import replacing_file
from refzoo.loaders.containers.gguf_writer import plain_entry, write_gguf
from refzoo.loaders.containers.sources import Gguf, open_source
from refzoo.loaders.containers.user_paths import require_replaceable
from refzoo.ops.errors import RefzooError, require

LOGITS_PATH = "lm_head"
RESULTS_TENSORS = {"tokens", "logits"}


def _prompt_ids(golden: Golden) -> list[int]:
    decoding = golden.about.inputs.decoding
    if decoding is None:
        cause = f"llama.cpp's saved logits cannot be compared with a {golden.about.task} golden"
        raise RefzooError(f"{cause}; compare the GGUF itself")
    return decoding.prompt_ids


def _check_tokens(tokens: list[int], golden: Golden) -> None:
    ours = _prompt_ids(golden)
    cause = f"llama.cpp ran the tokens {tokens}, and the golden's are {ours}"
    advice = "give it the same prompt, or compare the GGUF itself, which runs on the golden's tokens"
    require(tokens == ours, f"{cause}; {advice}")


def read_results(file: Gguf, golden: Golden) -> dict[str, Tensor]:
    tokens = file.stored["tokens"].read().flatten().tolist()
    _check_tokens(tokens, golden)
    logits = file.stored["logits"].read()
    require(logits.numel() % len(tokens) == 0, "its logits are not a whole row for each token")
    # The data is token-major, whatever the declared shape says.
    return {LOGITS_PATH: logits.view(len(tokens), logits.numel() // len(tokens))}


def read_last_logits(path: Path, golden: Golden) -> dict[str, Tensor]:
    tokens = path.with_name(f"{path.stem}-tokens.bin")
    if tokens.exists():
        _check_tokens(np.fromfile(tokens, "<i4").tolist(), golden)
    return {LOGITS_PATH: torch.from_numpy(np.fromfile(path, "<f4"))}


def write_results(golden: Golden, path: Path, path_model: str) -> None:
    require(LOGITS_PATH in golden.stored, f"{golden.path}: it has no {LOGITS_PATH}")
    require_replaceable(path, "a file of llama-results", _is_results)
    logits = golden[LOGITS_PATH]
    tokens = torch.tensor(_prompt_ids(golden), dtype=torch.int32)
    tensors = {"tokens": plain_entry(tokens, "I32"), "logits": plain_entry(logits.view(logits.shape[::-1]))}
    with replacing_file(path) as file:
        write_gguf(file, golden.about.model.architecture, {"path_model": path_model}, tensors)


def _is_results(path: Path) -> bool:
    container = open_source(path, headers_only=True)
    return isinstance(container, Gguf) and container.stored.keys() == RESULTS_TENSORS
