"""The graphs of DGL and PyG. They are read by their attributes, so that neither library need be installed."""

import itertools
from collections.abc import Mapping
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
_TIME_KEYS = ("edge_time", "time", "timestamp", "ts", "t")
_STRUCTURE_KEYS = ("edge_index", "edge_weight", "edge_attr", "adj_t", "num_nodes")


class LibraryNodes(NamedTuple):
    arrays: Arrays
    """The nodes alone, with no edges."""
    times: Any


class LibraryEdges(NamedTuple):
    edge_index: Any
    weights: Any
    attributes: Any
    times: Any


class LibraryGraph(NamedTuple):
    """A graph that is not heterogeneous has None for the name of its kind and of its relation."""

    kinds: dict[str | None, LibraryNodes]
    relations: dict[tuple[str, str, str] | None, LibraryEdges]


def read_library_graph(graph: Any, split_seed: int, *, needs_labels: bool) -> LibraryGraph:
    of_kinds, relations = _of_dgl(graph) if hasattr(graph, "ndata") else _of_pyg(graph)
    label_key = "label" if hasattr(graph, "ndata") else "y"
    if needs_labels and not any(label_key in data for data, _ in of_kinds.values()):
        if None not in of_kinds:
            raise BadInput(
                f'No kind of node has "{label_key}". Give one of {console.listing(list(of_kinds))} its labels.'
            )
        place = "ndata" if hasattr(graph, "ndata") else "The Data"
        raise BadInput(f'{place} has no "{label_key}". It has: {console.listing(list(of_kinds[None][0]), 20)}.')
    for source, name, destination in filter(None, list(relations)):
        # `ToUndirected` adds these, and each way back is made anyway.
        if name.startswith("rev_") and (destination, name.removeprefix("rev_"), source) in relations:
            del relations[source, name, destination]
    kinds = {kind: _nodes(data, label_key, count, split_seed) for kind, (data, count) in of_kinds.items()}
    return LibraryGraph(kinds, relations)


def _of_dgl(graph: Any) -> tuple[dict[Any, Any], dict[Any, LibraryEdges]]:
    is_named = not graph.is_homogeneous
    kinds = {kind if is_named else None: (dict(graph.nodes[kind].data), graph.num_nodes(kind)) for kind in graph.ntypes}
    relations = {}
    for triple in graph.canonical_etypes:
        data = graph.edges[triple].data
        edges = LibraryEdges(torch.stack(graph.edges(etype=triple)), data.get("weight"), data.get("feat"), _times(data))
        relations[triple if is_named else None] = edges
    return kinds, relations


def _of_pyg(graph: Any) -> tuple[dict[Any, Any], dict[Any, LibraryEdges]]:
    if hasattr(graph, "edge_items"):
        kinds = {kind: (store.to_dict(), _nodes_of_pyg(store.to_dict(), store)) for kind, store in graph.node_items()}
        return kinds, {triple: _edges_of_pyg(store.to_dict()) for triple, store in graph.edge_items()}
    if not (hasattr(graph, "to_dict") and hasattr(graph, "is_node_attr")):
        raise BadInput(
            f"A {type(graph).__name__} cannot be read as a graph. Give a SOURCE, Tables, Arrays, or a DGL or PyG graph."
        )
    data = graph.to_dict()
    edges = _edges_of_pyg(data)
    nodes = _nodes_of_pyg(data, graph)
    of_edges = {
        key: data.pop(key) for key in _TIME_KEYS if key in data and (key == "edge_time" or len(data[key]) != nodes)
    }
    return {None: (data, nodes)}, {None: edges._replace(times=_times(of_edges))}


def _times(data: Mapping[str, Any]) -> Any:
    return next((data[key] for key in _TIME_KEYS if key in data), None)


def _nodes(data: Mapping[str, Any], label_key: str, nodes: int, split_seed: int) -> LibraryNodes:
    feature_key = next((key for key in _FEATURE_KEYS if key in data), None)
    split_keys = _split_keys(data)
    used = {label_key, feature_key, *split_keys.values(), *_TIME_KEYS, *_STRUCTURE_KEYS}
    unused = [key for key in data if key not in used]
    if unused:
        console.say(f"{'note':9}left out of the graph: {console.listing(unused)}")
    masks = {name: _mask(as_array(data[key]), key, nodes) for name, key in split_keys.items()}
    split = names_of(split_by_masks(masks, nodes, split_seed)) if masks else None
    no_edges = np.empty((2, 0), np.int64)
    arrays = Arrays(no_edges, data.get(feature_key or ""), data.get(label_key), split, ids=range(nodes))
    return LibraryNodes(arrays, _times(data))


def _nodes_of_pyg(data: Mapping[str, Any], store: Any) -> int:
    # PyG would count the nodes from the edges, and so miss the last ones if they have none.
    nodes = len(data["y"]) if "y" in data and not {"x", "num_nodes"} & data.keys() else store.num_nodes
    if nodes is None:
        raise BadInput("A kind of node has neither x nor num_nodes, so its nodes cannot be counted. Give it one.")
    return nodes


def _edges_of_pyg(data: Mapping[str, Any]) -> LibraryEdges:
    if "edge_index" in data:
        return LibraryEdges(data["edge_index"], data.get("edge_weight"), data.get("edge_attr"), _times(data))
    if not isinstance(data.get("adj_t"), Tensor):
        raise BadInput(
            f"The Data has no edge_index, nor a torch tensor as adj_t. It has: {console.listing(list(data))}."
        )
    entries = data["adj_t"].to_sparse_coo().coalesce()
    is_weighted = entries.values().ndim == 1 and bool((entries.values() != 1).any())
    weights = entries.values() if is_weighted else None
    return LibraryEdges(entries.indices().flip(0), weights, data.get("edge_attr"), _times(data))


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
