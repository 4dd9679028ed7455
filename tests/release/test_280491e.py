"""What release 280491e stored still opens. Its files never change."""

import json
import shutil
from pathlib import Path

import pytest
from files_of_280491e import HALF_WAY, LABELLED, QUESTION, RUNS, SETTINGS, numbers
from safetensors.torch import load_file

import refzoo

RELEASE = Path(__file__).parent / "280491e"
EXPECTED = json.loads((RELEASE / "expected.json").read_text())


@pytest.mark.parametrize("name", ["text.gguf", "llama.gguf", "decision.gguf", "decision-lora.gguf", "head"])
def test_a_model_gives_the_same_numbers(name):
    assert numbers(refzoo.load(RELEASE / name)) == pytest.approx(EXPECTED[name], abs=1e-5)


@pytest.mark.parametrize(
    ("task", "key"), [("text", "model.layers.1"), ("decision", "head"), ("speech", "model.decoder.layers.0")]
)
def test_a_golden_replays_and_finds_a_fault(task, key):
    golden = RELEASE / f"{task}.safetensors"
    tensors = load_file(golden)
    report = refzoo.compare(golden, tensors)
    assert (report.passed, report.method, report.not_compared) == (True, "replay", [])
    assert refzoo.compare(golden, {key: 1.01 * tensors[key]}).first_failure == key


@pytest.mark.parametrize("name", ["decision-lora.gguf", "head"])
def test_an_export_knows_its_question_and_its_rows(name, tmp_path):
    with pytest.warns(UserWarning, match="trained on 4 of these 4"):
        asked = refzoo.evaluate(RELEASE / name, LABELLED).question
    assert asked == {"type": "choice", "instructions": QUESTION, "criteria": {"a": None, "b": None}}
    with pytest.raises(refzoo.RefzooError, match="also training rows"):
        refzoo.calibrate(RELEASE / name, LABELLED, tmp_path / "out.gguf")


@pytest.mark.filterwarnings("ignore:the score bias")
@pytest.mark.parametrize("output", RUNS)
def test_a_run_that_was_cut_off_resumes_to_the_same_weights(output, tmp_path):
    (checkpoint,) = RELEASE.glob(f"{output}.checkpoint-*")
    shutil.copy(checkpoint, tmp_path)
    arguments = RUNS[output] | {"model": RELEASE / RUNS[output]["model"]}
    result = refzoo.finetune(output=tmp_path / output, **arguments, **SETTINGS)
    assert result.resumed_at == HALF_WAY
    assert numbers(refzoo.load(tmp_path / output)) == pytest.approx(EXPECTED[output], abs=1e-4)
    assert not list(tmp_path.glob("*.checkpoint-*"))
