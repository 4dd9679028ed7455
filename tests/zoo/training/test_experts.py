"""The balance loss, and training models in which a step leaves some experts out."""

import json
import socket
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import refzoo
from helpers import FIXTURES, cases, close, needs_fixtures, nmse, outputs
from refzoo import RefzooError
from refzoo.tasks.registry import working_copy
from refzoo.tiny_models import tiny_model
from refzoo.training import loop
from refzoo.training.methods import make_trainable
from refzoo.training.recipe import Recipe
from training_data import DECISIONS, write_lines

ROWS = [{"text": "It is."}, {"text": "And this is the rest of what you have."}, {"text": "Not by that"}]
LABELLED = [row | {"label": label} for row, label in zip(ROWS * 2, "aabbab", strict=True)]
# A short row leaves many of these experts out, and the balance loss is a large part of the gradient.
SPARSE = {"num_experts": 24, "num_experts_per_tok": 2, "moe_intermediate_size": 8, "router_aux_loss_coef": 0.5}


def sparse(**changes):
    return tiny_model("qwen3_moe", **SPARSE | changes)


def log_of(result):
    with open(result.log_file) as file:
        return [json.loads(line) for line in file]


def first_gradients(folder, name):
    """After one step, AdamW's first moment is a tenth of the gradient."""
    stored = load_file(next(folder.glob(f"{name}.checkpoint*")))
    return {key.removeprefix("exp_avg."): 10 * values for key, values in stored.items() if key.startswith("exp_avg.")}


def assert_same_gradients(ours, theirs):
    assert ours.keys() == theirs.keys()
    assert nmse(*(torch.cat([held[name].flatten() for name in ours]) for held in (ours, theirs))) < 1e-11


def test_the_balance_loss_is_k_when_even_and_e_when_one_expert_takes_all():
    even = torch.stack([torch.arange(4.0).roll(shift) for shift in range(4)])[None]
    assert refzoo.balance_loss([even], 3).item() == pytest.approx(3)
    lopsided = torch.tensor([[[50.0, 0, 0, 0]] * 4])
    assert refzoo.balance_loss([lopsided], 1).item() == pytest.approx(4)
    # Layers are pooled, so two that favour different experts are half as uneven.
    assert refzoo.balance_loss([lopsided, lopsided.roll(1, -1)], 1).item() == pytest.approx(2)
    real = torch.tensor([[1] * 4 + [0] * 4])
    assert refzoo.balance_loss([torch.cat([even, lopsided], 1)], 3, real).item() == pytest.approx(3)
    for arguments, message in [(([], 2), "no router"), (([even], 5), "at least 5"), (([even], 2, real), "real must")]:
        with pytest.raises(RefzooError, match=message):
            refzoo.balance_loss(*arguments)


@needs_fixtures
def test_the_fixtures_losses():
    routing = cases("qwen3-family/cases.json")["routing"]
    assert routing
    for case in routing:
        model = refzoo.load(FIXTURES / "qwen3-family" / case["model"])
        ids = torch.tensor([case["input_ids"]])
        with refzoo.router_logits(model.module) as logits:
            own = refzoo.next_token_loss(model.module(ids), ids)
        balance = refzoo.balance_loss(logits, model.config.num_experts_per_tok)
        assert [own.item(), balance.item()] == pytest.approx([case["cross_entropy"], case["balance_loss"]], abs=1e-4)


def test_a_step_equals_transformers_and_perplexity_has_no_balance_loss(tmp_path, monkeypatch):
    model = sparse(num_hidden_layers=3, mlp_only_layers=(1,))
    theirs = AutoModelForCausalLM.from_pretrained(model.save(tmp_path / "base"))
    task = refzoo.training_task(model)
    batch = task.batch(task.read(ROWS))
    result = theirs(batch["ids"], attention_mask=batch["real"], labels=batch["labels"], output_router_logits=True)
    result.loss.backward()
    close(task.loss(model.module, batch), result.loss)

    monkeypatch.setattr("pathlib.Path.unlink", lambda *_, **__: None)
    trained = refzoo.finetune(model, ROWS, tmp_path / "out", "full", epochs=1, max_grad_norm=1e9)
    (line,) = log_of(trained)
    assert line["balance_loss"] == trained.last_epoch_balance_loss == pytest.approx(result.aux_loss.item())
    assert line["loss"] == pytest.approx((result.loss - 0.5 * result.aux_loss).item())
    expected = {}
    for name, weight in theirs.named_parameters():
        path, _, leaf = name.rpartition(".")
        if not path.endswith(".experts"):
            expected[name] = weight.grad
            continue
        parts = ["gate_proj", "up_proj"] if leaf == "gate_up_proj" else [leaf]
        for expert, stacked in enumerate(weight.grad):
            for part, gradient in zip(parts, stacked.chunk(len(parts)), strict=True):
                expected[f"{path}.{expert}.{part}.weight"] = gradient
    assert any(not gradient.any() for gradient in expected.values())
    assert_same_gradients(first_gradients(tmp_path, "out"), expected)

    ids = torch.tensor([model.tokenizer.encode(ROWS[1]["text"])])
    assert refzoo.evaluate(model, ROWS[1:2]).loss == pytest.approx(theirs(ids, labels=ids).loss.item())


@pytest.mark.parametrize(
    ("head", "rows"),
    [
        ("decision2", DECISIONS[:2]),
        ("classifier", [{"text": "It is.", "label": 0}, {"text": "Not by that, or this", "label": 1}]),
    ],
)
def test_each_head_adds_the_balance_loss_of_its_real_tokens(head, rows):
    model = tiny_model(head, backbone=replace(sparse().config, tie_word_embeddings=True))
    task = refzoo.training_task(model)
    examples = task.read(rows)
    with refzoo.router_logits(model.module) as unpadded:
        for example in examples:
            model.module.model(task.batch([example])["ids"])
    batch = task.batch(examples)
    assert not batch["real"].all()
    close(task.loss(model.module, batch), task.own_loss(model.module, batch) + 0.5 * refzoo.balance_loss(unpadded, 2))


@pytest.mark.parametrize(("task", "rows"), [("text", ROWS), ("classification", LABELLED)])
def test_parts_and_recomputing_keep_the_gradient(tmp_path, monkeypatch, task, rows):
    monkeypatch.setattr("pathlib.Path.unlink", lambda *_, **__: None)
    model = sparse(num_experts=12)
    plain = refzoo.finetune(model, rows, tmp_path / "plain", "full", task, epochs=1)
    other = refzoo.finetune(
        model, rows, tmp_path / "other", "full", task, epochs=1, accumulation=3, gradient_checkpointing=True
    )
    assert log_of(other)[0] == pytest.approx(log_of(plain)[0], rel=1e-5)
    assert_same_gradients(first_gradients(tmp_path, "other"), first_gradients(tmp_path, "plain"))


@pytest.mark.oracle
def test_two_processes_train_as_one_does(tmp_path):
    """The second step has one row, so a process has none."""
    base = sparse().save(tmp_path / "base")
    data = write_lines(tmp_path / "rows.jsonl", [*ROWS, {"text": "Or on it"}])
    settings = {"method": "full", "epochs": 2, "batch_size": 3, "lr": 1e-3, "device": "cpu"}
    script = tmp_path / "train.py"
    script.write_text(
        "import os, sys, refzoo\n"
        "assert os.environ['WORLD_SIZE'] == '2'\n"
        f"refzoo.finetune(*sys.argv[1:], accumulation=2, **{settings})\n"
    )
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    launch = ["-m", "accelerate.commands.launch", "--multi_gpu", "--num_processes", "2", "--main_process_port", port]
    run = subprocess.run(
        [sys.executable, *launch, script, base, data, tmp_path / "two"], capture_output=True, text=True, timeout=300
    )
    assert run.returncode == 0, run.stderr[-3000:]
    one = log_of(refzoo.finetune(base, data, tmp_path / "one", **settings))
    two = map(json.loads, (tmp_path / "two.log.jsonl").read_text().splitlines())
    for ours, theirs in zip(two, one, strict=True):
        assert ours == pytest.approx(theirs, rel=1e-4)


def test_a_run_that_leaves_experts_out_resumes_to_the_same_weights(tmp_path, monkeypatch):
    def train(name):
        return refzoo.finetune(
            sparse(num_experts=12), ROWS, tmp_path / name, "full", epochs=1, batch_size=1, save_every=1
        )

    with monkeypatch.context() as patched, pytest.raises(ZeroDivisionError):  # noqa: PT012
        patched.setattr(loop, "schedule", lambda step, steps, real=loop.schedule: real(step, steps) / (step != 1))
        train("broken")
    broken, whole = train("broken"), train("whole")
    assert (broken.resumed_at, log_of(broken)) == (1, log_of(whole))
    assert torch.equal(outputs(refzoo.load(broken.output)), outputs(refzoo.load(whole.output)))


@pytest.mark.parametrize("targets", [None, "*_proj"])
def test_lora_reaches_packed_experts_and_the_router_unless_it_is_left_out(tiny, tmp_path, targets):
    base = tiny("qwen3_moe", "q8_0")
    result = refzoo.finetune(base, ROWS, tmp_path / "out.gguf", packed=True, epochs=1, lr=1e-2, targets=targets)
    assert result.export["largest_probability_change"] < 1e-4
    old, new = refzoo.load_state_dict(base), refzoo.load_state_dict(result.output)
    changed = {name for name in old if not torch.equal(old[name], new[name])}
    assert {name.split(".")[-2] for name in changed if ".experts." in name} == {"gate_proj", "up_proj", "down_proj"}
    assert ("model.layers.0.mlp.gate.weight" in changed) == (targets is None)


def test_attaching_lora_unpacks_no_expert(tiny, monkeypatch):
    model = working_copy(refzoo.load(tiny("qwen3_moe", "q8_0"), packed=True))
    expert = model.module.model.layers[0].mlp.experts[0]
    monkeypatch.setattr(type(expert.up_proj.matrix), "pieces", lambda matrix: pytest.fail("a matrix is unpacked"))
    weights = make_trainable(refzoo.training_task(model), Recipe(), frozen=()).weights
    assert "model.layers.0.mlp.experts.0.up_proj.lora_A.default.weight" in weights


def test_training_only_a_head_has_no_balance_loss(tmp_path):
    result = refzoo.finetune(
        sparse(num_experts=4), LABELLED, tmp_path / "out", "head", "classification", epochs=1, accumulation=2
    )
    assert "balance_loss" not in log_of(result)[0]
