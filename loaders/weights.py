"""Builds a module on the meta device, checks a checkpoint's tensors against it, and fills it."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import is_dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from refzoo.models import ModelConfig, ModelModule, TiedConfig
from refzoo.models.parts import Float32Part
from refzoo.ops.errors import RefzooError, require
from refzoo.ops.norms import at_least_float32

from .checkpoint import Checkpoint, Weights
from .containers.stored import Stored, require_readable
from .device_map import DeviceMap
from .lora import LowRank
from .progress import progress
from .registry import architecture_of

FAULTS_LISTED = 40


class Plan(NamedTuple):
    module: ModelModule  # on the meta device
    stored: dict[str, Stored]  # by our names, with one entry for tied names
    skipped: Mapping[str, int]  # as in `Weights`
    updates: dict[str, LowRank]  # what an adapter adds to the weights of these names

    def merged(self) -> dict[str, Stored]:
        """`stored`, with each update added in float32 as its weight is read."""
        return self.stored | {
            name: replace(self.stored[name], convert=update.added_to) for name, update in self.updates.items()
        }


class Slot(NamedTuple):
    """A tensor that is still on the meta device."""

    name: str
    owner: nn.Module
    like: Tensor
    dtype: torch.dtype  # the one that it is to have


class _SkipInit(TorchFunctionMode):
    """Initialising meta tensors does nothing, but imports PyTorch's compiler, which takes a second."""

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: Iterable[type],
        args: Iterable[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        if getattr(func, "__module__", None) == "torch.nn.init":
            return None
        return func(*args, **(kwargs or {}))


def skeleton(config: ModelConfig) -> ModelModule:
    try:
        with torch.device("meta"), _SkipInit():
            return architecture_of(config).build(config).eval()
    except (RuntimeError, TypeError) as error:
        raise RefzooError(f"the sizes in its config are absurd ({str(error).splitlines()[0]})") from None


def plan(
    checkpoint: Checkpoint, compare_copies: bool = True, narrow: Callable[[ModelConfig], ModelConfig] | None = None
) -> Plan:
    """`narrow` may leave a part of the model out of the config. That part's tensors are then not needed.

    Without `compare_copies` no weight is read, and a head that may be tied is taken to be.
    """
    weights = checkpoint.weights()
    # Building a skeleton takes time for each layer, so an absurd count must be refused first.
    layers = _layer_count(checkpoint.config)
    count = len(weights.tensors)
    require(layers <= max(count, 100), f"the config has {layers:,} layers, but there are only {count} tensors")
    config, tensors = _settle_tie(checkpoint, weights, compare_copies)

    module = skeleton(config)
    known = {weights.row(name).name for name in module.state_dict()}
    updates = checkpoint.adapter.fit(module) if checkpoint.adapter else {}
    if narrow:
        module = skeleton(narrow(config))
    found = {}
    missing = []
    misshapen = []
    for name, like in module.state_dict().items():
        file_name, transform, _ = weights.row(name)
        tensor = tensors.get(file_name)
        shape = transform.shape_in_file(tuple(like.shape))
        if not like.is_floating_point():  # Batch counts are the only integers, and nothing reads them.
            if tensor:
                found[name] = tensor
        elif tensor is None:
            missing.append(file_name)
        elif tensor.shape != shape or not tensor.is_float:
            misshapen.append(f"{tensor.name} is {tensor.kind} {list(tensor.shape)}, not {list(shape)}")
        else:
            found[name] = transform.read(tensor, tuple(like.shape))
    surplus = [name for name in tensors if name not in known]
    report_faults("the tensors do not fit the config", {"missing": missing, "surplus": surplus, "misshapen": misshapen})
    require_readable([*found.values(), *(checkpoint.adapter.tensors if checkpoint.adapter else ())])
    return Plan(module, found, weights.skipped, {name: updates[name] for name in updates if name in found})


def _settle_tie(
    checkpoint: Checkpoint, weights: Weights, compare_copies: bool
) -> tuple[ModelConfig, dict[str, Stored]]:
    """The config, tied or not as the file's tensors are; and the tensors, with a tied one under both its names."""
    config = checkpoint.config
    tensors = dict(weights.tensors)
    tie = architecture_of(config).tie
    if not tie or not isinstance(config, TiedConfig):
        return config, tensors
    head = weights.row(tie.head).name
    embedding = weights.row(tie.embedding).name
    may_be_tied = config.tie_word_embeddings or checkpoint.ties_equal_copies
    if may_be_tied and head in tensors and embedding in tensors:
        # With two copies, their values say whether they are still tied.
        if compare_copies:
            require_readable(tensors.values())
        tied = not compare_copies or tensors[head].same_values(tensors[embedding])
        config = replace(config, tie_word_embeddings=tied)
    either = tensors.get(embedding) or tensors.get(head)
    if config.tie_word_embeddings and either:
        tensors[head] = tensors[embedding] = either
    return config, tensors


def report_faults(heading: str, faults: Mapping[str, list[str]]) -> None:
    lines = []
    for kind, names in faults.items():
        if names:
            shown = names if len(names) <= FAULTS_LISTED else [*names[:FAULTS_LISTED], "…"]
            lines.append(f"\n  {kind} ({len(names)}): {'; '.join(shown)}")
    require(not lines, f"{heading}:{''.join(lines)}")


def _layer_count(config: object) -> int:
    """Over a config and those inside it."""
    fields = vars(config)
    return fields.get("num_hidden_layers", 0) + sum(
        _layer_count(part) for part in fields.values() if is_dataclass(part)
    )


def empty_slots(module: nn.Module, dtype: torch.dtype, prefix: str = "") -> Iterator[Slot]:
    if isinstance(module, Float32Part):
        dtype = at_least_float32(dtype)
    for name, like in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)):
        if like.is_meta:
            yield Slot(prefix + name, module, like, dtype if like.is_floating_point() else like.dtype)
    for name, child in module.named_children():
        yield from empty_slots(child, dtype, f"{prefix}{name}.")


def dense_sizes(module: nn.Module, dtype: torch.dtype) -> dict[str, int]:
    """The bytes of each tensor that is still on the meta device. A tied one counts under its first name."""
    firsts: dict[int, Slot] = {}
    for slot in empty_slots(module, dtype):
        firsts.setdefault(id(slot.like), slot)
    return {slot.name: slot.like.numel() * slot.dtype.itemsize for slot in firsts.values()}


def dense_bytes(module: nn.Module, dtype: torch.dtype) -> int:
    return sum(dense_sizes(module, dtype).values())


def fill(module: nn.Module, stored: Mapping[str, Stored], dtype: torch.dtype, devices: DeviceMap) -> None:
    """Reads every tensor that is still on the meta device. Tied ones stay one parameter."""
    done: dict[int, Tensor] = {}
    with progress("Loading", "bytes", total=dense_bytes(module, dtype)) as bar:
        for slot in list(empty_slots(module, dtype)):
            if id(slot.like) not in done:
                values = _read(slot, stored.get(slot.name), devices.of(slot.name))
                done[id(slot.like)] = nn.Parameter(values) if isinstance(slot.like, nn.Parameter) else values
                bar.update(values.nbytes)
            setattr(slot.owner, slot.name.rpartition(".")[2], done[id(slot.like)])


def _read(slot: Slot, stored: Stored | None, device: torch.device) -> Tensor:
    if stored is None:  # `plan` lets only a batch count be absent.
        return torch.zeros(slot.like.shape, dtype=slot.dtype, device=device)
    values = stored.read(slot.dtype, device)
    if slot.dtype == torch.float16 and stored.kind != "F16":
        require(not values.isinf().any(), f"{stored.name} overflows float16; load it in bfloat16 or float32")
    return values
