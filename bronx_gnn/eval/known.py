"""The examples of some shards, to be found by the ids of their first nodes."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bronx_gnn.errors import BadInput
from bronx_gnn.graph.categories import as_text, canonical, is_uuid
from bronx_gnn.graph.rows import spans
from bronx_gnn.partition.read.shards import Shards
from bronx_gnn.tables.ids import Lookup
from bronx_gnn.tables.table import decoded


class KnownExamples:
    def __init__(self, shards: Shards) -> None:
        self.table = shards.read_all("examples", shards.parts).combine_chunks()
        ids = decoded(self.table["node_id"])
        encoded = (as_text(ids) if is_uuid(ids) else ids).dictionary_encode()
        self.lookup = Lookup(encoded.dictionary)
        codes = encoded.indices.to_numpy()
        self._counts = np.append(np.bincount(codes), 0)
        self._order = (
            np.lexsort((self.table["index"].to_numpy(), codes)) if self._counts.max() > 1 else np.arange(len(ids))
        )

    def rows_of(self, ids: pa.Array, kinds: pa.Array | None = None) -> tuple[np.ndarray, np.ndarray]:
        """Give positions among the ids, rising, and each one's row here. An id may have several rows, or none."""
        codes = self.lookup.rows(ids)
        counts = self._counts[codes]
        asked = np.repeat(np.arange(len(ids)), counts)
        rows = self._order[spans(self._counts.cumsum()[codes] - counts, counts)]
        if kinds is None or "node_type" not in self.table.column_names:
            return asked, rows
        own = decoded(self.table["node_type"].take(rows))
        is_alike = pc.equal(canonical(own), canonical(kinds.take(asked))).fill_null(False).to_numpy(False)
        return asked[is_alike], rows[is_alike]

    def find(self, ids: pa.Array) -> pa.Table:
        """Give the examples of these nodes, in their order."""
        unknown = ids.filter(~self.lookup.has(ids))
        if len(unknown):
            name = as_text(unknown[:1])[0].as_py()
            count = f" ({len(unknown):,} such)" if len(unknown) > 1 else ""
            raise BadInput(f'"{name[:80]}" is not a node that gets a prediction{count}.{self.lookup.hint(name)}')
        if not len(ids):
            raise BadInput("--only names no node. Give an id on each line.")
        return self.table.take(self.rows_of(ids)[1])
