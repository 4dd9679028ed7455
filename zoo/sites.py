"""Where in its input a hook stands: the tokens' absolute positions, and which of them are padding."""

import inspect
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from refzoo.models.parts import CausalStack
from refzoo.ops import KVCache
from refzoo.ops.errors import RefzooError
from refzoo.ops.watching import all_are_watched, hook_ids

from .axes import axes_of, language_heads

PADDING = -1


class Prompts(NamedTuple):
    """What a wrapper knows of the rows that it runs, and its module does not. Both lists count slots."""

    lengths: Sequence[int] | None  # None in a cached step, where no token is padding
    last_slots: Sequence[Sequence[int]]  # A decision's row has one for each of its questions.

    @classmethod
    def of(cls, lengths: Sequence[int]) -> "Prompts":
        return cls(lengths, [[length - 1] for length in lengths])


_PROMPTS: ContextVar[Prompts | None] = ContextVar("prompts", default=None)
_WARNED: WeakKeyDictionary[nn.Module, frozenset[int]] = WeakKeyDictionary()  # the hooks that a module then had


@contextmanager
def running(prompts: Prompts | None) -> Iterator[None]:
    token = _PROMPTS.set(prompts)
    try:
        yield
    finally:
        _PROMPTS.reset(token)


def is_hooked(module: nn.Module) -> bool:
    """A wrapper then keeps its caller's order, since a hook tells the rows apart by their places."""
    return all_are_watched() or bool(hook_ids(module.modules()))


def warn_of_padding(module: nn.Module, lengths: Sequence[int]) -> None:
    """It warns once for one set of hooks."""
    if len(set(lengths)) < 2 or not is_hooked(module):
        return
    hooks = hook_ids(module.modules())
    if _WARNED.get(module) != hooks:
        _WARNED[module] = hooks
        cause = "a hook sees a batch that is padded on the right, so its shorter rows do not end at index -1"
        advice = "model.activations gives each input's own rows, and a patch can ask its site for the positions"
        warnings.warn(f"{cause}; {advice}", stacklevel=2)


class _Tokens(NamedTuple):
    positions: Tensor
    is_last: Tensor


@dataclass(frozen=True)
class Site:
    """What a patch gets as its second argument. Its tensors are [B, T], for the tokens of this call."""

    path: str
    _tokens: _Tokens | None

    @property
    def positions(self) -> Tensor:
        """They count from the prompt's start, in a later piece and in a cached step too. Padding has −1."""
        return self._known().positions

    @property
    def last_prompt_token(self) -> Tensor:
        """True on each row's, which is in only one call. In a decision, it is the last token of each question."""
        return self._known().is_last

    def _known(self) -> _Tokens:
        if self._tokens is None:
            cause = f"{self.path} has no row for each token, or the patch is not on the whole model"
            raise RefzooError(f"{cause}, so its site has no positions; patch a decoder's part through model.module")
        return self._tokens


class Sites:
    """Follows the calls of the decoders in a module."""

    def __init__(self, root: nn.Module) -> None:
        self.root = root
        self.stacks = [module for module in root.modules() if isinstance(module, CausalStack)]
        self.axes = axes_of(root)
        self.heads = language_heads(root)
        self.tokens: _Tokens | None = None
        self.keep: Tensor | None = None  # the tokens that a language head gets

    @contextmanager
    def following(self) -> Iterator[None]:
        holders = [part for part in self.root.modules() if "keep" in inspect.signature(type(part).forward).parameters]
        with ExitStack() as stack:
            for module in holders:
                stack.enter_context(module.register_forward_pre_hook(self._before_model, with_kwargs=True))
            for module in self.stacks:
                stack.enter_context(module.register_forward_pre_hook(self._before_stack, with_kwargs=True))
            yield

    @contextmanager
    def at(self, path: str, output: object) -> Iterator[Site]:
        """The patch may itself call the model, after which the outer call goes on."""
        outer = self.tokens, self.keep
        try:
            yield Site(path, self._tokens_of(self.root.get_submodule(path), output))
        finally:
            self.tokens, self.keep = outer

    def _tokens_of(self, module: nn.Module, output: object) -> _Tokens | None:
        tokens = self.tokens
        axes = self.axes.get(module)
        if not tokens or not axes or not axes.tokens or not isinstance(output, Tensor):
            return None
        if module in self.heads and self.keep is not None:
            tokens = _Tokens(tokens.positions.gather(1, self.keep), tokens.is_last.gather(1, self.keep))
        axis = axes.tokens[0]
        # An expert gets only the tokens that chose it.
        fits = output.ndim > axis and (len(output), output.shape[axis]) == tokens.positions.shape
        return tokens if fits else None

    def _before_model(self, module: nn.Module, arguments: tuple[object, ...], named: dict[str, object]) -> None:
        keep = _by_name(module, arguments, named).get("keep")
        self.keep = keep if isinstance(keep, Tensor) else None

    def _before_stack(self, module: nn.Module, arguments: tuple[object, ...], named: dict[str, object]) -> None:
        given = _by_name(module, arguments, named)
        tensors = {name: value for name, value in given.items() if isinstance(value, Tensor)}
        ids = tensors["ids"]
        if ids.ndim < 2:
            return  # The module refuses them.
        cache = given.get("cache")
        start = cache.lengths[:, None] if isinstance(cache, KVCache) else 0
        slots = (start + torch.arange(ids.shape[1], device=ids.device)).expand(ids.shape[:2])
        real, is_last = (
            _from_prompts(slots, prompts) if (prompts := _PROMPTS.get()) else _from_arguments(slots, tensors)
        )
        positions = tensors.get("positions", slots).expand_as(slots)
        self.tokens = _Tokens(positions.where(real, PADDING), is_last)


def _by_name(module: nn.Module, arguments: tuple[object, ...], named: dict[str, object]) -> dict[str, object]:
    _, *names = inspect.signature(type(module).forward).parameters
    return dict(zip(names, arguments, strict=False)) | named


def _from_prompts(slots: Tensor, prompts: Prompts) -> tuple[Tensor, Tensor]:
    is_last = torch.stack(
        [torch.isin(row, row.new_tensor(last)) for row, last in zip(slots, prompts.last_slots, strict=True)]
    )
    if prompts.lengths is None:
        return torch.ones_like(is_last), is_last
    return slots < slots.new_tensor(prompts.lengths)[:, None], is_last


def _from_arguments(slots: Tensor, given: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
    """For a call of the module itself. The prompt is the call that starts at slot 0."""
    real = torch.ones_like(slots, dtype=torch.bool)
    if "lengths" in given:
        real &= slots - slots[:, :1] < given["lengths"][:, None]
    if "mask" in given and given["mask"].ndim == 2:
        real &= given["mask"].bool().gather(1, slots)
    last_real = slots.where(real, PADDING).amax(1, keepdim=True)
    return real, (slots == last_real) & (slots[:, :1] == 0)
