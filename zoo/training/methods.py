"""Which weights are trained: a new head, LoRA adapters, or all."""

import copy
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from refzoo.loaders.weights import skeleton
from refzoo.models import Decision2Config, DecisionHead

from ..decision import DecisionModel
from ..hooks import Patterns, callable_modules, is_block, overriding, select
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
    module.model, module.head = model.module.model, DecisionHead(backbone.hidden_size, config.head_dim).to(model.device)
    return DecisionModel(module.eval(), model.tokenizer, model.metadata, model.source)


def make_trainable(
    module: Any, method: str, frozen: tuple[str, ...], rank: int, targets: Patterns | None
) -> dict[str, nn.Parameter]:
    """Gives the parameters to train, by name. A decision head is always trained in full."""
    if method == "lora":
        from peft import LoraConfig, inject_adapter_in_model

        modules = callable_modules(module)
        linear = [path for path in modules if isinstance(modules[path], nn.Linear) and ".layers." in path]
        adapters = LoraConfig(r=rank, lora_alpha=2 * rank, target_modules=select(linear, targets or "**"))
        inject_adapter_in_model(adapters, module)
    kept = select(callable_modules(module), frozen) if frozen else []
    for name, weight in module.named_parameters():
        if name.startswith("head.") or (method == "full" and name.rpartition(".")[0] not in kept):
            weight.data = weight.data.clone()
            weight.requires_grad_()
    return {name: weight for name, weight in module.named_parameters() if weight.requires_grad}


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
        for path, block in callable_modules(module).items():
            if is_block(path):
                stack.enter_context(
                    overriding(block, "forward", partial(checkpoint, block.forward, use_reentrant=False))
                )
        yield
