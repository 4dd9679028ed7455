"""A pass that is longer than attention takes at once."""

from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file
from torch.nn import functional as F

import refzoo
from helpers import close
from refzoo.goldens.diagnose import diagnosis
from refzoo.goldens.diagnose.mistakes import attention
from refzoo.models import Qwen3
from refzoo.ops import Attention
from refzoo.ops.placement import QUERIES_AT_ONCE
from refzoo.tiny_models import tiny_model

IDS = [(7 * position) % 500 for position in range(QUERIES_AT_ONCE + 40)]
ATTEND = "model.layers.0.self_attn.attend"


@pytest.fixture
def model():
    tiny = tiny_model("qwen3")
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 4, "head_dim": 8}
    torch.manual_seed(0)
    module = Qwen3(replace(tiny.config, num_hidden_layers=1, **sizes)).eval()
    return refzoo.LanguageModel(module, tiny.tokenizer)


@pytest.fixture
def queries(monkeypatch):
    """The number of queries in each call of attention. Computing the probabilities is an error."""
    counts = []
    attend = F.scaled_dot_product_attention

    def counting(q, *arguments, **options):
        counts.append(q.shape[2])
        return attend(q, *arguments, **options)

    monkeypatch.setattr(F, "scaled_dot_product_attention", counting)
    monkeypatch.delattr(Attention, "_explicit")
    return counts


@pytest.mark.parametrize("key", ["lm_head", ATTEND])
def test_no_step_attends_with_all_queries_at_once(model, queries, tmp_path, monkeypatch, key):
    monkeypatch.setattr(diagnosis, "MISTAKES", attention.MISTAKES)
    golden = refzoo.golden(model, tmp_path / "golden", prompt=IDS, steps=0, patterns=key)
    refzoo.assert_matches(golden, golden, model=model)

    unmasked = model.module.get_submodule(ATTEND).register_forward_pre_hook(lambda module, given: given[:3])
    calls = len(queries)
    with unmasked, refzoo.capture(model.module, key) as seen, torch.no_grad():
        model.module(torch.tensor([IDS]))
    del queries[calls:]  # These are the port's.
    assert "no causal mask in attention" in refzoo.compare(golden, seen, model).likely_cause
    assert max(queries) == QUERIES_AT_ONCE


def test_attention_in_parts_gives_what_its_probabilities_do(model, tmp_path):
    in_parts = load_file(refzoo.golden(model, tmp_path / "parts", prompt=IDS, steps=0, patterns=ATTEND))
    whole = load_file(refzoo.golden(model, tmp_path / "whole", prompt=IDS, steps=0, patterns=f"{ATTEND}**"))
    assert whole[f"{ATTEND}.probs"].shape == (4, len(IDS), len(IDS))
    close(in_parts[ATTEND], whole[ATTEND])
