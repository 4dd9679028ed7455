"""NumPy's and torch's numbers are numbers."""

from dataclasses import dataclass

import numpy as np
import pytest
import torch

import refzoo
from helpers import ROOT
from refzoo import RefzooError, Sampling
from refzoo.training.recipe import Recipe
from training_data import URGENT

RELEASE = ROOT / "tests/release/280491e"
KINDS = pytest.mark.parametrize(
    ("whole", "real"), [(np.int64, np.float32), (np.uint8, np.float64), (np.array, np.array), (torch.tensor,) * 2]
)


@KINDS
def test_settings_become_pythons_own(whole, real):
    sampling = Sampling(real(0.7), whole(5), real(0.9), whole(1))
    assert repr(sampling) == repr(Sampling(0.7, 5, 0.9, 1))
    recipe = Recipe(epochs=whole(2), lr=real(0.01), seed=whole(3), weight_decay=whole(0), save_every=whole(9))
    assert repr(recipe) == repr(Recipe(epochs=2, lr=0.01, seed=3, weight_decay=0, save_every=9))
    prompt = torch.zeros(1, 1, dtype=torch.long)
    (row,) = refzoo.generate_tokens(lambda ids: torch.ones(1, 9), prompt, whole(4), sampling=sampling)
    assert len(row.token_ids) == 4


@pytest.mark.parametrize("value", [np.float32("nan"), np.float64("inf"), np.int64(-1), np.ones(2), "1", 1j])
def test_what_is_no_such_number_is_refused(value):
    for setting in ("lr", "seed"):
        with pytest.raises(RefzooError, match=f"{setting} must be"):
            Recipe(**{setting: value})


def test_files_are_the_same(tmp_path):
    def written(whole):
        vectors = refzoo.op_vectors(tmp_path / "vectors", seed=whole(1))
        golden = refzoo.golden(RELEASE / "text.gguf", tmp_path / "golden", prompt="It", steps=whole(1))
        return vectors.read_bytes(), golden.read_bytes()

    assert written(np.int64) == written(int)


@KINDS
def test_labels(whole, real):
    options = [{"key": "a"}, {"key": "b"}]
    rows = [
        {"state": "x", "task_type": "choice", "instructions": "Which?", "options": options, "label": whole(1)},
        {"state": "x", "questions": {"q": URGENT | {"label": whole(2)}}},
        {"state": "x", "questions": {"q": URGENT | {"label": {"0": real(0.3), "1": real(0.7)}}}},
        *({"text": "x", "label": whole(label)} for label in (7, 3)),
    ]
    task = refzoo.training_task(refzoo.load(RELEASE / "decision.gguf"), question="Which?")
    targets = [example.labelled.target for example in task.read(rows)]
    assert targets == [[0, 1], [0, 0, 1], [0.3, 0.7, 0], [0, 1], [1, 0]]
    assert list(task.asked()["question"]["criteria"]) == ["3", "7"]


def test_a_new_setting_renames_no_checkpoint():
    @dataclass(frozen=True)
    class Later(Recipe):
        shuffle: bool = False

    released = (
        "{'method': 'lora', 'epochs': None, 'lr': 1, 'head_lr': None, 'batch_size': 8, 'seed': 0, 'rank': 16, "
        "'targets': None, 'weight_decay': 0.01, 'max_grad_norm': 1.0, 'mixed_precision': None}"
    )
    assert repr(Later(lr=1, save_every=3).result_settings()) == released
    assert Later(shuffle=True).result_settings()["shuffle"] is True
