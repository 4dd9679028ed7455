"""The examples in each release's manual still run.

`<release>/manual/` has the code blocks of each page. Change one only by an upgrade step that CHANGELOG.md gives.
"""

from pathlib import Path

import pytest

from helpers import SMOL
from manual import PAGES, Block, blocks_of, run_blocks

RELEASES = ["280491e", "22496a0"]  # the oldest first
MANUALS = [sorted((Path(__file__).parent / release / "manual").glob("*.md")) for release in RELEASES] + [PAGES]


def blocks_to_run(page, later_manuals):
    """A block that a later copy of the page has is run there, so it runs here only to prepare for one that follows."""
    copies = [copy for manual in later_manuals for copy in manual if copy.name == page.name]
    covered = {block for copy in copies for block in blocks_of(copy)}
    blocks = blocks_of(page)
    while blocks and blocks[-1] in covered:
        blocks.pop()
    return blocks


CASES = [
    pytest.param(blocks, id=f"{release}-{page.name}")
    for index, release in enumerate(RELEASES)
    for page in MANUALS[index]
    if (blocks := blocks_to_run(page, MANUALS[index + 1 :]))
]


def test_every_release_has_its_examples():
    stored = [file.parent.name for file in Path(__file__).parent.glob("*/expected.json")]
    assert sorted(stored) == sorted(RELEASES)
    assert all(MANUALS)


@pytest.mark.oracle
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("blocks", CASES)
def test_a_released_page(blocks, tiny, tmp_path, monkeypatch):
    # The commands get a tiny model. Today's manual runs them on the real one.
    quick = [
        Block(language, code.replace(SMOL, str(tiny("llama"))) if language == "sh" else code)
        for language, code in blocks
    ]
    run_blocks(quick, tiny, tmp_path, monkeypatch)
