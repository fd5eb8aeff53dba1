"""Where a run does well and where badly: pictures and tables, on the test nodes or else the validation nodes."""

import io
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import torch
from jaxtyping import Bool
from torch import Tensor

from bronx_gnn.analysis import entrants
from bronx_gnn.analysis.audit import Audit, most_doubtful
from bronx_gnn.config.layout import TableLayout
from bronx_gnn.eval.evaluation import Evaluation
from bronx_gnn.eval.table_files import write_csv
from bronx_gnn.graph.arrow import tensor
from bronx_gnn.graph.split import SPLITS, TEST, VAL
from bronx_gnn.runs.folder import DOUBTFUL_EDGES
from bronx_gnn.tables.times import as_typed
from bronx_gnn.tasks import plots

_PERIODS = 4
_LONGEST_NAME = 28
_DEGREES = (0, 1, 2, 3, 5, 10, 30, 100, math.inf)


class Report(NamedTuple):
    files: dict[str, bytes]
    """By name, on the leader."""
    tracked: dict[str, float]
    """The scoreboard, for MLflow."""


def make_report(evaluation: Evaluation, audit: Audit) -> Report:
    """Make the report. A collective call."""
    world = evaluation.world
    splits = evaluation.examples.split
    split = next((each for each in (TEST, VAL) if world.count(splits == each)), None)
    if split is None:
        return Report({}, {})
    made: dict[str, pa.Table | bytes] = {"groups.csv": _by_group(evaluation, splits == split)}
    board = entrants.compare(evaluation, split)
    made["baselines.csv"] = _table([{"model": name, **metrics} for name, metrics in board.metrics.items()])
    made["scoreboard.csv"] = _table(board.rows())
    if world.leads:
        board.say(evaluation.predictor.task, SPLITS[split])
    if evaluation.predictor.schema.edges_differ:
        made |= _by_relation(evaluation)
    layout = evaluation.predictor.settings.tables.layout
    if layout and world.leads:
        made["tables.png"] = _draw_layout(layout)
    doubtful = most_doubtful(audit, evaluation.decoder, world)
    made |= {} if doubtful is None else {DOUBTFUL_EDGES: doubtful}
    scored = evaluation.scored(splits == split)
    made |= evaluation.predictor.task.report(scored, evaluation.calibration, SPLITS[split], world)
    files = {name: content if isinstance(content, bytes) else _csv(content) for name, content in made.items()}
    return Report(files, board.tracked())


def _by_group(evaluation: Evaluation, among: Tensor) -> pa.Table:
    task = evaluation.predictor.task
    world = evaluation.world
    rows = []
    for name, members in (_groups(evaluation) | _periods(evaluation, among)).items():
        count = world.count(members & among)
        if count:
            scored = evaluation.scored(members & among)
            metrics = task.metrics(scored, evaluation.calibration, world)
            metrics |= task.conformal_metrics(scored, evaluation.calibration, world)
            rows.append({"group": name, "nodes": count, **metrics})
    return _table(rows)


def _by_relation(evaluation: Evaluation) -> dict[str, pa.Table]:
    """The posterior's mean weight of each relation's edges, and its share of all that their kind of node takes in."""
    graph = evaluation.graph
    relations = evaluation.predictor.schema.relations
    summary = evaluation.predictor.edges(graph, evaluation.halo, samples=1)
    if summary is None:
        return {}
    edges = graph.edges.without_loops.to(torch.device("cpu"))
    assert edges.data.relations is not None
    weights = edges.weigh(summary.mean.unsqueeze(1)).squeeze(1)
    local_sums = torch.zeros(5, len(relations), dtype=torch.float64)
    for _, some, own in edges.adjacency.chunks():
        shares = weights[some] / torch.bincount(own.rows, weights[some].double())[own.rows]
        for sums, values in zip(local_sums, (None, *(each[some].double() for each in summary), shares), strict=True):
            sums += torch.bincount(edges.data.relations[some] - 1, values, len(relations))
    counts, means, spreads, kls, taken = evaluation.world.sum(local_sums).numpy()
    kinds = np.array([relation.destination_kind for relation in relations])
    table = [
        {
            "relation": relation.name,
            "reversed": relation.is_reversed,
            "source_type": relation.source_kind,
            "destination_type": relation.destination_kind,
            "edges": int(counts[at]),
            "mean": means[at] / counts[at],
            "spread": spreads[at] / counts[at],
            "kl": kls[at] / counts[at],
            "share": taken[at] / taken[kinds == relation.destination_kind].sum(),
        }
        for at, relation in enumerate(relations)
        if counts[at]
    ]
    return {"relations.csv": _table(table)} if table else {}


def _table(rows: Sequence[Mapping[str, Any]]) -> pa.Table:
    names = dict.fromkeys(name for row in rows for name in row)
    return pa.table({name: [row.get(name) for row in rows] for name in names})


def _groups(evaluation: Evaluation) -> dict[str, Tensor]:
    rows = evaluation.examples.rows
    degrees = evaluation.graph.nodes.degrees[rows]
    boundary = _on_a_boundary(evaluation).to(rows.device)[rows]
    groups = {"interior": ~boundary, "boundary": boundary}
    for low, high in itertools.pairwise(_DEGREES):
        span = f"{low}" if high == low + 1 else f"{low} or more" if high == math.inf else f"{low} to {high - 1}"
        groups[f"degree {span}"] = (low <= degrees) & (degrees < high)
    return groups


def _periods(evaluation: Evaluation, among: Tensor) -> dict[str, Tensor]:
    """Divide the examples by their times, into a few periods with about as many of those that are scored."""
    form = evaluation.predictor.schema.times
    times = evaluation.examples.times
    known = torch.cat(evaluation.world.gather(times[among & ~times.isnan()].cpu())).numpy()
    if form is None or not len(known):
        return {}
    starts = np.unique(np.quantile(known, np.arange(_PERIODS) / _PERIODS, method="lower"))
    return {
        f"from {as_typed(start, is_date=form == 'dates')}": (start <= times) & (times < stop)
        for start, stop in itertools.pairwise([*starts, math.inf])
    }


def _on_a_boundary(evaluation: Evaluation) -> Bool[Tensor, " nodes"]:
    """Whether each node has a neighbour in another part."""
    shards = evaluation.shards
    boundary = torch.zeros(shards.manifest.num_nodes, dtype=torch.bool)
    for part in shards.own_parts(evaluation.world):
        table = shards.read("edges", part, ["destination", "source_part"])
        boundary[tensor(table["destination"])[tensor(table["source_part"]) != part]] = True
    return boundary[evaluation.graph.nodes.ids.cpu()]


def _draw_layout(layout: Sequence[TableLayout]) -> bytes:
    """Draw a database's tables, with an arrow to each that one refers to. Those with a time of their own are blue."""
    import networkx as nx  # Late, since most runs have no database.

    graph = nx.DiGraph()
    graph.add_nodes_from(table.name for table in layout)
    for table in layout:
        for key in table.keys:
            earlier = graph.get_edge_data(table.name, key.table, {"keys": []})["keys"]
            graph.add_edge(table.name, key.table, keys=[*earlier, key.column[:_LONGEST_NAME]])
    places = nx.kamada_kawai_layout(graph.to_undirected())
    side = min(24, 4 + 1.8 * len(layout) ** 0.5)
    figure = plots.new_figure(1.3 * side, side, layout=None)
    axes = figure.add_axes((0, 0, 1, 1), xlim=(-1.3, 1.3), ylim=(-1.2, 1.2))
    axes.set_axis_off()
    style = {"ha": "center", "va": "center", "parse_math": False}
    boxes = {}
    for table in layout:
        own_keys = graph.get_edge_data(table.name, table.name, {"keys": []})["keys"]
        lines = [table.name[:_LONGEST_NAME]]
        if table.time:
            lines.append(f"time: {table.time[:_LONGEST_NAME]}")
        lines += [f"{each} → itself" for each in own_keys]
        box = {"boxstyle": "round", "facecolor": "lightblue" if table.time else "whitesmoke"}
        text = axes.text(*places[table.name], "\n".join(lines), fontsize=9, bbox=box, **style)
        boxes[table.name] = text.get_bbox_patch()
    for source, target, keys in graph.edges(data="keys"):
        if source != target:
            arrow = {"arrowstyle": "-|>", "color": "grey", "patchA": boxes[source], "patchB": boxes[target]}
            axes.annotate("", places[target], places[source], arrowprops=arrow)
            middle = np.average([places[source], places[target]], axis=0, weights=[0.55, 0.45])
            axes.text(*middle, "\n".join(keys), fontsize=7, backgroundcolor="white", zorder=4, **style)
    return plots.png(figure)


def _csv(table: pa.Table) -> bytes:
    content = io.BytesIO()
    write_csv(table, content, header=True)
    return content.getvalue()
