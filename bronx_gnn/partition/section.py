"""What parts are written from: one graph's edges, nodes and examples, in memory or in a folder that workers share."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from bronx_gnn import console
from bronx_gnn.graph.arrow import features_to_arrow
from bronx_gnn.graph.categories import names_at
from bronx_gnn.graph.rows import Incoming, MappedRows, count_neighbours, edge_lists, merge_edges
from bronx_gnn.graph.split import SPLITS
from bronx_gnn.graph.whole import Graph
from bronx_gnn.graph.workspace import IN_MEMORY, DiskWorkspace, Workspace
from bronx_gnn.storage import files, mapped
from bronx_gnn.tables.times import as_arrow
from bronx_gnn.tasks.base import format_of

TakeRows = Callable[[np.ndarray], pa.Table]


class Section(NamedTuple):
    incoming: Incoming
    structure: Callable[[], Incoming]
    """Gives what the cut goes by: the edges both ways."""
    edge_values: Mapping[str, np.ndarray]
    example_nodes: np.ndarray
    """`[examples, ends]`, sorted."""
    nodes: TakeRows
    examples: TakeRows


def section_in_memory(graph: Graph, *, is_two_way: bool) -> Section:
    def structure() -> Incoming:
        return graph.incoming if is_two_way else _two_way(graph.incoming, IN_MEMORY)

    places = graph.nodes.places_in_kinds() if len(graph.schema.kinds) > 1 else None
    degrees = count_neighbours(graph.incoming) if graph.edge_values else np.diff(graph.incoming.indptr)
    nodes = partial(_node_table, graph, places, degrees)
    examples = partial(_example_table, graph)
    return Section(graph.incoming, structure, graph.edge_values, graph.examples.nodes, nodes, examples)


def _node_table(graph: Graph, places: np.ndarray | None, degrees: np.ndarray, nodes: np.ndarray) -> pa.Table:
    """Make the rows of some nodes, without `index`, which counts through all sections."""
    own = graph.nodes
    columns = {"node_id": own.ids.take(nodes), "key": own.keys[nodes], "degree": pa.array(degrees[nodes], pa.int32())}
    if own.times is not None:
        columns["as_of"] = as_arrow(own.times[nodes], is_date=graph.schema.times == "dates")
    if places is None:
        features = {group.column: features_to_arrow(raw.take(nodes)) for group, raw in own.groups.items()}
        return pa.table(columns | features)
    kinds = own.kinds[nodes]
    columns["kind"] = names_at(kinds, graph.schema.kind_names)
    for group, raw in own.groups.items():
        is_member = kinds == group.kind
        columns[group.column] = _with_gaps(features_to_arrow(raw.take(places[nodes[is_member]])), is_member)
    return pa.table(columns)


def _with_gaps(struct: pa.StructArray, is_member: np.ndarray) -> pa.Array:
    """Give the nodes of other kinds a null, which Parquet cannot give back among lists of a fixed size."""
    fields = [
        each.cast(pa.large_list(each.type.value_type)) if pa.types.is_fixed_size_list(each.type) else each
        for each in struct.flatten()
    ]
    return pa.StructArray.from_arrays(fields, struct.type.names).take(pa.array(is_member.cumsum() - 1, mask=~is_member))


def _example_table(graph: Graph, rows: np.ndarray) -> pa.Table:
    """Make the rows of some examples, without their nodes' indices."""
    examples = graph.examples.take(rows)
    labels = format_of(graph.schema).to_arrow(examples.labels, graph.schema.labels.classes)
    columns = {"key": examples.keys, "split": names_at(examples.split, SPLITS), "label": labels}
    return pa.table(columns | dict(zip(examples.columns.column_names, examples.columns.columns, strict=True)))


def _two_way(incoming: Incoming, workspace: Workspace) -> Incoming:
    lists = (each._replace(values=np.ones(len(each.values), bool)) for each in edge_lists(incoming))
    return merge_edges(lists, incoming.shape[0], workspace, directed=False)[0]


def save_sections(graphs: Sequence[Graph], folder: Path, *, is_two_way: bool) -> None:
    for number, graph in enumerate(graphs):
        place = folder / str(number)
        section = section_in_memory(graph, is_two_way=is_two_way)
        _save_rows(graph.incoming, place / "incoming")
        if not is_two_way:
            _save_rows(_two_way(graph.incoming, DiskWorkspace()), place / "two-way")
        _save_arrays({**graph.edge_values, "example_nodes": section.example_nodes}, place / "arrays")
        size = graph.size
        row_bytes = 64 + 4 * size.feature_values // max(1, size.nodes)
        _save_table(section.nodes, size.nodes, row_bytes, place / "nodes.arrow")
        _save_table(section.examples, len(section.example_nodes), 64, place / "examples.arrow")
    for file in filter(Path.is_file, folder.rglob("*")):
        files.flush(file)


def open_sections(folder: Path) -> list[Section]:
    sections = []
    for place in sorted(folder.glob("[0-9]")):
        values = _open_arrays(place / "arrays")
        example_nodes = values.pop("example_nodes")
        structure = partial(_open_rows, place / ("two-way" if (place / "two-way").exists() else "incoming"))
        nodes, examples = (partial(_take, mapped.open_table(place / f"{name}.arrow")) for name in ("nodes", "examples"))
        sections.append(Section(_open_rows(place / "incoming"), structure, values, example_nodes, nodes, examples))
    return sections


def _save_table(take: TakeRows, rows: int, row_bytes: int, path: Path) -> None:
    chunks = mapped.chunks(rows, max(1, mapped.CHUNK_BYTES // row_bytes))
    tables = (take(np.arange(chunk.start, chunk.stop)) for chunk in chunks)
    mapped.save_table(path, console.counting(f"Storing {path.stem.removesuffix('s')}", tables, len, rows))


def _take(table: pa.Table, nodes: np.ndarray) -> pa.Table:
    """Do as `table.take(nodes)`, which would first join the table's pieces in memory."""
    order = nodes.argsort()
    rising = nodes[order]
    pieces = []
    start = 0
    for batch in table.to_batches():
        first, last = np.searchsorted(rising, [start, start + len(batch)])
        if last > first:
            pieces.append(batch.take(rising[first:last] - start))
            mapped.release()
        start += len(batch)
    return pa.Table.from_batches(pieces, table.schema).take(order.argsort())


def _save_rows(incoming: Incoming, folder: Path) -> None:
    weights = {} if incoming.dtype == bool else {"weights": incoming.data}
    _save_arrays({"offsets": incoming.indptr.astype(np.int64), "sources": incoming.indices, **weights}, folder)


def _open_rows(folder: Path) -> MappedRows:
    arrays = _open_arrays(folder)
    return MappedRows(arrays["offsets"].copy(), arrays["sources"], arrays.get("weights"))


def _save_arrays(arrays: dict[str, np.ndarray], folder: Path) -> None:
    folder.mkdir(parents=True)
    for name, values in arrays.items():
        mapped.save_array(folder / f"{name}.npy", values)


def _open_arrays(folder: Path) -> dict[str, np.ndarray]:
    return {file.stem: mapped.open_array(file) for file in folder.glob("*.npy")}
