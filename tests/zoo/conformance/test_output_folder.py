"""A port that does not leave the output folder in place fails its case, and the others go on."""

import pytest

import refzoo
from helpers import ROOT


@pytest.mark.parametrize(("status", "summary"), [(0, "left no folder at {output}"), (1, "exited with status 1")])
def test_a_port_that_puts_a_file_there_fails(status, summary, tmp_path):
    def port(model, request, output):
        output.rmdir()
        output.write_text("logits")
        return status

    results = refzoo.check(ROOT / "tests/release/22496a0/suite", port, only="length-*", keep=tmp_path)
    assert [(case["status"], summary in case["summary"]) for case in results.cases] == [("failed", True)] * 2
