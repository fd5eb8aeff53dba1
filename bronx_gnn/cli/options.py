"""The options that commands share, and the groups of them that reach a command as one argument."""

import functools
import inspect
from collections.abc import Callable
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from bronx_gnn.config.dotted import Flat
from bronx_gnn.config.resolve import SettingsSources
from bronx_gnn.config.schema import Tables
from bronx_gnn.errors import BadInput
from bronx_gnn.pipeline.jobs import DEFAULT_PEER_TIMEOUT, Resources
from bronx_gnn.storage.location import Location, locate
from bronx_gnn.tracking.options import TrackingOptions


class Device(StrEnum):
    auto = "auto"
    cpu = "cpu"
    cuda = "cuda"


class Preset(StrEnum):
    tuned = "tuned"
    paper = "paper"
    none = "none"


_setting_option = functools.partial(Option, rich_help_panel="Settings (later wins: preset, file, flags)")
_resource_option = functools.partial(Option, rich_help_panel="Resources")
_tracking_option = functools.partial(Option, rich_help_panel="Tracking")

SOURCE_HELP = (
    "A data set's name (generated, cora, citeseer, pubmed, coauthor-cs, amazon-photo, ogbn-arxiv, ogbn-products, "
    "ogbn-papers100M), an .npz file, an OGB folder, or shards."
)

ShardsArgument = Annotated[str, Argument(metavar="SHARDS", help="A folder that `bronx partition` wrote.")]
Parts = Annotated[int | None, Option(min=1, metavar="K", help="Parts to cut.", show_default="by the graph's size")]
Assignment = Annotated[str | None, Option(metavar="FILE", help="The part of each node, in place of METIS.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace what bronx wrote in --out before.")]
Resume = Annotated[
    bool, Option("--resume", help="Continue from the last checkpoint in --out, or start if it has none.")
]
DryRun = Annotated[
    bool, Option("--dry-run", help="Print how a database was understood, and the memory and disk needed. Then stop.")
]
RunArgument = Annotated[str, Argument(metavar="RUN", help="A folder that `bronx run` or `bronx train` wrote.")]
TrainedRun = Annotated[
    str, Argument(metavar="RUN", help="A run's folder, runs:/<id>, models:/NAME@ALIAS or models:/NAME/VERSION.")
]
OtherShards = Annotated[
    str | None, Option("--shards", metavar="SHARDS", help="The graph to score.", show_default="the run's own")
]
SetEval = Annotated[
    list[str] | None, Option("--set", metavar="KEY=VALUE", help="An eval.* setting, or one for the tables. Repeatable.")
]
InitFrom = Annotated[
    str | None, Option(metavar="RUN", help="Start from this run's weights, settings and way of reading the graph.")
]
AllowImport = Annotated[
    bool, Option("--allow-import", help="Import and run the class that a file or a run names in model.kind.")
]
Json = Annotated[bool, Option("--json", help="Print JSON.")]

PresetOption = Annotated[Preset | None, _setting_option(help="Settings for the data set.", show_default="tuned")]
Config = Annotated[str | None, _setting_option(metavar="FILE.yaml", help="A file of settings.")]
Seed = Annotated[int | None, _setting_option(metavar="S", help="Seeds the weights and the noise.")]
Set = Annotated[
    list[str] | None, _setting_option("--set", metavar="KEY=VALUE", help="One setting. Repeat it for more.")
]

Workers = Annotated[int, _resource_option(min=1, metavar="N", help="Workers on this machine.")]
DeviceOption = Annotated[Device, _resource_option(help="With cuda, each worker takes one GPU.")]
Threads = Annotated[
    int | None,
    _resource_option(
        min=1, metavar="T", help="Threads for each worker.", show_default="OMP_NUM_THREADS, or the cores shared out"
    ),
]
Scratch = Annotated[
    str | None,
    _resource_option(
        metavar="DIR",
        envvar="BRONX_SCRATCH",
        help="For what does not fit in memory. It is best on a local SSD.",
        show_default="inside the shards' folder to partition, and otherwise the temporary folder",
    ),
]
FromDisk = Annotated[
    bool, _resource_option("--from-disk", help="Partition and evaluate from disk, even if the graph fits.")
]
PeerTimeout = Annotated[
    float,
    _resource_option(
        min=1,
        metavar="SECONDS",
        envvar="BRONX_PEER_TIMEOUT",
        help="Give up when another worker has been silent this long.",
    ),
]

Experiment = Annotated[
    str | None,
    _tracking_option(
        metavar="NAME", envvar="MLFLOW_EXPERIMENT_NAME", help="The MLflow experiment.", show_default="bronx"
    ),
]
RunName = Annotated[
    str | None, _tracking_option(metavar="NAME", help="The run's name in MLflow.", show_default="the folder's")
]
Tag = Annotated[list[str] | None, _tracking_option(metavar="KEY=VALUE", help="An MLflow tag. Repeat it for more.")]
NoTracking = Annotated[bool, _tracking_option("--no-tracking", help="Leave MLflow out.")]

Command = Callable[..., Any]
Choose = Callable[[Flat], SettingsSources]
"""Takes the settings for which the command has flags of its own."""


def located(path: str | None) -> Location | None:
    return locate(path) if path else None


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


def settings(preset: PresetOption = None, config: Config = None, seed: Seed = None, overrides: Set = None) -> Choose:
    return lambda named: SettingsSources.parse(preset, config, overrides or (), named | {"seed": seed})


def cpu_workers(
    workers: Workers = 1,
    threads: Threads = None,
    peer_timeout: PeerTimeout = DEFAULT_PEER_TIMEOUT,
    scratch: Scratch = None,
    from_disk: FromDisk = False,
) -> Resources:
    folder = located(scratch)
    if not isinstance(folder, Path | None):
        raise BadInput(f"--scratch takes a local folder, not {folder}.")
    options = {"threads": threads, "peer_timeout": peer_timeout, "scratch": folder, "from_disk": from_disk}
    return Resources.model_validate({"workers": workers, "device": "cpu", **options})


@with_groups(on_cpus=cpu_workers)
def workers(on_cpus: Resources, device: DeviceOption = Device.auto) -> Resources:
    return on_cpus.model_copy(update={"device": device.value})


def one_worker(device: DeviceOption = Device.auto, threads: Threads = None) -> Resources:
    return Resources(device=device.value, threads=threads)


def tracking(
    experiment: Experiment = None,
    run_name: RunName = None,
    tag: Tag = None,
    no_tracking: NoTracking = False,
) -> TrackingOptions:
    return TrackingOptions.parse(experiment, run_name, tag or (), enabled=not no_tracking)


_PLACEHOLDERS = {
    "database": "FOLDER|FILE|URL",
    "edges": "[RELATION=]FILE",
    "nodes": "[KIND=]FILE",
    "examples": "FILE",
    "example_ids": "[KIND=]A[,B]",
    "label": "COLUMN",
    "links": "RELATION|all",
    "id": "COLUMN",
    "feature_file": "[KIND=]FILE",
    "feature_columns": "A,B",
    "drop_columns": "A,B",
    "categorical": "A,B",
    "text": "A,B",
    "node_type": "COLUMN",
    "split": "COLUMN",
    "time": "A,B",
    "val_from": "TIME",
    "test_from": "TIME",
    "observe": "DURATION|all",
    "as_of": "TIME|now|last|own",
    "edge_columns": "FROM,TO",
    "edge_weight": "COLUMN",
    "edge_type": "COLUMN",
    "edge_features": "A,B",
    "outcomes": "A,B",
    "edge_time": "A,B",
    "directed": None,
}
_FILES = ("edges", "nodes", "examples", "feature_file")
_LISTS = [name for name, placeholder in _PLACEHOLDERS.items() if placeholder == "A,B"]


def table_settings(**options: Any) -> Flat:
    """A group of options, with a flag for each `tables.*` setting."""
    joined = {name: ",".join(options[name] or ()) for name in _LISTS}
    return {f"tables.{name}": value or None for name, value in (options | joined).items()}


def _parameter(name: str) -> inspect.Parameter:
    meaning = " ".join(str(Tables.model_fields[name].description).split())
    placeholder = _PLACEHOLDERS[name]
    option = Option(
        f"--{name.replace('_', '-')}", metavar=placeholder, help=meaning, rich_help_panel="Tables, in place of SOURCE"
    )
    kind: Any = list[str] | None if name in (*_FILES, *_LISTS) else str | None if placeholder else bool
    default = None if placeholder else False
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=Annotated[kind, option])


table_settings.__signature__ = inspect.Signature(list(map(_parameter, _PLACEHOLDERS)))  # type: ignore[attr-defined]
