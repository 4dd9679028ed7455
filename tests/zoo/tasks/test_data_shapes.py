"""Each shape and container of data gives the rows of a clean file, and every field is used or named."""

import gzip
import io
import json
import tracemalloc
import wave
from functools import cache

import datasets
import numpy as np
import pandas as pd
import pytest
import torch

import refzoo
from helpers import close, noise
from refzoo import RefzooError
from refzoo.tasks import text_task
from refzoo.tiny_models import tiny_model
from training_data import CHATS, DECISIONS, TEAM, write_lines

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
model_of = cache(tiny_model)
PAIRS = [{"prompt": "The sky is", "completion": " blue, I think"}, {"prompt": "2+2=", "completion": "4"}]
LABELLED = [{"text": text, "label": label} for text, label in zip("abcd", ["pos", "neg"] * 2, strict=True)]
R1 = (
    "{% for m in messages %}{% if m.role == 'user' %}<|im_start|>{{ m.content }}"
    "{% else %}|{{ m.content.split('</think>')[-1] }}<|im_end|>{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}|OPENING{% endif %}"
)


def taught(model, data, **options):
    model = model_of(model) if isinstance(model, str) else model
    return [example.identity for example in refzoo.training_task(model, **options).read(data)]


def texts(model, row):
    """What is given, and what is scored."""
    ((ids, labels),) = taught(model, [row])
    scored = [label for label in labels if label >= 0]
    return tuple(model.tokenizer.decode(part, False) for part in (ids[: -len(scored)], scored))


def with_template(template):
    model = tiny_model("qwen3")
    model.tokenizer.chat_template = template
    return model


@pytest.mark.parametrize("name", ["prompt", "text"])
def test_only_a_completion_is_scored(name):
    assert texts(model_of("qwen3"), {name: "2+2=", "completion": 4}) == ("2+2=", "4<|im_end|>")
    figures = refzoo.evaluate(model_of("qwen3"), PAIRS[:1])
    assert figures.loss * figures.tokens == pytest.approx(
        -model_of("qwen3").score(prompt="The sky is", continuation=" blue, I think").total, rel=1e-5
    )


def test_the_shapes_of_a_chat():
    system, asked, reply = (
        {"role": "system", "content": "Be brief"},
        "Add\n\n2+2",
        {"role": "assistant", "content": "4"},
    )
    user = {"role": "user", "content": asked}
    turns = [{"from": "Human", "value": asked}, {"from": "gpt", "value": "4"}]
    for row in (
        {"system": "Be brief", "conversations": turns},
        {"conversations": json.dumps([{"from": "system", "value": "Be brief"}, *turns])},
        {"System": "Be brief", "instruction": "Add", "input": "2+2", "output": "4"},
        {"system": "Be brief", "instruction": asked, "input": "", "output": 4, "text": None},
        {"prompt": [system, user], "completion": [reply]},
    ):
        assert taught("qwen3", [row]) == taught("qwen3", [{"messages": [system, user, reply]}])
    _, scored = texts(model_of("qwen3"), {"prompt": [*CHATS[0]["messages"], user], "completion": [reply]})
    assert scored == "4<|im_end|>"


def test_each_container_gives_the_same_rows(tmp_path):
    for model, rows, options in (
        ("qwen3", PAIRS, {}),
        ("qwen3", CHATS, {}),
        ("decision2", LABELLED, {"question": "?"}),
    ):
        frame = pd.DataFrame(rows, index=[7, 3, 9, 1][: len(rows)]).rename(columns=str.title)
        frame.to_parquet(tmp_path / "rows.pq")
        with_gap = pd.concat([frame, pd.DataFrame([{}])])
        given = [
            with_gap,
            tmp_path / "rows.pq",
            pd.read_parquet(tmp_path / "rows.pq"),
            datasets.Dataset.from_list(rows),
        ]
        given += [given[-1].to_iterable_dataset(), iter(rows)]
        for separator in ",;\t" if rows is not CHATS else "":
            given.append(tmp_path / f"{ord(separator)}.csv")
            frame.to_csv(given[-1], sep=separator)
        for data in given:
            assert taught(model, data, **options) == taught(model, rows, **options)


def test_requests_in_arrow_lose_its_gaps_and_refuse_what_is_unsure():
    rows = [DECISIONS[3], {"state": "s", "questions": {"urgent": DECISIONS[3]["questions"]["urgent"]}}]
    assert taught("decision2", datasets.Dataset.from_list(rows)) == taught("decision2", rows)
    with pytest.raises(RefzooError, match="may be another row's"):
        taught("decision2", datasets.Dataset.from_list(DECISIONS[:1]))


def test_columns(tmp_path):
    columns = {"text": "Sentence", "label": "class"}
    frame = pd.DataFrame(LABELLED).set_axis(["sentence", "Class"], axis=1)
    frame.to_csv(tmp_path / "rows.csv", index=False)
    for data in (frame, tmp_path / "rows.csv"):
        assert taught("decision2", data, question="?", columns=columns) == taught("decision2", LABELLED, question="?")
        with pytest.raises(RefzooError, match=r"sentence, ?[cC]lass.*--column"):
            taught("decision2", data, question="?")


def test_a_class_label_gives_its_names(tmp_path):
    features = datasets.Features(text=datasets.Value("string"), y=datasets.ClassLabel(names=["pos", "neg"]))
    data = datasets.Dataset.from_dict({"text": list("abcd"), "y": [0, 1] * 2}, features)
    data.to_parquet(tmp_path / "rows.parquet")
    for given in (data, data.with_format("torch"), tmp_path / "rows.parquet"):
        found = taught("decision2", given, question="?", columns={"label": "y"})
        assert found == taught("decision2", LABELLED, question="?")
    options = {"task": "classification", "columns": {"label": "y"}, "epochs": 1}
    assert refzoo.finetune(model_of("qwen3"), data, tmp_path / "out", "head", **options).labels == ["pos", "neg"]


@pytest.mark.parametrize(("labels", "message"), [([0, 1] * 2, "yes-or-no"), ([0, 2] * 2, "are just 0, 2")])
def test_what_was_assumed_of_numbers_is_said(labels, message):
    with pytest.warns(UserWarning, match=message):
        taught("decision2", [{"text": "a", "label": label} for label in labels], question="Which sentiment?")


def test_training_on_keeps_the_old_classes_or_names_them():
    model = tiny_model("decision2")
    model.metadata["trained_question"] = json.dumps(TEAM)
    task = refzoo.training_task(model)
    task.read([{"text": "a", "label": "legal"}])
    assert list(task.asked()["question"]["criteria"]) == ["billing", "returns", "tech", "legal"]
    with pytest.warns(UserWarning, match="will not offer them: billing, returns, tech"):
        taught(model, LABELLED, question="Which mood?")


def test_one_warning_lists_the_fields_that_are_not_used():
    chat = {"messages": [*CHATS[0]["messages"][:1], {"role": "assistant", "content": "a", "rating": 3}]}
    with pytest.warns(UserWarning, match="not used") as caught:
        taught("qwen3", [{"text": "It is", "id": 1}, chat])
    (warning,) = caught
    assert all(name in str(warning.message) for name in ("id", "a message's rating"))
    with pytest.warns(UserWarning, match="not used: weight"):
        refzoo.evaluate(model_of("qwen3"), [{"text": "It is", "weight": 2}])


def test_chat_template_kwargs_reach_the_template():
    model = with_template("{{ mood }}" + R1.replace("OPENING", ""))
    assert texts(model, CHATS[2] | {"chat_template_kwargs": {"mood": "calm"}}) == (
        "calm<|im_start|>2+2|",
        "4<|im_end|>",
    )


@pytest.mark.parametrize("opening", ["<think>\n", ""])
@pytest.mark.parametrize(
    "reply",
    [
        {"content": "<think>\nHm\n</think>\n\n4"},
        {"content": "Hm\n</think>\n\n4"},
        {"content": "4", "reasoning_content": "Hm"},
    ],
)
def test_a_template_that_strips_reasoning_teaches_one_whole_block(opening, reply):
    model = with_template(R1.replace("OPENING", opening))
    given, scored = texts(model, {"messages": [CHATS[2]["messages"][0], {"role": "assistant", **reply}]})
    assert (given, given + scored) == (
        f"<|im_start|>2+2|{opening}",
        "<|im_start|>2+2|<think>\nHm\n</think>\n\n4<|im_end|>",
    )


def test_a_block_that_the_prompt_opens_is_always_closed():
    model = with_template(R1.replace("OPENING", "<think>\n"))
    assert texts(model, CHATS[2])[1] == "\n</think>\n\n4<|im_end|>"
    with pytest.raises(RefzooError, match="never closes"):
        taught(model, [{"messages": [CHATS[2]["messages"][0], {"role": "assistant", "content": "<think>Hm"}]}])


@pytest.mark.parametrize(("architecture", "rows"), [("qwen3", CHATS), ("decision2", DECISIONS)])
def test_a_rows_weight_counts_it_that_often(architecture, rows):
    task = refzoo.training_task(model_of(architecture))
    weighed = [rows[0] | {"weight": "2"}, rows[1], rows[2] | {"weight": 0}]
    losses = [task.loss(task.model.module, task.batch(task.read(data))) for data in (weighed, [rows[0], *rows[:2]])]
    close(*losses)


@pytest.mark.parametrize("tokenizer", ["qwen3", "cohere_asr"])
def test_a_corpus_is_cut_only_when_asked_and_each_token_is_scored_once(tmp_path, monkeypatch, tokenizer):
    monkeypatch.setattr(text_task, "BLOCK", 20)
    model = refzoo.LanguageModel(model_of("qwen3").module, model_of(tokenizer).tokenizer)
    text = "A title\n\nIt is what you have, text, and this is the rest.\n" * 5
    (tmp_path / "book.txt").write_text(text, newline="\r\n")
    cut = [example.ids for example in refzoo.training_task(model, window=16).read(tmp_path / "book.txt", "evaluate")]
    assert {len(ids) for ids in cut[:-1]} == {16}
    assert cut[0][:1] + [token for ids in cut for token in ids[1:]] == model.prompt_ids(text)
    (tmp_path / "book.txt").write_text("It is what you have.\n" * 9000)
    with pytest.raises(RefzooError, match="--window"):
        taught(model, tmp_path / "book.txt")


@pytest.mark.parametrize(
    ("name", "content", "found"),
    [
        ("rows.xlsx", b"PK\x03\x04", "save it as CSV"),
        ("rows.jsonl.gz", gzip.compress(b"{}", mtime=0), ".gz is not read"),
        ("rows.parquet", b"PAR1 cut short", "Parquet file cannot be read"),
        ("rows.csv", "text\na".encode("utf-16"), "save the file as UTF-8"),
        ("rows.txt", b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
    ],
)
def test_a_refusal_says_what_was_found(tmp_path, name, content, found):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(RefzooError, match=f"{name}: .*{found}"):
        taught("qwen3", tmp_path / name)


def test_a_dict_of_splits_is_refused_with_their_names():
    with pytest.raises(RefzooError, match="mapping of train, test"):
        taught("qwen3", datasets.DatasetDict(dict.fromkeys(("train", "test"), datasets.Dataset.from_list(PAIRS))))


def test_a_clips_rate_is_used_wherever_it_stands(tmp_path):
    samples = (np.asarray(noise(9600)) * 2**14).astype(np.int16)
    with wave.open(encoded := io.BytesIO(), "wb") as file:
        file.setparams((1, 2, 48000, 0, "NONE", ""))
        file.writeframes(samples.tobytes())
    stored = datasets.Dataset.from_list([{"audio": {"bytes": encoded.getvalue(), "path": "a.wav"}, "text": "It"}])
    stored.to_parquet(tmp_path / "rows.parquet")
    task = refzoo.training_task(model_of("cohere_asr"), language="en")
    for data in (
        [{"audio": samples, "sample_rate": 48000, "text": "It"}],
        [{"audio": {"array": samples}, "sampling_rate": "48000", "text": "It"}],
        write_lines(tmp_path / "rows.jsonl", [{"audio": samples.tolist(), "sample_rate": 48000, "text": "It"}]),
        stored,
        tmp_path / "rows.parquet",
    ):
        close(task.batch(task.read(data))["samples"][0], torch.from_numpy(refzoo.read_audio((samples, 48000))))
    with pytest.raises(RefzooError, match="two sample rates"):
        task.read([{"audio": (samples, 8000), "sample_rate": 48000, "text": "It"}])


def test_clips_are_not_kept_in_memory():
    task = refzoo.training_task(model_of("cohere_asr"), language="en")
    task.read([{"audio": np.ones(16000, np.float32), "text": "It"}])
    tracemalloc.start()
    examples = task.read({"audio": np.ones(16000, np.float32), "text": "It"} for _ in range(40))
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert held < len(examples) * 16000 * 4 / 10


def stripping_reasoning(opening):
    model = tiny_model("qwen3")
    model.tokenizer.chat_template = R1.replace("OPENING", opening)
    return model


def replying(**reply):
    return {"messages": [{"role": "user", "content": "2+2?"}, {"role": "assistant", **reply}]}


def test_reasoning_that_the_answer_repeats_is_still_taught():
    _, scored = texts(stripping_reasoning(""), replying(content="It is 4", reasoning_content="4"))
    assert scored == "<think>\n4\n</think>\n\nIt is 4<|im_end|>"


@pytest.mark.parametrize("opening", ["", "<think>\n"])
@pytest.mark.parametrize("content", ["Sure. <think>a</think>b", "<think>a</think>Use </think> to end", "<think>a"])
def test_a_reply_with_half_a_block_or_two_is_refused(opening, content):
    with pytest.raises(RefzooError, match=r"a reply .*<think>"):
        taught(stripping_reasoning(opening), [replying(content=content)])


def test_a_sharegpt_turn_is_never_left_empty():
    turns = [{"from": "human", "value": "2+2?"}, {"from": "gpt", "content": "4"}]
    assert taught("qwen3", [{"conversations": turns}]) == taught("qwen3", [replying(content="4")])
    with pytest.raises(RefzooError, match="a turn has no value; it has from, text"):
        taught("qwen3", [{"conversations": [turns[0], {"from": "gpt", "text": "4"}]}])


def test_a_cell_holds_messages_or_a_soft_label_as_json(tmp_path):
    asked, answered = replying(content="4")["messages"]
    chat = {"prompt": [asked], "completion": [answered]}
    pd.DataFrame([{name: json.dumps(value) for name, value in chat.items()}]).to_csv(tmp_path / "chat.csv")
    assert taught("qwen3", tmp_path / "chat.csv") == taught("qwen3", [chat])

    classifier = tiny_model("classifier", labels=("x", "y"))
    shares = {"x": 0.25, "y": 0.75}
    pd.DataFrame([{"text": "a", "label": json.dumps(shares)}]).to_csv(tmp_path / "soft.csv")
    assert taught(classifier, tmp_path / "soft.csv") == taught(classifier, [{"text": "a", "label": shares}])


def test_quotes_protect_a_completions_space_in_a_spaced_table(tmp_path):
    (tmp_path / "pairs.csv").write_text('prompt, completion\nThe sky is, " blue, I think"\n2+2=, 4\n')
    assert taught("qwen3", tmp_path / "pairs.csv") == taught("qwen3", PAIRS)


def test_prose_that_looks_like_a_table(tmp_path):
    prose = "Fields\n| text |\nis one of them\n"
    for name, options in (("notes.md", {}), ("wiki.test.tokens", {"window": 64})):
        (tmp_path / name).write_text(prose)
        assert taught("qwen3", tmp_path / name, **options) == taught("qwen3", [{"text": prose}])


def test_spellings_inside_a_field_are_those_of_the_row():
    chat = replying(content="4")
    in_kwargs = chat | {"chat_template_kwargs": {"enable_thinking": "false"}}
    model = stripping_reasoning("{% if enable_thinking %}<think>{% endif %}")
    assert taught(model, [in_kwargs]) == taught(model, [chat | {"enable_thinking": False}])
    samples = noise(9000)
    clips = [{"audio": {"array": samples, name: 48_000}, "text": "a"} for name in ("sr", "sampling_rate")]
    assert taught("cohere_asr", clips[:1], language="en") == taught("cohere_asr", clips[1:], language="en")


def test_odd_rows_are_refused_with_their_cause():
    for model, data, cause in (
        ("qwen3", [{"instruction": "a", "output": "b", "history": 3}], "history must be a list of pairs"),
        ("qwen3", datasets.Dataset.from_list(PAIRS).with_format("arrow"), "with_format"),
        ("qwen3", [{"prompt": "a", "completion": 0.5}], "row 1: completion must be a string .*, not 0.5"),
        (
            "cohere_asr",
            [{"audio": [[0.1], [0.1, [0.2]]], "text": "a", "language": "en"}],
            "a list of samples must hold numbers",
        ),
        ("cohere_asr", [{"audio": noise(900), "text": 4}], "text must be a string"),
    ):
        with pytest.raises(RefzooError, match=cause):
            taught(model, data)
