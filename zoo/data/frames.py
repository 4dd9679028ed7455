"""The rows of a typed table: a Parquet file, a pandas DataFrame, or a data set of the `datasets` package."""

import sys
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from refzoo.loaders.containers.json_files import parse_json
from refzoo.loaders.containers.settings import Settings
from refzoo.loaders.extras import require_extra
from refzoo.loaders.plain_numbers import plain
from refzoo.ops.errors import RefzooError, require

from .fields import column_name, row_of

ROWS_AT_ONCE = 32  # A row may hold a whole clip.
BUFFER_BYTES = 2**20
PANDAS_INDEX = "__index_level_0__"
SHOWN_AS_JSON = ("arguments", "tools", "documents", "state", "criteria")


class Frame(NamedTuple):
    rows: Iterable[Iterable[tuple[str, Any]]]  # Each is its cells, with their columns' names.
    classes: Mapping[str, list[str]]  # For each column that is a `ClassLabel`, the names that its numbers stand for.

    def plain_rows(self) -> Iterator[dict[str, Any]]:
        """The rows as JSON, apart from arrays of samples."""
        for cells in self.rows:
            yield row_of((column, self._plain_cell(column, value)) for column, value in cells)

    def _plain_cell(self, column: str, value: object) -> object:
        if column in self.classes and isinstance(number := plain(value), int):
            names = self.classes[column]
            return names[number] if 0 <= number < len(names) else None  # -1 marks no label.
        try:
            return _without_padding(value, column_name(column))
        except RefzooError as error:
            return RefzooError(f"{column}: {error}; give these rows as JSON Lines, or as a list of dicts")


def _without_padding(value: object, key: str, is_shown: bool = False) -> object:
    """Arrow gives each object of a column the keys of all the others, as nulls, and makes 3.0 of a 3 beside a 2.5.

    The nulls are dropped. A number cannot be restored, and that matters where the model `is_shown` it as text.
    """
    is_shown = (is_shown or key in SHOWN_AS_JSON) and key != "label"
    if isinstance(value, dict):
        has_null_option = key == "criteria" and None in value.values()
        require(not has_null_option, "an option has no description, so in a typed table it may be another row's")
        return {name: _without_padding(item, name, is_shown) for name, item in value.items() if item is not None}
    if isinstance(value, list | np.ndarray):
        is_matrix = isinstance(value, np.ndarray) and value.ndim > 1
        are_samples = not is_shown and (is_matrix or any(isinstance(plain(item), int | float) for item in value[:1]))
        return value if are_samples else [_without_padding(item, key, is_shown) for item in value]
    value = plain(value)
    if is_shown and isinstance(value, float):
        require(not value.is_integer(), f"{key} is {value}, which a typed table also makes of the integer {value:.0f}")
    return value


def frame_of(data: object) -> Frame | None:
    """None for anything else. A package that was never imported has made no object, so none is imported here."""
    pandas = sys.modules.get("pandas")
    if pandas and isinstance(data, pandas.DataFrame):
        filled = data.astype(object).where(data.notna(), None)
        return Frame((zip(data.columns, cells, strict=True) for cells in filled.itertuples(index=False)), {})

    datasets = sys.modules.get("datasets")
    is_the_package = "datasets.arrow_dataset" in sys.modules  # Many projects have a folder of that name.
    if datasets and is_the_package and isinstance(data, datasets.Dataset | datasets.IterableDataset):
        return _data_set(data)
    return None


def _data_set(data: Any) -> Frame:
    """`data` is of the `datasets` package, which publishes no types."""
    import datasets

    classes = {}
    for column, feature in (data.features or {}).items():
        if isinstance(feature, datasets.ClassLabel):
            classes[column] = feature.names
        if isinstance(feature, datasets.Audio):
            data = data.cast_column(column, datasets.Audio(decode=False))  # refzoo decodes it as it does any file.
    return Frame(map(_cells, data), classes)


def _cells(row: Any) -> Iterable[tuple[str, Any]]:
    require(isinstance(row, Mapping), "the Dataset's format gives no rows; call with_format(None) on it")
    return row.items()


def parquet_frame(path: Path) -> Frame:
    require_extra("train", "reading Parquet", only=["pyarrow"])
    from pyarrow import ArrowException, parquet

    def unreadable(error: Exception) -> RefzooError:
        return RefzooError(f"this Parquet file cannot be read ({error})")

    try:
        file = parquet.ParquetFile(path, buffer_size=BUFFER_BYTES, pre_buffer=False)
    except ArrowException as error:
        raise unreadable(error) from None

    def rows() -> Iterator[Iterable[tuple[str, Any]]]:
        try:
            for batch in file.iter_batches(ROWS_AT_ONCE, use_threads=False):
                names = batch.schema.names
                for cells in zip(*(column.to_pylist() for column in batch.columns), strict=True):
                    yield [(name, cell) for name, cell in zip(names, cells, strict=True) if name != PANDAS_INDEX]
        except (ArrowException, UnicodeDecodeError) as error:
            raise unreadable(error) from None
        finally:
            file.close()

    # `datasets` notes its features in the schema.
    noted = Settings(parse_json((file.schema_arrow.metadata or {}).get(b"huggingface", b"{}")))
    features = noted.section("info").section("features")
    classes = {
        column: features.section(column).texts("names")
        for column, feature in features.values.items()
        if isinstance(feature, dict) and feature.get("_type") == "ClassLabel"
    }
    return Frame(rows(), classes)
