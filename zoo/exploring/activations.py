"""The outputs of some modules for many inputs, each as if it had run alone."""

import reprlib
from collections.abc import Iterable, Mapping, Sequence

import torch
from torch import Tensor, nn

from refzoo.loaders.edits import classes_in, foreign_code
from refzoo.loaders.progress import progress
from refzoo.loaders.weights import skeleton
from refzoo.ops.errors import RefzooError, blame, require

from ..arguments import require_count
from ..axes import Axes, axes_of, language_heads
from ..batching import in_batches
from ..hooks import Patterns, hooked
from ..model import AnyModel
from .paths import chosen_paths
from .readers import Reader, Row, reader_of

Outputs = dict[str, Tensor]


def activations(
    model: AnyModel, inputs: Iterable[object], patterns: tuple[Patterns, ...], batch_size: int
) -> list[Outputs] | list[dict[str, Outputs]]:
    reader = reader_of(model)
    batch_size = require_count("batch_size", batch_size)
    paths = chosen_paths(reader.module, patterns)
    is_list = isinstance(inputs, Iterable) and not isinstance(inputs, str | bytes | Mapping | set | frozenset)
    require(is_list, f"give a list of inputs, not {reprlib.repr(inputs)}")
    by_input = []
    for index, given in enumerate(progress("Tokenizing", "inputs", inputs)):
        with blame(f"input {index}"):
            by_input.append(reader.rows(given))

    rows = [row for own in by_input for row in own.values()]
    results = iter(_Recorder(reader, paths).outputs(rows, batch_size))
    if reader.has_questions:
        return [{key: next(results) for key in own} for own in by_input]
    return list(results)


class _Recorder:
    def __init__(self, reader: Reader[AnyModel], paths: Sequence[str]) -> None:
        self.reader = reader
        root = reader.module
        known = axes_of(root)
        modules = {path: root.get_submodule(path) for path in paths}
        self.axes = {path: known.get(module, Axes()) for path, module in modules.items()}
        self.needs_output = any(head in modules.values() for head in language_heads(root))
        self.can_pad = not any(axes.is_state for axes in self.axes.values()) and not _has_other_code(reader.model, root)

    def outputs(self, rows: Sequence[Row], batch_size: int) -> list[Outputs]:
        shapes = [(row.kind, 0 if self.can_pad and row.clip is None else len(row.ids)) for row in rows]
        numbers = {shape: number for number, shape in enumerate(dict.fromkeys(shapes))}
        kinds = [numbers[shape] for shape in shapes]
        results: list[Outputs] = [{} for _ in rows]
        with progress("Recording", "rows", total=len(rows)) as bar:
            for batch in in_batches(self.reader.module, [row.size for row in rows], batch_size, kinds):
                self._record([rows[index] for index in batch], [results[index] for index in batch])
                bar.update(len(batch))
        return results

    @torch.no_grad()
    def _record(self, rows: Sequence[Row], results: Sequence[Outputs]) -> None:
        longest = max(len(row.ids) for row in rows)

        def record(path: str, output: object) -> None:
            if not isinstance(output, Tensor):
                raise RefzooError(f"{path} gives a {type(output).__name__}; refzoo.capture can read that")
            require(path not in results[0], f"{path} runs twice in one pass; refzoo.capture records each call")
            shared = output.expand(len(rows), *output.shape[1:])  # An encoder's table of offsets has one row for all.
            for row, values, result in zip(rows, shared, results, strict=True):
                for axis in self.axes[path].tokens if len(row.ids) < longest else ():
                    values = values.narrow(axis - 1, 0, len(row.ids))
                result[path] = values.to("cpu", memory_format=torch.contiguous_format, copy=True)

        with hooked(self.reader.module, self.axes, record):
            self.reader.run(rows, self.needs_output)


def _has_other_code(model: AnyModel, root: nn.Module) -> bool:
    """A module that the family does not have may mix the padding in, or hold its tokens on another axis."""
    return bool(foreign_code(root, classes_in(skeleton(model.config))))
