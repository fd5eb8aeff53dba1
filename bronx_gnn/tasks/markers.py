"""Labels that may mean "no label": which are blanks, which are classes, and which the user has to settle."""

from collections.abc import Collection

from bronx_gnn.errors import BadInput
from bronx_gnn.graph.categories import NO_VALUE
from bronx_gnn.graph.schema import Label

_WORDS = {*NO_VALUE, "unknown", "unlabelled", "unlabeled", "missing", "undefined", "tbd"} - {"", "-", "–", "—"}
_CODES = {"-1", "-99", "-100", "-999", "-9999", "-", "–", "—"}
"""Beside one other class, as -1 is beside 1 and - beside +, they are its opposite."""


def is_marker(name: Label) -> bool:
    return str(name).lower() in _WORDS | _CODES


def ambiguous_class(classes: Collection[Label], declared: Collection[str], *, has_blanks: bool) -> Label | None:
    """Find a class that could as well mean no label. `declared` are known to be classes, in lower case."""
    for name in classes:
        spelling = str(name).lower()
        if spelling in declared:
            continue
        if spelling in _CODES and len(classes) > 2:
            return name
        # As a blank it would leave one class, in a column that has its own way of writing a blank.
        if spelling in _WORDS and not (has_blanks and len(classes) == 2):
            return name
    return None


def ambiguity(column: str, name: Label) -> BadInput:
    return BadInput(
        f'"{name}" in {column} could be a class, or mean that a node has no label. For no label, set '
        f"tables.unlabelled={name}. For a class, set tables.classes={name}."
    )
