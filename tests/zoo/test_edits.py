"""A user's edit to a model is followed, or refused by name. No shortcut passes over it."""

import copy
import sys
import warnings
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.nn import functional as F

import refzoo
from helpers import REQUEST, close, noise, same_json
from refzoo import RefzooError
from refzoo.fast.cpu import dense
from refzoo.fast.fused import restated
from refzoo.fast.fused.fusion import Fusion
from refzoo.models import qwen3
from refzoo.ops import Attention, KVCache, Placement, RMSNorm, RopeConfig, attend_placed
from refzoo.tiny_models import tiny_model
from training_data import CHATS

SAMPLED = {"temperature": 0.05, "seed": 0}


class Windowed(Attention):
    """It equals plain attention until the 17th token, so a check of the first step cannot see it."""

    def forward(self, q, k, v, mask=None, bias=None):
        own = torch.arange(k.shape[1] - q.shape[1], k.shape[1])[:, None]
        return super().forward(q, k, v, mask & (torch.arange(k.shape[1]) > own - 16), bias)


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


def with_windows(model):
    for layer in model.module.model.layers:
        layer.self_attn.attend = Windowed(layer.self_attn.attend.scale).eval()
    return model


def llama(fused=False):
    model = tiny_model("llama")
    model.tokenizer.end_ids = ()
    model.fused = fused
    return model


def uncached_tokens(model, result):
    return model.logits(result.prompt_ids + result.token_ids)[len(result.prompt_ids) - 1 : -1].argmax(-1).tolist()


@pytest.fixture
def fused_steps(monkeypatch):
    """A list that grows by one with each step of compiled code."""
    steps = []
    call = Fusion.__call__
    monkeypatch.setattr(Fusion, "__call__", lambda fusion, ids: steps.append(1) or call(fusion, ids))
    return steps


def test_the_fused_step_comes_only_when_asked_for(tiny, fused_steps):
    for options, expected in (
        ({}, 0),
        ({"packed": True, "fused": False}, 0),
        ({"packed": True}, 3),
        ({"fused": True}, 3),
    ):
        fused_steps.clear()
        with warnings.catch_warnings(action="error"):
            refzoo.load(tiny("llama", "q8_0"), **options).generate("It is", 4)
        assert len(fused_steps) == expected
    with pytest.raises(RefzooError, match="fused=True needs float32"):
        refzoo.load(tiny("llama"), dtype="bfloat16", fused=True)
    with pytest.warns(UserWarning, match="no decode step"):
        refzoo.load(tiny("decision2"), fused=True)


def test_an_attention_with_a_window_is_followed_and_the_fused_step_says_so_once():
    model = with_windows(llama())
    expected = model.generate("It is", 40)
    assert uncached_tokens(model, expected) == expected.token_ids != llama().generate("It is", 40).token_ids
    model.fused = True
    with pytest.warns(UserWarning, match=r"falls back.*layers\.0\.self_attn\.attend is a Windowed") as said:
        assert [model.generate("It is", 40) for _ in range(2)] == [expected] * 2
    assert len(said) == 1


def late_window(attention, q, k, v, mask, bias, sdpa=Attention._sdpa):
    return sdpa(attention, q, k, v, mask & (torch.arange(k.shape[2]) >= k.shape[2] - 16), bias)


def late_mask(placement, window=None, mask=Placement.mask):
    return mask(placement, 16)


def late_sdpa(q, k, v, mask, *rest, sdpa=F.scaled_dot_product_attention, **options):
    return sdpa(q, k, v * (torch.arange(k.shape[2]) < 16)[:, None], mask, *rest, **options)


def set_data(weight, values):
    weight.data = values


EDITS = {
    "data": lambda m, _: set_data(m.model.norm.weight, m.model.norm.weight.flip(0)),
    "transposed": lambda m, _: set_data(w := m.lm_head.weight, w.data.view(w.shape[::-1]).T),
    "in place": lambda m, _: m.model.layers[0].mlp.up_proj.weight.data.neg_(),
    "shared memory": lambda m, _: m.share_memory().model.norm.weight.data.neg_(),
    "parameter": lambda m, _: setattr(m.lm_head, "bias", nn.Parameter(torch.linspace(-3, 3, 512))),
    "epsilon": lambda m, _: setattr(m.model.layers[1].post_attention_layernorm, "eps", 100.0),
    "scale": lambda m, _: setattr(m.model.layers[0].self_attn.attend, "scale", 3.0),
    "pairing": lambda m, _: setattr(m.model.layers[0].self_attn.q_rope, "pairing", "adjacent"),
    "rope": lambda m, _: setattr(m.model.rope, "config", RopeConfig(base=3.0, width=32)),
    "class": lambda m, _: setattr(m.model.layers[0].mlp.down_proj, "__class__", Doubled),
    "marker": lambda m, _: setattr(m.model.layers[0].mlp, "gated", nn.Tanhshrink().eval()),
    "own forward": lambda m, _: setattr(m.model.layers[1].mlp, "forward", torch.neg),
    "class's forward": lambda _, patch: patch.setattr(RMSNorm, "forward", lambda self, x: x * self.weight.flip(0)),
    "class's method": lambda _, patch: patch.setattr(Attention, "_sdpa", late_window),
    "imported function": lambda _, patch: patch.setattr(
        qwen3, "attend_placed", lambda *given: attend_placed(*given[:5], 16)
    ),
    "method of no module": lambda _, patch: patch.setattr(Placement, "mask", late_mask),
    "PyTorch's function": lambda _, patch: patch.setattr(F, "scaled_dot_product_attention", late_sdpa),
    "hook": lambda m, _: m.model.norm.register_forward_hook(lambda *call: -call[-1]),
}


@pytest.mark.filterwarnings("ignore:the fused step")
@pytest.mark.parametrize("edit", EDITS)
@torch.no_grad()
def test_an_edit_in_mid_stream_is_followed(edit, fused_steps):
    def logits(fused, change):
        model = llama(fused)
        step = model._step(model.module, [3], 30)
        found = [step(torch.tensor([[1, 2, 3]]))]
        with pytest.MonkeyPatch.context() as patch:
            for token in range(20):
                if token == 4:
                    change(model.module, patch)
                found.append(step(torch.tensor([[token]])))
        return torch.stack(found)

    expected = logits(False, EDITS[edit])
    torch.testing.assert_close(logits(True, EDITS[edit]), expected, rtol=1e-4, atol=1e-4)
    assert len(fused_steps) >= 4
    assert (expected - logits(False, lambda *_: None)).abs().max() > 1e-2


def test_the_shipped_sources_can_be_fused():
    assert not list(filter(restated.change_in, restated.DIGESTS)), restated.__doc__


def test_comments_docstrings_and_formatting_are_no_edit():
    digest = restated.digest_of("def f(x):\n    return x + 1\n")
    assert restated.digest_of('"""A file."""\n\ndef f(x):  # Why.\n    """Adds."""\n    return (x+1)\n') == digest
    for body in ("x - 1", "x + 1.0", "x + True", "1 + x"):
        assert restated.digest_of(f"def f(x):\n    return {body}\n") != digest


@pytest.mark.parametrize("name", ["refzoo.ops.attention", "refzoo.ops.placement", "refzoo.models.qwen3"])
def test_the_fused_step_falls_back_to_an_edited_source_file(name, tmp_path, monkeypatch, fused_steps):
    edited = tmp_path / "edited.py"
    edited.write_text(Path(sys.modules[name].__file__).read_text() + "WINDOW = 16\n")
    monkeypatch.setattr(sys.modules[name], "__file__", str(edited))
    with pytest.warns(UserWarning, match=f"{name}, which has been edited"):
        llama(fused=True).generate("It is", 4)
    assert not fused_steps


@pytest.mark.filterwarnings("ignore:.*token limit")
def test_an_edited_speech_decoder_is_followed():
    model = tiny_model("cohere_asr")
    model.module.model.decoder.layers[1].mlp.fc2.__class__ = Doubled
    expected = model.transcribe(noise(4000), max_new_tokens=5)
    model.fused = True
    with pytest.warns(UserWarning, match=r"mlp\.fc2 is a Doubled"):
        assert model.transcribe(noise(4000), max_new_tokens=5) == expected


@pytest.mark.parametrize(("gain", "kind"), [(0.5, nn.Linear), (1.1, nn.Linear), (2.0, dense.ThreadedLinear)])
def test_a_linear_layer_is_swapped_only_where_that_was_measured_to_win(tiny, monkeypatch, gain, kind):
    monkeypatch.setattr(dense, "threading_gain", lambda weights: gain)
    assert type(refzoo.load(tiny("qwen3")).module.model.layers[0].mlp.up_proj) is kind


@pytest.mark.parametrize("kind", [nn.Linear, nn.Embedding])
@pytest.mark.filterwarnings("ignore:the fused step")
def test_a_patch_of_pytorchs_layer_reaches_threaded_and_packed_layers(tiny, monkeypatch, kind):
    models = []
    for gain, packed in ((0.5, False), (2.0, False), (0.5, True)):
        monkeypatch.setattr(dense, "threading_gain", lambda weights, gain=gain: gain)
        models.append(refzoo.load(tiny("llama", "q8_0"), packed=packed))
    before = models[0].logits([7])
    monkeypatch.setattr(kind, "forward", lambda layer, x, forward=kind.forward: forward(layer, x).tanh())
    plain, *others = (model.logits([7]) for model in models)
    assert (plain - before).abs().max() > 1e-4
    for found in others:
        close(found, plain)


def test_a_replaced_config_names_the_settings_that_it_does_not_reach():
    model = llama()
    with warnings.catch_warnings(action="error"):
        model.module.config = replace(model.config, max_position_embeddings=9000)
        model.generate("It is", 1)
    model.module.config = replace(model.config, rms_norm_eps=1.0)
    with pytest.raises(RefzooError, match=r"input_layernorm\.eps is 1e-06 where the config gives 1\.0"):
        model.generate("It is", 1)


def test_a_save_names_a_hook_and_the_models_own_forward(tmp_path):
    model = llama()
    model.module.model.norm.register_forward_hook(lambda *call: -call[-1])
    with pytest.warns(UserWarning, match="holds no hooks.*model.norm"):
        model.save(tmp_path / "out")
    model.module.__class__ = type("Own", (type(model.module),), {"forward": lambda self, ids: ids})
    with pytest.raises(RefzooError, match="the model is a Own"):
        model.save(tmp_path / "out")


class Leaky(nn.Module):
    """It mixes tokens, and tells no one."""

    def forward(self, x):
        return x + x.cumsum(1) / 20


@pytest.mark.parametrize("edit", [with_windows, lambda model: setattr(model.module.model.layers[0], "mlp", Leaky())])
def test_questions_do_not_leak_through_an_unknown_module(edit):
    model = tiny_model("decision2")
    edit(model)
    for key, answer in model.system_one(**REQUEST)["answers"].items():
        same_json(answer, model.system_one(REQUEST["state"], {key: REQUEST["questions"][key]})["answers"][key])


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_golden_keeps_a_subclasss_forward(tmp_path, dtype):
    model = llama()
    model.module.model.layers[0].mlp.down_proj.__class__ = Doubled
    model.module.model.layers[1].mlp.up_proj.forward = lambda x: x.repeat(1, 1, 3)
    golden = refzoo.golden(model, tmp_path / "golden", prompt="It is", dtype=dtype)
    close(load_file(golden)["lm_head"].float(), model.logits("It is"))
    assert refzoo.compare(golden, load_file(golden), model).passed


def test_training_refuses_the_edits_that_its_export_would_lose(tmp_path):
    model = tiny_model("llama")
    model.module.model.layers[0].mlp.down_proj.__class__ = Doubled
    model.module.model.layers[1].self_attn.attend.scale = 1.0
    with pytest.raises(RefzooError, match=r"down_proj is a Doubled.*attend\.scale is 1\.0"):
        refzoo.finetune(model, CHATS, tmp_path / "out", epochs=1)
    with warnings.catch_warnings(action="error"):
        llama().save(tmp_path / "plain")


def test_rope_follows_a_new_config():
    model = llama()
    model.logits("It is what")
    model.module.model.rope.config = rope = replace(model.config.rope, base=50.0)
    close(model.logits("It is what"), tiny_model("llama", rope=rope).logits("It is what"))


@pytest.mark.parametrize("fused", [False, True])
def test_a_layer_that_appears_twice_has_two_states(fused, tmp_path):
    model = llama(fused)
    layers = model.module.model.layers
    model.module.model.layers = nn.ModuleList([layers[0], layers[1], layers[0], copy.deepcopy(layers[1])]).eval()
    result = model.generate("It is", 12)
    assert uncached_tokens(model, result) == result.token_ids
    with pytest.raises(RefzooError, match="cache is for 2 layers, and the model has 4"):
        model.module(torch.tensor([[1]]), cache=KVCache(2, 1, 8, 2, 64))
    with pytest.raises(RefzooError, match="runs twice in one pass"):
        refzoo.golden(model, tmp_path / "golden", prompt="It is")


def test_a_block_that_is_run_twice_in_one_place_is_refused():
    model = llama()
    block = model.module.model.layers[0]
    once = block.forward
    block.forward = lambda x, *rest: once(once(x, *rest), *rest)
    assert model.logits("It is").isfinite().all()
    with pytest.raises(RefzooError, match="ran twice in one pass"):
        model.generate("It is", 2)


@pytest.mark.parametrize(
    "write",
    [
        lambda layer: layer.weight.data.zero_(),
        lambda layer: layer.weight.detach()[3].mul_(2),
        lambda layer: layer.weight.data.__setitem__(0, 1.0),
        lambda layer: set_data(layer.weight, torch.zeros(512, 256)),
        lambda layer: layer.weight.requires_grad_(),
        lambda layer: nn.init.normal_(layer.weight),
        lambda layer: torch.ones(512, 256, out=layer.weight),
        torch.inference_mode()(lambda layer: layer.weight.T.zero_()),
    ],
)
def test_a_write_to_a_packed_weight_is_refused(tiny, write):
    layer = refzoo.load(tiny("llama", "q8_0"), packed=True).module.lm_head
    with pytest.raises(RefzooError, match="packed weights cannot be changed"):
        write(layer)
    assert type(layer.weight.clone().zero_()) is torch.Tensor


def test_a_loop_of_ones_own_cannot_train_packed_weights(tiny):
    model = refzoo.load(tiny("llama", "q8_0"), packed=True)
    task = refzoo.training_task(model)
    norm = model.module.model.norm.weight
    before = norm.clone()
    optimizer = torch.optim.AdamW(model.module.parameters())
    task.loss(model.module, task.batch(task.read(CHATS))).backward()
    with pytest.raises(RefzooError, match="packed weights cannot be trained"):
        optimizer.step()
    assert torch.equal(norm, before)
    model.module.requires_grad_(False)
    norm.requires_grad_()
    optimizer.step()
    assert not torch.equal(norm, before)


@pytest.mark.parametrize("mask", [[[1, 1, 1]], [[0, 1, 1]], [[1, 1, 0]], [[True, True, True]], [[1, 1, 1, 1, 1]]])
def test_an_attention_mask_is_not_taken_for_positions(mask):
    with pytest.raises(RefzooError, match="mask="):
        llama().module(torch.tensor([[5, 6, 7]]), torch.tensor(mask))


def test_rewind_cannot_lengthen_a_row():
    cache = KVCache(1, 2, 8, 1, 2)
    cache.claim(6)
    cache.rewind([6, 2])
    for lengths in (5, [6, 3], [-1, 0], [1, 1, 1], 1.5):
        with pytest.raises(RefzooError, match="rewind"):
            cache.rewind(lengths)
    assert cache.lengths.tolist() == [6, 2]
