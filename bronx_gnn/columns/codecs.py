"""A codec for each type of column. It reads the cells, fits the column's statistics and makes features of them."""

import abc
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy.sparse import csr_array

from bronx_gnn.columns.scaling import measure_scaling, scaled
from bronx_gnn.columns.tags import joined_tags, tags_in
from bronx_gnn.columns.words import hashed_words
from bronx_gnn.errors import BadInput
from bronx_gnn.graph.categories import NULLS, canonical, category_codes
from bronx_gnn.graph.features import Column, Scaling
from bronx_gnn.graph.raw import Features, row_blocks
from bronx_gnn.graph.records import SECONDS_IN_A_DAY
from bronx_gnn.tables.cells import Cells
from bronx_gnn.tables.table import is_text
from bronx_gnn.tables.times import read_dates

CURE = "Correct it, or name the column with --categorical or --drop-columns."


class Codec(abc.ABC):
    @abc.abstractmethod
    def read(self, cells: Cells, column: Column) -> Any:
        """Give the raw values, as a `RawColumn` has them."""

    @abc.abstractmethod
    def encode(self, values: Any, column: Column, scaling: str) -> Features:
        """Give a node's features. `scaling` is `data.scaling`."""

    def fit(self, values: Any, column: Column, is_amount: np.ndarray) -> Column:
        """Add the statistics of the training graph's values."""
        return column

    def as_numbers(self, values: Any, column: Column) -> np.ndarray:
        """Give `[rows, numbers]` that can be averaged over rows, with NaN for a blank."""
        return values


class Numbers(Codec):
    def read(self, cells: Cells, column: Column) -> np.ndarray:
        truths = cells.truths()
        return (cells.numbers(CURE) if truths is None else truths)[:, None]

    def fit(self, values: np.ndarray, column: Column, is_amount: np.ndarray) -> Column:
        fill = self._fill(values)

        def filled() -> Iterator[np.ndarray]:
            return (np.where(np.isnan(block), fill, block) for _, block in row_blocks(values))

        # Centring would fill a word's column in, but not one in which most nodes have a value of their own.
        is_full = sum(np.sum((block != 0) & (block != 1), axis=0) for block in filled()) > len(values) / 2
        scaling = measure_scaling(filled, values.shape, centred=is_amount | is_full)
        marks_missing = column.type != "list" and bool(np.isnan(values).any())
        return column.model_copy(update={"fill": fill, "scaling": scaling, "marks_missing": marks_missing})

    def _fill(self, values: np.ndarray) -> float:
        known = values[~np.isnan(values)]
        return float(np.median(known)) if len(known) else 0.0

    def encode(self, values: Any, column: Column, scaling: str) -> np.ndarray:
        values = np.asarray(values)
        blank = np.isnan(values)
        # In the values' own precision, since float32 would lose the last digits of a Unix time before it is centred.
        numbers = scaled(np.where(blank, column.fill, values), column.scaling, scaling)
        return np.hstack([numbers, blank] if column.marks_missing else [numbers], dtype=np.float32)


class Dates(Numbers):
    def read(self, cells: Cells, column: Column) -> np.ndarray:
        return read_dates(cells)[:, None] / SECONDS_IN_A_DAY


class Truths(Numbers):
    def read(self, cells: Cells, column: Column) -> np.ndarray:
        if cells.known.null_count == len(cells.values):
            return np.full((len(cells.values), 1), np.nan, np.float32)
        truths = cells.truths(or_digits=True)
        if truths is None:
            raise BadInput(f"{cells.table.name}: {cells.name} should hold true or false, as it did in training.")
        return truths[:, None].astype(np.float32)

    def fit(self, values: np.ndarray, column: Column, is_amount: np.ndarray) -> Column:
        unscaled = Scaling(shift=[0.0], scale=[1.0])  # At unit spread, a rare value would be a huge number.
        return super().fit(values, column, is_amount).model_copy(update={"scaling": unscaled})


class Lists(Numbers):
    def read(self, cells: Cells, column: Column) -> np.ndarray:
        return read_lists(cells, column.length)

    def _fill(self, values: np.ndarray) -> float:
        return 0.0


class Words(Codec):
    def read(self, cells: Cells, column: Column) -> pa.Array:
        return cells.text

    def encode(self, values: pa.Array, column: Column, scaling: str) -> csr_array:
        return hashed_words(values, column.length)

    def as_numbers(self, values: pa.Array, column: Column) -> np.ndarray:
        numbers = self.encode(values, column, "none").toarray()[:, : len(column.number_names)]
        numbers[values.is_null().to_numpy(False)] = np.nan
        return numbers


class Categories(Words):
    def read(self, cells: Cells, column: Column) -> pa.Array:
        """`\\N` and the like are blanks, unless a run has learned them as categories."""
        blanks = pa.array(sorted({*NULLS} - {*column.categories}), cells.text.type)
        return pc.if_else(pc.is_in(pc.utf8_lower(cells.text), blanks), None, cells.text)

    def fit(self, values: pa.Array, column: Column, is_amount: np.ndarray) -> Column:
        found = pc.value_counts(canonical(values.drop_null())).sort(by="values")
        fitted = {"categories": found.field("values").to_pylist(), "counts": found.field("counts").to_pylist()}
        return column.model_copy(update=fitted | {"pools_others": False})

    def encode(self, values: pa.Array, column: Column, scaling: str) -> csr_array:
        codes = category_codes(values, column.categories)
        if column.pools_others:
            codes = np.where((codes < 0) & pc.is_valid(values).to_numpy(False), len(column.categories), codes)
        rows = np.flatnonzero(codes >= 0)
        return csr_array((np.ones(len(rows), np.float32), (rows, codes[rows])), shape=(len(codes), column.width))


class Tags(Categories):
    def read(self, cells: Cells, column: Column) -> pa.Array:
        return joined_tags(cells)

    def fit(self, values: pa.Array, column: Column, is_amount: np.ndarray) -> Column:
        return super().fit(tags_in(values)[1], column, is_amount)

    def encode(self, values: pa.Array, column: Column, scaling: str) -> csr_array:
        rows, tags = tags_in(values)
        of_tags = super().encode(tags, column, scaling).tocoo()
        flags = csr_array((of_tags.data, (rows[of_tags.row], of_tags.col)), shape=(len(values), column.width))
        return flags.minimum(1)  # Several rare tags are one.


def categories_in(values: pa.Array, column: Column) -> pa.Array:
    """Give a categorical column's raw values, or each tag of them."""
    return tags_in(values)[1] if column.holds_tags else values


_CODECS = {"boolean": Truths(), "date": Dates(), "list": Lists(), "text": Words(), "categorical": Categories()}


def codec_of(column: Column) -> Codec:
    return Tags() if column.holds_tags else _CODECS.get(column.type) or Numbers()


def read_lists(cells: Cells, length: int | None) -> np.ndarray:
    """Read a list of `length` numbers from each cell. Without a length, all must be as long as the longest."""
    values = cells.values
    try:
        if is_text(values):  # As JSON or PostgreSQL writes a list, or as NumPy prints one.
            values = pc.split_pattern_regex(pc.utf8_trim(cells.text, "[]{} \n"), r"[,;\s]+")
        flat = pc.list_flatten(values)
        flat = flat if flat.type == pa.float32() else flat.cast(pa.float64(), safe=False)
    except pa.ArrowException:
        raise BadInput(f"{cells.table.name}: {cells.name} should hold lists of numbers. Leave it out.") from None
    lengths = pc.list_value_length(values).fill_null(0)
    length = length or pc.max(lengths).as_py() or 1
    problem = f"is not a list of {length} numbers. For indices, use --feature-file x.json."
    cells.require(pc.equal(lengths, length), problem)
    numbers = flat.to_numpy(False, True).reshape(len(values), length)
    too_large = np.abs(numbers) > np.finfo(np.float32).max
    cells.require(~too_large.any(axis=1), "holds a number that is infinite or too large. Correct it.")
    return numbers
