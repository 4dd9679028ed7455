"""The K and I types. Tests that run llama.cpp are oracles; the others put a script of their own in its place."""

import shutil
import sys
from types import SimpleNamespace

import gguf
import pytest
import torch

import refzoo
from oracles import tool
from refzoo import RefzooError
from refzoo.loaders import quantiser_process, saving
from refzoo.loaders.containers.sources import open_source
from refzoo.tiny_models import tiny_model

pytestmark = pytest.mark.filterwarnings("ignore:.*decision head on")


def tensors_of(path):
    return {tensor.name: (tensor.tensor_type.name, tensor.data.tobytes()) for tensor in gguf.GGUFReader(path).tensors}


def keys_of(path):
    metadata = open_source(path).metadata
    return {
        key: (list(value) if metadata.types[key].item_kind else value, metadata.types[key])
        for key, value in metadata.items()
    }


@pytest.fixture
def without_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "llama_cpp", None)


@pytest.fixture
def stand_in(monkeypatch, tmp_path_factory):
    """Runs the given code in place of llama.cpp."""

    def use(code):
        script = tmp_path_factory.mktemp("script") / "quantise.py"
        script.write_text(code)
        monkeypatch.setattr(quantiser_process, "__file__", str(script))
        monkeypatch.setattr(saving, "require_extra", lambda *_: None)

    return use


def test_without_the_extra_both_ways_are_given_before_loading(without_extra, tiny, tmp_path, cli, monkeypatch):
    source = tiny("qwen3")
    monkeypatch.setattr(refzoo, "load", lambda *_, **__: pytest.fail("the model was loaded"))
    run = cli("convert", source, tmp_path / "my model.gguf", "--quant", "q4_k")
    assert run.status == 2
    assert "writing Q4_K_M needs the extra 'llama'" in run.err
    assert " install " in run.err
    assert f"llama-quantize '{tmp_path}/my model.f32.gguf' '{tmp_path}/my model.gguf' Q4_K_M" in run.err


def test_a_decision_model_is_not_sent_to_a_tool_that_refuses_it(without_extra, tmp_path):
    with pytest.raises(RefzooError, match="needs the extra 'llama'") as refusal:
        refzoo.tiny("decision2", tmp_path / "out.gguf", quant="q4_k_m")
    assert "llama-quantize" not in str(refusal.value)


@pytest.mark.parametrize(
    ("architecture", "name", "quant", "message"),
    [
        ("qwen3", "out.gguf", "iq2_xs", r"IQ2_XS needs an importance matrix(.|\n)*llama-quantize --imatrix"),
        ("decision2", "out.gguf", "q2_k_s", r"Q2_K_S needs an importance matrix.*IQ3_S$"),
        ("qwen3", "out.gguf", "tq1_0", r"does not write TQ1_0(.|\n)*llama-quantize .* TQ1_0$"),
        ("qwen3", "out.gguf", "q8_k", r"does not write Q8_K.*IQ3_S$"),
        ("qwen3", "out.gguf", "q4_k_xl", r"does not write Q4_K_XL.*Q4_K_M"),
        ("qwen3", "out", "q4_k_m", r"for Q4_K_M, give a name that ends in \.gguf"),
        ("cohere_asr", "out.gguf", "q4_k_m", r"Q4_0\nOr save .*\n  transcribe-quantize .* --quant Q4_K_M"),
    ],
)
def test_other_types_are_refused_by_name(without_extra, tmp_path, architecture, name, quant, message):
    with pytest.raises(RefzooError, match=message):
        refzoo.tiny(architecture, tmp_path / name, quant=quant)
    assert not list(tmp_path.iterdir())


def test_a_disk_without_room_is_refused_at_once(stand_in, tmp_path, monkeypatch):
    stand_in("")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=10**6))
    with pytest.raises(RefzooError, match=r"needs .* MB on the disk.* 1\.0 MB are free"):
        saving.check_target(tmp_path / "new/out.gguf", "q4_k_m", tiny_model("qwen3").config)


def test_a_crash_is_an_error_and_leaves_the_target(stand_in, tmp_path, capfd):
    model = tiny_model("qwen3")
    target = model.save(tmp_path / "out.gguf")
    before = target.read_bytes()
    stand_in("import os, sys; open(sys.argv[2], 'w').write('half'); print('it broke', file=sys.stderr); os.abort()")
    with pytest.raises(RefzooError, match=r"out\.gguf: llama\.cpp's quantiser failed with status -6.*\n  it broke"):
        model.save(target, "q4_k_m")
    assert list(tmp_path.iterdir()) == [target]
    assert target.read_bytes() == before
    assert "it broke" not in capfd.readouterr().err


@pytest.mark.oracle
@pytest.mark.parametrize(
    ("architecture", "kind"),
    [(name, "Q4_K_M") for name in ("llama", "qwen2", "qwen3_moe", "qwen3_5", "qwen3_5_moe", "embedder")]
    + [("qwen3", kind) for kind in ("Q2_K", "Q6_K", "IQ4_XS")],
)
def test_the_tensors_are_those_of_llama_quantize(tmp_path, capfd, architecture, kind):
    model = tiny_model(architecture)
    ours = model.save(tmp_path / "ours.gguf", kind.lower())
    assert capfd.readouterr().out == ""
    assert list(tmp_path.iterdir()) == [ours]
    theirs = tmp_path / "theirs.gguf"
    tool("llama-quantize", model.save(tmp_path / "f32.gguf"), theirs, kind)
    assert tensors_of(ours) == tensors_of(theirs)
    assert keys_of(ours) == keys_of(theirs)


@pytest.mark.oracle
@pytest.mark.parametrize(
    ("architecture", "backbone", "head"),
    [
        ("decision2", "qwen3", "decision."),
        ("decision2", "qwen3_5", "decision2."),
        ("decision2", "qwen3_moe", "decision."),
        ("reranker", "qwen3", "cls."),
        ("classifier", "qwen3", "cls."),
    ],
)
def test_a_head_stays_f32_and_keeps_its_keys(tmp_path, architecture, backbone, head):
    exact = refzoo.tiny(architecture, tmp_path / "f32.gguf", backbone=backbone)
    small = refzoo.tiny(architecture, tmp_path / "small.gguf", quant="q4_k_m", backbone=backbone)
    expected = keys_of(exact)
    expected["general.file_type"] = (gguf.LlamaFileType.MOSTLY_Q4_K_M, expected["general.file_type"][1])
    assert keys_of(small) == expected

    before = tensors_of(exact)
    after = tensors_of(small)
    heads = [name for name in before if name.startswith(head)]
    assert heads
    assert all(after[name] == before[name] for name in heads)
    assert after["blk.0.ffn_up_exps.weight" if "moe" in backbone else "blk.0.ffn_up.weight"][0] == "Q4_K"
    weights = refzoo.load(small).module.state_dict()
    for name, weight in refzoo.load(exact).module.state_dict().items():
        assert (weights[name] - weight).norm() <= 0.1 * weight.norm(), name  # Four bits lose about 7%.


@pytest.mark.oracle
def test_llama_cpp_itself_refuses_iq3_xs(tmp_path, monkeypatch):
    """Of the types that need an importance matrix it is the least plain, since only some of its tensors do."""
    monkeypatch.setattr(saving, "NEED_IMPORTANCES", ())
    monkeypatch.setattr(saving, "LLAMA_KINDS", ("IQ3_XS",))
    with pytest.raises(RefzooError, match="requires an imatrix"):
        refzoo.tiny("qwen3", tmp_path / "out.gguf", quant="iq3_xs")


@pytest.mark.oracle
def test_a_weight_that_is_not_finite_is_named(tmp_path):
    model = tiny_model("qwen3")
    model.module.model.layers[1].mlp.up_proj.weight.data[0, 0] = torch.nan
    with pytest.raises(RefzooError, match=r"blk\.1\.ffn_up\.weight"):
        model.save(tmp_path / "out.gguf", "q4_k_m")
    assert not list(tmp_path.iterdir())
