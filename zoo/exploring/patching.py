"""Activation patching: how far each part of a clean run's activations moves a corrupted run."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from numbers import Real
from typing import Literal

import torch
from torch import Tensor, nn

from refzoo.loaders.progress import progress
from refzoo.ops import Attention
from refzoo.ops.errors import RefzooError, blame, require

from ..arguments import require_count
from ..axes import Axes, axes_of
from ..batching import TOKENS_IN_A_BATCH
from ..display import Shown, heading, note, table
from ..hooks import Patterns, capture, patch
from ..model import AnyModel
from .paths import chosen_paths
from .readers import Reader, Row, one_row, reader_of

Metric = Callable[[Tensor], Tensor | float]
By = Literal["position", "head"]
LARGEST_SHOWN = 5


@dataclass(repr=False)
class Effects(Shown):
    effects: Tensor  # [modules, positions or heads]: the metric with that part patched, less the corrupted run's
    paths: list[str]
    labels: list[str]  # the clean input's tokens, or the heads' numbers
    by: By
    is_estimate: bool
    clean: float  # the metric of each run as it is
    corrupted: float

    @property
    def recovered(self) -> Tensor:
        """Each effect as a share of the gap between the two runs."""
        return self.effects / (self.clean - self.corrupted)

    def __repr__(self) -> str:
        modules, parts = self.effects.shape
        return f"Effects({modules} modules × {parts} {self.by}s, from {self.corrupted:.4g} to {self.clean:.4g})"

    def _html(self) -> str:
        places = self.effects.abs().flatten().argsort(descending=True)[:LARGEST_SHOWN].tolist()
        rows = []
        for row, column in (divmod(place, len(self.labels)) for place in places):
            label = f"{column} {self.labels[column]!r}" if self.by == "position" else column
            rows.append((self.paths[row], label, float(self.effects[row, column])))
        title = heading(f"The largest {'estimated ' if self.is_estimate else ''}effects")
        ends = f"The metric is {self.corrupted:.4g} for the corrupted input, and {self.clean:.4g} for the clean one."
        return title + table(rows, ("module", self.by, "effect")) + note(ends)


@torch.inference_mode(False)
def patching_effects(
    model: AnyModel,
    clean: object,
    corrupted: object,
    pattern: Patterns,
    metric: Metric,
    *,
    by: By = "position",
    estimate: bool = False,
    batch_size: int = 16,
) -> Effects:
    """Runs `corrupted` with one position or head of one module's output taken from `clean`, for each in turn.

    The inputs are those of `activations`, and must have equally many tokens. `metric` takes one input's output, such
    as a language model's logits [T, V], and gives a number. With `estimate`, each effect is the change in the
    activation times the metric's gradient in the corrupted run, which takes one backward pass for all.
    """
    require(by in ("position", "head"), f'by must be "position" or "head", not {by!r}')
    require(callable(metric), "metric must be a function from the model's output to a number")
    reader = reader_of(model)
    with blame("clean"):
        clean_row = one_row(reader, clean)
    with blame("corrupted"):
        corrupted_row = one_row(reader, corrupted)
    counts = f"clean has {len(clean_row.ids)} tokens, and corrupted {len(corrupted_row.ids)}"
    require(len(clean_row.ids) == len(corrupted_row.ids), f"{counts}; they must have equally many")
    require(clean_row.kind == corrupted_row.kind, "clean and corrupted must have equally many options or samples")

    # Nothing reads a recurrent state in the pass that leaves it, so a patch there would have no effect.
    states = [module for module, axes in axes_of(reader.module).items() if axes.is_state]
    study = _Study(reader, chosen_paths(reader.module, (pattern,), without=states), metric, by)
    clean_value = study.record(clean_row)
    with torch.no_grad():
        corrupted_value = float(study.measure(corrupted_row, reader.run([corrupted_row])[0]))
    if estimate:
        effects = study.estimated(corrupted_row)
    else:
        effects = study.exact(corrupted_row, require_count("batch_size", batch_size)) - corrupted_value
    tokens = model.tokenizer.pieces(clean_row.ids)
    labels = tokens if by == "position" else [str(head) for head in range(effects.shape[1])]
    return Effects(effects.float(), list(study.clean), labels, by, estimate, clean_value, corrupted_value)


class _Study:
    def __init__(self, reader: Reader[AnyModel], paths: Sequence[str], metric: Metric, by: By) -> None:
        self.reader = reader
        self.root = reader.module
        self.paths = paths
        self.metric = metric
        self.by = by
        self.clean: dict[str, Tensor] = {}  # each module's output
        self.parts: dict[str, Tensor] = {}  # for each value of that output, the number of its position or head
        self.count = 0

    def measure(self, row: Row, output: Tensor) -> Tensor:
        given = self.metric(self.reader.as_answered(row, output))
        require(isinstance(given, Tensor | Real), f"metric must give a number, not {type(given).__name__}")
        value = torch.as_tensor(given)
        require(value.numel() == 1, f"metric must give one number, not a tensor {list(value.shape)}")
        return value.reshape(())

    @torch.no_grad()
    def record(self, row: Row) -> float:
        heads: dict[nn.Module, int] = {}

        def count_heads(attention: nn.Module, arguments: tuple[Tensor, ...]) -> None:
            heads[attention] = arguments[0].shape[2]

        modules = {path: self.root.get_submodule(path) for path in self.paths}
        with ExitStack() as stack:
            for module in modules.values():
                if isinstance(module, Attention):
                    stack.enter_context(module.register_forward_pre_hook(count_heads))
            seen = stack.enter_context(capture(self.root, self.paths))
            value = float(self.measure(row, self.reader.run([row])[0]))
        known = axes_of(self.root)
        for path, module in modules.items():
            is_one = len(seen[path]) == 1 and isinstance(seen[path][0], Tensor)
            require(is_one and seen[path][0].is_floating_point(), f"{path} has no values to patch")
            (self.clean[path],) = seen[path]
            with blame(path):
                self.parts[path] = self._parts(self.clean[path], known.get(module), heads.get(module), len(row.ids))
        counts = {int(parts.max()) + 1 for parts in self.parts.values()}
        require(len(counts) == 1, f"the modules differ in their numbers of {self.by}s; study each kind alone")
        (self.count,) = counts
        return value

    def _parts(self, output: Tensor, axes: Axes | None, joined_heads: int | None, tokens: int) -> Tensor:
        """Numbers that broadcast to the output."""
        if self.by == "head" and joined_heads:
            return torch.arange(output.shape[-1], device=output.device) // (output.shape[-1] // joined_heads)
        if self.by == "head" and (axes is None or (axes.heads is None and output.ndim != 4)):
            raise RefzooError("it has no axis of heads; '*.attend' has, and a linear layer's '*.readout'")
        if axes is None or (self.by == "position" and not (axes.tokens and output.shape[axes.tokens[0]] == tokens)):
            raise RefzooError("it has no row for each token")
        axis = (axes.heads or 2) if self.by == "head" else axes.tokens[0]
        return torch.arange(output.shape[axis], device=output.device).view(-1, *[1] * (output.ndim - 1 - axis))

    @torch.no_grad()
    def exact(self, row: Row, batch_size: int) -> Tensor:
        """The metric for each patch. Each row of a batch has another part patched."""
        values = torch.empty(len(self.clean), self.count, dtype=torch.float64)
        batches = torch.arange(self.count).split(max(1, min(batch_size, TOKENS_IN_A_BATCH // row.size)))
        for number, path in enumerate(progress("Patching", "modules", list(self.clean))):
            for batch in batches:
                with patch(self.root, {path: partial(self._patched, path, batch)}):
                    outputs = self.reader.run([row] * len(batch))
                values[number, batch] = values.new_tensor([float(self.measure(row, output)) for output in outputs])
        return values

    def _patched(self, path: str, batch: Tensor, output: Tensor) -> Tensor:
        chosen = batch.to(output.device).view(-1, *[1] * (output.ndim - 1))
        return torch.where(self.parts[path] == chosen, self.clean[path], output)

    def estimated(self, row: Row) -> Tensor:
        with torch.enable_grad(), capture(self.root, self.paths, keep_graph=True) as seen:
            value = self.measure(row, self.reader.run([row])[0])
        require(value.requires_grad, "an estimate needs a metric that keeps the gradient: give a tensor, not a float")
        outputs = [seen[path][0] for path in self.clean]
        gradients = torch.autograd.grad(value, outputs, materialize_grads=True)
        effects = torch.zeros(len(outputs), self.count, dtype=torch.float64)
        for number, (path, output, gradient) in enumerate(zip(self.clean, outputs, gradients, strict=True)):
            products = ((self.clean[path] - output.detach()) * gradient).to("cpu", torch.float64)
            effects[number].index_add_(0, self.parts[path].cpu().expand_as(products).flatten(), products.flatten())
        return effects
