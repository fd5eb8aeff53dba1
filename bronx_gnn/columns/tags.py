"""Cells that hold several categories, such as `drama|sport`, `{red,"deep blue"}` or a list of text."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bronx_gnn.graph.categories import canonical
from bronx_gnn.tables.cells import Cells
from bronx_gnn.tables.table import is_text

SEPARATOR = "|"
_BRACKETED = r"^[\[{][^:]*[\]}]$"
_CELLS_TO_LOOK_AT = 20_000


def are_tags(cells: Cells) -> bool:
    """Whether the cells are lists of text, or text whose pieces come up again in other combinations."""
    if hasattr(cells.values.type, "value_type"):
        return cells.values.type.value_type in (pa.string(), pa.large_string())
    if not is_text(cells.values):
        return False
    sample = Cells(cells.table, cells.name, cells.values.drop_null()[:_CELLS_TO_LOOK_AT])
    known = sample.text.filter(sample.known.is_valid())
    if not pc.any(pc.match_substring_regex(known, r"[|;]|^[\[{]")).as_py():
        return False
    text = joined_tags(sample).drop_null()
    _, tags = tags_in(text)
    is_listed = pc.all(pc.match_substring_regex(known, _BRACKETED)).as_py()
    is_combined = len(tags) > 1.1 * len(text) and pc.count_distinct(tags).as_py() < pc.count_distinct(text).as_py()
    return (is_listed and 2 * pc.count_distinct(tags).as_py() <= len(tags)) or is_combined


def joined_tags(cells: Cells) -> pa.Array:
    """Give each cell as text with `SEPARATOR` between its tags."""
    if hasattr(cells.values.type, "value_type"):
        return pc.binary_join(cells.values.cast(pa.list_(pa.string())), SEPARATOR)
    text = cells.text
    inner = pc.replace_substring_regex(pc.utf8_trim(text, "[]{}"), r"""["']?\s*,\s*["']?|["']\s+["']""", SEPARATOR)
    listed = pc.utf8_trim(inner, "\"' ")
    return pc.if_else(pc.match_substring_regex(text, _BRACKETED), listed, pc.replace_substring(text, ";", SEPARATOR))


def tags_in(text: pa.Array) -> tuple[np.ndarray, pa.Array]:
    """Give the row of each tag in joined cells, and the tags. None comes twice in a row."""
    lists = pc.split_pattern(text, SEPARATOR)
    tags = canonical(pc.utf8_trim_whitespace(pc.list_flatten(lists)))
    found = pa.table({"row": pc.list_parent_indices(lists), "tag": tags}).filter(pc.not_equal(tags, ""))
    found = found.group_by(["row", "tag"], use_threads=False).aggregate([]).sort_by("row")
    return found["row"].to_numpy(), found["tag"].combine_chunks()
