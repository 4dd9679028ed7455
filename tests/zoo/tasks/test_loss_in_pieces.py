"""The loss in pieces of tokens has the value and the gradients of the loss on whole logits."""

from contextlib import nullcontext

import pytest
import torch
from torch.nn import functional as F

import refzoo
from helpers import close, nmse, noise
from refzoo import RefzooError
from refzoo.tasks import token_losses
from refzoo.watching import overriding

ROWS = [{"prompt": "It is what", "completion": " you have.", "weight": 3}, {"text": "And this is the rest."}]


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(token_losses, "TOKENS_AT_ONCE", 3)


def small(**options):
    return refzoo.tiny_model("qwen3", hidden_size=32, intermediate_size=64, num_hidden_layers=1, **options)


def both_ways(model, rows=ROWS, within=nullcontext, factor=0.3):
    """The task's loss and gradients as one vector, and the same from whole logits."""
    task = refzoo.training_task(model)
    batch = task.batch(task.read(rows))
    module = model.module
    weights = [weight for weight in module.parameters() if weight.requires_grad]

    def whole():
        logits = module(batch["ids"], **task.bound(module, batch))
        return refzoo.next_token_loss(logits, batch["labels"], batch.get("weights"))

    for run in (lambda: task.loss(module, batch), whole):
        with within():
            loss = run()
        gradients = torch.autograd.grad(factor * loss, weights, materialize_grads=True)
        yield torch.cat([loss.detach()[None], *(gradient.flatten() / factor for gradient in gradients)])


@pytest.mark.parametrize("head", ["tied", "untied", "frozen", "alone", "packed"])
def test_each_kind_of_head(head, tmp_path):
    model = small(tie_word_embeddings=head == "tied")
    if head == "packed":
        model = refzoo.load(model.save(tmp_path / "base.gguf", "q8_0"), packed=True)
    if head == "frozen":
        model.module.lm_head.requires_grad_(False)
    if head == "alone":
        model.module.model.requires_grad_(False)
    close(*both_ways(model))


def test_speech():
    clip = {"audio": (noise(3000), 16000), "language": "en"}
    close(*both_ways(refzoo.tiny_model("cohere_asr"), [clip | {"text": text} for text in ("It is what", "No")]))


@pytest.mark.parametrize(("dtype", "weight"), [(torch.bfloat16, 1), (torch.float16, 1e-6)])
def test_autocast_keeps_small_gradients(dtype, weight):
    """The second row alone has the id of "?", whose gradient float16 holds only once it is scaled."""
    model = small(tie_word_embeddings=False)
    model.module.requires_grad_(False).model.embed_tokens.requires_grad_()
    rows = [{"text": "It is what"}, {"text": "????", "weight": weight}]
    found, expected = both_ways(model, rows, lambda: torch.autocast("cpu", dtype), factor=2.0**12)
    token = model.prompt_ids("????")[-2]
    assert nmse(*(vector[1:].view(-1, 32)[token] for vector in (found, expected))) < torch.finfo(dtype).eps


@pytest.mark.parametrize("change", ["site", "hook", "forward", "gradient"])
def test_what_changes_the_logits_or_their_gradient_is_followed(change):
    model = small()
    module = model.module
    forward = module.forward
    changes = {
        "site": lambda: refzoo.patch(module, {"lm_head": lambda x, site: x * site.positions[..., None].cos()}),
        "hook": lambda: module.register_forward_hook(lambda *call: 2 * call[-1]),
        "forward": lambda: overriding(module, "forward", lambda *given, **named: forward(*given, **named).tanh()),
        "gradient": lambda: module.lm_head.weight.register_hook(lambda gradient: 2 * gradient),
    }
    with changes[change]():
        close(*both_ways(model))


def test_each_logit_is_computed_once_and_none_is_kept(monkeypatch):
    model = small()
    task = refzoo.training_task(model)
    examples = task.read(ROWS)
    sizes = []
    cross_entropy = F.cross_entropy
    monkeypatch.setattr(F, "cross_entropy", lambda x, *a, **k: sizes.append(len(x)) or cross_entropy(x, *a, **k))
    loss = task.loss(model.module, task.batch(examples))
    with pytest.raises(RefzooError, match="no second derivative"):
        torch.autograd.grad(loss, model.module.model.norm.weight, create_graph=True)
    loss.backward()
    assert max(sizes) == 3
    assert sum(sizes) == sum(example.loss_terms for example in examples)
    with torch.inference_mode():
        close(task.loss(model.module, task.batch(examples)), loss.detach())
