"""A run is measured against the model that it starts from."""

import pytest
import torch

import refzoo
from helpers import outputs
from refzoo import RefzooError

pytestmark = pytest.mark.filterwarnings("ignore")
TEXTS = [{"text": "It is what you have."}]


@pytest.mark.parametrize("method", ["head", "lora", "full"])
def test_a_run_that_only_gets_worse_exports_its_start_also_after_resuming(tmp_path, method):
    model = refzoo.tiny_model("classifier", labels=("x", "y"))
    held_out = [{"text": "a", "label": 1}]

    def train(**options):
        settings = {"eval_data": held_out, "epochs": 9, "patience": 3, "lr": 1e-3}
        return refzoo.finetune(model, [{"text": "a", "label": 0}], tmp_path / "out", method, **settings, **options)

    with pytest.raises(ZeroDivisionError):
        train(callback=lambda line: 1 / (3 - line["step"]))
    run = train()
    assert (run.resumed_at, run.steps, run.best_step, run.improved) == (2, 3, 0, False)
    assert [line["step"] for line in run.validation] == [0, 1, 2, 3]
    assert run.best_eval_loss == pytest.approx(refzoo.evaluate(model, held_out).log_loss, rel=1e-5)
    assert torch.equal(outputs(refzoo.load(run.output)), outputs(model))
    (star,) = [line for line in refzoo.plots.training_curve(run.log_file).lines if line.get_label() == "exported"]
    assert list(star.get_xdata()) == [0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"callback": lambda: None}, "one argument"),
        ({"callback": lambda line, model: None}, "one argument"),
        ({"callback": 3}, "one argument"),
        ({"method": "full", "targets": "q_proj"}, "for the method lora"),
        ({"method": "head", "lr": 0.1, "head_lr": 0.2}, "one learning rate"),
    ],
)
def test_a_setting_that_cannot_act_is_refused_before_training(tiny, tmp_path, options, message):
    with pytest.raises(RefzooError, match=message):
        refzoo.finetune(tiny("qwen3"), TEXTS, tmp_path / "out", **options)
    assert not list(tmp_path.iterdir())
