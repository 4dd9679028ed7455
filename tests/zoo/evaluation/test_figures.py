"""Each question has figures of its own, and predictions take little memory."""

import json
import pickle
import tracemalloc

import pandas as pd
import pytest

import refzoo
from training_data import ANGRY, write_lines


@pytest.fixture(scope="module")
def model():
    return refzoo.tiny_model("decision2")


def test_two_yes_or_no_questions_share_no_class(model, tiny, tmp_path, cli):
    questions = {"found": ANGRY, "<missed>": ANGRY | {"instructions": "Urgent?"}}
    labels = {"found": True, "<missed>": False}
    rows = [
        {"state": state, "questions": {name: asked | {"label": labels[name]} for name, asked in questions.items()}}
        for state in "ab"
    ]
    figures = refzoo.evaluate(model, rows)
    for name in questions:
        alone = refzoo.evaluate(model, [row | {"questions": {name: row["questions"][name]}} for row in rows])
        own = figures.by_question[name]
        assert (own.per_class, own.confusion, own.accuracy) == (alone.per_class, alone.confusion, alone.accuracy)
    assert not {"per_class", "confusion"} & figures.keys()
    scores = [each["f1"] for own in figures.by_question.values() for each in own.per_class.values()]
    assert figures.macro_f1 == figures.by_type["noul"]["macro_f1"] == pytest.approx(sum(scores) / len(scores))
    assert figures._repr_html_().count("&lt;missed&gt;") == str(figures).count("<missed>") == 2
    printed = cli("evaluate", tiny("decision2"), write_lines(tmp_path / "rows.jsonl", rows), "--json").out
    assert json.loads(printed)["by_question"]["found"]["per_class"]["true"]["support"] == 2


def test_questions_without_an_id_go_by_their_instructions_and_one_id_pools_no_classes(model):
    options = [{"key": key, "description": key} for key in ("false", "true")]
    flat = [{"state": "s", "instructions": text, "task_type": "noul", "options": options, "label": 0} for text in "ab"]
    same_id = [{"state": "s", "questions": {"q": ANGRY | {"instructions": text, "label": True}}} for text in "ab"]
    by_question = refzoo.evaluate(model, flat + same_id).by_question
    assert {name: "per_class" in own for name, own in by_question.items()} == {"a": True, "b": True, "q": False}


def test_predictions_act_as_plain_dicts():
    classifier = refzoo.tiny_model("classifier")
    figures = refzoo.evaluate(classifier, [{"text": "a", "label": 0}])
    (plain,) = json.loads(json.dumps(figures))["predictions"]
    shares = dict(zip(classifier.labels, classifier.classify("a").tolist(), strict=True))
    assert plain["probabilities"] == pytest.approx(shares)
    (row,) = figures.predictions
    assert [row, dict(row), row | {}, row.copy(), pd.DataFrame([row]).iloc[0].to_dict()] == [plain] * 5
    assert (repr(row), row != plain, row.get("probabilities")) == (repr(plain), False, plain["probabilities"])
    assert pickle.loads(pickle.dumps(figures)) == figures


def test_no_python_object_is_kept_for_each_row_and_label():
    labels = tuple(f"intent {index}" for index in range(2000))
    classifier = refzoo.tiny_model("classifier", labels=labels)
    rows = [{"text": "a", "label": labels[index % 4]} for index in range(40)]
    refzoo.evaluate(classifier, rows[:4])
    tracemalloc.start()
    figures = refzoo.evaluate(classifier, rows)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 8 * len(rows) * len(labels)
    assert sum(figures.predictions[-1]["probabilities"].values()) == pytest.approx(1)
