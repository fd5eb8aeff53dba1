"""A table to be read in batches, and the kinds of it that have types of their own: Parquet and data frames."""

import abc
import contextlib
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.dataset
import pyarrow.parquet as pq

from bronx_gnn import console
from bronx_gnn.errors import BadInput

MAX_COLUMNS = 100_000
_BATCH_ROWS = 1 << 18
_BATCH_BYTES = 16 << 20
_PARQUET_OPTIONS = {"arrow_extensions_enabled": True, "coerce_int96_timestamp_unit": "us"}
"""For UUIDs, and for Spark's times, which as nanoseconds would wrap round outside the years 1677 to 2262."""


def plain(name: str) -> str:
    """A column's name without what varies from one export to the next, as Neo4j's id space does."""
    return re.sub(r"[\s_\-]+|(?<=_ID)\(\w+\)$", "", name).casefold()


class Table(abc.ABC):
    is_text = False
    starts_with_id = True
    """Whether its first column names nodes. Its reader says so once it knows."""
    index_columns: Sequence[str] = ()
    """The columns that were a data frame's index."""
    known_roles: Mapping[str, str] | None = None
    """The columns of `id` and `time`, or of `source` and `destination`, where they are settled beforehand."""
    categories: Sequence[str] = ()
    """Columns that are categories, whatever they look like."""

    def __init__(self, name: str, columns: list[str], origin: "Table | None" = None) -> None:
        """`origin` is a table that this one stands for, row by row."""
        self.name = name
        self.columns = columns
        self._origin = origin
        if origin is not None:
            self.is_text = origin.is_text
            self.index_columns = origin.index_columns
        if len(columns) > MAX_COLUMNS:
            raise BadInput(f"{name} has {len(columns):,} columns, and the limit is {MAX_COLUMNS:,}.")
        repeated = [column for column, count in Counter(columns).items() if count > 1]
        if repeated:
            raise BadInput(f'{name} has two columns named "{repeated[0]}". Rename one.')

    @property
    def remarks(self) -> list[str]:
        """How the file was understood, where it was not plain."""
        return self._origin.remarks if self._origin else []

    @property
    def title(self) -> str:
        return self.name + (f" ({', '.join(self.remarks)})" if self.remarks else "")

    @abc.abstractmethod
    def batches(self, columns: Sequence[str]) -> Iterator[pa.Table]:
        """Yield the rows of these columns, in one batch or more."""

    def sample(self, columns: Sequence[str]) -> list[pa.Array]:
        """The first batch of each column."""
        batch = next(filter(len, self.batches(columns)), None) or next(self.batches(columns))
        return [decoded(column) for column in batch.columns]

    def where(self, row: int) -> str:
        """The place of a row, for a message. `row` counts the data from 0."""
        return self._origin.where(row) if self._origin else f"{self.name}, row {row + 1}"

    def find(self, *names: str) -> str | None:
        """Give the column that matches the first of these names to match any, exactly or in its `plain` form."""
        for name in names:
            if name in self.columns:
                return name
            alike = [column for column in self.columns if plain(column) == plain(name)]
            if len(alike) == 1:
                return alike[0]
        return None

    def need(self, name: str, option: str) -> str:
        found = self.find(name)
        if found is None:
            known = console.listing(self.columns, 20)
            raise BadInput(f'{self.name} has no column "{name}" for {option}. It has: {known}.')
        return found


class TypedTable(Table):
    def __init__(self, name: str, dataset: Any, index_columns: Sequence[Any]) -> None:
        super().__init__(name, dataset.schema.names)
        self._dataset = dataset
        self.index_columns = [each for each in index_columns if isinstance(each, str)]
        ranges = (each for each in index_columns if isinstance(each, dict) and each["name"] is not None)
        is_whole = len(getattr(dataset, "files", ())) == 1
        self.range_index = next((each for each in ranges if is_whole and str(each["name"]) not in self.columns), None)

    @classmethod
    def of_parquet(cls, path: Path, name: str) -> "TypedTable":
        with _reading(name):
            parquet = pyarrow.dataset.ParquetFileFormat(**_PARQUET_OPTIONS)
            dataset = pyarrow.dataset.dataset(path, format=parquet, partitioning="hive")
            if not dataset.files:
                raise BadInput(f"{name} holds no Parquet file. Check the path.")
            # The first file's schema would do, but that a column of nulls has no type, and Hive's `007` becomes 7.
            schemas = [fragment.physical_schema for fragment in dataset.get_fragments()]
            stored = pa.unify_schemas(schemas, promote_options="permissive")
            keys = pa.schema((key, pa.string()) for key in dataset.schema.names if key not in stored.names)
            layout = pyarrow.dataset.partitioning(keys, flavor="hive") if keys else None
            whole = pyarrow.dataset.dataset(path, pa.schema([*stored, *keys]), parquet, partitioning=layout)
            return cls(name, whole, (stored.pandas_metadata or {}).get("index_columns", []))

    @classmethod
    def of_frame(cls, frame: Any, name: str) -> "TypedTable":
        """Wrap a pandas frame, or anything that Arrow takes. An index is a column, unless it only counts the rows."""
        with _reading(name):
            index = []
            if hasattr(frame, "reset_index"):
                index = [level for level in frame.index.names if level is not None and level not in frame.columns]
                frame = frame.reset_index(drop=not index) if any(frame.index.names) else frame
                frame = pa.Table.from_pandas(frame.rename(columns=str))
            return cls(name, pyarrow.dataset.dataset(pa.table(frame)), list(map(str, index)))

    def batches(self, columns: Sequence[str]) -> Iterator[pa.Table]:
        schema = pa.schema(map(self._dataset.schema.field, columns))
        yield schema.empty_table()
        with _reading(self.name):
            if isinstance(self._dataset, pyarrow.dataset.FileSystemDataset):
                for fragment in self._dataset.get_fragments():
                    yield from _batches_of_file(fragment, schema)
                return
            fields = {name: pyarrow.dataset.field(name) for name in columns}  # A name with a dot is not a path.
            for batch in self._dataset.to_batches(columns=fields, batch_size=_BATCH_ROWS):
                yield pa.Table.from_batches([batch])

    def count_rows(self) -> int:
        with _reading(self.name):
            return self._dataset.count_rows()


def _batches_of_file(fragment: Any, schema: pa.Schema) -> Iterator[pa.Table]:
    """Read one Parquet file. A data set's own scanner would read ahead without bound while its reader is busy."""
    keys = pyarrow.dataset.get_partition_keys(fragment.partition_expression)
    with pq.ParquetFile(fragment.path, buffer_size=1 << 18, pre_buffer=False, **_PARQUET_OPTIONS) as file:
        stored = [name for name in schema.names if name in file.schema_arrow.names]
        others = {each.name: pa.scalar(keys.get(each.name), each.type) for each in schema if each.name not in stored}
        rows = _BATCH_BYTES * file.metadata.num_rows // Path(fragment.path).stat().st_size
        for batch in file.iter_batches(max(1, min(rows, _BATCH_ROWS)), columns=stored, use_threads=False):
            columns = [batch[name] if name in stored else pa.repeat(others[name], len(batch)) for name in schema.names]
            yield pa.table(columns, schema.names).cast(schema)


@contextlib.contextmanager
def _reading(name: str) -> Iterator[None]:
    try:
        yield
    except BadInput:
        raise
    except (OSError, pa.ArrowException, TypeError, ValueError, OverflowError) as error:
        raise BadInput(f"{name} cannot be read as a table: {str(error).splitlines()[0][:300]}") from None


def _dense_vectors(vectors: pa.StructArray) -> pa.Array:
    """Turn Spark's vectors into lists. A sparse one has a size and the indices of its values."""
    _, sizes, indices, values = vectors.flatten()
    counts = pc.list_value_length(values).fill_null(0)
    offsets = np.pad(pc.coalesce(sizes, counts).to_numpy().cumsum(), (1, 0))
    rows = np.repeat(np.arange(len(vectors)), counts)
    places = np.arange(len(rows)) - np.searchsorted(rows, rows)
    places[sizes.is_valid().to_numpy(False)[rows]] = pc.list_flatten(indices).to_numpy()
    numbers = np.zeros(offsets[-1])
    numbers[offsets[rows] + places] = pc.list_flatten(values).to_numpy(False)
    return pa.LargeListArray.from_arrays(offsets, numbers, mask=vectors.is_null())


def is_text(values: pa.Array) -> bool:
    return pa.types.is_string(values.type) or pa.types.is_large_string(values.type)


def has_lists(values: pa.Array) -> bool:
    return hasattr(values.type, "value_type") and not pa.types.is_map(values.type)


def decoded(column: pa.ChunkedArray) -> pa.Array:
    """Give a column in one piece, with categories spelt out, text in one type, and Spark's vectors as lists."""
    if pa.types.is_struct(column.type) and column.type.names == ["type", "size", "indices", "values"]:
        return _dense_vectors(column.combine_chunks())
    if pa.types.is_dictionary(column.type):
        column = column.cast(column.type.value_type)
    if pa.types.is_null(column.type) or is_text(column) or pa.types.is_string_view(column.type):
        column = column.cast(pa.large_string() if column.nbytes >= 2**31 else pa.string())
    return column.combine_chunks()
