"""A port for the conformance suite, on transformers. Copy it, and put your own runtime in its place.

refzoo check suite --format folder --run 'python examples/transformers_port.py {model} {input} {output}'
"""

import json
import sys
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache


def own_ids(folder: Path, request: dict) -> list[int]:
    tokenizer = AutoTokenizer.from_pretrained(folder)
    if "text" in request:
        return tokenizer.encode(request["text"])
    return tokenizer.apply_chat_template(request["messages"], add_generation_prompt=True, return_dict=False)


@torch.no_grad()
def main(folder: Path, input: Path, output: Path) -> None:
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    for number, request in enumerate(json.loads(input.read_bytes())["requests"]):
        prefix = f"request.{number}." if number else ""
        if "text" in request or "messages" in request:
            np.save(output / f"{prefix}tokenized_ids.npy", own_ids(folder, request))
            continue
        passes = {"": request["prompt_ids"]} | {f"step.{n}.": [token] for n, token in enumerate(request["step_ids"])}
        cache = DynamicCache(config=model.config)
        for step, ids in passes.items():
            logits = model(torch.tensor([ids]), cache=cache).logits
            np.save(output / f"{prefix}{step}lm_head.npy", logits[0].float().numpy())


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
