"""The op vectors of the delta rule and the causal convolution, against other code."""

import pytest
import torch
from safetensors.torch import load_file
from torch.nn import functional as F
from transformers.models.qwen3_5.modeling_qwen3_5 import torch_recurrent_gated_delta_rule

import refzoo
from helpers import close
from ports import about


@pytest.fixture(scope="module")
def vectors(tmp_path_factory):
    """Each op's cases, as their parameters and tensors."""
    path = refzoo.op_vectors(tmp_path_factory.mktemp("vectors") / "vectors")
    tensors = load_file(path)
    by_op = {}
    for case in about(path)["cases"]:
        own = {key: tensors[f"{case['name']}.{key}"] for key in case["tensors"]}
        by_op.setdefault(case["op"], []).append((case["parameters"], own))
    return by_op


def test_the_delta_rule_equals_transformers(vectors):
    for parameters, case in vectors["delta_rule"]:
        group = case["v"].shape[1] // case["k"].shape[1]
        q, k = (case[name].repeat_interleave(group, 1)[None] for name in "qk")
        v, g, beta, state = (case[name][None] for name in ("v", "g", "beta", "state"))
        out, state = torch_recurrent_gated_delta_rule(q, k, v, g, beta, initial_state=state, output_final_state=True)
        assert parameters == {"scale": q.shape[-1] ** -0.5}
        close(case["out"], out[0])
        close(case["state_out"], state[0])
    cases = [case for _, case in vectors["delta_rule"]]
    assert {1, 63, 64, 65} <= {len(case["v"]) for case in cases if case["g"].min() < -50}
    assert any(case["g"].min() < -316 and case["state"].any() for case in cases)


def test_the_convolution_equals_pytorchs(vectors):
    for parameters, case in vectors["causal_convolution"]:
        inputs = torch.cat((case["window"], case["x"]))
        close(case["out"], F.conv1d(inputs.T, case["weight"][:, None], groups=inputs.shape[1]).T)
        assert torch.equal(case["window_out"], inputs[1 - parameters["taps"] :])
    assert any(case["window"].any() for _, case in vectors["causal_convolution"])
