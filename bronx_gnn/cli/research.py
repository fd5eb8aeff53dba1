"""`bronx tune` and `bronx reproduce`."""

import shlex
from enum import StrEnum
from typing import Annotated

from typer import Argument, Option, Typer

from bronx_gnn import console
from bronx_gnn.cli import options as o
from bronx_gnn.config.dotted import Flat
from bronx_gnn.config.resolve import SettingsSources
from bronx_gnn.config.schema import Data
from bronx_gnn.errors import BadInput
from bronx_gnn.pipeline.jobs import Resources
from bronx_gnn.reproduce import published
from bronx_gnn.reproduce.pages import check_free
from bronx_gnn.storage.layout import check_writable
from bronx_gnn.storage.location import locate
from bronx_gnn.tracking.options import TrackingOptions

app = Typer()


class Subject(StrEnum):
    table1 = "table1"
    ablation = "ablation"
    theory = "theory"


@app.command()
@o.with_groups(choose=o.settings, resources=o.one_worker, tracking=o.tracking, tables=o.table_settings)
def tune(
    choose: o.Choose,
    resources: Resources,
    tracking: TrackingOptions,
    tables: Flat,
    out: Annotated[str, Option(metavar="FILE.yaml", help="The best settings. The same command again resumes.")],
    source: Annotated[str | None, Argument(metavar="[SOURCE]", help=o.SOURCE_HELP, show_default=False)] = None,
    trials: Annotated[int, Option(min=1, metavar="N", help="In all, with those done before.")] = 50,
    timeout: Annotated[float | None, Option(min=1, metavar="SECONDS", help="Start no trial after this long.")] = None,
    overwrite: o.Overwrite = False,
    allow_import: o.AllowImport = False,
) -> None:
    """Search for settings on the validation nodes. Those that you give stay as they are."""
    choices = choose({**tables, "data.source": source})
    choices.check_names_source()
    from bronx_gnn.pipeline.tune import search

    job = search.TuneJob(choices, locate(out), trials, timeout, overwrite, allow_import, tracking, resources)
    print(f"{search.tune(job)}\nTo train on this graph with those settings: bronx run --config {shlex.quote(out)}")


@app.command()
@o.with_groups(resources=o.one_worker)
def reproduce(
    resources: Resources,
    subject: Annotated[Subject, Argument(help="What of the paper to make again.")],
    out: Annotated[
        str, Option(metavar="DIR", help="For the runs, tables and pictures. The same command again resumes.")
    ],
    datasets: Annotated[list[str] | None, Option(metavar="A,B", show_default="the paper's")] = None,
    models: Annotated[list[str] | None, Option(metavar="A,B", show_default="the paper's")] = None,
    seeds: Annotated[int, Option(min=1, metavar="N")] = 10,
    dry_run: Annotated[bool, Option("--dry-run", help="Print how long it will take, and stop.")] = False,
    overrides: o.Set = None,
    experiment: o.Experiment = None,
    no_tracking: o.NoTracking = False,
) -> None:
    """Make one of the paper's tables, or its theory's figures, beside the published values."""
    folder = locate(out)
    check_writable(folder)
    check_free(folder, subject.value)
    graphs = _names(datasets) or (published.DATASETS if subject == Subject.table1 else published.DATASETS[:1])
    if subject == Subject.theory:
        if models or overrides or len(graphs) > 1:
            raise BadInput("The theory trains nothing. It takes one name in --datasets, and no --models or --set.")
        from bronx_gnn.datasets import sources
        from bronx_gnn.reproduce.figures import write_theory

        print("It takes under a minute." if dry_run else write_theory(folder, sources.load(Data(source=graphs[0]))))
        return
    from bronx_gnn.reproduce.accuracy import Experiment

    plan = Experiment(
        name=subject.value,
        out=folder,
        datasets=graphs,
        models=_names(models) or published.MODELS[subject],
        seeds=seeds,
        overrides=SettingsSources.parse(None, None, overrides or (), {}).flags,
        tracking=TrackingOptions.parse(experiment, None, (), enabled=not no_tracking),
        resources=resources,
    )
    plan.check()
    if dry_run:
        print(plan.estimate())
    else:
        console.say(plan.estimate())
        print(plan.run(), end="")


def _names(given: list[str] | None) -> tuple[str, ...]:
    return tuple(dict.fromkeys(name.lower() for text in given or () for name in text.replace(",", " ").split()))
