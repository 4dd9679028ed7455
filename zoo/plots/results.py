"""Plots that need no loaded model: of a comparison, a quantised file, a training run or an evaluation."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from refzoo.data.records import json_records
from refzoo.goldens.record.keys import split_key
from refzoo.loaders.containers.sources import Source, open_source
from refzoo.loaders.opening import read_checkpoint
from refzoo.loaders.weights import plan
from refzoo.ops.errors import require
from refzoo.training.checkpoints import LogLine, validated

from .drawing import ROW, axes_or_new, legend_beside

if TYPE_CHECKING:
    from matplotlib.axes import Axes

LAYER_IN_NAME = re.compile(r"(?:(?P<half>enc|dec)oder\.|model\.)layers\.(?P<number>\d+)")
AROUND_ROLE = re.compile(r"^model\.|layers\.\d+\.|\.weight$")
LAYER_TICKS = 16


def errors(comparison: Mapping[str, Any], ax: Axes | None = None) -> Axes:
    """A comparison's errors and limits, layer by layer through its first failing pass, or else its first."""
    require(comparison.get("tensors"), "this plot needs a comparison that has tensors")
    failure = comparison["first_failure"]
    shown_pass = split_key(failure or comparison["tensors"][0]["name"])[0]
    lines = [line for line in comparison["tensors"] if split_key(line["name"])[0] == shown_pass]
    limits = [line["limit"] for line in lines]
    passed = np.array([line["passed"] for line in lines])
    # A tensor of the wrong shape has no error, and a logarithmic axis has no place for 0.
    measured = [1.0 if line["error"] is None else line["error"] for line in lines]
    values = np.clip(measured, min(limits) / 1e3, 1e3)

    ax = axes_or_new(ax, 9)
    places = np.arange(len(lines))
    ax.semilogy(places, limits, "_", color="grey", label="limit")
    ax.semilogy(places[passed], values[passed], ".", label="within it")
    if not passed.all():
        ax.semilogy(places[~passed], values[~passed], "o", color="tab:red", label="wrong")
    _mark_layers(ax, [line["name"] for line in lines])
    title = f"First wrong at {failure}" if failure else "Every tensor is within its limit"
    ax.set(title=title, xlabel="layer; its tensors in execution order", ylabel="squared error, relative")
    legend_beside(ax)
    return ax


def _mark_layers(ax: Axes, names: Sequence[str]) -> None:
    """Puts a tick at the first tensor of each layer, or of every few."""
    starts: dict[str, int] = {}
    for place, name in enumerate(names):
        found = LAYER_IN_NAME.search(name)
        if found:
            label = f"{found['half']} {found['number']}" if found["half"] else found["number"]
            starts.setdefault(label, place)
    labels = list(starts)[:: 1 + len(starts) // LAYER_TICKS]
    ax.set_xticks([starts[label] for label in labels], labels)


def quantisation_error(source: Source, original: Source, ax: Axes | None = None) -> Axes:
    """Σ(a − b)² / Σb² of each layer's matrices in `source`, against the `original` weights, by role and block type."""
    rounded = plan(read_checkpoint(open_source(source))).merged()
    originals = plan(read_checkpoint(open_source(original))).merged()
    roles: dict[str, int] = {}  # the row for each weight's name without its layer
    points: dict[str, list[tuple[float, int]]] = defaultdict(list)  # by block type
    for name, tensor in rounded.items():
        is_alike = name in originals and originals[name].shape == tensor.shape
        require(is_alike, f"{original}: it is another model; {name} differs")
        exact = originals[name].read()
        error = float((tensor.read() - exact).square().sum() / exact.square().sum())
        if exact.ndim > 1 and error:
            row = roles.setdefault(AROUND_ROLE.sub("", name), len(roles))
            points[tensor.kind].append((error, row))
    require(points, "the two have the same weights")

    ax = axes_or_new(ax, 8, 1.4 + 1.2 * ROW * len(roles))
    for kind, own in points.items():
        ax.semilogx(*np.transpose(own), "o", alpha=0.5, label=kind)
    ax.set_yticks(range(len(roles)), list(roles))
    ax.yaxis.set_inverted(True)
    ax.set(title="Quantisation error, one point for each tensor", xlabel="squared error, relative")
    legend_beside(ax)
    return ax


def training_curve(result: Mapping[str, Any] | Source, ax: Axes | None = None) -> Axes:
    """The loss of each step, each epoch and each validation, from `finetune`'s result or its log file."""
    path = result.get("log_file") if isinstance(result, Mapping) else result
    require(path, "this plot needs the result of finetune, or its log")
    log = [line for _, line in json_records(Path(str(path))).records if isinstance(line, dict) and "loss" in line]
    require(log, f"{path}: this is not a training log")
    steps = np.array([line["step"] for line in log])
    epochs = np.array([line["epoch"] for line in log])
    losses = np.array([line["loss"] for line in log])
    middles = [steps[epochs == epoch].mean() for epoch in np.unique(epochs)]
    means = [losses[epochs == epoch].mean() for epoch in np.unique(epochs)]

    ax = axes_or_new(ax)
    ax.plot(steps, losses, alpha=0.3, linewidth=0.8, label="step")
    ax.plot(middles, means, "o-", color="tab:blue", markersize=3, label="epoch")
    curve = {line["step"]: line["eval_loss"] for line in validated(cast(list[LogLine], log))}
    if curve:
        best = min(curve, key=curve.__getitem__)
        ax.plot(list(curve), list(curve.values()), "o-", color="tab:orange", markersize=3, label="validation")
        ax.plot(best, curve[best], "*", color="tab:red", markersize=12, label="exported")
    ax.set(title="Training loss", xlabel="step", ylabel="loss")
    ax.legend()
    return ax


def calibration(evaluation: Mapping[str, Any], label: str = "", ax: Axes | None = None) -> Axes:
    """Accuracy against the top probability, from `evaluate`. A point's area is its number of questions."""
    require("reliability" in evaluation, "this plot needs the evaluation of a decision model")
    bins = evaluation["reliability"]
    probabilities = [held["probability"] for held in bins]
    accuracies = [held["accuracy"] for held in bins]
    counts = np.array([held["questions"] for held in bins])

    ax = axes_or_new(ax, 5, 4.5)
    ax.axline((0, 0), (1, 1), color="grey", linewidth=0.8, linestyle="--")
    label = f"{label} (calibration error {evaluation['calibration_error']:.3f})".strip()
    ax.scatter(probabilities, accuracies, 10 + 300 * counts / counts.sum(), alpha=0.6, label=label)
    ax.set(title="Calibration", xlabel="top probability", ylabel="accuracy", xlim=(0, 1.05), ylim=(-0.05, 1.05))
    legend = ax.legend(loc="upper center", bbox_to_anchor=(0.5, -0.14), fontsize="small", markerscale=0.5)
    for text in legend.get_texts():
        text.set_parse_math(False)
    return ax
