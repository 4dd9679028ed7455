"""A classifier's temperature, which is folded into its head."""

import pytest
import torch

import refzoo
from refzoo.tiny_models import tiny_model

pytestmark = pytest.mark.filterwarnings("ignore:.*may do harm")
TEXTS = ["It broke", "Where is my parcel?", "charged twice", "Thanks!", "No login, 503"]


def rows_at(model, temperature):
    """Soft labels for which that temperature is the best one."""
    shares = model.probabilities(model.logits(TEXTS) / temperature).tolist()
    if len(model.labels) == 1:
        labels = [{"true": yes, "false": 1 - yes} for (yes,) in shares]
    else:
        labels = [dict(zip(model.labels, row, strict=True)) for row in shares]
    return [{"text": text, "label": label} for text, label in zip(TEXTS, labels, strict=True)]


@pytest.mark.parametrize("labels", [("a", "b", "c"), ("spam",)])
def test_the_temperature_is_found_and_the_callers_model_is_unchanged(labels, tmp_path):
    model = tiny_model("classifier", labels=labels)
    before = model.logits(TEXTS)
    rows = rows_at(model, 2.5)
    result = refzoo.calibrate(model, rows, tmp_path / "out")
    assert result.temperatures == {"classification": pytest.approx(2.5, rel=1e-4)}
    assert torch.equal(model.logits(TEXTS), before)
    torch.testing.assert_close(refzoo.load(result.output).logits(TEXTS), before / result.temperatures["classification"])
    measured = [refzoo.evaluate(each, rows).log_loss for each in (model, result.output)]
    assert [result.log_loss_before, result.log_loss_after] == pytest.approx(measured, abs=1e-6)
    again = refzoo.calibrate(result.output, rows, tmp_path / "again")
    assert again.temperatures["classification"] == pytest.approx(1, rel=1e-4)


@pytest.mark.parametrize(
    ("packed", "quant", "temperature"), [(True, None, 3), (False, "q4_0", 3), (False, "q4_0", 1.01)]
)
def test_a_quantised_classifier(packed, quant, temperature, tmp_path):
    source = refzoo.tiny("classifier", tmp_path / "in.gguf", quant="q4_0")
    model = refzoo.load(source)
    result = refzoo.calibrate(source, rows_at(model, temperature), tmp_path / "out.gguf", quant, packed=packed)
    found = result.temperatures["classification"]
    assert found == pytest.approx(temperature, rel=1e-3)
    torch.testing.assert_close(refzoo.load(result.output).logits(TEXTS), model.logits(TEXTS) / found)


@pytest.mark.parametrize(("method", "adapter_only"), [("head", False), ("lora", True)])
def test_finetune_calibrates_and_refuses_its_training_rows(method, adapter_only, tiny, tmp_path):
    rows = [{"text": text, "label": label} for text, label in zip("wxyz", "abab", strict=True)]

    def tuned(name, **options):
        settings = {"epochs": 2, "head_lr": 0.05, "adapter_only": adapter_only}
        return refzoo.finetune(tiny("qwen3"), rows, tmp_path / name, method, "classification", **settings, **options)

    plain = refzoo.load(tuned("plain").output)
    result = tuned("calibrated", calibration_data=rows_at(plain, 2))
    assert result.temperatures["classification"] == pytest.approx(2, rel=1e-3)
    expected = plain.logits(TEXTS) / result.temperatures["classification"]
    torch.testing.assert_close(refzoo.load(result.output).logits(TEXTS), expected)
    with pytest.raises(refzoo.RefzooError, match="4 of its texts are also training rows"):
        tuned("again", calibration_data=rows)


def test_transformers_gives_the_calibrated_probabilities(tmp_path):
    from transformers import AutoModelForSequenceClassification

    model = tiny_model("classifier")
    rows = rows_at(model, 0.5)
    theirs = AutoModelForSequenceClassification.from_pretrained(refzoo.calibrate(model, rows, tmp_path / "out").output)
    shares = theirs(torch.tensor([model.input_ids(TEXTS[0])])).logits[0].softmax(-1)
    assert shares.tolist() == pytest.approx(list(rows[0]["label"].values()), abs=1e-4)
