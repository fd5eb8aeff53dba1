"""The graphs that the Python interface takes, besides a SOURCE and those of DGL and PyG."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch


class Tables:
    """Tables of edges, nodes and examples, read as the command line reads them.

    Args:
        edges: A path or a data frame, or a dict of them by relation or by `(kind, relation, kind)`.
        nodes: Likewise, by kind. It may be left out if the edges name the nodes.
        features: A path, a dense or sparse matrix with a row for each row of `nodes`, or a data frame whose index
            is that of `nodes` or holds the ids. With kinds, a dict of those.
        examples: A path or a data frame, with a row for each prediction.
        database: In place of `edges` and `nodes`: what `--database` takes, or a dict of data frames by name.
        **options: The `tables.*` settings, such as `label="fraud"`, `id="account"` and `directed=True`.
    """

    def __init__(
        self,
        edges: Any = None,
        nodes: Any = None,
        *,
        features: Any = None,
        examples: Any = None,
        database: Any = None,
        **options: Any,
    ) -> None:
        self._inputs = {"edges": edges, "nodes": nodes, "feature_file": features}
        self._examples = examples
        self._database = database
        self._options = options


@dataclass(frozen=True)
class Arrays:
    """A graph whose nodes are numbered from 0. NumPy arrays and torch tensors both serve.

    Attributes:
        edge_index: `[2, edges]`, sources and then destinations.
        features: `[nodes, features]`, dense or sparse, or None to learn from the labels alone.
        labels: One for each node. None, NaN, empty text and for classes −1 and −100 mean no label. For
            `multilabel`, a `[nodes, labels]` matrix of 0 and 1.
        split: `"train"`, `"val"`, `"test"` or None for each node. Without it, the split is a seeded 60/20/20.
        edge_weight: One positive number for each edge.
        ids: What to call the nodes in the predictions.
        directed: Whether to keep the edges one-way.
    """

    edge_index: Any
    features: Any = None
    labels: Any = None
    split: Any = None
    edge_weight: Any = None
    ids: Any = None
    directed: bool = False


def as_array(values: Any) -> np.ndarray:
    return values.numpy(force=True) if isinstance(values, torch.Tensor) else np.asarray(values)
