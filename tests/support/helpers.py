"""What several test files share."""

import json
import os
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from refzoo.loaders.containers.stored import Stored
from refzoo.ops.blocks import block_size, dequantize

ROOT = Path(__file__).parents[2]
FIXTURES = Path(os.environ.get("REFZOO_FIXTURES", ROOT.parent / "shared/fixtures"))
JFK = ROOT / "tests/data/jfk.wav"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ARCHITECTURES = ("qwen3", "qwen3_5", "llama", "decision2", "cohere_asr")
TEXTS = ["It is what you have, 12345.", "Über", "Not on this, or by that."]
REQUEST = {
    "state": {"ticket": "The parcel came damaged, and I want a new one.", "paid": True},
    "questions": {
        "team": {
            "type": "choice",
            "instructions": "Which team?",
            "criteria": {"returns": "Refunds", "billing": None, "tech": {"a": 1}},
        },
        "angry": {"type": "noul", "instructions": "Is the customer angry?"},
        "urgency": {"type": "score", "instructions": "How urgent?", "criteria": ["Routine", "Soon", "Today"]},
    },
}

needs_fixtures = pytest.mark.skipif(
    not FIXTURES.is_dir(), reason="there are no fixtures; set REFZOO_FIXTURES to their folder"
)
IS_SIMULATED = bool(os.environ.get("REFZOO_SIMULATED_GPU"))
GPU = "sim:0" if IS_SIMULATED else "cuda:0"
needs_simulation = pytest.mark.skipif(not IS_SIMULATED, reason="it counts operations, or needs two GPUs")
DEVICES = ["cpu", pytest.param(GPU, marks=pytest.mark.gpu, id="gpu")]


def cases(name):
    return json.loads((FIXTURES / name).read_text()) if FIXTURES.is_dir() else []


def close(ours, theirs, bound=1e-5):
    torch.testing.assert_close(ours, theirs, atol=bound, rtol=0, check_device=False)


def nmse(ours, theirs):
    ours, theirs = torch.as_tensor(ours).double(), torch.as_tensor(theirs).double()
    return ((ours - theirs).square().sum() / theirs.square().sum()).item()


def same_json(ours, theirs, bound=1e-5):
    if isinstance(theirs, dict):
        assert ours.keys() == theirs.keys()
        for key in theirs:
            same_json(ours[key], theirs[key], bound)
    else:
        assert ours == (pytest.approx(theirs, abs=bound) if isinstance(theirs, float) else theirs)


def noise(samples, seed=0):
    """Noise whose loudness varies, so that frames differ."""
    random = np.random.default_rng(seed)
    return (random.normal(0, 0.1, samples) * (1.1 + np.sin(np.arange(samples) / (700 + 90 * seed)))).astype(np.float32)


def random_blocks(kind, rows, columns):
    """The bytes [rows, n] of a matrix of modest values."""
    values, size = block_size(kind)
    blocks = torch.randint(256, (200 * rows * columns // values, size), dtype=torch.uint8)
    return blocks[dequantize(blocks, kind).abs().amax(1) < 100][: rows * columns // values].reshape(rows, -1)


def stored_blocks(folder, kind, blocks):
    values, size = block_size(kind)
    blocks.numpy().tofile(folder / "blocks")
    return Stored("w", folder / "blocks", 0, blocks.numel(), kind, (len(blocks), blocks.shape[1] // size * values))


def outputs(model):
    """Numbers that depend on all of a model's weights and settings."""
    if model.task == "text":
        return model.logits("It is what you have, 12345.").cpu()
    if model.task == "decision":
        answers = model.system_one(**REQUEST)["answers"].values()
        return torch.tensor([p for a in answers for p in (a.get("probabilities") or {0: a.get("noul")}).values()])
    if model.task == "embedding":
        return model.embed(TEXTS, "query")
    if model.task == "rerank":
        return model.answer_logits("What is it?", TEXTS)
    if model.task == "classification":
        return model.logits(TEXTS)
    with torch.no_grad():
        memory = model.module.encode(torch.from_numpy(noise(9000))[None].to(model.device))
        return model.module(torch.tensor([model.prompt_ids()], device=model.device), memory)[0].cpu()


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_safetensors(path, change):
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    change(tensors)
    save_file(tensors, path)


def edit_gguf(source, target, keys=None, tensors=None):
    """Copies a GGUF through the `gguf` package. None removes a key or a tensor; a function changes a tensor."""
    reader, keys, tensors = gguf.GGUFReader(source), dict(keys or {}), dict(tensors or {})
    writer = gguf.GGUFWriter(target, keys.pop("general.architecture", reader.fields["general.architecture"].contents()))
    for name, field in reader.fields.items():
        if not name.startswith("GGUF.") and name != "general.architecture" and name not in keys:
            writer.add_key_value(
                name, field.contents(), field.types[0], field.types[-1] if len(field.types) > 1 else None
            )
    for name, value in keys.items():
        if value is not None:
            writer.add_key_value(name, value, gguf.GGUFValueType.get_type(value))
    for tensor in reader.tensors:
        if tensor.name not in tensors:
            writer.add_tensor(tensor.name, tensor.data, raw_dtype=tensor.tensor_type)
        elif callable(change := tensors[tensor.name]):
            tensors[tensor.name] = change(tensor.data)
    for name, values in tensors.items():
        if values is not None:
            writer.add_tensor(name, np.asarray(values, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return target
