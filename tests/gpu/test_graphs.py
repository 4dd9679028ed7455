"""The decode step as a CUDA graph."""

import copy

import pytest
import torch
from torch.nn import functional as F

import refzoo
import simulated_gpu
from helpers import GPU, needs_simulation, nmse, noise
from refzoo.loaders.families import FAMILIES

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore:.*token limit", "error:cuda_graph")]
PROMPTS = [[5, 6, 7, 8, 9], [300], [1, 2]]


@pytest.fixture
def captures(monkeypatch):
    """A capture fails on a sync or an upload, on the simulated GPU as on a real one."""
    made = []
    graph = torch.cuda.CUDAGraph
    monkeypatch.setattr(torch.cuda, "CUDAGraph", lambda: made.append(graph()) or made[-1])
    return made


@pytest.mark.parametrize("architecture", [*FAMILIES, "cohere_asr"])
def test_a_family_is_captured(tiny, captures, architecture):
    def decode(model):
        if model.task == "speech":
            return model.transcribe([noise(5000), noise(3000, 1)], max_new_tokens=11)
        return model.generate(PROMPTS, 11)

    assert decode(refzoo.load(tiny(architecture), GPU, cuda_graph=True)) == decode(refzoo.load(tiny(architecture), GPU))
    assert len(captures) == 1


def test_a_second_generation_captures_nothing_and_finds_nothing_left(tiny, captures):
    graphed, plain = refzoo.load(tiny("qwen3_5_moe"), GPU, cuda_graph=True), refzoo.load(tiny("qwen3_5_moe"))
    graphed.generate([[9] * 12] * 3, 4)
    kept = graphed._shelf.take()
    with torch.inference_mode():
        for held in (*kept.cache.keys, *kept.cache.values):
            held.fill_(torch.nan)
    graphed._shelf.put(kept)
    # The first row ends amid the steps that are launched together, and the others go on.
    end = plain.generate(PROMPTS[0], 3).token_ids[-1]
    graphed.tokenizer.end_ids = plain.tokenizer.end_ids = (end,)
    assert graphed.generate(PROMPTS, 6) == plain.generate(PROMPTS, 6)
    assert len(captures) == 1
    assert copy.deepcopy(graphed)._shelf.take() is None


def test_two_live_streams_have_a_graph_each(tiny, captures):
    graphed, plain = refzoo.load(tiny("qwen3_5"), GPU, cuda_graph=True), refzoo.load(tiny("qwen3_5"))
    graphed.generate([1], 2)

    @torch.inference_mode()
    def logits(model):
        steps = [model._step(model.module, [1], 3) for _ in range(2)]
        turns = enumerate(steps * 3)
        return torch.cat([step(torch.tensor([[token]], device=model.device)).cpu() for token, step in turns])

    assert nmse(logits(graphed), logits(plain)) < 1e-8
    assert len(captures) == 2


def test_experts_in_bfloat16_are_captured_as_grouped_products(tiny, captures, monkeypatch):
    if torch.cuda.get_device_capability(GPU)[0] not in (9, 10):
        pytest.skip("grouped_mm waits for this GPU")
    calls = []
    grouped_mm = F.grouped_mm
    monkeypatch.setattr(F, "grouped_mm", lambda *given, offs: calls.append(1) or grouped_mm(*given, offs=offs))

    @torch.inference_mode()
    def logits(cuda_graph):
        model = refzoo.load(tiny("qwen3_moe"), GPU, "bfloat16", cuda_graph=cuda_graph)
        step = model._step(model.module, [1, 1], 3)
        return torch.cat([step(torch.tensor([[token], [9]], device=GPU)).cpu().float() for token in range(3)])

    assert nmse(logits(True), logits(False)) < 1e-3  # bfloat16 has 8 bits.
    assert calls
    assert len(captures) == 1


def test_a_split_model_is_refused(tiny, captures):
    with pytest.warns(UserWarning, match="is on several devices"):
        graphed = refzoo.load(tiny("qwen3"), GPU, gpu_layers=2, cuda_graph=True).generate(PROMPTS, 4)
    assert (graphed, captures) == (refzoo.load(tiny("qwen3")).generate(PROMPTS, 4), [])


def test_an_edit_in_the_middle_of_a_stream_is_followed(tiny, captures):
    def logits(cuda_graph):
        model = refzoo.load(tiny("qwen3"), GPU, cuda_graph=cuda_graph)
        step = model._step(model.module, [2], 4)
        with torch.inference_mode():
            step(torch.tensor([[1, 2]], device=GPU))
            step(torch.tensor([[3]], device=GPU))
            model.module.model.norm.eps = 1.0
            return step(torch.tensor([[4]], device=GPU))

    torch.testing.assert_close(logits(True).cpu(), logits(False).cpu())
    assert len(captures) == 2


@needs_simulation
@pytest.mark.parametrize(
    ("plant", "fault"), [(lambda x: x * float(x.max()), "syncs"), (lambda x: x + torch.ones(1).to(x), "uploads")]
)
def test_a_planted_sync_or_upload_fails_the_capture(tiny, monkeypatch, plant, fault):
    model = refzoo.load(tiny("qwen3"), GPU, cuda_graph=True)
    monkeypatch.setattr(torch.nn.Identity, "forward", staticmethod(plant))
    with pytest.raises(RuntimeError, match=f"capturing: .* {fault}"):
        model.generate(PROMPTS, 3)


@needs_simulation
def test_the_host_waits_once_in_eight_tokens(tiny):
    model = refzoo.load(tiny("qwen3"), GPU, cuda_graph=True)
    model.tokenizer.end_ids = ()

    def waits(tokens):
        simulated_gpu.counts.clear()
        model.generate(PROMPTS[0], tokens)
        return simulated_gpu.counts["syncs"] + simulated_gpu.counts["uploads"]

    waits(8)
    assert waits(24) - waits(8) == 2
