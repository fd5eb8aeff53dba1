"""Turning a column of labels into classes, and labelled nodes into a split."""

import math

import numpy as np

from bronx_gnn.errors import BadInput
from bronx_gnn.graph.split import NONE, TEST, TRAIN, VAL
from bronx_gnn.graph.vocabulary import Label

MAX_CLASSES = 10_000


def encode_labels(values: np.ndarray, source: str, names: np.ndarray | None = None) -> tuple[np.ndarray, list[Label]]:
    """Each node's position among the sorted classes, and the classes. −1, NaN and empty text mean no label.

    `names[i]`, if given, is what the label `i` is called.
    """
    if values.ndim == 2 and values.shape[1] == 1:
        values = values[:, 0]
    if values.ndim != 1 or values.dtype.kind not in "biufSU":
        raise BadInput(f"{source}: the labels are {values.shape} {values.dtype}. Give one class for each node.")
    if values.dtype.kind in "SU":
        values = np.char.decode(values, "utf-8") if values.dtype.kind == "S" else values
        known = values != ""
    else:
        known = ~np.isnan(values) & (values != -1)
    given = values[known]
    if given.dtype.kind == "f":
        if np.any(stray := (given != given.round()) | np.isinf(given)):
            raise BadInput(f"{source}: the label {given[stray][0]} is not a class. Use whole numbers or text.")
        given = given.astype(np.int64)
    if given.dtype.kind == "i" and np.any(given < 0):
        raise BadInput(f"{source}: the label {given.min()} is negative. Number classes from 0, with -1 for no label.")
    if names is not None and given.dtype.kind in "iu":
        if np.any(given >= len(names)):
            raise BadInput(f"{source}: the label {given.max()} has no name among the {len(names)} class_names.")
        given = names[given]

    classes, positions = np.unique(given, return_inverse=True)
    if len(classes) > MAX_CLASSES:
        raise BadInput(f"{source} has {len(classes):,} classes, and the limit is {MAX_CLASSES:,}. Check the labels.")
    labels = np.full(len(values), NONE)
    labels[known] = positions
    return labels, classes.tolist()


def per_class_split(labels: np.ndarray, seed: int) -> np.ndarray:
    """Of each class, 20 nodes train, 30 validate and the rest test. Below 100 nodes those are percentages."""
    split = np.full(len(labels), NONE, np.int8)
    shuffled = np.random.default_rng(seed).permutation(np.flatnonzero(labels != NONE))
    by_class = shuffled[np.argsort(labels[shuffled], kind="stable")]
    for members in np.split(by_class, np.cumsum(np.bincount(labels[by_class]))[:-1]):
        train, val = min(20, math.ceil(len(members) / 5)), min(30, 3 * len(members) // 10)
        split[members] = TEST
        split[members[:train]] = TRAIN
        split[members[train : train + val]] = VAL
    return split
