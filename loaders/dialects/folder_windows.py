"""Sliding windows in config.json. Each family has its own rules for the same few keys."""

import warnings
from typing import Any, NamedTuple

from refzoo.models.decoder import WindowedConfig
from refzoo.ops.errors import require

from ..containers.settings import Settings

FULL, SLIDING = "full_attention", "sliding_attention"
DEFAULT_WINDOW = 4096  # where the key is absent; a null means no window
DEFAULT_FULL_LAYERS = 28
MOST_LAYERS = 2**16  # A count past this is refused before a list of that length is made.


class WindowRules(NamedTuple):
    """What transformers does with one family's keys."""

    has_switch: bool = False  # A window counts only with `use_sliding_window`.
    counts_full_layers: bool = False  # Without `layer_types`, the first `max_window_layers` layers have no window.
    by_layer: bool = True  # whether some layers can have the window and others not


def read_window(settings: Settings, rules: WindowRules, layers: int) -> dict[str, Any]:
    """The fields of a `WindowedConfig`."""
    kinds = settings.texts("layer_types", [])
    fits = len(kinds) in (0, layers) and set(kinds) <= {FULL, SLIDING}
    require(fits, f"layer_types must say {FULL} or {SLIDING} for each of the {layers} layers")
    has_size = "sliding_window" not in settings.nulls
    is_switched_on = settings.get("use_sliding_window", bool, not rules.has_switch)
    if has_size and not is_switched_on and not rules.has_switch:
        cause = "use_sliding_window is ignored in this architecture, as in transformers"
        warnings.warn(f"{cause}; to turn the window off, set sliding_window to null", stacklevel=2)
    if not has_size or (rules.has_switch and not is_switched_on):
        if SLIDING in kinds:
            cause = "sliding_window is null" if is_switched_on else "use_sliding_window is off"
            warnings.warn(f"layer_types has {SLIDING}, but {cause}, so no layer has a window", stacklevel=2)
        return {}

    require(layers <= MOST_LAYERS, f"the config has {layers:,} layers")
    full = [layer for layer, kind in enumerate(kinds) if kind == FULL]
    require(rules.by_layer or not full, "layer_types has layers without the window, which this architecture cannot")
    if rules.counts_full_layers and not kinds:
        full = list(range(min(layers, settings.get("max_window_layers", int, DEFAULT_FULL_LAYERS))))
    return {"sliding_window": settings.size("sliding_window", DEFAULT_WINDOW), "full_layers": tuple(full)}


def refuse_window(settings: Settings) -> None:
    """For a family in which transformers applies none."""
    advice = "this architecture has no sliding window; mistral, qwen2 and qwen3 have one"
    other = set(settings.texts("layer_types", [])) - {FULL}
    require(not other, f"layer_types has {', '.join(sorted(other))}: {advice}")
    if "sliding_window" in settings:
        require(not settings.get("use_sliding_window", bool, True), f"sliding_window is set: {advice}")


def window_keys(config: WindowedConfig, rules: WindowRules | None) -> dict[str, Any]:
    has_window = config.sliding_window is not None
    if rules is None:
        require(not has_window, f"transformers applies no window to {config.model_type}; build it as a MistralConfig")
        return {}
    keys: dict[str, Any] = {"sliding_window": config.sliding_window}
    if rules.has_switch:
        keys["use_sliding_window"] = has_window
    if config.full_layers or (has_window and rules.counts_full_layers):
        require(rules.by_layer, f"config.json cannot say that only some layers of {config.model_type} have the window")
        keys["layer_types"] = [SLIDING if config.window(layer) else FULL for layer in range(config.num_hidden_layers)]
    return keys
