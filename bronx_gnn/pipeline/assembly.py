"""Putting together what a worker computes with: the network, its graph and its trainer."""

import torch
import torch.distributed as dist

from bronx_gnn.config import resolve
from bronx_gnn.config.schema import Settings
from bronx_gnn.diffusion.backends import choose_backend
from bronx_gnn.diffusion.halo import HaloExchange
from bronx_gnn.graph.vocabulary import Vocabulary
from bronx_gnn.model.base import Model
from bronx_gnn.model.kinds import model_class
from bronx_gnn.model.likelihoods import likelihood_for
from bronx_gnn.model.objective import Objective, Totals
from bronx_gnn.partition import merged
from bronx_gnn.partition.decode import Decoder
from bronx_gnn.partition.shards import Shards
from bronx_gnn.pipeline.classes import vocabulary_for
from bronx_gnn.train.feeds import ExactFeed, Feed, SampledFeed
from bronx_gnn.train.schedule import Schedule
from bronx_gnn.train.trainer import Trainer
from bronx_gnn.world import World


def training_decoder(shards: Shards, settings: Settings) -> Decoder:
    return Decoder(shards, vocabulary_for(shards.manifest, settings), settings.data.scaling)


def verify_own_shards(shards: Shards, settings: Settings | None, world: World) -> None:
    """Check, and so fetch, the files that this worker will read, to train with `settings` or only to predict."""
    shards.verify(range(world.rank, shards.num_parts, world.size), contents=False)
    shards.verify(merged.parts_of(world.rank, shards.num_parts, world.size), ("nodes", "edges"))
    if settings is not None and settings.halo.mode == "sampled":
        schedule = Schedule(shards.num_parts, settings.train.parts_per_step, settings.seed)
        shards.verify(schedule.all_parts_of(world.rank, world.size))


def build_network(settings: Settings, vocabulary: Vocabulary, world: World, *, may_import: bool = False) -> Model:
    """A collective call. The first weights are drawn on the host, so they are the same for every device."""
    with world.checking():
        backend = choose_backend(settings.diffusion.backend, world.device)
        kind = model_class(settings.model.kind, may_import=may_import)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(settings.seed)
        features = vocabulary.features.width if vocabulary.features else 0
        network = kind(features, likelihood_for(vocabulary).outputs, resolve.flatten(settings))
    # Backends exchange halos in different pieces, so if one worker's has failed its self-check, all fall back.
    if len(set(world.gather(type(backend).__name__))) > 1:
        network.backend_name = "torch"
    return network.to(world.device)


def exact_graph(decoder: Decoder, world: World) -> ExactFeed:
    """This worker's share of the whole graph, on the host. A collective call."""
    with world.checking():
        graph, halo_ids, halo_owners = merged.merge(decoder, world.rank, world.size)
    if world.size == 1:
        return ExactFeed(graph, None)
    # A group of its own: DDP's exchanges run in the background, and would interleave differently on each rank.
    ids = (tensor.to(world.device) for tensor in (graph.nodes.ids, halo_ids, halo_owners))
    return ExactFeed(graph, HaloExchange(*ids, num_edges=graph.num_owned_edges, group=dist.new_group()))


def build_trainer(decoder: Decoder, settings: Settings, world: World, *, may_import: bool = False) -> Trainer:
    feed: Feed
    if settings.halo.mode == "exact":
        on_host = exact_graph(decoder, world)
        feed = ExactFeed(on_host.graph.to(world.device), on_host.halo)
    else:
        feed = SampledFeed(decoder, settings, world)
    manifest, network = (
        decoder.shards.manifest,
        build_network(settings, decoder.vocabulary, world, may_import=may_import),
    )
    totals = Totals(manifest.num_nodes, manifest.num_edges + manifest.num_nodes, manifest.splits["train"])
    return Trainer(Objective(network, decoder.vocabulary, settings.train, totals), feed, settings, world)
