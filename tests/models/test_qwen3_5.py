"""Qwen3.5 against transformers on the same weights, and in the files that other programs write."""

import copy
import json
from functools import cache

import gguf
import pytest
import torch
import transformers
from safetensors.torch import load_file

import refzoo
from helpers import (
    DEVICES,
    FIXTURES,
    REQUEST,
    cases,
    close,
    edit_gguf,
    edit_safetensors,
    needs_fixtures,
    nmse,
    outputs,
    same_json,
)
from refzoo.loaders.families import FAMILIES
from refzoo.tiny_models import randomise, tiny_model

HOME = FIXTURES / "qwen3.5"
SIZES = {
    "vocab_size": 512,
    "hidden_size": 48,
    "intermediate_size": 80,
    "num_hidden_layers": 4,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 24,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 12,
    "linear_value_head_dim": 20,
}
load = cache(refzoo.load)
pytestmark = pytest.mark.filterwarnings("ignore:upstream llama.cpp")


@pytest.fixture(scope="module")
def theirs(tmp_path_factory):
    """With heads that remember for long, and heads whose decay reaches −316."""
    config = transformers.Qwen3_5TextConfig(**SIZES, full_attention_interval=3, linear_conv_kernel_dim=3)
    model = transformers.Qwen3_5ForCausalLM(config)
    randomise(torch.nn.ParameterDict({name.replace(".", "_"): p for name, p in model.named_parameters()}), 1)
    for name, weight in model.named_parameters():
        if name.endswith("A_log"):
            weight.data = torch.tensor([0.002, 0.05, 1, 4, 16, 130]).log()
    model.save_pretrained(root := tmp_path_factory.mktemp("theirs"))
    return model, root


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("tokens", [1, 63, 64, 65, 130])
def test_each_layer_and_each_gradient_equals_transformers(theirs, tiny, device, tokens, monkeypatch):
    """In float64, since at these decays float32 rounding moves both sides' gradients in their fourth digit."""
    ids = torch.randint(512, (2, tokens), generator=torch.Generator().manual_seed(0)).to(device)
    patterns = ["model.layers.*", "*_proj", "*.in_proj_*", "*layernorm", "*.*_attn", "*.mlp", "lm_head"]
    ours = refzoo.load(theirs[1], device, "float64", tokenizer=tiny("qwen3")).module.train()
    with refzoo.capture(ours, patterns, "*.decay") as seen:
        ours(ids).log_softmax(-1)[:, :, 7].mean().backward()
    strongest = min(float(seen.pop(path)[0].min()) for path in list(seen) if path.endswith("decay"))
    assert strongest < -316 or tokens == 1

    reference = copy.deepcopy(theirs[0]).to(device, torch.float64)
    with refzoo.capture(reference, list(seen)) as expected, monkeypatch.context() as widened:
        # transformers narrows to float32 in its norms and its rule.
        widened.setattr(torch, "float32", torch.float64)
        widened.setattr(torch.Tensor, "float", torch.Tensor.double)
        reference(ids).logits.log_softmax(-1)[:, :, 7].mean().backward()
    for path, (wanted,) in expected.items():
        wanted = wanted[0] if isinstance(wanted, tuple) else wanted
        assert nmse(seen[path][0], wanted) < 1e-12, path
    for name, parameter in ours.named_parameters():
        close(parameter.grad, reference.get_parameter(name).grad, 1e-5 * max(1.0, float(parameter.grad.abs().max())))
    reference.load_state_dict(ours.state_dict(), strict=True)

    # In float32 we lose no more than transformers does, or than a few roundings.
    exact = expected["lm_head"][0]
    their_error = nmse(theirs[0].to(device)(ids).logits, exact)
    assert nmse(refzoo.load(theirs[1], device, tokenizer=tiny("qwen3")).module(ids), exact) < max(their_error, 1e-11)


def test_transformers_loads_our_folders_strictly(tiny, tmp_path):
    model = refzoo.load(tiny("qwen3_5"))
    reference, report = transformers.AutoModelForCausalLM.from_pretrained(tiny("qwen3_5"), output_loading_info=True)
    assert not any(report.values())
    result = model.generate("It is what you have", 12)
    ids = torch.tensor([result.prompt_ids])
    assert (
        reference.generate(ids, do_sample=False, max_new_tokens=12)[0].tolist() == result.prompt_ids + result.token_ids
    )

    decider = tiny_model("decision2", backbone=FAMILIES["qwen3_5"].tiny)
    root = decider.save(tmp_path / "package")
    backbone, report = transformers.AutoModel.from_pretrained(root / "backbone", output_loading_info=True)
    assert not any(report.values())
    assert nmse(decider.module.model(ids).detach(), backbone(ids).last_hidden_state.detach()) < 1e-10
    assert json.loads((root / "decision_config.json").read_text())["architecture"].startswith("qwen3.5-text-")


def test_a_published_folder_names_what_it_skips(folder, tiny):
    def publish(tensors):
        for name in list(tensors):
            tensors[name.replace("model.", "model.language_model.")] = tensors.pop(name)
        tensors |= {"model.visual.a": torch.ones(1), "model.visual.b": torch.ones(1), "mtp.fc.weight": torch.ones(1)}

    edit_safetensors((root := folder("qwen3_5")) / "model.safetensors", publish)
    text = json.loads((root / "config.json").read_text()) | {"tie_word_embeddings": False, "eos_token_id": 7}
    config = {"model_type": "qwen3_5", "text_config": text, "tie_word_embeddings": True, "vision_config": {}}
    (root / "config.json").write_text(json.dumps(config))
    model = refzoo.load(root)
    assert torch.equal(outputs(model), outputs(load(tiny("qwen3_5"))))
    assert 7 in model.tokenizer.end_ids
    assert refzoo.inspect(root)["skipped"] == {"the vision tower": 2, "the multi-token prediction block": 1}


def test_rope_settings_in_the_wrong_place_are_named(folder):
    yarn = {"rope_scaling": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}}
    path = folder("qwen3_5") / "config.json"
    text = json.loads(path.read_text())
    text = {key: value for key, value in text.items() if key != "rope_theta"}
    path.write_text(json.dumps({"model_type": "qwen3_5", "text_config": text} | yarn))
    with pytest.raises(refzoo.RefzooError, match=r"rope_scaling.*move it into text_config"):
        refzoo.load_config(path.parent)
    path.write_text(json.dumps(text | yarn | {"layer_types": ["mamba", "attention", "mamba"]}))
    with pytest.warns(UserWarning, match="transformers drops rope_parameters"):
        config = refzoo.load_config(path.parent)
    assert (config.rope.base, config.rope.yarn.factor) == (1e7, 4)
    assert config.layer_types == FAMILIES["qwen3_5"].tiny.layer_types


def test_a_bfloat16_folder_keeps_what_the_published_ones_keep_in_float32(tiny, tmp_path):
    model = load(tiny("qwen3_5"))
    stored = load_file(model.save(tmp_path / "out", "bf16") / "model.safetensors")
    wide = {name.partition("linear_attn.")[2] for name, values in stored.items() if values.dtype == torch.float32}
    assert wide == {"A_log", "norm.weight"}
    assert torch.equal(stored["model.layers.0.linear_attn.A_log"], model.module.model.layers[0].linear_attn.A_log)


def test_a_real_layer_is_not_skipped_as_a_prediction_block(tiny, tmp_path):
    file = edit_gguf(tiny("qwen3_5", "f32"), tmp_path / "wrong.gguf", {"qwen35.nextn_predict_layers": 1})
    with pytest.raises(refzoo.RefzooError, match=r"counts blk\.2\.\*, which is one of the model's layers"):
        refzoo.load(file)


def test_an_mlx_folder_is_refused(folder):
    name = "model.layers.0.linear_attn.conv1d.weight"
    edit_safetensors(
        (root := folder("qwen3_5")) / "model.safetensors", lambda t: t.update({name: t[name].mT.contiguous()})
    )
    with pytest.raises(refzoo.RefzooError, match=r"misshapen.*conv1d"):
        refzoo.load(root)


def test_ollamas_blob(tiny, tmp_path):
    source = tiny("qwen3_5", "f32")
    stored = refzoo.load_state_dict(source, names="file")
    keys = {
        "attention.head_count_kv": [0, 2, 0],
        "attention.recurrent_layers": None,
        "full_attention_interval": None,
        "rope.dimension_sections": [3, 3, 2],
        "mrope_sections": [3, 3, 2],
        "rope.mrope_interleaved": True,
        "ssm.v_head_reordered": True,
        "vision.block_count": 1,
        "image_token_id": 5,
        "vision_start_token_id": 6,
    }
    tensors = {name: torch.ones(32) for name in ("v.blk.0.norm1.weight", "mm.0.bias", "mtp.norm.weight")}
    for name in filter(lambda name: name.endswith("ssm_dt.bias"), stored):
        tensors |= {name: None, name.removesuffix(".bias"): stored[name]}
    blob = edit_gguf(source, tmp_path / "sha256-0", {f"qwen35.{key}": value for key, value in keys.items()}, tensors)
    model = refzoo.load(blob)
    assert torch.equal(outputs(model), outputs(load(source)))
    assert "qwen35.vision.block_count" not in gguf.GGUFReader(model.save(tmp_path / "again.gguf")).fields


def test_a_decay_rate_that_was_never_converted_is_refused(tiny, tmp_path):
    file = edit_gguf(tiny("qwen3_5", "f32"), tmp_path / "raw.gguf", tensors={"blk.0.ssm_a": lambda values: -values})
    with pytest.raises(refzoo.RefzooError, match="ssm_a must be"):
        refzoo.load(file)


def test_both_decision_dialects_whatever_upstreams_name(tmp_path):
    model = tiny_model("decision2", backbone=FAMILIES["qwen3_5"].tiny)
    with pytest.warns(UserWarning, match="publisher's dialect"):
        ours = model.save(tmp_path / "ours.gguf")
    fields = gguf.GGUFReader(ours).fields
    keys = {name.replace("qwen35.", "any-name."): fields[name].contents() for name in fields if "qwen35." in name}
    keys |= {name: None for name in fields if "qwen35." in name}
    keys |= {"general.architecture": "any-name", "any-name.decision.type": "vllm-decision2"}
    tensors = {}
    for name, values in refzoo.load_state_dict(ours, names="file").items():
        if name.startswith("decision2."):
            upstream = (
                name.replace("decision2", "decision").replace("candidate", "option").replace("scalar", "scorer_out")
            )
            tensors |= {name: None, upstream: values}
    for file in (ours, edit_gguf(ours, tmp_path / "upstream.gguf", keys, tensors)):
        same_json(refzoo.load(file).system_one(**REQUEST), model.system_one(**REQUEST))


@pytest.mark.oracle
@pytest.mark.parametrize("source", ["tiny", pytest.param("hub", marks=needs_fixtures)])
def test_llama_cpp_runs_our_gguf_with_our_tokens(source, tiny, tmp_path):
    from refzoo.goldens.record.inputs import Decoding, Inputs
    from refzoo.goldens.runtimes.llama_live import run_live

    model = refzoo.load(tiny("qwen3_5") if source == "tiny" else HOME / "hub")
    result = model.generate("The capital of France is", 12)
    passes = Inputs(decoding=Decoding(result.prompt_ids, 11, result.token_ids, [], [])).passes()
    found = run_live(model.save(tmp_path / "ours.gguf"), "text", passes, ["lm_head"])
    assert [int(logits[-1].argmax()) for logits in found.values()] == result.token_ids
    close(found["lm_head"], model.logits(result.prompt_ids), 1e-3)


@needs_fixtures
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("case", cases("qwen3.5/cases.json"), ids=lambda case: case["first_logits"])
def test_the_fixtures(case, packed, device):
    model = load(HOME / case["model"], device, packed=packed, fused=False)
    result = (model.chat if case["chat"] else model.generate)(case["prompt"], 24)
    assert (result.prompt_ids, result.token_ids) == (case["prompt_ids"], case["token_ids"])
    close(model.logits(result.prompt_ids)[-1], load_file(HOME / "logits.safetensors")[case["first_logits"]], 1e-3)


@needs_fixtures
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("file", ["package", "model-publisher-f32.gguf"])
def test_the_decision_fixtures(file, device):
    model = load(HOME / "decision" / file, device)
    listed = cases("qwen3.5/decision/cases.json")
    for case, batched in zip(listed, model.system_one_batch(case["request"] for case in listed), strict=True):
        same_json(model.system_one(**case["request"]), case["response"], 1e-4)
        same_json(batched, case["response"], 1e-4)


@needs_fixtures
def test_each_file_splits_text_by_its_own_pattern(tmp_path):
    files = {
        "ids": ["hub", "text", "model-f32.gguf", "model-q8_0.gguf"],
        "package_ids": ["decision/package", "decision/model-publisher-f32.gguf"],
    }
    for key, names in files.items():
        for name in names:
            model = load(HOME / name)
            again = (
                refzoo.load_tokenizer(model.save(tmp_path / f"{model.task}.gguf"))
                if name != "text"
                else model.tokenizer
            )
            for case in cases("qwen3.5/tokenizer-cases.json"):
                assert model.tokenizer.encode(case["text"]) == again.encode(case["text"]) == case[key]
    assert {620, 622} <= set(load(HOME / "hub").tokenizer.end_ids) & set(
        load(HOME / "model-f32.gguf").tokenizer.end_ids
    )


@needs_fixtures
def test_our_gguf_has_the_converters_tensors_and_drops_the_keys_of_skipped_blocks(tmp_path):
    ours = refzoo.load_state_dict(load(HOME / "hub").save(tmp_path / "ours.gguf"), names="file")
    torch.testing.assert_close(ours, refzoo.load_state_dict(HOME / "model-f32.gguf", names="file"), rtol=1e-6, atol=0)
    again = load(HOME / "model-q8_0.gguf").save(tmp_path / "again.gguf")
    assert refzoo.load_config(again) == refzoo.load_config(HOME / "model-q8_0.gguf")
    assert "qwen35.nextn_predict_layers" not in gguf.GGUFReader(again).fields
