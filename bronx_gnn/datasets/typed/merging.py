"""From rows of edges to a typed graph's edges, and to the summaries of them that each node gets as features."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from bronx_gnn.errors import BadInput
from bronx_gnn.graph.features import Column
from bronx_gnn.graph.rows import run_starts
from bronx_gnn.graph.schema import Schema, summary_title
from bronx_gnn.graph.typed import TypedEdges
from bronx_gnn.graph.whole import RawColumn, RawFeatures
from bronx_gnn.storage import mapped


class Rows(NamedTuple):
    """The user's rows, and their ways back."""

    sources: np.ndarray
    destinations: np.ndarray
    relations: np.ndarray
    attributes: np.ndarray
    weights: np.ndarray | None = None

    def take(self, chosen: np.ndarray | slice) -> "Rows":
        weights = None if self.weights is None else self.weights[chosen]
        return Rows(
            self.sources[chosen], self.destinations[chosen], self.relations[chosen], self.attributes[chosen], weights
        )


def merge(rows: Rows) -> TypedEdges:
    """One edge for each run of `rows`, which are in order, with the same ends and relation."""
    starts = run_starts(rows.sources, rows.destinations, rows.relations)
    weights = None
    if rows.weights is not None:
        weights = np.add.reduceat(rows.weights, starts, dtype=np.float64)
        if np.any(weights > np.finfo(np.float32).max):
            raise BadInput("The weights of an edge that is repeated add up to over 3e38. Scale the weights down.")
    return TypedEdges(
        sources=rows.sources[starts],
        destinations=rows.destinations[starts],
        relations=rows.relations[starts],
        counts=np.diff(starts, append=len(rows.sources)).astype(np.int32),
        attributes=_means(rows.attributes, starts).astype(np.float32),
        weights=None if weights is None else weights.astype(np.float32),
    )


def summarise(rows: Rows, schema: Schema, kind: str, nodes: np.ndarray) -> dict[str, np.ndarray]:
    """For each relation into the kind: the logs of a node's edges and neighbours, and its attributes' means and maxima.

    A weighted mean of neighbours can carry neither an edge's own value nor a count. `nodes` are the kind's, in rising
    order.
    """
    numeric = {attribute.name for attribute in schema.attributes if attribute.categories is None}
    summaries = {}
    for position, relation in enumerate(schema.relations):
        if relation.destination_kind != kind:
            continue
        own = rows.take(rows.relations == position)
        places = np.searchsorted(nodes, own.destinations)
        starts = run_starts(places)
        edges = np.bincount(places, minlength=len(nodes))
        neighbours = np.bincount(places[run_starts(places, own.sources)], minlength=len(nodes))
        found = {"edges": np.log1p(edges), "neighbours": np.log1p(neighbours)}
        statistics = {"mean": _means(own.attributes, starts), "maximum": np.fmax.reduceat(own.attributes, starts)}
        for column, name in enumerate(schema.attribute_names):
            for statistic in statistics if name in numeric else ("mean",):
                values = np.full(len(nodes), np.nan)
                values[places[starts]] = statistics[statistic][:, column]
                found[f"{statistic} {name}"] = values
        for name, values in found.items():
            summaries[summary_title(relation, name)] = values.astype(np.float32)
    return summaries


def as_features(summaries: Mapping[str, np.ndarray], wanted: set[str] | None) -> RawFeatures:
    """Without the titles that are `wanted`, it leaves out the summaries that would say nothing."""

    def says_something(title: str, values: np.ndarray) -> bool:
        mapped.release()
        relation, _, name = title.rpartition(": ")
        repeats_edges = name == "neighbours" and np.array_equal(values, summaries.get(f"{relation}: edges", []))
        return not repeats_edges and not np.isnan(values).all()

    return RawFeatures(
        [
            RawColumn(Column(name=title, kind="numeric"), values[:, None])
            for title, values in summaries.items()
            if (says_something(title, values) if wanted is None else title in wanted)
        ]
    )


def _means(values: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """Of each run, without its blanks."""
    known = ~np.isnan(values)
    sums = np.add.reduceat(np.where(known, values, 0), starts, dtype=np.float64)
    counts = np.add.reduceat(known, starts, dtype=np.int64)
    return np.divide(sums, counts, out=np.full_like(sums, np.nan), where=counts > 0)
