"""The fields that a family adds to its config come back from both kinds of file as they were."""

from dataclasses import make_dataclass

import pytest
import torch

import refzoo
import toy_family
from helpers import edit_json
from refzoo.conformance.cases import cases_for
from refzoo.loaders.containers.settings import Settings
from refzoo.loaders.dialects.text.family import TINY_SIZES
from refzoo.loaders.dialects.text.own_fields import own_field_keys, read_own_fields
from refzoo.models import DecoderConfig, Qwen3Config
from refzoo.tiny_models import tiny_config, tiny_model


def config_with(hint, default):
    return make_dataclass("Own", [("extra", hint, default)], bases=(DecoderConfig,), frozen=True, kw_only=True)


@pytest.mark.parametrize(("hint", "default", "value"), [("int", 1, 4), (int, 0, 0), (int | None, 8, None)])
def test_a_field_is_read_by_its_type(hint, default, value):
    assert read_own_fields(config_with(hint, default), Settings({"extra": value}), {}) == {"extra": value}


def test_a_gguf_refuses_a_none_that_it_would_lose():
    assert own_field_keys(config_with(int | None, None)(**TINY_SIZES), {}) == {}
    with pytest.raises(refzoo.RefzooError, match="extra is None"):
        own_field_keys(config_with(int | None, 8)(**TINY_SIZES, extra=None), {})


@pytest.mark.parametrize("name", ["toy", "toy.gguf"])
def test_a_family_reads_a_key_that_others_refuse(tmp_path, name):
    model = tiny_model("toy", embedding_multiplier=3.0)
    loaded = refzoo.load(model.save(tmp_path / name))
    assert loaded.config == model.config
    table = loaded.module.model.embed_tokens.weight
    ids = torch.tensor([[5, 6, 7]])
    assert torch.allclose(loaded.module(ids), model.module(table[ids] * 3), atol=1e-5)


def test_other_families_refuse_that_key(folder):
    root = folder("qwen3")
    edit_json(root / "config.json", embedding_multiplier=3.0)
    with pytest.raises(refzoo.RefzooError, match="embedding_multiplier"):
        refzoo.load(root)


def test_a_suite_deepens_a_familys_own_field_for_each_layer():
    configs = {case.name: case.model.config for case in cases_for(tiny_config("toy"))}
    assert configs["deep"].mixers == ("attention", "sum") * 6


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("option", ["fused", "packed"])
def test_a_fast_path_keeps_a_scaled_embedding(tiny, monkeypatch, option):
    def scaled(config):
        return toy_family.ScaledEmbedding(config.vocab_size, config.hidden_size, 9.0)

    def generated(**options):
        return refzoo.load(path, **options).generate([5, 6, 7], 8).token_ids

    path = tiny("qwen3", "q8_0")
    unscaled = generated()
    monkeypatch.setattr(Qwen3Config, "embedding", scaled)
    assert generated(**{option: True}) == generated() != unscaled
