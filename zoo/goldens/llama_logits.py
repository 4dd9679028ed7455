"""The logits that llama.cpp's tools save: `llama-results`, both ways, and `llama-debug --save-logits`."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from refzoo.loaders.atomic import replacing_file
from refzoo.loaders.gguf_writer import plain_entry, write_gguf
from refzoo.loaders.sources import Gguf
from refzoo.ops.errors import require

from .golden_file import Golden


def _check_tokens(tokens: list[int], golden: Golden) -> None:
    ours = golden.inputs.get("prompt_ids")
    cause = f"llama.cpp ran the tokens {tokens}, and the golden's are {ours}"
    require(
        tokens == ours,
        f"{cause}; give it the same prompt, or compare the GGUF itself, which runs on the golden's tokens",
    )


def read_results(file: Gguf, golden: Golden) -> dict[str, Tensor]:
    tokens = file.stored["tokens"].read().flatten().tolist()
    _check_tokens(tokens, golden)
    logits = file.stored["logits"].read()
    require(logits.numel() % len(tokens) == 0, "its logits are not a whole row for each token")
    return {"lm_head": logits.view(len(tokens), -1)}  # the data is token-major, whatever the declared shape says


def read_last_logits(path: Path, golden: Golden) -> dict[str, Tensor]:
    tokens = path.with_name(f"{path.stem}-tokens.bin")
    if tokens.exists():
        _check_tokens(np.fromfile(tokens, "<i4").tolist(), golden)
    return {"lm_head": torch.from_numpy(np.fromfile(path, "<f4"))}


def write_results(golden: Golden, path: Path, path_model: str) -> None:
    require("lm_head" in golden.stored, f"{golden.path}: it has no lm_head")
    logits, tokens = golden["lm_head"], torch.tensor(golden.inputs["prompt_ids"], dtype=torch.int32)
    tensors = {"tokens": plain_entry(tokens, "I32"), "logits": plain_entry(logits.view(logits.shape[::-1]))}
    with replacing_file(path) as file:
        write_gguf(file, golden.about["model"]["architecture"], {"path_model": path_model}, tensors)
