"""Goldens and commands at a commit of the hub."""

import json

import pytest
from safetensors.torch import save_file
from test_hub import hub  # noqa: F401

import refzoo
from helpers import ROOT
from mock_hub import REPO
from ports import about
from refzoo.loaders.adapters.peft_folder import CONFIG, WEIGHTS
from training_data import write_lines

RELEASE = ROOT / "tests/release/280491e"


@pytest.fixture
def old(hub, tmp_path):  # noqa: F811
    """A commit of a text model, after which the repository has moved on to other weights."""
    model = refzoo.load(RELEASE / "text.gguf")
    model.module.model.norm.weight.data *= 2
    commit = hub.push({"m.gguf": (RELEASE / "text.gguf").read_bytes()})
    hub.push({"m.gguf": model.save(tmp_path / "later.gguf").read_bytes()})
    return commit


def test_a_golden_replays_at_its_own_commit(old, cli, tmp_path):
    golden = tmp_path / "golden"
    assert cli("golden", REPO, "--revision", old, "--prompt", "It", "--steps", 0, "-o", golden).status == 0
    assert about(golden)["model"]["revision"] == old
    assert refzoo.compare(golden, golden).method == "replay"
    assert refzoo.compare(golden, golden, model=RELEASE / "text.gguf").method == "replay"
    run = cli("compare", golden, golden, "--model", REPO, "--revision", "main")
    assert (run.status, "is not the model of" in run.err) == (2, True)


def test_drift_takes_a_revision_for_each_model(old, cli, tmp_path):
    command = ("drift", REPO, REPO, write_lines(tmp_path / "rows.jsonl", [{"text": "It is what"}]), "--json")
    both = json.loads(cli(*command, "--revision", old, "--other-revision", old).out)
    first = json.loads(cli(*command, "--revision", old).out)
    assert both["largest_probability_change"] == 0 < first["largest_probability_change"]


def test_each_command_passes_its_revision_on(old, cli, tmp_path):
    rows = write_lines(tmp_path / "rows.jsonl", [{"text": "It is what"}])
    out = tmp_path / "out.gguf"
    for command, *arguments in (
        ("inspect",),
        ("generate", "It"),
        ("decide", rows),
        ("transcribe", rows),
        ("convert", out),
        ("evaluate", rows),
        ("calibrate", rows, "-o", out),
    ):
        run = cli(command, REPO, *arguments, "--revision", "absent")
        assert (run.status, "revision absent" in run.err) == (2, True), command
    printed = [
        cli("generate", REPO, "It", "--temperature", 1, "--seed", 0, *more).out for more in ((), ("--revision", old))
    ]
    expected = refzoo.load(RELEASE / "text.gguf").generate("It", temperature=1, seed=0).text + "\n"
    assert printed[0] != printed[1] == expected


def test_inspecting_an_adapter_fetches_no_weights_of_its_base(hub, tiny, tmp_path):  # noqa: F811
    commit = hub.push({file.name: file.read_bytes() for file in tiny("qwen3").iterdir()})
    hub.push({"README.md": b"The model has moved."})
    root = tmp_path / "adapter"
    root.mkdir()
    save_file({"model.norm.weight": refzoo.load_state_dict(tiny("qwen3"))["model.norm.weight"]}, root / WEIGHTS)
    (root / CONFIG).write_text(json.dumps({"peft_type": "LORA", "base_model_name_or_path": REPO, "revision": commit}))
    summary = refzoo.inspect(root)
    assert summary.refusal is None
    assert summary.base == {"source": REPO, "revision": commit}
    assert list((tmp_path / "cache").rglob("config.json"))
    assert not list((tmp_path / "cache").rglob("*.safetensors"))
