"""`bronx explain`: one node's explanation in the user's own ids and names, as two tables and a picture."""

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import networkx as nx
import numpy as np
import pyarrow as pa

from bronx_gnn.analysis.explanation import Effect, Explanation
from bronx_gnn.distributed import replacement
from bronx_gnn.errors import BadInput
from bronx_gnn.eval.few_nodes import FewNodes
from bronx_gnn.eval.outputs import relation_columns
from bronx_gnn.eval.table_files import table_writer
from bronx_gnn.graph.categories import as_text
from bronx_gnn.graph.local import LocalGraph
from bronx_gnn.partition.read.decode import Decoder
from bronx_gnn.partition.read.deletion import EdgeDeleter
from bronx_gnn.pipeline.jobs import EXPLANATION_FILES, Explaining
from bronx_gnn.pipeline.scorer import Scorer
from bronx_gnn.storage import files
from bronx_gnn.tasks import plots
from bronx_gnn.tasks.calibration import Calibration

_EDGES_SHOWN = 15
_LONGEST = 24
"""Characters of a name in the picture."""


class _Line(NamedTuple):
    ends: tuple[int, ...]
    relation: str
    effect: Effect


def explain(job: Explaining, scorer: Scorer, decoder: Decoder) -> str:
    """Write the files, and give a line on what they explain."""
    few = FewNodes(decoder)
    known = _find(few, job.node)
    predictor = scorer.predictor(decoder, scorer.world)
    neighbourhood = few.around(predictor, known)
    graph, rows = neighbourhood
    calibration = predictor.calibration or Calibration()
    output, subject = predictor.task.subject(neighbourhood.predictive(predictor), calibration)
    deleter = EdgeDeleter(decoder.seen_by(known["split"][0].as_py() or "test"))
    explanation = Explanation(predictor, graph, deleter, int(rows), output)
    effects = explanation.edges()
    adjacency = graph.edges.adjacency
    ends = np.stack([each.numpy()[list(effects)] for each in (adjacency.columns, adjacency.rows)], axis=1)
    names, captions = _names_of(graph, np.append(ends, int(rows)), decoder)
    of_columns = explanation.columns()
    of_features = {
        "column": pa.array([each.name for each in of_columns], pa.string()),
        **_effect_columns([each.everywhere for each in of_columns], ""),
        **_effect_columns([each.own for each in of_columns], "own_"),
    }
    of_edges = {
        side: pa.array([names[row] for row in own], pa.string())
        for side, own in zip(("source", "destination"), ends.T, strict=True)
    }
    if graph.edges.data.relations is not None:
        of_edges |= relation_columns(decoder.schema, pa.array(graph.edges.data.relations.numpy()[list(effects)] - 1))
    of_edges |= _effect_columns(list(effects.values()), "")
    relations = of_edges["relation"].to_pylist() if "relation" in of_edges else [""] * len(ends)
    lines = list(map(_Line, map(tuple, ends), relations, effects.values()))
    with replacement.staging(job.out, EXPLANATION_FILES[-1]) as staging:
        for name, columns in zip(EXPLANATION_FILES, (of_edges, of_features), strict=False):
            with table_writer(staging / name) as write:
                write(pa.table(columns))
        picture = _picture(lines[:_EDGES_SHOWN], int(rows), captions, f"Edges that move {subject}")
        files.write(staging / EXPLANATION_FILES[-1], picture)
    return f"Effects are on {subject}."


def _find(few: FewNodes, node: str) -> pa.Table:
    """`node` is an id, or `KIND=ID` where that id is in several kinds."""
    kind, _, name = node.partition("=")
    if name and not few.known.has(pa.array([node]))[0]:
        _, rows = few.known.find(pa.array([name]), pa.array([kind]))
        if len(rows):
            return few.known.table.take(rows)
    known = few.find(pa.array([node]))
    if len(known) > 1:
        raise BadInput(f'"{node}" is an id among several kinds. Give one, as in --node {known["node_type"][0]}={node}.')
    return known


def _names_of(graph: LocalGraph, rows: np.ndarray, decoder: Decoder) -> tuple[dict[int, str], dict[int, str]]:
    """Give each row's id, and its caption in the picture, which also has its kind where there are several."""
    row_of = {int(graph.nodes.ids[row]): int(row) for row in rows}
    has_kinds = len(decoder.schema.kinds) > 1
    names = {}
    captions = {}
    for part in range(decoder.shards.num_parts):
        table = decoder.shards.read("nodes", part, ["index", "node_id", *(["kind"] if has_kinds else [])])
        table = table.filter(np.isin(table["index"].to_numpy(), list(row_of)))
        for node, name in zip(table.to_pylist(), as_text(table["node_id"].combine_chunks()).to_pylist(), strict=True):
            row = row_of[node["index"]]
            names[row] = name
            captions[row] = f"{node['kind'][:_LONGEST]}\n{name[:_LONGEST]}" if has_kinds else name[:_LONGEST]
    return names, captions


def _effect_columns(effects: list[Effect], prefix: str) -> dict[str, pa.Array]:
    means, spreads = np.reshape(effects, (-1, 2)).T
    return {f"{prefix}effect": pa.array(means), f"{prefix}spread": pa.array(spreads)}


def _picture(lines: list[_Line], node: int, captions: Mapping[int, str], title: str) -> bytes:
    drawn = nx.Graph([line.ends for line in lines])
    drawn.add_node(node)
    places = nx.kamada_kawai_layout(drawn)
    largest = max((abs(line.effect.mean) for line in lines), default=0) or 1
    figure = plots.new_figure(8, 6)
    axes = figure.subplots()
    texts = defaultdict(list)
    for ends, relation, effect in lines:
        colour = "tab:red" if effect.mean > 0 else "tab:blue"
        axes.plot(
            *np.array([places[end] for end in ends]).T, color=colour, linewidth=0.5 + 5 * abs(effect.mean) / largest
        )
        texts[frozenset(ends)].append(f"{relation[:_LONGEST]} {effect.mean:+.2g}".strip())
    style = {"ha": "center", "va": "center", "parse_math": False}
    for pair, own in texts.items():
        middle = np.mean([places[end] for end in pair], axis=0)
        axes.text(*middle, "\n".join(own), fontsize=7, backgroundcolor="white", **style)
    for row, place in places.items():
        box = {"boxstyle": "round", "facecolor": "gold" if row == node else "whitesmoke"}
        axes.text(*place, captions[row], fontsize=9, bbox=box, **style)
    axes.set_title(f"{title}: red for, blue against", parse_math=False)
    axes.set(xlim=(-1.2, 1.2), ylim=(-1.2, 1.2))
    axes.set_axis_off()
    return plots.png(figure)
