"""The label column, and the split."""

import hashlib

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from bronx_gnn import console
from bronx_gnn.datasets.labels import MAX_CLASSES
from bronx_gnn.datasets.tables.cells import NO_VALUE, Cells, first, parse_times
from bronx_gnn.errors import BadInput
from bronx_gnn.graph.split import NONE, TEST, TRAIN, VAL
from bronx_gnn.graph.vocabulary import Label

_SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), TRAIN),
    **dict.fromkeys(("val", "valid", "validate", "validation", "dev"), VAL),
    **dict.fromkeys(("test", "testing"), TEST),
    **dict.fromkeys((*NO_VALUE, "unlabeled", "unlabelled"), NONE),
}
_REGRESSION = "To predict a number, set data.task=regression."


def read_classes(cells: Cells, notes: list[str], like: list[Label] | None) -> tuple[np.ndarray, list[Label]]:
    """Each node's position among the classes, and the classes. Those of `like`, if it is given."""
    values = _typed(cells, type(like[0]) if like else None)
    counts = pc.value_counts(values.drop_null())
    if len(counts) > MAX_CLASSES:
        raise BadInput(
            f"{cells.table.name}: {cells.name} has {len(counts):,} classes, and the limit is {MAX_CLASSES:,}. "
            f"{_REGRESSION}"
        )
    commonest_first = [
        each["values"] for each in sorted(counts.to_pylist(), key=lambda each: (-each["counts"], each["values"]))
    ]
    spelling: dict[Label, Label] = {}
    for name in (*(like or ()), *commonest_first):
        spelling.setdefault(_caseless(name), name)
    classes = like or sorted(spelling.values())
    position = {name: at for at, name in enumerate(classes)}
    if merged := [name for name in commonest_first if spelling[_caseless(name)] != name]:
        notes.append(f"labels merged with their spelling in another case: {console.listing(merged)}")
    if unseen := [name for name in commonest_first if spelling[_caseless(name)] not in position]:
        notes.append(f"labels that the run does not know, read as blank: {console.listing(unseen)}")
    if len(values) > 20 and (single := [each["values"] for each in counts.to_pylist() if each["counts"] == 1]):
        notes.append(f"labels that only one node has, so perhaps slips: {console.listing(single)}")
    if doubtful := [name for name in classes if str(name).lower() in NO_VALUE or (name == -1 and len(classes) > 2)]:
        notes.append(f'the label "{doubtful[0]}" is taken as a class; leave it blank if it means no label')
    codes = np.array([*(position.get(spelling[_caseless(name)], NONE) for name in commonest_first), NONE])
    return codes[pc.index_in(values, pa.array(commonest_first, values.type)).fill_null(-1).to_numpy()], classes


def _typed(cells: Cells, kind: type | None) -> pa.Array:
    if kind is str:
        return cells.text
    truths = cells.truths(or_digits=kind is bool)
    # Letters such as F and N are truth values only beside their opposites, and yes and no read well as they are.
    spelt_out = pc.any(pc.is_in(pc.utf8_lower(cells.text), pa.array(["true", "false"]))).as_py()
    if truths is not None and (spelt_out or kind is bool):
        return pa.array(truths, from_pandas=True).cast(pa.bool_())
    padded = pc.any(pc.match_substring_regex(cells.text, r"^0\d|^\d{16}")).as_py()
    if cells.share_of_numbers() < 1 or (padded and kind is None):
        return cells.text
    numbers = cells.numbers("Correct it.")
    if (fractional := np.nan_to_num(numbers) % 1 != 0).any():
        raise cells.refusal(int(fractional.argmax()), f"is not a class. {_REGRESSION}")
    return pa.array(numbers, from_pandas=True).cast(pa.int64(), safe=False)


def _caseless(name: Label) -> Label:
    return name.casefold() if isinstance(name, str) else name


def split_by_column(cells: Cells) -> np.ndarray:
    places = pc.index_in(pc.utf8_lower(cells.text).fill_null(""), pa.array(list(_SPLIT_NAMES)))
    if (row := first(places.is_null())) is not None:
        raise cells.refusal(row, "is not a split. Use train, val, test or a blank.")
    return np.array(list(_SPLIT_NAMES.values()), np.int8)[places.to_numpy()]


def split_by_time(cells: Cells, val_from: str | None, test_from: str | None) -> np.ndarray:
    if val_from is None or test_from is None:
        raise BadInput("--time needs --val-from and --test-from, the times at which those splits start.")
    cut_offs = pd.Series([val_from, test_from])
    if cells.looks_like_times() or cells.share_of_numbers() < 0.5:
        times, limits, form = cells.times(), parse_times(cut_offs), "ISO dates, such as 2024-01-31"
    else:
        times, limits, form = (
            cells.numbers("Correct it."),
            pd.to_numeric(cut_offs, errors="coerce").to_numpy(),
            "numbers",
        )
    if not limits[0] <= limits[1]:
        raise BadInput(f"--val-from {val_from} and --test-from {test_from} should be {form}, in that order.")
    return np.where(np.isnan(times), NONE, np.searchsorted(limits, times, side="right")).astype(np.int8)


def seeded_split(ids: pa.Array, strata: np.ndarray, seed: int) -> np.ndarray:
    """60, 20 and 20 in a hundred of each stratum. A node outside them all has `NONE` for one.

    Nodes are ranked by a hash of their id, so the order of the rows does not matter, and as a graph grows nearly all
    of its nodes stay in their split.
    """
    key = hashlib.sha256(str(seed).encode()).hexdigest()[:16]
    lots = pd.util.hash_array(ids.cast(pa.large_string()).to_numpy(False), hash_key=key, categorize=False)
    order = np.lexsort((lots, strata))
    _, starts, sizes = np.unique(strata[order], return_index=True, return_counts=True)
    share_before = (np.arange(len(order)) - np.repeat(starts, sizes)) / np.repeat(sizes, sizes)
    split = np.empty(len(order), np.int8)
    split[order] = np.searchsorted([0.6, 0.8], share_before, side="right")
    return np.where(strata == NONE, NONE, split).astype(np.int8)
