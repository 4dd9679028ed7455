"""Each mistake of a Qwen3.5 port is found at its tensor and named."""

import copy
import re

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import qwen3_5_mistakes as planted
import refzoo
from ports import run_transformers
from refzoo.ops import RopeConfig
from refzoo.tiny_models import tiny_model

QUICK = ("the decay applied after", "an overflow", "queries and gates", "1 added", "a state that is kept in bfloat16")


class Bench:
    def __init__(self, root):
        self.model = tiny_model(
            "qwen3_5",
            hidden_size=48,
            intermediate_size=64,
            num_attention_heads=planted.HEADS,
            num_key_value_heads=2,
            head_dim=planted.HEAD,
            rope=RopeConfig(planted.BASE, width=planted.TURNED),
            linear_num_key_heads=planted.KEY_HEADS,
            linear_num_value_heads=planted.VALUE_HEADS,
            linear_key_head_dim=planted.KEY_DIM,
            linear_value_head_dim=planted.VALUE_DIM,
        )
        net = self.model.module.model.layers[2].linear_attn
        net.A_log.data = torch.tensor([0.01, 0.05, 0.3, 1.5, 4, 30]).log()
        net.conv1d.weight.data[: planted.KEY_DIM] *= 0.05  # One head's queries are short enough to show an epsilon.
        self.theirs = AutoModelForCausalLM.from_pretrained(self.model.save(root / "model"), attn_implementation="eager")
        self.golden = refzoo.golden(self.model, root / "golden", prompt=planted.PROMPT_IDS, steps=2)

    def run(self, plant, layer):
        port = copy.deepcopy(self.theirs)
        plant(port.model.layers[layer])
        return run_transformers(port, self.golden)

    def compare(self, tensors):
        return refzoo.compare(self.golden, tensors, model=self.model)


@pytest.fixture(scope="module")
def bench(tmp_path_factory):
    return Bench(tmp_path_factory.mktemp("planted"))


def check(report, tensor, cause):
    assert (report.passed, report.first_failure) == (False, tensor), str(report)
    assert report.likely_cause.startswith(f"This matches {cause}"), str(report)


def layer_of(tensor):
    return int(re.search(r"layers\.(\d)", tensor)[1])


def as_cases(plants, quick=()):
    return [
        pytest.param(*plant, id=plant[0][:60], marks=() if plant[0].startswith(quick) else pytest.mark.oracle)
        for plant in plants
    ]


def test_the_plain_loop_passes_without_a_mistake(bench):
    report = bench.compare(bench.run(planted.loop(), 2))
    assert report.passed, str(report)
    assert not [key for key in report.not_compared if "layers.2.linear_attn" in key]


@pytest.mark.parametrize(("cause", "tensor", "plant"), as_cases(planted.PLANTS, QUICK))
def test_in_one_layer(bench, cause, tensor, plant):
    check(bench.compare(bench.run(plant, layer_of(tensor))), tensor, cause)


@pytest.mark.parametrize(("cause", "tensor", "plant"), as_cases(planted.SPARSE_PLANTS))
def test_with_only_the_blocks_outputs(bench, cause, tensor, plant):
    tensors = bench.run(plant, layer_of(tensor))
    check(bench.compare({key: tensors[key] for key in tensors if re.search(r"layers\.\d$", key)}), tensor, cause)


@pytest.mark.oracle
def test_rejected_tokens_in_the_state_are_located_and_suggested(bench):
    report = bench.compare(bench.run(planted.loop(padding=lambda x: x[3:5]), 2))
    assert report.first_failure == planted.linear("state")
    assert re.match("No known mistake.*rejected token is left in the layer's state", report.likely_cause)


@pytest.mark.oracle
def test_a_nan_in_a_head_that_cannot_overflow_has_no_cause(bench):
    tensors = load_file(bench.golden)
    tensors[planted.linear("readout")][4, 0] = torch.nan
    assert bench.compare(tensors).likely_cause == "No mistake was tried, since it holds NaN or infinity."


@pytest.mark.oracle
@pytest.mark.parametrize("is_used", [True, False])
def test_a_block_too_many(bench, is_used):
    last = load_file(bench.golden)["model.layers.2"]
    further = last + bench.theirs.model.layers[0].mlp(last).detach()
    normed = bench.theirs.model.norm(further if is_used else last.flip(0)).detach()
    report = bench.compare({"model.layers.2": last, "model.layers.3": further, "model.norm": normed})
    assert report.first_failure == "model.norm"
    assert ("(MTP) block is counted as a layer" in report.likely_cause) == is_used
