"""Our safetensors writer, against the package's."""

import torch
from safetensors.torch import save_file

from refzoo.loaders.containers.gguf_writer import plain_entry
from refzoo.loaders.containers.safetensors_writer import kind_of, write_safetensors


def test_the_bytes_are_those_of_the_package(tmp_path):
    grid = torch.arange(15.0).view(3, 5)
    tensors = {
        "mask": grid > 4,
        "half": grid.bfloat16(),
        "turned": grid.T,
        "empty": grid[:0],
        "one": grid[:1, 2],
        "count": torch.tensor(7),
    }
    metadata = {"about": '{"a": 1}'}
    entries = {name: plain_entry(values, kind_of(values.dtype)) for name, values in tensors.items()}
    write_safetensors(tmp_path / "ours", entries, metadata)
    save_file({name: values.contiguous().clone() for name, values in tensors.items()}, tmp_path / "theirs", metadata)
    assert (tmp_path / "ours").read_bytes() == (tmp_path / "theirs").read_bytes()
