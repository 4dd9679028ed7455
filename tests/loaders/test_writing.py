"""Saved equals loaded, and a save that fails loses nothing."""

import json
import os
import shutil
from dataclasses import replace

import gguf
import pytest
import torch

import refzoo
from helpers import ARCHITECTURES, edit_gguf, edit_json, nmse, outputs
from refzoo import RefzooError
from refzoo.loaders.containers import gguf_writer
from refzoo.loaders.families import FAMILIES
from refzoo.models import LlamaConfig
from refzoo.ops import GatedDeltaNet, Llama3Scaling, OffsetRMSNorm, RopeConfig, Yarn
from refzoo.ops.grids import quantize_q6_k
from refzoo.tiny_models import tiny_model

TEXT = "  Ünïcode e\u0301 12345 <|im_end|> <|en|>\n\tit's 東京"


def same_model(ours, theirs):
    assert ours.config == theirs.config
    weights = theirs.module.state_dict()
    assert all(torch.equal(tensor, weights[name]) for name, tensor in ours.module.state_dict().items())
    assert ours.tokenizer.encode(TEXT) == theirs.tokenizer.encode(TEXT)
    for field in ("named", "end_ids", "chat_template"):
        assert getattr(ours.tokenizer, field) == getattr(theirs.tokenizer, field)
    assert ours.metadata.items() >= theirs.metadata.items()


def round_as_a_gguf_does(module):
    """A GGUF of Qwen3.5 holds 1 + w and −exp(A_log) in float32, which loses the last bits of w and of A_log."""
    for part in module.modules():
        if isinstance(part, OffsetRMSNorm):
            part.weight.data = (part.weight.data + 1) - 1
        if isinstance(part, GatedDeltaNet):
            part.A_log.data = part.A_log.data.exp().log()


@pytest.mark.filterwarnings("ignore:llama.cpp", "ignore:no other runtime")
@pytest.mark.parametrize(
    ("architecture", "changes"),
    [
        *((name, {}) for name in ARCHITECTURES),
        ("llama", {"attention_bias": True, "mlp_bias": True, "rope": RopeConfig(scale=0.25)}),
        ("llama", {"rope": RopeConfig(base=5e5, llama3=Llama3Scaling(8.0, 100, 2.0, 3.0))}),
        ("qwen3", {"rope": RopeConfig(yarn=Yarn(4.0, 2048))}),
        ("decision2", {"max_input_tokens": 500, "temperatures": {"choice": 2.0, "noul": 0.5, "score": 1.5}}),
        ("decision2", {"backbone": LlamaConfig(**vars(FAMILIES["qwen3"].tiny))}),
        ("cohere_asr", {"languages": ("en", "ar"), "dither": 0.0}),
    ],
)
def test_folder_to_gguf_to_folder_is_exact(architecture, changes, tmp_path):
    model = original = tiny_model(architecture, **changes)
    original.metadata |= {"license": "mit", "tags": ["a", "b"]}
    for name in ("first", "second.gguf", "third"):
        model = refzoo.load(model.save(tmp_path / name))
        if name == "second.gguf":
            round_as_a_gguf_does(original.module)
        same_model(model, original)


@pytest.mark.filterwarnings("ignore:transformers turns")
@pytest.mark.parametrize("rope", [RopeConfig(width=48), RopeConfig(yarn=Yarn(4.0, 2048, 16.0, 2.0, truncate=False))])
def test_a_folder_keeps_the_rope_settings_that_llama_cpp_ignores(rope, tmp_path):
    assert refzoo.load_config(tiny_model("llama", rope=rope).save(tmp_path)).rope == rope


def test_llama3_factors_from_llama_cpps_converter_can_go_into_a_folder(tmp_path):
    rope = RopeConfig(base=5e5, llama3=Llama3Scaling(32.0, 8192))
    factors = RopeConfig(base=5e5).frequencies(64) / rope.frequencies(64)
    model = tiny_model("llama", rope=replace(rope, llama3=None, factors=tuple(factors.tolist())))
    assert refzoo.load_config(model.save(tmp_path / "out")).rope == rope


def with_rounded_tensors(exact, like, target):
    """The F32 GGUF `exact`, with each tensor rounded by the gguf package to the type that it has in `like`."""
    kinds = {tensor.name: tensor.tensor_type for tensor in gguf.GGUFReader(like).tensors}
    rounded = {}
    for tensor in gguf.GGUFReader(exact).tensors:
        kind = kinds[tensor.name]
        if kind.name == "Q6_K":  # The package only reads this type.
            blocks = quantize_q6_k(torch.tensor(tensor.data).view(-1, 256)).view(len(tensor.data), -1).numpy()
        else:
            blocks = gguf.quantize(tensor.data, kind)
        rounded[tensor.name] = gguf.dequantize(blocks, kind)
    return edit_gguf(exact, target, tensors=rounded)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize(
    ("quant", "bound"), [("f16", 1e-5), ("bf16", 1e-3), ("q8_0", 2e-3), ("q5_0", 0.05), ("q4_0", 0.2)]
)
def test_quantised_files(tiny, tmp_path, architecture, quant, bound):
    found = outputs(refzoo.load(tiny(architecture, quant)))
    if architecture == "qwen3_5" and quant.startswith("q"):
        # Its gated norm magnifies the blocks' rounding past these bounds, so the rounding itself must be exact.
        expected = with_rounded_tensors(tiny(architecture, "f32"), tiny(architecture, quant), tmp_path / "rounded.gguf")
        assert torch.equal(found, outputs(refzoo.load(expected)))
    else:
        assert 0 < nmse(found, outputs(refzoo.load(tiny(architecture)))) < bound
    tensors = refzoo.inspect(tiny(architecture, quant), tensors=True)["tensors"]
    assert quant.upper() in {tensor["type"] for tensor in tensors}
    assert all(t["type"] == "F32" for t in tensors if len(t["shape"]) == 1 or t["name"].startswith("decision."))


def test_with_no_quant_the_dtype_is_kept(tiny, tmp_path):
    model = refzoo.load(tiny("qwen3"), dtype=torch.bfloat16)
    assert list(refzoo.inspect(model.save(tmp_path / "folder"))["bytes_by_type"]) == ["BF16"]
    same_model(refzoo.load(model.save(tmp_path / "file.gguf"), dtype="bf16"), model)


def test_an_untied_speech_head_is_not_dropped(tmp_path):
    model = tiny_model("cohere_asr", tie_word_embeddings=False)
    with pytest.raises(RefzooError, match="differs from the embedding"):
        model.save(tmp_path / "out.gguf")
    same_model(refzoo.load(model.save(tmp_path / "out")), model)


def test_what_a_file_cannot_hold_is_refused(tmp_path):
    model = tiny_model("qwen3")
    model.module.model.layers[0].mlp.up_proj.weight.data[0, 0] = 1e6
    with pytest.raises(RefzooError, match=r"ffn_up.*too large for F16"):
        model.save(tmp_path / "out.gguf", "f16")
    model.module.model.norm.extra = torch.nn.Parameter(torch.ones(1))
    with pytest.raises(RefzooError, match=r"model\.norm\.extra"):
        model.save(tmp_path / "out")
    del model.module.model.layers[1]
    with pytest.raises(RefzooError, match=r"missing.*model\.layers\.1"):
        model.save(tmp_path / "out")
    assert not list(tmp_path.iterdir())


def snapshot(root):
    return {path: path.read_bytes() for path in root.rglob("*") if path.is_file()}


def test_an_interrupted_gguf_save_leaves_its_source(tiny, tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    model, before = refzoo.load(shutil.copy(tiny("qwen3", "f32"), tmp_path / "blob")), snapshot(tmp_path)
    with monkeypatch.context() as patched, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patched.setattr(gguf_writer, "_encode", interrupt)
        model.save(tmp_path / "blob", "q8_0")
    assert snapshot(tmp_path) == before
    assert "Q8_0" in refzoo.inspect(model.save(tmp_path / "blob", "q8_0"))["bytes_by_type"]


@pytest.mark.parametrize("failing", [0, 3, 9, 12])
def test_a_failed_folder_save_is_rolled_back(folder, monkeypatch, failing):
    root = folder("decision2")
    before, moves, real = snapshot(root), iter(range(100)), os.replace

    def flaky(origin, destination):
        if next(moves) == failing:
            raise OSError(28, "No space left on device")
        real(origin, destination)

    monkeypatch.setattr(os, "replace", flaky)
    with pytest.raises(RefzooError, match="No space"):
        tiny_model("decision2", seed=1).save(root)
    assert snapshot(root) == before


def test_saving_over_a_folder_drops_stale_files_and_keeps_the_users(folder):
    ((root := folder("decision2")) / "model.safetensors.bak").write_text("mine")
    model = tiny_model("qwen3")
    same_model(refzoo.load(model.save(root)), model)
    assert (root / "model.safetensors.bak").read_text() == "mine"
    assert not (root / "score_bias.json").exists()


def test_tiny_is_seeded(tmp_path):
    files = [
        refzoo.tiny("cohere_asr", tmp_path / f"{index}.gguf", seed).read_bytes() for index, seed in enumerate((1, 1, 2))
    ]
    assert files[0] == files[1] != files[2]


@pytest.mark.parametrize("architecture", ["qwen3", "cohere_asr"])
@pytest.mark.parametrize("quant", ["f32", "bf16", "f16", "q8_0", "q5_0", "q4_0"])
def test_the_gguf_package_reads_the_same_values(tiny, architecture, quant):
    import gguf

    ours = refzoo.load_state_dict(tiny(architecture, quant), names="file")
    for tensor in gguf.GGUFReader(tiny(architecture, quant)).tensors:
        assert (gguf.dequantize(tensor.data, tensor.tensor_type) == ours.pop(tensor.name).numpy()).all()
    assert not ours


def test_a_folder_of_other_things_loses_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "processor_config.json").write_text("mine")
    with pytest.raises(RefzooError):
        tiny_model("qwen3").save("")
    tiny_model("qwen3").save(".")
    assert (tmp_path / "processor_config.json").read_text() == "mine"


def test_sampling_settings_survive_a_save(folder, tmp_path):
    edit_json((root := folder("qwen3")) / "generation_config.json", do_sample=True, temperature=0.6, top_k=20)
    again = refzoo.load(refzoo.load(root).save(tmp_path / "m.gguf")).save(tmp_path / "again")
    assert json.loads((again / "generation_config.json").read_text()) == json.loads(
        (root / "generation_config.json").read_text()
    )
