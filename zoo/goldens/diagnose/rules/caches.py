"""An attention whose keys or values are other tensors, in all slots or in those that come from the cache."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from refzoo.goldens.diagnose.mistakes.mistake import Mistake
from refzoo.goldens.record.inputs import STEPS
from refzoo.ops import Attention

from .scene import NEIGHBOURS, Call, Forward, Scene, is_same

Content = Callable[[Call, Tensor, Tensor], tuple[Tensor, Tensor]]  # from the right keys and values to the port's
Slots = Callable[[Tensor, int], Tensor]  # from the slots and the prompt's length to those that are wrong
EVERY_SLOT: dict[str, Slots] = {"attention that reads {}": lambda slots, prompt: slots >= 0}
CACHED_SLOTS: dict[str, Slots] = {
    "a cache that holds {}": lambda slots, prompt: slots < slots[-1],
    "a cache that holds {}, in every slot": lambda slots, prompt: slots >= 0,
    "a cache that holds {}, in the prompt's slots": lambda slots, prompt: slots < prompt,
    "a cache that holds {}, in the steps' slots": lambda slots, prompt: slots >= prompt,
    "a cache that holds {}, in the earlier steps' slots": lambda slots, prompt: (slots >= prompt) & (slots < slots[-1]),
}
REARRANGED: dict[str, Content] = {
    "zeros for its keys and values": lambda call, k, v: (k * 0, v * 0),
    "zeros for its keys": lambda call, k, v: (k * 0, v),
    "zeros for its values": lambda call, k, v: (k, v * 0),
    "keys and values swapped": lambda call, k, v: (v, k) if k.shape == v.shape else (k, v),
    "each value one slot late": lambda call, k, v: (k, torch.cat((v[:, :1] * 0, v[:, :-1]), 1)),
    "each key one slot late": lambda call, k, v: (torch.cat((k[:, :1] * 0, k[:, :-1]), 1), v),
    "heads and positions transposed": lambda call, k, v: (_transposed(k), _transposed(v)),
    "the first key/value head for every head": lambda call, k, v: (k[:, :, :1].expand_as(k), v[:, :, :1].expand_as(v)),
}


def other_contents(scene: Scene) -> Iterator[Mistake]:
    in_steps = STEPS.number(scene.prefix) is not None
    for block in scene.examples():
        for role, module in scene.roles(block).items():
            if not isinstance(module, Attention) or not scene.arguments(block, role):
                continue
            for content_name, content in _contents(scene, block, role).items():
                for cause, slots in (CACHED_SLOTS if in_steps else EVERY_SLOT).items():
                    change = partial(_attend, content, slots)
                    yield scene.in_blocks(cause.format(content_name), {role: change}, in_steps)


def _contents(scene: Scene, block: str, role: str) -> dict[str, Content]:
    contents = dict(REARRANGED)
    q, *cached = (argument for argument in scene.arguments(block, role)[:3] if isinstance(argument, Tensor))
    parent, _, _ = role.rpartition(".")
    for index, part in enumerate(("keys", "values")):
        own = cached[index][:, -q.shape[1] :]
        for source, values in scene.earlier(block, role, own.numel()).items():
            if source.startswith(f"{parent}.") and not is_same(values, own):
                contents[f"{source} as its {part}"] = partial(_from_module, source, index)
    if keys := [source for source in scene.roles(block) if source == f"{parent}.k_rope"]:
        contents["keys that RoPE has rotated twice"] = partial(_rotated, keys[0], 0)
        contents["values that RoPE has rotated"] = partial(_rotated, keys[0], 1)
    for which in NEIGHBOURS:
        contents[f"the keys and values of {which}"] = partial(_from_layer, which, role)
    return contents


def _attend(
    content: Content, slots: Slots, call: Call, right: Forward, q: Tensor, k: Tensor, v: Tensor, *masks: Tensor | None
) -> Tensor:
    prompt = len(call.scene.run.inputs.passes()[""].ids)
    is_wrong = slots(torch.arange(k.shape[1], device=k.device), prompt)[:, None, None]
    other_k, other_v = content(call, k, v)
    return right(q, other_k.where(is_wrong, k), other_v.where(is_wrong, v), *masks)


def _transposed(cached: Tensor) -> Tensor:
    return cached.transpose(1, 2).reshape(cached.shape)


def _over_passes(parts: list[Tensor | None], like: Tensor) -> Tensor:
    """The passes' tensors, one after another, as a cache would hold them. It is `like` if they do not fill that."""
    known = [part.flatten() for part in parts if part is not None]
    # A decision's questions are passes too, but they share no cache.
    for chosen in (known, known[-1:]):
        if sum(part.numel() for part in chosen) == like.numel():
            return torch.cat(chosen).view(like.shape)
    return like


def _from_module(source: str, index: int, call: Call, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    parts = [call.output(source, prefix=prefix) for prefix in call.passes()]
    return (_over_passes(parts, k), v) if index == 0 else (k, _over_passes(parts, v))


def _rotated(source: str, index: int, call: Call, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    rotate = call.forward(source)
    rope = call.scene.run.rope
    if rotate is None or rope is None:
        return k, v
    rotation = rope.forward(torch.arange(k.shape[1], device=k.device)[None], k.dtype)
    return (rotate(k, rotation), v) if index == 0 else (k, rotate(v, rotation))


def _from_layer(which: str, role: str, call: Call, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    block = call.neighbour(which)
    others = call.arguments(role, block)[1:3] if block else ()
    fitting = [other.to(k) for other in others if isinstance(other, Tensor) and other.shape == k.shape == v.shape]
    return (fitting[0], fitting[1]) if len(fitting) == 2 else (k, v)
