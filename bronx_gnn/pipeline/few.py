"""Scoring a few nodes of some shards, as `--only` and `Run.predict(only=...)` do."""

from functools import partial

import pyarrow as pa

from bronx_gnn.eval.few_nodes import FewNodes
from bronx_gnn.partition.read.decode import Decoder
from bronx_gnn.pipeline.drift_check import DriftCheck
from bronx_gnn.pipeline.scorer import Scorer
from bronx_gnn.storage.location import Location


class FewScorer:
    """It keeps what it has read of the shards, so that a later call is quicker."""

    def __init__(self, scorer: Scorer, decoder: Decoder) -> None:
        self.nodes = FewNodes(decoder)
        self._drift = DriftCheck(scorer.trained, decoder, scorer.world)

    def predict(self, scorer: Scorer, ids: pa.Array, drift_out: Location | None, *, with_embeddings: bool) -> pa.Table:
        """`scorer` has this call's settings."""
        decoder = self.nodes.decoder
        known = self.nodes.find(ids)
        self._drift.run(scorer.settings.eval.drift, drift_out, asked=known["key"].to_numpy())
        whole = partial(scorer.evaluate, decoder, with_embeddings=with_embeddings)
        return self.nodes.table(scorer.predictor(decoder, scorer.world), known, whole, with_embeddings=with_embeddings)
