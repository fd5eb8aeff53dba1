"""A run that is to score a graph: the graph's shards, the checks on them, and its drift."""

import contextlib
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from bronx_gnn.config import dotted
from bronx_gnn.config.resolve import SettingsSources
from bronx_gnn.config.schema import Settings
from bronx_gnn.datasets.table_inputs import InMemory
from bronx_gnn.distributed.world import World
from bronx_gnn.errors import BadInput
from bronx_gnn.eval.evaluation import Evaluation
from bronx_gnn.eval.novelty import Novelty
from bronx_gnn.eval.predictor import Predictor
from bronx_gnn.partition.read.decode import Decoder
from bronx_gnn.partition.read.shards import Shards
from bronx_gnn.pipeline.assembly import build_predictor, evaluates_from_disk, verify_own_shards, without_spent_nodes
from bronx_gnn.pipeline.drift_check import DriftCheck
from bronx_gnn.pipeline.jobs import Resources
from bronx_gnn.pipeline.plan.scoring import check_comparable, check_metrics_are_held_out, seen_by_run
from bronx_gnn.runs.trained import Trained
from bronx_gnn.storage import files
from bronx_gnn.storage.location import Location


@dataclass(frozen=True)
class Scorer:
    """Its methods are collective calls."""

    trained: Trained
    settings: Settings
    world: World
    resources: Resources
    may_import: bool

    @contextlib.contextmanager
    def shards_of(self, graph: SettingsSources, in_memory: InMemory) -> Iterator[Location]:
        """The graph, read as the run read its own, in shards that last as long as the block."""
        from bronx_gnn.pipeline.partition import cut  # Late, since scoring shards needs none of the readers.
        from bronx_gnn.pipeline.source import Inputs

        folder = self.world.from_leader(lambda: Path(tempfile.mkdtemp(prefix="bronx-")))
        try:
            inputs = Inputs(
                like=self.trained, in_memory=in_memory, workers=max(self.world.size, self.resources.workers)
            )
            cut(graph, inputs, folder, self.world, self.resources)
            yield folder
        finally:
            if self.world.leads:
                files.remove(folder)

    def decoder(self, folder: Location | None) -> Decoder:
        """Of these shards, or else of the run's own."""
        trained = self.trained
        world = self.world
        with world.checking():
            shards = Shards.open(folder or trained.shards)
            if folder is None and shards.manifest.fingerprint != trained.info.fingerprint:
                raise BadInput(
                    f"{shards.folder} has changed since the run. To score it as it is, name it with --shards."
                )
        schema = world.from_leader(lambda: trained.schema_for(shards.manifest))
        with world.checking():
            decoder = Decoder(shards, schema, self.settings)
        world.on_leader(lambda: check_comparable(trained, shards))
        world.agree({"the shards": shards.manifest.fingerprint, **dotted.flatten(self.settings)})
        seen = world.from_leader(lambda: seen_by_run(trained, shards))
        return replace(decoder, shards=without_spent_nodes(shards, seen, world))

    def predictor(self, decoder: Decoder, world: World, *, from_disk: bool = False) -> Predictor:
        options = {"may_import": self.may_import, "from_disk": from_disk}
        predictor = build_predictor(self.trained.weights, decoder.schema, self.settings, world, **options)
        novelty = Novelty(**self.trained.novelty) if self.trained.novelty else None
        return replace(predictor, calibration=self.trained.calibration, key=self.trained.info.key, novelty=novelty)

    def evaluate(self, decoder: Decoder, *, with_embeddings: bool = False) -> Evaluation:
        from_disk = evaluates_from_disk(decoder, self.resources, self.world)
        with self.world.checking():
            verify_own_shards(decoder.shards, None, self.world)
        world = self.world.on_hosts() if from_disk else self.world
        predictor = self.predictor(decoder, world, from_disk=from_disk)
        return Evaluation.make(predictor, decoder, world, with_embeddings=with_embeddings)

    def check_drift(self, decoder: Decoder, evaluation: Evaluation, out: Location | None) -> None:
        DriftCheck(self.trained, decoder, self.world).run(self.settings.eval.drift, out, evaluation)

    def check_metrics_are_held_out(self, decoder: Decoder, *, has_late_labels: bool = False) -> None:
        self.world.on_leader(
            lambda: check_metrics_are_held_out(self.trained, decoder.shards, has_late_labels=has_late_labels)
        )
