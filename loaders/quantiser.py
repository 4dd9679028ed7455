"""The K and I types, from llama.cpp's own quantiser.

It is given the backbone alone, as a language model in F32, so it need not know the head. Its blocks then take the
place of those tensors in the file that the model's own dialect writes.
"""

import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import gguf
import torch

from refzoo.models import ModelConfig, backbone_of
from refzoo.ops.errors import require

from . import quantiser_process
from .checkpoint import Export, Quantised
from .containers.atomic import scratch_folder
from .containers.gguf_reader import read_gguf
from .dialects.text import text_gguf
from .memory import human_size
from .progress import say
from .weights import dense_bytes, skeleton

K_KINDS = ("Q6_K", "Q5_K_M", "Q5_K_S", "Q4_K_M", "Q4_K_S", "Q3_K_L", "Q3_K_M", "Q3_K_S", "Q2_K")
I_KINDS = ("IQ4_NL", "IQ4_XS", "IQ3_M", "IQ3_S")
LLAMA_KINDS = K_KINDS + I_KINDS
ALIASES = {"Q5_K": "Q5_K_M", "Q4_K": "Q4_K_M", "Q3_K": "Q3_K_M"}  # as llama-quantize has them
NEED_IMPORTANCES = ("Q2_K_S", "IQ3_XS", "IQ3_XXS", "IQ2_M", "IQ2_S", "IQ2_XS", "IQ2_XXS", "IQ1_M", "IQ1_S")

BACKBONE_WEIGHTS = ("model.", "lm_head.")
LARGEST_SHARE = 0.25  # The quantised file takes at most this share of the F32 file's size.
SOURCE = "f32.gguf"
RESULT = "quantised.gguf"
LINES_KEPT = 3  # of the log, for an error


def require_room(config: ModelConfig, folder: Path) -> None:
    """The disk holds an F32 copy and the quantised file at once."""
    needed = dense_bytes(skeleton(config), torch.float32) * (1 + LARGEST_SHARE)
    free = shutil.disk_usage(folder).free
    cause = f"quantising needs {human_size(needed)} on the disk, most of it for an F32 copy"
    require(needed <= free, f"{cause}, and {human_size(free)} are free in {folder}; make room, or write q4_0 or q8_0")


@contextmanager
def quantised(export: Export[ModelConfig], folder: Path) -> Iterator[Export[ModelConfig]]:
    """Gives the export with its backbone in `export.kind`, and the rest in F32. Its files are kept in `folder`."""
    file_type = gguf.LlamaFileType[f"MOSTLY_{export.kind}"]
    config = backbone_of(export.config)
    assert config
    shapes = {name: shape for name, shape in export.shapes.items() if name.startswith(BACKBONE_WEIGHTS)}
    with scratch_folder(folder) as scratch:
        text_gguf.write(Export(config, shapes, export.tensor, "F32", export.tokenizer, {}), scratch / SOURCE)
        _run_llama_cpp(scratch, file_type)
        (scratch / SOURCE).unlink()
        with (scratch / RESULT).open("rb") as file:
            _, tensors = read_gguf(file, scratch / RESULT)
        yield replace(export, kind="F32", quantised=Quantised(file_type, tensors))


def _run_llama_cpp(scratch: Path, file_type: int) -> None:
    # -P keeps this folder off the path, where our `tokenizers` would hide the package of that name.
    command = [sys.executable, "-P", quantiser_process.__file__]
    command += [SOURCE, RESULT, str(int(file_type)), str(torch.get_num_threads())]
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
        "GGML_NO_BACKTRACE": "1",  # An abort would otherwise start a debugger.
    }
    say("Quantising with llama.cpp, which can take some minutes.")
    run = subprocess.run(command, cwd=scratch, env=environment, capture_output=True, text=True, errors="replace")
    failure = f"llama.cpp's quantiser failed with status {run.returncode}, and nothing was written"
    require(run.returncode == 0, "\n  ".join([failure, *run.stderr.splitlines()[-LINES_KEPT:]]))
