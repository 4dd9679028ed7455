"""The decode step as a CUDA graph."""

import warnings

import pytest
import torch

import refzoo
import simulated_gpu
from helpers import GPU, needs_simulation, noise
from refzoo.fast.cuda.graph_step import GraphStep
from refzoo.loaders.families import FAMILIES

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore:.*token limit")]
PROMPTS = [[5, 6, 7, 8, 9], [300], [1, 2]]
REFUSED = {"qwen3_moe": "other experts", "qwen3_5": "recurrent", "qwen3_5_moe": "recurrent"}


@pytest.fixture
def captures(monkeypatch):
    """A capture fails on a sync or an upload, on the simulated GPU as on a real one."""
    made = []
    capture = GraphStep._capture
    monkeypatch.setattr(GraphStep, "_capture", lambda *arguments: made.append(capture(*arguments)) or made[-1])
    return made


@pytest.mark.parametrize("architecture", [*FAMILIES, "cohere_asr"])
def test_a_family_is_captured_or_refused_by_name(tiny, captures, architecture):
    def decode(model):
        if model.task == "speech":
            return model.transcribe([noise(5000), noise(3000, 1)], max_new_tokens=11)
        return model.generate(PROMPTS, 11)

    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        graphed = decode(refzoo.load(tiny(architecture), GPU, cuda_graph=True))
    assert graphed == decode(refzoo.load(tiny(architecture), GPU))
    reasons = [str(warning.message) for warning in said if "cuda_graph" in str(warning.message)]
    if architecture in REFUSED:
        (reason,) = reasons
        assert REFUSED[architecture] in reason
        assert reason.endswith(f"({architecture})")
    assert (len(captures), len(reasons)) == ((0, 1) if architecture in REFUSED else (1, 0))


def test_a_split_model_is_refused(tiny, captures):
    with pytest.warns(UserWarning, match="lies on several devices"):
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
def test_a_planted_sync_or_upload_fails_the_capture(tiny, plant, fault):
    model = refzoo.load(tiny("qwen3"), GPU, cuda_graph=True)
    model.module.model.layers[0].attn_residual.forward = plant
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
