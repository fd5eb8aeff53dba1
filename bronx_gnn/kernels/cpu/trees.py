"""The scores of many small decision trees.

A walk down a tree guesses half of its branches wrong. So every split is worked out for a block of examples at once,
from the leaves up, and chooses between its children's values with no branch. That suits trees with a few leaves.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float32, Int64
from numba import prange
from numpy import ndarray

from bronx_gnn.jit import Kernel, over_rows
from bronx_gnn.kernels.cpu.simd import add_to, full, load, store, where_at_most

_BLOCK = 64


class Trees(NamedTuple):
    """A tree's root is split 0. A child is a later split, or if negative the leaf `~child`."""

    features: Int64[ndarray, "trees splits"]
    thresholds: Float32[ndarray, "trees splits"]
    """An example whose feature is at most this goes left."""
    left: Int64[ndarray, "trees splits"]
    right: Int64[ndarray, "trees splits"]
    leaves: Float32[ndarray, "trees leaves"]
    scores: Int64[ndarray, " trees"]
    """The score to which each tree adds."""


def scores_of(trees: Trees, table: Float32[ndarray, "examples features"]) -> Float32[ndarray, "examples scores"]:
    examples, features = table.shape
    blocks = -(-examples // _BLOCK)
    padded = np.pad(table, ((0, -examples % _BLOCK), (0, 0)))
    by_feature = np.ascontiguousarray(padded.reshape(blocks, _BLOCK, features).transpose(0, 2, 1))
    width = int(trees.scores.max()) + 1
    out = np.zeros((blocks, width, _BLOCK), np.float32)
    over_rows(_add_trees, (), blocks, *trees, by_feature, out, work=examples)
    return out.transpose(0, 2, 1).reshape(blocks * _BLOCK, width)[:examples]


def _add_trees() -> Kernel:
    def kernel(
        bounds: ndarray,
        features: ndarray,
        thresholds: ndarray,
        left: ndarray,
        right: ndarray,
        leaves: ndarray,
        scores: ndarray,
        table: ndarray,
        out: ndarray,
    ) -> None:
        splits = features.shape[1]
        first_split = leaves.shape[1]
        for thread in prange(len(bounds) - 1):
            # The leaves in reverse and then the splits, so that any child's row is `first_split + child`.
            values = np.zeros((first_split + splits, _BLOCK), np.float32)
            for block in range(bounds[thread], bounds[thread + 1]):
                inputs = table[block]
                totals = out[block]
                for tree in range(len(scores)):
                    for leaf in range(first_split):
                        store(values, first_split + ~leaf, full(values, leaves[tree, leaf], _BLOCK))
                    for split in range(splits - 1, -1, -1):
                        chosen = where_at_most(
                            load(inputs, features[tree, split], _BLOCK),
                            full(values, thresholds[tree, split], _BLOCK),
                            load(values, first_split + left[tree, split], _BLOCK),
                            load(values, first_split + right[tree, split], _BLOCK),
                        )
                        store(values, first_split + split, chosen)
                    add_to(totals, scores[tree], load(values, first_split, _BLOCK))

    return kernel
