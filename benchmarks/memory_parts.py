"""The parts that measure loading, and how time and memory grow with the work."""

import tempfile
from statistics import median

import gguf

import files
import refzoo
from memory import measure
from refzoo.loaders.containers.sources import open_source
from timing import interleaved, report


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
