"""What a rule can see of a failure, and how it plants a mistake in a block.

A role is a module's path within its block, such as "mlp.up_proj". A mistake that is stated in roles fits every block.
"""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from refzoo.goldens.diagnose.mistakes.mistake import Mistake, Site
from refzoo.goldens.diagnose.recording import Recording
from refzoo.goldens.record.keys import is_choices, split_key
from refzoo.goldens.record.runs import Run
from refzoo.watching import overriding

WHOLE = ""  # the role of the block itself
INPUT = "the block's input"  # This is used as a role, for the residual stream that a block gets.
Forward = Callable[..., Tensor]
# Each takes a block's place in its stack, and the number of blocks, to the place of another.
NEIGHBOURS: dict[str, Callable[[int, int], int]] = {
    "the previous layer": lambda place, count: place - 1,
    "the next layer": lambda place, count: place + 1,
    "the first layer": lambda place, count: 0,
    "the last layer": lambda place, count: count - 1,
}


def path_of(block: str, role: str) -> str:
    return f"{block}.{role}" if role else block


def stack_of(run: Run, block: str) -> list[str]:
    stack, _, _ = block.rpartition(".")
    return [path for path in run.blocks if path.rpartition(".")[0] == stack]


def neighbour(run: Run, block: str, which: str) -> str | None:
    stack = stack_of(run, block)
    place = NEIGHBOURS[which](stack.index(block), len(stack))
    return stack[place] if 0 <= place < len(stack) and stack[place] != block else None


@dataclass(frozen=True)
class Scene:
    run: Run
    recording: Recording
    modules: Mapping[str, nn.Module]  # those with a key, by path
    key: str  # the failure's
    blocks: Sequence[str]  # the suspected ones
    suspects: Collection[str]
    wrong_keys: Collection[str]

    @property
    def prefix(self) -> str:
        return split_key(self.key)[0]

    def examples(self) -> list[str]:
        """One suspected block of each kind."""
        return list({tuple(self.roles(block)): block for block in reversed(self.blocks)}.values())

    def roles(self, block: str) -> dict[str, nn.Module]:
        """A router's choices are left out, since they are no values to mix up."""
        inside = f"{block}."
        paths = {path: module for path, module in self.modules.items() if path.startswith(inside)}
        return {path.removeprefix(inside): module for path, module in paths.items() if not is_choices(path)}

    def arguments(self, block: str, role: str) -> tuple[object, ...]:
        return self.recording.inputs.get(self.prefix + path_of(block, role), ())

    def output(self, block: str, role: str) -> Tensor | None:
        if role == INPUT:
            return first_tensor(self.arguments(block, WHOLE))
        return self.recording.outputs.get(self.prefix + path_of(block, role))

    def earlier(self, block: str, role: str, size: int) -> dict[str, Tensor]:
        """The tensors of that `size` which a block has before a module. Of equal ones, only the last is listed."""
        inside = f"{self.prefix}{block}."
        keys = list(self.recording.own_outputs) if role == WHOLE else self.recording.keys_before(inside + role)
        found: dict[str, Tensor] = {}
        for other in (INPUT, *(key.removeprefix(inside) for key in keys if key.startswith(inside))):
            values = self.output(block, other)
            if values is not None and values.numel() == size and values.is_floating_point():
                found = {name: kept for name, kept in found.items() if not is_same(kept, values)} | {other: values}
        return found

    def in_blocks(self, cause: str, changes: Mapping[str, "Change"], in_steps: bool = False) -> Mistake:
        """The mistake of a block whose modules in those roles compute so."""

        def fits(run: Run, block: nn.Module) -> bool:
            return changes.keys() <= {role for role, _ in block.named_modules()}

        def wrong(site: Site[nn.Module, None], x: Tensor, *arguments: object) -> Tensor:
            modules = {role: site.module.get_submodule(role) for role in changes if role != WHOLE}
            rights = {role: module.forward for role, module in modules.items()}
            call = Call(self, site.path, x, rights)
            with ExitStack() as stack:
                for role, module in modules.items():
                    stack.enter_context(overriding(module, "forward", partial(changes[role], call, rights[role])))
                return (
                    changes[WHOLE](call, site.right, x, *arguments) if WHOLE in changes else site.right(x, *arguments)
                )

        suspected = [block for block in self.blocks if any(path_of(block, role) in self.suspects for role in changes)]
        blocks = "|".join(map(re.escape, suspected))
        return Mistake(cause, nn.Module, wrong, paths=f"^({blocks})$", only_if=fits, in_steps=in_steps)


@dataclass(frozen=True)
class Call:
    """One call of a block that makes a mistake."""

    scene: Scene
    block: str
    x: Tensor
    rights: Mapping[str, Forward]  # what the changed modules did before

    def forward(self, role: str, block: str | None = None) -> Forward | None:
        """A module's correct forward, in this block or another. It runs no hook."""
        if block is None and role in self.rights:
            return self.rights[role]
        module = self.scene.modules.get(path_of(block or self.block, role))
        return None if module is None else module.forward

    def neighbour(self, which: str) -> str | None:
        return neighbour(self.scene.run, self.block, which)

    def output(self, role: str, block: str | None = None, prefix: str | None = None) -> Tensor | None:
        """Of this block in this pass, unless another is named. It is on this block's device."""
        if role == INPUT and block is None and prefix is None:
            return self.x
        start = self.scene.run.prefix if prefix is None else prefix
        if role == INPUT:
            found = first_tensor(self.scene.recording.inputs.get(start + (block or self.block), ()))
        else:
            found = self.scene.recording.outputs.get(start + path_of(block or self.block, role))
        return None if found is None else found.to(self.x.device)

    def arguments(self, role: str, block: str | None = None) -> tuple[object, ...]:
        return self.scene.recording.inputs.get(self.scene.run.prefix + path_of(block or self.block, role), ())

    def passes(self) -> list[str]:
        """The prefixes up to this pass's."""
        prefixes = list(self.scene.run.inputs.passes())
        return prefixes[: prefixes.index(self.scene.run.prefix) + 1]


Change = Callable[..., Tensor]  # It takes a `Call`, the module's right forward, and then that one's arguments.


def first_tensor(arguments: Sequence[object]) -> Tensor | None:
    first = arguments[0] if arguments else None
    return first if isinstance(first, Tensor) and first.is_floating_point() else None


def is_same(first: Tensor, second: Tensor) -> bool:
    return torch.equal(first.flatten().cpu(), second.flatten().cpu())


def is_leaf(module: nn.Module) -> bool:
    return next(module.children(), None) is None
