"""A trained network with all that it needs to predict. It knows of no job, folder or MLflow."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import pyarrow as pa
import torch
from torch import Tensor

from bronx_gnn import console
from bronx_gnn.config.schema import Settings
from bronx_gnn.diffusion.solvers import Diffusion
from bronx_gnn.distributed.world import World
from bronx_gnn.eval.edges import EdgeSummary, summarise_edges
from bronx_gnn.eval.novelty import Novelty
from bronx_gnn.eval.predictive import Pass, embed, evaluation_passes, executor_for, mean_prediction
from bronx_gnn.graph import on_disk
from bronx_gnn.graph.halo import Halo
from bronx_gnn.graph.local import LocalGraph, Nodes
from bronx_gnn.graph.schema import Schema
from bronx_gnn.model.base import Model
from bronx_gnn.model.folds import FOLDS, in_fold
from bronx_gnn.tasks.base import Task, task_for
from bronx_gnn.tasks.calibration import Calibration, Predictive, Scored, validation_roles

PREDICTIONS_VERSION = 1
_SMOOTHING_TIME = 4.0
_EDGE_SAMPLES = 4
_FEWEST_FOLD_SAMPLES = 2


@dataclass(frozen=True)
class Predictor:
    """Methods that take a halo are collective calls."""

    network: Model
    schema: Schema
    settings: Settings
    calibration: Calibration | None = None
    """A run that has not finished has none."""
    key: str = ""
    """The run's."""
    novelty: Novelty | None = None
    """A run without features has none, and nor has one that stored none."""
    from_disk: bool = False
    """Whether the graph that it predicts is to be loaded into mapped files."""

    @cached_property
    def task(self) -> Task:
        return task_for(self.schema, self.settings)

    @torch.no_grad()
    def predictive(self, graph: LocalGraph, halo: Halo | None, folds: Sequence[int]) -> Predictive:
        """Predict the owned nodes. `folds` are those of the training nodes whose predictions will be read."""

        def predicted(passes: Sequence[Pass]) -> Predictive:
            found = mean_prediction(self.task, passes)
            return found if self.novelty else found._replace(energy=self._smoothed(found.energy, graph, halo))

        found = Predictive(*self._without_own_labels(predicted, graph, halo, folds))
        if self.novelty is None:
            return found
        novelty = self.novelty.scores(self.network, graph, halo)
        return found._replace(energy=self._smoothed(novelty, graph, halo).to(found.energy.device))

    def embeddings(self, graph: LocalGraph, halo: Halo | None, folds: Sequence[int]) -> Tensor:
        return self._without_own_labels(lambda passes: [embed(self.network, passes)], graph, halo, folds)[0]

    def passes(self, graph: LocalGraph, halo: Halo | None, fold: int | None = None) -> list[Pass]:
        """The passes that predict a fold's nodes, or else the nodes whose labels are not fed in."""
        samples = self.settings.eval.samples
        if fold is not None and self._takes_labels:
            # The folds share the samples, so that together they cost as much as the other nodes.
            samples = max(min(samples, _FEWEST_FOLD_SAMPLES), samples // FOLDS)
        passes = evaluation_passes(self.network, self.task, graph, halo, self.settings.seed, samples)
        return [Pass(member, replace(context, fold=fold)) for member, context in passes]

    @property
    def _takes_labels(self) -> bool:
        return self.network.members()[0].encoder.label_share > 0

    def _without_own_labels(
        self,
        compute: Callable[[Sequence[Pass]], Sequence[Tensor]],
        graph: LocalGraph,
        halo: Halo | None,
        folds: Sequence[int],
    ) -> Sequence[Tensor]:
        """Compute for all nodes, and then again for each fold's nodes with its labels held back."""
        found = compute(self.passes(graph, halo))
        for fold in folds if self._takes_labels else ():
            rows = in_fold(graph.nodes, fold)
            for values, own in zip(found, compute(self.passes(graph, halo, fold)), strict=True):
                values[rows] = on_disk.take(own, rows)
        return found

    def _smoothed(self, energy: Tensor, graph: LocalGraph, halo: Halo | None) -> Tensor:
        """Average over each node's neighbourhood, since nodes of an unseen kind tend to link to each other."""
        edges = graph.edges.to(self.network.device)
        start = energy.to(self.network.device).view(-1, 1, 1)
        weights = edges.by_stretches(lambda own: own.weigh(start.new_ones(own.adjacency.num_edges, 1)))
        backend = executor_for(self.network, graph, halo).backend(self.settings.diffusion.backend, self.network.device)
        smoothed = Diffusion(backend, _SMOOTHING_TIME)(edges.adjacency, weights, start, halo)
        return smoothed.flatten().to(energy.device)

    def with_novelty(self, graph: LocalGraph, halo: Halo | None, world: World) -> "Predictor":
        """With a measure of novelty that is fitted to this graph's training nodes."""
        features = self.schema.features
        if features is None or graph.nodes.features is None or not world.count(graph.nodes.trains):
            return self
        return replace(self, novelty=Novelty.fit(features, self.network, self.task, graph, halo, world))

    def calibrated_on(self, predictive: Predictive, nodes: Nodes, world: World) -> "Predictor":
        """With a calibration that is fitted to the validation nodes among these."""
        roles = validation_roles(nodes, self.settings.eval.conformal_share)
        choosing, kept = (Scored.among(predictive, nodes, role).pooled(world) for role in roles)
        calibration = self.task.with_scores(self.task.calibrate(choosing), kept)
        calibration = self.task.with_thresholds(calibration, Scored.join([choosing, kept]))
        calibration = calibration.model_copy(update={"has_novelty": self.novelty is not None})
        energy = choosing.predictive.energy.double()
        if len(energy) > 1 and energy.std() > 0:
            scale = {"energy_mean": float(energy.mean()), "energy_spread": float(energy.std())}
            calibration = calibration.model_copy(update=scale)
        return replace(self, calibration=calibration)

    def warn_of_calibration(self) -> None:
        calibration = self.calibration or Calibration()
        of_sets = self.task.conformal_warning(calibration)
        if of_sets:
            console.warn(f"{of_sets} Label more validation nodes, or raise eval.conformal_share.")
        of_threshold = self.task.threshold_warning(calibration)
        if of_threshold:
            console.warn(of_threshold)

    def columns(self, predictive: Predictive) -> dict[str, pa.Array]:
        """What the predictions say of each node."""
        calibration = self.calibration or Calibration()
        predictive = predictive.to("cpu")
        ood_score = (predictive.energy - calibration.energy_mean) / calibration.energy_spread
        return self.task.columns(predictive, calibration, pa.array(ood_score.numpy()))

    def table(self, known: pa.Table, predictive: Predictive, embeddings: Tensor | None = None) -> pa.Table:
        """The predictions as users get them. `known` has the same nodes, as `predicted_nodes` gives them."""
        columns = {
            name: known[name] for name in ("node_id", "node_type", "split", "label") if name in known.column_names
        }
        columns |= self.columns(predictive)
        # Shards with no label cannot know its type.
        columns["label"] = columns["label"].cast(columns["prediction"].type)
        columns |= {"has_row": known["has_row"], "run_id": pa.repeat(self.key, len(known))}
        if embeddings is not None:
            columns["embedding"] = pa.FixedSizeListArray.from_arrays(
                embeddings.cpu().numpy().ravel(), embeddings.shape[1]
            )
        metadata = {"version": str(PREDICTIONS_VERSION), "coverage": str(self.settings.eval.coverage)}
        return pa.table(columns, metadata=metadata | self.task.metadata())

    def edges(self, graph: LocalGraph, halo: Halo | None, samples: int = _EDGE_SAMPLES) -> EdgeSummary | None:
        """None for a model without a posterior for each edge."""
        return summarise_edges(self.network, self.task, graph, halo, self.settings.seed, samples)
