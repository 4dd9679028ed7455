"""`decide` on a file of texts."""

import io
import json

import pandas as pd
import pytest

import refzoo
from helpers import REQUEST
from training_data import ANGRY, TEAM, URGENT, write_lines

TEXTS = ["It is late, again", "Über"]
FILES = {
    "new.csv": 'id,Text\n7,"It is late, again"\n8,Über\n',
    "new.tsv": "text\nIt is late, again\nÜber\n",
    "new.txt": "It is late, again\n\nÜber\n",
    "new": "It is late, again\nÜber\n",
    "objects.jsonl": "\n".join(json.dumps({"Text": text, "state": "Ohio"}) for text in TEXTS),
    "strings.json": json.dumps(TEXTS, indent=1),
}


@pytest.fixture(scope="module")
def tuned(tiny, tmp_path_factory):
    rows = [{"text": text, "label": label} for text, label in zip("abc", TEAM["criteria"], strict=True)]
    output = tmp_path_factory.mktemp("tuned") / "tuned.gguf"
    return refzoo.finetune(tiny("qwen3"), rows, output, "head", "decision", question="Which team?", epochs=2).output


@pytest.fixture
def table(tmp_path):
    (tmp_path / "new.csv").write_text(FILES["new.csv"], encoding="utf-8")
    return tmp_path / "new.csv"


def assert_answers(run, source, question):
    assert run.status == 0, run.err
    model = refzoo.load(source)
    for line, text in zip(map(json.loads, run.out.splitlines()), TEXTS, strict=True):
        for key, value in model.system_one(text, {"q": question}).answers["q"].items():
            assert line[key] == pytest.approx(value, abs=1e-5)


@pytest.mark.parametrize("name", FILES)
def test_a_tuned_model_asks_its_own_question(cli, tuned, tmp_path, name):
    (tmp_path / name).write_text(FILES[name], encoding="utf-8")
    assert_answers(cli("decide", tuned, tmp_path / name), tuned, TEAM)


def test_parquet_with_another_column(cli, tuned, tmp_path):
    pd.DataFrame({"body": TEXTS}).to_parquet(tmp_path / "new.parquet")
    assert_answers(cli("decide", tuned, tmp_path / "new.parquet", "--column", "text=body"), tuned, TEAM)


def test_each_answer_names_its_row(cli, tuned, table):
    answers = json.loads(cli("decide", tuned, table, "--json").out)
    assert [(answer["line"], answer["id"]) for answer in answers] == [(2, "7"), (3, "8")]


def test_a_given_question(cli, tiny, tuned, table):
    for source, question in ((tiny("decision2"), URGENT), (tuned, ANGRY)):
        assert_answers(cli("decide", source, table, "--question", json.dumps(question)), source, question)
    assert_answers(cli("decide", tuned, table, "--question", "Who?"), tuned, TEAM | {"instructions": "Who?"})


def test_refusals_come_before_any_answer(cli, tiny, tuned, table, tmp_path):
    too_long = write_lines(tmp_path / "long.jsonl", ["short", "1" * 9000])
    for message, *arguments in (
        ("remembers no question", tiny("decision2"), table),
        ("give it as JSON, with criteria", tiny("decision2"), table, "--question", "Which?"),
        ("line 2: the question's row has", tuned, too_long),
        ("a row needs text", tuned, write_lines(tmp_path / "requests.jsonl", [REQUEST]), "--question", "Which?"),
    ):
        run = cli("decide", *arguments)
        assert (run.status, run.out, message in run.err) == (2, "", True), run.err


@pytest.mark.parametrize(("name", "form"), [("new.csv", "csv"), ("objects.jsonl", "json")])
def test_texts_in_a_pipe_need_a_format(cli, tuned, monkeypatch, name, form):
    def piped(*options):
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(FILES[name].encode())))
        return cli("decide", tuned, *options)

    refused = piped()
    assert (refused.status, "give --format" in refused.err) == (2, True)
    assert_answers(piped("--format", form), tuned, TEAM)


def test_a_request_with_a_text_field_is_still_a_request(cli, tuned, tmp_path):
    run = cli("decide", tuned, write_lines(tmp_path / "requests.jsonl", [REQUEST | {"text": "a note"}]))
    assert json.loads(run.out)["answers"].keys() == REQUEST["questions"].keys()


def test_a_stray_first_line_does_not_make_texts_of_requests(cli, tuned, tmp_path):
    (tmp_path / "requests.txt").write_text(f"oops\n{json.dumps(REQUEST)}\n")
    run = cli("decide", tuned, tmp_path / "requests.txt")
    assert (run.status, ["answers" in json.loads(line) for line in run.out.splitlines()]) == (2, [False, True])
