"""Packed equals dense, fused equals the modules, and the kernels on awkward sizes."""

import subprocess
import sys
from functools import partial
from itertools import product

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import refzoo
from helpers import (
    ARCHITECTURES,
    DEVICES,
    FIXTURES,
    SMOL,
    close,
    needs_fixtures,
    nmse,
    noise,
    outputs,
    random_blocks,
    stored_blocks,
)
from refzoo.batching import pad_right
from refzoo.fast.cpu import dense, races
from refzoo.fast.cpu.block_kernels import MOST_STREAMS
from refzoo.fast.cpu.tiles import LAYOUTS
from refzoo.fast.fused.fused_step import FusedStep
from refzoo.fast.packed import matrix_class
from refzoo.ops import RopeConfig
from refzoo.speech.transcribing import pad_clips
from refzoo.tiny_models import tiny_model
from training_data import CHATS

PROMPTS = [[5, 6, 7, 8, 9], [300], [1, 2]]


@pytest.mark.parametrize("kind", [*LAYOUTS, "F16", "BF16", "IQ3_S"])
@pytest.mark.parametrize("rows", [1, 17, 70])
def test_kernels_on_rows_that_do_not_fill_a_tile(tmp_path, monkeypatch, kind, rows):
    torch.manual_seed(rows)
    data = random_blocks(kind, rows, 512)
    stored, cpu = stored_blocks(tmp_path, kind, data), torch.device("cpu")
    matrix, dense = (
        matrix_class(stored, cpu)(stored, cpu),
        torch.from_numpy(gguf.dequantize(data.numpy(), gguf.GGMLQuantizationType[kind])),
    )
    assert torch.equal(torch.cat([piece for _, piece in matrix.pieces(32 * 512)]), dense)
    assert torch.equal(matrix.look_up(ids := torch.tensor([rows - 1, 0, rows // 2, 0])), dense[ids])
    for batch, by_kernel in product((1, 2, 3, 4, 11, 400), (True, False)):
        monkeypatch.setattr(races, "fastest_streams", lambda *_, count=MOST_STREAMS if batch == 2 else 1: count)
        monkeypatch.setattr(matrix, "_kernel_is_faster", lambda batch, choice=by_kernel: choice)
        x = torch.randn(batch, 512)
        # A float32 sum's error scales with the size of its terms, however small the result.
        assert ((matrix.multiply(x) - x.double() @ dense.double().T).abs() <= 1e-6 * (x.abs() @ dense.abs().T)).all()


@pytest.mark.parametrize("threads", [1, 2, 6])
@pytest.mark.parametrize("rows", [256, 258, 257])
def test_threaded_rows_equal_the_plain_layer(monkeypatch, threads, rows):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    torch.manual_seed(rows)
    layer, x = torch.nn.Linear(512, rows), torch.randn(1, 1, 1024)[..., ::2].requires_grad_()

    def results():
        y = layer(x)
        return y, *torch.autograd.grad(y.square().sum(), (x, layer.weight, layer.bias))

    expected = results()
    monkeypatch.setattr(dense, "threading_gain", lambda weights: 2.0)
    dense.speed_up_rows(layer)
    assert type(layer) is dense.ThreadedLinear
    torch.testing.assert_close(results(), expected)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize("quant", [None, "bf16", "f16", "q8_0", "q4_0"])
def test_packed_equals_dense(tiny, architecture, quant, device):
    dense, packed = (refzoo.load(tiny(architecture, quant), device, packed=packed) for packed in (False, True))
    assert packed.packed == (quant is not None)
    weights = dense.module.state_dict()
    assert all(torch.equal(values, weights.pop(name)) for name, values in packed.module.state_dict().items())
    assert not weights
    if architecture == "qwen3_5":
        # Its gated norm magnifies float32's rounding past the bound, in the dense model too. So each product is
        # checked in float32, and the whole in float64.
        generator = torch.Generator().manual_seed(0)
        for path, layer in dense.module.named_modules():
            if isinstance(layer, torch.nn.Linear):
                x = torch.randn(14, layer.in_features, generator=generator).to(device)
                close(packed.module.get_submodule(path)(x), layer(x), 2e-5)
        dense, packed = (refzoo.load(tiny(architecture, quant), device, "float64", packed) for packed in (False, True))
    close(outputs(packed), outputs(dense), 2e-5)


@needs_fixtures
@pytest.mark.parametrize(
    "file",
    [
        "qwen3/hub",
        "qwen3/model-q8_0.gguf",
        "qwen3/model-q4_k_m.gguf",
        "decision2/package",
        "decision2/model-q8_0.gguf",
        "cohere/hub",
        "cohere/model-bf16.gguf",
        "cohere/model-q8_0.gguf",
    ],
)
def test_packed_equals_dense_on_the_fixtures(file):
    close(outputs(refzoo.load(FIXTURES / file, packed=True)), outputs(refzoo.load(FIXTURES / file)), 1e-4)


def test_packed_smollm2_gives_the_same_tokens(smol):
    assert refzoo.load(SMOL, packed=True).generate("Once upon a time", 24) == smol.generate("Once upon a time", 24)


@torch.inference_mode()
def run_steps(step, prompts, count=4):
    logits = [step(pad_right(prompts, device=next(step.module.parameters()).device))]
    return torch.stack(
        logits + [step(torch.full_like(logits[0][:, :1], 40 + n, dtype=torch.long)).clone() for n in range(count)]
    )


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("quant", ["f32", "bf16", "q5_0"])
@pytest.mark.parametrize(
    ("architecture", "changes"),
    [
        ("qwen3", {}),
        ("llama", {"attention_bias": True, "mlp_bias": True}),
        ("cohere_asr", {}),
    ],
)
def test_the_fused_step_equals_the_modules(tmp_path, architecture, changes, quant, threads, request):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(threads)
    module = refzoo.load(tiny_model(architecture, **changes).save(tmp_path / "m.gguf", quant), packed=True).module
    for prompts in (PROMPTS[:1], PROMPTS):
        clips = [noise(3000 + 2000 * row) for row in range(len(prompts))]
        bound = {"memory": module.encode(*pad_clips(clips))} if architecture == "cohere_asr" else {}
        lengths = list(map(len, prompts))
        fused, plain = FusedStep(module, lengths, pytest.fail, **bound), refzoo.CachedStep(module, lengths, **bound)
        close(run_steps(fused, prompts), run_steps(plain, prompts), 2e-5)
        assert fused.fusion


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("quant", ["f32", "q5_0"])
@pytest.mark.parametrize("architecture", ["qwen3_5", "qwen3_5_moe"])
def test_the_fused_delta_net_is_as_exact_as_the_modules(tiny, architecture, quant, threads, request):
    """Its gated norm magnifies float32's rounding, so both are measured against float64."""
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(threads)
    path = tiny(architecture, quant)
    module = refzoo.load(path, packed=True).module
    exact = run_steps(refzoo.CachedStep(refzoo.load(path, dtype="float64").module, [5, 1, 2]), PROMPTS)
    fused = FusedStep(module, [5, 1, 2], pytest.fail)
    their_error = nmse(run_steps(refzoo.CachedStep(module, [5, 1, 2]), PROMPTS), exact)
    our_error = nmse(run_steps(fused, PROMPTS), exact)
    assert our_error < 4 * their_error < 1e-9
    assert fused.fusion


@pytest.mark.parametrize(("architecture", "changes"), [("qwen3", {"rope": RopeConfig(width=32)}), ("qwen3_5", {})])
def test_the_fused_step_gives_way_to_hooks_and_comes_back(architecture, changes):
    model = tiny_model(architecture, **changes)
    model.tokenizer.end_ids = ()
    expected = model.generate("It is", 40, temperature=2, seed=0)
    model.fused = True
    stream = model.stream("It is", 40, temperature=2, seed=0)
    next(stream), next(stream)
    with refzoo.capture(model.module, "*") as seen, pytest.warns(UserWarning, match="a hook watches"):
        next(stream)
    assert all(seen.values())
    assert list(stream)
    assert stream.generation == expected


@torch.inference_mode()
def test_a_recurrent_state_that_autocast_has_narrowed_is_not_misread():
    module = tiny_model("qwen3_5").module

    def last_logits(step):
        run_steps(step, PROMPTS, 2)
        ids = torch.full((3, 1), 7)
        with torch.autocast("cpu", torch.bfloat16):
            step(ids)
        return torch.stack([step(ids) for _ in range(3)])

    fused = last_logits(FusedStep(module, [5, 1, 2], lambda reason: None))
    # A difference in the last bit of a float32 may round to another bfloat16. A misread state gives over 1.
    assert nmse(fused, last_logits(refzoo.CachedStep(module, [5, 1, 2]))) < 1e-3


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.filterwarnings("ignore:.*token limit")
def test_the_graph_step_gives_the_same_tokens(tiny, device):
    graphed, plain = (refzoo.load(tiny("qwen3"), device, cuda_graph=flag) for flag in (True, False))
    assert graphed.generate(PROMPTS, 19, temperature=1, seed=1) == plain.generate(PROMPTS, 19, temperature=1, seed=1)
    graphed, plain = (refzoo.load(tiny("cohere_asr"), device, cuda_graph=flag) for flag in (True, False))
    assert graphed.transcribe(noise(5000)) == plain.transcribe(noise(5000))


def test_goldens_lora_and_saving_work_on_a_packed_model(tiny, tmp_path):
    for packed in (False, True):
        model = refzoo.load(tiny("llama", "q8_0"), packed=packed)
        refzoo.golden(model, tmp_path / f"golden-{packed}", prompt="It is", steps=1)
        refzoo.finetune(model, CHATS, tmp_path / f"tuned-{packed}.gguf", epochs=2)
        model.save(tmp_path / f"saved-{packed}.gguf", "q8_0")
    assert refzoo.compare(tmp_path / "golden-False", load_file(tmp_path / "golden-True"), packed=True).passed
    tuned = [outputs(refzoo.load(tmp_path / f"tuned-{packed}.gguf")) for packed in (False, True)]
    assert nmse(*tuned) < 1e-6 * nmse(tuned[0], outputs(model))
    assert np.array_equal(*(np.fromfile(tmp_path / f"saved-{packed}.gguf", np.uint8) for packed in (False, True)))


def test_compiled_code_is_cached_between_runs(tiny):
    refzoo.load(tiny("qwen3", "q8_0"), packed=True).generate("It is", 3)
    script = "from refzoo.fast.cpu import block_kernels as k, instructions as i, program as p;"
    script += "print(k.row_kernel('Q8_0').cache_hits, p.compiled(i.norm).cache_hits)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == ["1", "1"]


def test_packed_weights_follow_a_dtype_and_refuse_changes(tiny):
    model = refzoo.load(tiny("qwen3", "q8_0"), packed=True)
    with pytest.raises(refzoo.RefzooError, match="cannot be changed"):
        model.module.lm_head.weight.zero_()
    with pytest.raises(refzoo.RefzooError, match="cannot be changed"):
        model.module.load_state_dict(model.module.state_dict(), strict=False)
    model.module.double()
    close(outputs(model), outputs(refzoo.load(tiny("qwen3", "q8_0"), dtype="float64")), 1e-12)
