"""Writes the files of release 280491e. With that release installed: python files_of_280491e.py FOLDER"""

import json
import os
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch

import refzoo

REQUEST = {
    "state": "It came broken.",
    "questions": {
        "team": {"type": "choice", "instructions": "Team?", "criteria": {"returns": None, "billing": None}},
        "urgency": {"type": "score", "instructions": "Urgent?", "criteria": ["No", "Soon", "Now"]},
    },
}
TEXTS = [{"text": text} for text in ("It is what you have.", "And this is the rest.", "Not at all.", "You can.")]
LABELLED = [{"text": row["text"], "label": label} for row, label in zip(TEXTS, "abab", strict=True)]
QUESTION = "Which team?"
PROMPT = "It is what"
CLIP = np.sin(np.arange(3200) ** 2 / 9000, dtype=np.float64).astype(np.float32)
SETTINGS = {"epochs": 2, "batch_size": 2, "lr": 0.01, "rank": 2}
HALF_WAY = 2  # steps
# Each output, with the arguments of the `finetune` that writes it.
RUNS = {
    "lora.gguf": {"model": "text.gguf", "data": TEXTS},
    "packed.gguf": {"model": "llama.gguf", "data": TEXTS, "packed": True},
    "head": {"model": "text.gguf", "data": LABELLED, "method": "head", "task": "decision", "question": QUESTION},
    "decision-lora.gguf": {"model": "decision.gguf", "data": LABELLED, "question": QUESTION},
}


def numbers(model):
    """Outputs that depend on all of a text or decision model's weights."""
    if model.task == "text":
        return model.logits(PROMPT)[-1, :16].tolist()
    answers = model.system_one(**REQUEST)["answers"].values()
    return [share for answer in answers for share in answer["probabilities"].values()]


def write_models():
    from refzoo.models import ConformerConfig, Qwen3Config
    from refzoo.ops import Llama3Scaling, RopeConfig, Yarn
    from refzoo.tiny_models import tiny_model

    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 4, "head_dim": 8}
    yarn = RopeConfig(yarn=Yarn(4.0, 64, attention_factor=0.9))
    llama3 = RopeConfig(llama3=Llama3Scaling(8.0, 100, 2.0, 3.0))
    backbone = Qwen3Config(**sizes, vocab_size=512, num_hidden_layers=1, num_key_value_heads=2)
    encoder = ConformerConfig(
        hidden_size=8, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2, subsampling_conv_channels=2
    )
    speech = {"hidden_size": 8, "intermediate_size": 16, "num_hidden_layers": 1, "encoder": encoder, "dither": 2e-5}
    tiny_model("qwen3", **sizes, rope=yarn).save("text.gguf", "q8_0")
    tiny_model("llama", **sizes, rope=llama3).save("llama.gguf", "q8_0")
    tiny_model("decision2", backbone=backbone, head_dim=8).save("decision.gguf", "q8_0")
    tiny_model("cohere_asr", **speech).save("speech.gguf")


def write_goldens():
    def moved(name):
        model = refzoo.load(name)
        model.source = f"/moved/{name}"  # A golden then looks for its model beside itself.
        return model

    blocks = ["model.layers.*", "head", "probabilities"]
    refzoo.golden(moved("text.gguf"), "text.safetensors", prompt=PROMPT, steps=1)
    refzoo.golden(moved("decision.gguf"), "decision.safetensors", request=REQUEST, patterns=blocks)
    refzoo.golden(moved("speech.gguf"), "speech.safetensors", audio=CLIP, steps=1)


def write_cut_off(output, arguments):
    updates = []
    update = torch.optim.AdamW.step

    def interrupted(optimizer, *rest):
        if len(updates) == HALF_WAY:
            raise KeyboardInterrupt
        updates.append(update(optimizer, *rest))

    torch.optim.AdamW.step = interrupted
    with suppress(KeyboardInterrupt):
        refzoo.finetune(output=output, **arguments, **SETTINGS)
    torch.optim.AdamW.step = update


def write_all():
    write_models()
    write_goldens()
    expected = {}
    for output, arguments in RUNS.items():
        refzoo.finetune(output=output, **arguments, **SETTINGS)
        expected[output] = numbers(refzoo.load(output))
        write_cut_off(output, arguments)
    for name in ("text.gguf", "llama.gguf", "decision.gguf"):
        expected[name] = numbers(refzoo.load(name))
    for path in (Path("lora.gguf"), Path("packed.gguf"), *Path().glob("*.log.jsonl")):
        path.unlink()
    Path("expected.json").write_text(json.dumps(expected) + "\n")


if __name__ == "__main__":
    os.chdir(sys.argv[1])
    write_all()
