"""Heat maps with a row for each layer or head. `plots` offers them."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import takewhile
from typing import TYPE_CHECKING, cast

import numpy as np
import torch
from torch import Tensor

from refzoo.ops import Experts, GatedDeltaNet
from refzoo.ops.errors import RefzooError, require

from .drawing import ROW, as_array, axes_or_new, label_ticks
from .exploring.patching import Effects
from .exploring.readers import reader_of
from .hooks import callable_modules
from .model import AnyModel
from .probing import reading, recording
from .text.language import Prompt

if TYPE_CHECKING:
    from matplotlib.axes import Axes

NARROW_ROW = 0.17  # inches, for a row whose label is a number


def patching(effects: Effects, ax: Axes | None = None) -> Axes:
    """The result of `patching_effects`. Blue moves the metric up, and red down."""
    if not isinstance(effects, Effects):
        raise RefzooError("this plot needs the result of refzoo.patching_effects")
    values = as_array(effects.effects)
    largest = float(np.abs(values).max()) or 1.0
    parts = [path.split(".") for path in effects.paths]
    start = _shared_start([path[:-1] for path in parts])
    end = _shared_start([path[len(start) + 1 :][::-1] for path in parts])[::-1]
    names = [".".join(path[len(start) : len(path) - len(end)]) for path in parts]

    ax = axes_or_new(ax, 3.5 + 1.3 * ROW * len(effects.labels), 2 + NARROW_ROW * len(names))
    image = ax.imshow(values, cmap="RdBu", vmin=-largest, vmax=largest, aspect="auto", origin="lower")
    label_ticks(ax.xaxis, effects.labels, rotation=90 if effects.by == "position" else 0)
    label_ticks(ax.yaxis, names, size=8)
    ax.figure.colorbar(image, ax=ax, label="change in the metric")
    title = f"{'Estimated effect' if effects.is_estimate else 'Effect'} of patching"
    gap = f"corrupted {effects.corrupted:.3g}, clean {effects.clean:.3g}"
    ax.set(title=f"{title} ({gap})", xlabel=effects.by, ylabel=".".join([*start, "*", *end]))
    return ax


def _shared_start(paths: list[list[str]]) -> list[str]:
    same = takewhile(lambda parts: len(set(parts)) == 1, zip(*paths, strict=False))
    return [parts[0] for parts in same]


def decay(model: AnyModel, prompt: Prompt, layer: int | None = None, ax: Axes | None = None) -> Axes:
    """The share of its state that each head of a linear layer keeps at each token. By default it is the first such."""
    read = reading(model, prompt)
    blocks = enumerate(read.backbone.layers)
    linear = {index: part for index, block in blocks for part in block.modules() if isinstance(part, GatedDeltaNet)}
    require(linear, "this plot needs a model with linear-attention layers, such as Qwen3.5")
    layer = next(iter(linear)) if layer is None else layer
    require(type(layer) is int and layer in linear, f"layer must be one of {', '.join(map(str, linear))}")
    with recording(read.backbone, [linear[layer].decay]) as calls:
        read.run()
    kept = as_array(calls[0].exp().T)

    ax = axes_or_new(ax, 3 + ROW * len(read.tokens), 2 + ROW * len(kept))
    image = ax.imshow(kept, cmap="Blues", vmin=0, vmax=1, aspect="auto", origin="lower")
    label_ticks(ax.xaxis, read.tokens, rotation=90 if max(map(len, read.tokens)) > 2 else 0)
    label_ticks(ax.yaxis, [str(head) for head in range(len(kept))])
    ax.figure.colorbar(image, ax=ax, label="share of the state that is kept")
    ax.set(title=f"Layer {layer}: what each head remembers", xlabel="token", ylabel="head")
    return ax


def expert_load(model: AnyModel, inputs: Iterable[object], ax: Axes | None = None) -> Axes:
    """The share of the tokens that goes to each expert, by layer. `inputs` are those of `activations`."""
    reader = reader_of(model)
    sparse = {path: part for path, part in callable_modules(reader.module).items() if isinstance(part, Experts)}
    require(sparse, "this plot needs a model with experts")
    found = model.activations([inputs] if isinstance(inputs, str) else inputs, [f"{path}.chosen" for path in sparse])
    rows = found
    if reader.has_questions:
        rows = [cast(dict[str, Tensor], row) for own in found for row in own.values()]
    require(rows, "this plot needs at least one input")
    shares = []
    for path, experts in sparse.items():
        chosen = torch.cat([row[f"{path}.chosen"] for row in rows])
        shares.append(as_array(chosen.flatten().bincount(minlength=len(experts.experts)) / len(chosen)))

    ax = axes_or_new(ax, 3.5 + ROW * len(shares[0]), 1.6 + ROW * len(shares))
    image = ax.imshow(shares, cmap="Blues", vmin=0, aspect="auto", origin="lower")
    label_ticks(ax.yaxis, [next(part for part in path.split(".") if part.isdigit()) for path in sparse])
    ax.xaxis.get_major_locator().set_params(integer=True)  # type: ignore[call-arg]
    ax.figure.colorbar(image, ax=ax, label="share of the tokens")
    ax.set(title="How often each expert is chosen", xlabel="expert", ylabel="layer")
    return ax
