"""What keeps CUDA right and can be checked on the CPU. tests/gpu has the rest."""

import subprocess
import sys
from contextlib import ExitStack
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file
from torch.nn import functional as F

import refzoo
from helpers import ROOT, close, noise
from refzoo import RefzooError
from refzoo.loaders.memory import free_memory
from refzoo.ops import Attention, attention, causal_mask
from refzoo.training.gradients import own_random_numbers, seed_generators
from training_data import CHATS

without_a_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
OPERATIONS = [torch.backends.cuda.matmul, torch.backends.cudnn.conv, torch.backends.mkldnn.matmul]


@pytest.mark.parametrize("queries", [1, 5, 40])
@pytest.mark.parametrize("mask_rows", [None, 1, "all"])
@pytest.mark.parametrize("has_bias", [False, True])
def test_sdpa_gets_as_many_key_heads_as_query_heads(monkeypatch, queries, mask_rows, has_bias):
    """CUDA's memory-efficient kernel takes nothing else. The keys are copied only where the mask would be larger."""
    calls = []
    sdpa = F.scaled_dot_product_attention
    monkeypatch.setattr(F, "scaled_dot_product_attention", lambda *a, **k: calls.append((a, k)) or sdpa(*a, **k))
    torch.manual_seed(0)
    q, k, v = torch.randn(2, queries, 6, 8), torch.randn(2, 50, 2, 8), torch.randn(2, 50, 2, 8)
    mask = causal_mask(torch.randint(50, (2, 1 if mask_rows == 1 else queries)), 50) if mask_rows else None
    bias = torch.randn(2, 6, queries, 50) if has_bias else None
    close(Attention(0.3)(q, k, v, mask, bias), Attention(0.3, explicit=True)(q, k, v, mask, bias))
    (((given_q, given_k, *_), keywords),) = calls
    assert given_q.shape[1] == given_k.shape[1]
    assert not keywords.get("enable_gqa")
    assert (given_k.data_ptr() == k.data_ptr()) == (queries < 40 and not has_bias)


def test_cudnns_attention_is_off_during_the_call_only(monkeypatch):
    monkeypatch.setattr(F, "scaled_dot_product_attention", lambda *_, **__: torch.backends.cuda.cudnn_sdp_enabled())
    assert attention._without_cudnn(None, None, None, None, 0.0, scale=1.0) is False
    assert torch.backends.cuda.cudnn_sdp_enabled()


def by_the_old_switches(stack):
    stack.callback(torch.set_float32_matmul_precision, "highest")
    torch.set_float32_matmul_precision("medium")
    return lambda: (torch.get_float32_matmul_precision(), torch.backends.cudnn.allow_tf32)


def by_the_new_switches(stack):
    for operation, precision in zip(OPERATIONS, ("tf32", "ieee", "bf16"), strict=True):
        stack.callback(setattr, operation, "fp32_precision", operation.fp32_precision)
        operation.fp32_precision = precision
    return tuple


def by_autocast(stack):
    stack.enter_context(torch.autocast("cpu", torch.bfloat16))
    return lambda: torch.is_autocast_enabled("cpu")


@pytest.mark.parametrize("lower_the_precision", [by_the_old_switches, by_the_new_switches, by_autocast])
def test_goldens_and_replays_are_true_float32_and_restore_the_settings(tmp_path, lower_the_precision):
    model = refzoo.tiny_model("cohere_asr")
    given = {"audio": noise(3000), "steps": 1}
    expected = refzoo.golden(model, tmp_path / "expected", **given)
    seen = set()
    model.module.proj_out.register_forward_hook(lambda *_: seen.update(one.fp32_precision for one in OPERATIONS))
    with ExitStack() as stack:
        read = lower_the_precision(stack)
        before = read(), [operation.fp32_precision for operation in OPERATIONS]
        close(load_file(refzoo.golden(model, tmp_path / "made", **given)), load_file(expected), 0)
        assert refzoo.assert_matches(expected, expected, model=model).method == "replay"
        assert (read(), [operation.fp32_precision for operation in OPERATIONS]) == before
    assert seen == {"ieee"}


def test_only_the_generators_of_the_gpus_in_use_are_seeded_and_restored(monkeypatch, recwarn):
    generators = [torch.Generator() for _ in range(4)]
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(torch.cuda, "default_generators", generators)
    monkeypatch.setattr(torch.cuda, "get_rng_state", lambda number: generators[number].get_state())
    monkeypatch.setattr(torch.cuda, "set_rng_state", lambda state, number: generators[number].set_state(state))
    before = [generator.initial_seed() for generator in generators]
    devices = [torch.device("cpu"), torch.device("cuda:2")]
    with own_random_numbers(devices):
        seed_generators(7, devices)
        assert [generator.initial_seed() == 7 for generator in generators] == [False, False, True, False]
    assert [generator.initial_seed() for generator in generators] == before
    assert not recwarn


def test_training_on_the_cpu_touches_no_gpu(tmp_path, monkeypatch):
    for name in ("get_rng_state", "manual_seed_all"):
        monkeypatch.setattr(torch.cuda, name, lambda *_: pytest.fail("a GPU's generator was touched"))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    state = torch.get_rng_state()
    refzoo.finetune(refzoo.tiny_model("qwen3"), CHATS, tmp_path / "out", max_steps=1, dropout=0.1)
    assert torch.equal(torch.get_rng_state(), state)


def test_a_gpus_free_memory_includes_what_pytorch_holds_unused(monkeypatch):
    figures = SimpleNamespace(mem_get_info=(100, 900), memory_reserved=50, memory_allocated=20)
    for name, figure in vars(figures).items():
        monkeypatch.setattr(torch.cuda, name, lambda device, figure=figure: figure)
    assert free_memory(torch.device("cuda:1")) == 130


@without_a_gpu
@pytest.mark.parametrize("options", [{"device": "auto"}, {"gpu_layers": 0}, {"device": {"": "cpu", "lm_head": "cpu"}}])
def test_without_a_gpu_these_mean_the_cpu(tiny, options):
    model = refzoo.load(tiny("qwen3", "q8_0"), packed=True, **options)
    assert (set(model.devices.values()), model.fused) == ({torch.device("cpu")}, True)


@without_a_gpu
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"gpu_layers": 3}, "gpu_layers: the device cuda:0 is not available"),
        ({"device": {"": "cpu", "lm_head": 0}}, "the device cuda:0 is not available"),
        ({"gpu_layers": 1.5}, "gpu_layers must be a whole number"),
        ({"gpu_layers": True}, "gpu_layers must be a whole number"),
        ({"gpu_layers": 1, "device": "auto"}, "leave out gpu_layers"),
        ({"device": ","}, "must be cpu, cuda or cuda:N"),
        ({"device": {}}, "must be cpu, cuda or cuda:N"),
    ],
)
def test_what_cannot_be_done_is_refused_before_the_file_is_opened(options, message):
    with pytest.raises(RefzooError, match=message):
        refzoo.load("no such file.gguf", **options)


def test_a_loaded_model_is_not_spread_again(tmp_path):
    for options in ({"gpu_layers": 0}, {"device": "auto"}):
        with pytest.raises(RefzooError, match="already loaded"):
            refzoo.evaluate(refzoo.tiny_model("qwen3"), CHATS, **options)


@without_a_gpu
def test_make_gpu_says_that_there_is_none_and_fails(tmp_path):
    done = subprocess.run([sys.executable, ROOT / "benchmarks/gpu.py"], cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stderr[:15], list(tmp_path.iterdir())) == (1, "There is no GPU", [])
