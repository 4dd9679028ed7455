"""Runs the code blocks of a Markdown page, for today's manual and for each release's copy of its examples."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest

from helpers import ROOT
from refzoo.cli import main

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
PATH = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"], str(ROOT / ".oracles/tools/bin")])
ROWS_KEPT = 8  # of BANKING77's files. Training on all of them takes minutes.
# These checkpoints are too large to download, so a tiny model of the same kind takes the place of each.
STAND_INS = {
    "Qwen/Qwen3-0.6B": "qwen3",
    "Qwen/Qwen3-Embedding-0.6B": "embedder",
    "vllm-sr/Decision-2.0-Kai-0.6B-GGUF:Q8_0": "decision2",
    "CohereLabs/cohere-transcribe-03-2026": "cohere_asr",
}


class Block(NamedTuple):
    language: str
    code: str


def blocks_of(page):
    """A block with no language shows output, and one that calls `make` would run these tests again."""
    found = re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.M | re.S)
    return [Block(language, code) for language, code in found if language and not code.startswith("make")]


def run_blocks(blocks, tiny, folder, monkeypatch):
    """The blocks share their variables and `folder`, which is made to look like the root of a clone."""
    for name in ("tests", "examples"):
        (folder / name).symlink_to(ROOT / name)
    (folder / "benchmarks/banking77").mkdir(parents=True)
    for name in ("benchmarks/banking77/train.jsonl", "benchmarks/banking77/test.jsonl"):
        lines = (ROOT / name).read_text().splitlines(keepends=True)
        (folder / name).write_text("".join(lines[:ROWS_KEPT]))
    monkeypatch.chdir(folder)
    monkeypatch.setenv("PATH", PATH)
    variables = {}
    for language, code in blocks:
        for real, architecture in STAND_INS.items():
            if real in code:
                code = code.replace(real, str(stand_in(architecture, tiny, folder)))
        if language == "python":
            exec(code, variables)
        else:
            for command in re.split(r"\n| && ", code.strip()):
                run_command(command)


def stand_in(architecture, tiny, folder):
    """The real Qwen3's chat template reads `enable_thinking`, so its stand-in's must too."""
    if architecture != "qwen3":
        return tiny(architecture)
    copy = shutil.copytree(tiny(architecture), folder / "stand-in", dirs_exist_ok=True)
    template = copy / "chat_template.jinja"
    template.write_text(template.read_text() + "{% if enable_thinking is false %}<think></think>{% endif %}")
    return copy


def run_command(command):
    """A plain `refzoo` command runs in this process, which saves the seconds that importing torch takes."""
    program, *arguments = shlex.split(command, comments=True)
    if program != "refzoo" or {"|", "<", ">"} & set(arguments):
        subprocess.run(["sh", "-ec", command], check=True)
        return
    with pytest.raises(SystemExit) as stop:
        main(arguments)
    assert stop.value.code == 0, command
