"""Training and measuring classifiers, from rows of text and label."""

import json
import math
import random

import pytest
import torch
from torch.nn import functional as F
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import refzoo
from helpers import TEXTS, close, outputs
from refzoo import RefzooError
from refzoo.tiny_models import tiny_model
from refzoo.training import loop

WORDS = {"animal": ["cat", "dog", "fox"], "number": ["17", "803", "4"], "shout": ["NO!", "HEY!", "GO!"]}


def separable(count, seed):
    """Each text is made of its label's words."""
    chance = random.Random(seed)
    labels = [list(WORDS)[index % 3] for index in range(count)]
    return [
        {"text": " ".join(chance.choices(WORDS[label], k=chance.randint(2, 5))), "label": label} for label in labels
    ]


def with_labels(labels):
    return [{"text": f"It is {index}", "label": label} for index, label in enumerate(labels)]


def meant(model_labels, labels):
    task = refzoo.training_task(tiny_model("classifier", labels=model_labels))
    return [example.target.index(1) for example in task.read(with_labels(labels))]


@pytest.mark.parametrize(("method", "epochs", "lr"), [("head", 20, 1e-2), ("lora", 3, 2e-3), ("full", 3, 1e-3)])
def test_a_new_head_learns_and_transformers_agrees(tmp_path, method, epochs, lr):
    base = tiny_model("qwen3")
    before = outputs(base)
    train = separable(48, 0)
    test = [row for row in separable(40, 1) if row not in train]
    result = refzoo.finetune(base, iter(train), tmp_path / "out", method, "classification", epochs=epochs, lr=lr)
    assert result.labels == list(WORDS)
    assert result.export["largest_probability_change"] < 1e-5
    assert refzoo.evaluate(result.output, test).accuracy > 0.9
    assert torch.equal(outputs(base), before)

    old, new = base.module.model.state_dict(), refzoo.load(result.output).module.model.state_dict()
    changed = {name for name in old if not torch.equal(old[name], new[name])}
    assert changed == {name for name in old if method == "full" or (method == "lora" and "_proj" in name)}
    texts = [row["text"] for row in test]
    theirs = AutoModelForSequenceClassification.from_pretrained(result.output)
    inputs = AutoTokenizer.from_pretrained(result.output)(texts, padding=True, return_tensors="pt")
    close(refzoo.load(result.output).classify(texts).float(), theirs(**inputs).logits.softmax(-1))
    assert list(theirs.config.id2label.values()) == list(WORDS)


@pytest.mark.parametrize("method", ["head", "lora"])
def test_a_packed_embedder_becomes_a_classifier_that_reads_its_end_token(tiny, tmp_path, method):
    base = tiny("embedder", "q8_0")
    rows = separable(6, 0)
    result = refzoo.finetune(
        base, rows, tmp_path / "out.gguf", method, "classification", packed=True, epochs=2, lr=1e-2
    )
    assert result.last_epoch_loss < result.first_epoch_loss
    assert result.export["largest_probability_change"] < 1e-5
    model = refzoo.load(result.output)
    ids = model.input_ids("cat")
    assert ids == refzoo.load(base).input_ids("cat")
    close(model.logits("cat"), model.module.score(model.module.model(torch.tensor([ids]))[0, -1]))
    with pytest.warns(UserWarning, match="trained on 6 of these 7 texts"):
        refzoo.evaluate(model, [*rows, {"text": "new", "label": 0}])


def test_the_loss_and_the_figures_equal_their_formulas():
    model = tiny_model("classifier")
    labels = torch.tensor([2, 0, 1])
    rows = [{"text": text, "label": label} for text, label in zip(TEXTS, labels.numpy(), strict=True)]
    logits = model.logits(TEXTS)
    task = refzoo.training_task(model)
    for examples in (task.read(rows), task.with_states(task.read(rows))):
        close(task.loss(model.module, task.batch(examples)), F.cross_entropy(logits, labels))
    figures = refzoo.evaluate(model, rows)
    assert figures.accuracy == pytest.approx((logits.argmax(-1) == labels).double().mean().item())
    assert figures.log_loss == pytest.approx(F.cross_entropy(logits, labels).item())
    assert figures.brier == pytest.approx((logits.softmax(-1) - F.one_hot(labels)).square().sum().item() / 3)
    assert "order_flip_rate" not in figures


def test_one_label_is_trained_under_its_sigmoid_and_cannot_go_into_a_gguf(tmp_path):
    model = tiny_model("classifier", labels=("relevant",))
    labels = ["Yes", 0, {"true": 0.25, "false": 0.75}]
    rows = [{"text": text, "label": label} for text, label in zip(TEXTS, labels, strict=True)]
    expected = F.binary_cross_entropy(model.classify(TEXTS)[:, 0].float(), torch.tensor([1, 0, 0.25])).item()
    assert refzoo.evaluate(model, rows).log_loss == pytest.approx(expected, rel=1e-5)
    with pytest.raises(RefzooError, match="a GGUF would lose a single label"):
        refzoo.finetune(model, rows, tmp_path / "out.gguf")
    assert not list(tmp_path.iterdir())
    result = refzoo.finetune(model, rows, tmp_path / "out", "head", epochs=1)
    assert result.first_epoch_loss == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    ("problem", "name"), [("multi_label_classification", "multi-label"), ("regression", "regression")]
)
def test_other_problems_are_refused_by_name(tmp_path, problem, name):
    model = tiny_model("classifier", problem_type=problem)
    with pytest.raises(RefzooError, match=name):
        refzoo.finetune(model, with_labels([0, 1]), tmp_path / "out")
    with pytest.raises(RefzooError, match=name):
        refzoo.evaluate(model, with_labels([0, 1]))


def test_labels_are_names_or_indices():
    assert meant(("bad", "so-so", "good"), ["good", " BAD.", 1, "2", "0.0"]) == [2, 0, 1, 2, 0]
    assert meant(("1", "2", "3"), [1, "3", 2.0]) == [0, 2, 1]
    assert meant(("no", "yes"), [True, "FALSE", 1, "y"]) == [1, 0, 1, 1]


@pytest.mark.parametrize(
    ("known", "label", "message"),
    [
        (("bad", "good"), "fine", "the label 'fine' is not one of the classifier's labels: bad, good"),
        (("bad", "good"), -1, ".*nor is it an index from 0 to 1"),
        (("bad", "good"), True, "the label True is not one"),
        (("1", "2"), 0, "the label 0 is not one"),
        (("yes", "no"), 1, "the label 1 could be several"),
        (("bad", "good"), math.nan, "there is no label"),
        (("bad", "good"), ["bad", "good"], ".*multi-label"),
    ],
)
def test_a_label_that_means_nothing_or_several_things_names_its_row(known, label, message):
    with pytest.raises(RefzooError, match=f"row 2: {message}"):
        meant(known, [known[0], label])


@pytest.mark.parametrize(
    ("labels", "found"),
    [
        ([10, 2, "2.0", 2, 10], ["2", "10"]),
        (["spam", "spam", "ham", "ham"], ["ham", "spam"]),
        (["yes", "yes", "TRUE", "no", "no", 0], ["no", "yes"]),
    ],
)
def test_a_new_head_takes_its_labels_from_the_rows(tmp_path, labels, found):
    result = refzoo.finetune(
        tiny_model("llama"), with_labels(labels), tmp_path / "out", "head", "classification", epochs=1
    )
    assert refzoo.load(result.output).labels == found


@pytest.mark.parametrize(
    ("labels", "message"), [(["a", "a"], "at least two labels"), ([0.1, 0.52, 0.9], "regression"), (["a", ""], "row 2")]
)
def test_rows_that_make_no_classifier_are_refused(tmp_path, labels, message):
    with pytest.raises(RefzooError, match=message):
        refzoo.finetune(tiny_model("llama"), with_labels(labels), tmp_path / "out", "head", "classification")


def test_an_interrupted_run_resumes_to_the_same_weights(tmp_path, monkeypatch):
    def train(name):
        return refzoo.finetune(tiny_model("qwen2"), separable(6, 0), tmp_path / name, task="classification", epochs=3)

    with monkeypatch.context() as patched, pytest.raises(ZeroDivisionError):  # noqa: PT012
        patched.setattr(loop, "schedule", lambda step, steps, real=loop.schedule: real(step, steps) / (step != 2))
        train("broken")
    assert (train("broken").resumed_at, train("whole").resumed_at) == (2, 0)
    assert torch.equal(outputs(refzoo.load(tmp_path / "broken")), outputs(refzoo.load(tmp_path / "whole")))


def test_the_commands(tiny, tmp_path, cli):
    data = tmp_path / "rows.csv"
    data.write_text("Text;Label\ncat;Positive\ndog;0\n17;neutral\n")
    base = tiny("classifier")
    out = tmp_path / "out.gguf"
    assert "negative, neutral, positive" in cli("finetune", base, data, "-o", out, "--method", "head", "--lr", 0.05).out
    assert json.loads(cli("evaluate", out, data, "--json").out)["accuracy"] == 1
    before, after = (refzoo.load(path).classify(["cat", "dog", "17"]) for path in (base, out))
    drift = json.loads(cli("drift", base, out, data, "--json").out)
    assert drift["largest_probability_change"] == pytest.approx((before - after).abs().max().item(), abs=1e-5)
    assert drift["changed_answers"] == (before.argmax(-1) != after.argmax(-1)).sum() > 0
    with pytest.raises(RefzooError, match="different labels"):
        refzoo.drift(base, tiny_model("classifier", labels=("a", "b", "c")), data)
