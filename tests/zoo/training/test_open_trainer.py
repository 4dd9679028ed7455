"""A teacher, a loss and an optimiser of one's own."""

import json
from functools import partial
from pathlib import Path

import pytest
import torch

import refzoo
from refzoo import RefzooError
from refzoo.tiny_models import tiny_model
from training_data import CHATS, DECISIONS, speech_rows, write_lines

pytestmark = pytest.mark.filterwarnings("ignore:.*trained on")
TEXTS = [{"text": "It is what you have, and this is the rest."}, {"text": "Not on this, or by that."}]
UNLABELLED = [
    {"state": row["state"], "questions": {key: asked | {"label": None} for key, asked in row["questions"].items()}}
    for row in DECISIONS
]


def log_of(run):
    return [json.loads(line) for line in Path(run.log_file).read_text().splitlines()]


def same_weights(one, other):
    first, second = refzoo.load_state_dict(one.output), refzoo.load_state_dict(other.output)
    return all(torch.equal(first[name], second[name]) for name in first)


def interrupt(line):
    if line["step"] == 3:
        raise KeyboardInterrupt


def scaled_loss(module, batch, factor=1.0):
    return factor * refzoo.next_token_loss(module(batch["ids"]), batch["labels"])


@pytest.mark.parametrize(
    ("architecture", "rows"), [("qwen3", CHATS), ("decision2", UNLABELLED), ("classifier", TEXTS), ("cohere_asr", None)]
)
@pytest.mark.filterwarnings("ignore:the score bias")
def test_self_distillation_starts_at_the_drift_and_repairs_it(tmp_path, architecture, rows):
    rows = rows or write_lines(tmp_path / "rows.jsonl", speech_rows(tmp_path))
    model = tiny_model(architecture, **({"score_bias": {}} if architecture == "decision2" else {}))
    before = refzoo.drift(model, model.save(tmp_path / "plain.gguf", "q4_0"), rows).kl
    settings = {"quant": "q4_0", "teacher": model, "eval_data": rows, "epochs": 15, "lr": 3e-5}
    run = refzoo.finetune(model, rows, tmp_path / "out.gguf", "full", **settings)
    assert log_of(run)[0]["loss"] == pytest.approx(before, rel=1e-2)
    assert run.validation[0]["eval_loss"] == pytest.approx(before, rel=1e-2)
    assert refzoo.drift(model, run.output, rows).kl < 0.6 * before


def test_a_teacher_of_another_family_by_its_path(tiny, tmp_path, cli):
    rows = write_lines(tmp_path / "rows.jsonl", TEXTS)
    run = cli("finetune", tiny("qwen3"), rows, "-o", tmp_path / "out", "--teacher", tiny("llama"), "--json")
    result = json.loads(run.out)
    assert result["first_epoch_loss"] > result["last_epoch_loss"]
    assert str(tiny("llama").parent) not in json.dumps(result["teacher"])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"teacher": tiny_model("decision2")}, "teacher: it is a decision model, and cannot teach a text model"),
        ({"teacher": tiny_model("llama"), "loss": scaled_loss}, "give one"),
        ({"loss": lambda batch: 0}, "loss must be a function of two arguments"),
        ({"loss": lambda module, batch: module(batch["ids"])}, "a tensor with one value"),
        ({"loss": lambda module, batch: scaled_loss(module, batch).detach()}, "no gradient"),
        ({"optimizer": lambda groups: torch.optim.LBFGS(groups)}, "needs a closure"),
        ({"optimizer": lambda groups: None}, "must give a torch optimiser"),
        ({"optimizer": lambda groups: torch.optim.SGD(torch.nn.Linear(1, 1).parameters())}, "must hold the weights"),
    ],
)
def test_refusals(tiny, tmp_path, settings, message):
    with pytest.raises(RefzooError, match=message):
        refzoo.finetune(tiny("qwen3"), CHATS, tmp_path / "out", **settings)


def test_a_loss_that_is_the_tasks_gives_the_same_run(tiny, tmp_path):
    usual = refzoo.finetune(tiny("qwen3"), CHATS, tmp_path / "usual", eval_data=TEXTS)
    own = refzoo.finetune(tiny("qwen3"), CHATS, tmp_path / "own", eval_data=TEXTS, loss=partial(scaled_loss, factor=2))
    assert log_of(own)[0]["loss"] == pytest.approx(2 * log_of(usual)[0]["loss"], rel=1e-5)
    assert own.validation[0] == usual.validation[0]


def test_a_loss_runs_the_whole_module_under_the_method_head(tiny, tmp_path):
    def loss(module, batch):
        return refzoo.decision_loss(module(batch["ids"], batch["option_rows"], batch["query_rows"]), batch["targets"])

    settings = {"method": "head", "task": "decision", "epochs": 2}
    usual = refzoo.finetune(tiny("qwen3"), DECISIONS, tmp_path / "usual", **settings)
    own = refzoo.finetune(tiny("qwen3"), DECISIONS, tmp_path / "own", loss=loss, **settings)
    assert own.last_epoch_loss == pytest.approx(usual.last_epoch_loss, rel=1e-4)


@pytest.mark.parametrize(
    "settings", [{"optimizer": partial(torch.optim.SGD, lr=0.5)}, {"optimizer": torch.optim.SGD, "lr": 0.5}]
)
def test_a_step_of_sgd_is_the_rate_times_the_gradient(tiny, tmp_path, settings):
    run = refzoo.finetune(tiny("qwen3"), CHATS, tmp_path / "out", "full", max_steps=1, max_grad_norm=1e9, **settings)
    model = refzoo.load(tiny("qwen3"))
    task = refzoo.training_task(model)
    task.loss(model.module, task.batch(task.read(CHATS))).backward()
    trained = refzoo.load_state_dict(run.output)
    for name, weight in model.module.named_parameters():
        torch.testing.assert_close(trained[name], weight - 0.5 * weight.grad)


def test_the_schedule_scales_the_optimisers_rate(tiny, tmp_path):
    run = refzoo.finetune(tiny("qwen3"), CHATS, tmp_path / "out", optimizer=partial(torch.optim.SGD, lr=0.5), epochs=4)
    assert [line["lr"] for line in log_of(run)] == pytest.approx([0.5, 0.3875, 0.1625, 0.05])


class Counting(torch.optim.SGD):
    """Keeps plain numbers in its state and in its groups."""

    def step(self, closure=None):
        for group in self.param_groups:
            group["steps"] = group.get("steps", 0) + 1
            for weight in group["params"]:
                self.state[weight]["seen"] = self.state[weight].get("seen", 0) + 1
                weight.grad /= self.state[weight]["seen"] + group["steps"]
        super().step()


@pytest.mark.parametrize(
    "optimizer", [torch.optim.Adafactor, torch.optim.NAdam, partial(Counting, lr=0.1, momentum=0.9)]
)
def test_a_run_with_both_resumes_to_the_same_weights(tiny, tmp_path, optimizer):
    train = partial(refzoo.finetune, tiny("qwen3"), CHATS, epochs=5, optimizer=optimizer, loss=scaled_loss)
    whole = train(output=tmp_path / "whole")
    with pytest.raises(KeyboardInterrupt):
        train(output=tmp_path / "cut", callback=interrupt)
    cut = train(output=tmp_path / "cut")
    assert cut.resumed_at == 2
    assert same_weights(cut, whole)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"loss": partial(scaled_loss, factor=1.01)}, "another loss"),
        ({"optimizer": partial(torch.optim.SGD, lr=0.2)}, "another optimizer"),
    ],
)
def test_a_checkpoint_of_other_functions_is_not_resumed(tiny, tmp_path, change, message):
    train = partial(refzoo.finetune, tiny("qwen3"), CHATS, tmp_path / "out", epochs=5)
    functions = {"loss": scaled_loss, "optimizer": partial(torch.optim.SGD, lr=0.1)}
    with pytest.raises(KeyboardInterrupt):
        train(callback=interrupt, **functions)
    with pytest.raises(RefzooError, match=message):
        train(**functions | change)
    assert train(**functions).resumed_at == 2


def test_row_weights_are_refused_beside_a_loss(tiny, tmp_path):
    with pytest.raises(RefzooError, match="for the task's own loss"):
        refzoo.finetune(tiny("qwen3"), [TEXTS[0] | {"weight": 9}, TEXTS[1]], tmp_path / "out", loss=scaled_loss)


@pytest.mark.parametrize("adapter_only", [False, True])
def test_a_float_tuning_returns_to_its_bases_type_by_distillation(tiny, tmp_path, adapter_only):
    base = tiny("qwen3", "q4_0")
    tuned = refzoo.finetune(base, CHATS, tmp_path / "tuned.gguf", adapter_only=adapter_only, epochs=10).output
    train = partial(refzoo.finetune, tuned, CHATS, tmp_path / "out.gguf", "full", quant="q4_0", epochs=20)
    with pytest.raises(RefzooError, match=r"out\.gguf: .*(round away|undo most)"):
        train()
    assert refzoo.drift(tuned, train(teacher=tuned).output, CHATS).kl < 0.5 * refzoo.drift(tuned, base, CHATS).kl


def test_a_new_head_is_asked_its_teachers_question(tiny, tmp_path):
    labelled = [row | {"label": label} for row, label in zip(TEXTS, ("one", "other"), strict=True)]
    train = partial(refzoo.finetune, tiny("qwen3"), method="head", task="decision", epochs=2)
    teacher = train(labelled, tmp_path / "teacher.gguf", question="Which?")
    assert train(TEXTS, tmp_path / "out.gguf", teacher=teacher.output).question == teacher.question


def test_the_loss_is_the_kl_from_the_teacher_and_not_to_it(tmp_path):
    """Between a model and its own quantisation the two directions are nearly equal, so this teacher is far away."""
    student, teacher = tiny_model("qwen3"), tiny_model("qwen3", seed=1)
    teacher.module.model.norm.weight.data *= 4
    run = refzoo.finetune(student, CHATS, tmp_path / "out", "full", teacher=teacher, max_steps=1)
    expected = refzoo.drift(teacher, student, CHATS).kl
    assert refzoo.drift(student, teacher, CHATS).kl > 1.2 * expected
    assert log_of(run)[0]["loss"] == pytest.approx(expected, rel=1e-4)
