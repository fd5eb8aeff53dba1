"""Fitting the schema, once, over the whole graph. A part's own statistics would tie results to the cut."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
import pyarrow.compute as pc
from scipy.sparse import csr_array

from bronx_gnn.graph.categories import canonical
from bronx_gnn.graph.features import Column, FeatureSchema, Matrix, Scaling
from bronx_gnn.graph.schema import Attribute, Relation, Schema
from bronx_gnn.graph.split import SPLITS, TRAIN, VAL
from bronx_gnn.graph.typed import TypedEdges
from bronx_gnn.graph.whole import Features, Graph, RawColumn, RawFeatures, count_nonzero, is_bag_of_words, row_blocks
from bronx_gnn.partition.amounts import find_amounts
from bronx_gnn.partition.manifest import Contents, NeighbourLabels
from bronx_gnn.storage import mapped
from bronx_gnn.tasks.base import format_of

_MOST_DENSE_CATEGORIES = 256
_BYTES_IN_A_WORD = 6
_FEWEST_PAIRS = 100
_OUTLYING_WEIGHT = 1000
"""Times the median."""
_MOST_EDGES = 4_000_000
"""Of more edges than this, evenly spaced ones stand for all."""


def measure_contents(graph: Graph) -> Contents:
    kind_sizes: list[int] = []
    relation_sizes: list[int] = []
    if graph.types is not None:
        kind_sizes = np.bincount(graph.types.kinds, minlength=len(graph.schema.kinds)).tolist()
        relations = mapped.blocks(graph.types.edges.relations)
        counts = [np.bincount(block, minlength=len(graph.schema.relations)) for block in relations]
        relation_sizes = np.sum(counts, axis=0).tolist()
    return Contents(
        name=graph.name,
        graph_schema=fit_schema(graph),
        neighbour_labels=measure_neighbour_labels(graph),
        splits={name: int(np.sum(graph.split == code)) for code, name in enumerate(SPLITS)},
        source_digest=graph.digest(),
        added_nodes=graph.added_nodes,
        kind_sizes=kind_sizes,
        relation_sizes=relation_sizes,
    )


def fit_schema(graph: Graph) -> Schema:
    """The graph's own schema. It refuses nothing, since a graph that is only to be scored may have no labels."""
    graph = graph.as_trained
    fitted = format_of(graph.schema).fit(graph.labels[graph.split == TRAIN], graph.classes)
    schema = graph.schema.with_labels(graph.schema.labels.model_copy(update=fitted))
    if graph.weighted:
        schema = schema.with_relations(_fit_weights(graph))
    if graph.types is not None:
        schema = schema.model_copy(update={"attributes": _fit_attributes(schema.attributes, graph.types.edges)})
    return schema.with_groups({group: _fit_features(features) for group, features in graph.groups.items()})


def _fit_weights(graph: Graph) -> list[Relation]:
    """Each relation has a scale of its own, since an amount and a count of logins do not compare."""
    if graph.types is None:
        return [graph.schema.relation.with_mean_weight(_typical_weight(_some(graph.incoming.data)))]
    edges = graph.types.edges
    assert edges.weights is not None
    return [
        relation.with_mean_weight(_typical_weight(_some(edges.weights, edges.relations, position)))
        for position, relation in enumerate(graph.schema.relations)
    ]


def _fit_attributes(attributes: Sequence[Attribute], edges: TypedEdges) -> list[Attribute]:
    fitted = []
    start = 0
    for attribute in attributes:
        values = _some(edges.attributes[:, start : start + 1]).astype(np.float64)
        start += len(attribute.names)
        values = np.sort(values[~np.isnan(values)])  # So that the order of the rows does not change the rounding.
        if attribute.categories is None and values.any():
            unit = float(np.median(np.abs(values[values != 0])))
            tamed = np.arcsinh(values / unit)
            spread = float(tamed.std()) if np.ptp(values) else 1.0
            attribute = attribute.model_copy(update={"unit": unit, "mean": float(tamed.mean()), "spread": spread})
        fitted.append(attribute)
    return fitted


def _some(values: np.ndarray, relations: np.ndarray | None = None, relation: int = 0) -> np.ndarray:
    """The values of all edges, or of one relation's, up to `_MOST_EDGES` of them."""

    def own() -> Iterator[np.ndarray]:
        for rows in mapped.stretches(len(values), _MOST_EDGES):
            yield values[rows] if relations is None else values[rows][relations[rows] == relation]

    step = max(1, -(-sum(map(len, own())) // _MOST_EDGES))
    return np.concatenate([block[::step].copy() for block in own()])


def _typical_weight(weights: np.ndarray) -> float:
    """Their mean, but for outliers. Two huge weights would make all others count for nothing beside the self-loops."""
    if not len(weights):
        return 1.0
    usual = weights / _OUTLYING_WEIGHT <= np.quantile(weights, 0.5, method="lower")
    return float(weights.mean(dtype=np.float64, where=usual))


def measure_neighbour_labels(graph: Graph) -> NeighbourLabels:
    graph = graph.as_trained
    known = np.flatnonzero(np.isin(graph.split, (TRAIN, VAL)))
    asked = known[:: 1 + np.diff(graph.incoming.indptr)[known].sum() // _MOST_EDGES]
    pairs = graph.incoming[asked][:, known].tocoo()
    destinations = asked[pairs.row]
    sources = known[pairs.col]
    reached = destinations[(graph.split[destinations] == VAL) & (graph.split[sources] == TRAIN)]
    reach = len(np.unique(reached)) / max(1, np.sum(graph.split[asked] == VAL))
    if pairs.nnz < _FEWEST_PAIRS:
        return NeighbourLabels(reach=reach)
    homophily = format_of(graph.schema).assortativity(graph.labels[sources], graph.labels[destinations])
    return NeighbourLabels(homophily=homophily, reach=reach)


def _fit_features(features: RawFeatures) -> FeatureSchema:
    """They are sparse for a bag of words, or beside a sparse matrix, text or many categories."""
    matrix = features.matrix
    nodes = features.rows
    numbers = [raw.values for raw in features.columns if not raw.column.holds_text]
    if features.columns and isinstance(matrix, np.ndarray):
        numbers.append(matrix)
    bag = is_bag_of_words(numbers)
    amounts = iter(find_amounts(numbers) if bag else [np.ones(each.shape[1], bool) for each in numbers])
    columns = [
        _fit_text(raw) if raw.column.holds_text else _fit_numbers(raw, next(amounts)) for raw in features.columns
    ]
    width = sum(column.width for column in columns) + (0 if matrix is None else matrix.shape[1])
    categories = sum(len(column.categories) for column in columns)
    texts = [raw.values for raw in features.columns if raw.column.kind == "text"]
    sparse = bag or bool(texts) or isinstance(matrix, csr_array) or categories > _MOST_DENSE_CATEGORIES
    entries = nodes * width
    if sparse:
        entries = count_nonzero(numbers) if bag else sum(each.size for each in numbers)
        entries += nodes * sum(column.is_categorical for column in columns)
        entries += sum(text.nbytes for text in texts) // _BYTES_IN_A_WORD
        entries += matrix.nnz if isinstance(matrix, csr_array) else 0
    return FeatureSchema(
        columns=columns,
        matrix=None if matrix is None else _fit_matrix(matrix, features.names, sparse=sparse, alone=not columns),
        layout="sparse" if sparse else "dense",
        entries=entries,
    )


def _fit_text(raw: RawColumn) -> Column:
    if not raw.column.is_categorical:
        return raw.column
    found = pc.value_counts(canonical(raw.values.drop_null())).sort(by="values")
    fitted = {"categories": found.field("values").to_pylist(), "counts": found.field("counts").to_pylist()}
    return raw.column.model_copy(update=fitted | {"pools_others": False})


def _fit_numbers(raw: RawColumn, is_amount: np.ndarray) -> Column:
    column, values = raw
    fill = 0.0 if column.kind == "list" or np.isnan(values).all() else float(np.median(values[~np.isnan(values)]))

    def filled() -> Iterator[np.ndarray]:
        return (np.where(np.isnan(block), fill, block) for _, block in row_blocks(values))

    if column.kind == "boolean":  # At unit spread, a rare value would be a huge number.
        scaling = Scaling(shift=[0.0], scale=[1.0])
    else:
        # Centring would fill a word's column in, but not one in which most nodes have a value of their own.
        is_full = sum(np.sum((block != 0) & (block != 1), axis=0) for block in filled()) > len(values) / 2
        scaling = _scaling(filled, values.shape, centred=is_amount | is_full)
    return column.model_copy(update={"fill": fill, "scaling": scaling})


def _fit_matrix(matrix: Features, names: Sequence[str], *, sparse: bool, alone: bool) -> Matrix:
    is_centred = find_amounts([matrix])[0] if sparse else np.ones(matrix.shape[1], bool)
    scaling = _scaling(lambda: (block for _, block in row_blocks(matrix)), matrix.shape, is_centred)
    if is_centred.any() or not alone:  # At unit spread, rare words would drown the other features.
        scaling = scaling.model_copy(update={"scale": np.where(is_centred, scaling.scale, 1.0).tolist()})
    return Matrix(sparse=isinstance(matrix, csr_array), scaling=scaling, names=list(names))


def _scaling(blocks: Callable[[], Iterator[Features]], shape: tuple[int, ...], centred: np.ndarray | bool) -> Scaling:
    """`blocks` goes through the values. A later graph's may leave the range of these by as much again."""
    rows, width = shape
    if not rows:  # A kind may have no nodes yet.
        return Scaling(shift=[0.0] * width, scale=[1.0] * width)
    low = np.full(width, np.inf)
    high = -low
    total = np.zeros(width)
    for block in blocks():
        ends = [each if isinstance(each, np.ndarray) else each.toarray() for each in (block.min(0), block.max(0))]
        low = np.minimum(low, ends[0].ravel())
        high = np.maximum(high, ends[1].ravel())
        total += block.astype(np.float64).sum(axis=0)
    mean = total / rows
    # Two passes: the mean of squares minus the squared mean loses a small spread around a large value.
    spread = np.sqrt(sum(_squared_distances(block, mean) for block in blocks()) / rows)
    span = high - low
    return Scaling(
        shift=np.where(centred, mean, 0).tolist(),
        scale=np.where(span > 0, spread, 1).tolist(),
        low=(low - span).tolist(),
        high=(high + span).tolist(),
    )


def _squared_distances(block: Features, mean: np.ndarray) -> np.ndarray:
    """Summed for each column."""
    if isinstance(block, np.ndarray):
        return np.square(block - mean).sum(axis=0)
    stored = np.bincount(block.indices, np.square(block.data - mean[block.indices]), len(mean))
    return stored + (block.shape[0] - np.bincount(block.indices, minlength=len(mean))) * mean**2
