"""The parts that measure loading and LoRA, and how time and memory grow with the work."""

import tempfile
from operator import itemgetter
from statistics import median

import gguf

import files
import refzoo
from memory import measure, measure_launched
from refzoo.loaders.containers.sources import open_source
from timing import interleaved, report

LORA_TOKENS = 1024
SHARDED = {  # 110 million parameters
    "vocab_size": 32_000,
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_hidden_layers": 9,
    "num_attention_heads": 12,
    "num_key_value_heads": 12,
    "head_dim": 64,
    "tie_word_embeddings": True,
}


def load():
    path = files.qwen("Q4_K_M")
    jobs = {
        "dense": ("refzoo_load", "float32"),
        "packed": ("refzoo_load", "packed"),
        "transformers": ("transformers_load",),
        "llama.cpp": ("llama_cpp_load",),
    }
    rounds = [{name: measure(job, path, *more) for name, (job, *more) in jobs.items()} for _ in range(2)]
    seconds = {name: [results[name][0]["seconds"] for results in rounds] for name in jobs}
    report("Load Q4_K_M", seconds, "dense", "transformers")
    report("Load Q4_K_M", seconds, "packed", "llama.cpp")
    headers = interleaved(
        {"refzoo": lambda: open_source(path), "GGUFReader": lambda: gguf.GGUFReader(path)}, 2, warm_up=False
    )
    report("Read its header", headers, "refzoo", "GGUFReader")

    print("\n| Peak memory added | By the load | With a first generation | Of |\n|---|---|---|---|")
    for name, stages in rounds[-1].items():
        if name in ("dense", "transformers"):
            report_peaks(f"{name}, Q4_K_M", stages, "the float32 weights", refzoo.inspect(path).memory["float32"])
        else:
            report_peaks(f"{name}, Q4_K_M", stages, "the file", path.stat().st_size)
    other = files.qwen("Q8_0")
    report_peaks("packed, Q8_0", measure("refzoo_load", other, "packed"), "the file", other.stat().st_size)
    for name, source in {"Q4_K_M": path, "a BF16 folder": files.qwen()}.items():
        weights = refzoo.inspect(source).memory["bfloat16"]
        report_peaks(f"dense bfloat16, {name}", measure("refzoo_load", source, "bfloat16"), "the weights", weights)


def report_peaks(name, stages, base, base_bytes):
    loading, *generating = [
        f"{stage['bytes'] / 1e6:,.0f} MB, {stage['bytes'] / base_bytes:.2f} times" for stage in stages
    ]
    print(f"| {name} | {loading} | {''.join(generating)} | {base} |")


def lora_step(side, dtype):
    """The seconds of one step, and the peak memory that the load and the step add."""
    warm, stepped = measure("lora_steps", side, files.qwen(), dtype, LORA_TOKENS)
    return stepped["seconds"] - warm["seconds"], stepped["bytes"]


def lora_memory():
    ours, theirs = (lora_step(side, "bfloat16")[1] for side in ("refzoo", "peft"))
    figures = f"refzoo {ours / 1e6:,.0f} MB | peft {theirs / 1e6:,.0f} MB | {ours / theirs:.2f} of peft's"
    print(f"| LoRA on bfloat16, {LORA_TOKENS:,} tokens, peak memory added | {figures} |  |", flush=True)


def lora_speed():
    seconds = {"refzoo": [], "peft": []}
    for side in ("refzoo", "peft", "peft", "refzoo"):  # A machine that slows down then slows both alike.
        seconds[side].append(lora_step(side, "float32")[0])
    report(f"LoRA step in float32, {LORA_TOKENS:,} tokens", seconds, "refzoo", "peft")


def sharding():
    """The whole peak of each process, with Python and PyTorch, and then the part of it that training adds."""
    with tempfile.TemporaryDirectory() as scratch:
        path = refzoo.tiny_model("qwen3", **SHARDED).save(f"{scratch}/base", "bf16")
        (one,) = measure("full_training", path, f"{scratch}/one", "whole")
        launched = measure_launched(2, "full_training", path, f"{scratch}/two", "sharded")
    two = [stage for (stage,) in launched]
    for name, peak in {"peak memory": lambda own: own["before"] + own["bytes"], "added": itemgetter("bytes")}.items():
        ours = " and ".join(f"{peak(own) / 1e6:,.0f}" for own in two)
        ratio = max(map(peak, two)) / peak(one)
        figures = f"two shards {ours} MB | one process {peak(one) / 1e6:,.0f} MB | {ratio:.2f} of one process's"
        print(f"| Full training of 110M parameters, {name} | {figures} |  |", flush=True)


def scaling():
    print("\n| Ten times the work, on a tiny model | Time | Peak memory added |\n|---|---|---|")
    for kind, size, unit in (
        ("audio", 30, "minutes of audio"),
        ("requests", 300, "requests"),
        ("prompts", 300, "prompts"),
        ("activations", 500, "inputs to `activations`"),
        ("text_rows", 100, "rows of Parquet, trained on"),
        ("speech_rows", 24, "clips as arrays, trained on"),
    ):
        with tempfile.TemporaryDirectory() as scratch:
            rounds = [[measure(kind, count, scratch)[0] for count in (size, 10 * size)] for _ in range(3)]
        ratio = median(large["seconds"] / small["seconds"] for small, large in rounds)
        peaks = (median(run["bytes"] for run in runs) / 1e6 for runs in zip(*rounds, strict=True))
        memory = ", then ".join(f"{peak:.0f} MB" for peak in peaks)
        print(f"| {size} to {10 * size:,} {unit} | {ratio:.1f} times | {memory} |")
