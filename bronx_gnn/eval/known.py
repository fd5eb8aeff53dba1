"""What shards say of the nodes that get a prediction: their ids, kinds, splits and labels."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bronx_gnn.datasets.tables.ids import Lookup
from bronx_gnn.datasets.tables.table import decoded
from bronx_gnn.graph.categories import canonical, positions_in
from bronx_gnn.partition.read.shards import Shards


def predicted_nodes(shards: Shards, part: int) -> tuple[pa.Table, np.ndarray]:
    """The nodes whose kind has labels, and which of the part's nodes those are."""
    manifest = shards.manifest
    schema = manifest.graph_schema
    table = shards.read("nodes", part, ["node_id", "index", "split", "label", *(["kind"] * (len(schema.kinds) > 1))])
    with_rows = None if manifest.added_nodes is None else manifest.num_nodes - manifest.added_nodes
    table = table.append_column("has_row", pc.less(table["index"], pa.scalar(with_rows, pa.int64())))
    if len(schema.kinds) == 1:
        return table, np.ones(len(table), bool)
    kinds = [kind for kind in schema.kinds if kind.has_labels]
    is_predicted = positions_in(table["kind"], [kind.name for kind in kinds]) >= 0
    table = table.filter(is_predicted).rename_columns({"kind": "node_type"})
    if all(kind.has_whole_ids for kind in kinds) and not pa.types.is_integer(table["node_id"].type):
        table = table.set_column(0, "node_id", table["node_id"].cast(pa.int64()))
    return table, is_predicted


class KnownNodes:
    """All of them, to be found by id."""

    def __init__(self, shards: Shards) -> None:
        tables = []
        for part in range(shards.num_parts):
            table, is_predicted = predicted_nodes(shards, part)
            tables.append(table.append_column("key", [shards.keys("nodes", part)[is_predicted]]))
        self.table = pa.concat_tables(tables).combine_chunks()
        ids = decoded(self.table["node_id"])
        names = [kind.name for kind in shards.manifest.graph_schema.kinds if kind.has_labels]
        kinds = positions_in(self.table["node_type"], names) if len(names) > 1 else np.zeros(len(ids))
        self._names = names
        self._rows = [np.flatnonzero(kinds == position) for position in range(len(names))]
        self._lookups = [Lookup(ids.take(rows)) for rows in self._rows]

    def has(self, ids: pa.Array) -> np.ndarray:
        return np.any([lookup.has(ids) for lookup in self._lookups], axis=0)

    def hint(self, unknown: str) -> str:
        return "".join(lookup.hint(unknown) for lookup in self._lookups)

    def find(self, ids: pa.Array, kinds: pa.Array | None = None) -> tuple[np.ndarray, np.ndarray]:
        """Positions among the ids, rising, and each one's row here. Without `kinds`, an id may be found in several."""
        asked = []
        found = []
        for name, rows, lookup in zip(self._names, self._rows, self._lookups, strict=True):
            places = lookup.rows(ids)
            if kinds is not None:
                places[positions_in(canonical(kinds), canonical(pa.array([name])).to_pylist()) < 0] = -1
            asked.append(np.flatnonzero(places >= 0))
            found.append(rows[places[asked[-1]]])
        order = np.concatenate(asked).argsort(kind="stable")
        return np.concatenate(asked)[order], np.concatenate(found)[order]
