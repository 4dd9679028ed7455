"""Builds a module on the meta device, checks a checkpoint's tensors against it, and fills it."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import is_dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from refzoo.ops.errors import RefzooError, require
from refzoo.ops.norms import at_least_float32

from .checkpoint import Checkpoint
from .progress import progress
from .registry import architecture_of
from .stored import Stored


class Plan(NamedTuple):
    module: Any  # on the meta device
    stored: dict[str, Stored]  # by our names; tied names share one entry


class _SkipInit(TorchFunctionMode):
    """Initialising meta tensors does nothing, but imports PyTorch's compiler, which takes a second."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return None if getattr(func, "__module__", None) == "torch.nn.init" else func(*args, **(kwargs or {}))


def skeleton(config: Any) -> Any:
    try:
        with torch.device("meta"), _SkipInit():
            return architecture_of(config).module(config).eval()
    except (RuntimeError, TypeError) as error:
        raise RefzooError(f"the sizes in its config are absurd ({str(error).splitlines()[0]})") from None


def plan(checkpoint: Checkpoint, compare_copies: bool = True, **changes: Any) -> Plan:
    """`changes` to the config may leave out a part of the model, whose tensors are then not needed.

    Without `compare_copies` no weight is read, and a head that may be tied is taken to be.
    """
    tensors, file_name = checkpoint.weights()
    tensors, config = dict(tensors), checkpoint.config
    _check_layer_count(config, len(tensors))
    if (tie := architecture_of(config).tied) and (config.tie_word_embeddings or checkpoint.ties_equal_copies):
        head, embedding = map(file_name, tie)
        if head in tensors and embedding in tensors:  # two copies: their values say whether they are still tied
            config = replace(
                config, tie_word_embeddings=not compare_copies or tensors[head].same_values(tensors[embedding])
            )
        if config.tie_word_embeddings and (either := tensors.get(embedding) or tensors.get(head)):
            tensors[head] = tensors[embedding] = either

    module = skeleton(config)
    known = {file_name(name) for name in module.state_dict()}
    module = skeleton(replace(config, **changes)) if changes else module
    wanted = {name: (file_name(name), like) for name, like in module.state_dict().items()}
    found = {name: tensors[theirs] for name, (theirs, _) in wanted.items() if theirs in tensors}
    faults = {
        # Batch counts are the only integers, and nothing reads them.
        "missing": [
            theirs for name, (theirs, like) in wanted.items() if name not in found and like.is_floating_point()
        ],
        "surplus": [name for name in tensors if name not in known],
        "misshapen": [
            f"{tensor.name} is {tensor.kind} {list(tensor.shape)}, not {list(wanted[name][1].shape)}"
            for name, tensor in found.items()
            if wanted[name][1].is_floating_point() and (tensor.shape != wanted[name][1].shape or not tensor.is_float)
        ],
    }
    report_faults("the tensors do not fit the config", faults)
    for tensor in found.values():
        tensor.check_readable()
    return Plan(module, found)


def report_faults(heading: str, faults: Mapping[str, list[str]]) -> None:
    lines = [
        f"\n  {kind} ({len(names)}): {'; '.join(names[:40])}{'; …' * (len(names) > 40)}"
        for kind, names in faults.items()
        if names
    ]
    require(not lines, f"{heading}:{''.join(lines)}")


def _check_layer_count(config: Any, tensors: int) -> None:
    """Building a skeleton takes time for each layer, so an absurd count must be refused first."""
    layers = _layer_count(config)
    require(layers <= max(tensors, 100), f"the config has {layers:,} layers, but there are only {tensors} tensors")


def _layer_count(config: Any) -> int:
    return getattr(config, "num_hidden_layers", 0) + sum(map(_layer_count, filter(is_dataclass, vars(config).values())))


def empty_slots(
    module: nn.Module, dtype: torch.dtype, prefix: str = ""
) -> Iterator[tuple[str, nn.Module, Tensor, torch.dtype]]:
    """Each tensor that is still on the meta device: its name, its owner, itself, and the dtype it is to have."""
    if getattr(module, "keeps_float32", False):
        dtype = at_least_float32(dtype)
    for name, like in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)):
        if like.is_meta:
            yield prefix + name, module, like, dtype if like.is_floating_point() else like.dtype
    for name, child in module.named_children():
        yield from empty_slots(child, dtype, f"{prefix}{name}.")


def dense_bytes(module: nn.Module, dtype: torch.dtype) -> int:
    return sum({id(like): like.numel() * kind.itemsize for _, _, like, kind in empty_slots(module, dtype)}.values())


def fill(module: nn.Module, stored: Mapping[str, Stored], dtype: torch.dtype, device: torch.device) -> None:
    """Reads every tensor that is still on the meta device. Tied ones stay one parameter."""
    done: dict[int, Tensor] = {}
    with progress("Loading", "bytes", total=dense_bytes(module, dtype)) as bar:
        for name, owner, like, kind in list(empty_slots(module, dtype)):
            if id(like) not in done:
                values = (
                    stored[name].read(kind, device)
                    if name in stored
                    else torch.zeros(like.shape, dtype=kind, device=device)
                )
                if kind == torch.float16 and stored[name].kind != "F16":
                    require(
                        not values.isinf().any(),
                        f"{stored[name].name} overflows float16; load it in bfloat16 or float32",
                    )
                done[id(like)] = nn.Parameter(values) if isinstance(like, nn.Parameter) else values
                bar.update(values.nbytes)
            setattr(owner, name.rpartition(".")[2], done[id(like)])
