"""Tables for a run of format version 2 whose edges had times.

Such a run saw the whole graph at a cut-off, with each edge's age as one more attribute, and its dates as ages.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from bronx_gnn.graph.raw import RawColumn, RawFeatures
from bronx_gnn.graph.records import SECONDS_IN_A_DAY, EdgeRows, Records
from bronx_gnn.graph.schema import Schema
from bronx_gnn.graph.split import TRAIN, VAL


def has_snapshots(schema: Schema, edge_time: str | None) -> bool:
    return edge_time is not None and schema.times is None


def snapshots_of(records: Records) -> list[Records]:
    """Give a snapshot for each time at which examples are predicted: a single time, or the end of each split."""
    as_of = records.as_of
    assert as_of is not None
    split = records.examples.split
    if not len(as_of) or np.ptp(as_of) == 0:
        return [_snapshot(records, as_of.max(initial=0))]
    sections = [split == TRAIN, split == VAL, (split != TRAIN) & (split != VAL)]
    moments = [as_of[rows].max() if rows.any() else as_of.max() for rows in sections]
    return [
        _snapshot(records.with_examples(np.flatnonzero(rows)), at) for rows, at in zip(sections, moments, strict=True)
    ]


def _snapshot(records: Records, moment: float) -> Records:
    groups = records.nodes.groups
    if records.has_dates:
        is_whole = all(rows.times is not None and rows.times.max(initial=-np.inf) < moment for rows in records.edges())
        groups = {group: _with_ages(raw, moment / SECONDS_IN_A_DAY, is_whole) for group, raw in groups.items()}
    nodes = records.nodes._replace(groups=groups, times=None)
    return replace(records, nodes=nodes, edges=partial(_edges_before, records, moment))


def _with_ages(features: RawFeatures, day: float, is_whole: bool) -> RawFeatures:
    """Turn dates into ages. A date after a split's cut-off is not known yet."""
    columns = []
    for column, values in features.columns:
        if column.type == "date":
            values = np.where(is_whole | (values < day), day - values, np.nan)
        columns.append(RawColumn(column, values))
    return features._replace(columns=columns)


def _edges_before(records: Records, moment: float) -> Iterator[EdgeRows]:
    for rows in records.edges():
        assert rows.times is not None
        ages = np.where(np.isfinite(rows.times), moment - rows.times, np.nan) / records.time_unit
        yield rows._replace(attributes=np.column_stack([rows.attributes, ages])).take(rows.times < moment)
