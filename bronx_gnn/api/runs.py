"""Training, and using what was trained."""

import contextlib
import os
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import torch

from bronx_gnn import machine
from bronx_gnn.api.graphs import Tables, as_array
from bronx_gnn.api.reading import describe
from bronx_gnn.api.tracking import Experiment, tracking_options
from bronx_gnn.config import dotted, resolve
from bronx_gnn.config.resolve import SettingsSources
from bronx_gnn.distributed.devices import choose_device
from bronx_gnn.distributed.world import World
from bronx_gnn.errors import BadInput, Interrupted
from bronx_gnn.eval.known import predicted_nodes
from bronx_gnn.model.base import Model
from bronx_gnn.partition.read.shards import Shards
from bronx_gnn.pipeline.assembly import build_predictor
from bronx_gnn.pipeline.few import FewScorer
from bronx_gnn.pipeline.jobs import MOST_SUGGESTIONS, EvalJob, Resources
from bronx_gnn.pipeline.launch.torchrun import launch
from bronx_gnn.pipeline.predict import write_outputs
from bronx_gnn.pipeline.run import run, whole_job
from bronx_gnn.pipeline.scorer import Scorer
from bronx_gnn.pipeline.source import Inputs, is_shards
from bronx_gnn.storage.location import Location, locate
from bronx_gnn.tracking.artifacts import open_run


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
    before = dotted.flatten(open_run(start).settings) if start else {}
    data = dotted.build(
        {key: value for key, value in (before | from_file | given).items() if key.startswith("data.")}
    ).data
    naming, in_memory = describe(graph, data, needs_labels=True)
    choices = SettingsSources.checked(preset, from_file, naming | given)
    job = whole_job(
        choices,
        out,
        overwrite=overwrite,
        resume=resume,
        init_from=start,
        tracking=tracking_options(experiment, run_name, tags or {}),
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
        self._latest: tuple[tuple[Location, str], FewScorer] | None = None

    def __repr__(self) -> str:
        return f"Run({self.path!r})"

    @property
    def settings(self) -> dict[str, Any]:
        return dotted.flatten(self._trained.settings)

    @property
    def classes(self) -> list[bool | int | str]:
        """In the order of `probabilities`."""
        return list(self._trained.schema.labels.classes)

    @property
    def metrics(self) -> dict[str, float]:
        """Those of `metrics.json`. A run that has not finished has none."""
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
    ) -> pd.DataFrame:
        """A row for each node of `graph`, or else of the graph that it was trained on, in the order of the input.

        Args:
            graph: As `fit` takes it. Labels are optional.
            settings: Those of `eval.*` that may change after training, such as `eval.coverage` and `eval.drift`.
            workers: Processes to predict with.
            device: `auto`, `cpu` or `cuda`.
            only: The ids of the nodes to score, in this order, and from their neighbourhood alone where that is
                quicker. What has been read of the latest shards is kept for the next call.
            embeddings: Whether to add each node's mean hidden state.
        """
        scorer = self._scorer(settings, workers, device)
        with _as_a_guest(), self._shards(graph, scorer) as shards:
            if only is not None:
                return self._predict_few(scorer, shards, only, embeddings).to_pandas()
            table = self._table("out", shards, scorer, embeddings=embeddings)
            return _in_given_order(table, Shards.open(shards or self._trained.shards), graph)

    def edges(self, graph: Any = None, *, workers: int = 1, device: str = "auto") -> pd.DataFrame:
        """A row for each directed edge, with the `mean` and `spread` of its weight and its `kl`."""
        scorer = self._scorer({"eval.samples": 1, "eval.drift": "off"}, workers, device)
        with _as_a_guest(), self._shards(graph, scorer) as shards:
            return self._table("edges_out", shards, scorer)

    def suggest(self, count: int, graph: Any = None, *, workers: int = 1, device: str = "auto") -> pd.DataFrame:
        """The predictions of the `count` unlabelled nodes to label next, the most useful first."""
        if not 1 <= count <= MOST_SUGGESTIONS:
            raise BadInput(f"`count` is {count}, and should be from 1 to {MOST_SUGGESTIONS:,}.")
        scorer = self._scorer(None, workers, device)
        with _as_a_guest(), self._shards(graph, scorer) as shards:
            return self._table("out", shards, scorer, suggestions=count)

    def model(self) -> Model:
        """The network with the best weights, on the CPU and in evaluation mode. It takes features already scaled."""
        trained = self._trained
        settings = dotted.changed(trained.settings, {"diffusion.backend": "auto"})
        return build_predictor(
            trained.weights, trained.schema, settings, World(), may_import=self._allow_import
        ).network

    def _scorer(self, settings: Mapping[str, Any] | None, workers: int, device: str) -> Scorer:
        changed = dotted.changed(self._trained.settings, resolve.eval_changes(dict(settings or {})))
        resources = _resources(workers, device)
        world = World(device=choose_device(resources.device, 0, workers))
        return Scorer(self._trained, changed, world, resources, self._allow_import)

    def _shards(self, graph: Any, scorer: Scorer) -> contextlib.AbstractContextManager[Location | None]:
        """None for the run's own."""
        if graph is None:
            return contextlib.nullcontext()
        naming, in_memory = describe(graph, self._trained.settings.data, needs_labels=False)
        choices = SettingsSources.checked(None, {}, naming)
        return (
            contextlib.nullcontext(locate(choices.source))
            if is_shards(choices.source)
            else scorer.shards_of(choices, in_memory)
        )

    def _table(self, output: str, shards: Location | None, scorer: Scorer, **options: Any) -> pd.DataFrame:
        with tempfile.TemporaryDirectory(prefix="bronx-") as scratch:
            file = Path(scratch, "table.parquet")
            job = EvalJob(run=self.path, shards=shards, allow_import=self._allow_import, **options)
            job = job.model_copy(update={output: file, "resources": scorer.resources})
            if scorer.resources.workers == 1:  # Under torchrun too, where each process wants the whole frame.
                write_outputs(job, scorer, scorer.decoder(shards))
            else:
                changes = {
                    key: value
                    for key, value in dotted.flatten(scorer.settings).items()
                    if key in resolve.OPEN_AFTER_TRAINING
                }
                launch(job.model_copy(update={"changes": changes}))
            return pd.read_parquet(file)

    def _predict_few(self, scorer: Scorer, shards: Location | None, only: Iterable[Any], embeddings: bool) -> pa.Table:
        try:
            ids = pa.array(
                [only] if isinstance(only, str) else list(as_array(only) if hasattr(only, "shape") else only)
            )
        except (pa.ArrowException, TypeError, OverflowError, UnicodeError):
            raise BadInput("`only` takes a list of ids, all of them 64-bit numbers or all text.") from None
        folder = shards or self._trained.shards
        wanted = (folder, Shards.open(folder).manifest.fingerprint)
        if self._latest is None or self._latest[0] != wanted:
            self._latest = (wanted, FewScorer(scorer, scorer.decoder(shards)))
        return self._latest[1].predict(scorer, ids, None, with_embeddings=embeddings)


def _in_given_order(predictions: pd.DataFrame, shards: Shards, graph: Any) -> pd.DataFrame:
    """From the order of the parts to that of the input, under the index of its data frame if it was one."""
    rows = np.concatenate([predicted_nodes(shards, part)[0]["index"] for part in range(shards.num_parts)])
    ordered = predictions.take(rows.argsort()).reset_index(drop=True)
    nodes = graph._inputs["nodes"] if isinstance(graph, Tables) else None
    if isinstance(nodes, Mapping) and "node_type" in ordered and ordered["node_type"].nunique() == 1:
        nodes = nodes.get(ordered["node_type"].iloc[0])
    if not isinstance(nodes, pd.DataFrame):
        return ordered
    if len(nodes) == len(ordered):
        return ordered.set_axis(nodes.index)
    # One table of several kinds has a row for each node, and only some kinds are predicted.
    return ordered.set_axis(nodes.index[np.sort(rows)]) if len(nodes) == shards.manifest.num_nodes else ordered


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
