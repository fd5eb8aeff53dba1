"""Putting together what a worker computes with: its decoder, the network, the trainer and the predictor."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from bronx_gnn import console
from bronx_gnn.config import dotted
from bronx_gnn.config.schema import Settings
from bronx_gnn.distributed.world import World
from bronx_gnn.errors import BadInput
from bronx_gnn.eval.predictor import Predictor
from bronx_gnn.graph.local import Nodes
from bronx_gnn.graph.schema import Schema
from bronx_gnn.graph.seen import SeenNodes
from bronx_gnn.kernels.backends import choose_backend
from bronx_gnn.model.base import Model
from bronx_gnn.model.components import Components, sample_size
from bronx_gnn.model.encoder import TableEncoder
from bronx_gnn.model.ensemble import Ensemble
from bronx_gnn.model.kinds import model_class
from bronx_gnn.model.objective import Objective
from bronx_gnn.model.regularisers import Totals
from bronx_gnn.noise.addressed import node_hash
from bronx_gnn.partition.read import merged
from bronx_gnn.partition.read.decode import Decoder
from bronx_gnn.partition.read.shards import Shards
from bronx_gnn.pipeline.jobs import Resources
from bronx_gnn.pipeline.plan import sizing
from bronx_gnn.pipeline.plan.checks import schema_for_run
from bronx_gnn.runs import checkpoint
from bronx_gnn.runs.checkpoint import Checkpoint
from bronx_gnn.runs.folder import RunFolder
from bronx_gnn.storage import files, scratch
from bronx_gnn.tasks.base import task_for
from bronx_gnn.train.feeds import ExactFeed, Feed, SampledFeed
from bronx_gnn.train.schedule import Schedule
from bronx_gnn.train.trainer import Trainer

_NODES_FOR_QUANTILES = 100_000

Piece = TypeVar("Piece")


def training_decoder(shards: Shards, settings: Settings) -> Decoder:
    manifest = shards.manifest
    schema = schema_for_run(manifest.name, manifest.graph_schema, manifest.splits["train"], settings)
    return Decoder(shards, schema, settings)


def verify_own_shards(shards: Shards, settings: Settings | None, world: World) -> None:
    """Check, and so fetch, the files that this worker will read, to train with `settings` or only to predict."""
    shards.verify(range(world.rank, shards.num_parts, world.size), contents=False)
    shards.verify(merged.parts_of(world.rank, shards.num_parts, world.size), ("nodes", "edges"))
    if settings is not None and settings.halo.mode == "sampled":
        schedule = Schedule(shards.num_parts, settings.train.parts_per_step, settings.seed)
        shards.verify(schedule.all_parts_of(world.rank, world.size))


def keys_and_splits(shards: Shards, world: World) -> tuple[np.ndarray, np.ndarray]:
    """Of all nodes. Each worker reads its own parts, which in S3 are all that it fetches. A collective call."""
    with world.checking():
        local = shards.keys_and_splits(merged.parts_of(world.rank, shards.num_parts, world.size))
    keys, splits = map(np.concatenate, zip(*world.gather(local), strict=True))
    return keys, splits


def without_spent_nodes(shards: Shards, seen: SeenNodes | None, world: World) -> Shards:
    """Give the shards with no node held out that the weights have learned from. A collective call."""
    if seen is None:
        return shards
    spent = int(seen.is_spent(*keys_and_splits(shards, world)).sum())
    if spent and world.leads:
        console.say(
            f"The weights have learned from, or were chosen by, {spent:,} of the validation and test nodes, so those "
            "are in no split. If they are other nodes, give them other ids."
        )
    return replace(shards, seen=seen) if spent else shards


def build_network(settings: Settings, schema: Schema, world: World, *, may_import: bool = False) -> Model:
    """A collective call. The first weights are drawn on the host, so they are the same for every device."""
    with world.checking():
        backend = choose_backend(settings.diffusion.backend, world.device)
        kind = model_class(settings.model.kind, may_import=may_import)
    options = dotted.flatten(settings)
    # Backends exchange halos in different pieces, so all workers need the same one.
    if len(set(world.gather(backend.name))) > 1:
        options["diffusion.backend"] = "torch"
        if world.leads:
            console.warn("a worker's backend has failed its self-check, so all of them take diffusion.backend=torch.")
    features = schema.features.width if schema.features else 0
    members = []
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(settings.seed)
        for _ in range(settings.model.members):
            members.append(kind(features, task_for(schema, settings).outputs, options))
            members[-1].adapt_to(schema)
    network = Ensemble(members) if len(members) > 1 else members[0]
    return network.to(world.device)


def build_trainer(decoder: Decoder, world: World, *, may_import: bool = False) -> Trainer:
    """A collective call."""
    settings = decoder.settings
    training = decoder.seen_by("train")
    feed = _feed(training, world)
    validation = _feed(decoder.seen_by("val"), world) if decoder.shards.manifest.snapshots else feed
    network = build_network(settings, decoder.schema, world, may_import=may_import)
    _fit_to_sample(network, training, world)
    manifest = training.shards.manifest
    totals = Totals(manifest.num_nodes, manifest.num_edges + manifest.num_nodes, manifest.splits["train"])
    objectives = [Objective(member, decoder.task, settings.train, totals) for member in network.members()]
    return Trainer(network, objectives, feed, validation, settings, world)


def _feed(decoder: Decoder, world: World) -> Feed:
    if decoder.settings.halo.mode == "sampled":
        return SampledFeed(decoder, decoder.settings, world)
    graph, halo = merged.exact_graph(decoder, world)
    return ExactFeed(graph.to(world.device), halo)


def _fit_to_sample(network: Model, decoder: Decoder, world: World) -> None:
    """Fit the bins and the principal components. A collective call."""
    members = network.members()
    nodes = decoder.shards.manifest.num_nodes
    encoders = [member.encoder for member in members if isinstance(member.encoder, TableEncoder)]
    if encoders:
        pieces = _sample(encoders[0].numbers, "quantiles", _NODES_FOR_QUANTILES / nodes, decoder, world)
        for encoder in encoders:
            encoder.fit(torch.cat(pieces))
    fitted = [module for module in network.modules() if isinstance(module, Components)]
    if fitted and decoder.schema.features is not None:
        share = sample_size(decoder.schema.features, nodes) / nodes
        sample = Nodes.joined(_sample(lambda chosen: chosen, "components", share, decoder, world))
        for components in fitted:
            components.fit(sample[sample.keys.argsort()])


def _sample(of: Callable[[Nodes], Piece], purpose: str, share: float, decoder: Decoder, world: World) -> list[Piece]:
    """A piece for each part, of the same nodes on every worker, whatever the cut."""
    local = []
    with world.checking():
        for part in merged.parts_of(world.rank, decoder.shards.num_parts, world.size):
            nodes = decoder.nodes([("nodes", part)])
            local.append(of(nodes[(node_hash(purpose, nodes.keys) < share).nonzero().squeeze(1)]))
    return [piece for pieces in world.gather(local) for piece in pieces]


def evaluates_from_disk(decoder: Decoder, resources: Resources, world: World) -> bool:
    """All workers do if any must. A collective call."""
    must = resources.from_disk
    with world.checking():
        backend = choose_backend(decoder.settings.diffusion.backend, world.device).name
        must = (
            sizing.check_evaluation(decoder.shards.manifest, decoder.schema, decoder.settings, world, backend) or must
        )
    from_disk = any(world.gather(must))
    if from_disk and world.leads:
        console.say(f"Evaluating from disk, in {scratch.folder()}")
    return from_disk


def build_predictor(
    weights: Mapping[str, Tensor],
    schema: Schema,
    settings: Settings,
    world: World,
    *,
    may_import: bool = False,
    from_disk: bool = False,
) -> Predictor:
    """One without a calibration, for a graph that is shared among the workers. A collective call.

    One that works `from_disk` runs on the CPU.
    """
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
    return Predictor(network.eval(), schema, settings, from_disk=from_disk)


def write_calibration(folder: RunFolder, predictor: Predictor, key: str) -> None:
    """What a predictor has been given besides its weights, for the run with this key."""
    assert predictor.calibration is not None
    if predictor.novelty is not None:
        checkpoint.save(folder.novelty, Checkpoint(predictor.novelty.tensors, {"run": key}))
    files.write(folder.calibration, predictor.calibration.model_dump_json() + "\n")
