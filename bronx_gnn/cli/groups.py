"""Options that go together, and reach a command as one argument."""

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any

from bronx_gnn.cli import options as o
from bronx_gnn.config.dotted import Flat
from bronx_gnn.config.resolve import SettingsSources
from bronx_gnn.errors import BadInput
from bronx_gnn.pipeline.jobs import DEFAULT_PEER_TIMEOUT, Resources
from bronx_gnn.storage.location import locate
from bronx_gnn.tracking.options import TrackingOptions

Command = Callable[..., Any]
Choose = Callable[[Flat], SettingsSources]
"""Takes the settings for which the command has flags of its own."""


def with_groups(**groups: Callable[..., Any]) -> Callable[[Command], Command]:
    """Add groups of options to a command. Each keyword names a parameter, and the function that makes it."""
    options = {name: inspect.signature(make).parameters for name, make in groups.items()}

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def wrapped(**given: Any) -> Any:
            made = {name: make(**{key: given.pop(key) for key in options[name]}) for name, make in groups.items()}
            return command(**made, **given)

        own = [each for name, each in inspect.signature(command).parameters.items() if name not in groups]
        shared = [each.replace(kind=each.KEYWORD_ONLY) for group in options.values() for each in group.values()]
        wrapped.__signature__ = inspect.Signature([*own, *shared])  # type: ignore[attr-defined]
        wrapped.__annotations__ = {each.name: each.annotation for each in (*own, *shared)}
        return wrapped

    return decorate


def settings(
    preset: o.PresetOption = None, config: o.Config = None, seed: o.Seed = None, overrides: o.Set = None
) -> Choose:
    return lambda named: SettingsSources.parse(preset, config, overrides or (), named | {"seed": seed})


def cpu_workers(
    workers: o.Workers = 1,
    threads: o.Threads = None,
    peer_timeout: o.PeerTimeout = DEFAULT_PEER_TIMEOUT,
    scratch: o.Scratch = None,
    from_disk: o.FromDisk = False,
) -> Resources:
    folder = locate(scratch) if scratch else None
    if not isinstance(folder, Path | None):
        raise BadInput(f"--scratch takes a local folder, not {folder}.")
    options = {"threads": threads, "peer_timeout": peer_timeout, "scratch": folder, "from_disk": from_disk}
    return Resources.model_validate({"workers": workers, "device": "cpu", **options})


@with_groups(on_cpus=cpu_workers)
def workers(on_cpus: Resources, device: o.DeviceOption = o.Device.auto) -> Resources:
    return on_cpus.model_copy(update={"device": device.value})


def one_worker(device: o.DeviceOption = o.Device.auto, threads: o.Threads = None) -> Resources:
    return Resources(device=device.value, threads=threads)


def tracking(
    experiment: o.Experiment = None,
    run_name: o.RunName = None,
    tag: o.Tag = None,
    no_tracking: o.NoTracking = False,
) -> TrackingOptions:
    return TrackingOptions.parse(experiment, run_name, tag or (), enabled=not no_tracking)
