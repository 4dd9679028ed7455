"""NumPy's and torch's numbers are numbers."""

from dataclasses import dataclass, is_dataclass, replace

import numpy as np
import pytest
import torch

import refzoo
from helpers import ROOT
from refzoo import RefzooError, Sampling
from refzoo.loaders.weights import skeleton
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

    assert Later(lr=1, save_every=3).result_settings() == Recipe(lr=1).result_settings()
    assert Later(shuffle=True).result_settings()["shuffle"] is True


def with_numpy(value):
    if is_dataclass(value):
        return replace(value, **{name: with_numpy(item) for name, item in vars(value).items()})
    if isinstance(value, dict):
        return {with_numpy(key): with_numpy(item) for key, item in value.items()}
    if isinstance(value, tuple):
        return tuple(map(with_numpy, value))
    return {int: np.int64, float: np.float32, bool: np.bool_}.get(type(value), lambda same: same)(value)


@pytest.mark.parametrize("target", ["m.gguf", "m"])
@pytest.mark.parametrize("architecture", ["qwen3", "decision2", "cohere_asr"])
def test_a_config_and_metadata_are_saved_alike(tiny, tmp_path, architecture, target):
    model = refzoo.load(tiny(architecture))
    model.metadata |= {"epochs": 2, "share": 0.1}
    model.save(tmp_path / "python" / target)
    module = skeleton(with_numpy(model.config))
    module.load_state_dict(model.module.state_dict(), assign=True)
    type(model)(module, model.tokenizer, with_numpy(model.metadata)).save(tmp_path / "numpy" / target)

    def files(root):
        return {path.relative_to(root): path.read_bytes() for path in root.rglob("*") if path.is_file()}

    assert files(tmp_path / "numpy") == files(tmp_path / "python")


@KINDS
def test_a_state_and_its_questions(whole, real, tmp_path):
    def request(whole, real, array):
        question = {"type": "score", "instructions": {"most": whole(5)}, "criteria": [[real(0.1)], [real(0.2)]]}
        return {"state": {"n": whole(3), "f": real(0.1), "a": array([[0.1, 2.5]])}, "questions": {"q": question}}

    model = refzoo.load(RELEASE / "decision.gguf")
    requests = [request(int, float, list), request(whole, real, np.float32)]
    python, numpy = (model.system_one(**given) for given in requests)
    assert "score" in python.answers["q"]
    assert numpy == python
    python, numpy = (refzoo.golden(model, tmp_path / "golden", request=given).read_bytes() for given in requests)
    assert numpy == python


@pytest.mark.parametrize("value", [np.float32("nan"), np.complex64(1), np.datetime64("2026-01-01", "ns")])
def test_a_state_is_still_finite_json(value):
    with pytest.raises(RefzooError, match="state: not finite JSON"):
        refzoo.load(RELEASE / "decision.gguf").system_one({"value": value}, {"q": URGENT})
