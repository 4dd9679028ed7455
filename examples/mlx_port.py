"""A port for the conformance suite, on mlx-lm. Copy it, and put your own runtime in its place.

refzoo check suite --format folder --run 'python examples/mlx_port.py {model} {input} {output}'
"""

import json
import sys
from pathlib import Path

import mlx.core as mx
import numpy as np
from mlx_lm import load
from mlx_lm.models.cache import make_prompt_cache


def main(folder: Path, input: Path, output: Path) -> None:
    model, tokenizer = load(str(folder))
    model.set_dtype(mx.float32)
    for number, request in enumerate(json.loads(input.read_bytes())["requests"]):
        prefix = f"request.{number}." if number else ""
        if "text" in request:
            np.save(output / f"{prefix}tokenized_ids.npy", tokenizer.encode(request["text"]))
        elif "messages" in request:
            ids = tokenizer.apply_chat_template(request["messages"], add_generation_prompt=True)
            np.save(output / f"{prefix}tokenized_ids.npy", ids)
        else:
            steps = {f"step.{n}.": [token] for n, token in enumerate(request["step_ids"])}
            cache = make_prompt_cache(model)
            for step, ids in ({"": request["prompt_ids"]} | steps).items():
                logits = model(mx.array([ids]), cache=cache)
                np.save(output / f"{prefix}{step}lm_head.npy", np.array(logits[0].astype(mx.float32)))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
