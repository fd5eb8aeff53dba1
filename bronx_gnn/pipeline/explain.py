"""`bronx explain`: one node's explanation in the user's own ids and names, as two tables and a picture."""

import math
import shlex
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import networkx as nx
import numpy as np
import pyarrow as pa

from bronx_gnn import console
from bronx_gnn.analysis.explanation import Effect, Explanation
from bronx_gnn.analysis.partners import LinkExplanation, end_names
from bronx_gnn.distributed import replacement
from bronx_gnn.distributed.world import World
from bronx_gnn.errors import BadInput
from bronx_gnn.eval.known import KnownExamples
from bronx_gnn.eval.outputs import end_columns, name_columns, relation_columns
from bronx_gnn.eval.table_files import table_writer
from bronx_gnn.graph.categories import as_text
from bronx_gnn.graph.local import LocalGraph
from bronx_gnn.partition.read.decode import Decoder
from bronx_gnn.partition.read.deletion import EdgeDeleter
from bronx_gnn.pipeline.jobs import EXPLANATION_FILES, ExplainJob, Metrics
from bronx_gnn.pipeline.links import LinkScorer, scoring_links
from bronx_gnn.pipeline.scorer import Scorer, scoring
from bronx_gnn.storage import files
from bronx_gnn.tasks import plots
from bronx_gnn.tasks.calibration import Calibration
from bronx_gnn.tracking.artifacts import open_run

_EDGES_SHOWN = 15
_COLUMNS_SAID = 5
_LONGEST = 24
"""The most characters of a name in the picture."""


class _Line(NamedTuple):
    ends: tuple[int, ...]
    relation: str
    effect: Effect


def run_explanation(job: ExplainJob, world: World) -> Metrics:
    run = open_run(job.run)
    if run.schema.links is not None:
        with scoring_links(run, job, world) as of_links:
            print(_explain_link(job, of_links))
        return {}
    with scoring(job, world) as scorer:
        print(_explain(job, scorer))
    return {}


def _explain_link(job: ExplainJob, scorer: LinkScorer) -> str:
    """Explain the last example that starts at the node. A link's evidence is certain, so no effect has a spread."""
    graph, pairs, times, _ = scorer.asked
    own = np.flatnonzero(np.isin(pairs[:, 0], scorer.find(pa.array([job.node]))))
    if not len(own):
        raise BadInput(f"No pair starts at {job.node}. Give the one to explain with --examples.")
    _say_which(job.node, len(own))
    pair = pairs[own[-1]]
    explanation = LinkExplanation(scorer.predictor, graph, pair, None if times is None else times[own[-1]])
    of_edges = {ends: Effect(effect, 0.0) for ends, effect in explanation.edges().items()}
    of_columns = explanation.columns()
    ends = np.reshape(list(of_edges), (-1, 2)).astype(int)
    shown = np.append(ends, pair)
    names = as_text(graph.nodes.ids.take(shown)).to_pylist()
    captions = {node: name[:_LONGEST] for node, name in zip(shown.tolist(), names, strict=True)}
    subject = f"the probability of a link from {captions[pair[0]]} to {captions[pair[1]]}"
    effects = [Effect(effect, 0.0) for effect in of_columns.values()]
    tables = [
        end_names(graph, *ends.T) | _effect_columns(list(of_edges.values()), ""),
        {"column": pa.array(list(of_columns))} | _effect_columns(effects, "") | _effect_columns(effects, "own_"),
    ]
    lines = [_Line(ends, "", effect) for ends, effect in of_edges.items()]
    return _write(job, tables, _picture(lines[:_EDGES_SHOWN], pair.tolist(), captions, subject), subject)


def _explain(job: ExplainJob, scorer: Scorer) -> str:
    """Write the files, and give some lines on what they explain."""
    decoder = scorer.decoder
    few = scorer.few(_find(scorer.known, job.node))
    predictor = few.predictor
    graph = few.settled(math.inf)
    assert graph is not None
    rows = graph.examples.rows
    output, subject = predictor.task.subject(predictor.predict_labels(graph), predictor.calibration or Calibration())
    explanation = Explanation(predictor, graph, EdgeDeleter(decoder), int(rows), output)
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
    of_edges = end_columns(*(names.take(np.arange(side, ends.size, 2)) for side in range(2)))
    if graph.edges.data.relations is not None:
        of_edges |= relation_columns(decoder.schema, pa.array(graph.edges.data.relations.numpy()[list(effects)] - 1))
    of_edges |= _effect_columns(list(effects.values()), "")
    relations = of_edges["relation"].to_pylist() if "relation" in of_edges else [""] * len(ends)
    lines = list(map(_Line, map(tuple, ends), relations, effects.values()))
    return _write(job, [of_edges, of_features], _picture(lines[:_EDGES_SHOWN], [int(rows)], captions, subject), subject)


def _write(job: ExplainJob, tables: list[dict[str, pa.Array]], picture: bytes, subject: str) -> str:
    with replacement.staging(job.out, EXPLANATION_FILES[-1]) as staging:
        for name, columns in zip(EXPLANATION_FILES, tables, strict=False):
            with table_writer(staging / name) as write:
                write(pa.table(columns))
        files.write(staging / EXPLANATION_FILES[-1], picture)
    largest = pa.table(tables[1]).slice(0, _COLUMNS_SAID).to_pylist()
    return "\n".join([f"Effects are on {subject}.", *(f"{row['effect']:+9.3g}  {row['column']}" for row in largest)])


def _find(known: KnownExamples, node: str) -> pa.Table:
    """Find a node's last example. `node` is an id, or `KIND=ID` where that id is in several kinds."""
    kind, _, name = node.partition("=")
    found = known.table[:0]
    if name and not known.lookup.has(pa.array([node]))[0]:
        found = known.table.take(known.rows_of(pa.array([name]), pa.array([kind]))[1])
    found = found if len(found) else known.find(pa.array([node]))
    if "node_type" in found.column_names and len(found["node_type"].unique()) > 1:
        word = shlex.quote(f"{found['node_type'][0]}={node}")
        raise BadInput(f'"{node}" is an id among several kinds. Give one, as in --node {word}.')
    _say_which(node, len(found))
    return found[-1:]


def _say_which(node: str, count: int) -> None:
    if count > 1:
        console.say(
            f"{node} has {count:,} examples, and this is of the last. For another, give it alone in --examples."
        )


def _names_of(graph: LocalGraph, rows: np.ndarray, decoder: Decoder) -> tuple[pa.Table, dict[int, str]]:
    """Name each of these rows. Also give its caption in the picture, which has its kind where there are several."""
    shards = decoder.shards
    indices = graph.nodes.ids.numpy()[rows]
    columns = [*name_columns(decoder.schema), *(["kind"] if len(decoder.schema.kinds) > 1 else [])]
    tables = (shards.read("nodes", part, columns) for part in shards.parts)
    names = pa.concat_tables(each.filter(np.isin(each["index"].to_numpy(), indices)) for each in tables)
    names = names.sort_by("index")
    names = names.take(np.searchsorted(names["index"].to_numpy(), indices))
    names = names.set_column(1, "node_id", as_text(names["node_id"].combine_chunks()))
    lines = ([node[name][:_LONGEST] for name in ("kind", "node_id") if name in node] for node in names.to_pylist())
    return names, dict(zip(rows.tolist(), map("\n".join, lines), strict=True))


def _effect_columns(effects: list[Effect], prefix: str) -> dict[str, pa.Array]:
    means, spreads = np.reshape(effects, (-1, 2)).T
    return {f"{prefix}effect": pa.array(means), f"{prefix}spread": pa.array(spreads)}


def _picture(lines: list[_Line], nodes: list[int], captions: Mapping[int, str], subject: str) -> bytes:
    drawn = nx.Graph([line.ends for line in lines])
    drawn.add_nodes_from(nodes)
    places = nx.kamada_kawai_layout(drawn)
    largest = max((abs(line.effect.mean) for line in lines), default=0) or 1
    figure = plots.new_figure(11, 9)
    axes = figure.subplots()
    texts = defaultdict(list)
    for ends, relation, effect in lines:
        colour = "tab:red" if effect.mean > 0 else "tab:blue"
        width = 0.5 + 5 * abs(effect.mean) / largest
        axes.plot(*np.array([places[end] for end in ends]).T, color=colour, linewidth=width)
        texts[frozenset(ends)].append(f"{relation[:_LONGEST]} {effect.mean:+.2g}".strip())
    style = {"ha": "center", "parse_math": False}
    for pair, own in texts.items():
        left, right = (choose(tuple(places[end]) for end in pair) for choose in (min, max))
        angle = math.degrees(math.atan2(right[1] - left[1], right[0] - left[0]))
        along = {"rotation": angle, "rotation_mode": "anchor", "transform_rotates_text": True}
        axes.text(*np.mean([left, right], axis=0), "\n".join(own), fontsize=7, va="bottom", **along, **style)
    for row, place in places.items():
        box = {"boxstyle": "round", "facecolor": "gold" if row in nodes else "whitesmoke"}
        axes.text(*place, captions[row], fontsize=9, bbox=box, va="center", **style)
    axes.set_title(f"Edges that move {subject}: red for, blue against", parse_math=False)
    axes.update_datalim(list(places.values()))
    axes.margins(0.08)
    axes.set_axis_off()
    return plots.png(figure)
