"""Hooks and plots on a block that stands at two places, on a layer with no attention, and on a wrapped module."""

import copy
import inspect

import numpy as np
import pytest
import torch
from matplotlib.figure import Figure
from torch import nn

import refzoo
import toy_family
from refzoo import RefzooError, plots
from refzoo.tiny_models import tiny_model

PROMPT = "It is what you have"


def repeating(second=lambda block: block):
    model = tiny_model("llama")
    layers = model.module.model.layers
    layers[1] = second(layers[0])
    return model


def image(plot, *arguments):
    return plot(*arguments, ax=Figure().subplots()).images[0].get_array()


def test_capture_says_that_a_shared_module_has_all_its_calls_under_one_path():
    shared = repeating()
    apart = repeating(copy.deepcopy)
    warning = "model.layers.0.mlp and model.layers.1.mlp are one module"
    with pytest.warns(UserWarning, match=warning), refzoo.capture(shared.module, "*.mlp") as seen:
        shared.logits(PROMPT)
    with refzoo.capture(apart.module, "*.mlp") as expected:
        apart.logits(PROMPT)
    both = expected["model.layers.0.mlp"] + expected["model.layers.1.mlp"]
    assert "model.layers.1.mlp" not in seen
    assert torch.equal(torch.stack(seen["model.layers.0.mlp"]), torch.stack(both))


@pytest.mark.parametrize(
    "hook",
    [
        lambda module: refzoo.capture(module, "model.layers.1.mlp"),
        lambda module: refzoo.patch(module, {"model.layers.0.mlp": torch.neg}),
        lambda module: refzoo.patch(module, {"model.layers.1.mlp": torch.neg}),
    ],
)
def test_one_place_of_a_shared_module_is_refused(hook):
    refusal = r"model\.layers\.0\.mlp and model\.layers\.1\.mlp are one module.*deepcopy"
    with pytest.raises(RefzooError, match=refusal), hook(repeating().module):
        pass


def test_a_patch_of_every_place_acts_once_at_each():
    def patched(model):
        with refzoo.patch(model.module, {"*.mlp": lambda output: 2 * output}):
            return model.logits(PROMPT)

    assert torch.equal(patched(repeating()), patched(repeating(copy.deepcopy)))


def test_plots_follow_a_shared_block_and_a_wrapped_module():
    model = repeating()
    model.module = nn.DataParallel(model.module)
    apart = repeating(copy.deepcopy)
    with pytest.raises(RefzooError, match=r"shares its attention.*deepcopy"):
        plots.attention(model, PROMPT, 1)
    assert np.array_equal(*(image(plots.logit_lens, each, PROMPT) for each in (model, apart)))


def test_a_layer_without_attention_is_refused_by_name():
    model = tiny_model(toy_family.ToyConfig.model_type)
    assert np.allclose(image(plots.attention, model, PROMPT, 0).sum(1), 1)
    assert np.allclose(image(plots.logit_lens, model, PROMPT)[-1], model.logits(PROMPT).softmax(-1).amax(-1))
    with pytest.raises(RefzooError, match="layer 1 has no attention to plot; the layers that have are: 0"):
        plots.attention(model, PROMPT, 1)


def test_every_plot_is_listed():
    functions = inspect.getmembers(plots, inspect.isfunction)
    own = [name for name, value in functions if value.__module__.startswith("refzoo.plots.")]
    assert plots.__all__ == [name for name in own if not name.startswith("_")]
