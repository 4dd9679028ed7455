"""Validation, the settings of a run, and the figures that tell two runs apart."""

import json
import math
import random
import socket
import subprocess
import sys

import pytest
import torch

import refzoo
from helpers import outputs
from refzoo import RefzooError
from refzoo.evaluation.error_rates import edits_of, error_rates
from refzoo.evaluation.metrics import details, ratio_interval, share_interval
from refzoo.tasks.choice_task import Judged
from refzoo.tiny_models import tiny_model
from training_data import ANGRY, CHATS, DECISIONS, TEAM, speech_rows, write_lines

pytestmark = pytest.mark.filterwarnings("ignore:the score bias")
SMALL = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "head_dim": 16}
OTHER_CHATS = [{"messages": [CHATS[0]["messages"][0], {"role": "assistant", "content": "Blue it is not, but red."}]}]
OVERFITS = {"epochs": 20, "lr": 1e-2, "batch_size": 2, "eval_every": 1, "patience": 3}


@pytest.fixture
def small():
    return tiny_model("qwen3", **SMALL)


def changed(model, output):
    after = refzoo.load_state_dict(output)
    return {name for name, weight in model.module.state_dict().items() if not torch.equal(weight, after[name])}


@pytest.mark.parametrize("method", ["lora", "full"])
def test_a_validated_run_stops_exports_its_best_and_resumes_to_the_same(small, tmp_path, method):
    def train(name, **options):
        lora = {"dropout": 0.2} if method == "lora" else {}
        return refzoo.finetune(
            small, CHATS, tmp_path / name, method, eval_data=OTHER_CHATS, **OVERFITS, **lora, **options
        )

    whole = train("whole")
    assert (whole.stopped_early, whole.steps) == (True, whole.best_step + 3)
    assert whole.best_eval_loss == min(line["eval_loss"] for line in whole.validation)
    assert refzoo.evaluate(whole.output, OTHER_CHATS).loss == pytest.approx(whole.best_eval_loss, rel=1e-5)
    with pytest.raises(ZeroDivisionError):
        train("broken", save_every=1, callback=lambda line: 1 / (whole.steps - line["step"]))
    resumed = train("broken")
    assert (resumed.resumed_at, resumed.validation) == (whole.steps - 1, whole.validation)
    assert torch.equal(outputs(refzoo.load(resumed.output)), outputs(refzoo.load(whole.output)))


@pytest.mark.parametrize("method", ["head", "lora"])
def test_a_shuffled_run_resumes_and_validates_as_evaluate_measures(tiny, tmp_path, method):
    def train(name, **options):
        settings = {"eval_data": DECISIONS[2:], "shuffle_options": True, "epochs": 2, "batch_size": 2}
        return refzoo.finetune(tiny("decision2"), DECISIONS[:2], tmp_path / name, method, **settings, **options)

    with pytest.raises(ZeroDivisionError):
        train("broken", save_every=1, callback=lambda line: 1 / (4 - line["step"]))
    resumed, whole = train("broken"), train("whole")
    assert (resumed.resumed_at, resumed.validation) == (3, whole.validation)
    figures = refzoo.evaluate(whole.output, DECISIONS[2:])
    assert (whole.best_eval_loss, whole.best_eval_accuracy) == pytest.approx(
        (figures.log_loss, figures.accuracy), abs=1e-4
    )


def test_shuffling_moves_a_label_with_its_option_and_leaves_levels_alone():
    task = refzoo.training_task(tiny_model("decision2"))
    choice, score = task.read(DECISIONS[2:3])
    shuffler = random.Random(0)
    orders = set()
    for _ in range(40):
        shuffled = task.shuffled(choice, shuffler)
        keys = tuple(shuffled.labelled.question.options)
        assert dict(zip(keys, shuffled.labelled.target, strict=True)) == {"billing": 0.1, "returns": 0, "tech": 0.9}
        asked = TEAM | {"criteria": dict.fromkeys(keys)}
        assert shuffled.tokens == task.model.rows(DECISIONS[2]["state"], {"q": asked})["q"]
        orders.add(keys)
    assert (len(orders), task.shuffled(score, shuffler)) == (6, score)


def test_a_step_limit_a_callback_a_tracker_and_the_record(tiny, tmp_path, cli):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    data, held_out = write_lines(tmp_path / "a.jsonl", CHATS), write_lines(tmp_path / "b.jsonl", OTHER_CHATS)
    flags = ["--max-steps", 5, "--eval-every", 2, "--seed", 7, "--alpha", 3, "--target", "q_proj,mlp.up_proj"]
    output = tmp_path / "out.gguf"
    run = cli(
        "finetune",
        tiny("qwen3"),
        data,
        "-o",
        output,
        "--eval-data",
        held_out,
        *flags,
        "--log-with",
        "tensorboard",
        "--json",
    )
    result = json.loads(run.out)
    events = EventAccumulator(str(tmp_path / "runs/out.gguf")).Reload().Scalars("eval_loss")
    assert [event.step for event in events] == [line["step"] for line in result["validation"]] == [0, 2, 4, 5]
    assert {name.split(".")[-2] for name in changed(refzoo.load(tiny("qwen3")), output)} == {"q_proj", "up_proj"}
    record = json.loads(refzoo.load(output).metadata["training"])
    base = output.parent / record.pop("base")
    assert base.resolve() == tiny("qwen3")
    assert record == {"seed": 7, "recipe": result["recipe"]}

    again = refzoo.finetune(base, data, tmp_path / "again.gguf", eval_data=held_out, **record["recipe"])
    assert again.validation == result["validation"]
    stopped = refzoo.finetune(tiny("qwen3"), data, output, eval_data=held_out, eval_every=9, callback=lambda line: True)
    assert (stopped.steps, stopped.best_step, stopped.stopped_early) == (1, 1, True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"patience": 2}, "need eval_data"),
        ({"shuffle_options": True}, "is for decisions"),
        ({"class_weights": "balanced"}, "is for decisions"),
        ({"method": "full", "alpha": 3}, "for the method lora"),
        ({"method": "full", "adapter_only": True}, "needs the method lora"),
        ({"dropout": 1}, "under 1"),
        ({"log_with": "wandb"}, "install wandb"),
    ],
)
def test_a_setting_that_cannot_act_is_refused(small, tmp_path, options, message):
    with pytest.raises(RefzooError, match=message):
        refzoo.finetune(small, CHATS, tmp_path / "out", **options)


def test_weights_act_in_a_step_of_one_row_and_classes_are_weights(tiny, tmp_path):
    def losses(rows, **options):
        log = []
        settings = {"question": TEAM, "epochs": 1, "batch_size": 1, "lr": 1e-12, "callback": log.append}
        refzoo.finetune(tiny("decision2"), rows, tmp_path / "out", "head", **settings, **options)
        return [line["loss"] for line in log]

    rows = [{"text": text, "label": label} for text, label in zip("abc", ("tech", "tech", "billing"), strict=True)]
    weighed = losses([*rows[:2], rows[2] | {"weight": 2}])
    assert sorted(after / before for before, after in zip(losses(rows), weighed, strict=True)) == pytest.approx(
        [0.75, 0.75, 1.5]
    )
    assert (
        losses(rows, class_weights={"Billing": 2}) == pytest.approx(weighed) == losses(rows, class_weights="balanced")
    )
    with pytest.raises(RefzooError, match="'legal' is no class"):
        losses(rows, class_weights={"legal": 2})


@pytest.mark.parametrize("method", ["full", "lora"])
def test_frozen_layers_stay(small, tmp_path, method):
    small.module.model.layers[0].requires_grad_(False)
    names = changed(small, refzoo.finetune(small, CHATS, tmp_path / "out", method, epochs=1).output)
    assert ["layers.0." in " ".join(names), "layers.1." in " ".join(names)] == [False, True]


def test_a_wholly_frozen_model_takes_lora_and_refuses_full(small, tmp_path):
    small.module.requires_grad_(False)
    assert changed(small, refzoo.finetune(small, CHATS, tmp_path / "out", epochs=1).output)
    with pytest.raises(RefzooError, match="is frozen"):
        refzoo.finetune(small, CHATS, tmp_path / "out", "full")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("like", ["zero", "mean", "an unused token"])
def test_an_untrained_end_token_is_named(small, tmp_path, like):
    rows = small.module.lm_head.weight.data
    rows[small.tokenizer.token_id("<|im_end|>")] = {"zero": 0, "mean": rows.mean(0)}.get(like, 1.01 * rows[-1])
    with pytest.raises(UserWarning, match=r"<\|im_end\|> looks untrained"):
        refzoo.finetune(small, CHATS, tmp_path / "out")


@pytest.mark.filterwarnings("error")
def test_a_trained_end_token_is_not_named(smol):
    task = refzoo.training_task(smol)
    examples = task.read([{"instruction": "Capital of France?", "output": "The capital of France is Paris."}])
    task.check_before_lora(examples)


@pytest.mark.parametrize(
    ("reference", "heard"),
    [
        ("今日 は、いい 天気 です。", "今日はいい天気です"),
        ("我 有 iPhone 15，好", "我有iphone 15好"),
        ("สวัสดี ครับ", "สวัสดีครับ"),
    ],
)
def test_spaces_do_not_count_in_a_script_that_has_none(reference, heard):
    right, wrong = (error_rates([edits_of(reference, text, "ja")]) for text in (heard, heard[1:]))
    assert (right["cer"], right["wer"], wrong["cer"]) == (0, 0, 1 / len(heard.replace(" ", "")))
    assert error_rates([edits_of("좋은 아침", "좋은아침", "ko")])["cer"] == 1 / 5


def test_the_details_by_hand():
    pairs = ["aa", "aa", "ab", "bb", "cb"]
    eye = torch.eye(3, dtype=torch.float64)
    judged = [Judged(list("abc"), eye["abc".index(x)].tolist(), eye["abc".index(y)].log_softmax(0)) for x, y in pairs]
    found = details(judged)
    assert found["confusion"] == {
        "a": {"a": 2, "b": 1, "c": 0},
        "b": {"a": 0, "b": 1, "c": 0},
        "c": {"a": 0, "b": 1, "c": 0},
    }
    assert found["per_class"]["b"] == {"precision": 1 / 3, "recall": 1, "f1": 0.5, "support": 1}
    assert [row.label + row.answer for row in judged] == pairs
    assert share_interval(81, 263) == pytest.approx([0.2553, 0.3662], abs=1e-4)  # Newcombe's example, of 1998
    values = torch.randn(400, generator=torch.Generator().manual_seed(0))
    mean = float(values.mean())
    half = 1.96 * float(values.std()) / 20
    assert ratio_interval(values.tolist()) == pytest.approx([mean - half, mean + half], abs=0.01)


@pytest.mark.filterwarnings("ignore:.*the chunk at")
def test_hypotheses_are_in_the_rows_order(tmp_path):
    model = tiny_model("cohere_asr", max_position_embeddings=24)
    rows = speech_rows(tmp_path)
    rows[1]["language"] = "de"
    figures = refzoo.evaluate(model, write_lines(tmp_path / "rows.jsonl", rows))
    heard = [model.transcribe(tmp_path / row["audio"], row["language"]).text for row in rows]
    assert [(row["reference"], row["hypothesis"]) for row in figures.predictions] == [
        (row["text"], text) for row, text in zip(rows, heard, strict=True)
    ]
    assert figures.intervals["wer"][0] <= figures.wer <= figures.intervals["wer"][1]


@pytest.mark.filterwarnings("ignore:.*may do harm")
def test_calibration_reports_its_losses_and_too_few_rows(tiny, tmp_path):
    rows = [{"text": text, "label": {"true": 0.5, "false": 0.5}} for text in "ab"] + [{"text": "c", "label": True}]
    with pytest.warns(UserWarning, match="too few"):
        result = refzoo.calibrate(tiny("decision2"), rows, tmp_path / "out.gguf", question=ANGRY)
    losses = [refzoo.evaluate(model, rows, ANGRY).log_loss for model in (tiny("decision2"), result.output)]
    assert [result.log_loss_before, result.log_loss_after] == pytest.approx(losses, abs=1e-5)


def test_drift_lists_what_crosses_a_threshold(tiny):
    request = {"state": "s", "questions": {"q": ANGRY}}
    models = [refzoo.load(tiny("decision2", quant)) for quant in ("q8_0", "q4_0")]
    before, after = (model.system_one(**request).answers["q"]["noul"] for model in models)
    (crossing,) = refzoo.drift(*models, iter([request]), threshold=(before + after) / 2).crossings
    assert crossing == pytest.approx(
        {"place": "row 1, question 'q'", "answer": "true", "before": before, "after": after}
    )
    assert not refzoo.drift(*models, [request], threshold=math.nextafter(max(before, after) + 1e-3, 1)).crossings


@pytest.mark.oracle
def test_two_processes_share_the_rows_and_speak_once(tiny, tmp_path):
    def launched(*arguments):
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = str(free.getsockname()[1])
        launch = [
            "-m",
            "accelerate.commands.launch",
            "--multi_gpu",
            "--num_processes",
            "2",
            "--main_process_port",
            port,
        ]
        return subprocess.run([sys.executable, *launch, "-m", "refzoo", *arguments], capture_output=True, text=True)

    data, held_out = (
        write_lines(tmp_path / "a.jsonl", CHATS[:2]),
        write_lines(tmp_path / "b.jsonl", CHATS + OTHER_CHATS * 2),
    )
    run = launched("evaluate", tiny("qwen3"), held_out, "--json")
    (shared,) = [json.loads(line) for line in run.stdout.splitlines() if line.startswith("{")]
    alone = refzoo.evaluate(tiny("qwen3"), held_out)
    assert shared["predictions"] == [pytest.approx(row) for row in alone.predictions]

    run = launched(
        "finetune",
        tiny("qwen3"),
        data,
        "-o",
        tmp_path / "out",
        "--method",
        "full",
        "--eval-data",
        held_out,
        "--device",
        "cpu",
        "--json",
    )
    (result,) = [json.loads(line) for line in run.stdout.splitlines() if line.startswith("{")]
    assert result["best_eval_loss"] == pytest.approx(refzoo.evaluate(tmp_path / "out", held_out).loss, rel=1e-5)
    assert launched("evaluate", tiny("qwen3"), tmp_path / "none.jsonl").stderr.count("none.jsonl: no such file") == 1


@pytest.mark.filterwarnings("ignore:no other runtime")
def test_the_recipe_repeats_a_run_with_a_new_head(tiny, tmp_path):
    rows = [{"body": text, "label": label} for text, label in zip("abcd", ["pos", "neg"] * 2, strict=True)]
    options = {"task": "decision", "question": "Which?", "columns": {"text": "body"}, "epochs": 2, "seed": 3}
    first = refzoo.finetune(tiny("qwen3"), rows, tmp_path / "first", "head", **options)
    again = refzoo.finetune(first.base, rows, tmp_path / "again", **first.recipe)
    assert (again.last_epoch_loss, again.recipe) == (first.last_epoch_loss, first.recipe)
