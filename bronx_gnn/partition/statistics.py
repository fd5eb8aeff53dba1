"""Fitting the schema, once, to all that training sees, and measuring what the defaults go by."""

from collections.abc import Iterator, Sequence

import numpy as np

from bronx_gnn.columns.fit import fit_attribute, fit_features, fit_summaries
from bronx_gnn.graph.features import SUMMARIES, Column
from bronx_gnn.graph.schema import Relation, Schema
from bronx_gnn.graph.split import SPLITS, TRAIN, VAL
from bronx_gnn.graph.whole import Graph, digest_of
from bronx_gnn.partition.manifest import Contents, NeighbourLabels
from bronx_gnn.storage import mapped
from bronx_gnn.tasks.base import format_of

_FEWEST_PAIRS = 100
_OUTLYING_WEIGHT = 1000
"""Times the median."""
_MOST_EDGES = 4_000_000
"""Of more edges than this, evenly spaced ones stand for all."""


def measure_contents(sections: Sequence[Graph], labelled_until: float | None = None) -> Contents:
    """Measure what a manifest says of the graph. The schema is fitted to the first section alone."""
    schema = sections[0].schema
    kinds = sum(np.bincount(graph.nodes.kinds, minlength=len(schema.kinds)) for graph in sections)
    blocks = (block for each in sections if each.edge_values for block in mapped.blocks(each.edge_values["relation"]))
    relations = [np.bincount(block, minlength=len(schema.relations)) for block in blocks]
    splits = {name: sum(np.sum(graph.examples.split == code) for graph in sections) for code, name in enumerate(SPLITS)}
    return Contents(
        name=sections[0].name,
        graph_schema=fit_schema(sections[0]),
        neighbour_labels=measure_neighbour_labels(sections[0]),
        splits=splits,
        source_digest=digest_of(sections),
        labelled_until=labelled_until,
        kind_sizes=np.asarray(kinds).tolist(),
        relation_sizes=np.sum(relations, axis=0).tolist() if relations else [],
        sections=len(sections),  # type: ignore[arg-type]
    )


def fit_schema(graph: Graph) -> Schema:
    """Fit the schema's statistics. It refuses nothing, since a graph that is only to be scored may have no labels."""
    schema = graph.schema
    examples = graph.examples
    labels = format_of(schema).fit(examples.labels[examples.split == TRAIN], schema.labels.classes)
    fitted = {
        "labels": schema.labels.model_copy(update=labels),
        "relations": schema.relations if graph.incoming.dtype == bool else _fit_weights(graph),
        "attributes": list(_fit_attributes(graph)),
    }
    groups = graph.nodes.groups.items()
    fitted_groups = {group: (fit_summaries if group.role == SUMMARIES else fit_features)(raw) for group, raw in groups}
    return schema.model_copy(update=fitted).with_groups(fitted_groups)


def _fit_weights(graph: Graph) -> list[Relation]:
    """Fit a scale for each relation's weights, since an amount and a count of logins do not compare."""
    of_edges = graph.edge_values.get("relation")
    return [
        relation.with_mean_weight(_typical_weight(_some(graph.incoming.data, of_edges, position)))
        for position, relation in enumerate(graph.schema.relations)
    ]


def _fit_attributes(graph: Graph) -> Iterator[Column]:
    start = 0
    for column in graph.schema.attributes:
        stop = start + len(column.number_names)
        if not column.holds_text:
            column = fit_attribute(column, _some(graph.edge_values["attributes"][:, start:stop]))
        yield column
        start = stop


def _some(values: np.ndarray, relations: np.ndarray | None = None, relation: int = 0) -> np.ndarray:
    """Give the values of all edges, or of one relation's, up to `_MOST_EDGES` of them."""

    def own() -> Iterator[np.ndarray]:
        for rows in mapped.chunks(len(values), _MOST_EDGES):
            yield values[rows] if relations is None else values[rows][relations[rows] == relation]

    step = max(1, -(-sum(map(len, own())) // _MOST_EDGES))
    return np.concatenate([block[::step].copy() for block in own()])


def _typical_weight(weights: np.ndarray) -> float:
    """Give the mean weight without outliers. Two huge ones would make the rest count for nothing beside self-loops."""
    if not len(weights):
        return 1.0
    usual = weights / _OUTLYING_WEIGHT <= np.quantile(weights, 0.5, method="lower")
    return float(weights.mean(dtype=np.float64, where=usual))


def measure_neighbour_labels(graph: Graph) -> NeighbourLabels:
    examples = graph.examples
    if examples.nodes.shape[1] > 1:  # A pair's label is no node's.
        return NeighbourLabels()
    rows = np.flatnonzero(np.isin(examples.split, (TRAIN, VAL)))
    known, firsts = np.unique(examples.nodes[rows, 0], return_index=True)
    rows = rows[firsts]
    step = 1 + np.diff(graph.incoming.indptr)[known].sum() // _MOST_EDGES
    pairs = graph.incoming[known[::step]][:, known].tocoo()
    destinations = rows[::step][pairs.row]
    sources = rows[pairs.col]
    reached = destinations[(examples.split[destinations] == VAL) & (examples.split[sources] == TRAIN)]
    reach = len(np.unique(reached)) / max(1, np.sum(examples.split[rows[::step]] == VAL))
    if pairs.nnz < _FEWEST_PAIRS:
        return NeighbourLabels(reach=reach)
    homophily = format_of(graph.schema).assortativity(examples.labels[sources], examples.labels[destinations])
    return NeighbourLabels(homophily=homophily, reach=reach)
