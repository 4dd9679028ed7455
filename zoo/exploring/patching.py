"""Activation patching: how far each part of a clean run's activations moves a corrupted run."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from math import prod
from numbers import Real
from statistics import fmean
from typing import Literal, NamedTuple, get_args

import torch
from torch import Tensor

from refzoo.axes import Axes, axes_of
from refzoo.batching import TOKENS_IN_A_BATCH, TokenRow
from refzoo.display.showing import Shown, heading, note, table
from refzoo.loaders.progress import progress
from refzoo.model import AnyModel, eager
from refzoo.ops.errors import RefzooError, blame, require
from refzoo.patterns import Patterns
from refzoo.recording import chosen_paths
from refzoo.watching import hooked

from .hooks import capture, counting_heads
from .inputs import ROWS_IN_A_BATCH, TOKENS_WITH_GRADIENTS, even_batches, rows_of

Metric = Callable[[Tensor], Tensor | float]
By = Literal["position", "head", "both"]
AXES: dict[By, tuple[str, ...]] = {"position": ("position",), "head": ("head",), "both": ("head", "position")}
LARGEST_SHOWN = 5


@dataclass(repr=False)
class Effects(Shown):
    # The metric with that part patched, less the corrupted run's.
    effects: Tensor  # [modules, positions or heads], or [modules, heads, positions]
    paths: list[str]
    labels: list[str]  # of the last axis: the clean input's tokens, or the heads' numbers
    by: By
    is_estimate: bool
    clean: float  # the metric of each run as it is
    corrupted: float
    each: list["Effects"] = field(default_factory=list)  # those of the pairs, of which this is the mean

    @property
    def recovered(self) -> Tensor:
        """Each effect as a share of the gap between the two runs."""
        return self.effects / (self.clean - self.corrupted)

    def __repr__(self) -> str:
        axes = zip(self.effects.shape, ("module", *AXES[self.by]), strict=True)
        shape = " × ".join(f"{size} {name}s" for size, name in axes)
        return f"Effects({shape}, from {self.corrupted:.4g} to {self.clean:.4g})"

    def _html(self) -> str:
        largest = self.effects.abs().flatten().argsort(descending=True)[:LARGEST_SHOWN]
        rows = []
        for place in torch.stack(torch.unravel_index(largest, self.effects.shape), 1).tolist():
            module, *head, column = place
            label = column if self.by == "head" else f"{column} {self.labels[column]!r}"
            rows.append((self.paths[module], *head, label, float(self.effects[tuple(place)])))
        mean = f", as means of {len(self.each)} pairs" if len(self.each) > 1 else ""
        title = heading(f"The largest {'estimated ' if self.is_estimate else ''}effects{mean}")
        ends = f"The metric is {self.corrupted:.4g} for the corrupted input, and {self.clean:.4g} for the clean one."
        return title + table(rows, ("module", *AXES[self.by], "effect")) + note(ends)


class _Pair(NamedTuple):
    clean: TokenRow
    corrupted: TokenRow
    metric: Metric


@torch.inference_mode(False)
def patching_effects(
    model: AnyModel,
    clean: object,
    corrupted: object,
    pattern: Patterns,
    metric: Metric | Sequence[Metric],
    *,
    by: By = "position",
    estimate: bool = False,
    batch_size: int = ROWS_IN_A_BATCH,
) -> Effects:
    """Runs `corrupted` with one position or head of one module's output taken from `clean`, for each in turn.

    Each is an input of `activations`, or a list of them. The two of a pair must have equally many tokens. The result
    is the mean of the pairs, and has their own in `each`.

    `metric` takes one input's output, such as a language model's logits [T, V], and gives a number. A list has a metric
    for each pair. With `estimate`, each effect is the change in the activation times the metric's gradient in the
    corrupted run, which takes one backward pass for all.
    """
    require(by in get_args(By), f'by must be "position", "head" or "both", not {by!r}')
    model = eager(model)
    pairs = _pairs(rows_of(model, clean, "clean"), rows_of(model, corrupted, "corrupted"), metric)
    # Nothing reads a recurrent state in the pass that leaves it, so a patch there would have no effect.
    states = [module for module, axes in axes_of(model.module).items() if axes.is_state]
    paths = chosen_paths(model.module, (pattern,), without=states)

    tokens = TOKENS_WITH_GRADIENTS if estimate else TOKENS_IN_A_BATCH
    found: dict[int, Effects] = {}
    batches = list(even_batches([pair.clean for pair in pairs], batch_size, tokens))
    for batch in progress("Patching", "batches", batches):
        study = _Study(model, paths, by, [pairs[index] for index in batch])
        corrupted_values, effects = study.estimated() if estimate else study.exact(batch_size)
        effects = effects.unflatten(-1, study.shape).float()
        for index, own, *ends in zip(batch, effects, study.clean_values, corrupted_values, strict=True):
            heads = [str(head) for head in range(own.shape[1])]
            labels = heads if by == "head" else model.tokenizer.pieces(pairs[index].clean.ids)
            found[index] = Effects(own, paths, labels, by, estimate, ends[0], ends[1])
    return _mean([found[index] for index in range(len(pairs))])


def _pairs(cleans: list[TokenRow], corrupteds: list[TokenRow], metric: Metric | Sequence[Metric]) -> list[_Pair]:
    counts = f"clean has {len(cleans)} inputs, and corrupted {len(corrupteds)}"
    require(len(cleans) == len(corrupteds), f"{counts}; they must have equally many")
    metrics = metric if isinstance(metric, Sequence) else [metric] * len(cleans)
    wanted = "metric must be a function from the model's output to a number, or a list with one for each pair"
    require(len(metrics) == len(cleans) and all(map(callable, metrics)), wanted)
    pairs = list(map(_Pair, cleans, corrupteds, metrics))
    for index, (clean, corrupted, _) in enumerate(pairs):
        where = f"pair {index}: " if len(pairs) > 1 else ""
        counts = f"{where}clean has {len(clean.ids)} tokens, and corrupted {len(corrupted.ids)}"
        require(len(clean.ids) == len(corrupted.ids), f"{counts}; they must have equally many")
        require(clean.kind == corrupted.kind, f"{where}clean and corrupted must have equally many options or samples")
    return pairs


def _mean(each: list[Effects]) -> Effects:
    """Pairs of different lengths are aligned at their last tokens. A column is the mean of the pairs that have it."""
    effects, labels = [], []
    for column in range(-max(len(one.labels) for one in each), 0):
        present = [one for one in each if len(one.labels) >= -column]
        effects.append(torch.stack([one.effects[..., column] for one in present]).mean(0))
        names = {one.labels[column] for one in present}
        labels.append(names.pop() if len(names) == 1 else f"[{column}]")
    clean, corrupted = fmean(one.clean for one in each), fmean(one.corrupted for one in each)
    return replace(
        each[0], effects=torch.stack(effects, -1), labels=labels, clean=clean, corrupted=corrupted, each=each
    )


class _Study:
    """A batch of pairs of one length. Making it runs the clean inputs."""

    @torch.no_grad()
    def __init__(self, model: AnyModel, paths: Sequence[str], by: By, pairs: Sequence[_Pair]) -> None:
        self.model = model
        self.paths = paths
        self.pairs = pairs
        modules = {path: model.module.get_submodule(path) for path in paths}
        with counting_heads(modules.values()) as heads, capture(model.module, paths) as seen:
            self.clean_values = self._measured([pair.clean for pair in pairs], pairs).tolist()
        self.clean: dict[str, Tensor] = {}  # each module's output
        self.parts: dict[str, Tensor] = {}  # for each value of a row of that output, the number of its part
        known = axes_of(model.module)
        shapes = set()
        for path, module in modules.items():
            is_one = len(seen[path]) == 1 and isinstance(seen[path][0], Tensor)
            require(is_one and seen[path][0].is_floating_point(), f"{path} has no values to patch")
            (output,) = seen[path]
            with blame(path):
                numbers = []
                if by != "position":
                    numbers.append(_head_numbers(output, known.get(module), heads.get(module)))
                if by != "head":
                    numbers.append(_position_numbers(output, known.get(module), len(pairs[0].clean.ids)))
            shape = tuple(int(own.max()) + 1 for own in numbers)
            shapes.add(shape)
            self.clean[path] = output
            self.parts[path] = numbers[0] * shape[1] + numbers[1] if by == "both" else numbers[0]
        require(len(shapes) == 1, f"the modules differ in their numbers of {AXES[by][0]}s; study each kind alone")
        (self.shape,) = shapes

    def _measured(self, rows: Sequence[TokenRow], pairs: Sequence[_Pair]) -> Tensor:
        """Runs the rows, and gives the metric of each one's pair."""
        values = []
        for row, pair, output in zip(rows, pairs, self.model.run_rows(rows), strict=True):
            given = pair.metric(self.model.result_of(row, output))
            require(isinstance(given, Tensor | Real), f"metric must give a number, not {type(given).__name__}")
            value = torch.as_tensor(given, dtype=torch.float64, device="cpu")
            require(value.numel() == 1, f"metric must give one number, not a tensor {list(value.shape)}")
            keeps_gradient = value.requires_grad or not torch.is_grad_enabled()
            require(keeps_gradient, "an estimate needs a metric that keeps the gradient: give a tensor, not a float")
            values.append(value.reshape(()))
        return torch.stack(values)

    def _corrupted_values(self, pairs: Sequence[_Pair]) -> Tensor:
        return self._measured([pair.corrupted for pair in pairs], pairs)

    def _sums(self, path: str, values: Tensor) -> Tensor:
        """Values in the shape of a module's output, to their sums over each part, [pairs, parts]."""
        parts = self.parts[path].cpu().expand(values.shape[1:]).flatten()
        sums = torch.zeros(len(values), prod(self.shape), dtype=torch.float64)
        return sums.index_add_(1, parts, values.to("cpu", torch.float64).flatten(1))

    @torch.no_grad()
    def exact(self, batch_size: int) -> tuple[list[float], Tensor]:
        """The corrupted runs' metrics, and the effects [pairs, modules, parts]. Each row of a pass has one patch."""
        with capture(self.model.module, self.paths) as seen:
            unpatched = self._corrupted_values(self.pairs)
        effects = torch.zeros(len(self.pairs), len(self.paths), prod(self.shape), dtype=torch.float64)
        rows_at_once = max(1, min(batch_size, TOKENS_IN_A_BATCH // self.pairs[0].clean.size))
        for number, path in enumerate(progress("Patching", "modules", self.paths)):
            # A part that is the same in both runs has no effect, such as any before the first token that differs.
            patches = self._sums(path, self.clean[path] != seen.pop(path)[0]).nonzero()
            for start in range(0, len(patches), rows_at_once):
                pairs, parts = patches[start : start + rows_at_once].unbind(1)
                # This hook follows a user's patches, since the clean values have been through those already.
                with hooked(self.model.module, [path], partial(self._patched, pairs, parts)):
                    values = self._corrupted_values([self.pairs[index] for index in pairs.tolist()])
                effects[pairs, number, parts] = values - unpatched[pairs]
        return unpatched.tolist(), effects

    def _patched(self, pairs: Tensor, parts: Tensor, path: str, output: Tensor) -> Tensor:
        chosen = parts.to(output.device).view(-1, *[1] * (output.ndim - 1))
        return torch.where(self.parts[path] == chosen, self.clean[path][pairs.to(output.device)], output)

    @torch.enable_grad()
    def estimated(self) -> tuple[list[float], Tensor]:
        """As `exact`. No row reaches another, so the gradient of the metrics' sum is each row's own."""
        with capture(self.model.module, self.paths, keep_graph=True) as seen:
            unpatched = self._corrupted_values(self.pairs)
        outputs = [seen[path][0] for path in self.paths]
        gradients = torch.autograd.grad(unpatched.sum(), outputs, materialize_grads=True)
        effects = [
            self._sums(path, (self.clean[path] - output.detach()) * gradient)
            for path, output, gradient in zip(self.paths, outputs, gradients, strict=True)
        ]
        return unpatched.tolist(), torch.stack(effects, 1)


def _head_numbers(output: Tensor, axes: Axes | None, joined_heads: int | None) -> Tensor:
    if joined_heads:
        return _numbers_along(output, output.ndim - 1) // (output.shape[-1] // joined_heads)
    if axes is None or (axes.heads is None and output.ndim != 4):
        raise RefzooError("it has no axis of heads; '*.attend' has, and a linear layer's '*.readout'")
    return _numbers_along(output, axes.heads or 2)


def _position_numbers(output: Tensor, axes: Axes | None, tokens: int) -> Tensor:
    if axes is None or not axes.tokens or output.shape[axes.tokens[0]] != tokens:
        raise RefzooError("it has no row for each token")
    return _numbers_along(output, axes.tokens[0])


def _numbers_along(output: Tensor, axis: int) -> Tensor:
    """0, 1, 2 … in a shape that broadcasts to the output."""
    return torch.arange(output.shape[axis], device=output.device).view(-1, *[1] * (output.ndim - 1 - axis))
