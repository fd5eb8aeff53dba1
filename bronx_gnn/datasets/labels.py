"""Turning an array of labels into classes."""

import numpy as np

from bronx_gnn.errors import BadInput
from bronx_gnn.graph.categories import NAN_AS_INTEGER, NULLS
from bronx_gnn.graph.schema import Label
from bronx_gnn.graph.split import NONE
from bronx_gnn.tasks.classes import MAX_CLASSES
from bronx_gnn.tasks.markers import ambiguous_class


def encode_labels(values: np.ndarray, source: str, names: np.ndarray | None = None) -> tuple[np.ndarray, list[Label]]:
    """Give each node's position among the sorted classes, and the classes. −1, −100, NaN and empty text are blanks.

    `names[i]`, if given, is what the label `i` is called.
    """
    if values.ndim == 2 and values.shape[1] == 1:
        values = values[:, 0]
    if values.ndim != 1 or values.dtype.kind not in "biufSU":
        raise BadInput(f"{source}: the labels are {values.shape} {values.dtype}. Give one class for each node.")
    if values.dtype.kind in "SU":
        values = np.char.decode(values, "utf-8") if values.dtype.kind == "S" else values
        known = ~np.isin(np.char.lower(values), ("", *NULLS))
    else:
        known = ~np.isnan(values) & ~np.isin(values, (-1, -100, *NAN_AS_INTEGER))
    given = values[known]
    if given.dtype.kind == "f":
        stray = (given != given.round()) | np.isinf(given)
        if np.any(stray):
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
    ambiguous = ambiguous_class(classes.tolist(), (), has_blanks=not known.all()) if names is None else None
    if ambiguous is not None:
        raise BadInput(
            f'{source}: the label "{ambiguous}" could be a class, or mean no label. For no label, save empty text. '
            "For a class, save numbers and name them in class_names."
        )
    labels = np.full(len(values), NONE)
    labels[known] = positions
    return labels, classes.tolist()
