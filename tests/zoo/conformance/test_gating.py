"""Skipped cases, known failures, and what the report says of failures."""

from xml.etree import ElementTree

import numpy as np
import pytest

import numpy_port
import refzoo
from helpers import ROOT
from refzoo.conformance import judging

SUITE = ROOT / "tests/release/22496a0/suite"


def fails_on_two_tokens(model, given, output):
    return 1 if given.parent.name == "length-2" else numpy_port.main(model, given, output)


def test_a_skipped_case_is_listed_and_not_run():
    results = refzoo.check(SUITE, fails_on_two_tokens, only="length-*", skip="*-2")
    right, skipped = results.cases
    assert (results.passed, skipped["status"], skipped["error"]) == (True, "skipped", None)
    assert 0 < right["error"] < right["limit"]
    assert f"{right['error']:.1e}" in str(results)


def test_a_known_failure_is_green_and_one_that_passes_is_reported(tmp_path):
    (known := tmp_path / "known").write_bytes("\ufeff# Gaps\r\n\r\n length-1  # mended\r\nqwen3/*-2".encode())
    results = refzoo.check(SUITE, fails_on_two_tokens, known_failures=known, junit=tmp_path / "junit")
    assert (results.passed, results.counts["failed"]) == (True, 1)
    assert results.headline().endswith("known failures: 1; known failures that passed: 1")
    assert "remove them from the known failures: qwen3/length-1\n" in str(results)
    report = ElementTree.parse(tmp_path / "junit")
    assert (report.find(".//failure"), report.find("testsuite").get("skipped")) == (None, "2")

    known.write_text("length-1")
    assert not refzoo.check(SUITE, fails_on_two_tokens, only="length-2", known_failures=known).passed
    assert not refzoo.check(SUITE, lambda *_: 1, known_failures=known).passed


def test_bad_options_are_refused(tmp_path):
    (known := tmp_path / "known").write_text("length-1\nlenght-2\n")
    refusals = {
        "known, line 2: the pattern 'lenght-2' matches no case; close to it: length-2": {"known_failures": known},
        "No such file": {"known_failures": tmp_path / "absent"},
        "matches no case": {"skip": "window"},
        "the features are: rollback": {"features": "rewind"},
        "jobs must be": {"jobs": 0},
    }
    for message, options in refusals.items():
        with pytest.raises(refzoo.RefzooError, match=message):
            refzoo.check(SUITE, numpy_port.main, **options)


def test_one_error_is_printed_once():
    def port(model, given, output):
        raise ValueError(f"cannot read {given}")

    report = str(refzoo.check(SUITE, port))
    assert report.count("cannot read") == 1
    assert "2 more failed alike: qwen3/length-2, qwen3/tokenizer-words" in report


def test_the_report_says_where_it_sought_no_cause(monkeypatch):
    def port(model, given, output):
        numpy_port.main(model, given, output)
        np.save(output / "lm_head.npy", -np.load(output / "lm_head.npy"))

    monkeypatch.setattr(judging, "MOST_SEARCHES", 0)
    results = refzoo.check(SUITE, port, only="length-1")
    assert results.cases[0]["unsearched"]
    assert "no cause was sought" in str(results)
