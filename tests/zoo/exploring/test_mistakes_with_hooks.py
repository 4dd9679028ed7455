"""Plausible mistakes with `patch` and `activations` get a message."""

import pyarrow
import pytest
import torch

import refzoo
from refzoo import RefzooError


@pytest.fixture(scope="module")
def model():
    return refzoo.tiny_model("qwen3_moe", hidden_size=32)


def test_a_patch_can_choose_only_experts_that_are_there(model):
    last = model.config.num_experts - 1
    for absent in (last + 1, -1):
        routing = refzoo.patch(model.module, {"*.chosen": torch.tensor(absent)})
        with routing, pytest.raises(RefzooError, match=f"mlp.chosen must choose experts 0 to {last}"):
            model.logits("Hi")
    with refzoo.patch(model.module, {"*.chosen": torch.tensor(last)}), refzoo.capture(model.module, "*.chosen") as seen:
        model.logits("Hi")
    assert all((chosen == last).all() for (chosen,) in seen.values())


@pytest.mark.parametrize("change", [lambda module, inputs, output: output, lambda: 0, lambda output, *, hook: output])
def test_a_patch_with_other_arguments_is_refused(model, change):
    with pytest.raises(RefzooError, match=r"takes \(output\) or \(output, site\)"):
        refzoo.patch(model.module, {"model.norm": change}).__enter__()


def test_activations_refuses_a_table(model):
    pandas = pytest.importorskip("pandas")
    columns = {"text": ["one", "two", "three"]}
    for table in (columns, pandas.DataFrame(columns), pyarrow.table(columns)):
        with pytest.raises(RefzooError, match="give a list of inputs"):
            model.activations(table, "model.norm")
    assert len(model.activations(pandas.DataFrame(columns)["text"], "model.norm")) == 3
