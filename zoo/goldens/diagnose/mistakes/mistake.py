"""What a mistake is: a function that stands in for one method of one kind of module."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, TypeVar

from torch import Tensor, nn

from refzoo.goldens.record.inputs import STEPS
from refzoo.goldens.record.runs import Run
from refzoo.ops import Rope
from refzoo.patterns import callable_modules
from refzoo.watching import overriding

Setting = float | str | None  # which variant of a mistake is made
Attribute = Tensor | nn.Module | float | None
Module = TypeVar("Module", bound=nn.Module, covariant=True)
Value = TypeVar("Value", bound=Setting, covariant=True)


@dataclass(frozen=True)
class Site(Generic[Module, Value]):
    """Where a mistake is being made."""

    module: Module
    right: Callable[..., Tensor]  # the method that is being replaced
    value: Value
    run: Run
    path: str

    @property
    def rope(self) -> Rope:
        """The model's own, for a mistake that sets `needs_rope`."""
        assert self.run.rope is not None
        return self.run.rope


@dataclass(frozen=True, eq=False)
class Mistake:
    cause: str  # This is formatted with the value.
    kinds: type[nn.Module] | tuple[type[nn.Module], ...]
    wrong: Callable[..., object]  # It takes a `Site`, and then the method's arguments.
    values: Sequence[Setting] = (None,)
    fitted: bool = False  # The value is any positive number, and is sought from `values` on.
    paths: str = ""  # a pattern that the module's path must contain, where its class does not tell its role
    method: str = "forward"
    in_steps: bool = False  # Only the cached steps can make it.
    needs_rope: bool = False
    needs_whole_pass: bool = False  # It must see all of a long pass in one call.
    values_at: Callable[[int], Sequence[Setting]] | None = None  # its values, from the first wrong token's position
    only_if: Callable[[Run, nn.Module], bool] = lambda run, module: True  # whether a module of its kinds can make it
    rounds: bool = False  # A port settles near ties in its own way, so this mistake is never reproduced exactly.
    overflows: bool = False  # It gives NaN. Only such mistakes are tried on a tensor that is not finite.

    def applies_to(self, run: Run, path: str, module: nn.Module) -> bool:
        if self.needs_rope and run.rope is None:
            return False
        return isinstance(module, self.kinds) and bool(re.search(self.paths, path)) and self.only_if(run, module)


@contextmanager
def planted(
    run: Run, mistake: Mistake, paths: Sequence[str] = (), value: Setting = None, only_pass: str | None = None
) -> Iterator[None]:
    """Inside the block, the modules at `paths`, or all that it applies to, make the mistake."""

    def call(site: Site[nn.Module, Setting], *arguments: object) -> object:
        in_another_pass = only_pass is not None and only_pass != run.prefix
        lacks_a_cache = mistake.in_steps and STEPS.number(run.prefix) is None
        if in_another_pass or lacks_a_cache:
            return site.right(*arguments)
        return mistake.wrong(site, *arguments)

    with ExitStack() as stack:
        for path in paths or callable_modules(run.root):
            module = run.root.get_submodule(path)
            if not mistake.applies_to(run, path, module):
                continue
            site = Site(module, getattr(module, mistake.method), value, run, path)
            stack.enter_context(overriding(module, mistake.method, partial(call, site)))
            if mistake.needs_whole_pass:
                # A module that has a hook gets each pass in one call.
                stack.enter_context(module.register_forward_pre_hook(lambda module, arguments: None))
        yield


@contextmanager
def changed(module: nn.Module, **attributes: Attribute) -> Iterator[None]:
    """Inside the block, the module has other attributes. Unlike `setattr`, this lets any tensor be a parameter."""
    holders = (vars(module)["_parameters"], vars(module)["_modules"], vars(module))
    with ExitStack() as stack:
        for name, value in attributes.items():
            holder = next(held for held in holders if name in held)
            stack.callback(holder.update, {name: holder[name]})
            holder[name] = value
        yield


def with_attributes(**attributes: Callable[[Site[Any, Any]], Attribute] | float | None) -> Callable[..., Tensor]:
    """The `wrong` of a module that computes rightly with other attributes. Each may be a function of the `Site`."""

    def wrong(site: Site[nn.Module, Setting], *arguments: object) -> Tensor:
        values = {name: value(site) if callable(value) else value for name, value in attributes.items()}
        with changed(site.module, **values):
            return site.right(*arguments)

    return wrong


def skipped(site: Site[nn.Module, None], x: Tensor) -> Tensor:
    return x
