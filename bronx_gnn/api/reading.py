"""From any graph that the Python interface takes to settings and tables in memory."""

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import scipy.sparse
import torch

from bronx_gnn.api.graphs import Arrays, Tables, as_array
from bronx_gnn.api.libraries import LibraryGraph, read_library_graph
from bronx_gnn.config.dotted import Flat
from bronx_gnn.config.resolve import TABLES
from bronx_gnn.config.schema import Data
from bronx_gnn.config.schema import Tables as TableSettings
from bronx_gnn.errors import BadInput
from bronx_gnn.tables.inputs import ByName
from bronx_gnn.tasks.base import task_class

_COLUMNS_OF_ARRAYS = {"label": "labels", "split": "split", "edge_weight": "edge_weight"}
_FIXED_FOR_ARRAYS: Flat = {"id": "ids", "edge_columns": [], "time": None, "val_from": None, "test_from": None}
"""What is left unsaid is the run's, where a run scores the graph."""


def describe(graph: Any, data: Data, of_run: TableSettings | None = None) -> tuple[Flat, dict[str, Any]]:
    """Give the settings that name the graph, and what of it is in memory. `of_run` are those of a run that reads it."""
    if isinstance(graph, str | os.PathLike):
        return {"data.source": os.fspath(graph)}, {}
    if isinstance(graph, Arrays):
        graph = _tables_of(_in_node_order(graph), data.task)
    elif not isinstance(graph, Tables):
        read = read_library_graph(graph, data.split_seed, needs_labels=of_run is None)
        graph = _library_tables(read, data.task, of_run)
    paths: dict[str, Any] = {}
    in_memory = {}
    for role, given in (graph._inputs | {"examples": graph._examples}).items():
        files, held = _files_and_objects(given)
        if role == "feature_file":
            nodes = graph._inputs["nodes"]
            held = {
                kind: _features(each, nodes.get(kind) if _is_by_name(nodes) else nodes) for kind, each in held.items()
            }
        if files:
            paths[role] = files[0] if len(files) == 1 else files
        if held:
            in_memory[role] = held[None] if None in held else ByName(held)
    if isinstance(graph._database, Mapping):
        in_memory["database"] = graph._database
    elif graph._database is not None:
        paths["database"] = os.fspath(graph._database)
    options = {f"tables.{key}": value for key, value in (graph._options | paths).items()}
    return {"data.source": TABLES} | options, in_memory


def _is_by_name(given: Any) -> bool:
    """Whether it is a dict of tables, as against a dict of one table's columns."""
    return isinstance(given, Mapping) and all(
        isinstance(each, str | os.PathLike) or len(getattr(each, "shape", ())) == 2 for each in given.values()
    )


def _files_and_objects(given: Any) -> tuple[list[str], dict[Any, Any]]:
    """Give paths as the command line has them, and whatever is in memory by its name, which may be None."""
    if isinstance(given, list | tuple) and given and all(isinstance(each, str | os.PathLike) for each in given):
        return list(map(os.fspath, given)), {}
    files = []
    held = {}
    for key, value in given.items() if _is_by_name(given) else [(None, given)]:
        name = ":".join(key) if isinstance(key, tuple) else key and str(key)
        if isinstance(value, str | os.PathLike):
            files.append(os.fspath(value) if name is None else f"{name}={os.fspath(value)}")
        elif value is not None:
            held[name] = value
    return files, held


def _library_tables(graph: LibraryGraph, task: str, of_run: TableSettings | None) -> Tables:
    """Turn a DGL or PyG graph into tables. A run takes no times and no attributes if it was trained without."""
    nodes = {}
    for kind, (arrays, times) in graph.kinds.items():
        own_edges = graph.relations[None].edge_index if kind is None else arrays.edge_index
        table = _tables_of(replace(arrays, edge_index=own_edges), task)._inputs["nodes"]
        is_timed = times is not None and (of_run is None or of_run.time)
        nodes[kind] = table.append_column("time", _column("time", as_array(times), len(table))) if is_timed else table
    edges = {}
    for triple, (edge_index, weights, attributes, times) in graph.relations.items():
        columns = dict(zip(("source", "target"), as_array(edge_index), strict=True))
        if attributes is not None and (of_run is None or of_run.edge_features):
            columns |= {f"edge_attr_{at}": values for at, values in enumerate(np.atleast_2d(as_array(attributes).T))}
        columns |= {"edge_weight": weights, "time": times if of_run is None or of_run.edge_time else None}
        given = {name: as_array(each) for name, each in columns.items() if each is not None}
        edges[triple] = pa.table({name: _column(name, each, edge_index.shape[1]) for name, each in given.items()})

    present = {name for table in (*nodes.values(), *edges.values()) for name in table.column_names}
    options: Flat = {option: name if name in present else None for option, name in _COLUMNS_OF_ARRAYS.items()}
    options["edge_features"] = sorted(name for name in present if name.startswith("edge_attr_"))
    times = {}
    for option, tables in (("time", nodes.values()), ("edge_time", edges.values())):
        if any("time" in table.column_names for table in tables):
            times[option] = "time"
    fixed = {key: value for key, value in _FIXED_FOR_ARRAYS.items() if not (times and key.endswith("_from"))}
    features = {
        kind: _matrix(arrays.features) for kind, (arrays, _) in graph.kinds.items() if arrays.features is not None
    }
    if None in nodes:
        return Tables(edges[None], nodes[None], features=features.get(None), **(options | fixed | times))
    return Tables(edges, nodes, features=features, **(options | fixed | times))


def _features(values: Any, nodes: Any) -> Any:
    """Prepare features. A frame's index gets a name if it holds the ids, and loses it if the rows go by position."""
    if not isinstance(values, pd.DataFrame):
        return _matrix(values)
    shares_rows = isinstance(nodes, pd.DataFrame) and values.index.equals(nodes.index)
    only_counts = values.index.name is None and values.index.equals(pd.RangeIndex(len(values)))
    shares_name = isinstance(nodes, pd.DataFrame) and values.index.name == nodes.index.name
    if not shares_rows and shares_name and _is_permutation(values.index, nodes.index):
        return values.loc[nodes.index].reset_index(drop=True)
    if shares_rows or only_counts:
        return values.reset_index(drop=True)
    return values.rename_axis("the index")


def _in_node_order(graph: Arrays) -> Arrays:
    """Order frames and series by their index, where that holds the ids or the nodes' numbers."""
    given = {name: getattr(graph, name) for name in ("features", "labels", "split", "ids")}
    indexed = {name: value for name, value in given.items() if isinstance(value, pd.DataFrame | pd.Series)}
    rows = graph.ids.index if isinstance(graph.ids, pd.Series) else None
    ordered = {}
    for name, value in indexed.items():
        only_counts = value.index.equals(pd.RangeIndex(len(value)))
        choices = [rows, None if graph.ids is None or only_counts else as_array(graph.ids), np.arange(len(value))]
        order = next((each for each in choices if each is not None and _is_permutation(value.index, each)), None)
        if order is None and not all(value.index.equals(other.index) for other in indexed.values()):
            raise BadInput(f"The index of {name} is neither the ids nor that of the others. Give them one index.")
        ordered[name] = (value if order is None else value.loc[order]).reset_index(drop=True)
    return replace(graph, **ordered)


def _is_permutation(index: pd.Index, of: Any) -> bool:
    return index.is_unique and len(index) == len(of) and bool(index.isin(of).all())


def _tables_of(graph: Arrays, task: str) -> Tables:
    features = None if graph.features is None else _features(graph.features, None)
    ends = as_array(graph.edge_index)
    if ends.ndim != 2 or len(ends) != 2 or ends.dtype.kind not in "iu":
        raise BadInput(f"edge_index should be [2, edges] integers, not {list(ends.shape)} {ends.dtype}.")
    given = {"ids": graph.ids, "labels": graph.labels, "split": graph.split}
    of_nodes = {name: as_array(value) for name, value in given.items() if value is not None}
    label_format = task_class(task).format
    if "labels" in of_nodes:
        of_nodes["labels"] = label_format.one_for_each_node(of_nodes["labels"])
    lengths = (each.shape[0] for each in (*of_nodes.values(), features) if each is not None)
    count = next(lengths, ends.max(initial=0) + 1)
    stray = ends[(ends < 0) | (ends >= count)]
    if len(stray):
        raise BadInput(f"edge_index names node {stray[0]}, but the nodes are numbered 0 to {count - 1}.")
    nodes = {name: _column(name, values, count) for name, values in ({"ids": np.arange(count)} | of_nodes).items()}
    if "labels" in nodes:
        nodes["labels"] = label_format.with_blanks(nodes["labels"])
    edges = {name: nodes["ids"].take(side) for name, side in zip(("source", "target"), ends, strict=True)}
    if graph.edge_weight is not None:
        edges["edge_weight"] = _column("edge_weight", as_array(graph.edge_weight), ends.shape[1])
    options = {option: name if name in nodes | edges else None for option, name in _COLUMNS_OF_ARRAYS.items()}
    direction = {"directed": True} if graph.directed else {}
    return Tables(pa.table(edges), pa.table(nodes), features=features, **(options | _FIXED_FOR_ARRAYS | direction))


def _column(name: str, values: np.ndarray, length: int) -> pa.Array:
    if values.shape not in ((length,), (length, 1)):
        raise BadInput(f"{name} has the shape {list(values.shape)}, and should have {length:,} entries.")
    try:
        return pa.array(values.ravel(), from_pandas=True)
    except pa.ArrowException:
        raise BadInput(f"{name} mixes kinds of values. Give all numbers or all text.") from None


def _matrix(values: Any) -> Any:
    if isinstance(values, torch.Tensor) and values.layout != torch.strided:
        entries = values.to_sparse_coo().coalesce()
        rows, columns = as_array(entries.indices())
        return scipy.sparse.csr_array((as_array(entries.values().float()), (rows, columns)), shape=values.shape)
    if isinstance(values, torch.Tensor):
        values = values if values.dtype in (torch.float64, torch.int64) else values.float()
    return values if scipy.sparse.issparse(values) else as_array(values)
