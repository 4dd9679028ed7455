"""Mistakes in attention's sliding window."""

from torch import Tensor, nn

from refzoo.models import backbone_of
from refzoo.models.decoder import WindowedConfig
from refzoo.models.qwen3 import SelfAttention

from ..runs import Run
from .mistake import Mistake, Setting, Site, changed


def _with_window(site: Site[SelfAttention, Setting], window: int | None, *arguments: object) -> Tensor:
    with changed(site.module, window=window):
        return site.right(*arguments)


def _ignored(site: Site[SelfAttention, None], *arguments: object) -> Tensor:
    return _with_window(site, None, *arguments)


def _off_by(site: Site[SelfAttention, int], *arguments: object) -> Tensor:
    assert site.module.window
    return _with_window(site, site.module.window + site.value, *arguments)


def _in_the_other_layers(site: Site[SelfAttention, None], *arguments: object) -> Tensor:
    return _with_window(site, None if site.module.window else _models_window(site.run), *arguments)


def _added(site: Site[SelfAttention, int], *arguments: object) -> Tensor:
    return _with_window(site, site.value, *arguments)


def _sizes(first_wrong: int) -> list[int]:
    """A window of W first shows at position W. Rounding may hide that for a while, and most are a power of two."""
    round_size = 2 ** first_wrong.bit_length() // 2
    return sorted({size for size in (first_wrong, first_wrong - 1, first_wrong - 2, round_size) if size > 0})


def _models_window(run: Run) -> int | None:
    config = backbone_of(run.model.config)
    return config.sliding_window if isinstance(config, WindowedConfig) else None


def _has_window(run: Run, module: nn.Module) -> bool:
    return module.window is not None


MISTAKES = (
    Mistake("the sliding window ignored", SelfAttention, _ignored, only_if=_has_window),
    Mistake(
        "a sliding window that is off by {:+d}; its size counts the token itself",
        SelfAttention,
        _off_by,
        (1, -1),
        only_if=_has_window,
    ),
    Mistake(
        "the sliding window in the wrong layers, as when max_window_layers is not read as the count of full ones",
        SelfAttention,
        _in_the_other_layers,
        only_if=lambda run, module: _models_window(run) is not None,
    ),
    Mistake(
        "a sliding window of {0:,} where there is none, as when use_sliding_window is ignored, "
        "or a cache of {0:,} slots that wraps round",
        SelfAttention,
        _added,
        values_at=_sizes,
        only_if=lambda run, module: not _has_window(run, module),
    ),
)
