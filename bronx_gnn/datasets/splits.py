"""Splitting the nodes of a data set: a few of each class, or by the masks that it comes with."""

import math
from collections.abc import Mapping

import numpy as np

from bronx_gnn import console
from bronx_gnn.errors import BadInput
from bronx_gnn.graph.split import NONE, SPLITS, TEST, TRAIN, VAL


def per_class_split(labels: np.ndarray, seed: int) -> np.ndarray:
    """Take 20 nodes of each class to train, 30 to validate and the rest to test. Below 100, those are percentages."""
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
    """Make a split from its masks. Where a source ships several splits, `seed` picks one."""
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
