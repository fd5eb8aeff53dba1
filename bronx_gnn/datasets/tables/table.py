"""A table to be read in batches, and the kinds of it that have types of their own: Parquet and data frames."""

import abc
import contextlib
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.dataset

from bronx_gnn import console
from bronx_gnn.errors import BadInput

MAX_COLUMNS = 100_000
_BATCH_ROWS = 1 << 20


def plain(name: str) -> str:
    """A column's name without what varies from one export to the next."""
    return re.sub(r"[\s_\-]+", "", name).casefold()


class Table(abc.ABC):
    name: str
    columns: list[str]
    remarks: Sequence[str] = ()
    """What was made of the file, where it was not plain."""
    is_text = False

    @abc.abstractmethod
    def batches(self, columns: Sequence[str]) -> Iterator[pa.Table]:
        """At least one."""

    def where(self, row: int) -> str:
        """For a message. `row` counts the data from 0."""
        return f"{self.name}, row {row + 1}"

    def find(self, name: str) -> str | None:
        if name in self.columns:
            return name
        alike = [column for column in self.columns if plain(column) == plain(name)]
        return alike[0] if len(alike) == 1 else None

    def need(self, name: str, option: str) -> str:
        if (found := self.find(name)) is None:
            raise BadInput(
                f'{self.name} has no column "{name}" for {option}. It has: {console.listing(self.columns, 20)}.'
            )
        return found

    def _check_columns(self) -> None:
        if len(self.columns) > MAX_COLUMNS:
            raise BadInput(f"{self.name} has {len(self.columns):,} columns, and the limit is {MAX_COLUMNS:,}.")
        seen: set[str] = set()
        for column in self.columns:
            if column in seen:
                raise BadInput(f'{self.name} has two columns named "{column}". Rename one.')
            seen.add(column)


class TypedTable(Table):
    def __init__(self, name: str, dataset: Any) -> None:
        self.name, self._dataset, self.columns = name, dataset, dataset.schema.names
        self._check_columns()

    @classmethod
    def of_parquet(cls, path: Path, name: str) -> "TypedTable":
        with _reading(name):
            dataset = pyarrow.dataset.dataset(path, format="parquet", partitioning="hive")
            if not dataset.files:
                raise BadInput(f"{name} holds no Parquet file. Check the path.")
            # The first file's schema would do, but that a column of nulls has no type, and Hive's `007` becomes 7.
            schemas = [fragment.physical_schema for fragment in dataset.get_fragments()]
            stored = pa.unify_schemas(schemas, promote_options="permissive")
            keys = pa.schema((key, pa.string()) for key in dataset.schema.names if key not in stored.names)
            layout = pyarrow.dataset.partitioning(keys, flavor="hive") if keys else None
            return cls(name, pyarrow.dataset.dataset(path, pa.schema([*stored, *keys]), "parquet", partitioning=layout))

    @classmethod
    def of_frame(cls, frame: Any, name: str) -> "TypedTable":
        """pandas, or anything that Arrow can take. An index with a name is a column."""
        with _reading(name):
            if hasattr(frame, "reset_index"):
                named = any(level is not None and level not in frame.columns for level in frame.index.names)
                frame = pa.Table.from_pandas(
                    frame.reset_index(drop=not named).rename(columns=str), preserve_index=False
                )
            return cls(name, pyarrow.dataset.dataset(pa.table(frame)))

    def batches(self, columns: Sequence[str]) -> Iterator[pa.Table]:
        yield self._dataset.schema.empty_table().select(list(columns))
        with _reading(self.name):
            fields = {name: pyarrow.dataset.field(name) for name in columns}  # A name with a dot is not a path.
            for batch in self._dataset.to_batches(columns=fields, batch_size=_BATCH_ROWS):
                yield pa.Table.from_batches([batch])


@contextlib.contextmanager
def _reading(name: str) -> Iterator[None]:
    try:
        yield
    except BadInput:
        raise
    except (OSError, pa.ArrowException, TypeError, ValueError) as error:
        raise BadInput(f"{name} cannot be read as a table: {str(error).splitlines()[0][:300]}") from None
