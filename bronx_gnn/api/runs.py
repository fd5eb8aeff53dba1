"""Training, and using what was trained."""

import contextlib
import enum
import numbers
import os
import sys
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import torch

from bronx_gnn import machine
from bronx_gnn.api.graphs import Tables, as_array
from bronx_gnn.api.reading import describe
from bronx_gnn.config import dotted, resolve
from bronx_gnn.config.dotted import Flat
from bronx_gnn.config.resolve import SettingsSources
from bronx_gnn.distributed.devices import choose_device
from bronx_gnn.distributed.world import World
from bronx_gnn.errors import BadInput, Interrupted
from bronx_gnn.eval.predictor import Predictor
from bronx_gnn.model.base import Model
from bronx_gnn.partition.read.shards import Shards
from bronx_gnn.pipeline.jobs import MOST_PARTNERS, MOST_SUGGESTIONS, PredictJob, Resources, ScoringJob, SuggestJob
from bronx_gnn.pipeline.launch.torchrun import launch
from bronx_gnn.pipeline.links import LinkScorer
from bronx_gnn.pipeline.plan import sizing
from bronx_gnn.pipeline.predict import write_predictions, write_suggestions
from bronx_gnn.pipeline.run import run, whole_job
from bronx_gnn.pipeline.scorer import Scorer, shards_of
from bronx_gnn.pipeline.source import Inputs, is_shards
from bronx_gnn.storage.location import locate
from bronx_gnn.tracking.artifacts import open_run
from bronx_gnn.tracking.options import TrackingOptions
from bronx_gnn.tracking.store import client, reporting_failure


class Experiment(enum.Enum):
    ACTIVE = enum.auto()
    """The experiment that the program has chosen in MLflow, or else the default one."""


def fit(
    graph: Any,
    *,
    out: str | os.PathLike[str] | None = None,
    settings: Mapping[str, Any] | None = None,
    preset: str | None = None,
    workers: int = 1,
    device: str = "auto",
    resume: bool = False,
    overwrite: bool = False,
    experiment: str | Experiment | None = Experiment.ACTIVE,
    run_name: str | None = None,
    tags: Mapping[str, Any] | None = None,
    config: str | os.PathLike[str] | None = None,
    init_from: "Run | str | os.PathLike[str] | None" = None,
) -> "Run":
    """Partition, train and evaluate, as `bronx run` does.

    Args:
        graph: A SOURCE, `Tables`, `Arrays`, a DGL graph, or a PyG `Data` or `HeteroData`.
        out: The run folder. The default is a new one under `runs/`.
        settings: Keys and values, such as `{"seed": 1, "train.epochs": 200}`.
        preset: `tuned`, `paper` or `none`.
        workers: Processes to train with.
        device: `auto`, `cpu` or `cuda`.
        resume: Continue the run in `out`, on the shards that it has.
        overwrite: Replace it.
        experiment: The MLflow experiment, or None to leave MLflow out. The default is the active one, or else `bronx`.
            An active MLflow run records this one or, if it has recorded another, becomes its parent.
        run_name: Its name in MLflow.
        tags: Its tags in MLflow.
        config: A file of settings, which `settings` override.
        init_from: A run whose weights, settings and way of reading the graph this one starts from.

    Raises:
        BadInput: With the cause and the cure.
    """
    given = dict(settings or {})
    from_file = {} if config is None else resolve.read_file(locate(config))
    from_file = {key: value for key, value in from_file.items() if key not in resolve.PATHS}
    start = init_from.path if isinstance(init_from, Run) else init_from and os.fspath(init_from)
    earlier = open_run(start).settings if start else None
    before = dotted.flatten(earlier) if earlier else {}
    of_data = {key: value for key, value in (before | from_file | given).items() if key.startswith("data.")}
    naming, in_memory = describe(graph, dotted.build(of_data).data, earlier.tables if earlier else None)
    choices = SettingsSources.checked(preset, from_file, naming | given)
    job = whole_job(
        choices,
        out,
        overwrite=overwrite,
        resume=resume,
        init_from=start,
        tracking=_tracking_options(experiment, run_name, tags or {}),
        resources=_resources(workers, device),
    )
    with _as_a_guest():
        run(job, Inputs(in_memory=in_memory))
    return Run(str(job.out.resolve()), allow_import=choices.names_model)


class Run:
    """A trained run.

    Args:
        path: Its folder, or for one in MLflow `runs:/<id>`, `models:/NAME@ALIAS` or `models:/NAME/VERSION`.
        allow_import: Whether a class that it names in `model.kind` may be imported, which runs that code.
    """

    def __init__(self, path: str | os.PathLike[str], *, allow_import: bool = False) -> None:
        self.path = os.fspath(path)
        self._allow_import = allow_import
        self._trained = open_run(self.path)
        self._latest: Scorer | None = None

    def __repr__(self) -> str:
        return f"Run({self.path!r})"

    @property
    def settings(self) -> dict[str, Any]:
        return dotted.flatten(self._trained.settings)

    @property
    def classes(self) -> list[bool | int | str]:
        """The classes, in the order of `probabilities`."""
        return list(self._trained.schema.labels.classes)

    @property
    def metrics(self) -> dict[str, float]:
        """The metrics in `metrics.json`. A run that has not finished has none."""
        return dict(self._trained.metrics)

    def predict(
        self,
        graph: Any = None,
        *,
        settings: Mapping[str, Any] | None = None,
        workers: int = 1,
        device: str = "auto",
        only: Iterable[Any] | None = None,
        embeddings: bool = False,
        examples: Any = None,
        as_of: Any = None,
        top: int | None = None,
    ) -> pd.DataFrame:
        """Give a row for each example of `graph`, or else of the run's own graph, in the order of the input.

        Args:
            graph: As `fit` takes it. Labels are optional.
            settings: Those of `eval.*` that may change after training, such as `eval.coverage` and `eval.drift`.
            workers: Processes to predict with.
            device: `auto`, `cpu` or `cuda`.
            only: The ids of the nodes to score, in this order, and from their neighbourhood alone where that is
                quicker. What has been read of the latest shards is kept for the next call.
            embeddings: Whether to add each node's mean hidden state.
            examples: A path or a data frame of examples, in place of the graph's.
            as_of: For a run with times: a time for all examples, `"now"`, `"last"` or `"own"`.
            top: For a run on links, give so many of each source's likeliest new partners instead.
        """
        changes = resolve.eval_changes(dict(settings or {}))
        if top is not None:
            if examples is not None or getattr(graph, "_examples", None) is not None:
                raise BadInput("`top` chooses its own pairs. Leave out `examples`, and name sources with `only`.")
            return self._top(top, graph, only, as_of, changes, device)
        with self._job(graph, workers, device, changes, examples=examples, as_of=as_of) as job:
            if only is not None:
                return self._predict_only(job, only, embeddings).to_pandas()
            table = self._table(PredictJob(**dict(job), embeddings=embeddings), "out")
            frame = examples if examples is not None else getattr(graph, "_examples", None)
            return _in_given_order(table, Shards.open(job.shards or self._trained.shards), graph, frame)

    def edges(self, graph: Any = None, *, workers: int = 1, device: str = "auto") -> pd.DataFrame:
        """Give a row for each directed edge, with the `mean` and `spread` of its weight and its `kl`."""
        with self._job(graph, workers, device, {"eval.samples": 1, "eval.drift": "off"}) as job:
            return self._table(PredictJob(**dict(job)), "edges_out")

    def suggest(self, count: int, graph: Any = None, *, workers: int = 1, device: str = "auto") -> pd.DataFrame:
        """Give the predictions of the `count` unlabelled examples to label next, the most useful first."""
        if not 1 <= count <= MOST_SUGGESTIONS:
            raise BadInput(f"`count` is {count}, and should be from 1 to {MOST_SUGGESTIONS:,}.")
        with self._job(graph, workers, device, {}) as job:
            return self._table(SuggestJob(**dict(job), count=count, out=Path()), "out")

    def model(self) -> Model:
        """Give the network with the best weights, on the CPU and in evaluation mode. It takes scaled features."""
        settings = dotted.changed(self._trained.settings, {"diffusion.backend": "auto"})
        network = Predictor.load(self._trained, settings, may_import=self._allow_import).network
        features = self._trained.schema.features
        if features is not None and features.order != sorted(features.order):
            network.register_forward_pre_hook(partial(_sort_columns, features.order), with_kwargs=True)
        return network

    @contextlib.contextmanager
    def _job(
        self, graph: Any, workers: int, device: str, changes: Flat, examples: Any = None, as_of: Any = None
    ) -> Iterator[ScoringJob]:
        """Give a job whose shards last as long as the block."""
        resources = _resources(workers, device)
        checked = dotted.flatten(dotted.changed(self._trained.settings, changes))
        job = ScoringJob(
            run=self.path,
            changes={key: checked[key] for key in changes},
            allow_import=self._allow_import,
            resources=resources,
        )
        with _as_a_guest(), contextlib.ExitStack() as stack:
            naming, in_memory = self._describe(graph, examples, as_of)
            choices = SettingsSources.checked(None, {}, naming)
            shards = locate(choices.source) if naming and is_shards(choices.source) else None
            if naming and shards is None:
                shards = stack.enter_context(shards_of(self._trained, choices, in_memory, _world(resources), resources))
            stack.enter_context(sizing.advising_on_memory(sizing.SMALLER_EVALUATION))
            yield job.model_copy(update={"shards": shards})

    def _describe(self, graph: Any, examples: Any, as_of: Any) -> tuple[Flat, dict[str, Any]]:
        """Give the settings that name a graph with these examples and this time, and what of it is in memory."""
        settings = self._trained.settings
        naming, in_memory = ({}, {}) if graph is None else describe(graph, settings.data, settings.tables)
        if examples is None and as_of is None:
            return naming, in_memory
        if naming.get("data.source", resolve.TABLES) != resolve.TABLES:
            raise BadInput("`examples` and `as_of` are for tables. Shards keep their own.")
        if examples is not None:
            naming.pop("tables.examples", None)
            in_memory.pop("examples", None)
        options = {} if as_of is None else {"as_of": as_of}
        more, held = describe(Tables(examples=examples, **options), settings.data)
        return naming | more, in_memory | held

    def _top(self, count: int, graph: Any, only: Any, as_of: Any, changes: Flat, device: str) -> pd.DataFrame:
        if not isinstance(count, numbers.Integral) or isinstance(count, bool) or not 1 <= count <= MOST_PARTNERS:
            raise BadInput(f"`top` is {str(count)[:80]}, and should be a whole number from 1 to {MOST_PARTNERS:,}.")
        with _as_a_guest():
            naming, in_memory = self._describe(graph, None, as_of)
            choices = SettingsSources.checked(None, {}, naming) if naming else None
            job = ScoringJob(run=self.path, graph=choices, changes=changes, allow_import=self._allow_import)
            scorer = LinkScorer.of(self._trained, job, in_memory, _world(_resources(1, device)))
            return pa.concat_tables(scorer.top(int(count), None if only is None else _as_ids(only))).to_pandas()

    def _table(self, job: PredictJob | SuggestJob, output: str) -> pd.DataFrame:
        with tempfile.TemporaryDirectory(prefix="bronx-") as scratch:
            file = Path(scratch, "table.parquet")
            job = job.model_copy(update={output: file})
            if job.resources.workers > 1:
                launch(job)
            elif isinstance(job, SuggestJob):
                write_suggestions(job, Scorer(self._trained, job, _world(job.resources)))
            else:  # Under torchrun too, where each process wants the whole frame.
                write_predictions(job, Scorer(self._trained, job, _world(job.resources)))
            return pd.read_parquet(file)

    def _predict_only(self, job: ScoringJob, only: Iterable[Any], embeddings: bool) -> pa.Table:
        ids = _as_ids(only)
        shards = Shards.open(job.shards or self._trained.shards)
        latest = self._latest
        wanted = (shards.folder, shards.manifest.fingerprint)
        if latest is None or (latest.shards.folder, latest.shards.manifest.fingerprint) != wanted:
            latest = self._latest = Scorer(self._trained, job, _world(job.resources))
        latest.settings = dotted.changed(self._trained.settings, job.changes)
        latest.world = _world(job.resources)
        return latest.predict_only(ids, None, with_embeddings=embeddings)


def _tracking_options(
    experiment: str | Experiment | None, run_name: str | None, tags: Mapping[str, Any]
) -> TrackingOptions:
    """Find where in MLflow the caller's program wants a run."""
    # A program that has not imported MLflow has no active run, and need not wait for the import.
    active = sys.modules["mlflow"].active_run() if "mlflow" in sys.modules and experiment is not None else None
    if experiment is Experiment.ACTIVE:
        # `mlflow.set_experiment` leaves its choice in the environment.
        number = active.info.experiment_id if active else os.environ.get("MLFLOW_EXPERIMENT_ID")
        with reporting_failure():
            name = client().get_experiment(number).name if number else os.environ.get("MLFLOW_EXPERIMENT_NAME")
    else:
        name = experiment
    pairs = [f"{key}={value}" for key, value in tags.items()]
    options = TrackingOptions.parse(name, run_name, pairs, enabled=experiment is not None)
    return options.model_copy(update={"active_run": active and active.info.run_id})


def _as_ids(only: Iterable[Any]) -> pa.Array:
    try:
        return pa.array([only] if isinstance(only, str) else list(as_array(only) if hasattr(only, "shape") else only))
    except (pa.ArrowException, TypeError, OverflowError, UnicodeError):
        raise BadInput("`only` takes a list of ids, all of them 64-bit numbers or all text.") from None


def _sort_columns(order: list[int], _: Model, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
    """Sort the columns by name, as a run's network takes them. Its callers give them in the table's order."""
    x = args[0] if args else options["x"]
    x = (x if x.layout == torch.strided else x.to_sparse_coo()).index_select(1, torch.tensor(order, device=x.device))
    return ((x, *args[1:]), options) if args else (args, options | {"x": x})


def _in_given_order(predictions: pd.DataFrame, shards: Shards, graph: Any, examples: Any) -> pd.DataFrame:
    """Put the rows in the input's order, under the index of its data frame if it was one."""
    rows = shards.read_all("examples", shards.parts, ["index"])[0].to_numpy()
    if "given" in shards.manifest.columns["examples"]:
        is_frame = isinstance(examples, pd.DataFrame)
        return predictions.set_axis(examples.index[np.sort(rows)]) if is_frame else predictions
    ordered = predictions.take(rows.argsort()).reset_index(drop=True)
    nodes = graph._inputs["nodes"] if isinstance(graph, Tables) else None
    if isinstance(nodes, Mapping) and "node_type" in ordered and ordered["node_type"].nunique() == 1:
        nodes = nodes.get(ordered["node_type"].iloc[0])
    if not isinstance(nodes, pd.DataFrame):
        return ordered
    if len(nodes) == len(ordered):
        return ordered.set_axis(nodes.index)
    # One table of several kinds has a row for each node, and only some kinds are predicted.
    return ordered.set_axis(nodes.index[np.sort(rows)]) if len(nodes) > max(len(rows), rows.max(initial=0)) else ordered


def _world(resources: Resources) -> World:
    return World(device=choose_device(resources.device, 0, resources.workers))


def _resources(workers: int, device: str) -> Resources:
    threads = torch.get_num_threads() if workers == 1 else None
    return Resources.model_validate({"workers": workers, "device": device, "threads": threads, "own_process": False})


@contextlib.contextmanager
def _as_a_guest() -> Iterator[None]:
    """Leave the caller's interpreter as it was found, and stop it as Ctrl-C usually does."""
    try:
        with machine.own_environment(), torch.enable_grad():
            yield
    except Interrupted as stop:
        raise KeyboardInterrupt(str(stop)) from None
