"""Where in its input a hook is called: the tokens' absolute positions, and which of them are padding."""

import inspect
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from refzoo.axes import axes_of, language_heads
from refzoo.models import ModelModule
from refzoo.models.parts import CausalStack
from refzoo.ops import KVCache
from refzoo.ops.errors import RefzooError
from refzoo.watching import PROMPTS, Prompts

PADDING = -1
# Each thread has its own: the latest arguments of a whole model, and the tokens of the latest call of a decoder.
_ARGUMENTS: ContextVar[Mapping[str, object]] = ContextVar("arguments")
_TOKENS: ContextVar["_Tokens | None"] = ContextVar("tokens", default=None)


class _Tokens(NamedTuple):
    positions: Tensor
    is_last: Tensor | None
    keep: Tensor | None = None  # those that a language head gets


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
        is_last = self._known().is_last
        if is_last is None:
            cause = "a plain text, or a chat with several replies, has no one last prompt token"
            raise RefzooError(f"{cause}; give each row one prompt and its completion, or go by site.positions")
        return is_last

    def _known(self) -> _Tokens:
        if self._tokens is None:
            cause = f"{self.path} has no row for each token, or the patch is not on the whole model"
            raise RefzooError(f"{cause}, so its site has no positions; patch a decoder's part through model.module")
        return self._tokens


class Sites:
    """Follows the calls of the decoders in a module."""

    def __init__(self, root: nn.Module) -> None:
        self.root = root
        self.axes = axes_of(root)
        self.heads = language_heads(root)

    @contextmanager
    def following(self) -> Iterator[None]:
        """The hooks hold no state, so they also serve the copy that `finetune` trains."""
        with ExitStack() as stack:
            for module in self.root.modules():
                if isinstance(module, ModelModule | CausalStack):
                    before = _before_stack if isinstance(module, CausalStack) else _before_model
                    stack.enter_context(module.register_forward_pre_hook(before, with_kwargs=True))
            yield

    def at(self, path: str, output: object) -> Site:
        module = self.root.get_submodule(path)
        tokens = _TOKENS.get()
        axes = self.axes.get(module)
        if not tokens or not axes or not axes.tokens or not isinstance(output, Tensor):
            return Site(path, None)
        if module in self.heads and tokens.keep is not None:
            is_last = None if tokens.is_last is None else tokens.is_last.gather(1, tokens.keep)
            tokens = _Tokens(tokens.positions.gather(1, tokens.keep), is_last)
        axis = axes.tokens[0]
        # An expert gets only the tokens that chose it.
        fits = output.ndim > axis and (len(output), output.shape[axis]) == tokens.positions.shape
        return Site(path, tokens if fits else None)


def _before_model(module: nn.Module, arguments: tuple[object, ...], named: dict[str, object]) -> None:
    _ARGUMENTS.set(_by_name(module, arguments, named))


def _before_stack(module: nn.Module, arguments: tuple[object, ...], named: dict[str, object]) -> None:
    """A model keeps some arguments from its decoder, such as `keep` and a pooled head's `lengths`."""
    given = {**_ARGUMENTS.get({}), **_by_name(module, arguments, named)}
    _ARGUMENTS.set({})
    tensors = {name: value for name, value in given.items() if isinstance(value, Tensor)}
    ids = tensors["ids"]
    if ids.ndim < 2:
        return  # The module refuses them.
    cache = given.get("cache")
    start = cache.lengths[:, None] if isinstance(cache, KVCache) else 0
    slots = (start + torch.arange(ids.shape[1], device=ids.device)).expand(ids.shape[:2])
    real, is_last = _from_prompts(slots, prompts) if (prompts := PROMPTS.get()) else _from_arguments(slots, tensors)
    positions = tensors.get("positions", slots).expand_as(slots)
    _TOKENS.set(_Tokens(positions.where(real, PADDING), is_last, tensors.get("keep")))


def _by_name(module: nn.Module, arguments: tuple[object, ...], named: dict[str, object]) -> dict[str, object]:
    _, *names = inspect.signature(type(module).forward).parameters
    return dict(zip(names, arguments, strict=False)) | named


def _from_prompts(slots: Tensor, prompts: Prompts) -> tuple[Tensor, Tensor | None]:
    real = torch.ones_like(slots, dtype=torch.bool)
    if prompts.lengths is not None:
        real = slots < slots.new_tensor(prompts.lengths)[:, None]
    if prompts.last_slots is None:
        return real, None
    rows = zip(slots, prompts.last_slots, strict=True)
    return real, torch.stack([torch.isin(row, row.new_tensor(last)) for row, last in rows])


def _from_arguments(slots: Tensor, given: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
    """For a call of the module itself. The prompt is the call that starts at slot 0."""
    real = torch.ones_like(slots, dtype=torch.bool)
    if "lengths" in given:
        real &= slots - slots[:, :1] < given["lengths"][:, None]
    if "mask" in given and given["mask"].ndim == 2:
        real &= given["mask"].bool().gather(1, slots)
    if "query_rows" in given:
        is_last = torch.zeros_like(real)
        is_last[given.get("sequences", torch.arange(len(slots), device=slots.device)), given["query_rows"]] = True
        return real & (slots <= slots.where(is_last, PADDING).amax(1, keepdim=True)), is_last
    last_real = slots.where(real, PADDING).amax(1, keepdim=True)
    return real, (slots == last_real) & (slots[:, :1] == 0)
