"""A run with the graph that it is to score: the graph's shards, the checks on them, and its drift."""

import contextlib
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path

import numpy as np
import pyarrow as pa

from bronx_gnn.config import dotted
from bronx_gnn.config.resolve import SettingsSources
from bronx_gnn.distributed.world import World
from bronx_gnn.errors import BadInput
from bronx_gnn.eval.evaluation import Evaluation
from bronx_gnn.eval.few_nodes import FewExamples
from bronx_gnn.eval.known import KnownExamples
from bronx_gnn.eval.predictor import Predictor
from bronx_gnn.partition.read.decode import Decoder
from bronx_gnn.partition.read.neighbourhoods import Neighbourhoods
from bronx_gnn.partition.read.shards import Shards
from bronx_gnn.pipeline.assembly import evaluates_from_disk, verify_own_shards, without_spent_nodes
from bronx_gnn.pipeline.claims import claim_outputs
from bronx_gnn.pipeline.drift_check import DriftCheck
from bronx_gnn.pipeline.jobs import Resources, ScoringJob
from bronx_gnn.pipeline.plan import sizing
from bronx_gnn.pipeline.plan.scoring import check_comparable, seen_by_run
from bronx_gnn.runs.trained import Trained
from bronx_gnn.storage import files
from bronx_gnn.storage.location import Location
from bronx_gnn.tables.inputs import InMemory
from bronx_gnn.tracking.artifacts import open_run


class Scorer:
    """Scores a graph with a run, and keeps what it has read. Making one, and its methods, are collective calls."""

    def __init__(self, run: Trained, job: ScoringJob, world: World) -> None:
        """The graph is the job's shards, or else the run's own."""
        self.run = run
        self.job = job
        self.world = world
        self.settings = dotted.changed(run.settings, job.changes)
        with world.checking():
            shards = Shards.open(job.shards or run.shards)
            if job.shards is None and shards.manifest.fingerprint != run.info.fingerprint:
                raise BadInput(
                    f"{shards.folder} has changed since the run. To score it as it is, name it with --shards."
                )
        schema = world.from_leader(lambda: run.schema_for(shards.manifest))
        with world.checking():
            decoder = Decoder(shards, schema, self.settings)
        world.on_leader(lambda: check_comparable(run, shards))
        world.agree({"the shards": shards.manifest.fingerprint, **dotted.flatten(self.settings)})
        self.shards = without_spent_nodes(shards, world.from_leader(lambda: seen_by_run(run, shards)), world)
        self.decoder = replace(decoder, shards=self.shards)
        self._drift = DriftCheck(run, self.decoder, world)

    def _predictor(self, world: World, *, from_disk: bool = False) -> Predictor:
        options = {"world": world, "may_import": self.job.allow_import, "from_disk": from_disk}
        return Predictor.load(self.run, self.settings, self.decoder.schema, **options)

    def evaluate(self, drift_out: Location | None = None, *, with_embeddings: bool = False) -> Evaluation:
        """Predict all examples, and check the graph for drift."""
        evaluation = self._evaluate(with_embeddings=with_embeddings)
        self._drift.run(self.settings.eval.drift, drift_out, evaluation)
        return evaluation

    def _evaluate(self, *, with_embeddings: bool) -> Evaluation:
        from_disk = evaluates_from_disk(replace(self.decoder, settings=self.settings), self.job.resources, self.world)
        with self.world.checking():
            verify_own_shards(self.shards, None, self.world)
        world = self.world.on_hosts() if from_disk else self.world
        predictor = self._predictor(world, from_disk=from_disk)
        return Evaluation.make(predictor, self.decoder, world, with_embeddings=with_embeddings)

    @cached_property
    def known(self) -> KnownExamples:
        return KnownExamples(self.shards)

    @cached_property
    def _neighbourhoods(self) -> Neighbourhoods:
        return Neighbourhoods(self.decoder)

    def few(self, examples: pa.Table) -> FewExamples:
        return FewExamples(self._predictor(self.world), self._neighbourhoods, examples)

    def predict_only(self, ids: pa.Array, drift_out: Location | None, *, with_embeddings: bool) -> pa.Table:
        examples = self.known.find(ids)
        self._drift.run(self.settings.eval.drift, drift_out, asked=np.unique(examples["node"]))
        whole = partial(self._evaluate, with_embeddings=with_embeddings)
        return self.few(examples).table(whole, with_embeddings=with_embeddings)


@contextlib.contextmanager
def scoring(job: ScoringJob, world: World) -> Iterator[Scorer]:
    """Claim a command's outputs, open its run, and read its tables if it has any."""
    world.agree(
        {f"--{name}": bool(value) for name, value in job if name not in ("changes", "overwrite", "allow_import")}
    )
    with contextlib.ExitStack() as stack:
        world.on_leader(lambda: claim_outputs(job, stack))
        stack.enter_context(sizing.advising_on_memory(sizing.SMALLER_EVALUATION))
        run = world.from_leader(lambda: open_run(job.run))
        if job.graph is not None:
            shards = stack.enter_context(shards_of(run, job.graph, {}, world, job.resources))
            job = job.model_copy(update={"shards": shards})
        yield Scorer(run, job, world)
        world.gather(None)  # Before the shards of any tables go.


@contextlib.contextmanager
def shards_of(
    run: Trained, graph: SettingsSources, in_memory: InMemory, world: World, resources: Resources
) -> Iterator[Location]:
    """Read a graph as the run read its own, into shards that last as long as the block."""
    from bronx_gnn.pipeline.partition import cut  # Late, since scoring shards needs none of the readers.
    from bronx_gnn.pipeline.source import Inputs

    folder = world.from_leader(lambda: Path(tempfile.mkdtemp(prefix="bronx-")))
    try:
        inputs = Inputs(like=run, in_memory=in_memory, workers=max(world.size, resources.workers))
        cut(graph, inputs, folder, world, resources)
        yield folder
    finally:
        if world.leads:
            files.remove(folder)
