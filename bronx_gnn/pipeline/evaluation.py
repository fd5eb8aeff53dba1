"""The last stage: the exact posterior predictive of a trained network, and what is made from it."""

import contextlib
from dataclasses import dataclass

import pyarrow.parquet as pq
import torch

from bronx_gnn.config.schema import Settings
from bronx_gnn.datasets.catalogue import OGB_SIZES
from bronx_gnn.datasets.ogb_package import official_accuracy
from bronx_gnn.errors import BadInput
from bronx_gnn.eval.metrics import Tally, in_split
from bronx_gnn.eval.predictions import prediction_table
from bronx_gnn.eval.predictive import Predictive, predict
from bronx_gnn.graph.split import TEST, VAL
from bronx_gnn.model.network import Bronx
from bronx_gnn.partition import merged
from bronx_gnn.partition.decode import Decoder
from bronx_gnn.partition.shards import Shards
from bronx_gnn.pipeline.assembly import build_network, exact_graph, verify_own_shards
from bronx_gnn.pipeline.jobs import EvalJob, Metrics
from bronx_gnn.runs import checkpoint
from bronx_gnn.runs.folder import RunFolder
from bronx_gnn.storage import files
from bronx_gnn.storage.location import Location, locate
from bronx_gnn.train.feeds import ExactFeed
from bronx_gnn.world import World


@dataclass(frozen=True)
class Evaluation:
    predictive: Predictive
    """For this worker's nodes."""
    tallies: dict[str, Tally]
    """For the whole graph."""

    metrics: Metrics


def evaluate(network: Bronx, exact: ExactFeed, settings: Settings, dataset: str, world: World) -> Evaluation:
    predictive = predict(network, exact.graph, exact.halo, settings.seed, settings.eval.samples)
    tallies: dict[str, Tally] = {}
    metrics: Metrics = {}
    for name, split in (("val", VAL), ("test", TEST)):
        scored = in_split(predictive.probabilities, exact.graph.nodes, split)
        tallies[name] = Tally.of([scored], network.classes, world)
        metrics |= tallies[name].metrics(name)
        if dataset in OGB_SIZES and f"{name}/accuracy" in metrics:
            pairs = torch.cat(world.gather(torch.stack([scored.labels, scored.probabilities.argmax(1)]).cpu()), dim=1)
            metrics[f"{name}/ogb_accuracy"] = official_accuracy(dataset, *pairs.numpy())
    return Evaluation(predictive, tallies, metrics)


def run_evaluation(job: EvalJob, world: World) -> Metrics:
    folder = RunFolder(locate(job.run))
    info, settings, weights = world.from_leader(
        lambda: (folder.info(), folder.settings(), checkpoint.load(folder.best_checkpoint).tensors)
    )
    with world.checking():
        shards = Shards.open(job.shards or folder.shards_of(info))
        if job.shards is None and shards.manifest.fingerprint != info.fingerprint:
            raise BadInput(f"{shards.folder} has changed since the run. To score it as it is, name it with --shards.")
        verify_own_shards(shards, None, world)
        decoder = Decoder(shards, info.vocabulary, settings.data.scaling)
    world.agree({"the shards": shards.manifest.fingerprint})
    network = build_network(settings, info.vocabulary, world)
    try:
        network.load_state_dict(weights)
    except RuntimeError:
        raise BadInput(f"{folder.config} does not describe {folder.best_checkpoint}. Undo any edit to it.") from None
    return evaluate(network, exact_graph(decoder, world), settings, shards.manifest.name, world).metrics


def write_predictions(path: Location, predictive: Predictive, decoder: Decoder, world: World) -> None:
    """One file, with rows in the order of the parts on any number of workers. The leader holds one part at a time."""
    shards, first_row = decoder.shards, 0
    with contextlib.ExitStack() as stack:
        writer = None
        for part in range(shards.num_parts):
            owner = merged.owner_of(part, shards.num_parts, world.size)
            if owner == world.rank:
                known = shards.read("nodes", part, ["node_id", "split", "label"])
                rows = slice(first_row, first_row := first_row + len(known))
                table = prediction_table(
                    known, Predictive(*(each[rows] for each in predictive)), decoder.vocabulary.classes
                )
                if not world.leads:
                    world.send_to_leader(table)
            elif world.leads:
                table = world.receive(owner)
            if world.leads:
                if writer is None:
                    partial = stack.enter_context(files.atomic_file(path))
                    writer = stack.enter_context(
                        pq.ParquetWriter(partial, table.schema, use_dictionary=["split", "label", "prediction"])
                    )
                writer.write_table(table)
