"""Writing a graph as Parquet shards, one part at a time. `docs/formats.md` describes them."""

import hashlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pydantic import BaseModel
from scipy.sparse import csr_array

from bronx_gnn.distributed import replacement
from bronx_gnn.graph.arrow import rows_as_lists
from bronx_gnn.graph.categories import positions_in
from bronx_gnn.graph.rows import MappedRows, distinct, spans
from bronx_gnn.graph.schema import Schema
from bronx_gnn.graph.split import SPLITS, TRAIN
from bronx_gnn.kernels.ordering import neighbours_together
from bronx_gnn.partition.cut.candidates import CandidateFinder
from bronx_gnn.partition.manifest import SHARDS, Contents, FileInfo, Manifest, PartInfo, shard_files
from bronx_gnn.partition.section import Section
from bronx_gnn.storage import files, mapped
from bronx_gnn.storage.location import Location

_REPETITIVE = ("split", "label", "source_part", "partner_part", "kind", "node_type", "relation")
_INDICES = ("index", "node", "source", "destination", "degree")


class WrittenPart(BaseModel, frozen=True):
    info: PartInfo
    columns: dict[str, dict[str, str]]


class PartWriter:
    """Writes any part of one section by itself. Its nodes and parts are numbered on from the sections before."""

    def __init__(
        self,
        section: Section,
        assignment: np.ndarray,
        schema: Schema,
        candidates: float,
        first_node: int,
        first_part: int,
    ) -> None:
        self._section = section
        self._assignment = assignment
        self._first_node = first_node
        self._first_part = first_part
        self._members = np.argsort(assignment, kind="stable")
        self._firsts = np.pad(np.bincount(assignment).cumsum(), (1, 0))
        self._first_of_examples = np.ascontiguousarray(section.example_nodes[:, 0])
        self._has_pairs = section.example_nodes.shape[1] > 1
        self._values = dict(section.edge_values)
        ranked = section.incoming
        loop_weight = schema.relations[0].mean_weight or 1.0
        if len(schema.relations) > 1 and schema.is_weighted:  # The weights of two relations do not compare.
            self._values["weight"] = ranked.data
            ranked = MappedRows(ranked.indptr, ranked.indices, None)
            loop_weight = 1.0
        self._incoming = ranked
        self._finder = CandidateFinder(ranked, loop_weight, candidates)

    def write(self, part: int, folder: Location) -> WrittenPart:
        start, stop = self._firsts.take([part - self._first_part, part - self._first_part + 1], mode="clip")
        members = self._members[start:stop]
        rows = self._incoming[members]
        inside = rows[:, members]
        order = neighbours_together(inside.indptr, inside.indices)
        tables = self._tables(members[order], rows[order])
        edges = tables["edges"]
        outside = edges["source"].to_numpy()[edges["source_part"].to_numpy() != part]
        info = PartInfo(
            train_nodes=int(np.sum(positions_in(tables["examples"]["split"], SPLITS) == TRAIN)),
            cut_edges=len(outside),
            neighbours=len(distinct(outside)),
            **{name: _write(table, folder / name / f"part-{part:05d}.parquet") for name, table in tables.items()},
        )
        columns = {name: {field.name: str(field.type) for field in table.schema} for name, table in tables.items()}
        return WrittenPart(info=info, columns=columns)

    def _tables(self, owned: np.ndarray, rows: csr_array) -> dict[str, pa.Table]:
        own_examples = self._examples_of(owned)
        partners = np.setdiff1d(self._section.example_nodes[own_examples, 1:], owned) if self._has_pairs else owned[:0]
        halo = self._finder.find(owned, rows, partners)
        # Taken together, since each call goes through all of a table that is on disk.
        both = np.concatenate([owned, halo.nodes])
        nodes = self._section.nodes(both).add_column(0, "index", self._indices(both))
        examples = self._example_table(np.concatenate([own_examples, self._examples_of(halo.nodes)]))
        of_halo = examples[len(own_examples) :].select(["node", "key", "split", "label"])
        edges = self._edge_table(rows, owned, slice(None))
        return {
            "nodes": nodes[: len(owned)],
            "edges": edges.append_column("source_part", self._parts_of(rows.indices)),
            "examples": examples[: len(own_examples)],
            "halo_nodes": nodes[len(owned) :].append_column("mass", pa.array(halo.mass)),
            "halo_edges": self._edge_table(halo.incoming, halo.nodes, halo.kept),
            "halo_examples": of_halo.filter(positions_in(of_halo["split"], SPLITS) == TRAIN),
        }

    def _examples_of(self, nodes: np.ndarray) -> np.ndarray:
        firsts = self._first_of_examples
        starts, stops = (np.searchsorted(firsts, nodes.astype(firsts.dtype), side) for side in ("left", "right"))
        return spans(starts, stops - starts)

    def _example_table(self, rows: np.ndarray) -> pa.Table:
        ends = self._section.example_nodes[rows]
        table = self._section.examples(rows).add_column(0, "node", self._indices(ends[:, 0]))
        if self._has_pairs:
            table = table.append_column("partner", self._indices(ends[:, 1]))
            table = table.append_column("partner_part", self._parts_of(ends[:, 1]))
        return table

    def _edge_table(self, rows: csr_array, destinations: np.ndarray, kept: np.ndarray | slice) -> pa.Table:
        """Make a table of edges. Row `i` has those into `destinations[i]` that are `kept` among all of theirs."""
        columns = {
            "source": self._indices(rows.indices),
            "destination": self._indices(np.repeat(destinations, np.diff(rows.indptr))),
        }
        if rows.dtype != bool:
            columns["weight"] = pa.array(rows.data, pa.float32())
        if self._values:
            offsets = self._incoming.indptr
            positions = spans(offsets[destinations], offsets[destinations + 1] - offsets[destinations])[kept]
            order = positions.argsort()
            for name, values in sorted(self._values.items()):
                own = np.empty((len(order), *values.shape[1:]), values.dtype)
                own[order] = mapped.take(values, positions[order])
                columns[name] = rows_as_lists(own) if own.ndim == 2 else pa.array(own)
        return pa.table(columns)

    def _indices(self, nodes: np.ndarray) -> pa.Array:
        return pa.array(np.add(nodes, self._first_node, dtype=np.int64))

    def _parts_of(self, nodes: np.ndarray) -> pa.Array:
        return pa.array(self._assignment[nodes] + self._first_part, pa.int32())


def _write(table: pa.Table, target: Location) -> FileInfo:
    repetitive = [name for name in _REPETITIVE if name in table.column_names]
    for group in (each for each in table.schema if pa.types.is_struct(each.type) and "categories" in each.type.names):
        repetitive += [f"{group.name}.categories.{name}" for name in group.type["categories"].type.names]
    deltas = {name: "DELTA_BINARY_PACKED" for name in _INDICES if name in table.column_names}
    with files.atomic_file(target) as path:
        pq.write_table(table, path, use_dictionary=repetitive, column_encoding=deltas, write_page_checksum=True)
        return FileInfo(rows=len(table), bytes=path.stat().st_size, sha256=files.sha256(path))


def write_manifest(
    folder: Location,
    contents: Contents,
    parts: Sequence[WrittenPart],
    settings: Mapping[str, Any],
    made_with: Mapping[str, str],
) -> Manifest:
    checksums = "".join(file.sha256 for part in parts for file in part.info.files)
    manifest = Manifest(
        **dict(contents),
        fingerprint=hashlib.sha256(checksums.encode()).hexdigest()[:16],
        columns=parts[0].columns,
        settings=dict(settings),
        made_with=dict(made_with),
        parts=[part.info for part in parts],
    )
    files.write(folder / SHARDS.marker, manifest.model_dump_json(indent=1) + "\n")
    return manifest


def put_in_place(folder: Location) -> None:
    """Let the shards in its `.next/` take the place of those in `folder`."""
    replacement.commit(folder, shard_files(folder / files.NEXT), shard_files(folder), SHARDS.marker)
    files.remove_partial_files(folder)
