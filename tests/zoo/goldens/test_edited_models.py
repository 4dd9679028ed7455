"""Goldens of models that are wrapped, or that have layers of a user's own."""

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import refzoo
from helpers import noise
from ports import about
from refzoo import RefzooError
from refzoo.goldens.record import golden_file
from refzoo.loaders.memory import OVERRIDE_ADVICE

REQUEST = {"state": "It is", "questions": {"so": {"type": "noul", "instructions": "Is it?"}}}
INPUTS = {"qwen3": {"prompt": "It is"}, "decision2": {"request": REQUEST}, "cohere_asr": {"audio": noise(3200)}}
UP = "model.layers.1.mlp.up_proj"


def compiled(module):
    return torch.compile(module, backend="eager")


@pytest.mark.parametrize(
    ("architecture", "wrap"), [("qwen3", compiled), ("qwen3", nn.DataParallel), ("cohere_asr", nn.DataParallel)]
)
def test_a_wrapped_module_gives_the_same_golden(tiny, tmp_path, architecture, wrap):
    model = refzoo.load(tiny(architecture))
    plain = refzoo.golden(model, tmp_path / "plain", steps=1, **INPUTS[architecture])
    model.module = wrap(model.module)
    wrapped = refzoo.golden(model, tmp_path / "wrapped", steps=1, **INPUTS[architecture])
    assert wrapped.read_bytes() == plain.read_bytes()
    assert refzoo.assert_matches(plain, plain, model=model).method == "replay"


def test_blocks_that_have_run_compiled_are_still_recorded_and_diagnosed(tiny, tmp_path):
    model = refzoo.load(tiny("qwen3"))
    plain = refzoo.golden(model, tmp_path / "plain", prompt="It is", steps=0)
    layers = model.module.model.layers
    layers[0] = compiled(layers[0])
    layers[1].mlp.compile(backend="eager")
    with torch.no_grad():
        layers[1].mlp(torch.zeros(1, len(model.prompt_ids("It is")), 256))
    assert refzoo.golden(model, tmp_path / "wrapped", prompt="It is", steps=0).read_bytes() == plain.read_bytes()
    key = "model.layers.0.input_layernorm"
    skipped = {key: load_file(plain)["model.embed_tokens"]}
    assert refzoo.compare(plain, skipped, model).likely_cause == "This matches a skipped norm."


def test_an_unknown_wrapper_is_refused_by_name(tiny, tmp_path):
    model = refzoo.load(tiny("qwen3"))
    golden = refzoo.golden(model, tmp_path / "golden", prompt="It is", steps=0)
    model.module = nn.Sequential(model.module)
    with pytest.raises(RefzooError, match="inside a Sequential"):
        refzoo.golden(model, tmp_path / "other", prompt="It is")
    with pytest.raises(RefzooError, match="inside a Sequential"):
        refzoo.compare(golden, golden, model)


class OwnMatrix(nn.Module):
    def __init__(self, linear):
        super().__init__()
        self.matrix = linear.weight

    def forward(self, x):
        return x @ self.matrix.T


@pytest.mark.parametrize("edit", [OwnMatrix, nn.Sequential])
def test_a_ggml_comparison_names_the_matrices_that_it_does_not_round_for(tiny, tmp_path, edit):
    model = refzoo.load(tiny("qwen3", "q8_0"))
    model.module.set_submodule(UP, edit(model.module.get_submodule(UP)))
    with pytest.warns(UserWarning, match="edited in memory"):
        golden = refzoo.golden(model, tmp_path / "golden", prompt="It is", steps=0)
    (note,) = refzoo.compare(golden, golden, model, "ggml").notes
    assert note.startswith("ggml's rounding is imitated only in plain linear layers")
    assert note.endswith(f"(1): {UP} is a {edit.__name__}")
    assert refzoo.compare(golden, golden, model).notes == []


@pytest.mark.parametrize("architecture", INPUTS)
def test_a_shipped_model_needs_no_such_note(tiny, tmp_path, architecture):
    golden = refzoo.golden(
        tiny(architecture, "q8_0"), tmp_path / "golden", steps=0, patterns="*.layers.0", **INPUTS[architecture]
    )
    assert refzoo.compare(golden, golden, arithmetic="ggml").notes == []


def test_the_memory_refusal_says_how_to_override_it(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(golden_file, "free_memory", lambda device: 1000)
    with pytest.raises(RefzooError, match=f"do not fit in memory.*{OVERRIDE_ADVICE}"):
        refzoo.golden(tiny("qwen3"), tmp_path / "golden", prompt="It is")


@pytest.mark.parametrize(
    ("edit", "named"),
    [
        (lambda up, _: up.weight.data[-1, -1].add_(1), f"{UP}.weight has other values"),
        (lambda up, _: setattr(up, "bias", nn.Parameter(torch.ones(up.out_features))), f"{UP}.bias is new"),
        (lambda _, layer: setattr(layer.self_attn.q_rope, "pairing", "adjacent"), "q_rope.pairing is 'adjacent'"),
    ],
)
def test_the_golden_of_an_edited_model_has_no_hash(tiny, tmp_path, edit, named):
    model = refzoo.load(tiny("qwen3"))
    edit(model.module.get_submodule(UP), model.module.model.layers[1])
    with pytest.warns(UserWarning, match=f"edited in memory.*{named}"):
        golden = refzoo.golden(model, tmp_path / "golden", prompt="It is", steps=0)
    assert (about(golden)["model"]["sha256"], about(golden)["model"]["files"]) == (None, {"model.safetensors": None})
    assert refzoo.assert_matches(golden, golden, model=model).method == "replay"
    assert refzoo.assert_matches(golden, golden).method != "replay"


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(
    ("architecture", "quant", "options"),
    [
        ("qwen3", "q8_0", {"packed": True}),
        ("llama", "q8_0", {"dtype": "float64"}),
        ("decision2", None, {}),
        ("cohere_asr", "q8_0", {"packed": True}),
    ],
)
def test_a_model_as_it_was_loaded_keeps_its_hash(tiny, tmp_path, architecture, quant, options):
    model = refzoo.load(tiny(architecture, quant), **options)
    inputs = INPUTS.get(architecture, INPUTS["qwen3"])
    golden = refzoo.golden(model, tmp_path / "golden", steps=0, patterns="*.layers.0", **inputs)
    assert about(golden)["model"]["sha256"]
