"""`shuffle_options` on yes-or-no questions."""

import random

import pytest

import refzoo
from refzoo.tiny_models import tiny_model
from training_data import ANGRY

SLOW = pytest.mark.oracle
SWAPPED = ANGRY | {"criteria": {"true": "Yes", "false": "No"}}
ROWS = [{"text": "AWFUL!!! " * 6, "label": True}, {"text": "thank you " * 6, "label": False}]


def test_the_label_moves_with_its_key():
    task = refzoo.training_task(tiny_model("decision2"), question=ANGRY)
    example, _ = task.read(ROWS)
    shuffler = random.Random(0)
    drawn = {tuple(each.target): each.tokens for each in (task.shuffled(example, shuffler) for _ in range(10))}
    rows = task.model.rows(ROWS[0]["text"], {"usual": ANGRY, "swapped": SWAPPED})
    assert drawn == {(0, 1): rows["usual"], (1, 0): rows["swapped"]}


@pytest.mark.parametrize(
    ("method", "options"),
    [
        ("head", {"epochs": 60}),
        pytest.param("lora", {"lr": 3e-3}, marks=SLOW),
        pytest.param("full", {"lr": 1e-3}, marks=SLOW),
    ],
)
def test_a_tuned_model_answers_alike_with_its_keys_swapped(method, options, tiny, tmp_path):
    settings = {"question": ANGRY, "shuffle_options": True, "epochs": 30, "head_lr": 3e-3, **options}
    model = refzoo.load(refzoo.finetune(tiny("qwen3"), ROWS, tmp_path / "out", method, "decision", **settings).output)
    for row in ROWS:
        answers = model.system_one(row["text"], {"usual": ANGRY, "swapped": SWAPPED}).answers
        assert [answer["noul"] for answer in answers.values()] == pytest.approx([float(row["label"])] * 2, abs=0.1)
