"""A LoRA step in refzoo, and in transformers with peft. Each takes the ids of one row, and gives the loss.

Both adapt every linear layer of the blocks at rank 16, with float32 factors, gradient checkpointing and AdamW.
"""

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, Qwen3ForCausalLM  # noqa: F401

from refzoo import load, training_task
from refzoo.tasks.token_task import TokenExample, Tokens
from refzoo.training.methods import make_trainable
from refzoo.training.recipe import Recipe
from refzoo.watching import checkpointing

RECIPE = Recipe()


def stepped(loss, optimizer):
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss.item()


def ours(path, dtype):
    model = load(path, dtype=dtype)
    task = training_task(model)
    optimizer = torch.optim.AdamW(make_trainable(task, RECIPE, frozen=()).weights.values())
    model.module.train()

    def step(ids):
        batch = task.batch([TokenExample("a row", Tokens.of([], ids))])
        with checkpointing(model.module):
            return stepped(task.loss(model.module, batch), optimizer)

    return step


def theirs(path, dtype):
    base = AutoModelForCausalLM.from_pretrained(path, dtype=getattr(torch, dtype))
    base.gradient_checkpointing_enable({"use_reentrant": False})
    model = get_peft_model(base, LoraConfig(r=RECIPE.rank, lora_alpha=RECIPE.lora_alpha, target_modules="all-linear"))
    optimizer = torch.optim.AdamW(weight for weight in model.parameters() if weight.requires_grad)
    model.train()

    def step(ids):
        row = torch.tensor([ids])
        return stepped(model(row, labels=row, use_cache=False).loss, optimizer)

    return step


SIDES = {"refzoo": ours, "peft": theirs}
