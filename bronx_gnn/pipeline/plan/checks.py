"""What is refused, or pointed out, before training starts."""

import torch

from bronx_gnn import console
from bronx_gnn.config.resolve import SettingsSources
from bronx_gnn.config.schema import Settings
from bronx_gnn.errors import BadInput
from bronx_gnn.graph.schema import Schema
from bronx_gnn.graph.whole import Size
from bronx_gnn.partition.manifest import Manifest
from bronx_gnn.pipeline.plan import sizing
from bronx_gnn.tasks.base import format_of, task_class, task_for


def schema_for_run(name: str, of_graph: Schema, train_nodes: int, settings: Settings) -> Schema:
    """The schema that a new run takes as its own. A graph that cannot be trained on is refused."""
    schema = with_own_labels(name, of_graph, train_nodes, settings)
    if settings.model.likeness and schema.edges_differ:
        raise BadInput(f"model.likeness is for one kind of node and of edge, and {name} has relations. Leave it out.")
    groups = {}
    for group, features in schema.groups.items() if settings.takes_features else ():
        features = features.model_copy(update={"by_name": settings.data.noise_keys == "id"})
        groups[group] = features.pooling_rare() if settings.model.blocks else features
    return schema.with_groups(groups)


def with_own_labels(name: str, schema: Schema, train_nodes: int, settings: Settings) -> Schema:
    """Add the positive class and the classes' weights that the settings choose."""
    check_trainable(name, schema, train_nodes)
    return schema.with_labels(task_class(schema.labels.task).choose(schema.labels, settings))


def check_trainable(name: str, schema: Schema, train_nodes: int) -> None:
    if not train_nodes:
        raise BadInput(f"{name} has no training labels. Label some nodes.")
    format_of(schema).check_trainable(schema.labels, name)


def warn_of_overridden(sources: SettingsSources, manifest: Manifest) -> None:
    for key, value in manifest.settings.items():
        if sources.file.get(key, value) not in (value, "auto"):
            console.warn(f"the settings file has {key}={sources.file[key]}, but the shards were made with {value}.")


def check_training(
    size: Size, schema: Schema, settings: Settings, device: torch.device, backend: str, local_workers: int, workers: int
) -> None:
    needs = sizing.worker_memory(size, settings, workers, task_for(schema, settings).outputs, backend, schema)
    sizing.check_workers(needs, settings, local_workers, device)
    if settings.diffusion.solver == "dopri5" and settings.halo.mode == "exact" and workers > 1:
        raise BadInput(
            "diffusion.solver=dopri5 chooses its own steps, so it cannot span workers as halo.mode=exact does. "
            "Use one worker, halo.mode=sampled or diffusion.solver=series."
        )


def announce(settings: Settings, parts_per_step: int, workers: int, device: str, threads: int) -> None:
    parts = int(settings.partition.parts)
    mode = settings.halo.mode
    console.say(
        f"Training on {console.count(parts, 'part')} with {mode} halos: "
        f"{console.count(workers, 'worker')} on {device}, {console.count(threads, 'thread')} each"
    )
    if mode == "sampled" and settings.halo.size > settings.halo.candidates:
        console.warn(
            f"halos are held to the stored candidates, {settings.halo.candidates} of a part. Raise halo.candidates."
        )
    if workers > parts:
        console.warn(f"{workers - parts} of {workers} workers have no part and will sit idle. Raise --parts.")
    elif mode == "sampled" and workers > parts_per_step:
        idle = workers - parts_per_step
        console.warn(f"{idle} of {workers} workers will sit idle. Set train.parts_per_step={workers}.")
