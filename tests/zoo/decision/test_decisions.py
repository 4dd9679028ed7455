"""System One: shared prefixes, bad questions, and request files."""

import io
import json
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import refzoo
from helpers import DEVICES, REQUEST, close, same_json
from refzoo.decision.branches import option_logits
from refzoo.decision.questions import Row
from refzoo.tiny_models import tiny_model

NOUL = {"type": "noul", "instructions": "Is it?"}
tokens = st.lists(st.integers(0, 2), min_size=3, max_size=14)
requests = st.lists(
    st.tuples(st.lists(st.integers(0, 400), max_size=40), st.lists(tokens, max_size=4)), min_size=1, max_size=4
)


@pytest.fixture(scope="module", params=DEVICES)
def model(request, tiny):
    return refzoo.load(tiny("decision2"), request.param)


def alone(model, row):
    with torch.no_grad():
        return model.module(
            *(torch.tensor([part], device=model.device) for part in (row.ids, row.option_rows, row.query_row))
        )[0]


@given(requests=requests, piece=st.integers(4, 100))
def test_a_shared_prefix_equals_separate_rows(model, requests, piece):
    batch = [
        [Row(state + rest, list(range(len(state) + len(rest) // 2, len(state) + len(rest) - 1))) for rest in rests]
        for state, rests in requests
    ]
    for rows, results in zip(batch, option_logits(model.module, batch, piece), strict=True):
        for row, logits in zip(rows, results, strict=True):
            close(logits, alone(model, row))


@pytest.mark.parametrize("words", [100, 700])
def test_the_state_runs_once(model, words):
    with refzoo.capture(model.module, "model.norm") as seen:
        response = model.system_one(" the" * words, REQUEST["questions"])
    assert sum(states.shape[1] for states in seen["model.norm"]) <= response["usage"]["input_tokens"] - 2 * words


def test_the_prompt(model):
    row = model.rows({"b": 1.0, "a": "é"}, {"q": NOUL | {"criteria": {"true": ["{x}"]}}})["q"]
    assert model.tokenizer.decode(row.ids) == (
        'Context:\n{"a":"é","b":1.0}\n\nTask type: noul\nQuestion:\nIs it?\nOptions:'
        '\n<option>\n{"description":"No","key":"false"}\n</option>'
        '\n<option>\n{"description":["{x}"],"key":"true"}\n</option>'
        "\n\nSelect the single option best supported by the context and instructions.\nDecision:"
    )
    assert [model.tokenizer.decode(row.ids[: index + 1])[-9:] for index in row.option_rows] == ["</option>"] * 2


def test_a_score_follows_its_formula():
    model = tiny_model("decision2", temperatures={"score": 2.0})
    p = ((alone(model, model.rows(**REQUEST)["urgency"]) + torch.tensor([0.25, -0.5, 0.25])) / 2).softmax(0).tolist()
    expected = {
        "type": "score",
        "score": p[1] + 2 * p[2],
        "probabilities": dict(zip("012", p, strict=True)),
        "confidence": 1 + sum(share * math.log(share) for share in p) / math.log(3),
        "legend": {"0": "Routine", "1": "Soon", "2": "Today"},
    }
    same_json(model.system_one(**REQUEST)["answers"]["urgency"], expected)


@pytest.mark.parametrize(
    ("question", "code", "cause"),
    [
        ("text", "invalid_question", "object"),
        (NOUL | {"type": ["noul"]}, "invalid_question", "type"),
        (NOUL | {"instructions": ""}, "invalid_question", "instructions"),
        (NOUL | {"instructions": [float("nan")]}, "invalid_question", "finite"),
        (NOUL | {"criteria": {"yes": "a"}}, "invalid_question", "criteria"),
        (NOUL | {"criteria": {"true": None}}, "invalid_question", "criteria"),
        (NOUL | {"type": "choice", "criteria": {"a": None}}, "invalid_question", "2 to 255"),
        (NOUL | {"type": "score", "criteria": ["a"] * 11}, "invalid_question", "2 to 10"),
        (NOUL | {"instructions": "1" * 9000}, "max_length_exceeded", "max_input_tokens"),
    ],
)
def test_a_bad_question_fails_alone(model, question, code, cause):
    response, clean = model.system_one("s", {"bad": question, "good": NOUL}), model.system_one("s", {"good": NOUL})
    assert list(response["answers"]) == ["bad", "good"]
    bad = response["answers"].pop("bad")
    assert (list(bad), bad["error"], response) == (["type", "error", "message"], code, clean)
    assert cause in bad["message"]


@pytest.mark.parametrize(
    ("state", "questions"), [(None, {"q": NOUL}), (3, {"q": NOUL}), ({1: 2}, {"q": NOUL}), ("s", {}), ("s", {"": NOUL})]
)
def test_a_bad_request_raises(model, state, questions):
    with pytest.raises(refzoo.RefzooError):
        model.system_one(state, questions)


def test_a_nan_in_one_question_spares_the_others():
    model = tiny_model("decision2")
    model.module.model.embed_tokens.weight.data[model.tokenizer.encode("~")] = torch.nan
    answers = model.system_one("s", {"bad": NOUL | {"instructions": "~"}, "good": NOUL})["answers"]
    assert answers["bad"]["error"] == "invalid_model_output"
    assert "model.embed_tokens" in answers["bad"]["message"]
    assert 0 < answers["good"]["noul"] < 1


def test_many_requests_keep_their_order(model):
    many = [{"state": "word " * (index * 7 % 11), "questions": {str(index): NOUL}} for index in range(40)]
    for request, response in zip(many, model.system_one_batch(many), strict=True):
        same_json(response, model.system_one(**request))


@pytest.mark.parametrize("name", ["requests.jsonl", "requests.txt", "-"])
def test_a_bad_line_loses_no_other(cli, tiny, tmp_path, monkeypatch, name):
    good = json.dumps(REQUEST)
    content = "\ufeff" + "\r\n".join(["{oops", good, "", '{"state": 1}', good, ""])
    (tmp_path / name).write_bytes(content.encode())
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(content.encode())))
    run = cli("decide", tiny("decision2"), name if name == "-" else tmp_path / name)
    lines = [json.loads(line) for line in run.out.splitlines()]
    assert (run.status, [line.get("line") for line in lines]) == (2, [1, None, 4, None])
    same_json(lines[3], refzoo.load(tiny("decision2")).system_one(**REQUEST))


def test_one_request_on_several_lines(cli, tiny, tmp_path):
    (tmp_path / "request.json").write_bytes(json.dumps(REQUEST, indent=2).replace("\n", "\r\n").encode("utf-8-sig"))
    run = cli("decide", tiny("decision2"), tmp_path / "request.json", "--json")
    assert (run.status, json.loads(run.out)) == (0, refzoo.load(tiny("decision2")).system_one(**REQUEST))


@pytest.mark.parametrize("name", ["requests.json", "requests.jsonl"])
def test_a_list_of_requests_with_a_bad_one(cli, tiny, tmp_path, name):
    (tmp_path / name).write_text(json.dumps([REQUEST, {"state": 1}], indent=1))
    run = cli("decide", tiny("decision2"), tmp_path / name)
    assert (run.status, [response.get("item") for response in json.loads(run.out)]) == (2, [None, 2])
