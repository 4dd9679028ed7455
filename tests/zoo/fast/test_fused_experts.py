"""The fused step on a mixture of experts, each of which it looks at only when a token chooses it."""

import pytest
import torch
from torch import nn

import refzoo
from helpers import nmse
from refzoo.fast.fused.fused_step import FusedStep
from refzoo.fast.matrices import TiledMatrix
from refzoo.ops import GatedFeedForward
from refzoo.steps import CachedStep
from refzoo.tiny_models import tiny_model

IDS = torch.randint(256, (3, 12), generator=torch.Generator().manual_seed(0))


class Pair:
    """The fused step beside the modules' own, on one model."""

    def __init__(self, module, rows=3):
        self.reasons = []
        self.fused = FusedStep(module, [4] * rows, self.reasons.append)
        self.plain = CachedStep(module)
        self.pieces = iter(IDS[:rows].split([4] + [1] * 8, 1))

    @torch.inference_mode()
    def agree(self, steps):
        for _ in range(steps):
            ids = next(self.pieces)
            assert nmse(self.fused(ids), self.plain(ids)) < 1e-10


@pytest.mark.parametrize("rows", [1, 3])
@pytest.mark.parametrize("changes", [{}, {"norm_topk_prob": False, "mlp_only_layers": (0,)}])
def test_it_equals_the_modules(changes, rows):
    pair = Pair(tiny_model("qwen3_moe", **changes).module, rows)
    pair.agree(9)
    assert pair.fused.fusion
    assert not pair.reasons


def test_a_packed_step_calls_no_expert_and_reads_only_those_chosen(tmp_path, monkeypatch):
    path = tiny_model("qwen3_moe", num_experts=40).save(tmp_path / "model.gguf", "q8_0")
    model = refzoo.load(path, packed=True)
    experts = [module for module in model.module.modules() if isinstance(module, GatedFeedForward)]
    pair = Pair(model.module, rows=1)
    pair.agree(3)

    read = set()
    descriptor = TiledMatrix.descriptor.fget
    monkeypatch.setattr(TiledMatrix, "descriptor", property(lambda matrix: read.add(matrix) or descriptor(matrix)))
    monkeypatch.setattr(TiledMatrix, "multiply", lambda *_: pytest.fail("a module ran"))
    with torch.inference_mode():
        pair.fused(IDS[:1, 6:7])
    assert 0 < sum(expert.up_proj.matrix in read for expert in experts) <= 2 * 3  # two layers, three experts each
    assert not pair.reasons


def scale_weight(expert):
    expert.up_proj.weight.data = 2 * expert.up_proj.weight.data


def other_activation(expert):
    expert.act_fn = nn.Tanh().eval()


def add_hook(expert):
    expert.down_proj.register_forward_hook(lambda module, arguments, y: -y)


@pytest.mark.parametrize(
    ("edit", "reasons"),
    [
        (scale_weight, []),
        (other_activation, ["model.layers.1.mlp.experts.4.act_fn is a Tanh, which has no fused form"]),
        (add_hook, ["a hook watches a module"]),
    ],
)
@pytest.mark.parametrize("steps_before", [1, 4])
@pytest.mark.parametrize("architecture", ["qwen3_moe", "qwen3_5_moe"])
def test_an_edit_to_one_expert_is_seen(architecture, edit, reasons, steps_before):
    """In Qwen3.5, a step that falls back half done has already moved a recurrent state."""
    module = tiny_model(architecture).module
    pair = Pair(module)
    pair.agree(steps_before)
    edit(module.model.layers[1].mlp.experts[4])
    pair.agree(5)
    assert pair.reasons == reasons


def test_a_patch_of_a_class_that_only_experts_have_is_seen(monkeypatch):
    pair = Pair(tiny_model("qwen3_moe").module)
    pair.agree(4)
    monkeypatch.setattr(nn.SiLU, "forward", lambda self, x: x.tanh())
    pair.agree(2)
    assert "has a replaced forward" in pair.reasons[0]
