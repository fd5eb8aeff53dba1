"""Predictions for a few examples, from their neighbourhood alone where that is quicker than from the whole graph.

Noise is addressed by node and edge, so whatever of the graph is here has the samples that it has in the whole. Blocks
of one hop each reach only so far, and get all of that. A diffusion has no end, so its neighbourhood grows until
halving what it misses hardly changes the predictions.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import torch

from bronx_gnn.config import dotted
from bronx_gnn.config.defaults import BASELINES
from bronx_gnn.distributed.world import World
from bronx_gnn.eval.evaluation import Evaluation, check_finite
from bronx_gnn.eval.predictor import Predictor
from bronx_gnn.graph import on_disk
from bronx_gnn.graph.arrow import tensor
from bronx_gnn.graph.local import LocalGraph
from bronx_gnn.partition.read.neighbourhoods import Neighbourhoods
from bronx_gnn.tasks.calibration import Calibration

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


@dataclass(frozen=True)
class FewExamples:
    predictor: Predictor
    neighbourhoods: Neighbourhoods
    known: pa.Table
    """The examples, as the shards have them."""

    def table(self, whole: Callable[[], Evaluation], *, with_embeddings: bool) -> pa.Table:
        """Predict the examples, in their order."""
        predictor = self.predictor
        graph = self._quicker_than_the_whole()
        if graph is None:
            return self._among(whole())
        alone, embeddings = predictor.of_the_network(graph, None, with_embeddings=with_embeddings)
        predictive = predictor.completed(alone, graph, None)
        check_finite(predictive, World())
        predictor.warn_of_calibration()
        return predictor.table(self.known, predictive, embeddings)

    def _among(self, evaluation: Evaluation) -> pa.Table:
        ids, order = evaluation.examples.ids.cpu().sort()
        rising, back = order[torch.searchsorted(ids, tensor(self.known["index"]))].unique(return_inverse=True)
        predictive = evaluation.predictive.take(rising).to("cpu").take(back)
        embeddings = None if evaluation.embeddings is None else on_disk.take(evaluation.embeddings, rising).cpu()[back]
        return evaluation.predictor.table(self.known, predictive, embeddings)

    def _quicker_than_the_whole(self) -> LocalGraph | None:
        most_edges = _MOST_OF_THE_GRAPH * self.neighbourhoods.all_edges
        if min(self._reach, default=1) < 1:
            return self.settled(most_edges)
        inner = self._inner_nodes(0.0, most_edges)
        return None if inner is None else self.neighbourhoods.graph(inner, self._loops, self.known)

    def _inner_nodes(self, least: float, most_edges: float) -> np.ndarray | None:
        """Choose the nodes that keep all their edges. Trees jump as a mean moves, so their hops are taken whole."""
        forest = self.predictor.forest
        whole = forest.inputs.hops if forest else 0
        reach = [*[math.inf] * whole, *self._reach[whole:]]
        ends = [self.known[end].to_numpy() for end in ("node", "partner") if end in self.known.column_names]
        return self.neighbourhoods.inner_nodes(np.concatenate(ends), reach, least, most_edges)

    @property
    def _reach(self) -> Sequence[float]:
        """The share of a prediction that comes from each hop. Where time is unrolled, every hop is taken whole."""
        predictor = self.predictor
        return [1.0] * (predictor.settings.tables.hops + 1) if predictor.schema.times else predictor.network.reach()

    def settled(self, most_edges: float) -> LocalGraph | None:
        """Grow the neighbourhood until the predictions settle, or give None once it has too many edges."""
        predictor = self.predictor
        tolerance = predictor.settings.eval.tolerance
        samples = min(predictor.samples, _TRIAL_SAMPLES)
        trial = replace(predictor, settings=dotted.changed(predictor.settings, {"eval.samples": samples}))
        calibration = predictor.calibration or Calibration()
        before = None
        for neighbourhood, missed in self._growing(tolerance, most_edges):
            if not missed.any():
                return neighbourhood
            expected = predictor.task.expected(trial.predict_labels(neighbourhood), calibration)
            if before is not None and not (expected - before).abs().max() > tolerance / 2:
                return neighbourhood
            before = expected
        return None

    def _growing(self, tolerance: float, most_edges: float) -> Iterator[tuple[LocalGraph, np.ndarray]]:
        """Yield neighbourhoods with the share that they miss of each node, which is clearly less each time."""
        reach = self._reach
        least = _FIRST_LEAST * tolerance
        wanted: np.ndarray | float = 1.0
        while (inner := self._inner_nodes(least, most_edges)) is not None:
            neighbourhood = self.neighbourhoods.graph(inner, self._loops, self.known)
            of_nodes = self.neighbourhoods.missed_shares(neighbourhood, inner, reach)
            missed = of_nodes[neighbourhood.examples.nodes.numpy()]
            if np.all(missed <= np.maximum(wanted, tolerance / 10)):
                yield neighbourhood, missed
                wanted = _LEAST_PROGRESS * missed
            least = least / _GROWTH if least > _SMALLEST_LEAST else 0.0

    @property
    def _loops(self) -> int | None:
        settings = self.predictor.settings
        if settings.diffusion.symmetric or settings.model.kind in BASELINES:
            return None
        return 2 if settings.model.blocks else 1  # Blocks leave the first one out.
