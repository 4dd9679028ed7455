"""transcribe.cpp's dump folders, both ways."""

import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from refzoo.loaders.atomic import replacing_folder
from refzoo.loaders.folders import Folder
from refzoo.loaders.json_files import write_json
from refzoo.loaders.sources import open_source
from refzoo.ops.errors import require

from .arithmetic import computing, ggml_product
from .diagnosis import planted
from .golden_file import Golden
from .measures import overlap
from .mistakes import NO_DITHER, NO_MASKS, ROUNDED_FILTERBANK
from .runs import Run

NAMES = {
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
HARMLESS = "transcribe.cpp's known differences are applied: no dither, the stored filterbank, an unmasked last frame"
TOLERANCE_MARGIN = 4


def _translate(name: str, names: dict[str, str]) -> str | None:
    found = names.get(re.sub(r"\d+", "{}", name))
    return found and found.format(*re.findall(r"\d+", name))


@contextmanager
def as_transcribe_cpp(run: Run) -> Iterator[None]:
    """Makes the reference differ as transcribe.cpp does."""
    with ExitStack() as stack:
        for difference in (NO_DITHER, NO_MASKS, *[ROUNDED_FILTERBANK] * _stores_rounded_filterbank(run.model.source)):
            stack.enter_context(planted(run, difference))
        yield


def _stores_rounded_filterbank(source: str) -> bool:
    """transcribe.cpp uses the one in its GGUF. Its converter copies the hub's BF16 values; refzoo writes exact ones."""
    stored = open_source(source).tensors().get("frontend.mel_filterbank") if source else None
    return stored is None or torch.equal(stored.read(), stored.read(torch.bfloat16).float())


def read_dump(root: Path) -> dict[str, Tensor]:
    """Under our names where we have one."""
    tensors = {}
    for file in sorted(root.glob("*.f32")):
        with Folder(root).settings(f"{file.stem}.json") as about:
            about.expect({"dtype": "f32", "layout": "row-major"})
            shape, size = about.get("shape", list), file.stat().st_size
            sound = (
                all(type(length) is int and length > 0 for length in shape) and 4 * np.prod(shape, dtype=object) == size
            )
            require(sound, f"the shape {shape} does not fit the {size:,} bytes of {file.name}")
        values = torch.from_numpy(np.fromfile(file, "<f4")).view(shape)
        tensors[_translate(file.stem, NAMES) or file.stem] = (
            values.t() if file.stem == "enc.mel.in" and len(shape) == 2 else values
        )
    return tensors


def write_dump(golden: Golden, model: object, root: Path) -> None:
    """The golden's tensors, with tolerances from an imitation of transcribe.cpp's differences and rounding."""
    theirs = {path: name for name, path in NAMES.items()}
    names = {key: name for key in golden.order if (name := _translate(key, theirs))}
    require(names, f"{golden.path}: it has none of the tensors that transcribe.cpp dumps")
    run, imitated = golden.run(model, steps=0), {}
    with as_transcribe_cpp(run), computing(run.root, torch.float32, ggml_product(run.model.stored), True):
        run.trace(lambda key, output: imitated.update({key: output.cpu()} if key in names else {}))
    layers = run.model.config.encoder.num_hidden_layers
    dumped = [f"enc.block.{layer}.out" for layer in (0, layers // 2 - 1, layers - 1)]

    tolerances: dict[str, object] = {
        "_comment": [f"{TOLERANCE_MARGIN} times the error measured by refzoo; {HARMLESS}."]
    }
    with replacing_folder(root, ["enc*.f32", "dec.*.f32"]) as folder:
        for key, name in names.items():
            if name.startswith("enc.block.") and name not in dumped:
                continue
            values = imitated[key].clone(
                memory_format=torch.contiguous_format
            )  # transcribe.cpp may have one more frame than the golden
            covered, _ = overlap(key, values, golden[key].shape)  # type: ignore[misc]
            covered.copy_(golden[key])
            gaps, least = (values - imitated[key]).abs(), 1e-6 * float(values.abs().max())
            tolerances[name] = {
                "max_abs": TOLERANCE_MARGIN * float(gaps.max()) + least,
                "mean_abs": TOLERANCE_MARGIN * float(gaps.mean()) + least,
            }
            _write_tensor(folder, name, values.T if name == "enc.mel.in" else values)
            if name == "dec.logits_raw":
                _write_tensor(folder, "dec.logits", values.log_softmax(-1))
                tolerances["dec.logits"] = {"max_abs": "inf", "mean_abs": "inf"}  # theirs can hold −inf
        write_json(folder / "tolerances.json", tolerances)


def _write_tensor(folder: Path, name: str, values: Tensor) -> None:
    values.contiguous().numpy().astype("<f4").tofile(folder / f"{name}.f32")
    about = {
        "name": name,
        "stage": name.partition(".")[0],
        "shape": list(values.shape),
        "dtype": "f32",
        "layout": "row-major",
    }
    figures = {"min": values.min(), "max": values.max(), "mean": values.mean()}
    write_json(
        folder / f"{name}.json",
        about | {key: float(value) for key, value in figures.items()} | {"source": {"kind": "refzoo"}},
    )
