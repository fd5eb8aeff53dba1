"""`bronx eval`, `predict`, `explain` and `suggest`."""

import json
import re
import time
from collections.abc import Iterable, Mapping
from typing import Annotated, Any

from typer import Option, Typer

from bronx_gnn.cli import options as o
from bronx_gnn.config import resolve
from bronx_gnn.config.dotted import Flat
from bronx_gnn.config.resolve import SettingsSources
from bronx_gnn.distributed.ranks import leads, one_of_many
from bronx_gnn.errors import BadInput
from bronx_gnn.pipeline.jobs import (
    MOST_PARTNERS,
    MOST_SUGGESTIONS,
    EvalJob,
    ExplainJob,
    PredictJob,
    Resources,
    SuggestJob,
)
from bronx_gnn.pipeline.launch.torchrun import launch
from bronx_gnn.runs.folder import RunFolder
from bronx_gnn.storage.layout import check_writable
from bronx_gnn.storage.location import Location, locate
from bronx_gnn.tracking.options import TrackingOptions, is_in_mlflow

app = Typer()


@app.command("eval")
@o.with_groups(resources=o.workers, tracking=o.tracking, tables=o.table_settings)
def evaluate(
    resources: Resources,
    tracking: TrackingOptions,
    tables: Flat,
    run: o.TrainedRun,
    shards: o.OtherShards = None,
    labels: Annotated[
        str | None, Option(metavar="FILE", help="Ids with labels that have come later. They are the test nodes.")
    ] = None,
    out: Annotated[
        str | None,
        Option(
            metavar="DIR",
            help="For the report, which also goes to MLflow.",
            show_default="with --labels, runs/eval-<time>",
        ),
    ] = None,
    recalibrate: Annotated[
        bool, Option("--recalibrate", help="Make --out a copy of the run that is calibrated on those labels.")
    ] = False,
    as_json: o.Json = False,
    overrides: o.SetEval = None,
    allow_import: o.AllowImport = False,
) -> None:
    """Score a run's best weights on the whole graph. It also runs under torchrun."""
    folder = locate(out or time.strftime("runs/eval-%Y%m%d-%H%M%S")) if labels or out or recalibrate else None
    late = o.located(labels)
    _check_exist([late] if leads() else [])
    common = _common(run, shards, tables, overrides, allow_import)
    job = EvalJob(**common, out=folder, labels=late, recalibrate=recalibrate, tracking=tracking, resources=resources)
    metrics = launch(job)
    if leads() and as_json:
        print(json.dumps(metrics, indent=1))
    elif leads():
        print_metrics(metrics)
        if folder is not None:
            print(f"\nThe report{' and the recalibrated run are' if recalibrate else ' is'} in {folder}")


@app.command()
@o.with_groups(resources=o.workers, tables=o.table_settings)
def predict(
    resources: Resources,
    tables: Flat,
    run: o.TrainedRun,
    out: Annotated[
        str, Option(metavar="FILE", help="A row for each node, as .parquet, .csv or a FOLDER/ of Parquet files.")
    ],
    edges_out: Annotated[str | None, Option(metavar="FILE", help="A row for each edge, with its posterior.")] = None,
    shards: o.OtherShards = None,
    only: Annotated[
        str | None,
        Option(metavar="IDS_FILE", help="Score just these nodes, from their neighbourhood where that is quicker."),
    ] = None,
    top: Annotated[
        int | None,
        Option(metavar="K", min=1, max=MOST_PARTNERS, help="For links, give each source's likeliest new partners."),
    ] = None,
    embeddings: Annotated[bool, Option("--embeddings", help="Add each node's mean hidden state.")] = False,
    coverage: Annotated[
        float | None, Option(metavar="SHARE", help="Of the conformal sets.", show_default="the run's eval.coverage")
    ] = None,
    overrides: o.SetEval = None,
    overwrite: o.Overwrite = False,
    allow_import: o.AllowImport = False,
) -> None:
    """Write each node's calibrated prediction and how far to trust it. It also runs under torchrun."""
    file = locate(out)
    is_folder = out.endswith("/")
    if (only or top) and (edges_out or is_folder or resources.workers > 1 or one_of_many()):
        option = "--top" if top else "--only"
        raise BadInput(
            f"{option} writes one file in one process. Leave out --edges-out and --workers, and name a file."
        )
    if top and (embeddings or tables["tables.examples"]):
        raise BadInput(
            "--top chooses its own pairs. Leave out --examples and --embeddings, and name sources with --only."
        )
    if leads():
        check_writable(file.parent)
        if only and not locate(only).exists():
            raise BadInput(f"{only} does not exist. --only takes a file, with an id on each line.")
    stem = re.sub(r"(?i)\.(parquet|csv|csv\.gz)$", "", file.name)
    job = PredictJob(
        **_common(run, shards, tables | {"eval.coverage": coverage}, overrides, allow_import),
        out=file,
        is_folder=is_folder,
        edges_out=o.located(edges_out),
        drift_out=file.parent / f"{stem}.drift.csv",
        only=o.located(only),
        embeddings=embeddings,
        top=top,
        overwrite=overwrite,
        resources=resources,
    )
    launch(job)
    if leads():
        print(f"The predictions are in {out}" + (f", and the edges in {edges_out}" if edges_out else ""))


@app.command()
@o.with_groups(tables=o.table_settings)
def explain(
    tables: Flat,
    run: o.TrainedRun,
    node: Annotated[str, Option(metavar="ID", help="Or KIND=ID, where several kinds have that id.")],
    out: Annotated[str, Option(metavar="DIR", help="For edges.csv, features.csv and neighbourhood.png.")],
    shards: o.OtherShards = None,
    overrides: o.SetEval = None,
    overwrite: o.Overwrite = False,
    allow_import: o.AllowImport = False,
) -> None:
    """Find the edges and the columns that have moved one node's prediction."""
    if one_of_many():
        raise BadInput("`explain` runs in one process. Leave out torchrun.")
    common = _common(run, shards, tables, overrides, allow_import)
    launch(ExplainJob(**common, node=node, out=locate(out), overwrite=overwrite, resources=Resources(device="cpu")))
    print(f"The explanation is in {out}")


@app.command()
@o.with_groups(resources=o.workers, tables=o.table_settings)
def suggest(
    resources: Resources,
    tables: Flat,
    run: o.TrainedRun,
    count: Annotated[int, Option(metavar="N", min=1, max=MOST_SUGGESTIONS, help="How many nodes.")],
    out: Annotated[str, Option(metavar="FILE", help="A row for each, the most useful first, as .csv or .parquet.")],
    shards: o.OtherShards = None,
    overrides: o.SetEval = None,
    overwrite: o.Overwrite = False,
    allow_import: o.AllowImport = False,
) -> None:
    """Choose the unlabelled nodes to label next, by doubt and spread over the graph. It also runs under torchrun."""
    common = _common(run, shards, tables, overrides, allow_import)
    launch(SuggestJob(**common, count=count, out=locate(out), overwrite=overwrite, resources=resources))
    if leads():
        print(f"The nodes to label are in {out}")


def _common(run: str, shards: str | None, named: Flat, overrides: o.SetEval, allow_import: bool) -> dict[str, Any]:
    """Give the fields of a `ScoringJob`."""
    choices = SettingsSources.parse(None, None, overrides or (), named)
    graph = choices.of_the_graph()
    if graph.flags.keys() & {"tables.examples", "tables.as_of"}:
        graph.flags["data.source"] = resolve.TABLES  # Without others, they are the run's own.
    if graph.flags and ("data.source" not in graph.flags or shards):
        raise BadInput(f"{next(iter(graph.flags))} is for tables. Give them with --edges and --nodes, and no --shards.")
    changes = resolve.eval_changes({key: value for key, value in choices.flags.items() if key not in graph.flags})
    check_run(run)
    _check_exist([o.located(shards), *resolve.table_files(graph.flags)])
    return {
        "run": run,
        "shards": o.located(shards),
        "graph": graph if graph.flags else None,
        "changes": changes,
        "allow_import": allow_import,
    }


def check_run(run: str | None) -> None:
    """Refuse a missing run before torch is imported, which is slow. Only the first machine needs to see it."""
    if run is not None and leads() and not is_in_mlflow(run):
        RunFolder.for_reading(locate(run)).info()


def _check_exist(paths: Iterable[Location | None]) -> None:
    """Refuse a wrong path at once. Whatever reads it would too, but only after torch has been imported."""
    for path in filter(None, paths):
        if not path.exists():
            raise BadInput(f"{path} does not exist. Check the path.")


def print_metrics(metrics: Mapping[str, float]) -> None:
    splits = [split for split in ("val", "test") if f"{split}/nll" in metrics]
    if not splits:
        print("The graph has no validation or test nodes, so there are no metrics.")
        return
    names = list(dict.fromkeys(key.partition("/")[2] for key in metrics if key.partition("/")[0] in splits))
    width = max(map(len, names))
    print(" " * width + "".join(f"{split:>9}" for split in splits))
    for name in names:
        values = (metrics.get(f"{split}/{name}") for split in splits)
        print(name.ljust(width) + "".join(" " * 9 if value is None else f"{value:9.4f}" for value in values))
