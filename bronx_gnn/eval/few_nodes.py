"""Predictions for a few nodes, from their neighbourhood alone where that is quicker than from the whole graph.

Noise is addressed by node and edge, so whatever of the graph is here has the samples that it has in the whole. Blocks
of one hop each reach only so far, and get all of that. A diffusion has no end, so its neighbourhood grows until
halving what it misses hardly changes the predictions.
"""

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from bronx_gnn.config import dotted
from bronx_gnn.config.defaults import BASELINES
from bronx_gnn.distributed.world import World
from bronx_gnn.errors import BadInput
from bronx_gnn.eval.evaluation import Evaluation, check_finite
from bronx_gnn.eval.known import KnownNodes
from bronx_gnn.eval.predictor import Predictor
from bronx_gnn.graph import on_disk
from bronx_gnn.graph.categories import as_text, positions_in
from bronx_gnn.graph.local import LocalGraph
from bronx_gnn.model.folds import folds_of
from bronx_gnn.partition.read.decode import Decoder
from bronx_gnn.partition.read.neighbourhoods import Neighbourhoods
from bronx_gnn.tasks.calibration import Calibration, Predictive

_FIRST_LEAST = 1.0
"""Times the tolerance: what a node's neighbours must bring to be in the first neighbourhood."""
_GROWTH = 3
_SMALLEST_LEAST = 1e-9
_LEAST_PROGRESS = 0.5
"""Two neighbourhoods that miss nearly the same agree, however wrong both are."""
_TRIAL_SAMPLES = 4
"""Neighbourhoods are compared under the same samples, so a few show the change. More would only average it down."""
_MOST_OF_THE_GRAPH = 0.25
"""Past this share of the edges, finding and trying neighbourhoods takes longer than scoring all nodes."""


class Neighbourhood(NamedTuple):
    graph: LocalGraph
    rows: Tensor
    """Of the nodes that were asked for."""

    def predictive(self, predictor: Predictor) -> Predictive:
        return predictor.predictive(self.graph, None, folds_of(self.graph.nodes[self.rows])).take(self.rows)

    def embeddings(self, predictor: Predictor) -> Tensor:
        return predictor.embeddings(self.graph, None, folds_of(self.graph.nodes[self.rows]))[self.rows]


class FewNodes:
    """It keeps what it has read of the shards, so that a later call is quicker."""

    def __init__(self, decoder: Decoder) -> None:
        self.decoder = decoder
        self.known = KnownNodes(decoder.shards)
        self._snapshots = list(decoder.shards.manifest.snapshots)
        self._seen_by = functools.cache(lambda split: Neighbourhoods(decoder.seen_by(split)))

    def find(self, ids: pa.Array) -> pa.Table:
        """What is known of these nodes, in their order."""
        unknown = ids.filter(~self.known.has(ids))
        if len(unknown):
            name = as_text(unknown[:1])[0].as_py()
            count = f" ({len(unknown):,} such)" if len(unknown) > 1 else ""
            raise BadInput(f'"{name[:80]}" is not a node that gets a prediction{count}.{self.known.hint(name)}')
        if not len(ids):
            raise BadInput("--only names no node. Give an id on each line.")
        return self.known.table.take(self.known.find(ids)[1])

    def around(self, predictor: Predictor, known: pa.Table) -> Neighbourhood:
        """Find the smallest neighbourhood that is within the tolerance, however large, for nodes of one split."""
        found = self._query(predictor, known).settled(math.inf)
        assert found is not None
        return found

    def table(
        self, predictor: Predictor, known: pa.Table, whole: Callable[[], Evaluation], *, with_embeddings: bool
    ) -> pa.Table:
        """Predict the nodes that `find` has given, in their order."""
        views = positions_in(known["split"], self._snapshots) if self._snapshots else np.full(len(known), -1)
        groups = [np.flatnonzero(views == view) for view in np.unique(views)]
        neighbourhoods = []
        for group in groups:
            neighbourhood = self._query(predictor, known.take(group)).quicker_than_the_whole()
            if neighbourhood is None:
                return _rows_of(whole(), known)
            neighbourhoods.append(neighbourhood)
        back = torch.from_numpy(np.concatenate(groups).argsort())
        pieces = zip(*(each.predictive(predictor) for each in neighbourhoods), strict=True)
        predictive = Predictive(*map(torch.cat, pieces)).take(back)
        check_finite(predictive, World())
        predictor.warn_of_calibration()
        if not with_embeddings:
            return predictor.table(known, predictive)
        return predictor.table(
            known, predictive, torch.cat([each.embeddings(predictor) for each in neighbourhoods])[back]
        )

    def _query(self, predictor: Predictor, known: pa.Table) -> "_Query":
        split = known["split"][0].as_py()
        neighbourhoods = self._seen_by(split if split in self._snapshots else "test")
        return _Query(predictor, neighbourhoods, known["index"].to_numpy())


def _rows_of(evaluation: Evaluation, known: pa.Table) -> pa.Table:
    row_of = evaluation.graph.nodes.ids.cpu().argsort()
    rising, back = row_of[known["index"].to_numpy().copy()].unique(return_inverse=True)
    predictive = evaluation.predictive.take(rising).to("cpu").take(back)
    embeddings = None if evaluation.embeddings is None else on_disk.take(evaluation.embeddings, rising).cpu()[back]
    return evaluation.predictor.table(known, predictive, embeddings)


@dataclass(frozen=True)
class _Query:
    predictor: Predictor
    neighbourhoods: Neighbourhoods
    indices: np.ndarray

    def quicker_than_the_whole(self) -> Neighbourhood | None:
        most_edges = _MOST_OF_THE_GRAPH * self.neighbourhoods.all_edges
        reach = self.predictor.network.reach()
        if min(reach, default=1) < 1:
            return self.settled(most_edges)
        inner = self.neighbourhoods.inner_nodes(self.indices, reach, 0.0, most_edges)
        return None if inner is None else self._neighbourhood(inner)

    def settled(self, most_edges: float) -> Neighbourhood | None:
        """Grow the neighbourhood until the predictions settle, or give None once it has too many edges."""
        predictor = self.predictor
        tolerance = predictor.settings.eval.tolerance
        samples = min(predictor.settings.eval.samples, _TRIAL_SAMPLES)
        # A trial compares predictions alone, in which novelty has no part.
        trial = replace(predictor, settings=dotted.changed(predictor.settings, {"eval.samples": samples}), novelty=None)
        before = None
        for neighbourhood, missed in self._growing(tolerance, most_edges):
            if not missed.any():
                return neighbourhood
            expected = predictor.task.expected(neighbourhood.predictive(trial), predictor.calibration or Calibration())
            if before is not None and not (expected - before).abs().max() > tolerance / 2:
                return neighbourhood
            before = expected
        return None

    def _growing(self, tolerance: float, most_edges: float) -> Iterator[tuple[Neighbourhood, np.ndarray]]:
        """Yield neighbourhoods with the share that they miss of each node, which is clearly less each time."""
        reach = self.predictor.network.reach()
        least = _FIRST_LEAST * tolerance
        wanted: np.ndarray | float = 1.0
        while (inner := self.neighbourhoods.inner_nodes(self.indices, reach, least, most_edges)) is not None:
            neighbourhood = self._neighbourhood(inner)
            missed = self.neighbourhoods.missed_shares(neighbourhood.graph, inner, reach)[neighbourhood.rows.numpy()]
            if np.all(missed <= np.maximum(wanted, tolerance / 10)):
                yield neighbourhood, missed
                wanted = _LEAST_PROGRESS * missed
            least = least / _GROWTH if least > _SMALLEST_LEAST else 0.0

    def _neighbourhood(self, inner: np.ndarray) -> Neighbourhood:
        graph = self.neighbourhoods.graph(inner, self._loops)
        return Neighbourhood(graph, self.neighbourhoods.rows_of(self.indices, graph))

    @property
    def _loops(self) -> int | None:
        settings = self.predictor.settings
        if settings.diffusion.symmetric or settings.model.kind in BASELINES:
            return None
        return 2 if settings.model.blocks else 1  # Blocks leave the first one out.
