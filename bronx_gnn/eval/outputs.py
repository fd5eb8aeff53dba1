"""The files that are made from an evaluation. Every function here is a collective call.

Rows come in the order of the parts on any number of workers, and the leader holds one part at a time.
"""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch

from bronx_gnn import console
from bronx_gnn.errors import BadInput
from bronx_gnn.eval import table_files
from bronx_gnn.eval.evaluation import Evaluation, PartRows
from bronx_gnn.eval.predictor import PREDICTIONS_VERSION
from bronx_gnn.eval.table_files import table_writer
from bronx_gnn.evidence.edges import false_probabilities
from bronx_gnn.graph import on_disk
from bronx_gnn.graph.halo import with_halo
from bronx_gnn.graph.schema import Schema
from bronx_gnn.graph.split import TEST
from bronx_gnn.partition.read.decode import Decoder
from bronx_gnn.partition.read.surroundings import relations_in
from bronx_gnn.storage.location import Location


def write_predictions(write: Callable[[pa.Table], None], evaluation: Evaluation) -> None:
    """Write the predictions. A table of examples keeps its order, for which the leader holds all of its rows."""
    tables = _on_the_leader(partial(_predictions_of, evaluation), evaluation, evaluation.shards.parts)
    if "given" not in evaluation.shards.manifest.columns["examples"]:
        for table in tables:
            write(table)
        return
    pieces = list(tables)
    places = _read_on_the_leader(evaluation, "examples", ["index"])
    if pieces:
        write(pa.concat_tables(pieces).take(places["index"].to_numpy().argsort()))


def write_own_predictions(folder: Location, evaluation: Evaluation) -> None:
    """Write a file for each part, on its owner. They take the place of any there only when all are whole."""
    world = evaluation.world
    world.on_leader(lambda: table_files.begin_folder(folder))
    with world.checking():
        for part, rows in evaluation.own_parts().items():
            with table_writer(table_files.next_piece(folder, part)) as write:
                write(_predictions_of(evaluation, part, rows))
            on_disk.release()
    world.on_leader(lambda: table_files.finish_folder(folder, len(evaluation.shards.parts)))


def _predictions_of(evaluation: Evaluation, part: int, rows: PartRows) -> pa.Table:
    embeddings = None if evaluation.embeddings is None else evaluation.embeddings[rows.examples]
    known = evaluation.shards.read("examples", part)
    return evaluation.predictor.table(known, evaluation.predictive.take(rows.examples), embeddings)


def write_edges(write: Callable[[pa.Table], None], evaluation: Evaluation) -> None:
    """Write each directed edge but the self-loops. The leader holds every node's id, to name the sources."""
    graph = evaluation.graph
    summary = evaluation.predictor.edges(graph, evaluation.halo)
    if summary is None:
        kind = evaluation.predictor.settings.model.kind
        raise BadInput(f"model.kind={kind} has no posterior for each edge. Leave out --edges-out.")
    between = graph.edges.without_loops.to(torch.device("cpu"))
    adjacency = between.adjacency
    indices = with_halo(graph.nodes.ids.to(evaluation.world.device), evaluation.halo).cpu()
    names = _read_on_the_leader(evaluation, "nodes", name_columns(evaluation.predictor.schema))
    names = names.sort_by("index").combine_chunks()

    def of_part(number: int, part: PartRows) -> pa.Table:
        rows = part.nodes
        offsets = adjacency.offsets[rows.start : rows.stop + 1]
        edges = slice(int(offsets[0]), int(offsets[-1]))
        sources = indices[adjacency.columns[edges]].numpy()
        destinations = indices[rows].repeat_interleave(offsets.diff()).numpy()
        columns = {name: values[edges].numpy() for name, values in summary._asdict().items()}
        columns["false_probability"] = _false_probabilities(evaluation.decoder, number, indices[rows].numpy())
        if between.data.relations is not None:
            columns["relation"] = between.data.relations[edges].numpy() - 1
        return pa.table({"source": sources, "destination": destinations, **columns})

    # Sections that have no times to tell their nodes apart are one graph, over and over.
    shards = evaluation.shards if evaluation.predictor.schema.times else evaluation.shards.section(TEST)
    for table in _on_the_leader(of_part, evaluation, shards.parts):
        columns = end_columns(*(names.take(table[end]) for end in ("source", "destination")))
        if between.data.relations is not None:
            columns |= relation_columns(evaluation.predictor.schema, table["relation"])
        columns |= {name: table[name] for name in (*summary._fields, "false_probability")}
        write(pa.table(columns, metadata={"version": str(PREDICTIONS_VERSION)}))


def _false_probabilities(decoder: Decoder, part: int, nodes: np.ndarray) -> pa.Array:
    """Give the chance that each edge of a part is false, in the order of their destinations among its `nodes`."""
    table = decoder.shards.read("edges", part)
    if decoder.schema.evidence is None:
        return pa.nulls(len(table), pa.float32())
    scores = decoder.edge_scores("edges", part, table)
    chances = false_probabilities(decoder.schema.evidence, scores, relations_in(table))
    rows = pc.index_in(table["destination"], pa.array(nodes)).to_numpy()
    return pa.array(chances[rows.argsort(kind="stable")], from_pandas=True)


def end_columns(sources: pa.Table, destinations: pa.Table) -> dict[str, pa.Array]:
    """Name the ends of some edges, from the columns that `name_columns` lists."""
    ends = {"source": sources, "destination": destinations}
    columns = {end: nodes["node_id"] for end, nodes in ends.items()}
    return columns | {f"{end}_as_of": nodes["as_of"] for end, nodes in ends.items() if "as_of" in nodes.column_names}


def name_columns(schema: Schema) -> list[str]:
    return ["index", "node_id", *(["as_of"] if schema.times else [])]


def relation_columns(schema: Schema, positions: pa.ChunkedArray) -> dict[str, pa.Array]:
    fields = {"relation": "name", "reversed": "is_reversed"}
    if len(schema.kinds) > 1:
        fields |= {"source_type": "source_kind", "destination_type": "destination_kind"}
    return {
        column: pa.array([getattr(relation, field) for relation in schema.relations]).take(positions)
        for column, field in fields.items()
    }


def _read_on_the_leader(evaluation: Evaluation, table: str, columns: list[str]) -> pa.Table:
    """Gather these columns of all parts on the leader. Other workers get no rows."""
    shards = evaluation.shards
    pieces = list(_on_the_leader(lambda part, _: shards.read(table, part, columns), evaluation, shards.parts))
    return pa.concat_tables(pieces) if pieces else shards.read(table, None, columns)


def _on_the_leader(
    of_part: Callable[[int, PartRows], pa.Table], evaluation: Evaluation, parts: range
) -> Iterator[pa.Table]:
    """Yield each part's table, in order. `of_part` runs on a part's owner, with the part's rows there.

    Workers other than the leader yield nothing.
    """
    shards = evaluation.shards
    world = evaluation.world
    own = evaluation.own_parts()
    shows = world.leads and evaluation.predictor.from_disk
    for part in console.counting("Writing part", parts, total=len(parts), show=shows):
        if part in own:
            table = of_part(part, own[part])
            on_disk.release()
            if world.leads:
                yield table
            else:
                world.send_to_leader(table)
        elif world.leads:
            yield world.receive(shards.owner_of(part, world.size))


def leaders_writer(
    path: Location, evaluation: Evaluation
) -> contextlib.AbstractContextManager[Callable[[pa.Table], None]]:
    return table_writer(path) if evaluation.world.leads else contextlib.nullcontext(lambda table: None)
