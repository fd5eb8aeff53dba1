"""Telling, column by column, the amounts among sparse features from words and one-hot codes.

Rows of words are scaled to length 1. An amount among them would drown the others, and lose its own size.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from bronx_gnn.graph.features import MOST_UNNAMED_AMOUNTS
from bronx_gnn.graph.raw import FEWEST_WORDS, Features, row_blocks

_STRAY_SHARE = 0.01
_STRAY_COUNT = 5
"""Fewer nodes than both say nothing of a column."""


class _Tally(NamedTuple):
    """Counts of each column's values by their sort, and the sum of their sizes."""

    nonzero: np.ndarray
    negative: np.ndarray
    fractional: np.ndarray
    above_one: np.ndarray
    total: np.ndarray


def find_amounts(matrices: Sequence[Features]) -> list[np.ndarray]:
    """Mark the columns that are amounts, in each of some matrices that lie side by side."""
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
