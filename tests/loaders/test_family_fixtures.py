"""The Qwen3 family's checkpoints and expected outputs, which other programs wrote. Skipped where they are absent."""

from functools import cache

import pytest
import torch
from safetensors.torch import load_file

import refzoo
from helpers import DEVICES, FIXTURES, cases, close, needs_fixtures

pytestmark = [needs_fixtures, pytest.mark.parametrize("device", DEVICES)]
FAMILY = FIXTURES / "qwen3-family"
CASES = cases("qwen3-family/cases.json")
BOUND = 1e-4


def each(*lists):
    found = [case for name in lists for case in CASES[name]] if CASES else []
    return pytest.mark.parametrize("case", found, ids=lambda case: case["model"])


@cache
def load(name, device, **options):
    return refzoo.load(FAMILY / name, device, **options)


def expected(key):
    return load_file(FAMILY / "logits.safetensors")[key]


@each("moe", "moe_mixed", "sliding", "mistral", "longrope", "qwen2")
def test_generation(case, device):
    is_long = "longrope" in case["model"] and len(case["prompt_ids"]) > 256
    for packed in (False, True):
        model = load(case["model"], device, packed=packed, context=512 if is_long else None)
        result = (model.chat if case["chat"] else model.generate)(case["prompt"], 24)
        assert (result.prompt_ids, result.token_ids) == (case["prompt_ids"], case["token_ids"])
        close(model.logits(result.prompt_ids)[-1], expected(case["first_logits"]), BOUND)


@each("routing")
def test_routing(case, device):
    model = load(case["model"], device)
    with refzoo.capture(model.module, ["*.mlp.gate", "*.mlp.chosen"]) as seen:
        model.logits(case["input_ids"])
    for layer, logits, experts in zip(
        case["sparse_layers"], expected(case["router_logits"]), case["experts"], strict=True
    ):
        close(seen[f"model.layers.{layer}.mlp.gate"][0][0], logits, BOUND)
        assert seen[f"model.layers.{layer}.mlp.chosen"][0][0].tolist() == experts


@each("embedding")
def test_embeddings(case, device):
    model = load(case["model"], device)
    assert model.input_ids(case["text"], case["prompt_name"]) == case["input_ids"]
    vectors = model.embed(
        ["A text of another length.", case["text"]], case["prompt_name"], dimensions=case["dimensions"]
    )
    close(vectors[1], expected(case["embedding"]), BOUND)


@each("reranker")
def test_reranking(case, device):
    model = load(case["model"], device)
    given = (case["query"], [case["document"], "Another."], case["instruction"])
    assert model.input_ids(case["query"], case["document"], case["instruction"]) == case["input_ids"]
    close(model.answer_logits(*given)[0], torch.tensor([case["yes_logit"], case["no_logit"]]), BOUND)
    assert model.rerank(*given)[0].item() == pytest.approx(case["score"], abs=BOUND)


@each("classifier")
def test_classifying(case, device):
    model = load(case["model"], device)
    assert model.input_ids(case["text"]) == case["input_ids"]
    close(model.logits(case["text"]), torch.tensor(case["logits"]), BOUND)
    probabilities = model.classify([case["text"], "A text of another length."])[0].float()
    close(probabilities, torch.tensor(case["probabilities"]), BOUND)
    assert model.labels[probabilities.argmax()] == case["label"]
