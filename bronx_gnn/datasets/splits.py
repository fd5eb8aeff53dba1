"""Dividing the labelled nodes into training, validation and test nodes."""

import hashlib
import math
from collections.abc import Mapping

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from bronx_gnn import console
from bronx_gnn.datasets.tables.cells import Cells
from bronx_gnn.datasets.times import cut_offs, read_times
from bronx_gnn.errors import BadInput
from bronx_gnn.graph.categories import NO_VALUE, as_text
from bronx_gnn.graph.split import NONE, SPLITS, TEST, TRAIN, VAL

_SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), TRAIN),
    **dict.fromkeys(("val", "valid", "validate", "validation", "dev"), VAL),
    **dict.fromkeys(("test", "testing"), TEST),
    **dict.fromkeys((*NO_VALUE, "unlabeled", "unlabelled"), NONE),
}
_BEYOND_ALL_HASHES = 2**64 - 1
_MOST_SKEW = 0.05


def per_class_split(labels: np.ndarray, seed: int) -> np.ndarray:
    """Of each class, 20 nodes train, 30 validate and the rest test. Below 100 nodes those are percentages."""
    split = np.full(len(labels), NONE, np.int8)
    shuffled = np.random.default_rng(seed).permutation(np.flatnonzero(labels != NONE))
    by_class = shuffled[np.argsort(labels[shuffled], kind="stable")]
    for members in np.split(by_class, np.cumsum(np.bincount(labels[by_class]))[:-1]):
        train = min(20, math.ceil(len(members) / 5))
        val = min(30, 3 * len(members) // 10)
        split[members] = TEST
        split[members[:train]] = TRAIN
        split[members[train : train + val]] = VAL
    return split


def split_by_masks(masks: Mapping[str, np.ndarray], nodes: int, seed: int) -> np.ndarray:
    """From a mask for each of the splits that has one. Where a source ships several, `seed` picks one."""
    split = np.full(nodes, NONE, np.int8)
    several = 1
    for name, mask in masks.items():
        if mask.ndim not in (1, 2) or nodes not in mask.shape:
            raise BadInput(f"The {name} mask has the shape {list(mask.shape)}, and there are {nodes:,} nodes.")
        choices = mask.reshape(nodes, -1).T if len(mask) == nodes else mask
        several = max(several, len(choices))
        if len(choices) > 1 and seed >= len(choices):
            raise BadInput(f"data.split_seed={seed} picks one of {len(choices)} splits. Count them from 0.")
        members = choices[seed % len(choices)].astype(bool)
        if np.any(split[members] != NONE):
            raise BadInput(f"The {name} mask overlaps another. Put each node in one split.")
        split[members] = SPLITS.index(name)
    if several > 1:
        console.say(f"Of the {several} splits that come with the graph, data.split_seed={seed} picks that number.")
    return split


def is_split(cells: Cells) -> bool:
    found = {_SPLIT_NAMES.get(name.lower()) for name in cells.text.drop_null().unique().to_pylist()}
    return None not in found and TRAIN in found and bool(found & {VAL, TEST})


def split_by_column(cells: Cells) -> np.ndarray:
    places = pc.index_in(pc.utf8_lower(cells.text).fill_null(""), pa.array(list(_SPLIT_NAMES)))
    cells.require(places.is_valid(), "is not a split. Use train, val, test or a blank.")
    return np.array(list(_SPLIT_NAMES.values()), np.int8)[places.to_numpy()]


def split_by_time(cells: Cells, val_from: str | None, test_from: str | None) -> np.ndarray:
    if val_from is None or test_from is None:
        raise BadInput("--time needs --val-from and --test-from, the times at which those splits start.")
    limits = cut_offs(cells, val_from, test_from)
    times = read_times(cells)
    return np.where(np.isnan(times), NONE, np.searchsorted(limits, times, side="right")).astype(np.int8)


def seeded_split(
    ids: pa.Array, strata: np.ndarray, seed: int, cuts: Mapping[int, list[int]], *, may_cut_again: bool = False
) -> tuple[np.ndarray, dict[int, list[int]]]:
    """60, 20 and 20 in a hundred of each stratum, and the hashes at which each stratum was cut.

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


def _splits_at(hashes: np.ndarray, cuts: list[int]) -> np.ndarray:
    return np.searchsorted(np.array(cuts, np.uint64), hashes, side="right")


def _is_lopsided(hashes: np.ndarray, cuts: list[int]) -> bool:
    shares = np.bincount(_splits_at(hashes, cuts), minlength=len(SPLITS)) / len(hashes)
    return bool(np.abs(shares - (0.6, 0.2, 0.2)).max() > _MOST_SKEW)
