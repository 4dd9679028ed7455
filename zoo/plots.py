"""Pictures. Each function draws on `ax`, or on a new figure, and returns the axes."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from refzoo.loaders.containers.sources import Source, open_source
from refzoo.loaders.registry import read_checkpoint
from refzoo.loaders.weights import plan
from refzoo.ops.errors import require
from refzoo.ops.log_mel import HOP, SAMPLE_RATE

from .arguments import require_count
from .decision.questions import parse_question
from .display import shorten
from .extras import require_extra
from .goldens.runs import split_key
from .hooks import capture
from .records import read_records
from .speech.audio import read_chunk

Axes = Any
ROW = 0.27  # inches for a line of labels


def _axes(ax: Axes, width: float = 7, height: float = 3.5) -> Axes:
    if ax is not None:
        return ax
    require_extra("notebooks", "plotting")
    from matplotlib import pyplot

    return pyplot.subplots(figsize=(min(width, 16), min(height, 16)), layout="constrained", facecolor="white")[1]


def _readable(text: str) -> str:
    return shorten(text.replace("\n", "↵").replace("\t", "⇥") if text.strip(" ") else "␣" * len(text), 24)


def _label(axis: Any, texts: Sequence[str], **style: Any) -> None:
    """`parse_math` is off wherever a user's text is drawn, so that dollar signs stay dollar signs."""
    axis.set_ticks(range(len(texts)), labels=[_readable(text) for text in texts], parse_math=False, **style)


def _array(values: Tensor) -> np.ndarray:
    return values.detach().float().cpu().numpy()


def _heads(probs: Tensor, head: int | None) -> tuple[np.ndarray, str]:
    require(
        head is None or (type(head) is int and 0 <= head < len(probs)),
        f"head must be from 0 to {len(probs) - 1}, or None for their mean",
    )
    return (_array(probs.mean(0)), "mean of the heads") if head is None else (_array(probs[head]), f"head {head}")


def _layer(layers: Sequence[Any], layer: int) -> int:
    require(type(layer) is int and -len(layers) <= layer < len(layers), f"layer must be from 0 to {len(layers) - 1}")
    return layer % len(layers)


def _of_task(model: Any, task: str) -> None:
    require(getattr(model, "task", None) == task, f"this plot needs a {task} model from refzoo.load")


def attention(model: Any, prompt: Any, layer: int = 0, head: int | None = None, ax: Axes = None) -> Axes:
    """Which tokens each token looks at."""
    _of_task(model, "text")
    ids, layer = model.prompt_ids(prompt), _layer(model.module.model.layers, layer)
    with capture(model.module, path := f"model.layers.{layer}.self_attn.attend.probs") as seen:
        model.logits(ids)
    probs, which = _heads(seen[path][0][0], head)
    ax = _axes(ax, 2.8 + ROW * len(ids), 1.7 + ROW * len(ids))
    image = ax.imshow(np.ma.masked_array(probs, np.triu(np.ones_like(probs), 1)), cmap="Blues", vmin=0, vmax=1)
    _label(ax.xaxis, model.tokenizer.pieces(ids), rotation=90)
    _label(ax.yaxis, model.tokenizer.pieces(ids))
    ax.figure.colorbar(image, ax=ax, label="probability", shrink=0.8)
    ax.set(title=f"Layer {layer}, {which}", xlabel="key", ylabel="query")
    return ax


@torch.no_grad()
def logit_lens(model: Any, prompt: Any, every: int = 1, ax: Axes = None) -> Axes:
    """The token that each layer's output would predict, read through the final norm and the head."""
    _of_task(model, "text")
    every = require_count("every", every)
    ids, module = model.prompt_ids(prompt), model.module
    with capture(module, "model.layers.*") as seen:
        model.logits(ids)
    layers = list(range(len(seen)))[::-every][::-1]
    best = [
        module.lm_head(module.model.norm(seen[f"model.layers.{n}"][0][0])).float().softmax(-1).max(-1) for n in layers
    ]
    ax = _axes(ax, 2 + 0.85 * len(ids), 1.3 + ROW * len(layers))
    image = ax.imshow([_array(row.values) for row in best], cmap="Blues", vmin=0, vmax=1, aspect="auto", origin="lower")
    for y, row in enumerate(best):
        for x, (text, p) in enumerate(
            zip((model.tokenizer.pieces([token])[0] for token in row.indices), row.values, strict=True)
        ):
            colour = "white" if p > 0.55 else "black"
            ax.text(
                x, y, shorten(_readable(text), 11), ha="center", va="center", size=8, color=colour, parse_math=False
            )
    _label(ax.xaxis, model.tokenizer.pieces(ids))
    _label(ax.yaxis, list(map(str, layers)))
    ax.figure.colorbar(image, ax=ax, label="probability", shrink=0.8)
    ax.set(title="Each layer's guess at the next token", xlabel="token", ylabel="layer")
    return ax


def decision_terms(model: Any, state: Any, question: Mapping[str, Any], ax: Axes = None) -> Axes:
    """The bilinear and the MLP term of each option's logit, less their means, which the softmax ignores."""
    _of_task(model, "decision")
    model.rows(state, {"question": question})  # raises for a bad one
    with capture(model.module, "head.*_term") as seen:
        model.system_one(state, {"question": question})
    keys, terms = list(parse_question(question).options), [_array(calls[0][0]) for calls in seen.values()]
    ax, places = _axes(ax, height=1.5 + 2 * ROW * len(keys)), np.arange(len(keys))
    for shift, name, term in zip((-0.2, 0.2), ("bilinear", "MLP"), terms, strict=True):
        ax.barh(places + shift, term - term.mean(), 0.4, label=name)
    logits = terms[0] + terms[1]
    ax.plot(logits - logits.mean(), places, "kD", label="sum")
    ax.axvline(0, color="grey", linewidth=0.8)
    _label(ax.yaxis, keys)
    ax.yaxis.set_inverted(True)
    ax.set(title="The head's two terms", xlabel="logit, less the mean of the options")
    ax.legend()
    return ax


def log_mel(model: Any, audio: Any, ax: Axes = None) -> Axes:
    """The features that the encoder is given."""
    _of_task(model, "speech")
    features = model.module.front_end(torch.from_numpy(read_chunk(audio))[None])[0, :-1]
    ax, extent = _axes(ax, 9, 2.8), (0, len(features) * HOP / SAMPLE_RATE, 0, features.shape[1])
    ax.imshow(_array(features.T), cmap="magma", origin="lower", aspect="auto", extent=extent)
    ax.set(title="Normalised log-mel", xlabel="seconds", ylabel="mel bin")
    return ax


def cross_attention(
    model: Any, audio: Any, layer: int = -1, head: int | None = None, ax: Axes = None, **options: Any
) -> Axes:
    """Where in the clip the decoder looks as it chooses each token. Its time axis is that of `log_mel`."""
    _of_task(model, "speech")
    samples, layer = read_chunk(audio), _layer(model.module.model.decoder.layers, layer)
    with capture(model.module, path := f"model.decoder.layers.{layer}.encoder_attn.attend.probs") as seen:
        ids = model.transcribe(samples, **options).token_ids
    probs, which = _heads(torch.stack([call[0, :, -1] for call in seen[path][: len(ids)]], 1), head)
    ax, extent = _axes(ax, 9, 1.2 + 0.17 * len(ids)), (0, probs.shape[1] * 8 * HOP / SAMPLE_RATE, len(ids) - 0.5, -0.5)
    top = max(probs.max(), 4 / probs.shape[1])  # so that even attention looks faint
    image = ax.imshow(probs, cmap="Blues", aspect="auto", extent=extent, vmin=0, vmax=top, interpolation="none")
    ax.figure.colorbar(image, ax=ax, label="probability", location="top", shrink=0.4, aspect=30)
    _label(ax.yaxis, model.tokenizer.pieces(ids), size=8)
    ax.set(title=f"Cross-attention, layer {layer}, {which}", xlabel="seconds")
    ax.set_xlim(0, len(samples) / SAMPLE_RATE)
    return ax


def errors(comparison: Mapping[str, Any], ax: Axes = None) -> Axes:
    """A comparison's errors and limits, layer by layer through its first failing pass, or else its first."""
    require(comparison.get("tensors"), "this plot needs a comparison that has tensors")
    prefix = split_key(comparison["first_failure"] or comparison["tensors"][0]["name"])[0]
    lines = [line for line in comparison["tensors"] if split_key(line["name"])[0] == prefix]
    floor = min(line["limit"] for line in lines) / 1e3
    values = np.clip([1.0 if line["error"] is None else line["error"] for line in lines], floor, 1e3)
    ax, passed, places = _axes(ax, 9), np.array([line["passed"] for line in lines]), np.arange(len(lines))
    ax.semilogy(places, [line["limit"] for line in lines], "_", color="grey", label="limit")
    ax.semilogy(places[passed], values[passed], ".", label="within it")
    if not passed.all():
        ax.semilogy(places[~passed], values[~passed], "o", color="tab:red", label="wrong")
    starts: dict[str, int] = {}
    for place, line in enumerate(lines):
        if found := re.search(r"(?:(enc|dec)oder\.|model\.)layers\.(\d+)", line["name"]):
            starts.setdefault(f"{found[1] or ''} {found[2]}".strip(), place)
    stride = 1 + len(starts) // 16
    ax.set_xticks(list(starts.values())[::stride], list(starts)[::stride])
    title = (
        f"First wrong at {comparison['first_failure']}"
        if comparison["first_failure"]
        else "Every tensor is within its limit"
    )
    ax.set(title=title, xlabel="layer; its tensors in execution order", ylabel="squared error, relative")
    ax.legend(loc="upper left", bbox_to_anchor=(1, 1))
    return ax


def quantisation_error(source: Source, original: Source, ax: Axes = None) -> Axes:
    """Σ(a − b)² / Σb² of each layer's matrices in `source`, against the `original` weights, by role and block type."""
    ours, theirs = (plan(read_checkpoint(open_source(each))).stored for each in (source, original))
    points: dict[str, list[tuple[int, float]]] = {}
    roles: dict[str, int] = {}
    for name, tensor in ours.items():
        require(
            name in theirs and theirs[name].shape == tensor.shape, f"{original}: it is another model; {name} differs"
        )
        if len(tensor.shape) > 1:
            exact = theirs[name].read()
            if error := float((tensor.read() - exact).square().sum() / exact.square().sum()):
                role = re.sub(r"^model\.|layers\.\d+\.|\.weight$", "", name)
                points.setdefault(tensor.kind, []).append((roles.setdefault(role, len(roles)), error))
    require(points, "the two have the same weights")
    ax = _axes(ax, 8, 1.4 + 1.2 * ROW * len(roles))
    for kind, pairs in points.items():
        ax.semilogx([error for _, error in pairs], [role for role, _ in pairs], "o", alpha=0.5, label=kind)
    ax.set_yticks(range(len(roles)), list(roles))
    ax.yaxis.set_inverted(True)
    ax.set(title="Quantisation error, one point for each tensor", xlabel="squared error, relative")
    ax.legend(loc="upper left", bbox_to_anchor=(1, 1))
    return ax


def training_curve(result: Mapping[str, Any] | Source, ax: Axes = None) -> Axes:
    """The loss of each step and each epoch, from `finetune`'s result or its log file."""
    require(
        not isinstance(result, Mapping) or "log_file" in result, "this plot needs the result of finetune, or its log"
    )
    path = Path(result["log_file"] if isinstance(result, Mapping) else result)
    log = [
        record.value for record in read_records(path)[1] if isinstance(record.value, dict) and "loss" in record.value
    ]
    require(log, f"{path}: this is not a training log")
    steps, epochs, losses = (np.array([line[key] for line in log]) for key in ("step", "epoch", "loss"))
    ax, means = _axes(ax), [(steps[epochs == n].mean(), losses[epochs == n].mean()) for n in np.unique(epochs)]
    ax.plot(steps, losses, alpha=0.3, linewidth=0.8, label="step")
    ax.plot(*zip(*means, strict=True), "o-", color="tab:blue", markersize=3, label="epoch")
    ax.set(title="Training loss", xlabel="step", ylabel="loss")
    ax.legend()
    return ax


def calibration(evaluation: Mapping[str, Any], label: str = "", ax: Axes = None) -> Axes:
    """Accuracy against the top probability, from `evaluate`. A point's area is its number of questions."""
    require("reliability" in evaluation, "this plot needs the evaluation of a decision model")
    ax, bins = _axes(ax, 5, 4.5), evaluation["reliability"]
    x, y, counts = (np.array([held[key] for held in bins]) for key in ("probability", "accuracy", "questions"))
    ax.axline((0, 0), (1, 1), color="grey", linewidth=0.8, linestyle="--")
    label = f"{label} (calibration error {evaluation['calibration_error']:.3f})".strip()
    ax.scatter(x, y, 10 + 300 * counts / counts.sum(), alpha=0.6, label=label)
    ax.set(title="Calibration", xlabel="top probability", ylabel="accuracy", xlim=(0, 1.05), ylim=(-0.05, 1.05))
    legend = ax.legend(loc="upper center", bbox_to_anchor=(0.5, -0.14), fontsize="small", markerscale=0.5)
    for text in legend.get_texts():
        text.set_parse_math(False)
    return ax
