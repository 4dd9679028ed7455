"""The runs of test_sharding.py. As a script, it is one of the processes that run them sharded."""

import json
import os
import signal
import sys
import warnings
from functools import partial
from pathlib import Path

import torch
from torch.distributed.fsdp import fully_shard

import refzoo
from training_data import CHATS, DECISIONS

TEXTS = [{"text": text} for text in ("It is what you have.", "Or on it", "Not by this, and not by that.", "So")]
LABELLED = [{"text": text, "label": label} for text, label in zip("abcd", ["up", "down"] * 2, strict=True)]
HELD_OUT = [{"text": "It is what you had."}]  # One process has no row to validate.


# With batches of 3, the processes have two parts and one, and then one part and none.
COMMON = {"method": "full", "max_steps": 2, "batch_size": 3, "accumulation": 2, "lr": 1e-3, "device": "cpu"}
# Unlike AdamW, SGD shows a gradient's scale, and does not magnify the rounding of a gradient near zero.
SGD = {"optimizer": partial(torch.optim.SGD, momentum=0.9), "lr": 0.05}
RUNS = {
    "killed": ("tied", TEXTS, {"max_steps": 4, "save_every": 1, "eval_data": HELD_OUT}),
    "experts": ("experts", TEXTS, {"gradient_checkpointing": True, "max_grad_norm": 100, **SGD}),
    "decisions": ("decisions", DECISIONS[:2], SGD),
    "classes": ("tied", LABELLED, {"task": "classification", **SGD}),
    "blocks.gguf": ("blocks.gguf", CHATS, {"quant": "q8_0", "teacher": "tied", **SGD}),
    "loss": ("hybrid", TEXTS[:2], {"loss": lambda module, batch: module(batch["ids"][:, :1]).square().mean(), **SGD}),
    "bf16": ("tied", TEXTS, {"mixed_precision": "bf16", "max_steps": 1, **SGD}),
}


def train(name, output, **more):
    base, rows, options = RUNS[name]
    return refzoo.finetune(base, rows, output, **COMMON | options | more)


def kill_at_step_3(line):
    if line["step"] == 3:
        os.kill(os.getpid(), signal.SIGKILL)


def save_a_users_sharded_module():
    model = refzoo.load("tied")
    for unit in (*model.module.model.layers, model.module):
        fully_shard(unit)
    with torch.no_grad():
        model.module(torch.tensor([[1, 2]]))  # This leaves the root's weights gathered.
    with warnings.catch_warnings(action="error"):
        model.save("saved")
        model.save("saved.gguf", "q8_0")
    return model


def refusal(function, *arguments, **options):
    try:
        function(*arguments, **options)
    except refzoo.RefzooError as error:
        return str(error)


if __name__ == "__main__":
    if sys.argv[1] == "kill":
        train("killed", "two/killed", shard=True, callback=kill_at_step_3)
    results = {name: train(name, f"two/{name}", shard=True) for name in RUNS}
    sharded = save_a_users_sharded_module()
    results["refusals"] = [
        refusal(sharded.save, "saved", "q8_0"),
        refusal(refzoo.finetune, sharded, TEXTS, "again", **COMMON),
        refusal(train, "classes", "factored", shard=True, optimizer=torch.optim.Adafactor),
    ]
    Path(f"results-{os.environ['RANK']}.json").write_text(json.dumps(results))
