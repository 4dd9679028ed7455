"""Guards against the two ways of changing a packed weight, each of which would otherwise do nothing."""

from collections.abc import Callable, Iterable, Mapping
from functools import cache

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils._pytree import tree_leaves, tree_map

from refzoo.ops.errors import require

READ_ONLY = "packed weights cannot be changed; load the model without packed, or use refzoo.patch"
NOT_TRAINABLE = (
    "packed weights cannot be trained, so this step would change only the norms and biases. Load the model without "
    "packed; or freeze it with module.requires_grad_(False), and then add adapters or unfreeze what is to learn"
)


class ReadOnly(Tensor):
    """A dense copy of a packed weight. A write to it, or to a view of it, raises."""

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., object],
        types: Iterable[type],
        args: Iterable[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        with torch._C.DisableTorchFunctionSubclass():
            copies = [value for value in tree_leaves((args, kwargs)) if isinstance(value, ReadOnly)]

            def condition() -> list[tuple[int, int, bool]]:
                return [(copy._version, copy.data_ptr(), copy.requires_grad) for copy in copies]

            def guarded(value: object) -> object:
                if isinstance(value, np.ndarray):
                    value.flags.writeable = False
                if isinstance(value, Tensor) and _memory_of(value) in map(_memory_of, copies):
                    return value.as_subclass(ReadOnly)
                return value

            before = condition()
            with torch.inference_mode(False):  # A tensor made in that mode would count no writes.
                result = tree_map(guarded, func(*args, **(kwargs or {})))
            require(condition() == before, READ_ONLY)
            return result


def _memory_of(tensor: Tensor) -> int | None:
    return tensor.untyped_storage().data_ptr() if tensor.layout == torch.strided else None


class StandIn(nn.Parameter):
    """An empty parameter in a packed weight's place. It follows `to(dtype)` and `requires_grad_` as that would."""


@cache
def guard_optimizers() -> None:
    """From now on, no optimizer takes a step while it expects to train a packed weight."""

    def check(optimizer: Optimizer, args: object, kwargs: object) -> None:
        weights = (weight for group in optimizer.param_groups for weight in group["params"])
        require(not any(isinstance(weight, StandIn) and weight.requires_grad for weight in weights), NOT_TRAINABLE)

    register_optimizer_step_pre_hook(check)
