"""Each source's likeliest new partners, and the edges and the evidence that have moved one link's probability."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pyarrow as pa

from bronx_gnn import console
from bronx_gnn.analysis.explanation import MOST_EDGES
from bronx_gnn.eval.links import log_odds, predict_pairs, probabilities
from bronx_gnn.eval.predictor import PREDICTIONS_VERSION, Predictor
from bronx_gnn.graph.categories import names_at
from bronx_gnn.graph.workspace import Columns
from bronx_gnn.links.candidates import Candidates, candidates
from bronx_gnn.links.examples import EVIDENCE
from bronx_gnn.links.graph import LinkGraph
from bronx_gnn.links.pairs import PairSet, codes_of


def top_partners(
    predictor: Predictor, graph: LinkGraph, sources: np.ndarray, count: int, time: float | None
) -> Iterator[pa.Table]:
    """Yield one table or more, with the likeliest first for each of the sources, which rise."""
    pieces = candidates(graph, sources, count, time)
    for found in console.counting("Source", pieces, lambda each: len(np.unique(each.sources)), len(sources)):
        yield _best(predictor, graph, found, count)


def _best(predictor: Predictor, graph: LinkGraph, found: Candidates, count: int) -> pa.Table:
    predictive = predict_pairs(predictor, found.columns)
    order = np.lexsort((graph.nodes.keys[found.destinations], -log_odds(predictive), found.sources))
    ranks = 1 + np.arange(len(order)) - np.searchsorted(found.sources, found.sources)
    best = order[ranks <= count]
    columns = end_names(graph, found.sources[best], found.destinations[best])
    columns["rank"] = pa.array(ranks[ranks <= count], pa.int32())
    columns["positive_probability"] = pa.array(probabilities(predictor, predictive)[best], pa.float32())
    return pa.table(columns, metadata={"version": str(PREDICTIONS_VERSION)})


def end_names(graph: LinkGraph, sources: np.ndarray, destinations: np.ndarray) -> dict[str, pa.Array]:
    """Name pairs by the user's ids, and by their kinds where there are several."""
    ends = {"source": sources, "destination": destinations}
    schema = graph.schema
    columns = {}
    for (end, nodes), kinds in zip(ends.items(), zip(*graph.ends, strict=True), strict=True):
        is_whole = all(schema.kinds[kind].has_whole_ids for kind in {*kinds, *graph.nodes.kinds[nodes].tolist()})
        ids = graph.nodes.ids.take(nodes)
        columns[end] = _as_numbers(ids) if is_whole else ids
    if len(schema.kinds) > 1:
        columns |= {f"{end}_type": names_at(graph.nodes.kinds[nodes], schema.kind_names) for end, nodes in ends.items()}
    return columns


def _as_numbers(ids: pa.Array) -> pa.Array:
    try:
        return ids.cast(pa.int64())
    except pa.ArrowInvalid:  # A scored graph may have text where the run's had numbers.
        return ids


class LinkExplanation:
    """What has moved one link's probability. An effect is that less what it would be without something."""

    def __init__(self, predictor: Predictor, graph: LinkGraph, pair: np.ndarray, time: float | None) -> None:
        self._predictor = predictor
        self._graph = graph
        self._pair = pair
        self._times = None if time is None else np.array([time])
        self._columns = self._evidence(graph)
        self._probability = self._predict(self._columns)

    def edges(self) -> dict[tuple[int, int], float]:
        """Take out all rows between two nodes at a time. The largest effect comes first."""
        effects = {
            pair: self._probability - self._predict(self._evidence(self._without(*pair))) for pair in self._near()
        }
        return dict(sorted(effects.items(), key=lambda item: -abs(item[1])))

    def columns(self) -> dict[str, float]:
        """Put the training examples' mean in the place of each piece of evidence. The largest effect comes first."""
        means = {column.name: np.array([column.fill]) for column in self._predictor.schema.groups[EVIDENCE].columns}
        effects = {
            name: self._probability - self._predict(self._columns | {name: mean}) for name, mean in means.items()
        }
        return dict(sorted(effects.items(), key=lambda item: -abs(item[1])))

    def _near(self) -> list[tuple[int, int]]:
        """Choose edges at the two ends: the latest where they have times, and else first those to shared neighbours."""
        rows = self._graph.rows
        if self._times is None:
            sources, destinations = (PairSet.of(rows.sources, rows.destinations) | self._graph.others).ends
        else:
            earlier = np.flatnonzero(rows.times < self._times[0])
            sources, destinations, _ = rows.take(earlier[(-rows.times[earlier]).argsort(kind="stable")])
        ends = np.column_stack([sources, destinations])
        at_ends = np.isin(ends, self._pair).sum(1)
        ends = ends[(at_ends == 1) | ((at_ends == 2) & (self._times is not None))]
        ends = ends[np.sort(np.unique(codes_of(ends.min(1), ends.max(1)), return_index=True)[1])]
        if self._times is None:
            far = np.where(np.isin(ends[:, 0], self._pair), ends[:, 1], ends[:, 0])
            ends = ends[np.lexsort((self._graph.nodes.keys[far], -np.bincount(far, minlength=1)[far]))]
        return list(map(tuple, ends[:MOST_EDGES].tolist()))

    def _without(self, *pair: int) -> LinkGraph:
        graph = self._graph
        rows = graph.rows
        others = graph.others.ends
        is_kept = ~(np.isin(others[0], pair) & np.isin(others[1], pair))
        graph = replace(graph, others=PairSet(graph.others.codes[is_kept]))
        return graph.with_rows(~(np.isin(rows.sources, pair) & np.isin(rows.destinations, pair)))

    def _evidence(self, graph: LinkGraph) -> Columns:
        return graph.columns(self._pair[:1], self._pair[1:], self._times)

    def _predict(self, columns: Columns) -> float:
        return float(probabilities(self._predictor, predict_pairs(self._predictor, columns))[0])
