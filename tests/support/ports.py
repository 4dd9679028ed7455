"""transformers as a port: it runs a golden's inputs, and its tensors are collected under the golden's names."""

import json

import torch
from safetensors import safe_open
from transformers import CohereAsrFeatureExtractor


def about(golden):
    with safe_open(golden, "pt") as file:
        return json.loads(file.metadata()["refzoo"])


@torch.no_grad()
def run_transformers(model, golden, tokens=None, features=None, masks=True):
    metadata, tensors, prefix = about(golden), {}, ""
    inputs = metadata["inputs"]

    def keep(path, output):
        if path.endswith("mlp.gate"):  # A router gives all three.
            keep(path.replace("gate", "chosen_weights"), output[1])
            keep(path.replace("gate", "chosen"), output[2])
        output = output if isinstance(output, torch.Tensor) else output[0]
        if prefix + path in metadata["order"]:
            tensors[prefix + path] = (output[0] if output.ndim > 2 else output).clone()

    hooks = [
        module.register_forward_hook(lambda _, __, output, path=path: keep(path, output))
        for path, module in model.named_modules()
    ]
    ids, bound, name = inputs["prompt_ids"], {}, "input_ids"
    if metadata["task"] == "speech":
        with safe_open(golden, "np") as file:
            samples = file.get_tensor("input.samples")
        extracted = CohereAsrFeatureExtractor()([samples], sampling_rate=16000, return_tensors="pt")
        mel = extracted["input_features"] if features is None else features(torch.from_numpy(samples))[None]
        tensors["front_end"], name = mel[0], "decoder_input_ids"
        mask = extracted["attention_mask"] if masks else None
        bound = {"encoder_outputs": model.model.encoder(mel.to(model.dtype), attention_mask=mask)}
    cache = None
    for step in range(inputs["steps"] + 1):
        prefix = f"step.{step - 1}." if step else ""
        cache = model(**{name: torch.tensor([ids])}, cache=cache, use_cache=True, **bound).past_key_values
        ids = [(tokens or inputs["token_ids"])[step]]
    for hook in hooks:
        hook.remove()
    return tensors
