"""The last stage: the exact posterior predictive of a trained network, calibrated and scored."""

from dataclasses import dataclass

import torch

from bronx_gnn import console
from bronx_gnn.config import resolve
from bronx_gnn.config.schema import Settings
from bronx_gnn.datasets.catalogue import OGB_SIZES
from bronx_gnn.datasets.ogb_package import official_accuracy
from bronx_gnn.errors import BadInput
from bronx_gnn.eval import scoring
from bronx_gnn.eval.calibration import Calibration, Scored
from bronx_gnn.eval.classification import Classification
from bronx_gnn.eval.predictive import predict, smooth
from bronx_gnn.graph.split import TEST, VAL
from bronx_gnn.model.base import Model
from bronx_gnn.model.likelihoods import Predictive, likelihood_for
from bronx_gnn.partition.decode import Decoder
from bronx_gnn.partition.shards import Shards
from bronx_gnn.pipeline import sizing
from bronx_gnn.pipeline.assembly import build_network, exact_graph, verify_own_shards
from bronx_gnn.pipeline.jobs import EvalJob, Metrics
from bronx_gnn.pipeline.trained import Trained
from bronx_gnn.train.feeds import ExactFeed
from bronx_gnn.world import World, local_workers


@dataclass(frozen=True)
class Evaluation:
    """One worker's share of the graph, and what the network makes of it. Its methods are collective calls."""

    network: Model
    exact: ExactFeed
    decoder: Decoder
    settings: Settings
    world: World
    task: scoring.Task
    predictive: Predictive
    calibration: Calibration

    @classmethod
    def make(
        cls,
        network: Model,
        exact: ExactFeed,
        decoder: Decoder,
        settings: Settings,
        world: World,
        calibration: Calibration | None = None,
    ) -> "Evaluation":
        """With no `calibration`, one is fitted to this graph's validation nodes."""
        graph, vocabulary, task = exact.graph, decoder.vocabulary, scoring.task_for(decoder.vocabulary, settings.eval)
        network.eval()
        found = predict(network, likelihood_for(vocabulary), graph, exact.halo, settings.seed, settings.eval.samples)
        found = found._replace(energy=smooth(found.energy, network, graph, exact.halo))
        calibration = calibration or scoring.calibrate(task, found, graph.nodes, settings.eval, world)
        if world.leads:
            _warn_of_too_few(task, calibration, settings)
        return cls(network, exact, decoder, settings, world, task, found, calibration)

    @classmethod
    def of_run(cls, job: EvalJob, world: World) -> "Evaluation":
        trained = world.from_leader(lambda: Trained.load(job.run))
        settings = resolve.changed(trained.settings, job.changes)
        with world.checking():
            shards = Shards.open(job.shards or trained.shards)
            if job.shards is None and shards.manifest.fingerprint != trained.info.fingerprint:
                raise BadInput(
                    f"{shards.folder} has changed since the run. To score it as it is, name it with --shards."
                )
            decoder = Decoder(shards, trained.info.vocabulary, settings.data.scaling)
            sizing.check_evaluation(shards.manifest, settings, local_workers(), world.size)
            verify_own_shards(shards, None, world)
        world.agree({"the shards": shards.manifest.fingerprint, **resolve.flatten(settings)})
        network = build_network(settings, trained.info.vocabulary, world, may_import=job.allow_import)
        trained.restore(network)
        return cls.make(network, exact_graph(decoder, world), decoder, settings, world, trained.calibration)

    def metrics(self) -> Metrics:
        nodes, dataset = self.exact.graph.nodes, self.decoder.shards.manifest.name
        metrics = scoring.score(self.task, self.predictive, nodes, self.calibration, self.world)
        for name, split in (("val", VAL), ("test", TEST)):
            if dataset in OGB_SIZES and isinstance(self.task, Classification) and f"{name}/accuracy" in metrics:
                scored = Scored.among(self.predictive, nodes, nodes.split == split)
                predicted = self.task.probabilities(scored.predictive, self.calibration).argmax(1)
                pairs = torch.cat(self.world.gather(torch.stack([scored.labels, predicted])), dim=1)
                metrics[f"{name}/ogb_accuracy"] = official_accuracy(dataset, *pairs.numpy())
        return metrics


def _warn_of_too_few(task: scoring.Task, calibration: Calibration, settings: Settings) -> None:
    coverage, cure = settings.eval.coverage, "Label more validation nodes, or raise eval.conformal_share."
    if calibration.threshold(coverage) == float("inf"):
        nodes = console.count(len(calibration.scores), "node")
        console.warn(
            f"conformal sets rest on {nodes}, too few for {coverage:g} coverage, so they exclude nothing. {cure}"
        )
    elif isinstance(task, Classification) and settings.eval.conformal == "per_class":
        rare = [name for at, name in enumerate(task.classes) if calibration.threshold(coverage, at) == float("inf")]
        if rare:
            console.warn(f"{console.listing(rare)}: too few conformal nodes, so they are in every set. {cure}")
