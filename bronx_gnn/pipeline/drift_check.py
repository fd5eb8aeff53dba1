"""Checking a scored graph for drift: as a whole, in its new nodes, and in the nodes that were asked for."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from bronx_gnn import console
from bronx_gnn.analysis import drift, graph_sample
from bronx_gnn.analysis.drift import Finding
from bronx_gnn.distributed.world import World
from bronx_gnn.errors import BadInput
from bronx_gnn.eval import table_files
from bronx_gnn.eval.evaluation import Evaluation
from bronx_gnn.partition.read.decode import Decoder
from bronx_gnn.pipeline.assembly import seen_in
from bronx_gnn.runs.profile import Profile
from bronx_gnn.runs.trained import Trained
from bronx_gnn.storage.location import Location

_MOST_WARNINGS = 12
_LAST_ROWS = 0.05
"""The share of a table that stands for its new rows where the run's own nodes are out of reach."""


@dataclass(frozen=True)
class DriftCheck:
    """Compares a graph with a run's, and keeps its samples for the next call. Its methods are collective calls."""

    trained: Trained
    decoder: Decoder
    world: World

    def run(
        self, mode: str, out: Location | None, evaluation: Evaluation | None = None, asked: np.ndarray | None = None
    ) -> None:
        """Warn of each column that has drifted, or refuse the graph. The report goes to `out` either way.

        `mode` is `eval.drift`, and `asked` has the indices of the nodes to be predicted, if not all are.
        """
        shards = self.decoder.shards
        if mode == "off" or shards.manifest.fingerprint == self.trained.info.fingerprint:
            return
        if self._profile is None:
            self.world.on_leader(lambda: self._report_no_profile(mode))
            return
        whole = self._of_all | (graph_sample.of_predictions(evaluation) if evaluation else {})
        findings = drift.compare(self._profile, whole) + drift.compare(self._profile, self._of_new, drift.NEW)
        if asked is not None:
            sample = graph_sample.of_some_nodes(shards, self.decoder.schema, self.world, "index", asked)
            findings += drift.compare(self._profile, sample, drift.ASKED)
        self.world.on_leader(lambda: _report(findings, mode, out))

    @cached_property
    def _of_all(self) -> graph_sample.Sample:
        return graph_sample.of_inputs(self.decoder.shards, self.decoder.schema, self.world)

    @cached_property
    def _of_new(self) -> graph_sample.Sample:
        """A broken feed spoils the new rows alone, and in a large graph those hardly move the whole."""
        keys = seen_in(self.decoder.shards, self.world)[2]
        new = self.world.from_leader(lambda: self._new_among(keys))
        if len(new) == len(keys):
            return {}
        return graph_sample.of_some_nodes(self.decoder.shards, self.decoder.schema, self.world, "key", new)

    def _new_among(self, keys: np.ndarray) -> np.ndarray:
        if self.trained.seen is not None:
            return keys[self.trained.seen.is_new(keys)]
        shards = self.decoder.shards
        columns = ["index", "key", *(["kind"] if len(self.decoder.schema.kinds) > 1 else [])]
        nodes = shards.read_all("nodes", shards.parts, columns).to_pandas()
        places = nodes.groupby(nodes.get("kind", np.zeros(len(nodes))))["index"].rank(pct=True)
        return nodes["key"].to_numpy()[places > 1 - _LAST_ROWS]

    @cached_property
    def _profile(self) -> Profile | None:
        return self.world.from_leader(self._full_profile)

    def _full_profile(self) -> Profile | None:
        """What the run has not stored comes from its own shards, while those are there."""
        stored = self.trained.profile
        columns = stored.columns if stored else {}
        lacks_weights = self.decoder.schema.is_weighted and not any(graph_sample.WEIGHTS in n for n in columns)
        shards = self.trained.own_shards() if stored is None or lacks_weights else None
        if shards is None:
            return stored
        found = drift.profile_of(graph_sample.of_inputs(shards, self.trained.schema, World()))
        return Profile(columns=found.columns | columns)

    def _report_no_profile(self, mode: str) -> None:
        problem = f"has no profile of its graph and its shards are gone from {self.trained.shards}"
        if mode == "error":
            raise BadInput(f"The run {problem}, so drift cannot be checked. Restore them, or set eval.drift=off.")
        console.warn(f"the run {problem}, so drift goes unnoticed.")


def _report(findings: list[Finding], mode: str, out: Location | None) -> None:
    if out is not None:
        with table_files.table_writer(out) as write:
            write(drift.as_table(findings))
    drifted: dict[tuple[str, str], Finding] = {}
    for each in findings:
        if each.has_drifted:
            drifted.setdefault((each.column, each.aspect), each)
    if not drifted:
        return
    for each in list(drifted.values())[:_MOST_WARNINGS]:
        among = "" if each.among == drift.ALL else f" among {each.among}"
        console.warn(f"{each.column} has drifted{among}: {each.detail} in training.")
    columns = list(dict.fromkeys(column for column, _ in drifted))
    summary = f"This graph differs from the run's in {console.listing(columns)}." + (f" See {out}." if out else "")
    if mode == "error":
        raise BadInput(f"{summary} Mend it, train again with --init-from, or set eval.drift=warn.")
    console.say(summary)
