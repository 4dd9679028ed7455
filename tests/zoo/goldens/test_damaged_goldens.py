"""A damaged golden or NumPy file is refused by name."""

import copy
import io
import json
import random
import tracemalloc
import zipfile
from contextlib import suppress

import numpy as np
import pytest
from safetensors.torch import load_file, save_file

import refzoo
from helpers import ROOT
from ports import about
from refzoo import RefzooError
from refzoo.goldens.record.arrays import read_numpy
from refzoo.goldens.record.stored_golden import read_golden

RELEASE = ROOT / "tests/release/280491e"
TEXT_GOLDEN = RELEASE / "text.safetensors"
FREE_FORM = ("request", "files")  # Their content is not the format's to fix.
UNREAD = {"versions", "sha256", "query_row"}  # These are for people and ports.


def fields(value, place=()):
    """Every place in a JSON document, with its value. A list's first item stands for the rest."""
    if UNREAD & set(place):
        return
    if place:
        yield place, value
    if isinstance(value, dict) and not set(place) & set(FREE_FORM):
        for key, item in value.items():
            yield from fields(item, (*place, key))
    elif isinstance(value, list):
        yield from fields(value[0], (*place, 0))


def damages(value):
    if isinstance(value, list):
        return [[], [*value, value[-1]], {"a": 1}, 3]
    if isinstance(value, dict):
        return [[1], "x"]
    if isinstance(value, str):
        return [3, ["x"]]
    return ["x", [1, 2], -1, float("nan"), 10**400]


def write_changed(path, tensors, metadata, place=(), value=None):
    metadata = copy.deepcopy(metadata)
    if place:
        parent = metadata
        for key in place[:-1]:
            parent = parent[key]
        parent[place[-1]] = value
    save_file(tensors, path, {"refzoo": json.dumps(metadata)})
    return path


@pytest.mark.parametrize("task", ["text", "decision", "speech"])
def test_every_field_is_checked(task, tmp_path):
    metadata, tensors = about(RELEASE / f"{task}.safetensors"), load_file(RELEASE / f"{task}.safetensors")
    kept = [key for key in metadata["order"] if key.endswith(("layers.0", "lm_head", "proj_out"))]
    metadata |= {"order": kept, "noise": {name: errors[: len(kept)] for name, errors in metadata["noise"].items()}}
    tensors = {key: values for key, values in tensors.items() if key in (*kept, "input.samples")}
    assert read_golden(write_changed(tmp_path / "golden", tensors, metadata)).about.order == kept
    accepted = []
    for place, value in fields(metadata):
        for damage in damages(value):
            with suppress(RefzooError):
                read_golden(write_changed(tmp_path / "golden", tensors, metadata, place, damage))
                accepted.append((place, damage))
    assert accepted == []


@pytest.mark.parametrize(
    ("task", "place", "value", "cause"),
    [
        ("text", ("inputs", "prompt_ids", 0), 512, "prompt_ids must be .* from 0 to 511"),
        ("text", ("inputs", "runners_up", 0), 512, "runners_up must be"),
        ("text", ("inputs", "steps"), 5, "a list of 6"),
        ("text", ("model", "source"), "a\0b", "source must be"),
        ("text", ("task",), "speech", "input.samples is missing"),
        ("decision", ("inputs", "questions", 0, "option_rows", 0), 9999, "option_rows must be"),
        ("decision", ("inputs", "request", "questions", "team", "type"), "other", "type must be"),
    ],
)
def test_a_value_out_of_range(task, place, value, cause, tmp_path):
    source = RELEASE / f"{task}.safetensors"
    path = write_changed(tmp_path / "golden", load_file(source), about(source), place, value)
    with pytest.raises(RefzooError, match=f"golden: this golden is damaged: .*{cause}"):
        refzoo.compare(path, source)


def test_missing_samples(tmp_path):
    source = RELEASE / "speech.safetensors"
    tensors = load_file(source)
    samples = tensors.pop("input.samples")
    for given in ({}, {"input.samples": samples[:5]}, {"input.samples": samples[None]}):
        with pytest.raises(RefzooError, match=r"input\.samples"):
            refzoo.compare(write_changed(tmp_path / "golden", tensors | given, about(source)), source)


def npy(header, values=b"\0" * 16):
    return b"\x93NUMPY\x01\x00" + len(header).to_bytes(2, "little") + header.encode() + values


def npz(content):
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as file:
        file.writestr("lm_head.npy", content)
    return archive.getvalue()


def header(shape, descr="'<f4'"):
    return f"{{'descr': {descr}, 'fortran_order': False, 'shape': {shape}}}"


BAD_ARRAYS = {
    "too many values": npy(header((2**14, 2**14))),
    "a negative axis": npy(header((-1, 4))),
    "a hidden axis": npy(header((0, 10**30))),
    "a true axis": npy(header((True, 4))),
    "an open bracket": npy("{'descr': ("),
    "no dtype": npy(header((4,), "()")),
    "objects": npy(header((2,), "'O'")),
    "a huge header": b"\x93NUMPY\x02\x00\xff\xff\xff\x7f{",
    "nothing": b"",
}


def refusal_peak(candidate):
    tracemalloc.start()
    try:
        with pytest.raises(RefzooError, match=candidate.name):
            refzoo.compare(TEXT_GOLDEN, candidate)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("damage", BAD_ARRAYS)
def test_a_bad_header_is_refused_before_memory_is_taken(damage, tmp_path):
    for name, content in (("lm_head.npy", BAD_ARRAYS[damage]), ("port.npz", npz(BAD_ARRAYS[damage]))):
        (tmp_path / name).write_bytes(content)
        assert refusal_peak(tmp_path / name) < 2**23


def test_an_archive_may_not_unpack_to_far_more_than_the_golden(tmp_path):
    (tmp_path / "port.npz").write_bytes(npz(npy(header((20, 2**20)), bytes(80 * 2**20))))
    assert refusal_peak(tmp_path / "port.npz") < 2**23


def test_sound_arrays_are_read_in_any_layout(tmp_path):
    logits = load_file(TEXT_GOLDEN)["lm_head"].numpy()
    np.savez_compressed(tmp_path / "port.npz", lm_head=np.asfortranarray(logits.astype(">f8")))
    assert refzoo.compare(TEXT_GOLDEN, tmp_path / "port.npz").passed


@pytest.mark.filterwarnings("ignore")
def test_changed_bytes_raise_nothing_else(tmp_path):
    sound, draw, refused = npy(header((2, 2))), random.Random(0), 0
    for content in (sound, npz(sound)) * 200:
        changed = bytearray(content)
        changed[draw.randrange(len(changed))] = draw.randrange(256)
        (tmp_path / "port.npz").write_bytes(changed)
        try:
            read_numpy(tmp_path / "port.npz", 4)
        except RefzooError:
            refused += 1
    assert refused > 200
