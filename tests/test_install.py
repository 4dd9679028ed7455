"""The package as users get it."""

import shutil
import subprocess
import sys
import venv
import zipfile

import pytest

import refzoo
from helpers import ROOT, SMOL
from refzoo import extras

FOLDERS = {"zoo": "refzoo", "ops": "refzoo/ops", "models": "refzoo/models", "loaders": "refzoo/loaders"}


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    copy = tmp_path_factory.mktemp("source")
    for name in (*FOLDERS, "pyproject.toml", "README.md", "LICENSE"):
        (shutil.copytree if name in FOLDERS else shutil.copy)(ROOT / name, copy / name)
    subprocess.run([sys.executable, "-m", "build", "--wheel", copy], check=True, capture_output=True)
    return next(copy.glob("dist/*.whl"))


def test_the_wheel_holds_every_source_file(wheel):
    sources = {
        f"{home}/{path.relative_to(ROOT / name)}"
        for name, home in FOLDERS.items()
        for path in (ROOT / name).rglob("*.py")
    }
    assert {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info" not in name} == sources | {
        "refzoo/py.typed"
    }


def imports(*arguments):
    run = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "refzoo", *arguments], capture_output=True, text=True, check=True
    )
    return {line.rpartition("|")[2].strip() for line in run.stderr.splitlines()}


def test_help_needs_no_torch_and_running_no_transformers(tiny):
    assert "torch" not in imports("--help") | imports("finetune", "--help")
    assert imports("generate", tiny("qwen3"), "Hi", "--max-new-tokens", "2") & {"torch", "transformers", "peft"} == {
        "torch"
    }


def test_a_missing_extra_names_its_install_command(tiny, monkeypatch):
    monkeypatch.setattr(extras, "find_spec", lambda name: None)
    model = refzoo.load(tiny("qwen3"))
    assert model.generate("Hi", 3).token_ids
    features = {
        "train": lambda: refzoo.finetune(model, [], "out"),
        "fast": lambda: refzoo.load(tiny("qwen3"), packed=True),
        "notebooks": lambda: refzoo.plots.attention(model, "Hi"),
    }
    for extra, feature in features.items():
        with pytest.raises(refzoo.RefzooError, match=rf"pip install 'refzoo\[{extra}\]'"):
            feature()


@pytest.mark.oracle
def test_the_demo_runs_in_an_empty_environment(wheel, tmp_path):
    venv.create(tmp_path, with_pip=True)
    for source in (wheel, f"git+{ROOT.resolve().as_uri()}"):
        subprocess.run(
            [tmp_path / "bin/pip", "install", "--quiet", "--constraint", ROOT / "constraints.txt", source], check=True
        )
        demo = [tmp_path / "bin/refzoo", "generate", SMOL, "What is the capital of France?", "--chat"]
        assert subprocess.check_output(demo, cwd=tmp_path, text=True) == "The capital of France is Paris.\n"
        subprocess.run([tmp_path / "bin/pip", "uninstall", "--quiet", "--yes", "refzoo"], check=True)
