"""Runs the tests and the benchmark on a CUDA GPU, with no network, and writes one report.

It fails where there is no GPU, a test fails or a target is missed.
"""

import argparse
import gc
import os
import platform
import subprocess
import sys
import tempfile
import time
import traceback
from importlib import metadata
from pathlib import Path

import torch

ROOT = Path(__file__).parent.parent
TEST_SECONDS = 420
LINES_KEPT = 200  # of the tests' output
PACKAGES = ("refzoo", "torch", "triton", "transformers", "peft", "accelerate")


def machine():
    installed = {package.name.lower(): package.version for package in metadata.distributions()}
    gpus = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
    return [
        *(f"- {gpu.name}, sm_{gpu.major}{gpu.minor}, {gpu.total_memory / 1e9:.0f} GB" for gpu in gpus),
        f"- {platform.system()} on {platform.machine()}, Python {platform.python_version()}",
        f"- CUDA {torch.version.cuda}, cuDNN {torch.backends.cudnn.version()}",
        "- " + ", ".join(f"{name} {installed.get(name, 'absent')}" for name in PACKAGES),
    ]


def run_tests():
    """Whether all passed, and the end of their output."""
    workers = min(4, os.cpu_count() or 1)
    command = [sys.executable, "-m", "pytest", "-m", "gpu and not oracle", "-q", "--tb=short", "-n", str(workers)]
    variables = os.environ | {"OMP_NUM_THREADS": "1"}
    with tempfile.TemporaryFile("w+") as output:
        try:
            done = subprocess.run(command, cwd=ROOT, env=variables, stdout=output, stderr=output, timeout=TEST_SECONDS)
            passed, ending = done.returncode == 0, []
        except subprocess.TimeoutExpired:
            passed, ending = False, [f"Stopped after {TEST_SECONDS} s."]
        output.seek(0)
        return passed, output.read().splitlines()[-LINES_KEPT:] + ending


def run_benchmark(parts):
    """Whether all targets are met, and a table. A part that crashes leaves its traceback, and the others still run."""
    lines = ["| Work | Measured | Target | |", "|---|---|---|---|"]
    met = []
    crashes = []
    for part in parts:
        gc.collect()  # The last part's models leave the GPU.
        try:
            for row in part():
                met.append(row.is_met)
                lines.append(f"| {row.work} | {row.measured} | {row.target} | {'met' if row.is_met else 'MISSED'} |")
        except Exception:
            crashes += ["", "```", traceback.format_exc(), "```"]
    return all(met) and not crashes, lines + crashes


def report(path):
    from gpu_parts import Benchmark

    started = time.monotonic()
    tests_passed, output = run_tests()
    with tempfile.TemporaryDirectory() as scratch:
        benchmark = Benchmark(Path(scratch))
        targets_met, table = run_benchmark(benchmark.parts())
    verdict = "The tests passed." if tests_passed else "The tests FAILED."
    verdict += " All targets are met." if targets_met else " NOT all targets are met."
    lines = ["# refzoo on a GPU", "", f"{verdict} It took {time.monotonic() - started:.0f} s.", "", *machine()]
    lines += ["", "## Benchmark", "", *table, "", "## Tests", "", "```", *output, "```", ""]
    unfinished = path.with_name(f"{path.name}.tmp")
    # The report is to be sent, so it does not show the user's folders.
    text = "\n".join(lines).replace(str(ROOT), ".").replace(str(Path.home()), "~")
    unfinished.write_text(text, encoding="utf-8")
    unfinished.replace(path)
    print(*table, "", f"{verdict} The report is {path}.", sep="\n")
    return tests_passed and targets_met


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("report", nargs="?", type=Path, default=Path("gpu-report.md"))
    path = parser.parse_args().report
    if not torch.cuda.is_available():
        sys.exit(f"There is no GPU: PyTorch {torch.__version__} sees no CUDA device. `make simulated` needs none.")
    os.environ["HF_HUB_OFFLINE"] = "1"
    for name in ("REFZOO_SIMULATED_GPU", "TRITON_INTERPRET"):
        os.environ.pop(name, None)
    sys.exit(0 if report(path) else 1)
