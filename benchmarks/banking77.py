"""Trains a new decision head on SmolLM2 with the default settings, and measures the exported file.

The rows in banking77/ are four intents of BANKING77 (Casanueva, Temčinas, Gerz, Henderson and Vulić, PolyAI,
2020; CC BY 4.0), with the data set's own labels.
"""

import argparse
import tempfile
import time
from pathlib import Path

import refzoo

DATA = Path(__file__).with_suffix("")

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("methods", nargs="*", default=["head", "lora"])
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    for method in arguments.methods:
        with tempfile.TemporaryDirectory() as scratch:
            output = Path(scratch, "model.gguf")
            start = time.perf_counter()
            refzoo.finetune(
                "HuggingFaceTB/SmolLM2-135M-Instruct",
                DATA / "train.jsonl",
                output,
                method,
                "decision",
                seed=arguments.seed,
            )
            seconds = time.perf_counter() - start
            figures = refzoo.evaluate(output, DATA / "test.jsonl")
        print(f"{method}, seed {arguments.seed}: accuracy {figures.accuracy:.3f}, trained in {seconds:.0f} s")
