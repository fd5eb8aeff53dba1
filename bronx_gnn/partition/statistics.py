"""What is fitted once, over the whole graph. A part's own statistics would tie results to the cut."""

import numpy as np

from bronx_gnn.graph.split import TRAIN
from bronx_gnn.graph.vocabulary import FeatureInfo, LabelInfo, Target
from bronx_gnn.graph.whole import Features, Graph, row_blocks


def describe_features(graph: Graph) -> FeatureInfo | None:
    if (features := graph.features) is None:
        return None
    dense, (mean, spread) = isinstance(features, np.ndarray), _mean_and_spread(features)
    # Centring a sparse feature would fill it in, unless it is stored for every node, as a table's numbers may be.
    full = (
        np.full(len(mean), True)
        if isinstance(features, np.ndarray)
        else np.bincount(features.indices, minlength=len(mean)) == graph.num_nodes
    )
    shift, scale, first = np.where(full, mean, 0), np.where(spread > 0, spread, 1), 0
    for column in graph.columns:
        numbers = column.length if column.kind in ("numeric", "list") else 0
        flags = slice(first + numbers, first := first + column.width)
        shift[flags], scale[flags] = 0, 1  # At unit spread, a rare category would be a huge number.
    if not dense:
        shift[first:] = 0
        if graph.columns:
            scale[first:] = 1
    return FeatureInfo(
        layout="dense" if dense else "sparse",
        width=features.shape[1],
        entries=features.size,
        shift=shift.tolist(),
        scale=scale.tolist(),
        columns=list(graph.columns),
    )


def describe_labels(graph: Graph) -> LabelInfo:
    values = graph.labels[graph.split == TRAIN]
    if not graph.is_regression:
        counts = np.bincount(values, minlength=len(graph.classes)).tolist()
        return LabelInfo(classes=graph.classes, train_nodes=counts, target=None)
    target = Target(mean=values.mean(), spread=values.std() or 1.0) if len(values) else Target(mean=0.0, spread=1.0)
    return LabelInfo(classes=[], train_nodes=[], target=target)


def _mean_and_spread(features: Features) -> tuple[np.ndarray, np.ndarray]:
    rows, width = features.shape
    mean = sum(block.astype(np.float64).sum(axis=0) for _, block in row_blocks(features)) / rows
    if isinstance(features, np.ndarray):
        # Two passes: the mean of squares minus the squared mean loses a small spread around a large value.
        variance = sum(np.square(block - mean).sum(axis=0) for _, block in row_blocks(features)) / rows
    else:
        stored = np.bincount(features.indices, np.square(features.data - mean[features.indices]), width)
        variance = (stored + (rows - np.bincount(features.indices, minlength=width)) * mean**2) / rows
    return mean, np.sqrt(variance)
