"""Where a run does well and where badly: pictures and tables, on the test nodes or else the validation nodes."""

import io
import itertools
import math

import pyarrow as pa
import torch
from torch import Tensor

from bronx_gnn.eval import plots
from bronx_gnn.eval.calibration import Calibration, Scored
from bronx_gnn.eval.classification import Classification
from bronx_gnn.eval.scoring import Task
from bronx_gnn.graph.local import LocalGraph
from bronx_gnn.graph.split import SPLITS, TEST, VAL
from bronx_gnn.model.likelihoods import Predictive
from bronx_gnn.storage.tables import write_csv
from bronx_gnn.world import World

_DEGREES = (0, 1, 2, 3, 5, 10, 30, 100, math.inf)


def report(
    task: Task, predictive: Predictive, graph: LocalGraph, boundary: Tensor, calibration: Calibration, world: World
) -> dict[str, bytes]:
    """Files by name, on the leader. A collective call. `boundary` marks nodes with a neighbour in another part."""
    nodes = graph.nodes
    split = next((each for each in (TEST, VAL) if _count(nodes.split == each, world)), None)
    if split is None:
        return {}
    degree = graph.edges.adjacency.offsets.diff() - 1
    groups = {"interior": ~boundary.to(degree.device), "boundary": boundary.to(degree.device)}
    for low, high in itertools.pairwise(_DEGREES):
        span = f"{low}" if high == low + 1 else f"{low} or more" if high == math.inf else f"{low} to {high - 1}"
        groups[f"degree {span}"] = (low <= degree) & (degree < high)
    rows = []
    for name, members in groups.items():
        if count := _count(chosen := members & (nodes.split == split), world):
            scored = Scored.among(predictive, nodes, chosen)
            metrics = task.metrics(scored, calibration, world) | task.conformal_metrics(scored, calibration, world)
            rows.append({"group": name, "nodes": count, **metrics})
    names = dict.fromkeys(name for row in rows for name in row)
    made = {"groups.csv": _csv(pa.table({name: [row.get(name) for row in rows] for name in names}))}

    if isinstance(task, Classification):
        scored = Scored.among(predictive, nodes, nodes.split == split)
        raw, scaled = task.tally(scored, Calibration(), world), task.tally(scored, calibration, world)
        (actual, predicted, right), (_, covered, sizes) = scaled.by_class, task.set_sums(scored, calibration, world).T
        shares = {"precision": right / predicted, "recall": right / actual, "f1": 2 * right / (actual + predicted)}
        shares |= {"coverage": covered / actual, "set_size": sizes / actual}
        columns = {name: pa.array(values.numpy(), from_pandas=True) for name, values in shares.items()}
        made["classes.csv"] = _csv(pa.table({"class": task.classes, "nodes": actual.long().numpy(), **columns}))
        if world.leads:
            made["reliability.png"] = plots.reliability_diagrams(raw, scaled, SPLITS[split])
            made["selective.png"] = plots.accuracy_against_share_kept(scaled, SPLITS[split])
    return made


def _count(chosen: Tensor, world: World) -> int:
    return int(world.sum(torch.tensor([int(chosen.sum())])))


def _csv(table: pa.Table) -> bytes:
    write_csv(table, content := io.BytesIO(), header=True)
    return content.getvalue()
