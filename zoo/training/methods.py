"""Which weights are trained: a new head, LoRA adapters, or all."""

import copy
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from refzoo.loaders.edits import classes_in, foreign_code, is_exactly
from refzoo.loaders.weights import skeleton
from refzoo.models import Decision2, Decision2Config, DecisionHead, ModelModule
from refzoo.models.parts import blocks_of

from ..decision.answering import DecisionModel
from ..hooks import Patterns, callable_modules, overriding, select
from ..model import Model


def working_copy(model: Model) -> Any:
    """A model of its own, so that the caller's stays as it is. It shares the weights until `make_trainable`."""
    shared: dict[int, Any] = {id(buffer): buffer for buffer in model.module.buffers()}
    shared |= {id(weight): nn.Parameter(weight.data, requires_grad=False) for weight in model.module.parameters()}
    twin = copy.copy(model)
    twin.module, twin.metadata = copy.deepcopy(model.module, shared), dict(model.metadata)
    return twin


def with_new_head(model: Model) -> DecisionModel:
    """A language model's backbone under a new decision head."""
    backbone = replace(model.config, tie_word_embeddings=True)  # there is no output matrix any more
    config = Decision2Config(
        backbone=backbone, max_input_tokens=min(backbone.context, Decision2Config.max_input_tokens)
    )
    module = skeleton(config)
    assert isinstance(module, Decision2)
    module.model, module.head = model.module.model, DecisionHead(backbone.hidden_size, config.head_dim).to(model.device)
    decider = DecisionModel(module.eval(), model.tokenizer, model.metadata, model.source)
    decider.revision = model.revision
    decider.other_keys = model.other_keys
    return decider


def make_trainable(
    module: Any, method: str, frozen: tuple[str, ...], rank: int, targets: Patterns | None
) -> dict[str, nn.Parameter]:
    """Gives the parameters to train, by name. A decision head is always trained in full."""
    if method == "lora":
        from peft import LoraConfig, inject_adapter_in_model

        adapters = LoraConfig(r=rank, lora_alpha=2 * rank, target_modules=_lora_targets(module, targets))
        inject_adapter_in_model(adapters, module)
    kept = select(callable_modules(module), frozen) if frozen else []
    for name, weight in module.named_parameters():
        if name.startswith("head.") or (method == "full" and name.rpartition(".")[0] not in kept):
            weight.data = weight.data.clone()
            weight.requires_grad_()
    return {name: weight for name, weight in module.named_parameters() if weight.requires_grad}


def _lora_targets(module: ModelModule, targets: Patterns | None) -> list[str]:
    """The plain linear layers of the blocks. Merging an adapter into the weight is right for no other class."""
    inside = {
        path: part
        for block_path, block in blocks_of(module).items()
        for path, part in block.named_modules(prefix=block_path)
    }
    linear = [path for path, part in inside.items() if is_exactly(part, nn.Linear)]
    foreign = foreign_code(module, classes_in(skeleton(module.config)))
    passed_over = [
        f"{path} {what}"
        for path, what in foreign.items()
        if path in inside and any(weight.ndim > 1 for weight in inside[path].parameters(recurse=False))
    ]
    if passed_over:
        warnings.warn(f"LoRA reaches only plain linear layers, and {'; '.join(passed_over[:5])}", stacklevel=2)
    return select(linear, targets or "**")


def detach_adapters(module: nn.Module) -> dict[str, Callable[[], Tensor]]:
    """Takes the LoRA layers out. Gives, for each weight that had one, a function for what it adds."""
    layers: dict[str, Any] = {
        path: layer for path, layer in module.named_modules() if hasattr(layer, "get_delta_weight")
    }
    for path, layer in layers.items():
        module.set_submodule(path, layer.get_base_layer())
    return {
        f"{path}.weight": partial(torch.no_grad()(layer.get_delta_weight), "default") for path, layer in layers.items()
    }


@contextmanager
def checkpointing(module: nn.Module) -> Iterator[None]:
    """Each block's activations are computed again in the backward pass, instead of being kept."""
    with ExitStack() as stack:
        for block in blocks_of(module).values():
            stack.enter_context(overriding(block, "forward", partial(checkpoint, block.forward, use_reentrant=False)))
        yield
