"""examples/refzoo.h, through the example that uses it."""

import json
import shutil
import subprocess

import numpy as np
import pytest

import refzoo
from helpers import ROOT

pytestmark = pytest.mark.oracle

EXAMPLES = ROOT / "examples"
WARNINGS = ["-Wall", "-Wextra", "-Werror"]
PROMPT = [5, 300, 17, 511, 0]
IDS = "input.prompt_ids"


def compiled(source, program):
    subprocess.run(["cc", "-std=c99", *WARNINGS, "-I", EXAMPLES, source, "-lm", "-o", program], check=True)
    return program


@pytest.fixture(scope="module")
def norm_port(tmp_path_factory):
    return compiled(EXAMPLES / "norm_port.c", tmp_path_factory.mktemp("c") / "norm_port")


@pytest.fixture(scope="module")
def golden(tiny, tmp_path_factory):
    return refzoo.golden(tiny("qwen3"), tmp_path_factory.mktemp("golden") / "golden", prompt=PROMPT, steps=1)


@pytest.fixture
def run(norm_port, tiny, tmp_path):
    def run(golden):
        (tmp_path / "out").mkdir(exist_ok=True)
        command = [norm_port, golden, tiny("qwen3") / "model.safetensors", tmp_path / "out"]
        return subprocess.run(command, capture_output=True, text=True)

    return run


@pytest.fixture
def refusal(run, tmp_path):
    """What the example says of a golden with these bytes. A signal would give a negative status."""

    def refusal(content):
        path = tmp_path / "bad.safetensors"
        path.write_bytes(content)
        result = run(path)
        assert result.returncode == 1
        return result.stderr

    return refusal


def with_header(header, data=bytes(8)):
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


def test_the_example_matches_its_golden(run, golden, tmp_path):
    assert run(golden).returncode == 0
    report = refzoo.compare(golden, tmp_path / "out")
    assert report.passed
    assert [tensor["name"] for tensor in report.tensors] == ["model.embed_tokens", "model.layers.0.input_layernorm"]


@pytest.mark.skipif(not shutil.which("c++"), reason="no C++ compiler")
def test_the_header_compiles_as_cpp():
    command = ["c++", "-std=c++11", *WARNINGS, "-I", EXAMPLES, "-fsyntax-only", "-x", "c++", "-"]
    subprocess.run(command, input=b'#include "refzoo.h"\n', check=True)


def test_integers_are_written_under_a_formatted_key(tmp_path):
    source = tmp_path / "ids.c"
    source.write_text("""
        #include "refzoo.h"
        int main(void) {
            int32_t ids[] = {7, -1, 70000};
            size_t shape[] = {3};
            return refzoo_write(".", "I32", ids, 1, shape, "step.%d.ids", 2) != NULL;
        }
    """)
    subprocess.run([compiled(source, tmp_path / "ids")], cwd=tmp_path, check=True)
    np.testing.assert_array_equal(np.load(tmp_path / "step.2.ids.npy"), np.int32([7, -1, 70000]), strict=True)


def test_a_cut_golden_is_refused(refusal, golden):
    content = golden.read_bytes()
    data_start = 8 + int.from_bytes(content[:8], "little")
    for size in (0, 7, 8, data_start - 1, data_start, len(content) - 1):
        assert "cut short" in refusal(content[:size])


def test_a_foreign_file_is_refused(refusal, tiny):
    assert "not safetensors" in refusal(tiny("qwen3", "q8_0").read_bytes())


def test_a_tensor_that_only_the_metadata_names_is_missing(refusal):
    entry = {"dtype": "I32", "shape": [2], "data_offsets": [0, 8]}
    metadata = {"refzoo": json.dumps({IDS: entry}), IDS: "}"}
    assert "no such tensor" in refusal(with_header({"__metadata__": metadata, f"step.0.{IDS}": entry}))


@pytest.mark.parametrize("shape", [[3], [-2], [2**70], [2**63 + 1, 2], [1] * 8 + [2], None])
def test_a_shape_that_does_not_fit_its_data_is_refused(refusal, shape):
    assert "malformed" in refusal(with_header({IDS: {"dtype": "I32", "shape": shape, "data_offsets": [0, 8]}}))
