"""Writing a graph as Parquet shards, one part at a time. `docs/formats.md` describes them."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from scipy.sparse import csr_array

from bronx_gnn import console
from bronx_gnn.diffusion.cpu.ordering import neighbours_together
from bronx_gnn.graph.split import NONE, SPLITS, TRAIN
from bronx_gnn.graph.whole import Graph
from bronx_gnn.partition.candidates import CandidateFinder
from bronx_gnn.partition.manifest import SHARDS, TABLES, FileInfo, Manifest, PartInfo, table_path
from bronx_gnn.partition.statistics import describe_features, describe_labels
from bronx_gnn.storage import files


def write_shards(
    graph: Graph, assignment: np.ndarray, folder: Path, settings: Mapping[str, Any], made_with: Mapping[str, str]
) -> Manifest:
    """`settings` are those that the shards fix, `partition.parts` and `halo.candidates` among them."""
    num_parts = settings["partition.parts"]
    mean_weight = float(graph.incoming.data.mean(dtype=np.float64)) if graph.weighted and graph.num_edges else None
    finder = CandidateFinder(graph.incoming, mean_weight or 1.0, settings["halo.candidates"])
    members = np.split(np.argsort(assignment, kind="stable"), np.cumsum(np.bincount(assignment, minlength=num_parts)))
    for name in TABLES:
        (folder / name).mkdir(parents=True)

    parts = []
    with console.progress("Writing part", num_parts) as advance:
        for part in range(num_parts):
            owned = _in_kernel_order(graph.incoming, members[part])
            incoming, halo = graph.incoming[owned], finder.find(owned)
            source_parts = assignment[incoming.indices]
            tables = {
                "nodes": _node_table(graph, owned),
                "edges": _edge_table(incoming, owned).append_column("source_part", pa.array(source_parts, pa.int32())),
                "halo_nodes": _node_table(graph, halo.nodes).append_column("mass", pa.array(halo.mass)),
                "halo_edges": _edge_table(halo.incoming, halo.nodes),
            }
            outside = incoming.indices[source_parts != part]
            written = {name: _write(table, folder / table_path(name, part)) for name, table in tables.items()}
            train_nodes = int(np.sum(graph.split[owned] == TRAIN))
            parts.append(
                PartInfo(train_nodes=train_nodes, cut_edges=len(outside), neighbours=len(np.unique(outside)), **written)
            )
            advance(part + 1, "")

    manifest = Manifest(
        name=graph.name,
        labels=describe_labels(graph),
        features=describe_features(graph),
        mean_weight=mean_weight,
        splits={name: int(np.sum(graph.split == code)) for code, name in enumerate(SPLITS)},
        columns={name: {field.name: str(field.type) for field in table.schema} for name, table in tables.items()},
        settings=dict(settings),
        made_with=dict(made_with),
        parts=parts,
    )
    files.write(folder / SHARDS.marker, manifest.model_dump_json(indent=1) + "\n")
    return manifest


def _in_kernel_order(incoming: csr_array, nodes: np.ndarray) -> np.ndarray:
    inside = incoming[nodes][:, nodes]
    return nodes[neighbours_together(inside.indptr, inside.indices)]


def _node_table(graph: Graph, nodes: np.ndarray) -> pa.Table:
    def by_name(names: Any, codes: np.ndarray) -> pa.Array:
        return (pa.array(names) if names else pa.array([], pa.string())).take(pa.array(codes, mask=codes == NONE))

    index, labels = pa.array(nodes, pa.int64()), graph.labels[nodes]
    columns = {
        "index": index,
        "node_id": index if graph.ids is None else graph.ids.take(index),
        "split": by_name(SPLITS, graph.split[nodes]),
        "label": pa.array(labels, from_pandas=True) if graph.is_regression else by_name(graph.classes, labels),
    }
    if isinstance(graph.features, np.ndarray):
        values = pa.array(graph.features[nodes].ravel(), pa.float32())
        columns["features"] = pa.FixedSizeListArray.from_arrays(values, graph.features.shape[1])
    elif graph.features is not None:
        rows = graph.features[nodes]
        offsets = pa.array(rows.indptr, pa.int64())
        columns["feature_indices"] = pa.LargeListArray.from_arrays(offsets, pa.array(rows.indices, pa.int32()))
        columns["feature_values"] = pa.LargeListArray.from_arrays(offsets, pa.array(rows.data, pa.float32()))
    return pa.table(columns)


def _edge_table(rows: csr_array, destinations: np.ndarray) -> pa.Table:
    columns = {
        "source": pa.array(rows.indices, pa.int64()),
        "destination": pa.array(np.repeat(destinations, np.diff(rows.indptr)), pa.int64()),
    }
    if rows.dtype != bool:
        columns["weight"] = pa.array(rows.data, pa.float32())
    return pa.table(columns)


def _write(table: pa.Table, path: Path) -> FileInfo:
    repetitive = [name for name in ("split", "label", "source_part") if name in table.column_names]
    deltas = {name: "DELTA_BINARY_PACKED" for name in ("index", "source", "destination") if name in table.column_names}
    pq.write_table(table, path, use_dictionary=repetitive, column_encoding=deltas, write_page_checksum=True)
    files.flush(path)
    return FileInfo(rows=len(table), bytes=path.stat().st_size, sha256=files.sha256(path))
