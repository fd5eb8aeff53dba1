"""Which nodes train, validate and test."""

import numpy as np

SPLITS = ("train", "val", "test")
TRAIN, VAL, TEST = range(3)

NONE = -1
"""The split of a node that is in none, and the class of a node that has no label."""


def names_of(splits: np.ndarray) -> np.ndarray:
    """Name each node's split, with empty text for none."""
    return np.array([*SPLITS, ""])[splits]
