"""What a header says of its values and tensors, and that a tensor is read from the file whose header it was."""

import hashlib
import io
import os
import shutil
import struct
from dataclasses import replace

import pytest
from gguf import GGUFValueType as Type

import refzoo
from refzoo import RefzooError
from refzoo.loaders.containers.gguf_reader import ValueType, read_gguf
from refzoo.loaders.containers.sources import open_source
from refzoo.loaders.containers.stored import file_digests, require_readable


def text(value):
    return struct.pack("<Q", len(value)) + value.encode()


def array(kind, count, content):
    return struct.pack("<IQ", kind, count) + content


def test_every_metadata_value_has_its_exact_type(tmp_path):
    rows = array(Type.INT16, 2, struct.pack("<2h", -1, 2)) + array(Type.STRING, 1, text("a"))
    keys = {
        "small": (Type.UINT8, b"\x07"),
        "wide": (Type.FLOAT64, struct.pack("<d", 0.1)),
        "empty": (Type.ARRAY, array(Type.STRING, 0, b"")),
        "nested": (Type.ARRAY, array(Type.ARRAY, 2, rows)),
    }
    body = b"".join(text(key) + struct.pack("<I", kind) + content for key, (kind, content) in keys.items())
    metadata, _ = read_gguf(io.BytesIO(b"GGUF" + struct.pack("<IQQ", 3, 0, len(keys)) + body), tmp_path)
    assert [metadata[key] for key in ("small", "wide", "empty")] == [7, 0.1, []]
    assert [list(row) for row in metadata["nested"]] == [[-1, 2], ["a"]]
    inner = (ValueType(Type.ARRAY, Type.INT16), ValueType(Type.ARRAY, Type.STRING))
    assert metadata.types == {
        "small": ValueType(Type.UINT8),
        "wide": ValueType(Type.FLOAT64),
        "empty": ValueType(Type.ARRAY, Type.STRING),
        "nested": ValueType(Type.ARRAY, Type.ARRAY, inner),
    }


def test_every_unreadable_tensor_is_named(tiny):
    tensors = list(open_source(tiny("qwen3", "f32")).tensors().values())
    require_readable(tensors)
    odd = [replace(tensor, kind=f"unknown block type {90 + index % 2}") for index, tensor in enumerate(tensors[1:])]
    with pytest.raises(RefzooError, match=r"(?s)type 90.*type 91") as refusal:
        require_readable([tensors[0], *odd, odd[0]])
    words = str(refusal.value).replace(",", "").split()
    assert [words.count(tensor.name) for tensor in tensors] == [0] + [1] * len(odd)


def renamed_over(path):
    os.replace(shutil.copy2(path, path.with_name("other")), path)


def rewritten_with_its_old_time(path):
    before = path.stat()
    path.write_bytes(path.read_bytes()[:-4] + b"\1\2\3\4")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize("change", [renamed_over, rewritten_with_its_old_time, os.remove, lambda p: os.truncate(p, 99)])
@pytest.mark.parametrize("name", ["model.gguf", "folder"])
def test_a_file_that_changed_is_neither_read_nor_hashed(tmp_path, name, change):
    tensors = refzoo.load(refzoo.tiny("qwen3", tmp_path / name)).origin.stored
    tensor = tensors["model.norm.weight"]
    assert file_digests(tensors.values()) == {tensor.path: hashlib.sha256(tensor.path.read_bytes()).hexdigest()}
    change(tensor.path)
    assert file_digests(tensors.values()) == {tensor.path: None}
    with pytest.raises(RefzooError, match=tensor.path.name):
        tensor.read()
