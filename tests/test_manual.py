"""The manual's examples and the notebooks run as they are written."""

import os
import re
import subprocess
import sys
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

import refzoo
from helpers import ROOT, SMOL

BIN = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
STAND_INS = {
    "Qwen/Qwen3-0.6B": "qwen3",
    "Qwen/Qwen3-Embedding-0.6B": "embedder",
    "vllm-sr/Decision-2.0-Kai-0.6B-GGUF:Q8_0": "decision2",
    "CohereLabs/cohere-transcribe-03-2026": "cohere_asr",
}
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.oracle
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_page(page, tiny, tmp_path, monkeypatch):
    for folder in ("tests", "benchmarks", "examples"):
        (tmp_path / folder).symlink_to(ROOT / folder)
    monkeypatch.chdir(tmp_path)
    text, names = page.read_text(), {}
    for link in re.findall(r"\]\((?!#)([^)#]+)", text):
        assert (page.parent / link).exists()
    for language, code in re.findall(r"^```(\w+)\n(.*?)^```", text, re.M | re.S):
        if language == "python":
            for real, architecture in STAND_INS.items():
                code = code.replace(real, str(tiny(architecture)))
            exec(code, names)
        elif not code.startswith("make"):
            subprocess.run(["sh", "-ec", code], env=os.environ | BIN, check=True)


def test_the_reference_names_all_that_is_public():
    text = (ROOT / "docs/reference.md").read_text()
    for package in (refzoo, refzoo.ops, refzoo.models):
        for name in package.__all__:
            assert getattr(package, name)
            assert re.search(rf"\b{name.removesuffix('Config')}", text), name


@pytest.mark.oracle
@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.name)
def test_a_notebook(path, tiny, tmp_path, monkeypatch):
    def pictures(notebook):
        return sum(
            "image/png" in output.get("data", ()) for cell in notebook.cells for output in cell.get("outputs", ())
        )

    for folder in ("tests", "benchmarks"):
        (tmp_path / folder).symlink_to(ROOT / folder)
    (tmp_path / "notebooks").mkdir()
    monkeypatch.setenv("PATH", BIN["PATH"])
    notebook = nbformat.read(path, 4)
    committed = pictures(notebook)
    if "fine-tune" in path.name:  # On its own model it trains for half an hour.
        for cell in notebook.cells:
            cell.source = cell.source.replace(SMOL, str(tiny("llama"))).replace("splitlines()", "splitlines()[:16]")
    assert (
        pictures(NotebookClient(notebook, resources={"metadata": {"path": tmp_path / "notebooks"}}).execute())
        == committed
        > 0
    )
