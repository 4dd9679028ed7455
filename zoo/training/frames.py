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

ROWS_AT_ONCE = 32  # A row may hold a whole clip.
BUFFER_BYTES = 2**20


class Frame(NamedTuple):
    """Its rows are JSON, apart from arrays of samples."""

    rows: Iterable[Mapping[str, Any]]
    classes: Mapping[str, list[str]]  # For each column that is a `ClassLabel`, the names that its numbers stand for.
    is_arrow: bool = True  # Arrow gives each object of a column all the keys that any has, with null for its own gaps.

    def plain_rows(self) -> Iterator[dict[str, Any]]:
        for row in self.rows:
            require(isinstance(row, Mapping), "the Dataset's format gives no rows; call with_format(None) on it")
            found = {name: _plain_value(value, self.is_arrow) for name, value in row.items()}
            for column, names in self.classes.items():
                number = plain(found.get(column))
                if isinstance(number, int):
                    found[column] = names[number] if 0 <= number < len(names) else None  # -1 marks no label.
            yield found


def _plain_value(value: object, drops_nulls: bool) -> object:
    if isinstance(value, list) and value and isinstance(value[0], int | float):
        return value  # Samples are many, and hold nothing to change.
    if isinstance(value, list) or (isinstance(value, np.ndarray) and value.dtype == object):
        return [_plain_value(item, drops_nulls) for item in value]
    if isinstance(value, dict):
        # An option of a question may have null for its description.
        return {
            key: _plain_value(item, drops_nulls and key != "criteria")
            for key, item in value.items()
            if item is not None or not drops_nulls
        }
    return value


def frame_of(data: object) -> Frame | None:
    """None for anything else. A package that was never imported has made no object, so none is imported here."""
    pandas = sys.modules.get("pandas")
    if pandas and isinstance(data, pandas.DataFrame):
        if not data.columns.is_unique:
            raise RefzooError(f"two columns are named {data.columns[data.columns.duplicated()][0]}")
        filled = data.astype(object).where(data.notna(), None)
        rows = (dict(zip(data.columns, cells, strict=True)) for cells in filled.itertuples(index=False))
        return Frame(rows, {}, is_arrow=False)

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
    return Frame(data, classes)


def parquet_frame(path: Path) -> Frame:
    require_extra("train", "reading Parquet", only=["pyarrow"])
    from pyarrow import ArrowException, parquet

    def unreadable(error: Exception) -> RefzooError:
        return RefzooError(f"this Parquet file cannot be read ({error})")

    try:
        file = parquet.ParquetFile(path, buffer_size=BUFFER_BYTES, pre_buffer=False)
    except ArrowException as error:
        raise unreadable(error) from None

    def rows() -> Iterator[dict[str, Any]]:
        names = [name for name in file.schema_arrow.names if not name.startswith("__index_level_")]  # pandas' index
        try:
            for batch in file.iter_batches(ROWS_AT_ONCE, columns=names, use_threads=False):
                yield from batch.to_pylist()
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
