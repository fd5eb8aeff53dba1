"""Fitting a group of features to the training graph. A part's own statistics would tie results to the cut."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from bronx_gnn.columns.codecs import codec_of
from bronx_gnn.columns.scaling import measure_scaling
from bronx_gnn.graph.features import MOST_UNNAMED_AMOUNTS, Column, FeatureSchema, Matrix, Scaling
from bronx_gnn.graph.raw import (
    FEWEST_WORDS,
    Features,
    RawFeatures,
    SparseColumn,
    count_nonzero,
    is_bag_of_words,
    row_blocks,
)

_MOST_DENSE_CATEGORIES = 256
_BYTES_IN_A_WORD = 6
_ONE_AMOUNT = np.ones(1, bool)
_STRAY_SHARE = 0.01
_STRAY_COUNT = 5
"""Fewer nodes than both say nothing of a column."""


def fit_features(features: RawFeatures) -> FeatureSchema:
    """Fit a group of features. It is sparse for a bag of words, or beside a sparse matrix, text or many categories."""
    matrix = features.matrix
    nodes = features.rows
    numbers = [raw.values for raw in features.columns if not raw.column.holds_text]
    if features.columns and isinstance(matrix, np.ndarray):
        numbers.append(matrix)
    bag = is_bag_of_words(numbers)
    amounts = iter(_find_amounts(numbers) if bag else [np.ones(each.shape[1], bool) for each in numbers])
    columns = [
        codec_of(column).fit(values, column, _ONE_AMOUNT if column.holds_text else next(amounts))
        for column, values in features.columns
    ]

    width = sum(column.width for column in columns) + (0 if matrix is None else matrix.shape[1])
    categories = sum(len(column.categories) for column in columns)
    texts = [raw.values for raw in features.columns if raw.column.type == "text"]
    sparse = bag or bool(texts) or isinstance(matrix, csr_array) or categories > _MOST_DENSE_CATEGORIES
    entries = nodes * width
    if sparse:
        entries = count_nonzero(numbers) if bag else sum(each.size for each in numbers)
        entries += nodes * sum(column.is_categorical for column in columns)
        entries += sum(text.nbytes for text in texts) // _BYTES_IN_A_WORD
        entries += matrix.nnz if isinstance(matrix, csr_array) else 0
    return FeatureSchema(
        columns=columns,
        matrix=None if matrix is None else _fit_matrix(matrix, features.names, sparse=sparse, alone=not columns),
        layout="sparse" if sparse else "dense",
        entries=entries,
    )


def _fit_matrix(matrix: Features, names: Sequence[str], *, sparse: bool, alone: bool) -> Matrix:
    is_centred = _find_amounts([matrix])[0] if sparse else np.ones(matrix.shape[1], bool)
    scaling = measure_scaling(lambda: (block for _, block in row_blocks(matrix)), matrix.shape, is_centred)
    if is_centred.any() or not alone:  # At unit spread, rare words would drown the other features.
        scaling = scaling.model_copy(update={"scale": np.where(is_centred, scaling.scale, 1.0).tolist()})
    return Matrix(sparse=isinstance(matrix, csr_array), scaling=scaling, names=list(names))


def fit_summaries(summaries: RawFeatures) -> FeatureSchema:
    """Fit the summaries as amounts. A node without such edges then has zeros, which take no room."""
    columns = []
    entries = 0
    for column, values in summaries.columns:
        fitted = codec_of(column).fit(np.asarray(values), column, _ONE_AMOUNT)
        is_sparse = isinstance(values, SparseColumn)
        origin = 0.0 if is_sparse and column.type == "count" else fitted.fill
        scaling = fitted.scaling.model_copy(update={"shift": [origin]})
        entries += len(values.rows) if is_sparse else int(np.sum(np.abs(values - origin) > 0))
        columns.append(fitted.model_copy(update={"scaling": scaling, "is_amount": True, "marks_missing": False}))
    return FeatureSchema(columns=columns, layout="sparse" if is_sparse else "dense", entries=entries)


def fit_attribute(column: Column, values: np.ndarray) -> Column:
    """Fit the scale of an edge's numbers, which are `[edges, length]`."""
    statistics = []
    for numbers in values.T.astype(np.float64):
        numbers = np.sort(numbers[~np.isnan(numbers)])  # So that the order of the rows does not change the rounding.
        if not numbers.any():
            statistics.append((1.0, 0.0, 1.0))
            continue
        unit = np.median(np.abs(numbers[numbers != 0]))
        tamed = np.arcsinh(numbers / unit)
        statistics.append((unit, tamed.mean(), tamed.std() if np.ptp(numbers) else 1.0))
    units, shift, scale = np.transpose(statistics).tolist()
    return column.model_copy(update={"scaling": Scaling(shift=shift, scale=scale, unit=units)})


class _Tally(NamedTuple):
    """Counts of each column's values by their sort, and the sum of their sizes."""

    nonzero: np.ndarray
    negative: np.ndarray
    fractional: np.ndarray
    above_one: np.ndarray
    total: np.ndarray


def _find_amounts(matrices: Sequence[Features]) -> list[np.ndarray]:
    """Mark the columns that are amounts, and not words or one-hot codes, in sparse features that lie side by side.

    Rows of words are scaled to length 1. An amount among them would drown the others, and lose its own size.
    """
    rows = matrices[0].shape[0]
    tally = _Tally(*np.hstack([sum(_tallies(matrix)) for matrix in matrices]))
    is_used = tally.nonzero > 0
    is_dense = tally.nonzero > rows / 2
    is_large = tally.above_one > tally.nonzero / 2
    is_signed = is_dense & (tally.negative > _STRAY_SHARE * rows)
    unlike_words = [is_signed]
    if np.sum(tally.fractional > 0) <= is_used.sum() / 2:  # The words are flags or counts.
        unlike_words.append(tally.fractional > tally.nonzero / 2)
    if np.sum((tally.above_one > 0) & ~is_large) <= is_large.sum() <= is_used.sum() / 2:  # Or flags or weights.
        unlike_words.append(is_large)
    if len(is_used) < FEWEST_WORDS:
        unlike_words.append(is_dense & (tally.fractional + tally.above_one > rows / 2))
    is_amount = np.any(unlike_words, axis=0) | (is_large & _outweigh_the_rest(tally.total))
    is_amount &= tally.nonzero >= max(_STRAY_COUNT, _STRAY_SHARE * rows)
    if is_amount.sum() > MOST_UNNAMED_AMOUNTS:  # Small ones are then an embedding, and rare ones too many to centre.
        is_amount &= is_large & is_dense
    return np.split(is_amount, np.cumsum([matrix.shape[1] for matrix in matrices])[:-1])


def _outweigh_the_rest(totals: np.ndarray) -> np.ndarray:
    """Mark the few heaviest columns if each has more than all lighter ones together. No word is half of a text."""
    falling = np.sort(totals)[::-1]
    rest = falling.sum() - falling.cumsum()
    few = min(MOST_UNNAMED_AMOUNTS, np.count_nonzero(totals) // 2)
    heavy = falling[:few][falling[:few] > rest[:few]]
    return totals >= heavy.min(initial=np.inf)


def _tallies(matrix: Features) -> Iterator[np.ndarray]:
    for _, block in row_blocks(matrix):
        entries = csr_array(np.nan_to_num(block) if isinstance(block, np.ndarray) else block)
        values = entries.data
        measures = (values != 0, values < 0, values % 1 != 0, np.abs(values) > 1, np.abs(values))
        yield np.stack([np.bincount(entries.indices, each, matrix.shape[1]) for each in measures], dtype=np.float64)
