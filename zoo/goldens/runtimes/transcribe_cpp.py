"""transcribe.cpp's dump folders, both ways."""

import math
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from refzoo.goldens.candidates.shapes import overlap
from refzoo.goldens.diagnose.mistakes.mistake import planted
from refzoo.goldens.diagnose.mistakes.speech import NO_DITHER, NO_MASKS, ROUNDED_FILTERBANK
from refzoo.goldens.record.arithmetic import GGML
from refzoo.goldens.record.computing import computing
from refzoo.goldens.record.products import ggml_product
from refzoo.goldens.record.runs import Run
from refzoo.goldens.record.stored_golden import Golden
from refzoo.loaders.containers.atomic import replacing_folder
from refzoo.loaders.containers.folders import Folder
from refzoo.loaders.containers.json_files import read_json, write_json
from refzoo.loaders.containers.sources import open_source
from refzoo.loaders.containers.user_paths import folder_destination, require_replaceable
from refzoo.loaders.tables import Table
from refzoo.model import AnyModel
from refzoo.models import CohereAsrConfig
from refzoo.ops.errors import RefzooError, require

OUR_PATHS = Table(
    {
        "enc.mel.in": "front_end",
        "enc.pre_encode.out": "model.encoder.subsampling",
        "enc.pos_emb": "model.encoder.encode_positions",
        "enc.block.{}.out": "model.encoder.layers.{}",
        "enc.final": "model.encoder",
        "enc_dec_proj.out": "model.decoder.proj",
        "dec.token_emb": "model.decoder.embed_tokens",
        "dec.pos_emb": "model.decoder.pos_emb",
        "dec.embed_norm": "model.decoder.embedding_layernorm",
        "dec.block.{}.out": "model.decoder.layers.{}",
        "dec.out_before_head": "model.decoder.norm",
        "dec.logits_raw": "proj_out",
    }
)
TRANSPOSED = "enc.mel.in"  # Theirs is [mels, frames].
HARMLESS = "transcribe.cpp's known differences are applied: no dither, the stored filterbank, an unmasked last frame"
TOLERANCE_MARGIN = 4
TOLERANCES_FILE = "tolerances.json"
SIGNATURE = "measured by refzoo"  # It tells our tolerances from ones that someone tuned.
DUMPED_FILES = ("enc*.f32", "dec.*.f32")


@contextmanager
def as_transcribe_cpp(run: Run) -> Iterator[None]:
    """Makes the reference differ as transcribe.cpp does."""
    differences = [NO_DITHER, NO_MASKS]
    # transcribe.cpp uses the filterbank in its GGUF. Its converter copies the hub's BF16 one; refzoo's is exact.
    model = run.model
    tensors = open_source(model.source, revision=model.revision).tensors() if model.source else {}
    stored = tensors.get("frontend.mel_filterbank")
    if stored is None or torch.equal(stored.read(), stored.read(torch.bfloat16).float()):
        differences.append(ROUNDED_FILTERBANK)
    with ExitStack() as stack:
        for difference in differences:
            stack.enter_context(planted(run, difference))
        yield


def read_dump(root: Path) -> dict[str, Tensor]:
    """Under our names where we have one."""
    tensors = {}
    for file in sorted(root.glob("*.f32")):
        values = torch.from_numpy(np.fromfile(file, "<f4")).view(_dumped_shape(file))
        if file.stem == TRANSPOSED and values.ndim == 2:
            values = values.T
        row = None if "{}" in file.stem else OUR_PATHS.find(file.stem)  # A file's own name is never a template.
        tensors[row.name if row else file.stem] = values
    return tensors


def _dumped_shape(file: Path) -> list[int]:
    """From the JSON that stands beside the values."""
    with Folder(file.parent).settings(f"{file.stem}.json") as about:
        about.expect({"dtype": "f32", "layout": "row-major"})
        shape = about.get("shape", list)
        size = file.stat().st_size
        is_shape = len(shape) <= 8 and all(type(length) is int and length > 0 for length in shape)
        fits = is_shape and 4 * math.prod(shape) == size
        require(fits, f"the shape {shape} does not fit the {size:,} bytes of {file.name}")
    return shape


def require_dump_folder(root: Path) -> None:
    """Each file that writing a dump could replace or remove must be part of a dump itself."""
    folder_destination(root)
    described = [path for name in (*OUR_PATHS.rows, "dec.logits") for path in root.glob(f"{name.format('*')}.json")]
    values = [path for pattern in DUMPED_FILES for path in root.glob(pattern)]
    for path in described + values:
        require_replaceable(path, "part of a transcribe.cpp dump", _is_dumped)
    require_replaceable(root / TOLERANCES_FILE, "a file of tolerances from refzoo", _is_our_tolerances)


def _is_dumped(path: Path) -> bool:
    about = read_json(path.with_suffix(".json"))
    return isinstance(about, dict) and about.get("name") == path.stem and about.get("dtype") == "f32"


def _is_our_tolerances(path: Path) -> bool:
    tolerances = read_json(path)
    return isinstance(tolerances, dict) and SIGNATURE in str(tolerances.get("_comment"))


def write_dump(golden: Golden, model: AnyModel, root: Path) -> None:
    """The golden's tensors, with tolerances from an imitation of transcribe.cpp's differences and rounding."""
    names = _dumped_names(golden, model)
    imitated = _imitate(golden, model, names)
    tolerances: dict[str, object] = {"_comment": [f"{TOLERANCE_MARGIN} times the error {SIGNATURE}; {HARMLESS}."]}
    with replacing_folder(root, DUMPED_FILES) as folder:
        for key, name in names.items():
            # transcribe.cpp may have one more frame than the golden. That frame keeps its imitated values.
            values = imitated[key].clone(memory_format=torch.contiguous_format)
            shared = overlap(key, values, golden[key].shape)
            assert shared is not None
            shared.values.copy_(golden[key])
            tolerances[name] = _tolerance(values, imitated[key])
            _write_tensor(folder, name, values.T if name == TRANSPOSED else values)
            if name == "dec.logits_raw":
                _write_tensor(folder, "dec.logits", values.log_softmax(-1))
                tolerances["dec.logits"] = {"max_abs": "inf", "mean_abs": "inf"}  # Theirs can hold −inf.
        write_json(folder / TOLERANCES_FILE, tolerances)


def _dumped_names(golden: Golden, model: AnyModel) -> dict[str, str]:
    """transcribe.cpp's name for each key that it dumps. Of the encoder's blocks, it dumps only three."""
    config = model.config
    assert isinstance(config, CohereAsrConfig)
    if config.encoder is None or golden.about.inputs.lacks_encoder:
        raise RefzooError(f"{golden.path}: a transcribe.cpp dump needs a golden of a clip, and the whole model")
    theirs = OUR_PATHS.inverse()
    layers = config.encoder.num_hidden_layers
    dumped_blocks = [f"enc.block.{layer}.out" for layer in (0, layers // 2 - 1, layers - 1)]
    names = {}
    for key in golden.about.order:
        row = theirs.find(key)
        if row and (row.name in dumped_blocks or not row.name.startswith("enc.block.")):
            names[key] = row.name
    require(names, f"{golden.path}: it has none of the tensors that transcribe.cpp dumps")
    return names


def _imitate(golden: Golden, model: AnyModel, keys: Collection[str]) -> dict[str, Tensor]:
    imitated = {}

    def keep(key: str, output: Tensor) -> None:
        if key in keys:
            imitated[key] = output.cpu()

    decoding = golden.about.inputs.decoding
    assert decoding is not None
    run = golden.run(model, replace(decoding, steps=0))
    with as_transcribe_cpp(run), computing(run.root, GGML, ggml_product(model.origin.stored)):
        run.trace(keep, keys)
    return imitated


def _tolerance(values: Tensor, imitated: Tensor) -> dict[str, float]:
    gaps = (values - imitated).abs()
    least = 1e-6 * float(values.abs().max())
    return {
        "max_abs": TOLERANCE_MARGIN * float(gaps.max()) + least,
        "mean_abs": TOLERANCE_MARGIN * float(gaps.mean()) + least,
    }


def _write_tensor(folder: Path, name: str, values: Tensor) -> None:
    values.contiguous().numpy().astype("<f4").tofile(folder / f"{name}.f32")
    about = {
        "name": name,
        "stage": name.partition(".")[0],
        "shape": list(values.shape),
        "dtype": "f32",
        "layout": "row-major",
        "min": float(values.min()),
        "max": float(values.max()),
        "mean": float(values.mean()),
        "source": {"kind": "refzoo"},
    }
    write_json(folder / f"{name}.json", about)
