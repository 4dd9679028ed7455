"""What release 22496a0 stored still opens. Its files never change."""

import json
import shutil
import sys
from pathlib import Path

import pytest
from files_of_22496a0 import EXPORTS, HALF_WAY, LABELLED, QUESTION, SETTINGS, VALIDATED, numbers
from safetensors import safe_open
from safetensors.torch import load_file

import refzoo

RELEASE = Path(__file__).parent / "22496a0"
EXPECTED = json.loads((RELEASE / "expected.json").read_text())
PORT = Path(__file__).parents[2] / "examples/numpy_port.py"


def opened(name):
    """The base that an adapter names is gone, so its copy is given."""
    arguments = EXPORTS[name]
    return refzoo.load(RELEASE / name, base=RELEASE / arguments["model"] if "adapter_only" in arguments else None)


@pytest.mark.parametrize("name", EXPORTS)
def test_an_adapter_or_an_export_gives_the_same_numbers(name):
    assert numbers(opened(name)) == pytest.approx(EXPECTED[name], abs=1e-5)


def test_an_adapter_finds_its_base_by_the_whole_path_that_it_holds(tmp_path):
    adapter = shutil.copytree(RELEASE / "text-lora", tmp_path / "adapter")
    settings = adapter / "adapter_config.json"
    settings.write_text(settings.read_text().replace("/moved", RELEASE.as_posix()))
    assert numbers(refzoo.load(adapter)) == pytest.approx(EXPECTED["text-lora"], abs=1e-5)


@pytest.mark.parametrize("name", ["classifier-lora", "classifier.gguf"])
def test_a_classifier_knows_its_labels_and_its_recipe(name):
    model = opened(name)
    assert model.labels == ["a", "b"]
    assert SETTINGS.items() <= json.loads(model.metadata["training"])["recipe"].items()


@pytest.mark.filterwarnings("ignore:.*trained on")
def test_a_decision_adapter_knows_its_question():
    asked = refzoo.evaluate(opened("decision-lora"), LABELLED).question
    assert asked == {"type": "choice", "instructions": QUESTION, "criteria": {"a": None, "b": None}}


@pytest.mark.parametrize(
    ("name", "version", "key"),
    [
        ("experts", 2, "model.layers.0"),
        ("step-ids", 3, "model.layers.0"),
        ("encoder-states", 3, "model.decoder.layers.0"),
    ],
)
def test_a_golden_replays_and_finds_a_fault(name, version, key):
    golden = RELEASE / f"{name}.safetensors"
    with safe_open(golden, "pt") as stored:
        assert json.loads(stored.metadata()["refzoo"])["format_version"] == version
    tensors = load_file(golden)
    report = refzoo.compare(golden, tensors)
    assert (report.passed, report.method, report.not_compared) == (True, "replay", [])
    assert refzoo.compare(golden, {key: 1.01 * tensors[key]}).first_failure == key


def test_the_suite_passes_a_right_port_and_fails_one_that_writes_nothing():
    right = refzoo.check(RELEASE / "suite", [sys.executable, PORT, "{model}", "{input}", "{output}"], only="length-2")
    assert [case["status"] for case in right.cases] == ["passed"]
    idle = refzoo.check(RELEASE / "suite", lambda model, request, output: None, "folder", "length-*")
    assert [case["status"] for case in idle.cases] == ["failed"] * 2


@pytest.mark.filterwarnings("ignore:.*trained on")
def test_a_validated_run_that_was_cut_off_resumes_to_the_same_weights(tmp_path):
    (checkpoint,) = RELEASE.glob("validated.gguf.checkpoint-*")
    shutil.copy(checkpoint, tmp_path)
    output = tmp_path / "validated.gguf"
    result = refzoo.finetune(RELEASE / "text.gguf", output=output, **VALIDATED, **SETTINGS)
    assert (result.resumed_at, result.best_step) == (HALF_WAY, 4)
    losses = [line["eval_loss"] for line in result.validation if line["step"]]
    assert losses == pytest.approx(EXPECTED["eval_losses"], abs=1e-4)
    assert numbers(refzoo.load(output)) == pytest.approx(EXPECTED["validated.gguf"], abs=1e-4)
    assert not list(tmp_path.glob("*.checkpoint-*"))


@pytest.mark.filterwarnings("ignore:.*trained on")
def test_a_run_with_quant_resumes_as_it_began_with_unrounded_weights(tmp_path):
    (checkpoint,) = RELEASE.glob("validated.gguf.checkpoint-*")
    shutil.copy(checkpoint, tmp_path)
    output = tmp_path / "validated.gguf"
    result = refzoo.finetune(RELEASE / "text.gguf", output=output, quant="q8_0", **VALIDATED, **SETTINGS)
    assert result.resumed_at == HALF_WAY
    losses = [line["eval_loss"] for line in result.validation if line["step"]]
    assert losses == pytest.approx(EXPECTED["eval_losses"], abs=1e-4)
