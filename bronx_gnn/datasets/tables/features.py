"""Which columns of a node table are features, and their values."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import scipy.sparse
from scipy.sparse import csr_array

from bronx_gnn.datasets.tables.cells import Cells, first, is_text
from bronx_gnn.datasets.tables.ids import looks_like_id
from bronx_gnn.errors import BadInput
from bronx_gnn.graph.vocabulary import Column, FeatureInfo
from bronx_gnn.graph.whole import Features

MAX_CATEGORIES = 10_000
MAX_WIDTH = 1_000_000
_MOST_DENSE_CATEGORIES = 256
_FEWEST_WORDS, _MOST_DENSITY = 100, 0.15
_CURE = "Correct it, or name the column with --categorical or --drop-columns."


def reason_to_leave_out(cells: Cells, labels: np.ndarray, labelled: np.ndarray) -> str | None:
    """Of a column that the user has not named."""
    if _is_list(cells):
        return None
    if pa.types.is_nested(cells.values.type) or pa.types.is_binary(cells.values.type):
        return "an unknown type"
    known, distinct = len(cells.text) - cells.text.null_count, pc.count_distinct(cells.text).as_py()
    if not known:
        return "empty"
    if looks_like_id(cells.name) and not _is_fractional(cells):
        return "an id or a name"
    if cells.looks_like_times():
        return "a date"
    if cells.share_of_numbers() <= 0.5:
        if distinct > MAX_CATEGORIES or distinct > max(10, known / 2):
            return "an id or a name"
    elif distinct == known > 20 and _counts_or_is_long(cells):
        return "an id or a name"
    return "the label again" if _repeats(cells, distinct, labels[labelled], labelled) else None


def _is_fractional(cells: Cells) -> bool:
    """A price index is no id."""
    return cells.share_of_numbers() == 1 and pc.any(pc.match_substring_regex(cells.text, r"[.,]\d*[1-9]")).as_py()


def _counts_or_is_long(cells: Cells) -> bool:
    if not pc.all(pc.match_substring_regex(cells.text, r"^\d+$")).as_py():
        return False
    numbers = cells.numbers(_CURE)
    return np.nanmax(numbers) - np.nanmin(numbers) + 1 == np.sum(~np.isnan(numbers)) or np.nanmin(numbers) >= 1e14


def _repeats(cells: Cells, distinct: int, labels: np.ndarray, labelled: np.ndarray) -> bool:
    """Whether the column's values and the labels match one to one, as a class's name and its code do."""
    if len(labels) < 20:
        return False
    if labels.dtype.kind == "f":
        return cells.share_of_numbers() == 1 and np.array_equal(cells.numbers(_CURE)[labelled], labels)
    if distinct > labels.max() + 2:
        return False
    codes = cells.text.dictionary_encode(null_encoding="encode").indices.to_numpy()[labelled]
    return 1 < len(np.unique(codes * (labels.max() + 1) + labels)) == len(np.unique(codes)) == len(np.unique(labels))


def fit_column(cells: Cells, *, categorical: bool) -> Column:
    if _is_list(cells) and not categorical:
        return Column(name=cells.name, kind="list", length=_lists(cells, None).shape[1])
    truths = None if categorical else cells.truths()
    if truths is None and (categorical or cells.share_of_numbers() <= 0.5):
        if len(categories := pc.unique(_categories(cells).drop_null())) > MAX_CATEGORIES:
            raise BadInput(
                f"{cells.table.name}: {cells.name} has {len(categories):,} categories, and the limit is "
                f"{MAX_CATEGORIES:,}. Leave it out."
            )
        return Column(name=cells.name, kind="categorical", categories=sorted(categories.to_pylist()))
    numbers = cells.numbers(_CURE) if truths is None else truths
    missing = np.isnan(numbers)
    fill = 0.0 if missing.all() else float(np.median(numbers[~missing]))
    return Column(
        name=cells.name, kind="numeric" if truths is None else "boolean", fill=fill, marks_missing=missing.any()
    )


def encode(cells: Cells, column: Column, nodes: int, notes: list[str]) -> Features:
    """Nodes past the table's rows have nothing known."""
    if column.kind == "categorical":
        codes = pc.index_in(text := _categories(cells), pa.array(column.categories, text.type))
        if unseen := codes.null_count - text.null_count:
            notes.append(f"{unseen:,} values of {column.name} are new categories, read as blank")
        rows = np.flatnonzero(codes.is_valid().to_numpy(False))
        ones = np.ones(len(rows), np.float32)
        return csr_array((ones, (rows, codes.drop_null().to_numpy())), shape=(nodes, column.width))
    if column.kind == "list":
        given = _lists(cells, column.length)
    elif column.kind == "numeric":
        given = cells.numbers(_CURE)[:, None]
    elif (truths := cells.truths(or_digits=True)) is not None or cells.text.null_count == len(cells.text):
        given = np.full((len(cells.text), 1), np.nan) if truths is None else truths[:, None]
    else:
        raise BadInput(f"{cells.table.name}: {cells.name} should hold true or false, as it did in training.")
    values = np.pad(given.astype(np.float32), ((0, nodes - len(given)), (0, 0)), constant_values=np.nan)
    missing = np.isnan(values)
    values[missing] = column.fill
    return np.hstack([values, missing], dtype=np.float32) if column.marks_missing else values


def join(pieces: Sequence[Features], columns: Sequence[Column], like: FeatureInfo | None) -> Features:
    """Sparse for a bag of words, however it came, or beside a sparse matrix or many categories. A matrix is last."""
    if (width := sum(piece.shape[1] for piece in pieces)) > MAX_WIDTH:
        raise BadInput(f"There are {width:,} features, and the limit is {MAX_WIDTH:,}. Leave some out.")
    if like is None:
        bag = _is_bag_of_words([piece for piece in pieces if isinstance(piece, np.ndarray)])
        sparse_matrix = len(pieces) > len(columns) and not isinstance(pieces[-1], np.ndarray)
        sparse = bag or sparse_matrix or sum(len(column.categories) for column in columns) > _MOST_DENSE_CATEGORIES
    else:
        bag, sparse = not any(like.shift), like.layout == "sparse"
    if sparse:
        return scipy.sparse.hstack(
            [csr_array(piece) if bag else _stored_in_full(piece) for piece in pieces], format="csr"
        )
    dense = [piece if isinstance(piece, np.ndarray) else piece.toarray() for piece in pieces]
    return dense[0] if len(dense) == 1 else np.hstack(dense)


def _is_bag_of_words(pieces: Sequence[np.ndarray]) -> bool:
    if sum(piece.shape[1] for piece in pieces) < _FEWEST_WORDS or any(piece.min() < 0 for piece in pieces):
        return False
    return sum(map(np.count_nonzero, pieces)) < _MOST_DENSITY * sum(piece.size for piece in pieces)


def _stored_in_full(piece: Features) -> csr_array:
    """Zeros too, so that centring the stored values centres them all."""
    if not isinstance(piece, np.ndarray):
        return piece
    rows, width = piece.shape
    return csr_array((piece.ravel(), np.tile(np.arange(width), rows), np.arange(rows + 1) * width), shape=piece.shape)


def _categories(cells: Cells) -> pa.Array:
    return pc.utf8_lower(cells.text)


def _is_list(cells: Cells) -> bool:
    if is_text(cells.values):
        return bool(pc.all(pc.match_substring_regex(cells.text[:100], r"^\[[-+\d.eE,\s]*\]$")).as_py())
    return hasattr(cells.values.type, "value_type")


def _lists(cells: Cells, length: int | None) -> np.ndarray:
    values = cells.values
    try:
        if is_text(values):  # As JSON writes a list, or as NumPy prints one.
            inside = pc.utf8_trim(cells.text, "[] \n")
            values = pc.split_pattern_regex(inside, r"[,\s]+")
        lengths, flat = (
            pc.list_value_length(values).fill_null(0),
            pc.list_flatten(values).cast(pa.float32(), safe=False),
        )
    except pa.ArrowException:
        raise BadInput(f"{cells.table.name}: {cells.name} should hold lists of numbers. Leave it out.") from None
    length = length or pc.max(lengths).as_py() or 1
    if (row := first(pc.not_equal(lengths, length))) is not None:
        raise cells.refusal(row, f"is not a list of {length} numbers, as others are. For indices, use --feature-file.")
    return flat.to_numpy(False).reshape(len(values), length)
