"""The suite passes other people's runtimes and the clean NumPy port, and fails that port with any of its bugs."""

import json
import os
import sys
from functools import partial
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest
import torch

import numpy_bugs
import numpy_port
import refzoo
from backends import llama_cpp_port, onnx_port, transformers_port
from helpers import ROOT
from numpy_causes import NAMED
from oracles import HOME, run, smol_folder, smol_gguf
from ports import about
from refzoo.conformance import writing
from refzoo.conformance.block_files import BLOCK_TYPES
from refzoo.conformance.cases import cases_for

pytestmark = [pytest.mark.oracle, pytest.mark.filterwarnings("ignore")]

# Each has its port, the format that it loads, and its arithmetic.
RUNTIMES = {
    "transformers float32": (transformers_port(torch.float32), "folder", "float32"),
    "transformers float16": (transformers_port(torch.float16), "folder", "float16"),
    "transformers bfloat16": (transformers_port(torch.bfloat16), "folder", "bfloat16"),
    "ONNX Runtime": (onnx_port(), "folder", "float32"),
    "llama.cpp": (llama_cpp_port, "gguf", "ggml"),
}
LLAMA_SERVER = [HOME / "tools/bin/llama-server", "-m", "{model}", "--port", "{port}"]
PROMPTS = [
    "Who are you?",
    "The capital of France is",
    "Once upon a time, there",
    "def add(a, b):\n    return",
    "1, 1, 2, 3, 5, 8,",
    "A",
    "\n\n\n",
    "Ünïcödé, 日本語",
    "Translate to German: good morning",
    "<|im_start|>user\nHi<|im_end|>\n",
    "the the the the the the",
    "SELECT name FROM users WHERE",
    "Water boils at",
    "To be, or not to be, that is",
    '{"name": "Ada", "born":',
    "12 × 12 =",
    "   leading spaces",
    "Q: Why is the sky blue? A:",
    "🦙🦙",
    "In 1969, Neil Armstrong",
]


@pytest.fixture
def suite(written_suite):
    return written_suite("qwen3")


def unproved(results):
    return [case["name"] for case in results.cases if case["status"] in ("weak", "failed")]


def test_the_suite_is_small_and_the_clean_port_passes(suite):
    assert sum(path.stat().st_size for path in suite.rglob("*")) < 150e6
    results = refzoo.check(suite, numpy_port.main, features="rollback")
    assert (unproved(results), results.counts["skipped"]) == ([], 12), str(results)


@pytest.mark.parametrize(
    ("name", "skipped"), [("transformers float16", 23), ("transformers bfloat16", 23), ("ONNX Runtime", 33)]
)
def test_a_runtime_passes(suite, name, skipped):
    port, kind, arithmetic = RUNTIMES[name]
    results = refzoo.check(suite, port, kind, arithmetic=arithmetic)
    assert (results.passed, results.counts["skipped"]) == (True, skipped), str(results)


def test_the_transformers_example_passes(suite):
    results = refzoo.check(suite, import_module("transformers_port").main, "folder")
    assert (unproved(results), results.counts["skipped"]) == ([], 23), str(results)


def test_llama_server_passes_with_its_defaults(suite):
    results = refzoo.check(suite, serve=LLAMA_SERVER)
    assert (unproved(results), results.counts["skipped"]) == ([], 15), str(results)
    passed = {case["name"] for case in results.cases if case["status"] == "passed"}
    assert {f"qwen3/type-{kind.lower()}" for kind in BLOCK_TYPES} <= passed


def test_llama_server_fails_with_a_wrong_rope_base(suite):
    (case,) = refzoo.check(suite, serve=[*LLAMA_SERVER, "--rope-freq-base", "20000"], only="short").cases
    assert (case["status"], case["likely_cause"].startswith("This matches a RoPE base")) == ("failed", True)


def test_llama_cpp_tokenizes_alike(suite):
    assert refzoo.check(suite, llama_cpp_port, only=["tokenizer-*", "template-*"]).counts["passed"] == 8


def test_mlx_lm_opens_the_qwen3_5_suite(tmp_path, monkeypatch):
    """Each case has its own seed, so these few are as in the whole suite. mlx gets a process of its own."""
    names = ("short", "second-request", "tied", "untied", "rope-yarn", "heads-own", "tokenizer-words", "template-turns")
    monkeypatch.setattr(writing, "cases_for", lambda config: [one for one in cases_for(config) if one.name in names])
    script = "import sys, mlx_port, refzoo; print(refzoo.check(sys.argv[1], mlx_port.main, 'folder'))"
    folders = [str(HOME / "mlx"), str(ROOT / "examples"), *os.environ.get("PYTHONPATH", "").split(os.pathsep)]
    written = refzoo.suite(tmp_path, "qwen3_5")
    report = run(sys.executable, "-c", script, written, PYTHONPATH=os.pathsep.join(filter(None, folders))).stdout
    assert report.startswith(f"PASSED: {len(names)} passed, 0 failed"), report


def test_onnx_runtime_passes_in_int8(suite):
    assert refzoo.check(suite, onnx_port(int8=True), "folder", ["short", "length-65"], arithmetic="int8").passed


@pytest.mark.parametrize("bug", NAMED)
def test_a_bug_is_caught_and_never_misnamed(suite, bug):
    only, cause = NAMED[bug]
    port = partial(numpy_port.main, port=getattr(numpy_bugs, bug))
    with np.errstate(all="ignore"):
        (case,) = refzoo.check(suite, port, only=only, explain=only != "late-positions").cases
    assert (case["status"], case["first_failure"] is None) == ("failed", False)
    assert (case["likely_cause"] or "No known").startswith(f"This matches {cause}" if cause else "No known"), case


def test_the_list_has_every_bug():
    assert [bug.__name__ for bug in numpy_bugs.BUGS if bug.__name__ not in NAMED] == []
    assert sum(NAMED[bug.__name__][1] is not None for bug in numpy_bugs.BUGS) >= 24


def test_a_wrong_tokenizer_fails(suite):
    def port(model, given, output):
        for number, request in enumerate(json.loads(given.read_text())["requests"]):
            prefix = f"request.{number}." if number else ""
            np.save(output / f"{prefix}tokenized_ids.npy", request["prompt_ids"][: -1 if number else None])

    (case,) = refzoo.check(suite, port, only="tokenizer-digits").cases
    assert (case["status"], case["first_failure"]) == ("failed", "request.1.tokenized_ids")


@pytest.fixture(scope="module")
def smol_goldens(smol, tmp_path_factory):
    root = tmp_path_factory.mktemp("smol")
    patterns = ["model.layers.*", "lm_head"]
    return [
        refzoo.golden(smol, root / str(number), prompt=text, steps=int(number % 4 == 0), patterns=patterns)
        for number, text in enumerate(PROMPTS)
    ]


def test_no_false_alarm_on_smollm2(smol, smol_goldens, tmp_path):
    """One test has all the runtimes, so that only one worker makes the goldens."""
    sources = {"folder": Path(smol_folder()), "gguf": smol_gguf("F32")}
    for name, (port, kind, arithmetic) in RUNTIMES.items():
        for golden in smol_goldens:
            inputs = about(golden)["inputs"]
            request = {"prompt_ids": inputs["prompt_ids"], "step_ids": inputs["token_ids"][: inputs["steps"]]}
            (given := tmp_path / "input.json").write_text(json.dumps({"requests": [request], "together": False}))
            (output := tmp_path / name / golden.name).mkdir(parents=True)
            assert port(sources[kind], given, output) == 0
            refzoo.assert_matches(golden, output, model=smol, arithmetic=arithmetic, require="*lm_head")
