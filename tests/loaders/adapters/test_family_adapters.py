"""peft's adapters on experts, and with heads of their own, against peft and sentence-transformers."""

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

import refzoo
from helpers import TEXTS, close, edit_json

IDS = torch.randint(400, (1, 12), generator=torch.Generator().manual_seed(0))


def lora(**options):
    from peft import LoraConfig

    torch.manual_seed(0)
    return LoraConfig(r=2, lora_alpha=3, init_lora_weights=False, **options)


def adapted(model, folder, **options):
    from peft import get_peft_model

    theirs = get_peft_model(model, lora(**options)).eval()
    theirs.save_pretrained(folder)
    with torch.no_grad():
        return theirs(IDS).logits[0]


@pytest.mark.parametrize("targets", ["all-linear", ["q_proj", "down_proj"]])
def test_a_lora_on_stacks_of_experts(targets, tiny, tmp_path):
    base = refzoo.tiny("qwen3_moe", tmp_path / "base", quant="bf16")
    model = AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    expected = adapted(model, tmp_path / "lora", target_modules=targets)
    for packed in (False, True):
        close(refzoo.load(tmp_path / "lora", packed=packed).logits(IDS[0]), expected, 1e-4)
    assert (refzoo.load(base).logits(IDS[0]) - expected).abs().max() > 0.1


@pytest.mark.parametrize("base", ["qwen3", "classifier"])
def test_a_lora_that_classifies(base, tiny, tmp_path):
    model = AutoModelForSequenceClassification.from_pretrained(tiny(base), num_labels=3)
    expected = adapted(model, tmp_path, target_modules=["q_proj"], task_type="SEQ_CLS")
    classifier = refzoo.load(tmp_path, task="classification")
    close(classifier.module(IDS)[0], expected)
    assert classifier.labels[0] == ("LABEL_0" if base == "qwen3" else "negative")


def test_a_lora_on_a_rerankers_language_head_is_refused_with_the_way_round(tiny, tmp_path):
    adapted(AutoModelForCausalLM.from_pretrained(tiny("reranker")), tmp_path, target_modules=["lm_head"])
    with pytest.raises(refzoo.RefzooError, match="convert --task text"):
        refzoo.load(tmp_path)


@pytest.mark.oracle
@pytest.mark.filterwarnings("ignore:.*appends no end token")
@pytest.mark.parametrize("base", ["qwen3", "embedder"])
def test_an_embedders_lora_brings_its_own_pooling_and_prompts(base, tiny, tmp_path):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import Normalize, Pooling, Transformer

    modules = [Transformer(str(tiny(base))), Pooling(256, "mean"), Normalize()]
    theirs = SentenceTransformer(modules=modules, prompts={"query": "Mine: "}, device="cpu")
    theirs.add_adapter(lora(target_modules=["q_proj"]))
    theirs.save(str(tmp_path), create_model_card=False)
    close(refzoo.load(tmp_path).embed(TEXTS, "query"), theirs.encode(TEXTS, "query", convert_to_tensor=True))
    edit_json(tmp_path / "1_Pooling/config.json", pooling_mode="max")
    with pytest.raises(refzoo.RefzooError, match="pooling max"):
        refzoo.load(tmp_path)


@pytest.mark.oracle
def test_a_rerankers_lora_brings_its_own_instruction(tiny, tmp_path):
    from sentence_transformers import CrossEncoder

    theirs = CrossEncoder(str(tiny("reranker")), prompts={"query": "Mine"}, device="cpu")
    theirs.add_adapter(lora(target_modules=["q_proj"]))
    theirs.save(str(tmp_path), create_model_card=False)
    margins = theirs.predict([("What?", text) for text in TEXTS], convert_to_tensor=True)
    close(refzoo.load(tmp_path).rerank("What?", TEXTS), margins.double().sigmoid())
