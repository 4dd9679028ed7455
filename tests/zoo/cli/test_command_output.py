"""What the commands print, wherever it goes, and their exit status."""

import errno
import io
import json
import os
import re
from contextlib import redirect_stderr, redirect_stdout

import pytest
import torch
from safetensors.torch import load_file, save_file

import refzoo
from helpers import JFK, REQUEST, ROOT, edit_gguf
from refzoo.cli import main
from refzoo.speech.transcript import Transcript
from refzoo.text.language import Generation, Stream
from training_data import write_lines

RELEASE = ROOT / "tests/release/280491e"
TEXT, DECISION, SPEECH = (RELEASE / f"{task}.gguf" for task in ("text", "decision", "speech"))
GOLDEN = RELEASE / "text.safetensors"
HOSTILE = "a\x1b]0;title\x07\x1b[2J\r\x9b\x7f\u202eb"
RAW = re.compile("[\x1b\x07\r\x9b\x7f\u202e]")
BAD = object()
WITH_A_BAD_PATH = [
    ("inspect", BAD),
    ("generate", BAD, "It"),
    ("generate", TEXT, "It", "--tokenizer", BAD),
    ("decide", DECISION, BAD),
    ("transcribe", SPEECH, BAD),
    ("transcribe", SPEECH, JFK, "-o", BAD),
    ("convert", TEXT, BAD),
    ("tiny", "qwen3", BAD),
    ("golden", TEXT, "--prompt", "It", "-o", BAD),
    ("golden", DECISION, "--request", BAD, "-o", "out"),
    ("golden", SPEECH, "--audio", BAD, "-o", "out"),
    ("compare", BAD, GOLDEN),
    ("compare", GOLDEN, BAD),
    ("compare", GOLDEN, GOLDEN, "--model", BAD),
    ("export", BAD, "out"),
    ("export", GOLDEN, BAD),
    ("vectors", BAD),
    ("finetune", TEXT, BAD, "-o", "out"),
    ("finetune", TEXT, "rows.jsonl", "-o", BAD),
    ("evaluate", TEXT, BAD),
    ("calibrate", DECISION, "rows.jsonl", "-o", BAD),
    ("drift", TEXT, BAD, "rows.jsonl"),
]


@pytest.mark.parametrize("arguments", WITH_A_BAD_PATH, ids=lambda given: f"{given[0]}-{given.index(BAD)}")
def test_a_bad_path_gives_one_line(arguments, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    os.symlink("loop", "loop")
    for path in ("x" * 300, tmp_path / "loop"):
        run = cli(*(path if argument is BAD else argument for argument in arguments))
        assert (run.status, run.out, run.err[:7], run.err.count("\n")) == (2, "", "error: ", 1), path


def status_into(stream, *arguments):
    with redirect_stdout(stream), pytest.raises(SystemExit) as stop:
        main([str(argument) for argument in arguments])
    return stop.value.code


def closed_pipe():
    reader, writer = os.pipe()
    os.close(reader)
    return open(writer, "w")


class FullDisk(io.TextIOWrapper):
    def write(self, text):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


class Terminal(io.StringIO):
    def isatty(self):
        return True


def test_a_closed_pipe_changes_no_status(monkeypatch, tmp_path):
    logits = load_file(GOLDEN)["lm_head"]
    save_file({"lm_head": logits}, tmp_path / "right")
    save_file({"lm_head": logits * torch.nan}, tmp_path / "wrong")
    faulty = write_lines(tmp_path / "requests.jsonl", [REQUEST] * 4 + [{}])
    monkeypatch.setattr("refzoo.decision.answering.WINDOW", 1)
    for status, *arguments in (
        (0, "--help"),
        (0, "generate", TEXT, "It"),
        (0, "compare", GOLDEN, tmp_path / "right"),
        (1, "compare", GOLDEN, tmp_path / "wrong"),
        (2, "decide", DECISION, faulty),
    ):
        with closed_pipe() as pipe:  # Closing flushes it, as Python does at exit.
            assert status_into(pipe, *arguments) == status


def test_nor_does_a_closed_standard_error():
    for status, *arguments in ((0, "generate", TEXT, "It", "--max-new-tokens", 1), (2, "inspect", "")):
        with redirect_stderr(closed_pipe()):
            assert status_into(io.StringIO(), *arguments) == status


@pytest.mark.parametrize("arguments", [("inspect", TEXT), ("generate", TEXT, "It")])
def test_a_full_disk_gives_one_line(arguments, capsys, tmp_path):
    with FullDisk((tmp_path / "out").open("wb")) as full:
        assert status_into(full, *arguments) == 2
    assert capsys.readouterr().err == "error: No space left on device\n"


def test_decide_warns_of_unanswered_questions(cli, tmp_path):
    invalid = {"state": "x", "questions": {"odd": {"type": "essay"}}}
    mixed = invalid | {"questions": REQUEST["questions"] | invalid["questions"]}
    run = cli("decide", DECISION, write_lines(tmp_path / "requests.jsonl", [REQUEST, invalid, mixed]))
    assert (run.status, len(run.out.splitlines())) == (0, 3)
    assert re.findall(r"warning: .*line (\d): no answer to 'odd': type must", run.err) == ["2", "3"]


def test_inspect_and_errors_are_inert(cli, tmp_path):
    keys = {"general.name": f"{HOSTILE}\nrefusal  none", "general.architecture": HOSTILE, HOSTILE: HOSTILE}
    path = edit_gguf(TEXT, tmp_path / "model.gguf", keys, {f"{HOSTILE}\nforged": [1.0]})
    shown = str(refzoo.inspect(path, metadata=True, tensors=True))
    assert (RAW.search(shown), r"\x1b[2J" in shown) == (None, True)
    assert not re.search("^(refusal  none|forged)", shown, re.MULTILINE)
    as_json = cli("inspect", path, "--metadata", "--json").out
    assert (RAW.search(as_json), json.loads(as_json)["metadata"][HOSTILE]) == (None, HOSTILE)
    error = cli("inspect", tmp_path / HOSTILE).err
    assert (RAW.search(error), r"\x1b[2J" in error) == (None, True)


def test_reports_and_warnings_are_inert():
    report = refzoo.compare(GOLDEN, {HOSTILE: [1.0]})
    rows = [{"text": "x", "label": label} for label in ("plain", "plain", HOSTILE)]
    with pytest.warns(UserWarning, match="occur once") as warned:
        figures = refzoo.evaluate(DECISION, rows, question=HOSTILE)
    for text in (str(report), str(figures), str(warned[0].message)):
        assert (RAW.search(text), r"\x1b[2J" in text) == (None, True)
    assert report.not_in_golden == [HOSTILE]


@pytest.mark.parametrize("arguments", [("generate", TEXT, "It"), ("transcribe", SPEECH, JFK)])
def test_a_model_s_text_is_inert_on_a_terminal_and_unchanged_in_a_pipe(arguments, monkeypatch):
    events = [HOSTILE, Generation(HOSTILE, [], [], "end_token")]
    monkeypatch.setattr(refzoo.LanguageModel, "stream", lambda *_, **__: Stream(iter(events)))
    monkeypatch.setattr(refzoo.SpeechModel, "transcribe", lambda *_, **__: [Transcript(HOSTILE, [], [], "en", [])])
    terminal, pipe = Terminal(), io.StringIO()
    assert [status_into(stream, *arguments) for stream in (terminal, pipe)] == [0, 0]
    assert terminal.getvalue() == r"a\x1b]0;title\x07\x1b[2J\r\x9b\x7f\u202eb" + "\n"
    assert pipe.getvalue() == HOSTILE + "\n"
