"""Mistakes in attention's sliding window."""

from torch import nn

from refzoo.goldens.record.runs import Run
from refzoo.models import backbone_of
from refzoo.models.decoder import WindowedConfig
from refzoo.models.qwen3 import SelfAttention

from .mistake import Mistake, with_attributes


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
    Mistake("the sliding window ignored", SelfAttention, with_attributes(window=None), only_if=_has_window),
    Mistake(
        "a sliding window that is off by {:+d}; its size counts the token itself",
        SelfAttention,
        with_attributes(window=lambda site: site.module.window + site.value),
        (1, -1),
        only_if=_has_window,
    ),
    Mistake(
        "the sliding window in the wrong layers, as when max_window_layers is not read as the count of full ones",
        SelfAttention,
        with_attributes(window=lambda site: None if site.module.window else _models_window(site.run)),
        only_if=lambda run, module: _models_window(run) is not None,
    ),
    Mistake(
        "a sliding window of {0:,} where there is none, as when use_sliding_window is ignored, "
        "or a cache of {0:,} slots that wraps round",
        SelfAttention,
        with_attributes(window=lambda site: site.value),
        values_at=_sizes,
        only_if=lambda run, module: not _has_window(run, module),
    ),
)
