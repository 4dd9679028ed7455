"""Time and peak memory of one job in a fresh process, so that nothing else is counted. Linux only."""

import json
import re
import subprocess
import sys
import time
from pathlib import Path

import numpy as np


def status(field):
    return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def measure(job, *arguments):
    """Seconds, and the bytes by which the process's peak rose, for each stage of the job after its imports."""
    done = subprocess.run([sys.executable, __file__, job, *map(str, arguments)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


def refzoo_load(path, packed):
    from refzoo import load

    yield
    model = load(path, packed=packed == "True")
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
    from peers import LlamaCpp

    yield
    LlamaCpp(Path(path))
    yield


def workload(kind, size, scratch):
    """`size` units of work on a tiny model, whose own cost hides least of any overhead that grows."""
    import wave
    from contextlib import redirect_stdout, suppress

    import refzoo
    from refzoo.cli import main

    size, scratch = int(size), Path(scratch)
    path = refzoo.tiny({"audio": "cohere", "requests": "decision", "prompts": "qwen3"}[kind], scratch / f"{kind}.gguf")
    if kind == "audio":
        with wave.open(str(scratch / "input"), "w") as file:
            file.setparams((1, 2, 16_000, 0, "NONE", ""))
            for minute in range(size):
                file.writeframes(np.random.default_rng(minute).integers(-999, 999, 960_000, np.int16).tobytes())
    request = {"state": "It is what you have", "questions": {"q": {"type": "noul", "instructions": "Is it?"}}}
    if kind == "requests":
        (scratch / "input").write_text((json.dumps(request) + "\n") * size)
    model = refzoo.load(path)
    if kind != "requests":
        model.transcribe(np.zeros(999), max_new_tokens=3) if kind == "audio" else model.generate("It", 3)
    yield
    if kind == "audio":
        model.transcribe(scratch / "input", max_new_tokens=20)
    elif kind == "prompts":
        model.generate([f"It is {number:05}" for number in range(size)], 16)
    else:
        with suppress(SystemExit), (scratch / "output").open("w") as output, redirect_stdout(output):
            main(["decide", str(path), str(scratch / "input")])
    yield


if __name__ == "__main__":
    stages, results = globals()[sys.argv[1]](*sys.argv[2:]), []
    next(stages)
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before, start = status("VmRSS"), time.perf_counter()
    results = [{"seconds": time.perf_counter() - start, "bytes": status("VmHWM") - before} for _ in stages]
    print(json.dumps(results))
