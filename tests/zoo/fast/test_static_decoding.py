"""`compile=True`, and what it shares with `cuda_graph=True`: grouped experts, and a decoder that is kept."""

import pickle
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib import import_module

import pytest
import torch
from torch import nn

import refzoo
import toy_family
from helpers import nmse, noise
from refzoo.batching import pad_right
from refzoo.fast import stand_ins
from refzoo.ops import GatedFeedForward, RMSNorm

pytestmark = pytest.mark.filterwarnings("ignore:.*token limit", "error:.*falls back")
PROMPTS = [[5, 6, 7, 8, 9], [300], [1, 2]]


@torch.inference_mode()
def logits(model, prompts=PROMPTS, plain=False):
    lengths = list(map(len, prompts))
    step = refzoo.CachedStep(model.module, lengths) if plain else model._step(model.module, lengths, 4)
    step(pad_right(prompts))
    return torch.stack([step(torch.full((len(prompts), 1), token)) for token in (5, 6, 7)]).float()


def assert_as_plain(model, prompts=PROMPTS):
    assert nmse(logits(model, prompts), logits(model, prompts, plain=True)) < 1e-10


@pytest.fixture
def graphs(monkeypatch):
    """Those that Dynamo traces. They run as they are, without Inductor."""
    traced = []
    monkeypatch.setattr(
        torch, "compile", partial(torch.compile, backend=lambda graph, _: traced.append(graph) or graph)
    )
    stand_ins._compiled_for.cache_clear()
    yield traced
    stand_ins._compiled_for.cache_clear()


@pytest.fixture
def scalar_code():
    """Inductor's search for vector instructions would take longer than the tests."""
    with import_module("torch._inductor.config").patch({"cpp.vec_isa_ok": False}):
        yield


@pytest.mark.oracle
@pytest.mark.parametrize(("family", "kinds"), [("qwen3", 1), ("qwen3_5", 2), ("qwen3_moe", 1)])
def test_the_contract_holds_through_inductor(tiny, scalar_code, family, kinds):
    """Cached and padded equals one pass alone. Each kind of block compiles once, for all layers, tokens and calls."""
    torch.compiler.reset()
    counts = torch._dynamo.utils.counters["stats"]
    counts.clear()
    model = refzoo.load(tiny(family), compile=True)
    for prompts in (PROMPTS, [[3] * 40, [4, 5], [6]]):
        for row, stepped in zip(prompts, logits(model, prompts).unbind(1), strict=True):
            assert nmse(stepped, model.logits([*row, 5, 6, 7])[-3:]) < 1e-10
    assert model.generate(PROMPTS, 9) == refzoo.load(tiny(family)).generate(PROMPTS, 9)
    assert counts["unique_graphs"] == kinds


@pytest.mark.oracle
def test_compiled_blocks_follow_hooks_and_edits(tiny, graphs, monkeypatch):
    model = refzoo.load(tiny("qwen3"), compile=True)
    mlp = model.module.model.layers[1].mlp
    assert_as_plain(model)
    with mlp.register_forward_hook(lambda module, inputs, output: -output):
        assert_as_plain(model)
    mlp.forward = torch.tanh
    with pytest.warns(UserWarning, match="compile falls back to the plain modules: a module has had a method replaced"):
        assert_as_plain(model)
    del mlp.forward
    assert_as_plain(model)
    assert len(graphs) == 1

    monkeypatch.setattr(RMSNorm, "forward", lambda self, x: x.tanh())
    assert_as_plain(model)
    model.module.model.layers[1].self_attn.attend.scale = 1.0
    monkeypatch.setattr(stand_ins, "MOST_COMPILATIONS", 1)
    with pytest.warns(UserWarning, match="compile falls back to the plain modules: torch.compile failed"):
        assert_as_plain(model)


@pytest.mark.oracle
def test_speech_is_compiled(tiny, graphs):
    compiled, plain = (refzoo.load(tiny("cohere_asr"), compile=flag) for flag in (True, False))
    assert compiled.transcribe(noise(3000), max_new_tokens=4) == plain.transcribe(noise(3000), max_new_tokens=4)
    assert len(graphs) == 1


@pytest.mark.parametrize("option", ["compile", "cuda_graph"])
@pytest.mark.parametrize("family", ["qwen3", "qwen3_5"])
def test_a_patch_on_attention_sees_no_empty_slot(tiny, family, option):
    model = refzoo.load(tiny(family), **{option: True})
    with refzoo.patch(model.module, {"*.probs": lambda probs: torch.ones_like(probs) / probs.shape[-1]}):
        assert_as_plain(model)


@pytest.mark.parametrize("other", ["fused", "packed"])
def test_what_cannot_be_compiled_is_refused(tiny, other):
    with pytest.raises(refzoo.RefzooError, match=f"{other}.* compile"):
        refzoo.load(tiny("qwen3"), compile=True, **{other: True})


def test_stacked_experts_are_still_the_modules_own(tiny):
    model, plain = (refzoo.load(tiny("qwen3_moe"), cuda_graph=flag) for flag in (True, False))
    experts = model.module.model.layers[0].mlp.experts
    addresses = [expert.up_proj.weight.data_ptr() for expert in experts]
    assert addresses[1] - addresses[0] == experts[0].up_proj.weight.nbytes
    assert_as_plain(model)
    assert addresses == [expert.up_proj.weight.data_ptr() for expert in experts]
    torch.testing.assert_close(model.module.state_dict(), plain.module.state_dict(), rtol=0, atol=0)
    assert len(pickle.dumps(model)) < 1.1 * len(pickle.dumps(plain))

    for expert in experts:
        expert.up_proj.weight.data.neg_()
    assert_as_plain(model)
    for expert in experts[1:]:
        expert.down_proj.weight = nn.Parameter(2 * expert.down_proj.weight.detach())
    assert_as_plain(model)
    with experts[1].register_forward_hook(lambda module, inputs, output: -output):
        assert_as_plain(model)
    model.module(torch.tensor(PROMPTS[:1])).sum().backward()
    assert any(expert.down_proj.weight.grad is not None for expert in experts[1:])


@pytest.mark.parametrize("edit", ["activation", "tie", "class"])
def test_changed_experts_run_one_by_one(tiny, monkeypatch, edit):
    model = refzoo.load(tiny("qwen3_moe"), cuda_graph=True)
    experts = model.module.model.layers[0].mlp.experts
    logits(model)
    if edit == "activation":
        experts[1].act_fn = nn.ReLU().eval()
    elif edit == "tie":
        experts[1].up_proj.weight = experts[0].up_proj.weight
    else:
        monkeypatch.setattr(GatedFeedForward, "forward", lambda self, x: x)
    with pytest.warns(UserWarning, match="some experts are packed, wrapped or changed"):
        assert_as_plain(model)


def test_any_state_of_fixed_size_is_carried_and_no_other(monkeypatch):
    model = refzoo.tiny_model("toy")
    model.cuda_graph = True
    for prompts in (PROMPTS, PROMPTS[::-1]):
        assert_as_plain(model, prompts)
    monkeypatch.setattr(toy_family.Total, "begin", lambda self, _: vars(self).update(n=getattr(self, "n", 0) + 1))
    with pytest.warns(UserWarning, match="state has no fixed size"):
        assert_as_plain(model)


def test_threads_share_no_cache(tiny):
    kept, plain = (refzoo.load(tiny("qwen3_5"), cuda_graph=flag) for flag in (True, False))
    with ThreadPoolExecutor(3) as pool:
        generated = list(pool.map(lambda prompt: kept.generate(prompt, 5), PROMPTS * 2))
    assert generated == [plain.generate(prompt, 5) for prompt in PROMPTS] * 2
