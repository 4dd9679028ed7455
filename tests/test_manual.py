"""The manual's examples and the notebooks run as they are written, and its links and names are true."""

import pkgutil
import re

import nbformat
import pytest
from nbclient import NotebookClient

from helpers import ROOT, SMOL
from manual import PAGES, PATH, blocks_of, run_blocks
from refzoo.cli import app

REFERENCE = ROOT / "docs/reference.md"
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


@pytest.mark.oracle
@pytest.mark.filterwarnings("ignore")
@each_page
def test_a_page(page, tiny, tmp_path, monkeypatch):
    blocks = blocks_of(page)
    assert blocks
    run_blocks(blocks, tiny, tmp_path, monkeypatch)


@each_page
def test_links_lead_to_a_file_and_a_heading(page):
    for file, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def names_in(text):
    """The whole name at the start of each code span, with or without `refzoo.` before it."""
    spans = re.findall(r"`([^`\n]+)`", text)
    return {re.split(r"[ (]", span.removeprefix("refzoo."))[0] for span in spans}


def unknown_names(text):
    """The dotted names under `refzoo` that do not exist."""
    unknown = set()
    for name in set(re.findall(r"(?<![\w./])refzoo(?:\.\w+)+", text)) - {"refzoo.json", "refzoo.h"}:
        try:
            pkgutil.resolve_name(name)
        except (AttributeError, ImportError):
            unknown.add(name)
    return unknown


@pytest.mark.parametrize("package", ["refzoo", "refzoo.ops", "refzoo.models", "refzoo.plots"])
def test_the_reference_has_every_public_name(package):
    public = pkgutil.resolve_name(package).__all__
    assert set(public) - names_in(REFERENCE.read_text()) == set()
    assert unknown_names(" ".join(f"{package}.{name}" for name in public)) == set()


def test_the_reference_has_every_command():
    commands = {command.callback.__name__ for command in app.registered_commands}
    assert commands == set(re.findall(r"`([a-z]+) [A-Z]", REFERENCE.read_text())) - {"refzoo"}


@each_page
def test_every_name_in_the_manual_exists(page):
    assert unknown_names(page.read_text()) == set()


def test_a_part_of_a_name_is_not_that_name():
    assert names_in("load `load_config(source)` and `refzoo.tiny_model`") == {"load_config", "tiny_model"}
    assert unknown_names("`refzoo.loa`, refzoo.load. `refzoo.ops.Rop`") == {"refzoo.loa", "refzoo.ops.Rop"}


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
    monkeypatch.setenv("PATH", PATH)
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
