"""The edge table, read a batch at a time."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy.sparse import coo_array, csr_array

from bronx_gnn import console
from bronx_gnn.config.schema import Settings, Tables
from bronx_gnn.datasets.tables.cells import DECIMAL_MARKS, Cells, decoded
from bronx_gnn.datasets.tables.headers import USUAL_ENDS
from bronx_gnn.datasets.tables.ids import Lookup, as_ids, joined
from bronx_gnn.datasets.tables.table import Table
from bronx_gnn.errors import BadInput


class EdgeList(NamedTuple):
    incoming: csr_array
    ids: pa.Array
    """The node table's, and then any that were added."""
    description: str


def read_edges(
    table: Table, lookup: Lookup, settings: Settings, explain: Callable[[pa.Array], str], notes: list[str]
) -> EdgeList:
    """`explain` gets some unknown ids, and says what the node table has to say of them."""
    options = settings.tables
    weight = options.edge_weight and table.need(options.edge_weight, "--edge-weight")
    ends = _end_columns(table, lookup, options, weight)
    if unused := [name for name in table.columns if name not in (*ends, weight) and not name.startswith("Unnamed: ")]:
        notes.append(f"edge columns left out: {console.listing(unused)}" + ("" if weight else " (see --edge-weight)"))

    pairs, weights, strays, first_row = [], list[pa.Array](), [], 0
    for batch in table.batches([*ends, *([weight] if weight else [])]):
        ids = [as_ids(Cells(table, name, decoded(batch[name]), first_row=first_row)) for name in ends]
        pairs.append(rows := np.stack([lookup.rows(each) for each in ids]))
        strays += [
            (side, first_row + np.flatnonzero(rows[side] < 0), ids[side].filter(rows[side] < 0).cast(pa.string()))
            for side in (0, 1)
        ]
        weights += batch[weight].chunks if weight else []
        first_row += len(batch)
    both, all_ids = np.concatenate(pairs, axis=1), lookup.ids
    del pairs

    if (unknown := (both < 0).any(axis=0)).any():
        names = pc.unique(pa.concat_arrays([each for *_, each in strays]))
        if settings.data.unknown_nodes == "error":
            row, name = min((rows[0], each[0].as_py()) for _, rows, each in strays if len(rows))
            raise BadInput(
                f'{table.where(row)}: node "{name}" {explain(names)} ({console.count(unknown.sum(), "such edge")}).'
                f"{lookup.hint(name)} Add the nodes, or set data.unknown_nodes to drop or add."
            )
        if settings.data.unknown_nodes == "add":
            for side, rows, each in strays:
                both[side, rows] = len(all_ids) + pc.index_in(each, names).to_numpy()
            all_ids, unknown = joined(all_ids, names), np.zeros_like(unknown)
            notes.append(f"{console.count(len(names), 'node')} added from the edges, with no label or features")

    values = _weights(table, weight, weights, options) if weight else np.ones(first_row, bool)
    loops = (both[0] == both[1]) & ~unknown
    kept = ~(unknown | loops) & (values > 0)
    incoming = coo_array((values[kept], (both[1, kept], both[0, kept])), shape=(len(all_ids),) * 2).tocsr()
    counts = {
        "to unknown nodes dropped": unknown.sum(),
        "self-loops dropped, since every node gets one": loops.sum(),
        "of weight 0 dropped": np.sum((values == 0) & ~unknown & ~loops),
        f"repeats merged{', their weights summed' if weight else ''}": kept.sum() - incoming.nnz,
    }
    if not options.directed:
        # The larger of the two ways, so that a pair which is listed both ways does not count double.
        one_way, incoming = incoming.nnz, incoming.maximum(incoming.T).tocsr()
        counts["pairs listed both ways merged"] = one_way - incoming.nnz // 2
    notes += [f"edges: {count:,} {what}" for what, count in counts.items() if count]
    if not incoming.nnz:
        notes.append("there is no edge between two nodes")
    roles = f"{ends[0]} → {ends[1]}" + (f", weighted by {weight}" if weight else "")
    return EdgeList(
        incoming,
        all_ids,
        f"{console.count(first_row, 'row')}, {roles}, {'one' if options.directed else 'made two'}-way",
    )


def _end_columns(table: Table, lookup: Lookup, options: Tables, weight: str | None) -> list[str]:
    if options.edge_columns:
        ends = [table.need(name, "--edge-columns") for name in options.edge_columns]
        if len(ends) != 2 or len({*ends, weight}) != 3:
            raise BadInput("--edge-columns takes two different columns, as in from,to, and neither is the weight.")
        return ends
    for pair in USUAL_ENDS:
        if len(ends := [found for name in pair if (found := table.find(name)) and found != weight]) == 2:
            return ends
    free = [name for name in table.columns if name != weight]
    free = [name for name in free if not name.startswith("Unnamed: ")] if len(free) > 2 else free
    if len(free) > 2 and table.columns[0] != "1":
        sample = next((batch for batch in table.batches(free) if len(batch)), None)
        free = [name for name in free if sample is not None and _names_nodes(decoded(sample[name][:1000]), lookup)]
        if len(free) != 2:
            raise BadInput(
                f"{table.name}: which of {console.listing(table.columns)} are the ends? Give --edge-columns."
            )
    if len(free) < 2:
        raise BadInput(f"{table.name} has only the column {console.listing(free)}. An edge needs two, for its ends.")
    return free[:2]


def _names_nodes(values: pa.Array, lookup: Lookup) -> bool:
    usable = pa.types.is_integer(values.type) or pa.types.is_string(values.type)
    return usable and float(np.mean(lookup.rows(values) >= 0)) > 0.5


def _weights(table: Table, name: str, chunks: list[pa.Array], options: Tables) -> np.ndarray:
    values = decoded(pa.chunked_array(chunks, chunks[0].type if chunks else pa.string()))
    cells = Cells(table, name, values, DECIMAL_MARKS[options.decimal])
    weights = cells.numbers("Correct it.")
    if (wrong := ~(weights >= 0)).any():
        raise cells.refusal(int(wrong.argmax()), "is not a weight. Give a number of 0 or more.")
    return weights.astype(np.float32)
