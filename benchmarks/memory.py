"""Time and peak memory of one job in a fresh process, so that nothing else is counted. Linux only.

A job is a generator. It yields once when it is ready, and then after each stage that is to be measured.
"""

import json
import re
import socket
import subprocess
import sys
import time
import wave
from contextlib import redirect_stdout, suppress
from pathlib import Path

import numpy as np


def status(field):
    return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def measure(job, *arguments):
    """Seconds, and the bytes by which the process's peak rose, for each stage of the job after its imports."""
    done = subprocess.run([sys.executable, __file__, job, *map(str, arguments)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


def measure_launched(processes, job, *arguments):
    """As `measure`, for each process of `accelerate launch`."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launcher = ["-m", "accelerate.commands.launch", "--multi_gpu", f"--num_processes={processes}"]
    command = [sys.executable, *launcher, f"--main_process_port={port}", __file__, job, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return [json.loads(stages) for stages in re.findall(r"\[\{.*?\}\]", done.stdout)]


def refzoo_load(path, form):
    """`form` is "packed" or a dtype."""
    from refzoo import load

    yield
    model = load(path, packed=True) if form == "packed" else load(path, dtype=form)
    yield
    model.generate([1, 2, 3], 4)
    yield


def transformers_load(path):
    import torch
    from transformers import AutoModelForCausalLM, Qwen3ForCausalLM  # noqa: F401

    yield
    AutoModelForCausalLM.from_pretrained(Path(path).parent, gguf_file=Path(path).name, dtype=torch.float32)
    yield


def llama_cpp_load(path):
    from llama_peer import LlamaCpp

    yield
    LlamaCpp(Path(path))
    yield


def lora_steps(side, path, dtype, tokens):
    """Loads the model and warms it up on a few tokens, and then takes one step on `tokens`."""
    from lora_steps import SIDES

    yield
    step = SIDES[side](path, dtype)
    step(token_ids(8))
    yield
    step(token_ids(tokens))
    yield


def full_training(path, output, form):
    """Two short steps, with a checkpoint, the export and its check. `form` is "sharded" or "whole"."""
    import accelerate  # noqa: F401

    from refzoo import finetune

    yield
    rows = [{"text": f"It is what you have, {number}."} for number in range(4)]
    finetune(path, rows, output, "full", epochs=1, batch_size=2, device="cpu", shard=form == "sharded")
    yield


# The jobs below run on a tiny model, whose own cost hides least of any overhead that grows.


def audio(minutes, scratch):
    import refzoo

    recording = Path(scratch, "input.wav")
    with wave.open(str(recording), "w") as file:
        file.setparams((1, 2, 16_000, 0, "NONE", ""))
        for minute in range(int(minutes)):
            file.writeframes(np.random.default_rng(minute).integers(-999, 999, 960_000, np.int16).tobytes())
    model = refzoo.load(refzoo.tiny("cohere_asr", Path(scratch, "speech.gguf")))
    model.transcribe(np.zeros(999), max_new_tokens=3)
    yield
    model.transcribe(recording, max_new_tokens=20)
    yield


def requests(count, scratch):
    import refzoo
    from refzoo.cli import main

    request = {"state": "It is what you have", "questions": {"q": {"type": "noul", "instructions": "Is it?"}}}
    lines = Path(scratch, "input.jsonl")
    lines.write_text((json.dumps(request) + "\n") * int(count))
    path = refzoo.tiny("decision2", Path(scratch, "decision.gguf"))
    refzoo.load(path)
    yield
    with suppress(SystemExit), Path(scratch, "output").open("w") as output, redirect_stdout(output):
        main(["decide", str(path), str(lines)])
    yield


def prompts(count, scratch):
    import refzoo

    model = refzoo.load(refzoo.tiny("qwen3", Path(scratch, "text.gguf")))
    model.generate("It", 3)
    yield
    model.generate([f"It is {number:05}" for number in range(int(count))], 16)
    yield


def activations(count, scratch):
    import refzoo

    model = refzoo.tiny_model("qwen3")
    model.activations(["It"], "model.norm")
    yield
    model.activations([f"It is {number:05}" for number in range(int(count))], "model.norm")
    yield


def text_rows(count, scratch):
    import pyarrow.parquet

    import refzoo

    rows = [{"prompt": f"It is {number:05}. " * 8, "completion": " And so it is."} for number in range(int(count))]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), Path(scratch, "rows.parquet"))
    yield from training(refzoo.tiny_model("qwen3"), rows[:8], Path(scratch, "rows.parquet"), scratch)


def speech_rows(count, scratch):
    import refzoo

    def rows(count):
        for number in range(count):
            yield {
                "audio": np.random.default_rng(number).normal(0, 0.1, 96_000),
                "sample_rate": 48_000,
                "text": "It",
                "language": "en",
            }

    yield from training(refzoo.tiny_model("cohere_asr"), list(rows(8)), rows(int(count)), scratch)


def training(model, warm_up, data, scratch):
    import refzoo

    output = Path(scratch, "trained.gguf")
    refzoo.finetune(model, warm_up, output, epochs=1)
    yield
    refzoo.finetune(model, data, output, epochs=1)
    yield


def token_ids(count):
    return np.random.default_rng(0).integers(0, 256, int(count)).tolist()


def logits(tokens, scratch):
    import refzoo
    from refzoo.tiny_models import tiny_model

    model = refzoo.load(tiny_model("qwen3", max_position_embeddings=16_384).save(Path(scratch, "long.gguf")))
    model.logits(token_ids(8))
    yield
    model.logits(token_ids(tokens))
    yield


def question(options, scratch):
    import refzoo

    model = refzoo.load(refzoo.tiny("decision2", Path(scratch, "decision.gguf")))

    def ask(count):
        criteria = {f"{number:03}": "it is" for number in range(count)}
        response = model.system_one("It is", {"q": {"type": "choice", "instructions": "What?", "criteria": criteria}})
        assert "choice" in response["answers"]["q"], response["answers"]

    ask(2)
    yield
    ask(int(options))
    yield


def golden(tokens, scratch):
    import refzoo

    model = refzoo.load(refzoo.tiny("qwen3", Path(scratch, "text.gguf")))
    refzoo.golden(model, Path(scratch, "short"), prompt=token_ids(8), patterns="lm_head")
    yield
    refzoo.golden(model, Path(scratch, f"golden-{tokens}"), prompt=token_ids(tokens), patterns="lm_head")
    yield


if __name__ == "__main__":
    job = globals()[sys.argv[1]]
    stages = job(*sys.argv[2:])
    next(stages)
    Path("/proc/self/clear_refs").write_text("5")  # This resets the peak.
    before = status("VmRSS")
    start = time.perf_counter()
    results = [
        {"seconds": time.perf_counter() - start, "bytes": status("VmHWM") - before, "before": before} for _ in stages
    ]
    print(json.dumps(results))
