"""What a type checker says of the public interface, and that it is true."""

import subprocess
import sys

import pytest

import refzoo
import typed_program
from helpers import JFK


@pytest.mark.oracle
def test_a_users_program_passes_strict_mypy_with_no_any(tmp_path):
    """Away from the repository and its settings, mypy finds refzoo as it does for a user."""
    (tmp_path / "mypy.ini").write_text(
        "[mypy]\nfollow_imports = silent\n[mypy-typed_program]\ndisallow_any_expr = True\n"
    )
    command = [sys.executable, "-m", "mypy", "--strict", typed_program.__file__]
    checked = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert checked.returncode == 0, checked.stdout + checked.stderr


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("name", "task"),
    [
        ("qwen3", "text"),
        ("decision2", "decision"),
        ("cohere_asr", "speech"),
        ("embedder", "embedding"),
        ("reranker", "rerank"),
        ("classifier", "classification"),
    ],
)
def test_the_same_program_runs(tiny, name, task):
    assert typed_program.use(tiny(name), JFK) == task


def test_a_summary_has_the_keys_that_it_declares(tiny):
    summary = refzoo.inspect(tiny("qwen3"), metadata=True, tensors=True)
    assert summary.keys() | {"base", "skipped"} == type(summary).__annotations__.keys()


def test_the_subpackages_are_attributes_that_a_star_leaves_out():
    for name in ("models", "ops", "plots"):
        assert refzoo.__getattr__(name).__name__ == f"refzoo.{name}"
        assert name in dir(refzoo)
    assert {"models", "ops", "plots"} & set(refzoo.__all__) == {"plots"}
