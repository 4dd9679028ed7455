"""The package as users get it."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tomllib
import zipfile

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

import refzoo
from helpers import JFK, REQUEST, ROOT, SMOL, same_json
from refzoo.loaders import extras

FOLDERS = {"zoo": "refzoo", "ops": "refzoo/ops", "models": "refzoo/models", "loaders": "refzoo/loaders"}
GIT_URL = f"git+{ROOT.resolve().as_uri()}"
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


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
        "refzoo/__init__.pyi",
        "refzoo/py.typed",
    }


def imports(*arguments):
    run = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "refzoo", *arguments], capture_output=True, text=True, check=True
    )
    return {line.rpartition("|")[2].strip() for line in run.stderr.splitlines()}


def test_help_needs_no_torch_and_running_no_transformers(tiny):
    assert "torch" not in imports("--help") | imports("finetune", "--help")
    assert imports("generate", tiny("qwen3"), "Hi", "--max-new-tokens", "2") & {
        "torch",
        "transformers",
        "peft",
        "numba",
    } == {"torch"}


def test_every_range_has_two_ends_and_holds_the_tested_version():
    tested = dict(line.split("==") for line in (ROOT / "constraints.txt").read_text().splitlines() if "==" in line)
    tested = {canonicalize_name(name): version for name, version in tested.items()}
    optional = [line for extra in extras.EXTRAS for line in PROJECT["optional-dependencies"][extra]]
    for requirement in map(Requirement, PROJECT["dependencies"] + optional):
        assert {bound.operator for bound in requirement.specifier} in ({">=", "<"}, {"=="}), requirement
        assert tested[canonicalize_name(requirement.name)] in requirement.specifier, requirement


def hide(monkeypatch, *modules):
    for module in modules:
        monkeypatch.setitem(sys.modules, module, None)


def advice(feature):
    """The words of the command that ends the refusal."""
    with pytest.raises(refzoo.RefzooError) as refusal:
        feature()
    return shlex.split(str(refusal.value).rpartition("; run ")[2])


def test_a_missing_extra_names_its_install_command(tiny, monkeypatch):
    hide(monkeypatch, "peft", "numba", "matplotlib")
    model = refzoo.load(tiny("qwen3"))
    monkeypatch.setattr(sys, "executable", "/my env's/python")
    assert model.generate("Hi", 3).token_ids
    features = {
        "train": lambda: refzoo.finetune(model, [], "out"),
        "fast": lambda: refzoo.load(tiny("qwen3"), packed=True),
        "notebooks": lambda: refzoo.plots.attention(model, "Hi"),
    }
    for extra, feature in features.items():
        words = advice(feature)
        assert words[:4] == ["/my env's/python", "-m", "pip", "install"]
        declared = PROJECT["optional-dependencies"][extra]
        assert [Requirement(word).name for word in words[4:]] == [Requirement(line).name for line in declared]


class Environment:
    """A new virtual environment, as a user makes one."""

    def __init__(self, folder, python, *options):
        self.folder = folder
        subprocess.run([python, "-m", "venv", *options, folder], check=True)

    def run(self, program, *arguments, status=0):
        variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        command = [self.folder / "bin" / program, *arguments]
        done = subprocess.run(command, cwd=self.folder, env=variables, capture_output=True, text=True)
        assert done.returncode == status, done.stderr[-2000:]
        return done

    def install(self, *requirements):
        self.run("python", "-m", "pip", "install", "--no-compile", *requirements)


def check_the_three_tasks(environment, tiny, cli):
    """The answers must be those that the tested versions of the dependencies give."""
    demo = environment.run("refzoo", "generate", SMOL, "What is the capital of France?", "--chat")
    assert demo.stdout == "The capital of France is Paris.\n"

    request = environment.folder / "request.json"
    request.write_text(json.dumps(REQUEST))
    decide = ["decide", tiny("decision2", "q8_0"), request]
    answers = json.loads(environment.run("refzoo", *decide).stdout)["answers"]
    assert answers.keys() == REQUEST["questions"].keys()
    same_json(answers, json.loads(cli(*decide).out)["answers"])

    transcribe = ["transcribe", tiny("cohere_asr"), JFK, "--max-new-tokens", "8"]
    transcript = environment.run("refzoo", *transcribe).stdout
    assert transcript.strip()
    assert transcript == cli(*transcribe).out


@pytest.mark.oracle
def test_an_empty_environment_on_this_python(wheel, tiny, cli, tmp_path):
    environment = Environment(tmp_path, sys.executable)
    torch = re.search(r"^torch==.*", (ROOT / "constraints.txt").read_text(), re.MULTILINE)[0]
    for source in (wheel, GIT_URL):
        environment.install(torch, source)
        check_the_three_tasks(environment, tiny, cli)
        environment.run("pip", "uninstall", "--yes", "refzoo")


@pytest.mark.oracle
def test_an_empty_environment_on_a_newer_python_and_torch(wheel, tiny, cli, tmp_path):
    environment = Environment(tmp_path, ROOT / ".oracles/newer/bin/python", "--system-site-packages")
    for source in (GIT_URL, wheel):
        environment.run("pip", "uninstall", "--yes", "refzoo")
        environment.install(source)
        check_the_three_tasks(environment, tiny, cli)
    environment.run(
        "python", "-c", "import sys, torch; assert sys.version_info >= (3, 13) and torch.__version__ >= '2.14'"
    )

    generate = ["generate", tiny("qwen3", "q8_0"), "It is", "--max-new-tokens", "8"]
    refusal = environment.run("refzoo", *generate, "--packed", status=2).stderr
    subprocess.run(refusal.rpartition("; run ")[2], shell=True, check=True)
    assert environment.run("refzoo", *generate, "--packed").stdout == cli(*generate).out
