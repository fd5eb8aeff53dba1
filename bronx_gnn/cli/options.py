"""The options that commands share."""

from enum import StrEnum
from typing import Annotated

from typer import Argument, Option


class Device(StrEnum):
    auto = "auto"
    cpu = "cpu"
    cuda = "cuda"


class Preset(StrEnum):
    tuned = "tuned"
    paper = "paper"
    none = "none"


_SETTINGS = "Settings (later wins: preset, file, flags)"
_RESOURCES = "Resources"
_TRACKING = "Tracking"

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

PresetOption = Annotated[
    Preset | None, Option(help="Settings for the data set.", show_default="tuned", rich_help_panel=_SETTINGS)
]
Config = Annotated[str | None, Option(metavar="FILE.yaml", help="A file of settings.", rich_help_panel=_SETTINGS)]
Seed = Annotated[int | None, Option(metavar="S", help="Seeds the weights and the noise.", rich_help_panel=_SETTINGS)]
Set = Annotated[
    list[str] | None,
    Option("--set", metavar="KEY=VALUE", help="One setting. Repeat it for more.", rich_help_panel=_SETTINGS),
]

Workers = Annotated[int, Option(min=1, metavar="N", help="Workers on this machine.", rich_help_panel=_RESOURCES)]
DeviceOption = Annotated[Device, Option(help="With cuda, each worker takes one GPU.", rich_help_panel=_RESOURCES)]
Threads = Annotated[
    int | None,
    Option(
        min=1,
        metavar="T",
        help="Threads for each worker.",
        show_default="OMP_NUM_THREADS, or the cores shared out",
        rich_help_panel=_RESOURCES,
    ),
]
Scratch = Annotated[
    str | None,
    Option(
        metavar="DIR",
        envvar="BRONX_SCRATCH",
        help="For what does not fit in memory. It is best on a local SSD.",
        show_default="inside the shards' folder to partition, and otherwise the temporary folder",
        rich_help_panel=_RESOURCES,
    ),
]
FromDisk = Annotated[
    bool,
    Option("--from-disk", help="Partition and evaluate from disk, even if the graph fits.", rich_help_panel=_RESOURCES),
]
PeerTimeout = Annotated[
    float,
    Option(
        min=1,
        metavar="SECONDS",
        envvar="BRONX_PEER_TIMEOUT",
        help="Give up when another worker has been silent this long.",
        rich_help_panel=_RESOURCES,
    ),
]

Experiment = Annotated[
    str | None,
    Option(
        metavar="NAME",
        envvar="MLFLOW_EXPERIMENT_NAME",
        help="The MLflow experiment.",
        show_default="bronx",
        rich_help_panel=_TRACKING,
    ),
]
RunName = Annotated[
    str | None,
    Option(metavar="NAME", help="The run's name in MLflow.", show_default="the folder's", rich_help_panel=_TRACKING),
]
Tag = Annotated[
    list[str] | None, Option(metavar="KEY=VALUE", help="An MLflow tag. Repeat it for more.", rich_help_panel=_TRACKING)
]
NoTracking = Annotated[bool, Option("--no-tracking", help="Leave MLflow out.", rich_help_panel=_TRACKING)]
