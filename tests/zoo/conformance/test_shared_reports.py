"""A report names the suite and the port from the working folder."""

import json
import shutil

import refzoo
from helpers import ROOT


def test_a_report_holds_no_absolute_folder(tmp_path, monkeypatch):
    suite = shutil.copytree(ROOT / "tests/release/22496a0/suite", tmp_path / "suite")
    port = tmp_path / "port"
    port.write_text('#!/bin/sh\necho "cannot read $1"\nexit 1\n')
    port.chmod(0o755)
    monkeypatch.chdir(tmp_path)
    results = refzoo.check(suite, [port, "{model}", "{output}"], only="length-*", junit="junit.xml")
    assert "cannot read ./suite/" in results.cases[0]["summary"]
    assert results.cases[0]["repeat"].startswith("refzoo check ./suite --run './port ")
    for report in (json.dumps(results), results._repr_html_(), (tmp_path / "junit.xml").read_text()):
        assert str(tmp_path) not in report
