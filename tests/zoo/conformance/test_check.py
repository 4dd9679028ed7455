"""What `check` makes of a port's exits and outputs, on the smallest suite."""

import json
import shlex
import shutil
import sys
from xml.etree import ElementTree

import pytest

import refzoo
from helpers import edit_json
from refzoo import RefzooError

# This port copies the goldens, unless its first argument tells it to do something else.
PORT = """
import json, pathlib, sys, time
import numpy, safetensors.numpy
habit, model, given, output = sys.argv[1], *map(pathlib.Path, sys.argv[2:])
if habit == "hang":
    time.sleep(60)
if habit.isdigit():
    print("lost \\x1b[2J<its way>", file=sys.stderr)
    sys.exit(int(habit))
for number, _ in enumerate(json.loads(given.read_text())["requests"]):
    score = safetensors.numpy.load_file(given.with_name(f"golden-{number}.safetensors"))["score"]
    if number and habit == "wrong":
        score = score * 2
    if not number or habit != "lazy":
        score.tofile(output / (f"request.{number}.score.bin" if number else "score.bin"))
"""


@pytest.fixture(scope="module")
def suite(tmp_path_factory):
    written = refzoo.suite(tmp_path_factory.mktemp("written") / "suite", "classifier")
    return written.rename(tmp_path_factory.mktemp("moved") / "a {input} suite")


@pytest.fixture
def port(tmp_path):
    (script := tmp_path / "my port.py").write_text(PORT)
    return lambda habit: f"{shlex.join([sys.executable, str(script), habit])} {{model}} {{input}} {{output}}"


def test_a_right_port_passes(suite, port, cli):
    run = cli("check", suite, "--run", port("right"), "--format", "folder", "--json")
    results = json.loads(run.out)
    assert (run.status, results["passed"], results["counts"]) == (
        0,
        True,
        {"passed": 6, "weak": 0, "failed": 0, "skipped": 1},
    )
    assert all(case["purpose"] and case["first_failure"] is None for case in results["cases"])


def test_a_failed_case_gives_its_place_and_its_command(suite, port, cli, tmp_path):
    junit, kept = tmp_path / "junit.xml", tmp_path / "kept"
    results = refzoo.check(suite, port("wrong"), only="s*", junit=junit, keep=kept, arithmetic="float16", timeout=90)
    short, second = results.cases
    assert (results.passed, short["status"], second["first_failure"]) == (False, "passed", "request.1.score")
    assert (kept / second["name"] / "request.1.score.bin").exists()
    (failure,) = ElementTree.parse(junit).iterfind(".//failure")
    assert second["repeat"] in failure.text
    assert "--timeout 90 --arithmetic float16" in second["repeat"]
    again = cli(*shlex.split(second["repeat"])[1:], "--no-explain")
    assert (again.status, again.out.partition("\n")[0]) == (1, "FAILED: 0 passed, 1 failed, 0 skipped")


@pytest.mark.parametrize(
    ("habit", "status", "summary"),
    [
        ("77", "skipped", "does not support"),
        ("3", "failed", "exited with status 3: lost"),
        ("0", "failed", "required, and missing (1): score"),
        ("lazy", "failed", "in request 1"),
        ("hang", "failed", "stopped after 0.5 s"),
    ],
)
def test_what_is_no_pass(suite, port, tmp_path, habit, status, summary):
    timeout = 0.5 if habit == "hang" else 600
    results = refzoo.check(suite, port(habit), only="second-request", junit=tmp_path / "junit", timeout=timeout)
    (case,) = results.cases
    assert (results.passed, case["status"], summary in case["summary"]) == (False, status, True)
    assert "\x1b" not in str(results)
    assert "<its" not in results._repr_html_()
    totals = ElementTree.parse(tmp_path / "junit").find("testsuite").attrib
    assert int(totals["failures"]) + int(totals["errors"]) == 1


def test_bad_arguments_are_refused_before_any_run(suite, port, tmp_path):
    (notes := tmp_path / "notes.txt").write_text("mine")
    refusals = {
        "matches no case; close to it: short": {"only": "shrt"},
        "gguf or folder": {"format": "onnx"},
        "not a JUnit report": {"junit": notes},
        "no such program": {"run": "absent-port {output}"},
        "has no {output}": {"run": "true {model} {input}"},
        "cannot be split": {"run": "'port {output}"},
        "matches nothing": {"tolerance": {"lm_head": 1.0}},
        "not a suite": {"suite": tmp_path},
    }
    for message, options in refusals.items():
        with pytest.raises(RefzooError, match=message):
            refzoo.check(**{"suite": suite, "run": port("hang")} | options)
    with pytest.raises(RefzooError, match="holds no suite"):
        refzoo.suite(tmp_path, "classifier")


def test_a_damaged_or_newer_suite_is_refused(suite, port, tmp_path):
    copy = shutil.copytree(suite, tmp_path / "copy")
    cases = json.loads((copy / "suite.json").read_text())["cases"]
    damages = {
        "write the suite again": {"cases": [cases[0] | {"input": "absent.json"}]},
        "inside the suite": {"cases": [cases[0] | {"name": "../up"}]},
        "newer refzoo": {"format_version": 3},
    }
    for message, changes in damages.items():
        edit_json(copy / "suite.json", **changes)
        with pytest.raises(RefzooError, match=message):
            refzoo.check(copy, port("right"))


def test_a_seed_gives_the_same_bytes_and_other_files_stay(suite, tmp_path):
    def contents(root):
        return {path.relative_to(root): path.read_bytes() for path in root.rglob("*") if path.is_file()}

    copy = shutil.copytree(suite, tmp_path / "copy")
    (copy / "notes.txt").write_text("mine")
    (copy / "classifier/cases/short/input.json").write_text("spoilt")
    refzoo.suite(copy, "classifier")
    (copy / "notes.txt").unlink()
    assert contents(copy) == contents(suite)
