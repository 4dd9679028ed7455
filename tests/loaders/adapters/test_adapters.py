"""Adapters that peft and llama.cpp's converter wrote, against peft running them unmerged."""

import json
import shutil
import sys

import gguf
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import refzoo
from helpers import FIXTURES, REQUEST, cases, edit_gguf, edit_json, needs_fixtures, nmse, outputs, same_json
from oracles import HOME, run
from refzoo import RefzooError
from refzoo.loaders.families import FAMILIES
from refzoo.tiny_models import tiny_model

IDS = list(range(5, 45))
pytestmark = pytest.mark.filterwarnings(
    "ignore::UserWarning:peft", "ignore:the fused step", "error:the adapter targets"
)


def write_adapter(base, root, kind=transformers.AutoModelForCausalLM, **options):
    """Gives peft's model, with every trained value random."""
    torch.manual_seed(0)
    options = {"r": 3, "lora_alpha": 7, "target_modules": "all-linear"} | options
    model = peft.get_peft_model(kind.from_pretrained(base), peft.LoraConfig(**options))
    for weight in filter(lambda weight: weight.requires_grad, model.parameters()):
        weight.data += 0.03 * torch.randn_like(weight)
    # By default peft also stores an adapted embedding or head whole. Both ways are tried.
    model.save_pretrained(root, save_embedding_layers=options["target_modules"] != ["lm_head"] and "auto")
    return model.eval()


def logits(model):
    return model(torch.tensor([IDS])).logits[0].detach()


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("qwen3", {}),
        ("qwen3_5", {}),
        (
            "llama",
            {"use_rslora": True, "rank_pattern": {"q_proj": 5}, "alpha_pattern": {"^model.layers.1.mlp.up_proj": 1}},
        ),
        ("qwen3", {"target_modules": ["embed_tokens", "v_proj"]}),
        ("qwen3", {"target_modules": ["lm_head"]}),
        ("qwen3", {"alpha_pattern": {"layers...mlp.up_proj": 20}, "ensure_weight_tying": True, "revision": "main"}),
        ("qwen3", {"target_modules": ["v_proj"], "layers_to_transform": [0]}),
        ("qwen3_5", {"modules_to_save": ["lm_head", "input_layernorm"]}),
    ],
)
def test_a_peft_folder_on_every_form_of_its_base(tiny, tmp_path, family, options):
    expected = logits(write_adapter(tiny(family), tmp_path, **options))
    assert nmse(refzoo.load(tiny(family)).logits(IDS), expected) > 1e-4
    for base in (None, tiny(family, "f32")):
        model = refzoo.load(tmp_path, base=base)
        assert nmse(model.logits(IDS), expected) < 1e-10
    assert refzoo.load_config(tmp_path) == model.config
    assert refzoo.load_tokenizer(tmp_path).encode("It is") == model.tokenizer.encode("It is")
    assert refzoo.inspect(tmp_path).refusal is None

    dense, packed = (refzoo.load(tmp_path, base=tiny(family, "q8_0"), packed=packed) for packed in (False, True))
    assert "Q8_0 with an adapter" in repr(packed.module)
    assert nmse(packed.logits(IDS), dense.logits(IDS)) < 1e-10
    assert packed.generate(IDS, 4) == dense.generate(IDS, 4)
    assert nmse(refzoo.load(packed.save(tmp_path / "merged.gguf")).logits(IDS), dense.logits(IDS)) < 1e-10


def test_an_adapter_is_merged_before_the_weights_are_rounded(tiny, tmp_path):
    write_adapter(tiny("llama"), tmp_path)
    exact, rounded = (refzoo.load_state_dict(tmp_path, dtype=dtype) for dtype in ("float32", "bfloat16"))
    assert all(torch.equal(rounded[name], exact[name].bfloat16()) for name in exact)


def test_an_adapter_on_the_speech_model(tiny, tmp_path):
    kind = transformers.CohereAsrForConditionalGeneration
    theirs = write_adapter(tiny("cohere_asr"), tmp_path, kind, target_modules=["q_proj", "fc1"]).merge_and_unload()
    ours = refzoo.load_state_dict(tmp_path)
    torch.testing.assert_close(ours, {name: theirs.state_dict()[name] for name in ours})


@pytest.fixture(scope="module")
def plain(tiny, tmp_path_factory):
    write_adapter(tiny("qwen3"), root := tmp_path_factory.mktemp("adapter"))
    return root


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"use_dora": True}, "use_dora"),
        ({"lora_bias": True}, "lora_bias"),
        ({"fan_in_fan_out": True}, "fan_in_fan_out"),
        ({"layer_replication": [[0, 2], [1, 2]]}, "layer_replication"),
        ({"alora_invocation_tokens": [3]}, "alora_invocation_tokens"),
        ({"a_later_option": 2}, "a_later_option"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights"),
        ({"peft_type": "IA3"}, "peft_type"),
        ({"task_type": "TOKEN_CLS"}, "task_type"),
        ({"target_modules": ["q_proj"]}, "target_modules leaves out"),
        ({"r": 4}, "has the rank 3"),
        ({"alpha_pattern": {"(a+)+$": 2}}, "no plain path"),
        ({"base_model_name_or_path": None}, "names no base.*--base"),
        ({"base_model_name_or_path": "/no/such/base"}, "/no/such/base.*--base"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(plain, tmp_path, changes, message):
    root = shutil.copytree(plain, tmp_path / "adapter")
    edit_json(root / "adapter_config.json", **changes)
    with pytest.raises(RefzooError, match=message):
        refzoo.load(root)


def test_the_wrong_base_is_refused(plain, tiny, tmp_path):
    bases = {
        "do not fit the base's": tiny_model("qwen3", intermediate_size=64).save(tmp_path / "narrow"),
        "no linear layer or embedding for 7": tiny_model("qwen3", num_hidden_layers=1).save(tmp_path / "short"),
        "an adapter too": plain,
    }
    for message, base in bases.items():
        with pytest.raises(RefzooError, match=message):
            refzoo.load(plain, base=base)
    with pytest.raises(RefzooError, match="base is for an adapter"):
        refzoo.load(tiny("qwen3"), base=tiny("qwen3"))


def test_a_deeper_base_is_named_and_an_empty_adapter_refused(tiny, tmp_path):
    write_adapter(tiny("qwen3"), root := tmp_path / "adapter", target_modules=["q_proj", "up_proj"])
    with pytest.warns(UserWarning, match=r"targets 2 of the base's layers.*wrong base: model\.layers\.2"):
        refzoo.load(root, base=tiny_model("qwen3", num_hidden_layers=3).save(tmp_path / "deep"))
    save_file({}, root / "adapter_model.safetensors")
    with pytest.raises(RefzooError, match="no tensor"):
        refzoo.load(root)


def test_an_adapter_takes_from_its_base_only_what_its_tokenizer_lacks(plain, tiny, tmp_path):
    below = refzoo.load_tokenizer(tiny("qwen3"))
    with_template, with_vocabulary = (shutil.copytree(plain, tmp_path / name) for name in "ab")
    (with_template / "chat_template.jinja").write_text("{{ messages[0].content }}!")
    (with_template / "generation_config.json").write_text('{"eos_token_id": [5]}')
    shutil.copy(tiny("qwen3") / "tokenizer.json", with_vocabulary)
    for base in (tiny("qwen3"), tiny("qwen3", "f32")):
        first, second = (refzoo.load_tokenizer(root, base=base) for root in (with_template, with_vocabulary))
        assert first.chat_prompt([{"role": "user", "content": "Hi"}]) == "Hi!"
        assert set(first.end_ids) >= {5, *below.end_ids}
        assert second.chat_template == below.chat_template
        assert set(second.end_ids) >= set(below.end_ids)


def test_a_lora_gguf_has_the_layout_of_its_bases_gguf(tiny, tmp_path):
    """Its factors are in the file's order, so merging them there must give the same model."""
    for family, architecture, names in (("llama", "llama", ["attn_q"]), ("qwen3_5", "qwen35", ["attn_qkv", "ssm_out"])):
        stored = refzoo.load_state_dict(tiny(family, "f32"), names="file")
        writer, merged = gguf.GGUFWriter(tmp_path / "lora.gguf", architecture), {}
        writer.add_type("adapter")
        writer.add_string("adapter.type", "lora")
        writer.add_float32("adapter.lora.alpha", 6.0)
        for name in (f"blk.0.{name}.weight" for name in names):
            up, down = torch.randn(len(stored[name]), 2) / 20, torch.randn(2, stored[name].shape[1]) / 20
            writer.add_tensor(f"{name}.lora_a", down.numpy())
            writer.add_tensor(f"{name}.lora_b", up.numpy())
            merged[name] = stored[name] + 3 * up @ down
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        expected = outputs(refzoo.load(edit_gguf(tiny(family, "f32"), tmp_path / "merged.gguf", tensors=merged)))
        for base in (tiny(family), tiny(family, "f32")):
            assert nmse(outputs(refzoo.load(tmp_path / "lora.gguf", base=base)), expected) < 1e-10
    with pytest.raises(RefzooError, match="for qwen35, not its base's llama"):
        refzoo.load(tmp_path / "lora.gguf", base=tiny("llama"))
    with pytest.raises(RefzooError, match="is for a language model, and its base is a decision2"):
        refzoo.load(tmp_path / "lora.gguf", base=tiny("decision2"))


@pytest.mark.oracle
@pytest.mark.parametrize("family", ["llama", "qwen3"])
def test_llama_cpps_converter_writes_an_adapter_that_gives_pefts_logits(tiny, tmp_path, family):
    targets = ["q_proj", "k_proj", "down_proj"]
    expected = logits(write_adapter(tiny(family), tmp_path / "peft", target_modules=targets))
    script = HOME / "source/convert_lora_to_gguf.py"
    run(
        sys.executable,
        script,
        tmp_path / "peft",
        "--base",
        tiny(family),
        "--outtype",
        "f32",
        "--outfile",
        tmp_path / "a.gguf",
    )
    assert nmse(refzoo.load(tmp_path / "a.gguf", base=tiny(family, "f32")).logits(IDS), expected) < 1e-10


@pytest.mark.filterwarnings("ignore:no other runtime")
def test_a_decision_adapter_package_on_an_untied_base(tiny, tmp_path):
    root = tiny_model("decision2", backbone=FAMILIES["llama"].tiny).save(tmp_path / "package")
    merged = write_adapter(tiny("llama"), root / "adapter", transformers.AutoModel).merge_and_unload()
    save_file(merged.state_dict(), root / "backbone/model.safetensors")
    expected = refzoo.load(root).system_one(**REQUEST)
    shutil.rmtree(root / "backbone")
    adapter = {"config": "adapter/adapter_config.json", "weights": ["adapter/adapter_model.safetensors"]}
    edit_json(root / "config.json", adapter=adapter, backbone={"repository": str(tiny("llama"))})
    edit_json(root / "decision_config.json", checkpoint_format="peft-lora/1")
    same_json(refzoo.load(root).system_one(**REQUEST), expected)
    assert refzoo.inspect(root)["skipped"] == {"the base's language head": 1}


@needs_fixtures
@pytest.mark.parametrize(("base", "packed"), [("hub", False), ("hub", True), ("model-f32.gguf", False)])
def test_the_adapter_package(base, packed):
    model = refzoo.load(FIXTURES / "qwen3.5/adapter/package", base=FIXTURES / "qwen3.5" / base, packed=packed)
    for case in cases("qwen3.5/adapter/cases.json"):
        same_json(model.system_one(**case["request"]), case["response"], 1e-4)


def test_the_commands_take_a_base_and_a_golden_remembers_it(plain, tiny, tmp_path, cli):
    root = shutil.copytree(plain, tmp_path / "adapter")
    edit_json(root / "adapter_config.json", base_model_name_or_path=None)
    base = ("--base", tiny("qwen3"))
    generated = cli("generate", root, "It is", "--max-new-tokens", 4, "--json", *base)
    assert json.loads(generated.out)["token_ids"] == refzoo.load(plain).generate("It is", 4).token_ids
    assert cli("inspect", root, "--json", *base).status == cli("convert", root, tmp_path / "m.gguf", *base).status == 0
    assert cli("golden", root, "--prompt", "It is", "--steps", 0, "-o", tmp_path / "golden", *base).status == 0
    assert refzoo.assert_matches(tmp_path / "golden", load_file(tmp_path / "golden")).method == "replay"
