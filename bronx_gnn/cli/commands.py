"""The commands. Each imports what it needs when it runs, so that `--help` is quick."""

import json
from dataclasses import replace
from typing import Annotated

from typer import Argument, Exit, Option, Typer

from bronx_gnn import console
from bronx_gnn.cli import k8s, research, scoring
from bronx_gnn.cli import options as o
from bronx_gnn.cli.scoring import check_run, print_metrics
from bronx_gnn.config.dotted import Flat
from bronx_gnn.distributed.ranks import leads
from bronx_gnn.pipeline.jobs import Metrics, PartitionJob, Resources, TrainJob
from bronx_gnn.pipeline.launch.torchrun import launch
from bronx_gnn.runs.folder import RunFolder
from bronx_gnn.storage.location import locate
from bronx_gnn.tracking.options import TrackingOptions, tracking_uri, without_password
from bronx_gnn.version import __version__

app = Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
app.add_typer(scoring.app)
app.add_typer(research.app)
app.add_typer(k8s.app, name="k8s")


def _print_version(asked: bool) -> None:
    if asked:
        print(f"bronx-gnn {__version__}")
        raise Exit


@app.callback()
def bronx(
    version: Annotated[bool, Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Train BRONX, a Bayesian graph network that says how far to trust each prediction."""


@app.command()
@o.with_groups(choose=o.settings, resources=o.workers, tracking=o.tracking, tables=o.table_settings)
def run(
    choose: o.Choose,
    resources: Resources,
    tracking: TrackingOptions,
    tables: Flat,
    source: Annotated[str | None, Argument(metavar="[SOURCE]", help=o.SOURCE_HELP, show_default="generated")] = None,
    parts: o.Parts = None,
    assignment: o.Assignment = None,
    out: Annotated[
        str | None, Option(metavar="RUN", help="The run folder.", show_default="runs/<source>-<time>")
    ] = None,
    overwrite: o.Overwrite = False,
    resume: o.Resume = False,
    dry_run: o.DryRun = False,
    init_from: o.InitFrom = None,
    allow_import: o.AllowImport = False,
) -> None:
    """Partition a graph, train on it and evaluate. It also runs under torchrun."""
    choices = choose({**tables, "data.source": source, "partition.parts": parts})
    check_run(init_from)
    from bronx_gnn.pipeline import run as pipeline
    from bronx_gnn.pipeline.partition import estimate
    from bronx_gnn.pipeline.source import Inputs

    job = pipeline.whole_job(
        choices,
        out or None,
        overwrite=overwrite,
        resume=resume,
        init_from=init_from,
        allow_import=allow_import,
        tracking=tracking,
        resources=resources,
    )
    inputs = Inputs(o.located(assignment))
    if dry_run:
        print(estimate(choices, replace(inputs, like=init_from, is_trained_on=True), job.shards, resources))
        return
    _print_run(pipeline.run(job, inputs), job)


@app.command()
@o.with_groups(resources=o.cpu_workers, tables=o.table_settings)
def partition(
    resources: Resources,
    tables: Flat,
    out: Annotated[str, Option(metavar="SHARDS", help="The folder for the shards.")],
    source: Annotated[str | None, Argument(metavar="[SOURCE]", help=o.SOURCE_HELP, show_default=False)] = None,
    like: Annotated[
        str | None, Option(metavar="RUN", help="Read the graph as this run did, to predict on it. Labels are optional.")
    ] = None,
    parts: o.Parts = None,
    assignment: o.Assignment = None,
    dry_run: o.DryRun = False,
    overwrite: o.Overwrite = False,
    resume: Annotated[
        bool, Option("--resume", help="Accept shards that are finished already. Unfinished ones always continue.")
    ] = False,
    preset: o.PresetOption = None,
    config: o.Config = None,
    overrides: o.Set = None,
) -> None:
    """Cut a graph with METIS and write it as Parquet shards. It also runs under torchrun."""
    choose = o.settings(preset, config, overrides=overrides)
    choices = choose({**tables, "data.source": source, "partition.parts": parts})
    choices.check_names_source()
    job = PartitionJob(
        choices=choices,
        out=locate(out),
        assignment=o.located(assignment),
        like=like,
        overwrite=overwrite,
        resume=resume,
        resources=resources,
    )
    if dry_run:
        from bronx_gnn.pipeline.partition import estimate
        from bronx_gnn.pipeline.source import Inputs

        print(estimate(choices, Inputs(job.assignment, like), job.out, resources))
    else:
        launch(job)


@app.command()
def inspect(
    shards: o.ShardsArgument,
    as_json: o.Json = False,
    verify: Annotated[bool, Option("--verify", help="Read every file and check its checksum.")] = False,
) -> None:
    """Report the cut, balance and halo share of shards."""
    from bronx_gnn.partition import report
    from bronx_gnn.partition.read.shards import Shards

    opened = Shards.open(locate(shards))
    opened.verify(opened.parts, contents=verify)
    if verify:
        console.say("Every file matches its checksum.")
    manifest = opened.manifest
    print(json.dumps(report.summarise(manifest), indent=1) if as_json else report.describe(manifest, each_part=True))


@app.command()
@o.with_groups(choose=o.settings, resources=o.workers, tracking=o.tracking)
def train(
    choose: o.Choose,
    resources: Resources,
    tracking: TrackingOptions,
    shards: o.ShardsArgument,
    out: Annotated[str, Option(metavar="RUN", help="The run folder.")],
    overwrite: o.Overwrite = False,
    resume: o.Resume = False,
    init_from: o.InitFrom = None,
    allow_import: o.AllowImport = False,
) -> None:
    """Train on shards, then evaluate. It also runs under torchrun."""
    check_run(init_from)
    job = TrainJob(
        shards=locate(shards),
        out=locate(out),
        choices=choose({}),
        overwrite=overwrite,
        resume=resume,
        init_from=init_from,
        allow_import=allow_import,
        tracking=tracking,
        resources=resources,
    )
    _print_run(launch(job), job)


@app.command()
def sync(
    run: o.RunArgument,
    experiment: Annotated[
        str | None, Option(metavar="NAME", help="The MLflow experiment.", show_default="the run's own")
    ] = None,
) -> None:
    """Send MLflow whatever it lacks of a run, as after an outage or --no-tracking."""
    from bronx_gnn.tracking import recorder

    print(recorder.sync(RunFolder(locate(run)), experiment))


@app.command()
def ui(
    experiment: Annotated[
        str | None, Option(metavar="NAME", help="The experiment to show.", show_default="the latest run's")
    ] = None,
    port: Annotated[int, Option(min=1, max=65535, help="The port to serve on.")] = 5000,
    no_browser: Annotated[bool, Option("--no-browser", help="Print the address, and open nothing.")] = False,
) -> None:
    """Open MLflow on the training runs."""
    from bronx_gnn.tracking.ui import open_ui

    open_ui(experiment, port, browse=not no_browser)


def _print_run(metrics: Metrics, job: TrainJob) -> None:
    if not leads():
        return
    print_metrics(metrics)
    print(f"\nThe run and its predictions are in {job.out}")
    if job.tracking.enabled:
        print(f"To see it in MLflow ({without_password(tracking_uri())}): bronx ui")
