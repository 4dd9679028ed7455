"""Reads and writes weights whose rows FSDP has spread over processes. Each function takes a plain tensor too."""

import sys
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, TypeGuard, TypeVar

import torch
from torch import Tensor, distributed, nn

from refzoo.ops.errors import RefzooError

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor

FSDP = "torch.distributed.fsdp"
Result = TypeVar("Result")
Gather = Callable[[Tensor], Tensor]


def is_sharded(tensor: object) -> TypeGuard["DTensor"]:
    """Importing that class takes a second, and there is no such tensor until something has."""
    kind = getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ())
    return isinstance(tensor, kind)


def are_joined() -> bool:
    """Whether this is one of several processes that work together."""
    return distributed.is_available() and distributed.is_initialized()


def is_first_process() -> bool:
    return not are_joined() or distributed.get_rank() == 0


@torch.no_grad()
def whole(tensor: Tensor) -> Tensor:
    """Every process must call this for a sharded tensor."""
    if not is_sharded(tensor):
        return tensor
    on_mesh: Any = tensor.to(tensor.device_mesh.device_type)  # Its rows may be kept on the CPU.
    return on_mesh.full_tensor()


@torch.no_grad()
def own_values(tensor: Tensor) -> Tensor:
    """This process's rows, in the tensor's own memory."""
    return tensor.to_local() if is_sharded(tensor) else tensor.data


def own_rows(tensor: Tensor) -> slice:
    if not is_sharded(tensor):
        return slice(None)
    count = -(-len(tensor) // tensor.device_mesh.size())
    start = count * tensor.device_mesh.get_local_rank()
    return slice(start, start + count)


def sharded_like(weight: Tensor, values: Tensor) -> Tensor:
    """The whole `values`, spread over the processes as `weight` is."""
    if not is_sharded(weight):
        return values
    spread = torch.empty_like(weight, dtype=values.dtype)
    own_values(spread).copy_(values[own_rows(weight)])
    return spread


def set_values(weight: nn.Parameter, values: Tensor) -> None:
    """A plain weight takes the memory of `values`. A sharded one keeps its own, which FSDP refers to."""
    if is_sharded(weight):
        own_values(weight).copy_(values[own_rows(weight)])
    else:
        weight.data = values


def by_first_process(tensors: Iterable[Tensor], job: Callable[[Gather], Result]) -> Result:
    """Runs `job`, with a function that makes one of `tensors` whole.

    If any is sharded, every process calls this. The first runs the job, and the others send the rows that it asks for.
    """
    sharded = list(filter(is_sharded, tensors))
    if not sharded:
        return job(whole)
    if not is_first_process():
        while isinstance(message := _from_first(), int):
            whole(sharded[message])
        if isinstance(message, RefzooError):
            raise message
        result: Result = message[0]
        return result
    numbers = {id(tensor): number for number, tensor in enumerate(sharded)}

    def gather(tensor: Tensor) -> Tensor:
        if is_sharded(tensor):
            _from_first(numbers[id(tensor)])
        return whole(tensor)

    try:
        result = job(gather)
    except Exception as error:
        _from_first(RefzooError(f"in the first process: {error}"))
        raise
    _from_first([result])
    return result


def _from_first(message: object = None) -> Any:
    box = [message]
    distributed.broadcast_object_list(box, src=0)
    return box[0]


def without_fsdp(module: nn.Module) -> nn.Module:
    """A view without the classes and hooks that `fully_shard` adds. It shares the weights, which stay sharded."""
    kind = type(module)
    is_unit = isinstance(module, getattr(sys.modules.get(FSDP), "FSDPModule", ()))
    if is_unit:
        module.reshard()  # type: ignore[operator]  # After a forward pass it may still hold gathered copies.
    children = {name: None if child is None else without_fsdp(child) for name, child in module._modules.items()}
    if not is_unit and children == module._modules:
        return module
    view: nn.Module = object.__new__(kind.__bases__[1] if is_unit else kind)
    vars(view).update(vars(module), _modules=children)
    for table in ("_forward_hooks", "_forward_pre_hooks"):
        hooks = vars(module)[table].items()
        vars(view)[table] = {key: hook for key, hook in hooks if not getattr(hook, "__module__", "").startswith(FSDP)}
    return view
