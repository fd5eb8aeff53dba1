"""Making the network that the settings describe, alike on every worker."""

import torch

from bronx_gnn import console
from bronx_gnn.config import dotted
from bronx_gnn.config.schema import Settings
from bronx_gnn.distributed.world import World
from bronx_gnn.graph.schema import Schema
from bronx_gnn.kernels.backends import choose_backend
from bronx_gnn.model.base import Model
from bronx_gnn.model.ensemble import Ensemble
from bronx_gnn.model.kinds import model_class
from bronx_gnn.tasks.base import task_for


def build_network(settings: Settings, schema: Schema, world: World, *, may_import: bool = False) -> Model:
    """Build the network. A collective call. The first weights are drawn on the host, so every device gets the same."""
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
