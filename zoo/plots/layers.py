"""Heat maps of what happens inside a text model's layers."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, cast

import numpy as np
import torch
from torch import Tensor

from refzoo.arguments import require_count
from refzoo.exploring.inputs import token_id
from refzoo.exploring.patching import Effects
from refzoo.model import AnyModel, eager
from refzoo.ops import Experts, GatedDeltaNet
from refzoo.ops.devices import run_where_it_lies
from refzoo.ops.errors import require
from refzoo.patterns import callable_modules
from refzoo.text.language import LanguageModel, Prompt

from .drawing import as_array, heat_map, readable
from .probing import attention_of, eager_model, of_head, reading, recording

if TYPE_CHECKING:
    from matplotlib.axes import Axes

EXPERTS_WRITTEN = 3  # in a cell
HEADS_DRAWN = 24


def attention(model: AnyModel, prompt: object, layer: int = 0, head: int | None = None, ax: Axes | None = None) -> Axes:
    """Which tokens each token looks at. For a decision, `prompt` is a request with one question.

    A decision's picture has only the tokens that its head reads, each option's last and the query.
    """
    read = reading(model, prompt)
    layer, watched = attention_of(read.backbone, layer)
    with recording(read.backbone, [watched.probs]) as calls:
        read.run()
    probs, which = of_head(calls[0], head)

    queries = read.read_rows or dict(enumerate(read.tokens))
    future = np.triu(np.ones(probs.shape, bool), 1)
    shown = np.ma.masked_array(as_array(probs), future)[list(queries)]
    darkest = None if read.read_rows else 1
    ax = heat_map(ax, shown, list(queries.values()), read.tokens, "probability", vmax=darkest, origin="upper")
    ax.set(title=f"Layer {layer}, {which}", xlabel="key", ylabel="query")
    return ax


@torch.no_grad()
def logit_lens(
    model: AnyModel, prompt: Prompt, every: int = 1, ax: Axes | None = None, *, token: int | str | None = None
) -> Axes:
    """The token that each layer's output would predict, read through the final norm and the head.

    With `token`, an id or a text, each cell has that token's rank, from 1, and its probability.
    """
    model = eager_model(model, LanguageModel)
    every = require_count("every", every)
    ids = model.prompt_ids(prompt)
    followed = None if token is None else token_id(model, token, model.config.vocab_size)
    backbone = model.module.model
    with recording(model.module, backbone.layers) as streams:
        model.module(torch.tensor([ids], device=model.device))
    last = len(backbone.layers) - 1
    layers = range(last % every, last + 1, every)  # The last layer is always among them.
    shades, cells = [], []
    for layer in layers:
        logits = run_where_it_lies(model.module.lm_head, run_where_it_lies(backbone.norm, streams[layer]))
        require(logits.isfinite().all(), f"the logits are not finite after layer {layer}")
        probabilities = logits.float().softmax(-1)
        if followed is None:
            shown, guesses = probabilities.max(-1)
            cells.append([model.tokenizer.pieces([guess])[0] for guess in guesses.tolist()])
        else:
            shown = probabilities[:, followed]
            ranks = 1 + (logits > logits[:, followed, None]).sum(-1)
            cells.append([f"{rank} ({share:.0%})" for rank, share in zip(ranks.tolist(), shown.tolist(), strict=True)])
        shades.append(as_array(shown))

    names = [str(layer) for layer in layers]
    ax = heat_map(ax, np.stack(shades), names, model.tokenizer.pieces(ids), "probability", cells)
    title = "Each layer's guess at the next token"
    if followed is not None:
        title = f"Rank and probability of '{readable(model.tokenizer.pieces([followed])[0])}' as the next token"
    ax.set_title(title, parse_math=False)
    ax.set(xlabel="token", ylabel="layer")
    return ax


def chosen_experts(model: AnyModel, prompt: Prompt, every: int = 1, ax: Axes | None = None) -> Axes:
    """Each token's first few experts in each layer that has some, the likeliest first, shaded by that one's weight."""
    read = reading(model, prompt)
    every = require_count("every", every)
    blocks = enumerate(read.backbone.layers)
    sparse = [(layer, part) for layer, block in blocks for part in block.modules() if isinstance(part, Experts)]
    require(sparse, "this plot needs a model with experts")
    with (
        recording(read.backbone, [part.chosen for _, part in sparse]) as choices,
        recording(read.backbone, [part.chosen_weights for _, part in sparse]) as weights,
    ):
        read.run()
    layers = [str(layer) for layer, _ in sparse[::every]]
    shades = np.stack([as_array(in_layer[:, 0]) for in_layer in weights[::every]])
    firsts = [in_layer[:, :EXPERTS_WRITTEN].tolist() for in_layer in choices[::every]]
    cells = [[" ".join(map(str, experts)) for experts in in_layer] for in_layer in firsts]

    ax = heat_map(ax, shades, layers, read.tokens, "first's weight", cells)
    used = choices[0].shape[-1]
    which = f", the first {EXPERTS_WRITTEN} of {used}" if used > EXPERTS_WRITTEN else ""
    ax.set(title=f"Each token's experts{which}", xlabel="token", ylabel="layer")
    return ax


def patching(effects: Effects, ax: Axes | None = None) -> Axes:
    """The result of `patching_effects`. Blue moves the metric up, and red down.

    By head and position together, it has a row for each of the heads with the largest effects.
    """
    require(isinstance(effects, Effects), "this plot needs the result of refzoo.patching_effects")
    values = as_array(effects.effects)
    names = [path.rpartition("layers.")[2] for path in effects.paths]
    if effects.by == "both":
        names = [f"{name} {head}" for name in names for head in range(values.shape[1])]
        values = values.reshape(len(names), -1)
        strongest = np.sort(np.abs(values).max(1).argsort()[-HEADS_DRAWN:])
        values, names = values[strongest], [names[row] for row in strongest]
    largest = float(np.abs(values).max()) or 1.0

    ax = heat_map(ax, values, names, effects.labels, "change in the metric", cmap="RdBu", vmin=-largest, vmax=largest)
    title = f"{'Estimated effect' if effects.is_estimate else 'Effect'} of patching"
    gap = f"corrupted {effects.corrupted:.3g}, clean {effects.clean:.3g}"
    xlabel, ylabel = ("position", "module and head") if effects.by == "both" else (effects.by, "module")
    ax.set(title=f"{title} ({gap})", xlabel=xlabel, ylabel=ylabel)
    return ax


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

    ax = heat_map(ax, kept, [str(head) for head in range(len(kept))], read.tokens, "share of the state that is kept")
    ax.set(title=f"Layer {layer}: what each head remembers", xlabel="token", ylabel="head")
    return ax


def expert_load(model: AnyModel, inputs: Iterable[object], ax: Axes | None = None) -> Axes:
    """The share of the tokens that goes to each expert, by layer. `inputs` are those of `activations`."""
    model = eager(model)
    sparse = {path: part for path, part in callable_modules(model.module).items() if isinstance(part, Experts)}
    require(sparse, "this plot needs a model with experts")
    found = model.activations([inputs] if isinstance(inputs, str) else inputs, [f"{path}.chosen" for path in sparse])
    rows = found
    if model.has_questions:
        rows = [cast(dict[str, Tensor], row) for own in found for row in own.values()]
    require(rows, "this plot needs at least one input")
    shares = []
    for path, experts in sparse.items():
        chosen = torch.cat([row[f"{path}.chosen"] for row in rows])
        shares.append(as_array(chosen.flatten().bincount(minlength=len(experts.experts)) / len(chosen)))

    layers = [next(part for part in path.split(".") if part.isdigit()) for path in sparse]
    numbers = [str(expert) for expert in range(len(shares[0]))]
    ax = heat_map(ax, np.stack(shares), layers, numbers, "share of the tokens", vmax=None)
    ax.set(title="How often each expert is chosen", xlabel="expert", ylabel="layer")
    return ax
