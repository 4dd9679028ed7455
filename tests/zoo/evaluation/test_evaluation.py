"""Data files as people save them, the metrics, calibration and drift."""

import math
import warnings

import pytest
import torch

import refzoo
from refzoo import RefzooError
from refzoo.evaluation.calibration import least_log_loss
from refzoo.evaluation.error_rates import edits_of, error_rates
from refzoo.evaluation.metrics import choice_metrics
from refzoo.tasks.choice_task import Judged
from training_data import ANGRY, DECISIONS, TEAM, URGENT, write_lines

CLEAN = [
    {"state": state, "questions": {"q": ANGRY | {"label": label}}}
    for state, label in (("Café, now; please", True), ("two\nlines", False))
]


@pytest.fixture(scope="module")
def model(tiny):
    return refzoo.load(tiny("decision2"))


def taught(model, data, **options):
    return [example.identity for example in refzoo.training_task(model, **options).read(data)]


@pytest.mark.parametrize(
    "content",
    [
        'text,label\n"Café, now; please",true\n"two\nlines",false\n',
        '\ufeffLabel;Text\r\nYes;"Café, now; please"\r\n;\r\n\r\nNO;"two\r\nlines"\r\n',
        'Tickets, March\n\nid\t TEXT \tlabel\t\n1\tCafé, now; please\tTRUE\t\n2\t"two\nlines"\tFALSE',
        'sep=,\ntext, label\n"Café, now; please", 1\ntext, label\n"two\nlines", 0\n',
    ],
)
def test_tables_as_people_save_them(model, tmp_path, content):
    (tmp_path / "rows.csv").write_bytes(content.encode())
    assert taught(model, tmp_path / "rows.csv", question="Angry?") == taught(model, CLEAN)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"message,class\na,b\n", "no header names text and label"),
        (
            b"text,label\na, b,tech\nc,\nd,nobody\n",
            r"(?s)3 of 3 rows.*line 2: it has more cells.*line 3: there is no label.*line 4: the label 'nobody'",
        ),
        (b'text,label\n"open,tech\nb,tech\n', "line 2: its quotes"),
        (b'text\tlabel\n"I hate it\ttech\nthe screen is 5"\ttech\n', "line 2: a quote at the start"),
        (b"text,label\nCaf\xe9,tech\n", "line 2: not UTF-8"),
        ("text,label\na,tech\n".encode("utf-16"), "UTF-8"),
        (b"text,label\n" + b"1" * 9000 + b",tech\n", "line 2.*max_input_tokens"),
    ],
)
def test_bad_tables_name_the_line(model, tmp_path, content, message):
    (tmp_path / "rows.csv").write_bytes(content)
    with pytest.raises(RefzooError, match=message):
        taught(model, tmp_path / "rows.csv", question=TEAM)


def test_a_flat_rows_label_is_a_position(model):
    options = [{"key": key, "description": text} for key, text in (("2", "Now"), ("0", "No"), ("1", "Soon"))]
    row = {"state": "s", "instructions": "Urgent?", "task_type": "score", "options": options, "label": 0}
    (example,) = refzoo.training_task(model).read([row | {"teacher_probs": {"0": 0.1, "1": 0.2, "2": 0.7}}])
    assert (list(example.labelled.question.options), example.labelled.target, example.labelled.teacher) == (
        ["2", "0", "1"],
        [1, 0, 0],
        [0.7, 0.1, 0.2],
    )
    for change in ({"label": "2"}, {"target_probs": {}}, {"split": "cal"}, {"teacher_probs": {"0": 0.5}}):
        with pytest.raises(RefzooError, match="row 1"):
            taught(model, [row | change])


@pytest.mark.parametrize(
    "question",
    [URGENT | {"label": 3}, URGENT | {"label": True}, URGENT | {"label": 1.5}, ANGRY | {"label": "maybe"}, ANGRY],
)
def test_bad_labels(model, question):
    with pytest.raises(RefzooError, match="label"):
        taught(model, [{"state": "s", "questions": {"q": question}}])


@pytest.mark.filterwarnings("ignore:the score bias")
def test_a_tables_options_go_along_with_the_model(tiny, tmp_path):
    rows = [{"text": text, "label": label} for text, label in (("a", "tech"), ("b", "billing"), ("c", "returns"))]
    output = refzoo.finetune(
        tiny("decision2"), rows, tmp_path / "out.gguf", "head", question="Which team?", epochs=1
    ).output
    model, test = refzoo.load(output), [{"text": "d", "label": "tech"}]
    assert taught(model, test) == taught(model, test, question="Which team?") == taught(model, test, question=TEAM)


def test_decision_metrics_by_hand():
    def judged(p, label, flips=False):
        log_p = torch.tensor([p, 1 - p], dtype=torch.float64).log()
        return Judged(["a", "b"], torch.eye(2, dtype=torch.float64)[label].tolist(), log_p, -log_p if flips else log_p)

    found = choice_metrics([judged(0.95, 0), judged(0.85, 1), judged(0.18, 1, True), judged(0.65, 0)])
    expected = {
        "accuracy": 3 / 4,
        "macro_f1": (4 / 5 + 2 / 3) / 2,
        "log_loss": -math.log(0.95 * 0.15 * 0.82 * 0.65) / 4,
        "brier": 2 * (0.05**2 + 0.85**2 + 0.18**2 + 0.35**2) / 4,
        "calibration_error": (0.05 + 2 * (0.835 - 0.5) + 0.35) / 4,
        "order_flip_rate": 1 / 4,
    }
    assert {key: found[key] for key in expected} == pytest.approx(expected)


def test_evaluate_uses_the_answers_that_users_get(model):
    def p(question):
        answer = model.system_one(row["state"], {"q": question})["answers"]["q"]
        return answer["probabilities"]

    losses, flips = [], []
    for row in DECISIONS:
        if question := row["questions"].get("urgent"):
            losses.append(-math.log(p(question)[str(question["label"])]))
        if "team" in row["questions"]:
            both = p(TEAM), p(TEAM | {"criteria": dict(reversed(TEAM["criteria"].items()))})
            flips.append(len({max(shares, key=shares.get) for shares in both}) - 1)
    by_type = refzoo.evaluate(model, DECISIONS).by_type
    assert (by_type["score"]["log_loss"], by_type["choice"]["order_flip_rate"]) == pytest.approx(
        (sum(losses) / 3, sum(flips) / 3), abs=1e-5
    )


def test_the_temperature_with_the_least_log_loss():
    logits = torch.randn(20, 4, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    assert least_log_loss([(row, (row / 2.5).softmax(0)) for row in logits]) == pytest.approx(2.5)


@pytest.mark.filterwarnings("ignore:.*may do harm")
def test_calibration_refuses_trained_rows_and_lowers_the_loss(tiny, tmp_path, cli):
    with warnings.catch_warnings(action="ignore"):
        trained = refzoo.finetune(tiny("decision2"), DECISIONS[:2], tmp_path / "trained.gguf", "head").output
    run = cli("calibrate", trained, write_lines(tmp_path / "mixed.jsonl", DECISIONS[1:]), "-o", tmp_path / "out.gguf")
    assert (run.status, "line 1, question 'team'" in run.err) == (2, True)
    result = refzoo.calibrate(trained, DECISIONS[2:], tmp_path / "out.gguf")
    assert refzoo.load_config(result.output).temperatures == result.temperatures
    assert refzoo.evaluate(result.output, DECISIONS[2:]).log_loss < refzoo.evaluate(trained, DECISIONS[2:]).log_loss


def test_drift(tiny, model):
    request, other = {"state": "s", "questions": {"q": ANGRY}}, refzoo.load(tiny("decision2", "q4_0"))
    first, second = (each.system_one(**request)["answers"]["q"]["noul"] for each in (model, other))
    assert refzoo.drift(model, other, [request]).largest_probability_change == pytest.approx(abs(first - second))
    other = refzoo.load(tiny("decision2"))
    with refzoo.patch(other.module, {"head": torch.neg}):
        sides = ("true", "false") if first > 0.5 else ("false", "true")
        assert refzoo.drift(model, other, [request]).changes == [
            {"place": "row 1, question 'q'", "before": sides[0], "after": sides[1]}
        ]


@pytest.mark.filterwarnings("ignore:the score bias")
def test_a_reworded_question_keeps_the_options_and_the_trained_rows(tiny, tmp_path):
    rows = [
        {"text": text, "label": label} for text, label in zip("abcdef", ("x", "x", "y", "y", "z", "x"), strict=True)
    ]
    with pytest.warns(UserWarning, match=r"occur once.*: z"):
        output = refzoo.finetune(
            tiny("decision2"), rows, tmp_path / "out.gguf", "head", question="Which?", epochs=1
        ).output
    assert len(refzoo.evaluate(output, [{"text": "g", "label": "x"}], "Which one?").question["criteria"]) == 3
    with pytest.raises(RefzooError, match="also training rows"):
        refzoo.calibrate(output, rows[:2], tmp_path / "out.gguf", question="Which one?")


def test_a_tie_in_a_soft_label_makes_both_options_right():
    log_p = torch.tensor([0.2, 0.8]).log()
    assert choice_metrics([Judged(["a", "b"], [0.5, 0.5], log_p, log_p)])["accuracy"] == 1


def test_punctuation_separates_words():
    assert error_rates([edits_of("A well-known one/two, isn't it?", "a well known one two isnt it", "de")])["wer"] == 0
    assert error_rates([edits_of("3.5", "35", "de")])["wer"] == 1


def test_chat_roles_are_checked(tiny):
    model, reply = refzoo.load(tiny("qwen3")), {"role": "assistant", "content": "b"}
    assert taught(model, [{"messages": [{"role": "User", "content": "a"}, reply]}]) == taught(
        model, [{"messages": [{"role": "user", "content": "a"}, reply]}]
    )
    with pytest.raises(RefzooError, match="row 1: the role 'human'"):
        taught(model, [{"messages": [{"role": "human", "content": "a"}, reply]}])
