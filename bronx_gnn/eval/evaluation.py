"""One worker's share of the whole graph, and what a predictor makes of it."""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
import torch
from jaxtyping import Bool
from torch import Tensor

from bronx_gnn import console
from bronx_gnn.datasets.catalogue import OGB_SIZES
from bronx_gnn.datasets.ogb_package import official_accuracy
from bronx_gnn.distributed.world import World
from bronx_gnn.errors import JobFailed
from bronx_gnn.eval.boosting import TreeGrower
from bronx_gnn.eval.links import link_metrics
from bronx_gnn.eval.predictor import Predictor
from bronx_gnn.graph.halo import Halo
from bronx_gnn.graph.local import Examples, LocalGraph
from bronx_gnn.graph.split import TEST, TRAIN, VAL
from bronx_gnn.kernels import scratch
from bronx_gnn.partition.read.decode import Decoder
from bronx_gnn.partition.read.merged import exact_graph
from bronx_gnn.partition.read.shards import Shards
from bronx_gnn.tasks.calibration import Calibration, Predictive, Scored


class PartRows(NamedTuple):
    """The rows of one part among a worker's nodes and examples."""

    nodes: slice
    examples: slice


@dataclass(frozen=True)
class Evaluation:
    """A worker's graph with its predictions. Its methods are collective calls."""

    predictor: Predictor
    decoder: Decoder
    graph: LocalGraph
    halo: Halo | None
    world: World
    predictive: Predictive
    trees: TreeGrower
    """It has the predictions of the network alone, and any trees that have been grown on this graph."""
    embeddings: Tensor | None = None

    @classmethod
    def make(
        cls,
        predictor: Predictor,
        decoder: Decoder,
        world: World,
        loaded: tuple[LocalGraph, Halo | None] | None = None,
        *,
        with_embeddings: bool = False,
    ) -> Self:
        """Predict the graph. A predictor without a calibration gets one here, with all else that follows training."""
        shards = decoder.shards
        graph, halo = loaded or exact_graph(decoder, world, to_disk=predictor.from_disk)
        is_new = predictor.calibration is None
        trained_on, _ = shards.manifest.size_of(shards.section(TRAIN).parts)
        novelty = None
        if is_new:
            predictor, novelty = predictor.with_novelty(graph, halo, world, trained_on)
            predictor = predictor.with_samples(graph, halo, world).with_doubt(graph, halo, world)
        alone, embeddings = predictor.of_the_network(graph, halo, with_embeddings=with_embeddings, novelty=novelty)
        scratch.release()
        check_finite(alone, world)
        model = (predictor.network, predictor.schema, predictor.settings, predictor.task)
        trees = TreeGrower(*model, graph, halo, world, alone, trained_on)
        predictor = replace(predictor, forest=trees.member()) if is_new else predictor
        means = trees.means_for(predictor.forest) if is_new and predictor.forest else None
        predictive = predictor.completed(alone, graph, halo, means)
        if is_new:
            predictor = predictor.calibrated_on(predictive, graph.examples, world)
        if world.leads:
            predictor.warn_of_calibration()
        return cls(predictor, decoder, graph, halo, world, predictive, trees, embeddings)

    @property
    def shards(self) -> Shards:
        return self.decoder.shards

    @property
    def examples(self) -> Examples:
        return self.graph.examples

    def with_examples(self, examples: Examples) -> Self:
        """Hold the same predictions against other labels or splits."""
        return replace(self, graph=replace(self.graph, examples=examples))

    def own_parts(self) -> dict[int, PartRows]:
        """Find the rows of each of this worker's parts. It is not a collective call."""
        parts = self.shards.own_parts(self.world)
        nodes = np.cumsum([0, *(self.shards.manifest.parts[part].nodes.rows for part in parts)]).tolist()
        examples = np.searchsorted(self.examples.rows.cpu().numpy(), nodes).tolist()
        return {
            part: PartRows(slice(*nodes[at : at + 2]), slice(*examples[at : at + 2])) for at, part in enumerate(parts)
        }

    @property
    def calibration(self) -> Calibration:
        assert self.predictor.calibration is not None
        return self.predictor.calibration

    def scored(self, chosen: Bool[Tensor, " examples"]) -> Scored:
        return Scored.among(self.predictive, self.examples, chosen)

    def metrics(self) -> dict[str, float]:
        metrics = self._split_metrics("val", VAL) | self._split_metrics("test", TEST)
        for name, split in (("val", VAL), ("test", TEST)):
            if self.shards.manifest.name in OGB_SIZES and f"{name}/accuracy" in metrics:
                metrics[f"{name}/ogb_accuracy"] = self._ogb_accuracy(split)
        metrics |= link_metrics(self.predictor, self.shards, self.predictive, self.examples, self.world)
        testing = self.scored(self.examples.split == TEST)
        warning = self.predictor.task.coverage_warning(testing, self.calibration, self.world)
        if warning and self.world.leads:
            console.warn(warning)
        return metrics

    def _split_metrics(self, prefix: str, split: int) -> dict[str, float]:
        task = self.predictor.task
        scored = self.scored(self.examples.split == split)
        found = task.metrics(scored, self.calibration, self.world)
        raw = task.metrics(scored, Calibration(), self.world)
        found |= {f"raw_{name}": raw[name] for name in task.calibrated_metrics if name in raw}
        if split == TEST:  # Some of the validation examples have sized the sets.
            found |= task.conformal_metrics(scored, self.calibration, self.world)
        return {f"{prefix}/{name}": value for name, value in found.items()}

    def _ogb_accuracy(self, split: int) -> float:
        task = self.predictor.task
        scored = self.scored(self.examples.split == split)
        predicted = torch.cat([task.point_predictions(each, self.calibration) for each in scored.predictive.chunks()])
        pairs = torch.cat(self.world.gather(torch.stack([scored.labels, predicted])), dim=1)
        return official_accuracy(self.shards.manifest.name, *pairs.numpy())


def check_finite(predictive: Predictive, world: World) -> None:
    is_finite = [torch.column_stack(tuple(each)).isfinite().all(dim=1) for each in predictive.chunks()]
    broken = world.count(~torch.cat(is_finite))
    if broken:
        raise JobFailed(
            f"The predictions for {console.count(broken, 'node')} are not finite, so none are written. "
            "Train again with a lower train.learning_rate, or check data.scaling."
        )
