"""Losses against their formulas, the methods, resuming, and several processes."""

import json
import math
import os
import socket
import subprocess
import sys
import time

import pytest
import torch
from safetensors.torch import load_file
from torch.nn import functional as F

import refzoo
from helpers import DEVICES, close, nmse, outputs
from oracles import transcribe_cpp
from refzoo import RefzooError
from refzoo.goldens.runtimes.llama_live import LlamaCpp
from refzoo.training import loop
from training_data import CHATS, DECISIONS, speech_rows, write_lines

pytestmark = pytest.mark.filterwarnings("ignore:the score bias")


def test_the_decision_loss_equals_its_formula():
    logits = torch.tensor([[0.3, -1.0, 2.0], [1.0, 0.5, -torch.inf]], requires_grad=True)
    teacher, expected = torch.tensor([[0.0, 0.0, 0.0], [0.25, 0.75, 0.0]]), 0.0
    for row, label, taught in (([0.3, -1.0, 2.0], 1, []), ([1.0, 0.5], 0, [0.25, 0.75])):
        p = [math.exp(z) / sum(map(math.exp, row)) for z in row]
        expected += -math.log(p[label]) + 0.5 * sum((share - (k == label)) ** 2 for k, share in enumerate(p))
        expected += sum(t * (math.log(t) - math.log(p[k])) for k, t in enumerate(taught))
    loss = refzoo.decision_loss(logits, torch.tensor([1, 0]), teacher)
    assert loss.item() == pytest.approx(expected / 2)
    assert torch.autograd.grad(loss, logits)[0].isfinite().all()


def test_a_soft_label_is_the_losss_optimum():
    target = torch.tensor([[0.2, 0.3, 0.5]])
    logits = target.log().requires_grad_()
    close(torch.autograd.grad(refzoo.decision_loss(logits, target), logits)[0], torch.zeros(1, 3), 1e-7)


def test_chat_scores_each_reply_and_its_end_token(tiny):
    model = refzoo.load(tiny("qwen3"))
    task, terms = refzoo.training_task(model), []
    chats = [CHATS[0]["messages"] + CHATS[1]["messages"], CHATS[2]["messages"]]
    for messages, turn in ((chats[0], 1), (chats[0], 3), (chats[1], 1)):
        prompt, reply = (
            model.chat_ids(messages[:turn]),
            model.tokenizer.encode(messages[turn]["content"] + "<|im_end|>"),
        )
        log_p = model.logits(prompt + reply).log_softmax(-1)
        terms += [-float(log_p[len(prompt) - 1 + index, token]) for index, token in enumerate(reply)]
    rows = [{"messages": messages} for messages in chats]
    assert len(examples := task.read(rows)) == 2
    assert task.loss(model.module, task.batch(examples)).item() == pytest.approx(sum(terms) / len(terms), rel=1e-5)
    assert refzoo.evaluate(model, rows).perplexity == pytest.approx(math.exp(sum(terms) / len(terms)), rel=1e-4)


def test_a_template_that_rewrites_earlier_turns_gets_a_sequence_for_each(tiny):
    model = refzoo.load(tiny("qwen3"))
    thought = "{% if loop.last and message.role == 'assistant' %}<think></think>{% endif %}{{ message.content }}"
    model.tokenizer.chat_template = model.tokenizer.chat_template.replace("{{ message.content }}", thought)
    examples = refzoo.training_task(model).read([{"messages": CHATS[0]["messages"] + CHATS[1]["messages"]}])
    scored = [model.tokenizer.decode(label for label in example.labels if label >= 0) for example in examples]
    assert scored == [f"<think></think>{chat['messages'][1]['content']}<|im_end|>" for chat in CHATS[:2]]


def test_plain_text_and_speech_losses(tiny, tmp_path):
    model = refzoo.load(tiny("llama"))
    ids, task = torch.tensor(model.tokenizer.encode("It is what you have<|im_end|>")), refzoo.training_task(model)
    close(
        task.loss(model.module, task.batch(task.read([{"text": "It is what you have"}]))),
        F.cross_entropy(model.logits(ids)[:-1], ids[1:]),
    )

    model, terms = refzoo.load(tiny("cohere_asr")), []
    for row in (rows := speech_rows(tmp_path)):
        ids = torch.tensor([*model.prompt_ids(), *model.tokenizer.encode(row["text"]), 3])
        logits = model.module(
            ids[None], model.module.encode(torch.from_numpy(refzoo.read_audio(tmp_path / row["audio"]))[None])
        )[0]
        terms += F.cross_entropy(logits[9:-1], ids[10:], reduction="none")
    task = refzoo.training_task(model)
    close(
        task.loss(model.module, task.batch(task.read(write_lines(tmp_path / "rows.jsonl", rows)))),
        torch.stack(terms).mean(),
    )


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("method", ["head", "lora", "full"])
def test_decisions_are_memorised_and_the_export_is_the_trained_model(tiny, tmp_path, method, device):
    base = refzoo.load(tiny("decision2", "q8_0"), device)
    before = outputs(base)
    with pytest.warns(UserWarning, match="score bias.*dropped"):
        result = refzoo.finetune(
            base,
            DECISIONS,
            tmp_path / "out.gguf",
            method,
            epochs=100 if method == "head" else 25,
            lr=3e-3 if method == "head" else 5e-4,
        )
    assert result.export["largest_probability_change"] < 1e-5
    with pytest.warns(UserWarning, match="trained on 8 of these"):
        assert refzoo.evaluate(result.output, DECISIONS).accuracy == 1
    old, new = base.module.state_dict(), refzoo.load_state_dict(result.output, device)
    changed = {name for name in old if not torch.equal(old[name], new[name])}
    assert changed == {
        name for name in old if method == "full" or name.startswith("head.") or (method == "lora" and "_proj" in name)
    }
    assert torch.equal(outputs(base), before)
    assert not refzoo.load_config(result.output).score_bias
    assert sorted(path.name.split("-")[0] for path in tmp_path.iterdir()) == [
        "out.gguf",
        "out.gguf.log.jsonl",
        "out.gguf.rows",
    ]


def test_speech_is_memorised_and_transcribe_cpp_agrees(tiny, tmp_path):
    data = write_lines(tmp_path / "rows.jsonl", rows := speech_rows(tmp_path))
    output = refzoo.finetune(tiny("cohere_asr", "q8_0"), data, tmp_path / "out.gguf", "full", epochs=80, lr=2e-3).output
    assert [transcribe_cpp(output, tmp_path / row["audio"]) for row in rows] == [row["text"] for row in rows]
    assert refzoo.evaluate(output, data).exact_wer == 0
    old, new = refzoo.load_state_dict(tiny("cohere_asr", "q8_0")), refzoo.load_state_dict(output)
    assert all(torch.equal(old[name], new[name]) == (".conv.norm." in name or "pos_emb" in name) for name in old)
    rows[1]["text"] = "WHAT, is it far!"
    assert refzoo.evaluate(output, write_lines(data, rows)).wer == 1 / 5  # Whisper reads "One two three" as 123.


def test_a_new_head_on_llama_stays_loadable(tiny, tmp_path, cli):
    data = write_lines(tmp_path / "rows.jsonl", DECISIONS)
    assert "--task decision" in cli("finetune", tiny("llama"), data, "-o", tmp_path / "out").err
    run = cli("finetune", tiny("llama"), data, "-o", tmp_path / "out", "--task", "decision", "--epochs", 1, "--json")
    assert (run.status, json.loads(run.out)["steps"], "no other runtime" in run.err) == (0, 1, True)
    assert json.loads(cli("evaluate", tmp_path / "out", data, "--json").out)["questions"] == 8


def first_gradients(checkpoint):
    """After one step, AdamW's first moment is a tenth of the gradient."""
    return torch.cat(
        [values.flatten() for name, values in sorted(load_file(checkpoint).items()) if name.startswith("exp_avg.")]
    )


@pytest.mark.parametrize(
    ("options", "bound"),
    [({"accumulation": 3}, 1e-11), ({"gradient_checkpointing": True}, 1e-11), ({"mixed_precision": "bf16"}, 2e-3)],
)
def test_options_that_save_memory_keep_the_gradient(tiny, tmp_path, monkeypatch, options, bound):
    monkeypatch.setattr("pathlib.Path.unlink", lambda *_, **__: None)
    for name, settings in (("plain", {}), ("other", options)):
        refzoo.finetune(tiny("qwen3"), CHATS, tmp_path / name, "full", epochs=1, **settings)
    assert nmse(*(first_gradients(next(tmp_path.glob(f"{name}.checkpoint*"))) for name in ("other", "plain"))) < bound


@pytest.mark.oracle
@pytest.mark.parametrize("rows", [3, 1])
def test_two_processes_give_one_processs_gradient(tiny, tmp_path, rows):
    data = write_lines(tmp_path / "rows.jsonl", CHATS[:rows])
    (script := tmp_path / "train.py").write_text(
        "import pathlib, sys, refzoo\npathlib.Path.unlink = lambda *_, **__: None\n"
        # This is one write, since the processes share the pipe and would mix the parts of a `print`.
        "sys.stdout.write('processes ' + __import__('os').environ.get('WORLD_SIZE', '1'))\n"
        "refzoo.finetune(*sys.argv[1:], 'lora', epochs=1, device='cpu')\n"
    )
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    launch = ["-m", "accelerate.commands.launch", "--multi_gpu", "--num_processes", "2", "--main_process_port", port]
    for name, launcher in (("one", []), ("two", launch)):
        run = subprocess.run(
            [sys.executable, *launcher, script, tiny("qwen3"), data, tmp_path / name], capture_output=True, text=True
        )
        assert run.returncode == 0, run.stderr[-3000:]
    assert run.stdout.count("processes 2") == 2
    assert nmse(*(first_gradients(next(tmp_path.glob(f"{name}.checkpoint*"))) for name in ("two", "one"))) < 1e-11


@pytest.mark.parametrize("method", ["head", "lora", "full"])
def test_an_interrupted_run_resumes_to_the_same_weights(tiny, tmp_path, monkeypatch, method):
    def train(name):
        return refzoo.finetune(
            tiny("decision2"), DECISIONS, tmp_path / name, method, epochs=2, batch_size=3, save_every=2
        )

    with monkeypatch.context() as patched, pytest.raises(ZeroDivisionError):  # noqa: PT012
        patched.setattr(loop, "schedule", lambda step, steps, real=loop.schedule: real(step, steps) / (step != 5))
        train("broken")
    assert (train("broken").resumed_at, train("whole").resumed_at) == (4, 0)
    assert (tmp_path / "broken.log.jsonl").read_text() == (tmp_path / "whole.log.jsonl").read_text()
    assert torch.equal(outputs(refzoo.load(tmp_path / "broken")), outputs(refzoo.load(tmp_path / "whole")))


@pytest.mark.oracle
def test_a_killed_command_resumes(tiny, tmp_path):
    data = write_lines(tmp_path / "rows.jsonl", CHATS)
    command = [sys.executable, "-m", "refzoo", "finetune", tiny("qwen3"), data, "--epochs", "60", "--json", "-o"]
    with subprocess.Popen([*command, tmp_path / "killed"], stderr=subprocess.DEVNULL) as process:
        while process.poll() is None and not list(tmp_path.glob("killed.checkpoint*")):
            time.sleep(0.05)
        process.kill()
    results = [json.loads(subprocess.check_output([*command, tmp_path / name])) for name in ("killed", "whole")]
    assert results[0]["resumed_at"] > 0
    assert (tmp_path / "killed/model.safetensors").read_bytes() == (tmp_path / "whole/model.safetensors").read_bytes()


def test_a_loss_that_is_not_finite_stops_the_run(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(loop, "schedule", lambda step, steps: 1 if step < 2 else math.inf)
    with pytest.raises(RefzooError, match="not finite at step 4; the last good checkpoint"):
        refzoo.finetune(tiny("qwen3"), CHATS, tmp_path / "out.gguf", epochs=9)
    assert not os.path.exists(tmp_path / "out.gguf")
    assert all(values.isfinite().all() for values in load_file(next(tmp_path.glob("*.checkpoint*"))).values())


@pytest.mark.oracle
def test_llama_cpp_gives_the_memorised_answers(tiny, tmp_path):
    model = refzoo.load(
        refzoo.finetune(tiny("qwen3", "q8_0"), CHATS, tmp_path / "chat.gguf", "full", epochs=40, lr=1e-3).output
    )
    with (llama := LlamaCpp(tmp_path / "chat.gguf", 256, ["lm_head"])).running():
        for asked, answer in (row["messages"] for row in CHATS):
            prompt, reply = model.chat_ids([asked]), model.tokenizer.encode(answer["content"] + "<|im_end|>")
            assert llama.forward(prompt + reply)["lm_head"][len(prompt) - 1 : -1].argmax(-1).tolist() == reply

    model = refzoo.load(
        refzoo.finetune(tiny("decision2", "q8_0"), DECISIONS, tmp_path / "decide.gguf", epochs=25, lr=5e-4).output
    )
    with (llama := LlamaCpp(tmp_path / "decide.gguf", 256, ["head"])).running():
        for example in refzoo.training_task(model).read(DECISIONS):
            assert (
                example.labelled.target[
                    llama.forward(example.tokens.ids, 0, example.tokens.option_rows)["head"].argmax()
                ]
                > 0.5
            )


def test_an_export_that_fails_loses_no_step(tiny, tmp_path):
    with pytest.raises(RefzooError, match="too large for F16"):
        refzoo.finetune(tiny("qwen3"), CHATS, tmp_path / "out.gguf", "full", epochs=1, lr=1e5, quant="f16")
    assert refzoo.finetune(tiny("qwen3"), CHATS, tmp_path / "out.gguf", "full", epochs=1, lr=1e5).resumed_at == 1
