"""A module that reads another tensor than its own input."""

import re
from collections import defaultdict
from collections.abc import Iterator
from functools import partial

from torch import Tensor, nn

from refzoo.goldens.diagnose.mistakes.mistake import Mistake, Site
from refzoo.goldens.record.keys import split_key

from .scene import Call, Change, Forward, Scene, first_tensor, is_leaf, is_same


def other_inputs(scene: Scene) -> Iterator[Mistake]:
    """Any tensor of the right size that the block has by then."""
    for block in scene.examples():
        for role, module in scene.roles(block).items():
            x = first_tensor(scene.arguments(block, role))
            if x is None or isinstance(module, nn.Identity):
                continue
            for source, values in scene.earlier(block, role, x.numel()).items():
                if not is_same(values, x):
                    yield scene.in_blocks(f"{role} reading {source} as its input", {role: partial(_reading, source)})


def other_streams(scene: Scene) -> Iterator[Mistake]:
    """A block, a final norm or a head that reads an earlier residual stream, and so skips the layers between."""
    inside = tuple(f"{block}." for block in scene.run.blocks)
    for path in scene.suspects:
        x = first_tensor(scene.recording.inputs.get(scene.prefix + path, ()))
        if x is None or path.startswith(inside):
            continue
        for key in scene.recording.keys_before(scene.prefix + path)[::-1]:
            _, source = split_key(key)
            values = scene.recording.outputs[key]
            if not source.startswith(inside) and values.shape == x.shape and not is_same(values, x):
                wrong = partial(_reading_stream, scene, source)
                yield Mistake(f"{path} reading {source} as its input", nn.Module, wrong, paths=f"^{re.escape(path)}$")


def swapped_steps(scene: Scene) -> Iterator[Mistake]:
    """Two modules that each keep a tensor's shape, in the other order. All pairs of one kind are tried together too."""
    for block in scene.examples():
        by_kind: dict[tuple[type, type], list[tuple[str, str]]] = defaultdict(list)
        roles = scene.roles(block)
        steps = [role for role, module in roles.items() if _keeps_the_shape(scene, block, role, module)]
        for first in steps:
            for second in steps:
                if first != second and _feeds(scene, block, first, second):
                    by_kind[type(roles[first]), type(roles[second])].append((first, second))
        for pairs in by_kind.values():
            for chosen in (*([pair] for pair in pairs), pairs):
                changes: dict[str, Change] = {}
                for first, second in chosen:
                    changes |= {first: partial(_after, second), second: _skipped}
                order = ", and ".join(f"{first} after {second}" for first, second in chosen)
                yield scene.in_blocks(f"two steps in swapped order: {order}", changes)


def repeated_steps(scene: Scene) -> Iterator[Mistake]:
    """A module that keeps a tensor's shape, applied twice."""
    for block in scene.examples():
        for role, module in scene.roles(block).items():
            if _keeps_the_shape(scene, block, role, module):
                yield scene.in_blocks(f"{role} applied twice", {role: _twice})
    for path in scene.suspects:
        parent, _, name = path.rpartition(".")
        is_outside = not path.startswith(tuple(scene.run.blocks)) and parent and path in scene.modules
        if is_outside and _keeps_the_shape(scene, parent, name, scene.modules[path]):
            yield Mistake(f"{path} applied twice", nn.Module, _site_twice, paths=f"^{re.escape(path)}$")


def _twice(call: Call, right: Forward, x: Tensor, *rest: object) -> Tensor:
    return right(right(x, *rest), *rest)


def _site_twice(site: Site[nn.Module, None], x: Tensor, *rest: object) -> Tensor:
    return site.right(site.right(x, *rest), *rest)


def _keeps_the_shape(scene: Scene, block: str, role: str, module: nn.Module) -> bool:
    x = first_tensor(scene.arguments(block, role))
    y = scene.output(block, role)
    is_step = is_leaf(module) and not isinstance(module, nn.Identity | nn.Linear)
    return is_step and x is not None and y is not None and x.shape == y.shape


def _feeds(scene: Scene, block: str, first: str, second: str) -> bool:
    output = scene.output(block, first)
    x = first_tensor(scene.arguments(block, second))
    return output is not None and x is not None and output.shape == x.shape and is_same(output, x)


def _reading(source: str, call: Call, right: Forward, x: Tensor, *rest: object) -> Tensor:
    other = call.output(source)
    return right(x if other is None or other.numel() != x.numel() else other.reshape(x.shape), *rest)


def _reading_stream(scene: Scene, source: str, site: Site[nn.Module, None], x: Tensor, *rest: object) -> Tensor:
    other = scene.recording.outputs.get(scene.run.prefix + source, x)
    return site.right(other.to(x.device) if other.shape == x.shape else x, *rest)


def _after(second: str, call: Call, right: Forward, x: Tensor, *rest: object) -> Tensor:
    earlier = call.forward(second)
    arguments = call.arguments(second)
    return right(earlier(x, *arguments[1:]) if earlier and arguments else x, *rest)


def _skipped(call: Call, right: Forward, x: Tensor, *rest: object) -> Tensor:
    return x
