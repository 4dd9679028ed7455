"""A port leaves no process behind, and what it prints takes little room."""

import os
import signal
import time
from pathlib import Path

import psutil
import pytest

import refzoo
from helpers import ROOT

SUITE = ROOT / "tests/release/22496a0/suite"
# The subshell ends at once, so that its child is no descendant of the port.
ORPHAN = "(sleep 60 & echo $! >> orphans); "


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(script, **options):
    return refzoo.check(SUITE, ["sh", "-c", script, "{output}"], **{"only": "length-1"} | options)


def has_ended(pid):
    for _ in range(500):
        try:
            if psutil.Process(pid).status() == psutil.STATUS_ZOMBIE:
                return True
        except psutil.NoSuchProcess:
            return True
        time.sleep(0.01)
    return False


def orphans_have_ended():
    return all(has_ended(int(pid)) for pid in Path("orphans").read_text().split())


@pytest.mark.parametrize(("ending", "summary"), [("exit 1", "status 1"), ("sleep 60", "stopped after")])
def test_a_crash_or_a_time_out_ends_the_whole_group(ending, summary):
    assert summary in run(ORPHAN + ending, timeout=0.5).cases[0]["summary"]
    assert orphans_have_ended()


@pytest.mark.parametrize("jobs", [1, 2])
@pytest.mark.parametrize(("name", "raised"), [("INT", KeyboardInterrupt), ("TERM", SystemExit)])
def test_an_interruption_ends_the_whole_group(name, raised, jobs):
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)  # A job in the background ignores it.
    try:
        with pytest.raises(raised):
            run(f"{ORPHAN}sleep 0.1; kill -{name} {os.getpid()}; sleep 60", jobs=jobs)
    finally:
        signal.signal(signal.SIGINT, earlier)
    assert orphans_have_ended()
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


def test_only_the_end_of_the_output_is_kept():
    results = run("yes noise | head -c 5000000; echo; echo the cause; exit 1", keep="kept")
    log = Path("kept/qwen3/length-1/port.log").read_bytes()
    assert (len(log), log.endswith(b"the cause\n")) == (2**20, True)
    assert results.cases[0]["summary"].endswith("| the cause")


def test_jobs_run_side_by_side_and_are_reported_in_order():
    meeting = "touch $$.here; while [ $(ls *.here | wc -l) -lt 3 ]; do sleep 0.01; done; exit 77"
    results = run(meeting, only=None, jobs=3, timeout=20)
    assert results.counts["skipped"] == 3
    assert [case["name"] for case in results.cases] == ["qwen3/length-1", "qwen3/length-2", "qwen3/tokenizer-words"]
