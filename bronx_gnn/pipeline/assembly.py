"""Putting together what a worker computes with: its decoder and its trainer."""

from dataclasses import replace

import numpy as np
import torch

from bronx_gnn import console
from bronx_gnn.analysis.audit import Audit, audit
from bronx_gnn.analysis.evidence_trial import is_worth_weighing
from bronx_gnn.columns.components import sample_size
from bronx_gnn.config import dotted
from bronx_gnn.config.defaults import BASELINES
from bronx_gnn.config.schema import Settings
from bronx_gnn.distributed.world import World
from bronx_gnn.eval.network import build_network
from bronx_gnn.graph.seen import SeenNodes
from bronx_gnn.graph.split import TRAIN, VAL
from bronx_gnn.kernels.backends import choose_backend
from bronx_gnn.model.base import Model
from bronx_gnn.model.components import Components
from bronx_gnn.model.encoder import TableEncoder
from bronx_gnn.model.objective import Objective
from bronx_gnn.model.regularisers import Totals
from bronx_gnn.partition.manifest import OWN_TABLES
from bronx_gnn.partition.read import merged
from bronx_gnn.partition.read.decode import Decoder
from bronx_gnn.partition.read.shards import Shards
from bronx_gnn.pipeline.jobs import Resources
from bronx_gnn.pipeline.plan import sizing
from bronx_gnn.pipeline.plan.checks import schema_for_run
from bronx_gnn.storage import scratch
from bronx_gnn.train.feeds import ExactFeed, Feed, SampledFeed
from bronx_gnn.train.reach import within_reach
from bronx_gnn.train.schedule import Schedule
from bronx_gnn.train.trainer import Trainer

_NODES_FOR_QUANTILES = 100_000
_MOST_EDGES_TO_WEIGH = 5_000_000
"""Every worker goes over all edges several times for their scores. With more, that takes as long as the training."""
_FALSE_SHARE_WORTH_WEIGHING = 0.05


def training_decoder(shards: Shards, settings: Settings) -> Decoder:
    manifest = shards.manifest
    schema = schema_for_run(manifest.name, manifest.graph_schema, manifest.splits["train"], settings)
    return Decoder(shards, schema, settings)


def with_audit(decoder: Decoder, world: World, *, fits: bool = True) -> tuple[Decoder, Audit]:
    """Audit the edges, give the schema their evidence, and settle `model.evidence=auto`. A collective call."""
    found = audit(decoder, world, fits=fits)
    decoder = Decoder(decoder.shards, decoder.schema.model_copy(update={"evidence": found.evidence}), decoder.settings)
    settings = decoder.settings
    if settings.model.evidence == "auto":
        has_posterior = settings.model.kind not in (*BASELINES, "bronx-prior")
        is_noisy = (found.false_share or 0) >= _FALSE_SHARE_WORTH_WEIGHING
        is_affordable = decoder.shards.manifest.num_edges <= _MOST_EDGES_TO_WEIGH
        is_used = has_posterior and is_noisy and is_affordable and is_worth_weighing(decoder, world)
        settings = dotted.changed(settings, {"model.evidence": is_used})
    return replace(decoder, settings=settings), found


def verify_own_shards(shards: Shards, settings: Settings | None, world: World) -> None:
    """Check, and so fetch, the files that this worker will read, to train with `settings` or only to predict."""
    shards.verify(shards.parts[world.rank :: world.size], contents=False)
    shards.verify(shards.own_parts(world), OWN_TABLES)
    if settings is not None and settings.halo.mode == "sampled":
        for split in (TRAIN, VAL)[: shards.manifest.sections]:
            shards.verify(Schedule.of(shards.section(split), settings).all_parts_of(world.rank, world.size))


def seen_in(shards: Shards, world: World) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Gather `Shards.seen_in` of all parts. In S3, each worker fetches only its own. A collective call."""
    with world.checking():
        local = shards.seen_in(shards.own_parts(world))
    keys, splits, node_keys = map(np.concatenate, zip(*world.gather(local), strict=True))
    return keys, splits, node_keys


def without_spent_nodes(shards: Shards, seen: SeenNodes | None, world: World) -> Shards:
    """Give the shards with no example held out that the weights have learned from. A collective call."""
    if seen is None:
        return shards
    spent = int(seen.is_spent(*seen_in(shards, world)[:2]).sum())
    if spent and world.leads:
        console.say(
            f"The weights have learned from, or were chosen by, {spent:,} of the validation and test nodes, so those "
            "are in no split. If they are other nodes, give them other ids."
        )
    return replace(shards, seen=seen) if spent else shards


def build_trainer(decoder: Decoder, world: World, *, may_import: bool = False) -> Trainer:
    """Build the network, its feeds and its optimisers. A collective call."""
    settings = decoder.settings
    training = decoder.section(TRAIN)
    manifest = decoder.shards.manifest
    feed = _feed(training, world)
    validation = feed if manifest.sections == 1 else _feed(decoder.section(VAL), world)
    network = build_network(settings, decoder.schema, world, may_import=may_import)
    nodes, edges = manifest.size_of(training.shards.parts)
    _fit_to_sample(network, training, nodes, world)
    if settings.halo.mode == "sampled":
        nodes, edges = manifest.size_of(Schedule.of(training.shards, settings).parts)
    # A baseline's statistics and its KL may be those of all nodes.
    if isinstance(feed, ExactFeed) and isinstance(validation, ExactFeed) and settings.model.kind not in BASELINES:
        hops = len(network.reach())
        examples = validation.graph.examples
        validation = within_reach(validation, examples[examples.split == VAL], hops, world)
        if not settings.train.learns_from_all_nodes:
            feed = within_reach(feed, feed.graph.examples.training, hops, world)
            graph = feed.graph
            nodes, edges = world.sum(torch.tensor([graph.num_owned, graph.num_owned_edges - graph.num_owned])).tolist()
    totals = Totals(nodes, edges + nodes, manifest.splits["train"])
    objectives = [Objective(member, decoder.task, settings.train, totals) for member in network.members()]
    return Trainer(network, objectives, feed, validation, settings, world)


def _feed(decoder: Decoder, world: World) -> Feed:
    if decoder.settings.halo.mode == "sampled":
        return SampledFeed(decoder, decoder.settings, world)
    graph, halo = merged.exact_graph(decoder, world)
    return ExactFeed(graph.to(world.device), halo)


def _fit_to_sample(network: Model, decoder: Decoder, nodes: int, world: World) -> None:
    """Fit the bins and the principal components. A collective call."""
    encoders = [member.encoder for member in network.members() if isinstance(member.encoder, TableEncoder)]
    if encoders:
        sample = decoder.sample("quantiles", _NODES_FOR_QUANTILES / nodes, world, encoders[0].only_amounts)
        for encoder in encoders:
            encoder.fit(sample)
    fitted = [module for module in network.modules() if isinstance(module, Components)]
    if fitted and decoder.schema.features is not None:
        share = sample_size(decoder.schema.features, nodes) / nodes
        sample = decoder.sample("components", share, world)
        for components in fitted:
            components.fit(sample[sample.keys.argsort()])


def evaluates_from_disk(decoder: Decoder, resources: Resources, world: World) -> bool:
    """Decide whether to evaluate from disk. All workers do if any must. A collective call."""
    with world.checking():
        backend = choose_backend(decoder.settings.diffusion.backend, world.device).name
        must = sizing.check_evaluation(decoder.shards.manifest, decoder.schema, decoder.settings, world, backend)
    from_disk = any(world.gather(must or resources.from_disk))
    if from_disk and world.leads:
        console.say(f"Evaluating from disk, in {scratch.folder()}")
    return from_disk
