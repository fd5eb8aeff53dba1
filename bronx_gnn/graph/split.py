"""Which nodes train, validate and test."""

SPLITS = ("train", "val", "test")
TRAIN, VAL, TEST = range(3)

NONE = -1
"""The split of a node that is in none, and the class of a node that has no label."""
