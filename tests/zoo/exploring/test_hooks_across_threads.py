"""Reading a model's insides in one thread leaves another thread's calls as they are."""

from concurrent.futures import ThreadPoolExecutor
from threading import current_thread, main_thread

import pytest
import torch
from safetensors.torch import load_file

import refzoo
from helpers import REQUEST, same_json

SMALL = {"hidden_size": 32, "intermediate_size": 48}


def interleaved(module, ours, theirs):
    """Runs `theirs` in another thread, in the middle of each pass of `ours`. Gives our result, and all of theirs."""
    results = []
    layer = module.model.layers[1]
    forward = layer.forward

    def switch(*arguments):
        if current_thread() is main_thread():
            results.append(pool.submit(theirs).result())
        return forward(*arguments)

    layer.forward = switch
    with ThreadPoolExecutor(1) as pool:
        found = ours()
    del layer.forward
    assert results
    return found, results


def captured(model):
    with refzoo.capture(model.module, "*.probs", "model.norm") as seen:
        model.logits([5, 6, 7])
    return seen


def routed(model):
    with refzoo.router_logits(model.module) as seen:
        model.logits([5, 6, 7])
    return seen


READINGS = {
    "activations": lambda model: model.activations([[5, 6, 7]], "**"),
    "capture": captured,
    "router_logits": routed,
    "patching": lambda model: refzoo.patching_effects(model, [5, 6], [7, 6], "*.0.mlp", torch.sum).effects,
}


@pytest.mark.parametrize("name", READINGS)
def test_both_threads_get_what_they_would_alone(name):
    model = refzoo.tiny_model("qwen3_moe", **SMALL)

    def ours():
        return READINGS[name](model)

    def theirs():
        return model.logits([8, 9, 10, 11])

    found, others = interleaved(model.module, ours, theirs)
    torch.testing.assert_close(found, ours(), atol=0, rtol=0)
    torch.testing.assert_close(others, [theirs()] * len(others), atol=0, rtol=0)


def test_a_golden_records_only_its_own_thread(tmp_path):
    model = refzoo.tiny_model("qwen3", **SMALL)

    def ours():
        return load_file(refzoo.golden(model, tmp_path / "golden", prompt=[5, 6, 7], steps=1))

    found, _ = interleaved(model.module, ours, lambda: model.logits([8, 9]))
    torch.testing.assert_close(found, ours())


@pytest.mark.filterwarnings("error")
def test_another_threads_batch_is_not_told_of_hooks():
    model = refzoo.tiny_model("qwen3", **SMALL)
    with refzoo.capture(model.module, "model.norm"), ThreadPoolExecutor(1) as pool:
        replies = pool.submit(model.generate, [[5, 6, 7], [8]], 1).result()
    assert len(replies) == 2


def test_an_explanation_is_of_its_own_state():
    model = refzoo.tiny_model("decision2")

    def ours():
        why = model.explain("Broken.", REQUEST["questions"]["angry"], method="gradient")
        return why.terms, why.weights

    found, others = interleaved(model.module, ours, lambda: model.system_one(**REQUEST))
    torch.testing.assert_close(found, ours())
    for response in others:
        same_json(response, model.system_one(**REQUEST))


def test_a_patch_holds_in_every_thread_with_that_threads_tokens():
    model = refzoo.tiny_model("qwen3", **SMALL)
    plain = model.logits([8, 9])
    with refzoo.patch(model.module, {"model.norm": lambda x, site: x + site.last_prompt_token[..., None]}):
        found, (other,) = interleaved(model.module, lambda: model.logits([5, 6, 7]), lambda: model.logits([8, 9]))
        assert torch.equal(found, model.logits([5, 6, 7]))
    assert (other != plain).any(1).tolist() == [False, True]
