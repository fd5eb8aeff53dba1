"""A trained network with all that it needs to predict. It knows of no job and no shards."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import pyarrow as pa
import torch
from torch import Tensor

from bronx_gnn import console
from bronx_gnn.config import dotted
from bronx_gnn.config.schema import Settings
from bronx_gnn.diffusion.solvers import Diffusion
from bronx_gnn.distributed.world import World
from bronx_gnn.errors import BadInput
from bronx_gnn.eval.doubt import Doubt
from bronx_gnn.eval.edges import EdgeSummary, summarise_edges
from bronx_gnn.eval.forest import Forest
from bronx_gnn.eval.network import build_network
from bronx_gnn.eval.novelty import Novelty
from bronx_gnn.eval.predictive import LargePredictive, Pass, evaluation_passes, executor_for, mean_outputs, predict
from bronx_gnn.eval.samples import MOST_SAMPLES, enough_samples
from bronx_gnn.eval.validation import calibrate, validate
from bronx_gnn.graph import on_disk
from bronx_gnn.graph.arrow import rows_as_lists
from bronx_gnn.graph.halo import Halo, summed_over_workers
from bronx_gnn.graph.local import Examples, LocalGraph
from bronx_gnn.graph.schema import Schema
from bronx_gnn.graph.split import VAL
from bronx_gnn.model.base import Model
from bronx_gnn.model.folds import FOLDS, in_fold
from bronx_gnn.runs import checkpoint
from bronx_gnn.runs.folder import FITTED, RunFolder
from bronx_gnn.runs.trained import Trained
from bronx_gnn.storage import files
from bronx_gnn.tasks.base import Task, task_for
from bronx_gnn.tasks.calibration import Calibration, Predictive

PREDICTIONS_VERSION = 1
_SMOOTHING_TIME = 4.0
_EDGE_SAMPLES = 4
_ALONE = World()
_FOLD_SAMPLES = 2
"""Every fold takes passes of its own, and only for nodes whose labels are known already."""


@dataclass(frozen=True)
class Predictor:
    """Methods that take a halo are collective calls."""

    network: Model
    schema: Schema
    settings: Settings
    calibration: Calibration | None = None
    """A run that has not finished has none."""
    key: str = ""
    """The key of the run that it comes from."""
    novelty: Novelty | None = None
    """A run without features has none, and nor has one that stored none."""
    doubt: Doubt | None = None
    """A baseline has none, and nor has a run that stored none."""
    forest: Forest | None = None
    from_disk: bool = False
    """Whether the graph that it predicts is to be loaded into mapped files."""

    @classmethod
    def load(cls, run: Trained, settings: Settings | None = None, schema: Schema | None = None, **options: Any) -> Self:
        """Load a run, with its own settings and schema unless others are given. `options` go to `of_weights`."""
        predictor = cls.of_weights(run.weights, schema or run.schema, settings or run.settings, **options)
        novelty, doubt, trees = map(run.fitted.get, FITTED)
        return replace(
            predictor,
            calibration=run.calibration,
            key=run.info.key,
            novelty=novelty and Novelty(**novelty.tensors),
            doubt=doubt and Doubt(**doubt.tensors),
            forest=trees and Forest.of(trees),
        )

    @classmethod
    def of_weights(
        cls,
        weights: Mapping[str, Tensor],
        schema: Schema,
        settings: Settings,
        world: World = _ALONE,
        *,
        may_import: bool = False,
        from_disk: bool = False,
    ) -> Self:
        """Make one without a calibration, for a graph that the workers share. From disk it runs on the CPU."""
        if from_disk:
            settings = dotted.changed(settings, {"diffusion.backend": "auto"})
        if settings.diffusion.solver == "dopri5" and world.size > 1:
            settings = dotted.changed(settings, {"diffusion.solver": "series"})
            if world.leads:
                console.say("dopri5 cannot span workers, so the whole graph is evaluated with diffusion.solver=series.")
        network = build_network(settings, schema, world, may_import=may_import)
        try:
            network.load_state_dict(weights)
        except RuntimeError:
            raise BadInput("The run's config.yaml does not describe its weights. Undo any edit.") from None
        return cls(network.eval(), schema, settings, from_disk=from_disk)

    @cached_property
    def task(self) -> Task:
        return task_for(self.schema, self.settings)

    @property
    def samples(self) -> int:
        if self.settings.eval.samples != "auto":
            return self.settings.eval.samples
        return (self.calibration and self.calibration.samples) or MOST_SAMPLES

    def predict(self, graph: LocalGraph, halo: Halo | None = None) -> Predictive:
        """Predict the graph's examples."""
        return self.completed(self.of_the_network(graph, halo)[0], graph, halo)

    def predict_labels(self, graph: LocalGraph, halo: Halo | None = None) -> Predictive:
        """Predict the examples without the work of an `ood_score`, and give the result on the host."""
        return self.completed(self._sampled(graph, halo)[0], graph, halo).to("cpu")

    @torch.no_grad()
    def completed(
        self, alone: Predictive, graph: LocalGraph, halo: Halo | None, means: Tensor | None = None
    ) -> Predictive:
        """Add the trees to the network's predictions, and the doubt that both lack. The trees' `means` may be known."""
        found = alone
        if self.forest is not None:
            means = self.forest.inputs.means(self.network, graph, halo) if means is None else means
            found = self.forest.blended(alone, self.task, graph, means)
        return found if self.doubt is None else self.doubt.beyond_the_range(found, self.task, graph)

    @torch.no_grad()
    def of_the_network(
        self, graph: LocalGraph, halo: Halo | None, *, with_embeddings: bool = False, novelty: Tensor | None = None
    ) -> tuple[Predictive, Tensor | None]:
        """Give the examples' predictions by the network alone, and perhaps the mean state of each one's first node.

        `novelty` has the nodes' scores, where `with_novelty` has just given them.
        """
        smooths = self.novelty is None and not graph.examples.are_pairs
        found, embeddings = self._sampled(graph, halo, smooths_energy=smooths, with_embeddings=with_embeddings)
        if self.novelty is not None:
            if novelty is None:
                novelty = self.novelty.scores(self.network, graph, halo)
            novelty = self._smoothed(novelty, graph, halo)
            found = found._replace(energy=on_disk.of_examples(novelty, graph).to(found.energy.device))
        return found, embeddings

    @torch.no_grad()
    def _sampled(
        self, graph: LocalGraph, halo: Halo | None, *, smooths_energy: bool = False, with_embeddings: bool = False
    ) -> tuple[Predictive, Tensor | None]:
        """Average over the samples of the edges, and over the last layer's posterior."""
        readers = [*([self.variance] if self.doubt else []), *([self._embedding] if with_embeddings else [])]

        def predicted(passes: Sequence[Pass]) -> list[Tensor]:
            moments, aleatoric, energy, *read = mean_outputs(self.task, passes, readers)
            return [moments, aleatoric, self._smoothed(energy, graph, halo) if smooths_energy else energy, *read]

        moments, aleatoric, energy, *read = self._without_own_labels(predicted, graph, halo)
        found = LargePredictive(moments, aleatoric, energy).of_examples(graph)
        if self.doubt is not None:
            variance = on_disk.of_examples(read[0], graph)
            found = found.changed(lambda rows, own: self.task.widened(own, variance[rows].cpu()))
        return found, on_disk.of_examples(read[-1], graph) if with_embeddings else None

    def variance(self, member: Model, state: Tensor) -> Tensor:
        """Give the variance of each node's outputs under the last layer's posterior, summed over the samples."""
        assert self.doubt is not None
        return self.doubt.of_last_layer(self.network.members().index(member), member, state).sum(1)

    def _embedding(self, member: Model, state: Tensor) -> Tensor:
        """Put a member's summed states in its own columns, since an ensemble's stand side by side."""
        members = self.network.members()
        before = members.index(member)
        padding = (before * member.width, (len(members) - 1 - before) * member.width)
        return torch.nn.functional.pad(len(members) * state.sum(1), padding)

    def passes(self, graph: LocalGraph, halo: Halo | None, fold: int | None = None) -> list[Pass]:
        """The passes that predict a fold's nodes, or else the nodes whose labels are not fed in."""
        samples = self.samples
        if fold is not None and self._takes_labels:
            samples = min(samples, _FOLD_SAMPLES)
        return evaluation_passes(self.network, self.task, graph, halo, self.settings.seed, samples, fold)

    @property
    def _takes_labels(self) -> bool:
        return self.network.members()[0].encoder.label_share > 0

    def _without_own_labels(
        self, compute: Callable[[Sequence[Pass]], Sequence[Tensor]], graph: LocalGraph, halo: Halo | None
    ) -> Sequence[Tensor]:
        """Compute for all nodes, and then again for each fold of the examples with its labels held back."""
        found = compute(self.passes(graph, halo))
        for fold in range(FOLDS) if self._takes_labels else ():
            rows = in_fold(graph.nodes, fold)
            asked = rows[graph.examples.rows].sum().view(1).to(self.network.device)
            if summed_over_workers(asked, halo):
                for values, own in zip(found, compute(self.passes(graph, halo, fold)), strict=True):
                    values[rows] = on_disk.take(own, rows)
        return found

    def _smoothed(self, energy: Tensor, graph: LocalGraph, halo: Halo | None) -> Tensor:
        """Average over each node's neighbourhood, since nodes of an unseen kind tend to link to each other."""
        edges = graph.edges.to(self.network.device)
        start = energy.to(self.network.device).view(-1, 1, 1)
        weights = edges.by_chunks(lambda own: own.weigh(start.new_ones(own.adjacency.num_edges, 1)))
        backend = executor_for(self.network, graph, halo).backend(self.network.diffusion.backend, self.network.device)
        smoothed = Diffusion(backend, _SMOOTHING_TIME)(edges.adjacency, weights, start, halo)
        return smoothed.flatten().to(energy.device)

    def with_novelty(
        self, graph: LocalGraph, halo: Halo | None, world: World, seen_in_training: int
    ) -> tuple[Self, Tensor | None]:
        """Fit a measure of novelty to this graph's training examples, and give its nodes' scores."""
        features = self.schema.features
        if features is None or graph.nodes.features is None or not world.count(graph.examples.trains):
            return self, None
        novelty, scores = Novelty.fit(features, self.network, self.task, graph, halo, world, seen_in_training)
        return replace(self, novelty=novelty), scores

    def with_doubt(self, graph: LocalGraph, halo: Halo | None, world: World) -> Self:
        """Fit the doubt about the weights to this graph's training examples."""
        if not (Doubt.suits(self.network) and world.count(graph.examples.trains)):
            return self
        passes = evaluation_passes(self.network, self.task, graph, halo, self.settings.seed, 1, fold=0)
        return replace(self, doubt=Doubt.fit(passes, self.task, self.schema.features, world))

    def with_samples(self, graph: LocalGraph, halo: Halo | None, world: World) -> Self:
        """Settle `eval.samples=auto` on this graph's validation examples."""
        if self.settings.eval.samples != "auto":
            return self

        validating = graph.examples.split == VAL
        examples = graph.examples[validating]
        first, second = (
            predict(self.network, self.task, graph, halo, seed, 1).take(validating)
            for seed in (self.settings.seed, self.settings.seed + 1)
        )
        both = Predictive(*((one + other) / 2 for one, other in zip(first, second, strict=True)))

        def nll(found: Predictive) -> float:
            return validate(self.task, [(found, examples)], world).get("val/nll", math.nan)

        samples = enough_samples(nll(first), nll(second), nll(both), in_each=len(self.network.members()))
        return replace(self, calibration=Calibration(samples=samples))

    def calibrated_on(self, predictive: Predictive, examples: Examples, world: World) -> Self:
        """Fit a calibration to the validation examples among these."""
        calibration = calibrate(self.task, predictive, examples, world, timed=self.schema.times is not None)
        facts = {f"has_{name}": name in self._fitted for name in FITTED} | {"samples": self.samples}
        return replace(self, calibration=calibration.model_copy(update=facts))

    def save_calibration(self, folder: RunFolder, key: str) -> None:
        """Store what it has been given besides its weights, for the run with this key."""
        assert self.calibration is not None
        for name, part in self._fitted.items():
            tensors, facts = part.stored
            checkpoint.save(folder.fitted(name), checkpoint.Checkpoint(tensors, {**facts, "run": key}))
        files.write(folder.calibration, self.calibration.model_dump_json() + "\n")

    @property
    def _fitted(self) -> dict[str, Novelty | Doubt | Forest]:
        parts = zip(FITTED, (self.novelty, self.doubt, self.forest), strict=True)
        return {name: part for name, part in parts if part is not None}

    def warn_of_calibration(self) -> None:
        calibration = self.calibration or Calibration()
        of_sets = self.task.conformal_warning(calibration)
        if of_sets:
            console.warn(f"{of_sets} Label more validation nodes, or raise eval.conformal_share.")
        of_threshold = self.task.threshold_warning(calibration)
        if of_threshold:
            console.warn(of_threshold)

    def columns(self, predictive: Predictive) -> dict[str, pa.Array]:
        """Give what the predictions say of each example."""
        calibration = self.calibration or Calibration()
        predictive = predictive.to("cpu")
        ood_score = (predictive.energy - calibration.energy_mean) / calibration.energy_spread
        return self.task.columns(predictive, calibration, pa.array(ood_score.numpy()))

    def table(self, known: pa.Table, predictive: Predictive, embeddings: Tensor | None = None) -> pa.Table:
        """Give the predictions as users get them. `known` has the same examples, as the shards do."""
        columns = {}
        if "given" in known.column_names:
            columns = dict(zip(known["given"].type.names, known["given"].flatten(), strict=True))
        names = [] if len(self.schema.examples.id_columns) > 1 else ["node_id", "node_type"]
        columns |= {name: known[name] for name in (*names, "as_of", "split", "label") if name in known.column_names}
        columns |= self.columns(predictive)
        # Shards with no label cannot know its type.
        columns["label"] = columns["label"].cast(columns["prediction"].type)
        columns |= {} if "given" in known.column_names else {"has_row": known["has_row"]}
        columns["run_id"] = pa.repeat(self.key, len(known))
        if embeddings is not None:
            columns["embedding"] = rows_as_lists(embeddings.cpu().numpy())
        metadata = {"version": str(PREDICTIONS_VERSION), "coverage": str(self.settings.eval.coverage)}
        return pa.table(columns, metadata=metadata | self.task.metadata())

    def edges(self, graph: LocalGraph, halo: Halo | None, samples: int = _EDGE_SAMPLES) -> EdgeSummary | None:
        """Summarise each edge's posterior, or give None for a model without one."""
        return summarise_edges(self.network, self.task, graph, halo, self.settings.seed, samples)
