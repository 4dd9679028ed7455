"""Every way in which a checkpoint arrives, and every setting that is applied or refused by name."""

import json
import shutil
from dataclasses import replace
from types import SimpleNamespace

import huggingface_hub
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

import refzoo
from helpers import ARCHITECTURES, SMOL, edit_gguf, edit_json, edit_safetensors, outputs
from refzoo import RefzooError
from refzoo.loaders import memory
from refzoo.ops import RopeConfig, Yarn
from refzoo.tiny_models import tiny_model


def test_a_file_is_known_by_its_bytes(tiny, tmp_path):
    blob = shutil.copy(tiny("qwen3", "f32"), tmp_path / "sha256-0123")
    assert torch.equal(outputs(refzoo.load(blob)), outputs(refzoo.load(tiny("qwen3") / "model.safetensors")))


def test_sharded_safetensors(folder, tiny):
    root = folder("llama")
    tensors = load_file(root / "model.safetensors")
    places = {name: f"model-0000{index % 2 + 1}-of-00002.safetensors" for index, name in enumerate(tensors)}
    for shard in set(places.values()):
        save_file({name: tensors[name] for name in places if places[name] == shard}, root / shard)
    (root / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    (root / "model.safetensors").unlink()
    for source in (root, root / "model-00002-of-00002.safetensors"):
        assert torch.equal(outputs(refzoo.load(source)), outputs(refzoo.load(tiny("llama"))))
    (root / "model-00002-of-00002.safetensors").unlink()
    with pytest.raises(RefzooError, match=r"model-00002-of-00002\.safetensors is missing"):
        refzoo.load(root)


def test_a_quantisation_chooses_its_file(tiny, tmp_path):
    for name, quant in (("m-Q8_0", "q8_0"), ("m-BF16", "bf16"), ("m-F16", "f16"), ("mmproj-F16", "f32")):
        shutil.copy(tiny("qwen3", quant), tmp_path / f"{name}.gguf")
    assert refzoo.inspect(f"{tmp_path}:f16")["source"].endswith("m-F16.gguf")
    for source in (tmp_path, f"{tmp_path}:Q4_K_M"):
        with pytest.raises(RefzooError, match=r"m-BF16\.gguf, m-F16\.gguf, m-Q8_0\.gguf"):
            refzoo.load(source)


def test_a_hub_id_fetches_only_the_file_that_it_names(tiny, monkeypatch, tmp_path):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    files, fetched = [SimpleNamespace(rfilename=f"m-{tag}.gguf") for tag in ("Q4_K_M", "Q8_0")], []
    monkeypatch.setattr(
        huggingface_hub.HfApi, "model_info", lambda *_, **__: SimpleNamespace(siblings=files, sha="a" * 40)
    )
    monkeypatch.setattr(
        huggingface_hub, "hf_hub_download", lambda repo, name, revision: fetched.append(name) or tiny("qwen3", "q8_0")
    )
    refzoo.load("someone/m-GGUF:Q8_0")
    assert fetched == ["m-Q8_0.gguf"]


def test_without_a_network_the_cache_serves(smol, monkeypatch):
    def unreachable(*_, **__):
        raise ConnectionError("no route")

    monkeypatch.setattr(huggingface_hub.HfApi, "model_info", unreachable)
    assert refzoo.load_config(SMOL) == smol.config
    with pytest.raises(RefzooError, match=r"someone/else.*no route.*network"):
        refzoo.load("someone/else")


def test_faulty_tensors_are_reported_together(folder):
    def damage(tensors):
        del tensors["model.norm.weight"], tensors["model.layers.1.mlp.up_proj.weight"]
        tensors["model.layers.0.self_attn.sinks"] = torch.zeros(3)
        tensors["model.layers.0.self_attn.q_norm.weight"] = torch.zeros(63)

    edit_safetensors((root := folder("qwen3")) / "model.safetensors", damage)
    with pytest.raises(
        RefzooError, match=r"(?s)missing.*up_proj.*model\.norm.*surplus.*sinks.*misshapen.*q_norm.*63.*64"
    ):
        refzoo.load(root)


@pytest.mark.parametrize("factor", [1, 2])
def test_a_stored_head_is_tied_only_if_it_equals_the_embedding(folder, factor):
    root = folder("qwen3")
    edit_safetensors(
        root / "model.safetensors", lambda t: t.update({"lm_head.weight": factor * t["model.embed_tokens.weight"]})
    )
    module = refzoo.load(root).module
    assert (module.lm_head.weight is module.model.embed_tokens.weight) == (factor == 1)
    assert torch.equal(module.lm_head.weight, factor * module.model.embed_tokens.weight)


@pytest.mark.parametrize(
    ("architecture", "file", "changes", "message"),
    [
        ("qwen3", "config.json", {"model_type": "qwen3_next"}, "qwen3_next"),
        ("qwen3_5", "config.json", {"attn_output_gate": False}, "attn_output_gate"),
        ("qwen3_5", "config.json", {"output_gate_type": "sigmoid"}, "output_gate_type"),
        ("qwen3_5", "config.json", {"layer_types": ["sliding_attention"] * 3}, "layer_types"),
        ("qwen3_5", "config.json", {"num_hidden_layers": 10**9}, "layers"),
        ("qwen3", "config.json", {"num_experts": 8}, "num_experts"),
        ("qwen3_moe", "config.json", {"num_experts_per_tok": 6}, "6 of 5 experts"),
        ("qwen3_moe", "config.json", {"num_local_experts": 6}, "num_local_experts"),
        ("qwen3_moe", "config.json", {"num_experts": 10**9}, "experts"),
        ("qwen3", "config.json", {"architectures": ["Qwen3ForSequenceClassification"]}, "missing.*score"),
        ("llama", "config.json", {"sliding_window": 8}, "sliding"),
        ("qwen3", "config.json", {"layer_types": ["full_attention", "chunked_attention"]}, "layer_types"),
        ("qwen3", "config.json", {"rope_scaling": {"type": "longrope"}}, "short_factor"),
        ("qwen3", "config.json", {"rope_scaling": {"rope_type": "dynamic", "factor": 2}}, "dynamic"),
        ("qwen3", "config.json", {"rope_parameters": {"llama_4_scaling_beta": 0.1}}, "llama_4_scaling_beta"),
        ("qwen3", "config.json", {"hidden_act": "gelu"}, "hidden_act"),
        ("qwen3", "config.json", {"quantization_config": {"bits": 4}}, "quantization_config"),
        ("qwen3", "config.json", {"hidden_size": "256"}, "hidden_size must be"),
        ("qwen3", "config.json", {"num_hidden_layers": 10**9}, "layers"),
        ("qwen3", "config.json", {"refzoo": {"format_version": 99}}, "newer refzoo"),
        ("decision2", "config.json", {"adapter": {"config": "x"}}, "adapter that names no base"),
        ("decision2", "config.json", {"model_config": "../x.json"}, "outside"),
        ("decision2", "backbone/config.json", {"model_type": "gemma"}, "gemma"),
        ("decision2", "decision_config.json", {"prompt_version": "v0"}, "prompt_version"),
        ("decision2", "decision_config.json", {"readout": "label_token"}, "readout"),
        ("decision2", "score_bias.json", {"offsets": {"3": [1, 2]}}, "3 numbers"),
        ("cohere_asr", "config.json", {"model_type": "cohere_asr_v2"}, "cohere_asr_v2"),
        ("cohere_asr", "preprocessor_config.json", {"preemphasis": 0.9}, "preemphasis"),
    ],
)
def test_folder_settings_are_refused_by_name(folder, architecture, file, changes, message):
    edit_json((root := folder(architecture)) / file, **changes)
    with pytest.raises(RefzooError, match=message) as error:
        refzoo.load(root)
    assert str(root) in str(error.value)


@pytest.mark.parametrize(
    ("architecture", "keys", "message"),
    [
        ("qwen3", {"general.architecture": "qwen3next"}, "qwen3next"),
        ("qwen3_moe", {"qwen3moe.expert_weights_scale": 2.5}, "expert_weights_scale"),
        ("qwen3_5", {"qwen35.ssm.v_head_reordered": False}, "v_head_reordered"),
        ("qwen3_5", {"prism.hadamard.size": 64}, "prism.hadamard.size"),
        ("qwen3_5", {"qwen35.decision.type": "another"}, "decision.type"),
        ("qwen3_5", {"qwen35.nextn_predict_layers": 3}, "nextn_predict_layers"),
        ("qwen3", {"general.architecture": "cohere-transcribe"}, "CrispASR"),
        ("qwen3", {"general.type": "adapter"}, "adapter"),
        ("llama", {"llama.expert_count": 8}, "expert_count"),
        ("qwen3", {"qwen3.rope.scaling.type": "longrope"}, "LongRoPE"),
        ("qwen3", {"qwen3.rope.freq_base": None}, "freq_base"),
        ("qwen3", {"qwen3.attn_logit_softcapping": 30.0}, "attn_logit_softcapping"),
        ("qwen3", {"tokenizer.ggml.pre": "novel"}, "novel.*tokenizer="),
        ("qwen3", {"tokenizer.ggml.tokens": None}, "no tokenizer.*tokenizer="),
        ("decision2", {"vllm-decision2.decision.score_bias.3.1": None}, r"score_bias\.3\.1"),
        ("cohere_asr", {"stt.frontend.pad_mode": "reflect"}, "pad_mode"),
    ],
)
def test_gguf_keys_are_refused_by_name(tiny, tmp_path, architecture, keys, message):
    file = edit_gguf(tiny(architecture, "q8_0"), tmp_path / "edited.gguf", keys)
    with pytest.raises(RefzooError, match=rf"edited\.gguf.*{message}"):
        refzoo.load(file)
    assert refzoo.inspect(file)["bytes_by_type"]["Q8_0"]
    assert (
        refzoo.load_state_dict(file, names="file").keys()
        == refzoo.load_state_dict(tiny(architecture, "q8_0"), names="file").keys()
    )


def test_yarn_keys_of_a_gguf_are_applied(tiny, tmp_path):
    keys = {"type": "yarn", "factor": 4.0, "original_context_length": 8192}
    file = edit_gguf(
        tiny("qwen3", "f32"), tmp_path / "yarn.gguf", {f"qwen3.rope.scaling.{k}": v for k, v in keys.items()}
    )
    config = refzoo.load_config(file)
    assert (config.rope, config.context) == (RopeConfig(base=1e6, yarn=Yarn(4.0, 8192)), 32_768)


def test_rope_factors_of_a_gguf_are_applied(tiny, tmp_path):
    file = edit_gguf(tiny("llama", "f32"), tmp_path / "factors.gguf", tensors={"rope_freqs.weight": np.full(32, 2.0)})
    plain = refzoo.load(tiny("llama"))
    halved = type(plain.module)(replace(plain.config, rope=RopeConfig(scale=0.5)))
    halved.load_state_dict(plain.module.state_dict())
    assert torch.equal(outputs(refzoo.load(file)), outputs(refzoo.LanguageModel(halved, plain.tokenizer)))


def test_a_tokenizer_can_be_borrowed(tiny, tmp_path):
    file = edit_gguf(tiny("qwen3", "f32"), tmp_path / "bare.gguf", {"tokenizer.ggml.model": "none"})
    for source in (tiny("qwen3"), tiny("qwen3") / "tokenizer.json"):
        assert torch.equal(outputs(refzoo.load(file, tokenizer=source)), outputs(refzoo.load(tiny("qwen3"))))


def test_a_trainers_truncation_does_not_cut_prompts(folder):
    limit = {"direction": "Right", "max_length": 4, "strategy": "LongestFirst", "stride": 0}
    edit_json((root := folder("qwen3")) / "tokenizer.json", truncation=limit)
    assert len(refzoo.load_tokenizer(root).encode("1234567890")) == 10


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_a_module_is_built_from_config_and_state_dict(tiny, architecture):
    model, source = refzoo.load(tiny(architecture)), tiny(architecture, "f32")
    module = type(model.module)(refzoo.load_config(source)).eval()
    module.load_state_dict(refzoo.load_state_dict(source), strict=True)
    assert torch.equal(outputs(type(model)(module, refzoo.load_tokenizer(source))), outputs(model))
    assert refzoo.inspect(source)["parameters"] == sum(weight.numel() for weight in module.parameters())


def test_too_little_memory_is_refused_with_options(tiny, monkeypatch):
    monkeypatch.setattr(memory, "free_memory", lambda device: 10**6)
    with pytest.raises(RefzooError, match=r"need 7\.9 MB.*1\.0 MB.*bfloat16 \(3\.9 MB\)"):
        refzoo.load(tiny("qwen3", "q8_0"))


def test_a_packages_tensors_under_their_own_names(tiny):
    assert len(refzoo.load_state_dict(tiny("decision2"), names="file")) == len(
        refzoo.load_state_dict(tiny("decision2"))
    )


def test_inspect_says_when_the_weights_do_not_fit(folder):
    before = refzoo.inspect(root := folder("llama"))
    edit_json(root / "config.json", num_hidden_layers=5)
    after = refzoo.inspect(root)
    assert (before.refusal, after.parameters, "missing" in after.refusal) == (None, before.parameters, True)


@pytest.mark.filterwarnings("ignore:llama.cpp puts a space")
@pytest.mark.parametrize("legacy", [True, False])
def test_a_sentencepiece_llama_is_tokenized_as_transformers_does(tmp_path, legacy):
    tokenizer = tiny_model("cohere_asr").tokenizer
    tokenizer.backend.encode_special_tokens = False
    root = refzoo.LanguageModel(tiny_model("llama").module, tokenizer).save(tmp_path / "folder")
    edit_json(root / "tokenizer_config.json", tokenizer_class="LlamaTokenizer", legacy=legacy)
    model, text = refzoo.load(root), " it is<|endoftext|>what you have"
    file = model.save(tmp_path / "m.gguf")
    assert (
        model.tokenizer.encode(text)
        == refzoo.load_tokenizer(file).encode(text)
        == AutoTokenizer.from_pretrained(root)(text).input_ids
    )
    with_bos = edit_gguf(file, tmp_path / "bos.gguf", {"tokenizer.ggml.add_bos_token": True})
    assert refzoo.load_tokenizer(with_bos).encode(text) == [4, *model.tokenizer.encode(text)]
    with refzoo.patch(model.module, {"lm_head": torch.eye(512)[model.tokenizer.token_id("▁the")]}):
        assert model.generate("it is", 2).text == " the the"


def test_a_window_that_its_own_runtime_ignores_is_ignored_with_a_warning(tiny, folder, tmp_path):
    file = edit_gguf(tiny("qwen3", "f32"), tmp_path / "edited.gguf", {"qwen3.attention.sliding_window": 2})
    switched_off = folder("qwen3")
    edit_json(switched_off / "config.json", sliding_window=2, layer_types=["full_attention", "sliding_attention"])
    assert refzoo.load_config(switched_off).sliding_window is None
    with pytest.warns(UserWarning, match="window"):
        assert refzoo.load_config(file).sliding_window is None
