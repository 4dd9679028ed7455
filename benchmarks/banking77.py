"""Trains a new head on SmolLM2 with the default settings, and measures the exported file.

The rows in banking77/ are four intents of BANKING77 (Casanueva, Temčinas, Gerz, Henderson and Vulić, PolyAI,
2020; CC BY 4.0), with the data set's own labels.
"""

import argparse
import json
import tempfile
import time
from pathlib import Path

import refzoo

DATA = Path(__file__).with_suffix("")


def rows(split: str, task: str) -> list[dict[str, object]]:
    """The files hold decision requests, of which a classifier takes the state and the label."""
    requests = [json.loads(line) for line in (DATA / f"{split}.jsonl").read_text().splitlines()]
    if task == "decision":
        return requests
    return [{"text": request["state"], "label": request["questions"]["intent"]["label"]} for request in requests]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("methods", nargs="*", default=["head", "lora"])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--task", choices=["decision", "classification"], default="decision")
    parser.add_argument("--shuffle-options", action="store_true")
    arguments = parser.parse_args()
    for method in arguments.methods:
        with tempfile.TemporaryDirectory() as scratch:
            output = Path(scratch, "model.gguf" if arguments.task == "decision" else "model")
            start = time.perf_counter()
            refzoo.finetune(
                "HuggingFaceTB/SmolLM2-135M-Instruct",
                rows("train", arguments.task),
                output,
                method,
                arguments.task,
                seed=arguments.seed,
                shuffle_options=arguments.shuffle_options,
            )
            seconds = time.perf_counter() - start
            figures = refzoo.evaluate(output, rows("test", arguments.task))
        flips = f", flip rate {figures.order_flip_rate:.3f}" if arguments.task == "decision" else ""
        print(f"{method}, seed {arguments.seed}: accuracy {figures.accuracy:.3f}{flips}, trained in {seconds:.0f} s")
