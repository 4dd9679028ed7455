"""`check --serve` on a mock server, and on the released suite, whose cases share one model."""

import sys
from pathlib import Path

import psutil
import pytest

import refzoo
from helpers import ROOT

SUITE = ROOT / "tests/release/22496a0/suite"


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def served(habit, **options):
    """The results, and how many servers were started. None may be left."""
    command = [sys.executable, ROOT / "tests/support/mock_server.py", habit, "{model}", "{port}"]
    results = refzoo.check(SUITE, serve=command, **options)
    started = [int(pid) for pid in Path("started").read_text().split()]
    assert not any(map(psutil.pid_exists, started))
    return results, len(started)


@pytest.mark.parametrize("dialect", ["vllm", "sglang"])
def test_a_right_server_passes_and_is_started_once(dialect):
    results, starts = served(dialect, arithmetic="float32")
    assert ([case["status"] for case in results.cases], starts) == (["passed", "passed", "skipped"], 1), str(results)
    assert "tokenizer" in results.cases[2]["summary"]


def test_wrong_log_probabilities_fail_though_the_tokens_are_right():
    results, _ = served("warm", arithmetic="float32", only="length-2", explain=False)
    (case,) = results.cases
    assert (case["status"], case["error"] > case["limit"], " --serve " in case["repeat"]) == ("failed", True, True)


@pytest.mark.oracle
def test_a_server_is_not_asked_for_more_tensors():
    results, _ = served("noisy", arithmetic="float32", only="length-1")
    assert results.cases[0]["likely_cause"].endswith("compare the failed cases with those that pass.")


@pytest.mark.parametrize(
    ("habit", "summary", "starts"),
    [
        ("unloadable", "exited with status 1 as it started: cannot load", 1),
        ("deaf", "did not answer within 1 s", 1),
        ("crash", "exited with status 3: ", 2),
        ("short", "tokens asked for", 1),
        ("cut", "not valid JSON", 1),
        ("silent", "no log-probabilities", 1),
        ("bare", "1 log-probabilities", 1),
        ("sampling", "turn off sampling", 1),
        ("redirect", "status 307", 1),
    ],
)
def test_what_is_no_pass_is_reported_once(habit, summary, starts):
    results, started = served(habit, only="length-*", timeout=1 if habit == "deaf" else 60)
    assert (results.counts["failed"], started) == (2, starts)
    assert str(results).count(summary) == 1, str(results)


def test_a_reply_without_end_is_stopped():
    results, _ = served("trickle", only="length-1", timeout=1)
    assert (results.passed, " 1 s" in results.cases[0]["summary"]) == (False, True)


def test_a_command_needs_its_places():
    refusals = {
        "has no {port}": {"serve": "true {model}"},
        "has no {model}": {"serve": "true {port}"},
        "give either": {"serve": "true {model} {port}", "run": "true {output}"},
        "give either --run": {},
    }
    for message, options in refusals.items():
        with pytest.raises(refzoo.RefzooError, match=message):
            refzoo.check(SUITE, **options)
