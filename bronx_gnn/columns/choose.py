"""Telling from its cells whether a column is a feature, and of what type."""

import re
import statistics
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bronx_gnn.columns.codecs import CURE, categories_in, codec_of, read_lists
from bronx_gnn.columns.tags import are_tags, joined_tags, tags_in
from bronx_gnn.columns.words import buckets_for
from bronx_gnn.errors import BadInput
from bronx_gnn.graph.categories import canonical, is_uuid
from bronx_gnn.graph.features import Column
from bronx_gnn.tables.cells import Cells
from bronx_gnn.tables.ids import looks_like_id
from bronx_gnn.tables.splits import is_mask, is_split
from bronx_gnn.tables.table import has_lists, is_text
from bronx_gnn.tables.times import are_iso_dates

MAX_CATEGORIES = 10_000
_FEWEST_SPACES_IN_TEXT = 2


def guess_column(cells: Cells, *, categorical: bool = False, text: bool = False) -> Column:
    """Choose a column's type. The flags say that the user has named it as one of categories, or of text."""
    if text:
        return Column(name=cells.name, type="text", length=buckets_for(cells.text))
    if not is_list(cells) and are_tags(cells):
        return Column(name=cells.name, type="categorical", holds_tags=True)
    if is_list(cells) and not categorical:
        return Column(name=cells.name, type="list", length=read_lists(cells.without_nulls(), None).shape[1])
    if not categorical and cells.looks_like_times() and are_iso_dates(cells):
        return Column(name=cells.name, type="date")
    if not categorical and cells.truths() is not None:
        return Column(name=cells.name, type="boolean")
    if not categorical and cells.share_of_numbers() > 0.5:
        return Column(name=cells.name, type="numeric", decimal=cells.decimal_mark)
    return Column(name=cells.name, type="categorical")


def check_categories(cells: Cells, column: Column) -> None:
    count = pc.count_distinct(canonical(_categories(cells, column))).as_py()
    if count > MAX_CATEGORIES:
        raise BadInput(f"{cells.name} has {count:,} categories, and the limit is {MAX_CATEGORIES:,}. Leave it out.")


def _categories(cells: Cells, column: Column) -> pa.Array:
    return categories_in(codec_of(column).read(cells, column), column)


def with_commonest(column: Column, cells: Cells, most: int) -> Column:
    """Give a categorical column the commonest values of these cells for its categories."""
    text = _categories(cells, column)
    counts = {each["values"]: each["counts"] for each in pc.value_counts(canonical(text.drop_null())).to_pylist()}
    commonest = sorted(counts, key=lambda category: (-counts[category], category))[:most]
    return column.model_copy(update={"categories": sorted(commonest)})


def reason_to_leave_out(cells: Cells) -> str | None:
    """Say why a column that the user has not named is no feature, if it is none."""
    if is_list(cells):
        return None
    if are_tags(cells):
        tags = pc.count_distinct(tags_in(joined_tags(cells))[1]).as_py()
        return None if tags <= MAX_CATEGORIES else "too many tags"
    if pa.types.is_nested(cells.values.type) or pa.types.is_binary(cells.values.type) or is_uuid(cells.values):
        return "an unknown type"
    if pa.types.is_floating(cells.values.type) and not looks_like_id(cells.name) and _has_fractions(cells.values):
        return None  # The quick way, which spares turning every number into text.
    known = len(cells.values) - cells.known.null_count
    distinct = pc.count_distinct(cells.text).as_py()
    if not known:
        return "empty"
    if looks_like_id(cells.name) and not (cells.share_of_numbers() == 1 and has_decimals(cells)):
        return "an id or a name"  # A price index has decimals, and is no id.
    if distinct <= 4 and is_split(cells):
        return "a split, which --split would use"
    if distinct <= 2 and is_mask(cells):
        return "the mask of a split, which --split TRAIN,VAL,TEST would use"
    if cells.looks_like_times():
        return None if are_iso_dates(cells) else "not ISO dates"
    if cells.share_of_numbers() <= 0.5:
        if distinct <= min(MAX_CATEGORIES, max(10, known / 2)):
            return None
        has_words = pc.mean(pc.count_substring(cells.text, " ")).as_py() >= _FEWEST_SPACES_IN_TEXT
        return "free text, which --text would use" if has_words else "an id or a name"
    return "an id or a name" if distinct == known > 20 and _counts_or_is_long(cells) else None


def _has_fractions(numbers: pa.Array) -> bool:
    return bool(np.any(numbers[:1000].to_numpy(False) % 1 > 0))


def has_decimals(cells: Cells) -> bool:
    return pc.any(pc.match_substring_regex(cells.text, r"[.,]\d*[1-9]")).as_py()


def _counts_or_is_long(cells: Cells) -> bool:
    if not pc.all(pc.match_substring_regex(cells.text, r"^\d+$")).as_py():
        return False
    numbers = cells.numbers(CURE)
    return np.nanmax(numbers) - np.nanmin(numbers) + 1 == np.sum(~np.isnan(numbers)) or np.nanmin(numbers) >= 1e14


def is_list(cells: Cells) -> bool:
    """Whether each cell has several numbers: as Arrow's lists, in brackets, or with commas or semicolons between."""
    if has_lists(cells.values):
        entries = pc.list_flatten(cells.values[:100])
        if is_text(entries):
            return len(entries) > 0 and Cells(cells.table, cells.name, entries).share_of_numbers() == 1
        return not pa.types.is_nested(entries.type)
    if not is_text(cells.values):
        return False
    sample = cells.text[:100].drop_null().to_pylist()
    if not sample or all(re.fullmatch(r"[\[{][-+\d.eE,\s]*[\]}]", cell) for cell in sample):
        return bool(sample)
    if not all(re.fullmatch(r"[-+\d.eE,; ]*\d", cell) for cell in sample):
        return False
    lengths = Counter(len(re.split(r"[,;] *", cell)) for cell in sample)
    if any(";" in cell for cell in sample):
        return len(lengths) == 1
    if max(lengths) < 3:  # One comma is a decimal mark or a thousand.
        return False
    if not all(re.fullmatch(r"[-+]?[1-9]?\d{0,2}(,\d{3})*(\.\d+)?|\d+", cell) for cell in sample):
        return True
    # Amounts start with one, two or three digits. A list of three-digit indices always starts with three.
    starts_full = [bool(re.match(r"\d{3},", cell)) for cell in sample if "," in cell]
    return len(starts_full) >= 10 and statistics.mean(starts_full) > 0.8 and len(lengths) > 2
