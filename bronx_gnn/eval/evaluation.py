"""One worker's share of the whole graph, and what a predictor makes of it."""

from dataclasses import dataclass, replace
from typing import Self

import torch
from jaxtyping import Bool
from torch import Tensor

from bronx_gnn import console
from bronx_gnn.datasets.catalogue import OGB_SIZES
from bronx_gnn.datasets.ogb_package import official_accuracy
from bronx_gnn.distributed.world import World
from bronx_gnn.errors import JobFailed
from bronx_gnn.eval.metrics import score
from bronx_gnn.eval.predictor import Predictor
from bronx_gnn.graph import on_disk
from bronx_gnn.graph.halo import Halo
from bronx_gnn.graph.local import LocalGraph, Nodes
from bronx_gnn.graph.split import SPLITS, TEST, TRAIN, VAL
from bronx_gnn.kernels import scratch
from bronx_gnn.model.folds import FOLDS
from bronx_gnn.partition.read.decode import Decoder
from bronx_gnn.partition.read.merged import exact_graph, parts_of
from bronx_gnn.partition.read.shards import Shards
from bronx_gnn.tasks.calibration import Calibration, Predictive, Scored


@dataclass(frozen=True)
class Evaluation:
    """Its methods are collective calls."""

    predictor: Predictor
    shards: Shards
    graph: LocalGraph
    halo: Halo | None
    world: World
    predictive: Predictive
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
        """A predictor that has no calibration gets one from this graph, and its measure of novelty too."""

        def outputs(graph: LocalGraph, halo: Halo | None, *, for_training_nodes: bool) -> list[Tensor]:
            folds = range(FOLDS if for_training_nodes and world.count(graph.nodes.trains) else 0)
            return [
                *([predictor.embeddings(graph, halo, folds)] if with_embeddings else []),
                *predictor.predictive(graph, halo, folds),
            ]

        shards = decoder.shards
        graph, halo = loaded or exact_graph(decoder, world, to_disk=predictor.from_disk)
        if predictor.calibration is None:
            training = (graph, halo)
            if shards.manifest.snapshots:
                training = exact_graph(decoder.seen_by("train"), world, to_disk=predictor.from_disk)
            predictor = predictor.with_novelty(*training, world)
            del training
        found = outputs(graph, halo, for_training_nodes=not shards.manifest.snapshots)
        for split in shards.manifest.snapshots:
            # Its nodes get what the graph said at its cut-off. They come in the same order there.
            code = SPLITS.index(split)
            earlier, its_halo = exact_graph(decoder.seen_by(split), world, to_disk=predictor.from_disk)
            for values, own in zip(found, outputs(earlier, its_halo, for_training_nodes=code == TRAIN), strict=True):
                values[graph.nodes.split == code] = on_disk.take(own, earlier.nodes.split == code)
        scratch.release()
        predictive = Predictive(*found[-3:])
        check_finite(predictive, world)
        if predictor.calibration is None:
            predictor = predictor.calibrated_on(predictive, graph.nodes, world)
        evaluation = cls(predictor, shards, graph, halo, world, predictive, found[0] if with_embeddings else None)
        if world.leads:
            predictor.warn_of_calibration()
        return evaluation

    def with_nodes(self, nodes: Nodes) -> Self:
        """The same predictions, to be held against other labels or splits."""
        return replace(self, graph=replace(self.graph, nodes=nodes))

    def own_parts(self) -> dict[int, slice]:
        """Each with its rows among this worker's nodes. Not a collective call."""
        rows = {}
        start = 0
        for part in parts_of(self.world.rank, self.shards.num_parts, self.world.size):
            rows[part] = slice(start, start + self.shards.manifest.parts[part].nodes.rows)
            start = rows[part].stop
        return rows

    @property
    def calibration(self) -> Calibration:
        assert self.predictor.calibration is not None
        return self.predictor.calibration

    def scored(self, chosen: Bool[Tensor, " nodes"]) -> Scored:
        return Scored.among(self.predictive, self.graph.nodes, chosen)

    def metrics(self) -> dict[str, float]:
        metrics = score(self.predictor.task, self.predictive, self.graph.nodes, self.calibration, self.world)
        for name, split in (("val", VAL), ("test", TEST)):
            if self.shards.manifest.name in OGB_SIZES and f"{name}/accuracy" in metrics:
                metrics[f"{name}/ogb_accuracy"] = self._ogb_accuracy(split)
        testing = self.scored(self.graph.nodes.split == TEST)
        warning = self.predictor.task.coverage_warning(testing, self.calibration, self.world)
        if warning and self.world.leads:
            console.warn(warning)
        return metrics

    def _ogb_accuracy(self, split: int) -> float:
        task = self.predictor.task
        scored = self.scored(self.graph.nodes.split == split)
        predicted = torch.cat(
            [task.point_predictions(each, self.calibration) for each in scored.predictive.stretches()]
        )
        pairs = torch.cat(self.world.gather(torch.stack([scored.labels, predicted])), dim=1)
        return official_accuracy(self.shards.manifest.name, *pairs.numpy())


def check_finite(predictive: Predictive, world: World) -> None:
    is_finite = [torch.column_stack(tuple(each)).isfinite().all(dim=1) for each in predictive.stretches()]
    broken = world.count(~torch.cat(is_finite))
    if broken:
        raise JobFailed(
            f"The predictions for {console.count(broken, 'node')} are not finite, so none are written. "
            "Train again with a lower train.learning_rate, or check data.scaling."
        )
