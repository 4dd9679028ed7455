"""The fused forms of mixers, blocks and whole models, by their exact classes. A family's file here lists its own."""

import importlib
import pkgutil
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor, nn

from refzoo.ops import KVCache, LayerState

from ...snapshot import CodeSnapshot
from ..fusion import Fusion, Unfusable


class Stream(NamedTuple):
    """What a text backbone's blocks work on."""

    x: Tensor  # the residual stream, which a block adds to in place
    cos: Tensor  # [B, pairs]
    sin: Tensor


# Each function takes a module of the class that it is listed under.
# A mixer's also takes the normed stream, and adds its output to the stream itself.
MIXERS: dict[type[nn.Module], Callable[[Fusion, Any, Tensor, Stream, LayerState | None], None]] = {}
BLOCKS: dict[type[nn.Module], Callable[[Any], nn.Module]] = {}  # A pre-norm block's gives its mixer.
MODELS: dict[type[nn.Module], Callable[..., None]] = {}


def unknown_model(module: nn.Module) -> str:
    return f"the model is a {type(module).__name__}, which it does not know"


def fuse(module: nn.Module, cache: KVCache, code: CodeSnapshot, **bound: object) -> Fusion:
    """`bound` is what the module's forward is given besides the ids and the cache."""
    if type(module) not in MODELS:
        raise Unfusable(unknown_model(module))
    fusion = Fusion(module, cache, code)
    MODELS[type(module)](fusion, fusion.exact(module, type(module)), **bound)
    return fusion


for _file in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_file.name}")
