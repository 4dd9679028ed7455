"""A label keeps its meaning, or is refused."""

import json
from functools import cache

import datasets
import pandas as pd
import pytest

import refzoo
from refzoo import RefzooError
from training_data import ANGRY, DECISIONS, URGENT

pytestmark = pytest.mark.filterwarnings("ignore")
model_of = cache(refzoo.tiny_model)
NEW_HEADS = [{"task": "classification"}, {"task": "decision", "question": "Which?"}]
FIVE = ["awful", "bad", "fair", "good", "great"]


def rows(labels):
    return [{"text": f"It is {index}", "label": label} for index, label in enumerate(labels)]


def class_label(names, numbers):
    features = datasets.Features(text=datasets.Value("string"), label=datasets.ClassLabel(names=names))
    return datasets.Dataset.from_list(rows(numbers), features)


def score(levels):
    return URGENT | {"criteria": levels}


def places(model, data, **options):
    task = refzoo.training_task(model, **options)
    return task.batch(task.read(data))["targets"].argmax(1).tolist()


@pytest.mark.parametrize("head", NEW_HEADS)
@pytest.mark.parametrize("pair", [("mW", "MW"), ("m2", "m²"), ("W", "W.")])
def test_labels_that_differ_only_in_spelling_are_refused(tmp_path, head, pair):
    with pytest.raises(RefzooError, match="differ only in spelling"):
        refzoo.finetune(model_of("qwen3"), rows([*pair, "kW"]), tmp_path / "out", "head", **head)


def test_known_labels_stay_apart_and_a_new_spelling_joins_none():
    assert places(model_of("classifier", labels=("mW", "MW")), rows(["MW", "mW"])) == [1, 0]
    model = refzoo.tiny_model("decision2")
    question = {"type": "choice", "instructions": "Unit?", "criteria": {"mW": None, "kW": None}}
    model.metadata["trained_question"] = json.dumps(question)
    with pytest.raises(RefzooError, match="'mW' and 'MW' differ only in spelling"):
        places(model, rows(["MW", "kW"]))


@pytest.mark.parametrize("head", NEW_HEADS)
@pytest.mark.parametrize("label", [["x", "y"], '["x"]', "['x' 'y']", "[0, 1]", "[]"])
def test_a_list_is_no_class(tmp_path, head, label):
    pd.DataFrame(rows([label, "z"])).to_csv(tmp_path / "rows.csv", index=False)
    for data in (rows([label, "z"]), tmp_path / "rows.csv"):
        with pytest.raises(RefzooError, match="is a list"):
            refzoo.finetune(model_of("qwen3"), data, tmp_path / "out", "head", **head)


def test_brackets_alone_make_no_list():
    assert places(model_of("decision2"), rows(["[other]", "[0, 10)"]), question="Which?") == [1, 0]


def test_a_class_label_goes_by_its_names():
    model = model_of("classifier", labels=("negative", "neutral", "positive"))
    assert places(model, class_label(["positive", "negative", "mixed"], [0, 1])) == [2, 0]
    for names in (["pos", "neg", "mixed"], ["1", "2", "3"]):
        with pytest.raises(RefzooError, match="the ClassLabel's names"):
            places(model, class_label(names, [0, 1]))
    for question in (ANGRY, URGENT):
        with pytest.raises(RefzooError, match="the ClassLabel's names"):
            places(model_of("decision2"), class_label(["high", "low", "medium"], [0, 1]), question=question)


@pytest.mark.parametrize("labels", [("0", "1"), ("LABEL_0", "LABEL_1")])
@pytest.mark.parametrize("names", [["neg", "pos"], ["1", "2"]])
def test_a_class_label_gives_its_positions_to_labels_that_are_only_numbered(labels, names):
    assert places(model_of("classifier", labels=labels), class_label(names, [0, 1, 0])) == [0, 1, 0]


@pytest.mark.parametrize(
    ("levels", "data"),
    [
        (list("12345"), rows([1, "2", 4.0])),
        ([f"{count} stars" for count in range(1, 6)], rows([1, "2 stars", {"4": 0.9, "5": 0.1}])),
        (list("12345"), class_label(list("12345"), [0, 1, 3])),
        (FIVE, class_label(list("12345"), [0, 1, 3])),
        (FIVE, class_label(FIVE[::-1], [4, 3, 1])),
        (FIVE, rows([0, "bad", "3"])),
    ],
)
def test_a_scores_level_goes_by_its_name(levels, data):
    assert places(model_of("decision2"), data, question=score(levels)) == [0, 1, 3]


@pytest.mark.parametrize(
    ("levels", "label", "message"), [(list("123"), 0, "is not one of"), (["1", "2", "many"], 1, "could be several")]
)
def test_a_level_that_is_unknown_or_has_two_meanings_is_refused(levels, label, message):
    with pytest.raises(RefzooError, match=message):
        places(model_of("decision2"), [{"state": "s", "questions": {"q": score(levels) | {"label": label}}}])


def test_a_missing_value_among_numbers_is_no_class(tmp_path):
    with pytest.raises(RefzooError, match="n/a marks a missing label"):
        refzoo.finetune(model_of("qwen3"), rows([0, 1, "n/a"]), tmp_path / "out", "head", "classification")


def test_a_question_that_would_not_be_asked_is_refused():
    with pytest.raises(RefzooError, match="their own questions"):
        refzoo.evaluate(model_of("decision2"), DECISIONS[:1], "Why?")
