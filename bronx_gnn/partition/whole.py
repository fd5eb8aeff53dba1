"""Putting shards back together, so that they can be cut another way."""

import numpy as np
import pyarrow as pa
import torch
from scipy.sparse import csr_array

from bronx_gnn.graph.local import SparseRows
from bronx_gnn.graph.vocabulary import Vocabulary
from bronx_gnn.graph.whole import Features, Graph
from bronx_gnn.partition.decode import Decoder
from bronx_gnn.partition.shards import Shards


def read_whole(shards: Shards, *, with_features: bool = True) -> Graph:
    manifest, parts = shards.manifest, range(shards.num_parts)
    shards.verify(parts, ("nodes", "edges"))
    features = manifest.features if with_features else None
    vocabulary = Vocabulary(classes=manifest.labels.classes, target=manifest.labels.target, features=features)
    nodes = Decoder(shards, vocabulary, scaling="none").nodes([("nodes", part) for part in parts])
    order = nodes.ids.argsort()
    nodes = nodes.take(order)
    raw = pa.concat_tables(shards.read("nodes", part, ["node_id", "label"]) for part in parts).take(order.numpy())

    edges = pa.concat_tables(shards.read("edges", part) for part in parts)
    values = np.ones(len(edges), bool) if manifest.mean_weight is None else edges["weight"].to_numpy()
    places = tuple(edges[end].cast(pa.int32()).to_numpy() for end in ("destination", "source"))
    incoming = csr_array((values, places), shape=(len(nodes), len(nodes)))
    return Graph(
        name=manifest.name,
        incoming=incoming,
        features=_as_array(nodes.features),
        labels=nodes.labels.numpy() if manifest.labels.target is None else raw["label"].to_numpy(),
        classes=manifest.labels.classes,
        split=nodes.split.numpy(),
        ids=raw["node_id"].combine_chunks(),
        columns=features.columns if features else (),
    )


def _as_array(features: torch.Tensor | SparseRows | None) -> Features | None:
    if not isinstance(features, SparseRows):
        return None if features is None else features.numpy()
    pattern = features.pattern
    parts = (features.values.numpy(), pattern.columns.numpy(), pattern.offsets.numpy())
    return csr_array(parts, shape=(pattern.num_rows, pattern.num_columns))
