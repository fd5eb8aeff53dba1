"""The commands. Each imports what it needs when it runs, so that `--help` is quick."""

import json
from typing import Annotated

from typer import Argument, Exit, Option, Typer

from bronx_gnn import console
from bronx_gnn.cli import k8s
from bronx_gnn.cli import options as o
from bronx_gnn.cli.printing import print_metrics, print_run
from bronx_gnn.config.resolve import Choices
from bronx_gnn.errors import BadInput
from bronx_gnn.pipeline.jobs import DEFAULT_PEER_TIMEOUT, EvalJob, Resources, TrainJob
from bronx_gnn.pipeline.launch import launch, leads
from bronx_gnn.runs.folder import RunFolder
from bronx_gnn.storage.location import locate
from bronx_gnn.tracking.options import DEFAULT_EXPERIMENT, TrackingOptions
from bronx_gnn.version import __version__

app = Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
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
def run(
    source: Annotated[str | None, Argument(metavar="[SOURCE]", help=o.SOURCE_HELP, show_default="generated")] = None,
    parts: o.Parts = None,
    assignment: o.Assignment = None,
    out: Annotated[
        str | None, Option(metavar="RUN", help="The run folder.", show_default="runs/<source>-<time>")
    ] = None,
    overwrite: o.Overwrite = False,
    resume: o.Resume = False,
    preset: o.PresetOption = None,
    config: o.Config = None,
    seed: o.Seed = None,
    overrides: o.Set = None,
    workers: o.Workers = 1,
    device: o.DeviceOption = o.Device.auto,
    threads: o.Threads = None,
    peer_timeout: o.PeerTimeout = DEFAULT_PEER_TIMEOUT,
    experiment: o.Experiment = DEFAULT_EXPERIMENT,
    run_name: o.RunName = None,
    tag: o.Tag = None,
    no_tracking: o.NoTracking = False,
) -> None:
    """Partition a graph, train on it and evaluate."""
    choices = Choices.parse(
        preset, config, overrides or (), {"data.source": source, "partition.parts": parts, "seed": seed}
    )
    o.check_not_both(resume=resume, overwrite=overwrite)
    tracking = TrackingOptions.parse(experiment, run_name, tag or (), enabled=not no_tracking)
    from bronx_gnn.pipeline import stages

    if resume and out is None:
        raise BadInput("--resume needs --out, the run to continue.")
    folder = locate(out) if out else stages.default_out(choices.source)
    job = TrainJob(
        shards=RunFolder(folder).own_shards,
        out=folder,
        choices=choices,
        overwrite=overwrite,
        resume=resume,
        tracking=tracking,
        resources=Resources(workers=workers, device=device, threads=threads, peer_timeout=peer_timeout),
    )
    print_run(stages.run(job, locate(assignment) if assignment else None), job)


@app.command()
def partition(
    source: Annotated[str, Argument(metavar="SOURCE", help=o.SOURCE_HELP)],
    out: Annotated[str, Option(metavar="SHARDS", help="The folder for the shards.")],
    parts: o.Parts = None,
    assignment: o.Assignment = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Print the memory and disk needed, and stop.")] = False,
    overwrite: o.Overwrite = False,
    preset: o.PresetOption = None,
    config: o.Config = None,
    overrides: o.Set = None,
) -> None:
    """Cut a graph with METIS and write it as Parquet shards."""
    choices = Choices.parse(preset, config, overrides or (), {"data.source": source, "partition.parts": parts})
    from bronx_gnn.partition import report
    from bronx_gnn.pipeline import stages

    given = locate(assignment) if assignment else None
    if dry_run:
        print(stages.estimate(choices, given, locate(out)))
    else:
        shards = stages.partition(choices, given, locate(out), overwrite=overwrite)
        print(report.describe(shards.manifest, each_part=False))


@app.command()
def inspect(
    shards: o.ShardsArgument,
    as_json: o.Json = False,
    verify: Annotated[bool, Option("--verify", help="Read every file and check its checksum.")] = False,
) -> None:
    """Report the cut, balance and halo share of shards."""
    from bronx_gnn.partition import report
    from bronx_gnn.partition.shards import Shards

    opened = Shards.open(locate(shards))
    opened.verify(range(opened.num_parts), contents=verify)
    if verify:
        console.say("Every file matches its checksum.")
    manifest = opened.manifest
    print(json.dumps(report.summarise(manifest), indent=1) if as_json else report.describe(manifest, each_part=True))


@app.command()
def train(
    shards: o.ShardsArgument,
    out: Annotated[str, Option(metavar="RUN", help="The run folder.")],
    overwrite: o.Overwrite = False,
    resume: o.Resume = False,
    preset: o.PresetOption = None,
    config: o.Config = None,
    seed: o.Seed = None,
    overrides: o.Set = None,
    workers: o.Workers = 1,
    device: o.DeviceOption = o.Device.auto,
    threads: o.Threads = None,
    peer_timeout: o.PeerTimeout = DEFAULT_PEER_TIMEOUT,
    experiment: o.Experiment = DEFAULT_EXPERIMENT,
    run_name: o.RunName = None,
    tag: o.Tag = None,
    no_tracking: o.NoTracking = False,
) -> None:
    """Train on shards, then evaluate. It also runs under torchrun."""
    choices = Choices.parse(preset, config, overrides or (), {"seed": seed})
    o.check_not_both(resume=resume, overwrite=overwrite)
    tracking = TrackingOptions.parse(experiment, run_name, tag or (), enabled=not no_tracking)
    job = TrainJob(
        shards=locate(shards),
        out=locate(out),
        choices=choices,
        overwrite=overwrite,
        resume=resume,
        tracking=tracking,
        resources=Resources(workers=workers, device=device, threads=threads, peer_timeout=peer_timeout),
    )
    metrics = launch(job)
    if leads():
        print_run(metrics, job)


@app.command("eval")
def evaluate(
    run: o.RunArgument,
    shards: Annotated[
        str | None, Option("--shards", metavar="SHARDS", help="Shards to score.", show_default="the run's own")
    ] = None,
    as_json: o.Json = False,
    workers: o.Workers = 1,
    device: o.DeviceOption = o.Device.auto,
    threads: o.Threads = None,
    peer_timeout: o.PeerTimeout = DEFAULT_PEER_TIMEOUT,
) -> None:
    """Score a run's best weights on the whole graph. It also runs under torchrun."""
    metrics = launch(
        EvalJob(
            run=run,
            shards=locate(shards) if shards else None,
            resources=Resources(workers=workers, device=device, threads=threads, peer_timeout=peer_timeout),
        )
    )
    if leads():
        print(json.dumps(metrics, indent=1)) if as_json else print_metrics(metrics)


@app.command()
def sync(
    run: o.RunArgument,
    experiment: Annotated[
        str | None, Option(metavar="NAME", help="The MLflow experiment.", show_default="the run's own")
    ] = None,
) -> None:
    """Send MLflow whatever it lacks of a run, as after an outage or --no-tracking."""
    from bronx_gnn.pipeline import recording

    print(recording.sync(RunFolder(locate(run)), experiment))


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
