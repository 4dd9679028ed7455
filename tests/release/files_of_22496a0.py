"""Writes the files of release 22496a0. With that release installed: python files_of_22496a0.py /moved

That release writes the whole path of a base into its files, so the folder has a name that says nothing of a machine.
"""

import json
import os
import sys
from contextlib import suppress
from pathlib import Path
from unittest import mock

from files_of_280491e import CLIP, HALF_WAY, LABELLED, PROMPT, QUESTION, TEXTS
from files_of_280491e import numbers as text_or_decision_numbers

import refzoo

SETTINGS = {"epochs": 2, "batch_size": 2, "lr": 0.01, "rank": 2}
ADAPTER = {"adapter_only": True, "targets": ["q_proj", "v_proj"]}
CLIPS = [
    {"audio": (CLIP, 16000), "text": "It is.", "language": "en"},
    {"audio": (-CLIP, 16000), "text": "You can.", "language": "en"},
]
# Each output, with the arguments of the `finetune` that writes it.
EXPORTS = {
    "text-lora": {"model": "text.gguf", "data": TEXTS, **ADAPTER},
    "text-lora.gguf": {"model": "text.gguf", "data": TEXTS, **ADAPTER},
    "experts-lora": {"model": "experts.gguf", "data": TEXTS, "adapter_only": True},
    "experts-lora.gguf": {"model": "experts.gguf", "data": TEXTS, "adapter_only": True},
    "decision-lora": {"model": "text.gguf", "data": LABELLED, "task": "decision", "question": QUESTION, **ADAPTER},
    "classifier-lora": {"model": "text.gguf", "data": LABELLED, "task": "classification", **ADAPTER},
    "speech-lora": {"model": "speech.gguf", "data": CLIPS, **ADAPTER},
    "classifier.gguf": {"model": "text.gguf", "data": LABELLED, "task": "classification", "quant": "q8_0"},
}
VALIDATED = {"data": TEXTS, "eval_data": TEXTS[:2], "eval_every": 1, "targets": ["q_proj", "v_proj"]}
CASES = ("length-1", "length-2")


def numbers(model):
    """Outputs that depend on all of a model's weights."""
    if model.task == "classification":
        return model.logits([PROMPT])[0].tolist()
    if model.task == "speech":
        task = refzoo.training_task(model)
        return task.probabilities(task.read(CLIPS)[0]).log()[-1, :16].tolist()
    return text_or_decision_numbers(model)


def write_models():
    from refzoo.models import ConformerConfig
    from refzoo.tiny_models import tiny_model

    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 4, "head_dim": 8}
    experts = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    encoder = ConformerConfig(
        hidden_size=8, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2, subsampling_conv_channels=2
    )
    speech = {"hidden_size": 8, "intermediate_size": 16, "num_hidden_layers": 1, "encoder": encoder}
    tiny_model("qwen3", **sizes, num_hidden_layers=1).save("text.gguf", "q8_0")
    tiny_model("qwen3_moe", **sizes, **experts, num_hidden_layers=1).save("experts.gguf", "q8_0")
    tiny_model("cohere_asr", **speech).save("speech.gguf")


def write_goldens():
    refzoo.golden("experts.gguf", "experts.safetensors", prompt=PROMPT, steps=1)
    refzoo.golden("text.gguf", "step-ids.safetensors", prompt=PROMPT, step_ids=[7, 9])
    refzoo.golden("speech.gguf", "encoder-states.safetensors", encoder_states=CLIP[:24].reshape(3, 8), steps=1)


def write_suite():
    from refzoo.conformance.cases import cases_for
    from refzoo.conformance.models import SMALL_SIZES

    SMALL_SIZES.update(hidden_size=8, intermediate_size=12, num_hidden_layers=1, head_dim=4)

    def few_cases(config):
        plans = cases_for(config)
        of_ids = next(plan for plan in plans if plan.checks_ids)
        return [*(plan for plan in plans if plan.name in CASES), of_ids]

    with mock.patch("refzoo.conformance.writing.cases_for", few_cases):
        refzoo.suite("suite", "qwen3")


def write_cut_off():
    def interrupt(line):
        if line["step"] > HALF_WAY:
            raise KeyboardInterrupt

    with suppress(KeyboardInterrupt):
        refzoo.finetune("text.gguf", output="validated.gguf", callback=interrupt, **VALIDATED, **SETTINGS)


def write_all():
    write_models()
    write_goldens()
    write_suite()
    expected = {}
    for output, arguments in EXPORTS.items():
        refzoo.finetune(output=output, **arguments, **SETTINGS)
        expected[output] = numbers(refzoo.load(output))
    run = refzoo.finetune("text.gguf", output="validated.gguf", **VALIDATED, **SETTINGS)
    expected["validated.gguf"] = numbers(refzoo.load("validated.gguf"))
    expected["eval_losses"] = [line["eval_loss"] for line in run.validation]
    write_cut_off()
    for path in (Path("validated.gguf"), *Path().glob("*.log.jsonl")):
        path.unlink()
    Path("expected.json").write_text(json.dumps(expected) + "\n")


if __name__ == "__main__":
    os.chdir(sys.argv[1])
    write_all()
