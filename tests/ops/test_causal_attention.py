"""A plainly causal pass gives SDPA `is_causal` and no mask. Every other pass gives it a mask."""

from functools import partial

import pytest
import torch
from torch.nn import functional as F

import refzoo
from helpers import close
from refzoo import RefzooError
from refzoo.ops import Attention, placement
from refzoo.ops.cache import place
from refzoo.watching import overriding

IDS = torch.arange(20).view(2, 10)
SMALL = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1}


@pytest.fixture
def calls(monkeypatch):
    """For each call of SDPA, whether it was causal. A call is either that or masked."""
    seen = []
    sdpa = F.scaled_dot_product_attention

    def noting(q, k, v, mask, *rest, is_causal=False, **options):
        assert is_causal == (mask is None)
        seen.append(is_causal)
        return sdpa(q, k, v, mask, *rest, is_causal=is_causal, **options)

    monkeypatch.setattr(F, "scaled_dot_product_attention", noting)
    return seen


def test_training_on_padded_rows_is_one_causal_call(calls, monkeypatch):
    monkeypatch.setattr(placement, "QUERIES_AT_ONCE", 2)
    monkeypatch.delattr(placement.Placement, "mask")
    model = refzoo.tiny_model("qwen3", **SMALL)
    task = refzoo.training_task(model)
    task.loss(model.module, task.batch(task.read([{"text": "It is what you have."}, {"text": "No"}]))).backward()
    assert calls == [True]


@pytest.mark.parametrize("static", [False, True])
@torch.no_grad()
def test_only_a_first_prompt_is_causal(calls, static):
    module = refzoo.tiny_model("qwen3", **SMALL).module
    expected = module(IDS, mask=torch.ones(2, 10, dtype=torch.bool))
    cache = module.new_cache(2, 16, static)
    empty = cache.copy()
    close(module(IDS[:, :6], cache=cache, lengths=torch.tensor([6, 6])), expected[:, :6])
    begun = cache.copy()
    close(module(IDS[:, 6:], cache=cache), expected[:, 6:])
    assert calls == [False, True, False]
    for go_back, start in [
        (partial(cache.rewind, 0), 0),
        (partial(cache.rewind, 3), 3),
        (partial(cache.restore, empty), 0),
        (partial(cache.restore, begun), 6),
    ]:
        go_back()
        close(module(IDS[:, start:], cache=cache), expected[:, start:])
        assert calls[-1] == (start == 0)


@pytest.mark.parametrize(
    ("window", "given", "is_causal"),
    [
        (10, {}, True),
        (9, {}, False),
        (10, {"positions": 2 * torch.arange(10)}, False),
        (None, {"mask": IDS > 2}, False),
        (None, {"mask": torch.ones(1, 10, 10, dtype=torch.bool)}, False),
    ],
)
def test_a_mask_is_given_wherever_it_hides_other_keys(calls, window, given, is_causal):
    module = refzoo.tiny_model("qwen3", sliding_window=window, **SMALL).module
    with refzoo.capture(module, "*.attend.probs"):
        expected = module(IDS, **given)
    close(module(IDS, **given), expected)
    assert calls == [is_causal]


def test_whoever_watches_or_replaces_attend_gets_the_mask(calls, monkeypatch):
    module = refzoo.tiny_model("qwen3", **SMALL).module
    attend = module.model.layers[0].self_attn.attend
    forward = Attention.forward
    for watching in (
        lambda: attend.register_forward_pre_hook(lambda *_: None),
        lambda: torch.nn.modules.module.register_module_forward_pre_hook(lambda *_: None),
        lambda: overriding(attend, "forward", attend.forward),
        lambda: overriding(Attention, "forward", lambda self, q, k, v, mask: forward(self, q, k, v, mask)),
    ):
        with watching():
            module(IDS)
    module(IDS)
    monkeypatch.setattr(attend, "__class__", type("Other", (Attention,), {}))
    module(IDS)
    assert calls == [False, False, False, False, True, False]


def test_the_choice_breaks_no_graph():
    q = torch.randn(2, 10, 2, 8)
    attend = Attention(0.3)
    compiled = torch.compile(placement.attend_placed, backend="eager", fullgraph=True)
    close(compiled(attend, q, q, q, place(IDS)), attend(q, q, q, place(IDS).mask()))


@pytest.mark.parametrize("explicit", [False, True])
def test_is_causal_gives_the_masks_values_and_gradients(explicit):
    torch.manual_seed(0)
    given = [torch.randn(2, 7, heads, 8, requires_grad=True) for heads in (6, 2, 2)]
    mask = torch.ones(1, 7, 7, dtype=torch.bool).tril()
    attend = Attention(0.3, explicit=explicit)
    found, expected = attend(*given, is_causal=True), attend(*given, mask)
    close(found, expected)
    for pair in zip(*(torch.autograd.grad(y.square().sum(), given) for y in (found, expected)), strict=True):
        close(*pair)
    with pytest.raises(RefzooError, match="not both"):
        attend(*given, mask, is_causal=True)
