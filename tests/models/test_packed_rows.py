"""Positions that start again within a row are refused, unless a mask keeps the texts apart."""

import pytest
import torch

import refzoo
from helpers import close
from refzoo import RefzooError
from refzoo.loaders.families import FAMILIES
from refzoo.ops.cache import place

IDS = torch.arange(5, 11)[None]
PACKED = torch.tensor([[0, 1, 2, 3, 0, 1]])
REFUSAL = "positions must rise"


def small(architecture="qwen3"):
    return refzoo.tiny_model(architecture, hidden_size=32, intermediate_size=48).module


@pytest.mark.parametrize("architecture", FAMILIES)
def test_every_family_refuses_them(architecture):
    module = small(architecture)
    for positions in (PACKED, PACKED[0], torch.tensor([[0, 0, 1, 2, 3, 4]])):
        for padding in ({}, {"mask": torch.ones_like(IDS)}, {"lengths": torch.tensor([5])}):
            with pytest.raises(RefzooError, match=REFUSAL):
                module(IDS, positions, **padding)


def test_the_speech_decoder_refuses_them():
    model = refzoo.tiny_model("cohere_asr")
    with pytest.raises(RefzooError, match=REFUSAL):
        model.module(IDS, torch.zeros(1, 3, model.config.hidden_size), PACKED)


def test_under_a_mask_each_text_is_as_alone():
    module = small()
    text = (PACKED == 0).cumsum(1)
    sees = (text[..., None] == text[:, None]).tril()
    close(module(IDS, PACKED, sees)[:, 4:], module(IDS[:, 4:]))


@pytest.mark.parametrize("architecture", ["qwen3", "qwen3_5"])
def test_padding_may_have_any_position(architecture):
    module = small(architecture)
    alone = module(IDS[:, :4])
    close(module(IDS, PACKED, lengths=torch.tensor([4]))[:, :4], alone, 1e-4)
    on_the_left = module(IDS.roll(2, 1), torch.tensor([[1, 1, 0, 1, 2, 3]]), torch.tensor([[0, 0, 1, 1, 1, 1]]))
    close(on_the_left[:, 2:], alone, 1e-4)


@pytest.mark.parametrize("count", [1, 2])
def test_a_restart_after_cached_tokens_is_refused_and_the_cache_goes_on(count):
    module = small()
    cache = module.new_cache(1, 8)
    module(IDS[:, :4], cache=cache)
    with pytest.raises(RefzooError, match=REFUSAL):
        module(IDS[:, :count], PACKED[:, :count], cache=cache)
    close(module(IDS[:, 4:], torch.tensor([4, 5]), cache=cache), module(IDS)[:, 4:])


def test_a_compiled_graph_refuses_them_too():
    compiled = torch.compile(lambda positions: place(IDS, positions).mask(), backend="eager", fullgraph=True)
    assert torch.equal(compiled(IDS - 5)[0], torch.ones(6, 6, dtype=torch.bool).tril())
    with pytest.raises(RuntimeError, match=REFUSAL):
        compiled(PACKED)
