"""What a release stored still opens, and what it offered is still there. These files and tests never change."""

import json
import shutil
from pathlib import Path

import pytest
from interface import public_interface
from safetensors.torch import load_file
from stored_files import HALF_WAY, LABELLED, QUESTION, RUNS, SETTINGS, numbers

import refzoo

RELEASE = Path(__file__).parent / "280491e"
EXPECTED = json.loads((RELEASE / "expected.json").read_text())
OFFERED = json.loads((RELEASE / "interface.json").read_text())


@pytest.fixture(scope="module")
def now():
    return public_interface()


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


def faults_of(released, current):
    """How a call that fitted the `released` parameters could fail, or mean something else, with the `current` ones."""
    old, new = ([parameter.split(" ", 2) for parameter in listed] for listed in (released, current))
    by_name = {name: (place, kind, default) for place, (name, kind, default) in enumerate(new)}
    for place, (name, kind, default) in enumerate(old):
        if kind.startswith("VAR_"):
            if kind not in [other for _, other, _ in new]:
                yield f"*{name} is gone"
        elif name not in by_name:
            yield f"{name} is gone"
        elif kind != "KEYWORD_ONLY" and by_name[name][:2] != (place, kind):
            yield f"{name} has moved"
        elif default not in ("required", by_name[name][2]):
            yield f"{name} has another default"
    for name, kind, default in new:
        if default == "required" and not kind.startswith("VAR_") and name not in [known for known, _, _ in old]:
            yield f"{name} is new, and required"


def test_every_released_name_takes_the_same_calls(now):
    assert OFFERED["names"].keys() - now["names"].keys() == set()
    faults = [
        f"{name}: {fault}"
        for name, released in OFFERED["names"].items()
        for fault in faults_of(released or [], now["names"][name] or [])
    ]
    assert faults == []


@pytest.mark.parametrize("command", OFFERED["commands"])
def test_a_command_keeps_its_arguments_and_flags(now, command):
    released, current = OFFERED["commands"][command], now["commands"][command]
    assert current["arguments"] == released["arguments"]
    assert released["flags"].items() <= current["flags"].items()
    assert all(flag in released["flags"] for flag, default in current["flags"].items() if default == "required")
