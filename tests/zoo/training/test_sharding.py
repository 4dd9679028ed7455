"""Two processes that shard the model reach the weights of one. They are launched only twice, for all the runs."""

import json
import shutil
import socket
import subprocess
import sys
from contextlib import chdir
from pathlib import Path

import pytest
import torch

import refzoo
import sharded_runs
from helpers import nmse
from refzoo import RefzooError
from sharded_runs import RUNS, TEXTS, train

pytestmark = pytest.mark.filterwarnings("ignore:the score bias", "ignore:no step did better")


def launch(stage):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    launcher = ["-m", "accelerate.commands.launch", "--multi_gpu", "--num_processes", "2", "--main_process_port", port]
    command = [sys.executable, *launcher, sharded_runs.__file__, stage]
    return subprocess.run(command, capture_output=True, text=True, timeout=500)


@pytest.fixture(scope="module")
def folder(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("sharding")
    with chdir(folder):
        refzoo.tiny_model("qwen3", tie_word_embeddings=True).save("tied")
        refzoo.tiny_model("qwen3_moe", num_experts=13).save("experts")
        refzoo.tiny("qwen3", "blocks.gguf", seed=1, quant="q8_0")
        shutil.copytree(tiny("qwen3_5"), "hybrid")
        shutil.copytree(tiny("decision2"), "decisions")
        killed = launch("kill")
        assert "SIGKILL" in killed.stderr, killed.stderr[-5000:]
        shutil.copytree("two", "alone")
        resumed = launch("resume")
        assert resumed.returncode == 0, resumed.stderr[-5000:]
    return folder


@pytest.fixture
def results(folder, monkeypatch):
    monkeypatch.chdir(folder)
    return [json.loads(Path(f"results-{rank}.json").read_text()) for rank in range(2)]


def update(path, base):
    """How far training has moved the weights, as one vector."""
    after, before = refzoo.load_state_dict(path), refzoo.load_state_dict(base)
    return torch.cat([(weight - before.get(name, 0)).flatten() for name, weight in after.items()])


def log_of(result):
    lines = map(json.loads, Path(result["log_file"]).read_text().splitlines())
    return [{name: value for name, value in line.items() if name != "start"} for line in lines]


@pytest.mark.oracle
@pytest.mark.parametrize("name", RUNS)
def test_two_processes_reach_the_weights_of_one(results, name):
    one, two = train(name, f"one/{name}"), results[0][name]
    rounding = 2**-8 if name == "bf16" else 1e-4
    for ours, theirs in zip(log_of(two), log_of(one), strict=True):
        assert ours == pytest.approx(theirs, rel=rounding)
    base = RUNS[name][0]
    assert update(one.output, base).any()
    assert nmse(update(two["output"], base), update(one.output, base)) < rounding**2 * 10
    assert two["export"]["largest_probability_change"] < 1e-5
    assert not list(Path("two").glob("*.checkpoint-*"))


@pytest.mark.oracle
def test_a_killed_run_resumes_in_two_processes_or_in_one(results):
    alone = train("killed", "alone/killed")
    assert (results[0]["killed"]["resumed_at"], alone.resumed_at) == (2, 2)
    assert nmse(update("two/killed", "tied"), update(alone.output, "tied")) < 1e-7


@pytest.mark.oracle
def test_a_module_that_the_user_sharded_saves_as_the_plain_one(results):
    model = refzoo.load("tied")
    assert Path("saved.gguf").read_bytes() == model.save("plain.gguf", "q8_0").read_bytes()
    assert Path("saved/model.safetensors").read_bytes() == Path("tied/model.safetensors").read_bytes()


@pytest.mark.oracle
def test_every_process_gets_a_refusal(results):
    for result in results:
        failed_save, second_training, factored = result["refusals"]
        assert "Adafactor cannot train sharded weights" in factored
        assert "a folder holds" in failed_save
        assert "sharded already" in second_training


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"method": "lora"}, "shard is for the method full"),
        ({"calibration_data": TEXTS}, "run calibrate on the export"),
        ({"packed": True}, "leave out packed"),
        ({}, "accelerate launch"),
    ],
)
def test_what_cannot_be_sharded_is_refused(tiny, tmp_path, options, cause):
    with pytest.raises(RefzooError, match=cause):
        refzoo.finetune(tiny("qwen3"), TEXTS, tmp_path / "out", **{"method": "full", "shard": True} | options)
