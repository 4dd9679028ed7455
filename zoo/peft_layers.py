"""Saves a model into which peft has put its layers. The model itself stays as it is."""

from pathlib import Path
from typing import Any, NamedTuple, cast

import torch
from torch import nn

from refzoo.loaders.adapter_saving import checked_base, save_adapter
from refzoo.loaders.containers.sources import Source
from refzoo.loaders.lora import Factors, TrainedAdapter
from refzoo.loaders.origin import Origin
from refzoo.loaders.registry import architecture_of
from refzoo.loaders.saving import checked_shapes
from refzoo.loaders.tokenizers.tokenizer import Tokenizer
from refzoo.loaders.wrappers import unwrapped_tree
from refzoo.models import ModelModule
from refzoo.ops.errors import require

from .fast.stand_ins import view_with

MERGE_FIRST = (
    "refzoo saves only plain LoRA on linear layers; open peft's save_pretrained folder with refzoo.load, "
    "or, if it adapts no tied weight, call peft's merge_and_unload() first"
)


class Adapted(NamedTuple):
    base: nn.Module  # It shares the model's weights, and has none of peft's layers.
    factors: dict[str, Factors]  # those of the active adapters, by the layers' paths


def peft_layers(module: nn.Module) -> dict[str, Any]:
    """The layers that peft has put in place of others, by path. This does not import peft."""
    parts = module.named_modules(remove_duplicate=False)
    made_by_peft = {path: part for path, part in parts if type(part).__module__.startswith("peft.")}
    return {
        path: part for path, part in made_by_peft.items() if part._modules.keys() & {"base_layer", "original_module"}
    }


def split_adapters(module: nn.Module) -> Adapted:
    module = unwrapped_tree(module)
    stand_ins = {}
    factors = {}
    for path, layer in peft_layers(module).items():
        from peft.tuners.lora import Linear
        from peft.utils import ModulesToSaveWrapper

        kind = type(layer)
        require(kind in (Linear, ModulesToSaveWrapper), f"{path} is a {kind.__module__}.{kind.__name__}; {MERGE_FIRST}")
        active = [] if layer.disable_adapters else layer.active_adapters
        if kind is ModulesToSaveWrapper:
            copies = [layer.modules_to_save[name] for name in active if name in layer.modules_to_save]
            stand_ins[layer] = copies[0] if copies else layer.original_module
            continue
        stand_ins[layer] = layer.base_layer
        require(not (layer.merged and layer.disable_adapters), f"{path} is merged but disabled; call unmerge_adapter()")
        names = [name for name in active if name in layer.lora_A]
        if names and not layer.merged:
            factors[path] = _joined([_factors(path, layer, name) for name in names])
    return Adapted(view_with(module, stand_ins), factors)


def _factors(path: str, layer: Any, name: str) -> Factors:
    variant = type(layer.lora_variant.get(name)).__name__
    require(name not in layer.lora_variant, f"{path} has peft's {variant}; {MERGE_FIRST}")
    require(not layer.lora_bias[name], f"{path} has lora_bias; {MERGE_FIRST}")
    up = layer.lora_B[name].weight.detach().float()
    down = layer.lora_A[name].weight.detach().float()
    return Factors(up, down, layer.scaling[name])


def _joined(several: list[Factors]) -> Factors:
    """The sum of several adapters is one adapter, whose rank is the sum of theirs."""
    if len(several) == 1:
        return several[0]
    return Factors(torch.cat([one.up * one.scale for one in several], 1), torch.cat([one.down for one in several]), 1.0)


def save_as_adapter(
    adapted: Adapted, tokenizer: Tokenizer, metadata: dict[str, Any], path: Source, quant: str | None, origin: Origin
) -> Path:
    require(adapted.factors, "adapter_only needs an active LoRA from peft that is not merged, and the model has none")
    require(not origin.adapter, "the model was loaded from an adapter, which would be lost; leave out adapter_only")
    sizes = {(len(pair.down), pair.scale) for pair in adapted.factors.values()}
    cause = "the layers differ in rank or alpha (rank_pattern, alpha_pattern), and the adapter's file has one of each"
    require(len(sizes) == 1, f"{cause}; leave out adapter_only")
    rank, scale = sizes.pop()
    require(isinstance(adapted.base, ModelModule), "model.module is one of peft's wrappers; set it to the model inside")
    base = cast(ModelModule, adapted.base)
    checked_shapes(base)
    named, fingerprint = checked_base(base, origin, metadata["name"], architecture_of(base.config).task)
    adapter = TrainedAdapter(adapted.factors, rank, rank * scale, 0.0, named)
    return save_adapter(base, tokenizer, metadata, path, quant, adapter, fingerprint)
