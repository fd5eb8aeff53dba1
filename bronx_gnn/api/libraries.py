"""The graphs of DGL and PyG. They are read by their attributes, so that neither library need be installed."""

import itertools
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from bronx_gnn import console
from bronx_gnn.api.graphs import Arrays, as_array
from bronx_gnn.datasets.splits import split_by_masks
from bronx_gnn.errors import BadInput
from bronx_gnn.graph.split import names_of

_FEATURE_KEYS = ("feat", "x", "feature", "features")
_SPLIT_KEYS = {"train": ("train",), "val": ("val", "valid"), "test": ("test",)}


class TypedArrays(NamedTuple):
    kinds: dict[str, Arrays]
    """The nodes of each, with no edges."""
    relations: dict[tuple[str, str, str], tuple[Any, Any, Any]]
    """The `edge_index` of each, and its weights and attributes if it has any."""


def arrays_of(graph: Any, split_seed: int, *, needs_labels: bool) -> Arrays:
    if hasattr(graph, "ndata"):
        data = dict(graph.ndata)
        place = "ndata"
        label_key = "label"
        edge_index = torch.stack(graph.edges())
        weights = graph.edata.get("weight")
        nodes = graph.num_nodes()
    elif hasattr(graph, "to_dict") and hasattr(graph, "is_node_attr"):
        data = graph.to_dict()
        place = "The Data"
        label_key = "y"
        edge_index, weights = _edges_of_pyg(data)
        nodes = _nodes_of_pyg(data, graph)
    else:
        raise BadInput(
            f"A {type(graph).__name__} cannot be read as a graph. Give a SOURCE, Tables, Arrays, or a DGL or PyG graph."
        )
    if needs_labels and label_key not in data:
        raise BadInput(f'{place} has no "{label_key}". It has: {console.listing(list(data), 20)}.')
    return replace(_node_arrays(data, label_key, nodes, split_seed), edge_index=edge_index, edge_weight=weights)


def is_heterogeneous(graph: Any) -> bool:
    return hasattr(graph, "edge_items") or (hasattr(graph, "canonical_etypes") and not graph.is_homogeneous)


def typed_arrays_of(graph: Any, split_seed: int, *, needs_labels: bool) -> TypedArrays:
    """Of a DGL heterograph or a PyG `HeteroData`."""
    relations = {}
    if hasattr(graph, "canonical_etypes"):
        label_key = "label"
        of_kinds = {kind: (dict(graph.nodes[kind].data), graph.num_nodes(kind)) for kind in graph.ntypes}
        for triple in graph.canonical_etypes:
            data = graph.edges[triple].data
            relations[triple] = (torch.stack(graph.edges(etype=triple)), data.get("weight"), data.get("feat"))
    else:
        label_key = "y"
        of_kinds = {
            kind: (store.to_dict(), _nodes_of_pyg(store.to_dict(), store)) for kind, store in graph.node_items()
        }
        for triple, store in graph.edge_items():
            relations[triple] = (*_edges_of_pyg(store.to_dict()), store.get("edge_attr"))
    if needs_labels and not any(label_key in data for data, _ in of_kinds.values()):
        raise BadInput(f'No kind of node has "{label_key}". Give one of {console.listing(list(of_kinds))} its labels.')
    for source, name, destination in list(relations):
        # `ToUndirected` adds these, and each way back is made anyway.
        if name.startswith("rev_") and (destination, name.removeprefix("rev_"), source) in relations:
            del relations[source, name, destination]
    kinds = {kind: _node_arrays(data, label_key, nodes, split_seed) for kind, (data, nodes) in of_kinds.items()}
    return TypedArrays(kinds, relations)


def _node_arrays(data: Mapping[str, Any], label_key: str, nodes: int, split_seed: int) -> Arrays:
    feature_key = next((key for key in _FEATURE_KEYS if key in data), None)
    split_keys = _split_keys(data)
    used = {label_key, feature_key, *split_keys.values(), "edge_index", "edge_weight", "adj_t", "num_nodes"}
    unused = [key for key in data if key not in used]
    if unused:
        console.say(f"{'note':9}left out of the graph: {console.listing(unused)}")
    masks = {name: _mask(as_array(data[key]), key, nodes) for name, key in split_keys.items()}
    split = names_of(split_by_masks(masks, nodes, split_seed)) if masks else None
    no_edges = np.empty((2, 0), np.int64)
    return Arrays(no_edges, data.get(feature_key or ""), data.get(label_key), split, ids=range(nodes))


def _nodes_of_pyg(data: Mapping[str, Any], store: Any) -> int:
    # PyG would count the nodes from the edges, and so miss the last ones if they have none.
    nodes = len(data["y"]) if "y" in data and not {"x", "num_nodes"} & data.keys() else store.num_nodes
    if nodes is None:
        raise BadInput("A kind of node has neither x nor num_nodes, so its nodes cannot be counted. Give it one.")
    return nodes


def _edges_of_pyg(data: Mapping[str, Any]) -> tuple[Any, Any]:
    if "edge_index" in data:
        return data["edge_index"], data.get("edge_weight")
    if not isinstance(data.get("adj_t"), Tensor):
        raise BadInput(
            f"The Data has no edge_index, nor a torch tensor as adj_t. It has: {console.listing(list(data))}."
        )
    entries = data["adj_t"].to_sparse_coo().coalesce()
    is_weighted = entries.values().ndim == 1 and bool((entries.values() != 1).any())
    return entries.indices().flip(0), entries.values() if is_weighted else None


def _split_keys(data: Mapping[str, Any]) -> dict[str, str]:
    """The key under which each split is given, if it is."""
    found: dict[str, str] = {}
    for name, spellings in _SPLIT_KEYS.items():
        for spelling, suffix in itertools.product(spellings, ("mask", "idx", "index")):
            if f"{spelling}_{suffix}" in data:
                found.setdefault(name, f"{spelling}_{suffix}")
    return found


def _mask(values: np.ndarray, key: str, nodes: int) -> np.ndarray:
    if key.endswith("mask"):
        return values
    if values.dtype.kind not in "iu" or np.any((values < 0) | (values >= nodes)):
        raise BadInput(f"{key} should hold numbers of nodes, from 0 to {nodes - 1}.")
    return np.isin(np.arange(nodes), values)
