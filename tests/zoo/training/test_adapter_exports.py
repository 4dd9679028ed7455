"""An adapter alone gives the merged model's numbers: in refzoo, in peft and in llama.cpp."""

import ctypes
import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

import refzoo
from helpers import close, nmse, outputs
from refzoo import RefzooError
from refzoo.goldens.runtimes.llama_live import LlamaCpp
from refzoo.loaders.families import FAMILIES
from training_data import CHATS, DECISIONS, speech_rows, write_lines

pytestmark = pytest.mark.filterwarnings("ignore:the score bias")
IDS = list(range(40, 52))
SETTINGS = {"epochs": 1, "lr": 0.02, "rank": 2, "alpha": 5, "adapter_only": True}
LABELLED = [{"text": text, "label": label} for text, label in zip("abcd", ["up", "down"] * 2, strict=True)]


def adapted(base, output, data=CHATS, **options):
    result = refzoo.finetune(base, data, output, **SETTINGS | options)
    assert result.export["largest_probability_change"] < 1e-5
    return refzoo.load(output)


@pytest.mark.parametrize(
    ("family", "targets"),
    [
        ("llama", None),
        ("qwen3_moe", None),
        ("qwen3_5_moe", None),
        ("qwen3_moe", "experts.1.up_proj"),
        ("qwen3_moe", "gate"),
    ],
)
def test_peft_gives_our_logits(tiny, tmp_path, family, targets):
    from peft import PeftModel

    ours = adapted(tiny(family), tmp_path / "lora", targets=targets, dropout=0.1).logits(IDS)
    theirs = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(tiny(family)), tmp_path / "lora")
    close(theirs(torch.tensor([IDS])).logits[0], ours, 1e-4)
    assert nmse(refzoo.load(tiny(family)).logits(IDS), ours) > 1e-5


def test_a_classifiers_adapter_has_its_head_and_labels(tiny, tmp_path):
    from peft import PeftModel

    model = adapted(tiny("qwen3"), tmp_path / "lora", LABELLED, task="classification", epochs=2)
    base = AutoModelForSequenceClassification.from_pretrained(tiny("qwen3"), num_labels=2)
    theirs = PeftModel.from_pretrained(base, tmp_path / "lora")(torch.tensor([model.input_ids("It is")]))
    close(theirs.logits, model.logits(["It is"]), 1e-4)
    with pytest.warns(UserWarning, match="trained on 4 of these"):
        assert refzoo.evaluate(model, LABELLED).labels == ["down", "up"]


@pytest.mark.oracle
@pytest.mark.parametrize("family", [family for family in FAMILIES if family not in ("mistral", "toy")])
def test_llama_cpp_gives_our_logits(tiny, tmp_path, family):
    ours = adapted(tiny(family), tmp_path / "lora.gguf").logits(IDS)
    with (llama := LlamaCpp(tiny(family, "f32"), 256, ["lm_head"])).running():
        api = llama.api
        adapter = api.llama_adapter_lora_init(llama.model, bytes(tmp_path / "lora.gguf"))
        assert adapter
        api.llama_set_adapters_lora(
            llama.context, (api.llama_adapter_lora_p_ctypes * 1)(adapter), 1, (ctypes.c_float * 1)(1)
        )
        assert nmse(llama.forward(IDS)["lm_head"], ours) < 1e-9


@pytest.mark.parametrize(("base", "quant"), [("qwen3_moe", None), ("decision2", None), ("decision2", "q8_0")])
def test_a_decision_head_goes_with_its_adapter(tiny, tmp_path, base, quant):
    model = adapted(tiny(base, quant), tmp_path / "package", DECISIONS, task="decision")
    assert (model.base.source, (tmp_path / "package/backbone").exists()) == (str(tiny(base, quant)), False)


def test_a_speech_models_adapter(tiny, tmp_path):
    model = adapted(tiny("cohere_asr"), tmp_path / "lora", write_lines(tmp_path / "rows.jsonl", speech_rows(tmp_path)))
    assert nmse(outputs(model), outputs(refzoo.load(tiny("cohere_asr")))) > 1e-4


@pytest.mark.parametrize("quant", [None, "q8_0"])
def test_an_adapter_replaces_an_adapter_and_never_a_model(tiny, tmp_path, quant):
    copy = shutil.copy if quant else shutil.copytree
    base = copy(tiny("qwen3", quant), tmp_path / tiny("qwen3", quant).name)
    with pytest.raises(RefzooError, match=r"not a LoRA GGUF|holds a whole model"):
        adapted(base, base)
    for seed in (1, 2):
        model = adapted(base, tmp_path / f"lora{base.suffix}", seed=seed, packed=bool(quant))
        assert f'"seed": {seed}' in model.metadata["training"]


def test_a_gguf_has_no_place_for_a_head_and_an_edited_base_is_refused(tiny, tmp_path):
    with pytest.raises(RefzooError, match="no place for a head"):
        adapted(tiny("decision2"), tmp_path / "lora.gguf", DECISIONS)
    model = refzoo.load(tiny("qwen3"))
    model.module.model.norm.weight.data *= 3
    with pytest.raises(RefzooError, match="the model was changed since"):
        refzoo.finetune(model, CHATS, tmp_path / "lora", **SETTINGS)
