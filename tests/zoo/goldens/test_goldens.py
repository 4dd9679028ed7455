"""Capture and patch, the golden file, the kinds of candidate, and the exports."""

import json
import shutil

import gguf
import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch.nn import functional as F
from transformers import AutoModelForCausalLM

import refzoo
from helpers import FIXTURES, JFK, REQUEST, close, needs_fixtures, noise
from media import write_audio
from oracles import transcribe_cpp
from ports import about, run_transformers
from refzoo import RefzooError
from refzoo.tiny_models import tiny_model

PROMPT = "It is what you have"


@pytest.fixture(scope="module")
def golden(tiny, tmp_path_factory):
    return refzoo.golden(
        tiny("qwen3", "q8_0"), tmp_path_factory.mktemp("goldens") / "golden.safetensors", prompt=PROMPT, steps=2
    )


def test_capture_and_patch(tiny):
    model = refzoo.load(tiny("qwen3"))
    before = model.logits(PROMPT)
    with (
        refzoo.capture(model.module, "model.layers.*", "*.probs", "*residual", "*.1.mlp") as seen,
        refzoo.patch(model.module, {"model.layers.1.mlp": torch.zeros_like}),
    ):
        model.generate(PROMPT, 3)
    assert [len(calls) for calls in seen.values()] == [3] * 7
    assert not seen["model.layers.1.mlp"][0].any()
    assert torch.equal(seen["model.layers.1"][0], seen["model.layers.1.attn_residual"][0])
    probs = seen["model.layers.0.self_attn.attend.probs"][0]
    close(probs.tril().sum(-1), torch.ones(probs.shape[:-1]))
    assert torch.equal(model.logits(PROMPT), before)
    with (
        pytest.raises(RefzooError, match="matches nothing"),
        refzoo.capture(model.module, "model.layer.1.mlp"),
    ):
        pass


def test_the_golden_file(golden, tiny, tmp_path):
    tensors, metadata, model = load_file(golden), about(golden), refzoo.load(tiny("qwen3", "q8_0"))
    count = len(metadata["inputs"]["prompt_ids"])
    shapes = {
        "model.layers.0.self_attn.q_proj": (count, 512),
        "model.layers.0.self_attn.q_norm": (count, 8, 64),
        "step.1.model.layers.0": (1, 256),
    }
    assert {key: tensors[key].shape for key in shapes} == shapes
    close(tensors["lm_head"], model.logits(PROMPT))
    assert metadata["inputs"]["token_ids"] == model.generate(PROMPT, 3).token_ids
    assert metadata["inputs"]["leads"][2] == pytest.approx(-float(tensors["step.1.lm_head"].topk(2).values.diff()))
    for name in ("prompt_ids", "token_ids"):
        assert tensors.pop(f"input.{name}").tolist() == metadata["inputs"][name]
    assert (metadata["format_version"], sorted(metadata["order"])) == (4, sorted(tensors))
    shares = [float(tensors[key].abs().max()) / 65504 for key in metadata["order"]]
    assert metadata["float16_shares"] == pytest.approx(shares, rel=0.05)
    assert refzoo.golden(model, tmp_path / "again", prompt=PROMPT, steps=2).read_bytes() == golden.read_bytes()


def test_patterns_and_float64(golden, tiny, tmp_path):
    wide = refzoo.golden(
        tiny("qwen3", "q8_0"), tmp_path / "wide", prompt=PROMPT, steps=1, patterns="model.layers.*", dtype="float64"
    )
    assert about(wide)["order"] == [f"{step}model.layers.{layer}" for step in ("", "step.0.") for layer in (0, 1)]
    model = refzoo.load(tiny("qwen3", "q8_0"), dtype="float64")
    with refzoo.capture(model.module, "model.layers.1") as seen:
        model.logits(PROMPT)
    close(load_file(wide)["model.layers.1"], seen["model.layers.1"][0][0], 1e-12)
    assert refzoo.compare(wide, golden).passed


def test_each_kind_of_candidate(golden, tmp_path, cli):
    tensors = {key: values for key, values in load_file(golden).items() if not key.startswith("input.")}
    save_file(tensors | {"mine": torch.ones(1)}, tmp_path / "port.safetensors")
    np.savez(tmp_path / "port.npz", **{key: values[None].numpy() for key, values in tensors.items()})
    (tmp_path / "arrays").mkdir()
    np.save(tmp_path / "arrays/model.layers.1.npy", tensors["model.layers.1"].half().numpy())
    (tmp_path / "data").mkdir()
    tensors["lm_head"][-1].numpy().tofile(tmp_path / "data/llamacpp-m.bin")
    expected = {
        "port.safetensors": (len(tensors), "float32"),
        "port.npz": (len(tensors), "float32"),
        "arrays": (1, "float16"),
        "data": (1, "ggml"),
    }
    for name, (count, arithmetic) in expected.items():
        run = cli("compare", golden, tmp_path / name, "--json")
        report = json.loads(run.out)
        assert (run.status, report["passed"], report["first_failure"]) == (0, True, None)
        assert (len(report["tensors"]), len(report["not_compared"]), report["arithmetic"]) == (
            count,
            len(tensors) - count,
            arithmetic,
        )
    np.array([1, 2], "<i4").tofile(tmp_path / "data/llamacpp-m-tokens.bin")
    assert cli("compare", golden, tmp_path / "data").status == 2


def test_what_is_never_a_pass(golden, tmp_path, cli):
    layer = load_file(golden)["model.layers.0"]
    for tensors in (
        {"other": layer},
        {"model.layers.0": layer.index_fill(1, torch.tensor(3), torch.nan)},
        {"model.layers.0": layer[:2]},
    ):
        save_file({key: values.contiguous() for key, values in tensors.items()}, tmp_path / "port")
        run = cli("compare", golden, tmp_path / "port")
        assert (run.status, run.out[:6]) == (1, "FAILED")
    with pytest.raises(AssertionError, match="no tensor in common"):
        refzoo.assert_matches(golden, {})


def test_the_report_locates_one_wrong_value(golden):
    tensors = load_file(golden)
    tensors["model.layers.1.mlp.up_proj"][2, 77] += 1e-3
    line = next(line for line in refzoo.compare(golden, tensors).tensors if not line["passed"])
    assert (line["name"], line["position"], line["channel"]) == ("model.layers.1.mlp.up_proj", 2, 77)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda x: x.transpose(0, 1), "transposed layout"),
        (lambda x: x.flip(-1), "another order"),
        (lambda x: x * 8, "constant factor of 8"),
        (lambda x: x.unflatten(-1, (2, -1)).mT.flatten(-2), "adjacent order"),
    ],
)
def test_wrong_layouts(golden, change, cause):
    key = "model.layers.1.self_attn.q_rope"
    assert cause in refzoo.compare(golden, {key: change(load_file(golden)[key])}).likely_cause


def test_without_the_model_it_compares_end_to_end(folder, tiny, tmp_path):
    golden = refzoo.golden(root := folder("qwen3"), tmp_path / "golden", prompt=PROMPT)
    tensors = run_transformers(AutoModelForCausalLM.from_pretrained(root, dtype=torch.bfloat16), golden)
    for lose in (lambda: refzoo.tiny("qwen3", root, seed=5), lambda: shutil.rmtree(root)):
        lose()
        report = refzoo.assert_matches(golden, tensors)
        assert (report.method, "end to end" in report.notes[0]) == ("end to end", True)
    assert refzoo.compare(golden, tensors | {"model.norm": tensors["model.norm"] * 1.2}).first_failure == "model.norm"
    assert refzoo.compare(golden, tensors, model=tiny("qwen3", "f32")).method == "replay"
    with pytest.raises(RefzooError, match="is not the model"):
        refzoo.compare(golden, tensors, model=tiny("qwen3", "q8_0"))


@pytest.mark.parametrize("with_logits", [True, False])
def test_a_near_tie_is_no_failure(tmp_path, with_logits):
    model = tiny_model("llama")
    best, head = int(model.logits(PROMPT)[-1].argmax()), model.module.lm_head.weight.data
    head[best - 1] = head[best] * (1 - 2e-7)
    golden = refzoo.golden(model.save(tmp_path / "model"), tmp_path / "golden", prompt=PROMPT, steps=1)
    inputs = about(golden)["inputs"]
    for token, passes in ((inputs["runners_up"][0], True), (7, False)):
        tensors = run_transformers(AutoModelForCausalLM.from_pretrained(tmp_path / "model"), golden, [token, 0])
        tensors["lm_head"][-1, inputs["runners_up"][0]] += inputs["leads"][0] + 1e-6
        assert (
            refzoo.compare(golden, {k: v for k, v in tensors.items() if with_logits or "lm_head" not in k}).passed
            == passes
        )


def test_a_decision_golden(tiny, tmp_path, cli):
    (tmp_path / "request.json").write_text(json.dumps(REQUEST))
    assert (
        cli("golden", tiny("decision2"), "--request", tmp_path / "request.json", "-o", tmp_path / "golden").status == 0
    )
    tensors, answers = load_file(tmp_path / "golden"), refzoo.load(tiny("decision2")).system_one(**REQUEST)["answers"]
    close(tensors["head.bilinear_term"] + tensors["head.mlp_term"], tensors["head"])
    close(tensors["question.2.probabilities"], torch.tensor(list(answers["urgency"]["probabilities"].values())))
    assert cli("golden", tiny("decision2"), "--prompt", "Hi", "-o", tmp_path / "golden").status == 2


def within_tolerances(ours, theirs):
    """transcribe.cpp's own rule."""
    tolerances = json.loads((ours / "tolerances.json").read_text())
    assert {file.stem for file in theirs.glob("*.f32")} == tolerances.keys() - {"_comment"}
    for name in tolerances.keys() - {"_comment", "dec.logits"}:
        shapes = [json.loads((root / f"{name}.json").read_text())["shape"] for root in (ours, theirs)]
        gaps = np.abs(np.fromfile(ours / f"{name}.f32", "<f4") - np.fromfile(theirs / f"{name}.f32", "<f4"))
        assert (shapes[0], gaps.max() <= tolerances[name]["max_abs"], gaps.mean() <= tolerances[name]["mean_abs"]) == (
            shapes[1],
            True,
            True,
        ), name


@pytest.mark.parametrize(
    ("quant", "samples"),
    [("f32", 7_600), ("f16", 7_450), ("bf16", 7_700), ("q8_0", 7_600), ("q5_0", 7_700), ("q4_0", 7_450)],
)
def test_transcribe_cpp_runs_our_gguf_and_passes(tiny, tmp_path, quant, samples):
    clip, file = write_audio(tmp_path / "clip.wav", noise(samples)), tiny("cohere_asr", quant)
    (tmp_path / "dump").mkdir()
    transcribe_cpp(file, clip, tmp_path / "dump")
    golden = refzoo.golden(file, tmp_path / "golden", audio=clip, steps=0)
    assert len(refzoo.assert_matches(golden, tmp_path / "dump").tensors) == 14
    within_tolerances(refzoo.export_golden(golden, tmp_path / "export"), tmp_path / "dump")


@needs_fixtures
@pytest.mark.parametrize("file", ["model-bf16.gguf", "hub"])
def test_the_fixture_dump(tmp_path, file):
    root = FIXTURES / "cohere"
    golden = refzoo.golden(root / file, tmp_path / "golden", audio=root / "audio/fox.wav")
    assert len(refzoo.assert_matches(golden, root / "transcribe-cpp-dump").tensors) == 14
    within_tolerances(refzoo.export_golden(golden, tmp_path / "export"), root / "transcribe-cpp-dump")
    copy = shutil.copytree(root / "transcribe-cpp-dump", tmp_path / "copy", copy_function=shutil.copyfile)
    (np.fromfile(copy / "enc.block.1.out.f32", "<f4") * 1.05).tofile(copy / "enc.block.1.out.f32")
    assert refzoo.compare(golden, copy).first_failure == "model.encoder.layers.1"
    assert (
        transcribe_cpp(refzoo.load(root / file).save(tmp_path / "ours.gguf", "q8_0"), JFK)
        == refzoo.load(root / file).transcribe(JFK).text
    )


def test_op_vectors_follow_their_formulas(tmp_path):
    recurrent_ops = {"delta_rule", "causal_convolution"}  # test_recurrent_vectors.py checks these.
    with safe_open(refzoo.op_vectors(tmp_path / "vectors"), "pt") as file:
        cases = json.loads(file.metadata()["refzoo"])["cases"]
        for case in cases:
            p, t = case["parameters"], {key: file.get_tensor(f"{case['name']}.{key}") for key in case["tensors"]}
            if case["op"] == "rope":
                pairs = torch.arange(p["rope_dims"] // 2)
                i, j = (pairs, pairs + len(pairs)) if p["use_neox"] else (2 * pairs, 2 * pairs + 1)
                angles = p["position"] * p["freq_scale"] / p["freq_base"] ** (pairs.double() / len(pairs))
                turned = torch.complex(t["k"][:, i], t["k"][:, j]) * torch.exp(1j * angles)
                t["k"][:, i], t["k"][:, j] = turned.real.float(), turned.imag.float()
                close(t["k_out"], t["k"])
            elif case["op"] == "attention":
                q, k, v = (t[key].transpose(0, 1) for key in "qkv")
                close(
                    t["out"],
                    F.scaled_dot_product_attention(q, k, v, t["mask"].bool(), enable_gqa=True)
                    .transpose(0, 1)
                    .flatten(1),
                )
            elif case["op"] == "dequantize":
                assert len(t["out"]) == 8
                assert (t["out"].numpy() == gguf.dequantize(t["blocks"].numpy(), p["ggml_type"])).all()
            elif case["op"] not in recurrent_ops:
                close(
                    t["out"],
                    getattr(F, case["op"])(
                        t["x"], t["weight"].shape, *(t[key] for key in case["tensors"][1:-1]), p["eps"]
                    ),
                )
    assert {case["op"] for case in cases} == {
        "rope",
        "rms_norm",
        "layer_norm",
        "attention",
        "dequantize",
        *recurrent_ops,
    }


def test_a_bad_step_is_never_taken_for_a_near_tie(folder, tmp_path):
    golden = refzoo.golden(root := folder("qwen3"), tmp_path / "golden", prompt=PROMPT)
    logits = load_file(golden)["lm_head"]
    for lose in (lambda: None, lambda: shutil.rmtree(root)):
        lose()
        for step in (0 * logits[0], torch.nan * logits[0]):
            for given in (logits.flatten(), logits.tolist()):
                report = refzoo.compare(golden, {"lm_head": given, "step.2.lm_head": step}, arithmetic="bfloat16")
                assert report.first_failure == "step.2.lm_head"


def test_only_a_padding_frame_may_be_missing_or_extra(tiny, tmp_path):
    golden = refzoo.golden(tiny("cohere_asr"), tmp_path / "golden", audio=noise(7700), steps=0)
    tensors, cross = load_file(golden), "model.decoder.layers.0.encoder_attn"
    states = tensors["model.encoder"]
    assert refzoo.compare(
        golden, {"front_end": tensors["front_end"][:-1], "model.encoder": F.pad(states, (0, 0, 0, 1))}
    ).passed
    for key, values in (
        ("model.encoder", states[:-1]),
        ("model.encoder", F.pad(states, (0, 0, 0, 1), value=torch.nan)),
        (cross, F.pad(tensors[cross], (0, 0, 0, 1))),
    ):
        assert refzoo.compare(golden, {key: values}).first_failure == key


def test_one_narrow_tensor_does_not_loosen_the_others(golden):
    tensors = load_file(golden)
    assert refzoo.compare(golden, tensors | {"lm_head": tensors["lm_head"].half()}).arithmetic == "float32"
