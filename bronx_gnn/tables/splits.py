"""Splitting the rows of a table: by a column that names the splits, or by a seeded hash of their ids."""

import hashlib
from collections.abc import Mapping

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from bronx_gnn.graph.categories import NO_VALUE, as_text
from bronx_gnn.graph.split import NONE, SPLITS, TEST, TRAIN, VAL
from bronx_gnn.noise.keys import mixed_keys
from bronx_gnn.tables.cells import Cells

_SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), TRAIN),
    **dict.fromkeys(("val", "valid", "validate", "validation", "dev"), VAL),
    **dict.fromkeys(("test", "testing"), TEST),
    **dict.fromkeys((*NO_VALUE, "unlabeled", "unlabelled"), NONE),
}
_BEYOND_ALL_HASHES = 2**64 - 1
_MOST_SKEW = 0.05


def is_split(cells: Cells) -> bool:
    found = {_SPLIT_NAMES.get(name.lower()) for name in cells.text.drop_null().unique().to_pylist()}
    return None not in found and TRAIN in found and bool(found & {VAL, TEST})


def split_by_column(cells: Cells) -> np.ndarray:
    places = pc.index_in(pc.utf8_lower(cells.text).fill_null(""), pa.array(list(_SPLIT_NAMES)))
    cells.require(places.is_valid(), "is not a split. Use train, val, test or a blank.")
    return np.array(list(_SPLIT_NAMES.values()), np.int8)[places.to_numpy()]


def seeded_split(
    ids: pa.Array, strata: np.ndarray, seed: int, cuts: Mapping[int, list[int]], *, may_cut_again: bool = False
) -> tuple[np.ndarray, dict[int, list[int]]]:
    """Divide each stratum 60/20/20. Also give the hashes at which each was cut.

    Nodes are ranked by a hash of their id, so the order of the rows does not matter. With the `cuts` of a run, a
    node's split does not depend on the other nodes at all. The cuts of a stratum that was tiny may lie anywhere, and
    with `may_cut_again` those that give other shares by far are replaced.
    """
    key = hashlib.sha256(str(seed).encode()).hexdigest()[:16]
    hashes = pd.util.hash_array(as_text(ids).to_numpy(False), hash_key=key, categorize=False)
    split = np.full(len(ids), NONE, np.int8)
    used = dict(cuts)
    for stratum, members in pd.Series(strata).groupby(strata).indices.items():
        if stratum == NONE:
            continue
        if stratum not in used or (may_cut_again and _is_lopsided(hashes[members], used[stratum])):
            ranked = np.append(np.sort(hashes[members]), np.uint64(_BEYOND_ALL_HASHES))
            shares_before = np.arange(len(members)) / len(members)
            used[int(stratum)] = ranked[np.searchsorted(shares_before, [0.6, 0.8])].tolist()
        split[members] = _splits_at(hashes[members], used[stratum])
    return split, used


def split_of_pairs(keys: np.ndarray, seed: int) -> np.ndarray:
    """Divide pairs of keys 85/5/10, each by itself and the same either way round."""
    hashes = mixed_keys(keys.min(axis=1), keys.max(axis=1), np.full(len(keys), seed)).view(np.uint64)
    return np.searchsorted([0.85, 0.9], hashes / 2.0**64, side="right").astype(np.int8)


def _splits_at(hashes: np.ndarray, cuts: list[int]) -> np.ndarray:
    return np.searchsorted(np.array(cuts, np.uint64), hashes, side="right")


def _is_lopsided(hashes: np.ndarray, cuts: list[int]) -> bool:
    shares = np.bincount(_splits_at(hashes, cuts), minlength=len(SPLITS)) / len(hashes)
    return bool(np.abs(shares - (0.6, 0.2, 0.2)).max() > _MOST_SKEW)
