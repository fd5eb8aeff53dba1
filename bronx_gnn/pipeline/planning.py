"""What can be decided, and refused, before training starts."""

import torch

from bronx_gnn import console
from bronx_gnn.config.resolve import Choices
from bronx_gnn.config.schema import Settings
from bronx_gnn.diffusion.backends import resolve_backend
from bronx_gnn.errors import BadInput
from bronx_gnn.graph.whole import Size
from bronx_gnn.partition.manifest import Manifest
from bronx_gnn.pipeline import sizing
from bronx_gnn.pipeline.defaults import Traits, settle
from bronx_gnn.pipeline.launch import leads


def settings_for_shards(choices: Choices, manifest: Manifest, before: Settings | None = None) -> Settings:
    traits = Traits.of_shards(manifest)
    settings = choices.settings(manifest.name, manifest.settings, before, traits.defaults)
    for key, value in manifest.settings.items():
        if choices.file.get(key, value) not in (value, "auto") and leads():
            console.warn(f"the settings file has {key}={choices.file[key]}, but the shards were made with {value}.")
    return settle(settings, traits)


def check_training(
    size: Size, classes: int, settings: Settings, device: torch.device, local_workers: int, workers: int
) -> None:
    resolve_backend(settings.diffusion.backend, device)
    needs = sizing.worker_memory(size, settings, workers, classes)
    sizing.check_workers(needs, settings, local_workers, on_gpu=device.type == "cuda")
    if settings.diffusion.solver == "dopri5" and settings.halo.mode == "exact" and workers > 1:
        raise BadInput(
            "diffusion.solver=dopri5 chooses its own steps, so it cannot span workers as halo.mode=exact does. "
            "Use one worker, halo.mode=sampled or diffusion.solver=series."
        )


def announce(settings: Settings, workers: int, device: str, threads: int) -> None:
    parts, mode = int(settings.partition.parts), settings.halo.mode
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
    elif mode == "sampled" and workers > settings.train.parts_per_step:
        idle = workers - settings.train.parts_per_step
        console.warn(f"{idle} of {workers} workers will sit idle. Set train.parts_per_step={workers}.")
