"""Splitting the rows of a table: by a column that names the splits, or by a seeded hash of their ids."""

import hashlib
import re
from collections.abc import Mapping

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from bronx_gnn.graph.categories import NO_VALUE, as_text, names_at
from bronx_gnn.graph.split import NONE, SPLITS, TEST, TRAIN, VAL
from bronx_gnn.noise.keys import mixed_keys
from bronx_gnn.tables.cells import Cells
from bronx_gnn.tables.derived import Amended
from bronx_gnn.tables.table import Table, decoded

_SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), TRAIN),
    **dict.fromkeys(("val", "valid", "validate", "validation", "dev"), VAL),
    **dict.fromkeys(("test", "testing"), TEST),
    **dict.fromkeys((*NO_VALUE, "unlabeled", "unlabelled"), NONE),
}
_BEYOND_ALL_HASHES = 2**64 - 1
_MASK = re.compile(r"(?i)(is|in)[ _]?(train|val|valid|validation|test)|(train|val|valid|validation|test)[ _]?mask")
_TRUTHS_OF_A_MASK = pa.array(["true", "false", "t", "f", "yes", "no", "y", "n", "1", "0", None])
_MOST_SKEW = 0.05


def is_split(cells: Cells) -> bool:
    found = {_SPLIT_NAMES.get(name.lower()) for name in cells.text.drop_null().unique().to_pylist()}
    return None not in found and TRAIN in found and bool(found & {VAL, TEST})


def is_mask(cells: Cells) -> bool:
    return bool(_MASK.fullmatch(cells.name)) and cells.truths(or_digits=True) is not None


def with_split_of_masks(table: Table, split: str | None) -> Table:
    """Where `--split` names three of the table's columns, put one under that whole name in their place."""
    masks = list(filter(None, (table.find(name.strip()) for name in (split or "").split(","))))
    if split is None or len(masks) != len(SPLITS) or table.find(split):
        return table

    def names(batch: pa.Table, first_row: int) -> pa.Array:
        codes = np.full(len(batch), NONE)
        for code, name in enumerate(masks):
            cells = Cells(table, name, decoded(batch[name]), first_row=first_row)
            cells.require(pc.is_in(cells.known, _TRUTHS_OF_A_MASK), "is neither true nor false. Correct it.")
            truths = cells.truths(or_digits=True)
            is_in = np.zeros(len(batch), bool) if truths is None else truths == 1
            cells.require(~is_in | (codes == NONE), "puts the row in a second split. Leave it in one.")
            codes[is_in] = code
        return names_at(codes, SPLITS)

    return Amended(table, split, names, masks)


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
