"""The files that are made from an evaluation. Every function here is a collective call.

Rows come in the order of the parts on any number of workers, and the leader holds one part at a time.
"""

import contextlib
from collections.abc import Callable, Iterator

import numpy as np
import pyarrow as pa
import torch

from bronx_gnn.errors import BadInput
from bronx_gnn.eval import report
from bronx_gnn.eval.edges import summarise_edges
from bronx_gnn.eval.predictions import FORMAT_VERSION, prediction_table
from bronx_gnn.model.network import Bronx
from bronx_gnn.partition import merged
from bronx_gnn.partition.decode import tensor
from bronx_gnn.pipeline.evaluation import Evaluation
from bronx_gnn.storage.location import Location
from bronx_gnn.storage.tables import table_writer


def write_predictions(path: Location, evaluation: Evaluation) -> None:
    def of_part(part: int, rows: slice) -> pa.Table:
        known = evaluation.decoder.shards.read("nodes", part, ["node_id", "split", "label"])
        predictive = evaluation.predictive.take(rows)
        return prediction_table(known, predictive, evaluation.task, evaluation.calibration, evaluation.settings.eval)

    with _writer(path, evaluation) as write:
        for table in _on_the_leader(of_part, evaluation):
            write(table)


def write_edges(path: Location, evaluation: Evaluation) -> None:
    """Each directed edge but the self-loops. The leader holds every node's id, to name the sources."""
    shards, graph, network = evaluation.decoder.shards, evaluation.exact.graph, evaluation.network
    if not isinstance(network, Bronx):
        raise BadInput(
            f"model.kind={evaluation.settings.model.kind} has no posterior for each edge. Leave out --edges-out."
        )
    summary = summarise_edges(network, graph, evaluation.exact.halo)
    named = list(_on_the_leader(lambda part, _: shards.read("nodes", part, ["index", "node_id"]), evaluation))
    ids = pa.concat_tables(named).sort_by("index")["node_id"].combine_chunks() if named else None

    def of_part(_: int, rows: slice) -> pa.Table:
        edges = slice(*graph.edges.adjacency.offsets[[rows.start, rows.stop]].tolist())
        sources, destinations = np.divmod(graph.edges.keys[edges].cpu().numpy(), 1 << 32)
        columns = {name: values[edges].numpy() for name, values in summary._asdict().items()}
        return pa.table({"source": sources, "destination": destinations, **columns}).filter(sources != destinations)

    with _writer(path, evaluation) as write:
        for table in _on_the_leader(of_part, evaluation):
            assert ids is not None
            columns = {name: ids.take(table[name]) for name in ("source", "destination")}
            columns |= {name: table[name] for name in summary._fields}
            write(pa.table(columns, metadata={"version": str(FORMAT_VERSION)}))


def make_report(evaluation: Evaluation) -> dict[str, bytes]:
    shards, graph, world = evaluation.decoder.shards, evaluation.exact.graph, evaluation.world
    boundary = torch.zeros(shards.manifest.num_nodes, dtype=torch.bool)
    for part in merged.parts_of(world.rank, shards.num_parts, world.size):
        table = shards.read("edges", part, ["destination", "source_part"])
        boundary[tensor(table["destination"])[tensor(table["source_part"]) != part]] = True
    own = boundary[graph.nodes.ids.cpu()]
    return report.report(evaluation.task, evaluation.predictive, graph, own, evaluation.calibration, world)


def _on_the_leader(of_part: Callable[[int, slice], pa.Table], evaluation: Evaluation) -> Iterator[pa.Table]:
    """`of_part` runs on a part's owner, with the part's rows there. Other workers yield nothing."""
    shards, world, first_row = evaluation.decoder.shards, evaluation.world, 0
    for part, info in enumerate(shards.manifest.parts):
        owner = merged.owner_of(part, shards.num_parts, world.size)
        if owner == world.rank:
            table = of_part(part, slice(first_row, first_row := first_row + info.nodes.rows))
            if world.leads:
                yield table
            else:
                world.send_to_leader(table)
        elif world.leads:
            yield world.receive(owner)


def _writer(path: Location, evaluation: Evaluation) -> contextlib.AbstractContextManager[Callable[[pa.Table], None]]:
    return table_writer(path) if evaluation.world.leads else contextlib.nullcontext(lambda table: None)
