"""The golden of an adapter records its base, and is replayed on that base."""

import hashlib
import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import refzoo
from helpers import noise
from ports import about
from refzoo import RefzooError
from refzoo.goldens.record import stored_golden
from refzoo.goldens.record.stored_golden import GOLDEN
from refzoo.loaders import opening
from refzoo.loaders.checkpoint import BaseName

PROMPT = "It is what"


def write_adapter(root, base, seed=0):
    """A peft folder that names no base, with one update."""
    name, weight = next(item for item in refzoo.load_state_dict(base).items() if item[0].endswith("v_proj.weight"))
    layer = f"base_model.model.{name.removesuffix('.weight')}"
    generator = torch.Generator().manual_seed(seed)
    factors = {
        f"{layer}.lora_A.weight": torch.randn(2, weight.shape[1], generator=generator) / 10,
        f"{layer}.lora_B.weight": torch.randn(weight.shape[0], 2, generator=generator) / 10,
    }
    root.mkdir()
    save_file(factors, root / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 2, "lora_alpha": 2, "target_modules": ["v_proj"]}
    (root / "adapter_config.json").write_text(json.dumps(config))
    return root


def make_golden(adapter, base, path):
    return refzoo.golden(adapter, path, prompt=PROMPT, steps=0, patterns="lm_head", base=base)


def test_the_base_is_recorded_and_reopened(tiny, folder, tmp_path):
    base = folder("qwen3")
    adapter = write_adapter(tmp_path / "adapter", base)
    (tmp_path / "goldens").mkdir()
    golden = make_golden(adapter, base, tmp_path / "goldens/golden")
    tensors = load_file(golden)
    assert about(golden)["model"]["base"] == {"source": f"../{base.name}", "revision": None}
    assert refzoo.assert_matches(golden, tensors).method == "replay"
    assert refzoo.assert_matches(golden, tensors, model=adapter).method == "replay"
    with pytest.raises(RefzooError, match="is not the model of"):
        refzoo.compare(golden, tensors, base=tiny("qwen3", "q8_0"))

    moved = shutil.move(base, tmp_path / "elsewhere")
    assert refzoo.compare(golden, tensors).method == "end to end"
    assert refzoo.assert_matches(golden, tensors, base=moved).method == "replay"
    shutil.move(moved, golden.parent / base.name)
    assert refzoo.compare(golden, tensors).method == "replay"
    with pytest.raises(RefzooError, match="leave out base"):
        refzoo.export_golden(golden, tmp_path / "results.gguf", base=moved)


def test_the_hash_covers_the_adapter(tiny, tmp_path):
    hashes = set()
    for seed in (0, 1):
        adapter = write_adapter(tmp_path / f"adapter{seed}", tiny("qwen3"), seed)
        recorded = about(make_golden(adapter, tiny("qwen3"), tmp_path / "golden"))["model"]
        files = (adapter / "adapter_model.safetensors", tiny("qwen3") / "model.safetensors")
        assert recorded["files"] == {file.name: hashlib.sha256(file.read_bytes()).hexdigest() for file in files}
        hashes.add(recorded["sha256"])
    assert len(hashes) == 2


def test_the_base_is_asked_for_at_its_recorded_revision(tiny, tmp_path, monkeypatch):
    model = refzoo.load(write_adapter(tmp_path / "adapter", tiny("qwen3")), base=tiny("qwen3"))
    model.origin = model.origin._replace(base=BaseName("someone/base", "a" * 40))
    golden = make_golden(model, None, tmp_path / "golden")
    asked = []

    def resolve(source, headers_only, revision, local=opening.resolve_source):
        asked.append((source, revision))
        return local(tiny("qwen3"))

    monkeypatch.setattr(opening, "resolve_source", resolve)
    assert refzoo.assert_matches(golden, load_file(golden)).method == "replay"
    assert asked == [model.base]


@pytest.mark.parametrize("base", ["a path", {}, {"source": 3}, {"source": "a\0b"}, {"source": "a", "revision": 1}])
def test_a_damaged_base_is_refused(tiny, tmp_path, base):
    golden = make_golden(tiny("qwen3"), None, tmp_path / "golden")
    metadata = about(golden)
    assert "base" not in metadata["model"]
    metadata["model"]["base"] = base
    GOLDEN.write(tmp_path / "damaged", load_file(golden), metadata)
    with pytest.raises(RefzooError, match=r"damaged.*base"):
        stored_golden.read_golden(tmp_path / "damaged")


def test_a_speech_golden_is_exported_on_its_base(folder, tmp_path):
    base = folder("cohere_asr")
    adapter = write_adapter(tmp_path / "adapter", base)
    golden = refzoo.golden(adapter, tmp_path / "golden", audio=noise(3_000), steps=0, base=base)
    assert any(refzoo.export_golden(golden, tmp_path / "first").glob("*.f32"))
    moved = shutil.move(base, tmp_path / "elsewhere")
    assert any(refzoo.export_golden(golden, tmp_path / "second", base=moved).glob("*.f32"))


@pytest.mark.parametrize("packed", [False, True])
def test_an_adapter_is_no_edit(tiny, tmp_path, packed):
    base = tiny("qwen3", "q8_0")
    model = refzoo.load(write_adapter(tmp_path / "adapter", base), packed=packed, base=base)
    golden = refzoo.golden(model, tmp_path / "golden", prompt=PROMPT, steps=0, patterns="lm_head")
    assert about(golden)["model"]["sha256"]
