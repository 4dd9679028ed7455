"""embed, rerank and classify, on files as users have them."""

import io
import json
import sys

import numpy as np
import pandas as pd
import pytest
import torch

import refzoo
from helpers import close
from refzoo.cli import text_jobs
from refzoo.cli.text_jobs import TextFile
from refzoo.tiny_models import tiny_model

TEXTS = ["It is, or not", 'Über "that"', "text"]
FILES = {
    "plain.txt": '\ufeffIt is, or not\r\n\r\nÜber "that"\r\ntext',
    "strings.jsonl": "\n".join(map(json.dumps, TEXTS)),
    "objects.jsonl": "\n".join(json.dumps({"text": text}) for text in TEXTS),
    "list.json": json.dumps([TEXTS[0], {"text": TEXTS[1]}, TEXTS[2]], indent=2),
    "commas.csv": 'id,Text\n1,"It is, or not"\n2,"Über ""that"""\n3,text\n',
    "titled.csv": 'My texts\n\ntext;id\nIt is, or not;1\nÜber "that";2\ntext;3\n',
    "column.tsv": 'text\nIt is, or not\nÜber "that"\ntext\n',
    "excel.tab": 'id\ttext\n1\tIt is, or not\n2\tÜber "that"\n3\ttext\n',
}


def results(done):
    assert done.status == 0, done.err
    return [json.loads(line) for line in done.out.splitlines()]


def texts_in(path, form=None):
    return [found.text for found in TextFile(path, ("text",), {}, form).texts(str)]


def pipe(monkeypatch, content):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(content.encode())))


@pytest.fixture
def plain(tmp_path):
    path = tmp_path / "plain.txt"
    path.write_bytes(FILES["plain.txt"].encode())
    return path


@pytest.mark.parametrize("name", FILES)
def test_every_form_gives_the_same_texts(name, tmp_path):
    (tmp_path / name).write_bytes(FILES[name].encode())
    assert texts_in(tmp_path / name) == TEXTS


@pytest.mark.parametrize(
    ("name", "form"),
    [("strings.jsonl", "json"), ("objects.jsonl", "json"), ("list.json", "json"), ("titled.csv", "csv")],
)
def test_rows_under_a_name_that_does_not_say_so_need_their_format(name, form, tmp_path):
    for path in (tmp_path / "unnamed", tmp_path / "rows.txt"):
        path.write_bytes(FILES[name].encode())
        with pytest.raises(refzoo.RefzooError, match="give --format"):
            texts_in(path)
        assert texts_in(path, form) == TEXTS


def test_parquet_and_another_column(cli, tiny, tmp_path):
    pd.DataFrame({"Body": TEXTS, "text": "unwanted"}).to_parquet(tmp_path / "a.parquet")
    cli("embed", tiny("embedder"), tmp_path / "a.parquet", "--column", "text=body", "-o", tmp_path / "v.npy")
    close(torch.from_numpy(np.load(tmp_path / "v.npy")), refzoo.load(tiny("embedder")).embed(TEXTS))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", 'text\na\n""\n'),
        ("a.csv", "text\na\n\nb\n"),
        ("a.csv", "text,id\na,1\n,\nb,3\n"),
        ("a.csv", "text,id\na,1\n,2\n"),
        ("a.txt", "a\nb\n\nc\n"),
    ],
)
def test_vectors_never_shift_against_their_rows(name, content, cli, tiny, tmp_path):
    (tmp_path / name).write_text(content)
    done = cli("embed", tiny("embedder"), tmp_path / name, "-o", tmp_path / "v.npy")
    assert (done.status, "line 3: " in done.err, (tmp_path / "v.npy").exists()) == (2, True, False)


@pytest.mark.parametrize("first", ["[1] A note", "Some words, and more text", '"No," he said', "{a} is a set"])
def test_prose_is_not_taken_for_json_or_a_table(first, tmp_path):
    (tmp_path / "a.txt").write_text(f"{first}\n b \n")
    assert texts_in(tmp_path / "a.txt") == [first, " b "]


def test_embed(cli, tiny, plain, tmp_path, monkeypatch):
    monkeypatch.setattr(text_jobs, "WINDOW_TEXTS", 2)
    expected = refzoo.load(tiny("embedder")).embed(TEXTS, "query", dimensions=8)
    command = ("embed", tiny("embedder"), plain, "--prompt-name", "query", "--dimensions", 8)
    lines = results(cli(*command))
    assert [line["line"] for line in lines] == [1, 3, 4]
    close(torch.tensor([line["embedding"] for line in lines]), expected)
    assert json.loads(cli(*command, "--json").out) == lines

    plain.write_text("\n".join(TEXTS) + "\n\n")
    for _ in range(2):
        assert cli(*command, "-o", tmp_path / "v.npy").status == 0
        assert np.array_equal(np.load(tmp_path / "v.npy"), np.float32([line["embedding"] for line in lines]))


def test_a_failure_leaves_the_old_vectors_and_other_files(cli, tiny, plain, tmp_path, monkeypatch):
    monkeypatch.setattr(text_jobs, "WINDOW_TEXTS", 1)
    np.save(tmp_path / "v.npy", [7])
    pipe(monkeypatch, '"a"\n"b"\n5\n')
    done = cli("embed", tiny("embedder"), "-", "--format", "json", "-o", tmp_path / "v.npy")
    assert (done.status, "-, line 3: a row must be" in done.err) == (2, True)
    pipe(monkeypatch, "")
    assert "nothing is written" in cli("embed", tiny("embedder"), "-", "-o", tmp_path / "v.npy").err
    assert np.load(tmp_path / "v.npy") == [7]
    (tmp_path / "notes.npy").write_text("mine")
    assert "not overwritten" in cli("embed", tiny("embedder"), plain, "-o", tmp_path / "notes.npy").err
    assert "must end in .npy" in cli("embed", tiny("embedder"), plain, "-o", plain).err
    assert sorted(path.name for path in tmp_path.iterdir()) == ["notes.npy", "plain.txt", "v.npy"]


def test_rerank(cli, tiny, monkeypatch):
    pipe(monkeypatch, "\n".join(json.dumps({"_id": text, "title": "t", "document": text}) for text in TEXTS))
    done = cli("rerank", tiny("reranker"), "What?", "-", "--format", "json", "--instruction", "Find it")
    expected = refzoo.load(tiny("reranker")).rerank("What?", TEXTS, "Find it").float()
    assert [line["id"] for line in results(done)] == TEXTS
    close(torch.tensor([line["score"] for line in results(done)]), expected)
    close(torch.tensor([line["logit_difference"] for line in results(done)]).sigmoid(), expected)
    assert done.err.count("not used: title") == 1


def test_classify(cli, tiny, plain, tmp_path):
    model = refzoo.load(tiny("classifier"))
    for line, expected in zip(results(cli("classify", tiny("classifier"), plain)), model.classify(TEXTS), strict=True):
        assert line["probabilities"] == pytest.approx(dict(zip(model.labels, expected.tolist(), strict=True)))
        assert line["label"] == model.labels[expected.argmax()]
    regression = tiny_model("classifier", problem_type="regression").save(tmp_path / "regression")
    assert list(results(cli("classify", regression, plain))[0]) == ["line", "logits"]


def test_all_bad_lines_are_named_before_anything_runs(cli, tiny, tmp_path):
    path = tmp_path / "a.jsonl"
    path.write_text("\n".join(['"a"', '{"body": "b"}', "{", json.dumps("x y " * 40), '{"text": null}', '"\\ud800"']))
    done = cli("classify", tiny("classifier"), path, "--context", 16)
    assert (done.status, done.out) == (2, "")
    for number, cause in enumerate(["a row needs text", "not valid JSON", "this makes", "it is empty", ""], 2):
        assert f"{path}, line {number}: {cause}" in done.err


def test_a_bad_option_or_model_is_not_blamed_on_a_line(cli, tiny, plain):
    assert cli("embed", tiny("embedder"), plain, "--dimensions", 9999).err.startswith("error: dimensions is 9999")
    assert "use `refzoo classify`" in cli("embed", tiny("classifier"), plain).err
    assert "add --task embedding" in cli("embed", tiny("qwen3"), plain).err
    assert len(results(cli("embed", tiny("qwen3"), plain, "--task", "embedding"))) == 3
