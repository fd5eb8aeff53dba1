"""Table 1 and the ablation: a run for each data set, model and seed. Finished runs are kept, and others resumed."""

import itertools
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from bronx_gnn import console, machine
from bronx_gnn.config import dotted, resolve
from bronx_gnn.config.dotted import Flat
from bronx_gnn.config.resolve import SettingsSources
from bronx_gnn.config.schema import Settings
from bronx_gnn.datasets import sources
from bronx_gnn.datasets.catalogue import PLANETOID
from bronx_gnn.distributed.devices import choose_device
from bronx_gnn.distributed.world import World
from bronx_gnn.errors import BadInput, suggest
from bronx_gnn.model.kinds import KINDS
from bronx_gnn.partition.manifest import SHARDS
from bronx_gnn.partition.read.shards import Shards
from bronx_gnn.pipeline.assembly import build_trainer, training_decoder
from bronx_gnn.pipeline.jobs import Metrics, Resources, TrainJob
from bronx_gnn.pipeline.launch.torchrun import launch
from bronx_gnn.pipeline.partition import partition
from bronx_gnn.pipeline.plan.settings import settings_for_shards
from bronx_gnn.pipeline.source import Inputs
from bronx_gnn.reproduce import published
from bronx_gnn.reproduce.pages import TABLE_START
from bronx_gnn.runs.folder import RunFolder
from bronx_gnn.storage import files
from bronx_gnn.storage.location import Location
from bronx_gnn.tasks.plots import new_figure, png
from bronx_gnn.tracking.options import TrackingOptions

_TIMED_STEPS = 3
_VALIDATION_OVERHEAD = 1.2
_COLUMNS = ["Graph", "Model", "Accuracy, %", "The paper's", "NLL", "ECE", "Training, s", "By seed"]
Results = dict[tuple[str, str], list[Metrics]]


@dataclass(frozen=True)
class Experiment:
    name: str
    out: Location
    datasets: Sequence[str]
    models: Sequence[str]
    seeds: int
    overrides: Flat
    tracking: TrackingOptions
    resources: Resources

    def check(self) -> None:
        for noun, given, known in (
            ("data set", self.datasets, sources.NAMES),
            ("model", self.models, (*KINDS, *published.PRESET_ROWS)),
        ):
            for name in (name for name in given if name not in known):
                raise BadInput(f'There is no {noun} "{name}". {suggest(name, known)}')
        for key in self.overrides.keys() & {"seed", "model.kind", "data.split_seed", *resolve.PATHS}:
            raise BadInput(f"{key} is what the table varies. Use --datasets, --models and --seeds.")

    def estimate(self) -> str:
        """Estimate the time from a few steps of each model on each graph. Early stopping only shortens it."""
        machine.use_threads(self.resources.threads, 1)
        world = World(device=choose_device(self.resources.device, 0, 1))
        runs = 0
        seconds = 0.0
        for dataset in self.datasets:
            left = {
                model: sum(not self._folder(dataset, model, seed).metrics() for seed in range(self.seeds))
                for model in self.models
            }
            with tempfile.TemporaryDirectory(prefix="bronx-") as scratch:
                shards = self._shards(dataset, 0, Path(scratch)) if any(left.values()) else None
                for model, count in left.items():
                    if shards is not None and count:
                        runs = runs + count
                        seconds = seconds + count * self._time_a_run(shards, model, world)
        return f"{console.count(runs, 'run')} to do, in at most about {seconds / 60:,.0f} minutes"

    def run(self) -> str:
        """Write the table and its picture, after each cell, and give the table."""
        results: Results = {}
        for dataset, model in itertools.product(self.datasets, self.models):
            results[dataset, model] = self.results(dataset, model)
            page = self._page(results)
            files.write(self.out / f"{self.name}.md", page)
            files.write(self.out / f"{self.name}.png", _picture(results))
        return page

    def results(self, dataset: str, model: str) -> list[Metrics]:
        """Give each seed's metrics, after running those that are not there yet."""
        return [self._result(dataset, model, seed) for seed in range(self.seeds)]

    def _choices(self, model: str, seed: int) -> SettingsSources:
        preset, kind = (published.PRESET_ROWS[model], "bronx") if model in published.PRESET_ROWS else ("tuned", model)
        return SettingsSources.checked(preset, {}, self.overrides | {"model.kind": kind, "seed": seed})

    def _folder(self, dataset: str, model: str, seed: int) -> RunFolder:
        return RunFolder(self.out / "runs" / dataset / model / str(seed))

    def _shards(self, dataset: str, seed: int, root: Location) -> Shards:
        """The whole graph in one part. Where it has no split of its own, each seed draws one."""
        split_seed = 0 if dataset in PLANETOID else seed
        folder = root / "shards" / dataset / str(split_seed)
        if SHARDS.holds(folder):
            return Shards.open(folder)
        flags = {"partition.parts": 1, **self.overrides, "data.source": dataset, "data.split_seed": split_seed}
        return partition(SettingsSources.checked(None, {}, flags), Inputs(), folder, overwrite=True)

    def _time_a_run(self, shards: Shards, model: str, world: World) -> float:
        settings = settings_for_shards(self._choices(model, 0), shards.manifest)
        trainer = build_trainer(training_decoder(shards, settings), world)
        trainer.step(0)  # It compiles the kernels.
        started = time.perf_counter()
        for step in range(_TIMED_STEPS):
            trainer.step(step + 1)
        steps = settings.train.epochs * trainer.feed.steps_per_epoch
        return _VALIDATION_OVERHEAD * steps * (time.perf_counter() - started) / _TIMED_STEPS

    def _result(self, dataset: str, model: str, seed: int) -> Metrics:
        folder = self._folder(dataset, model, seed)
        choices = self._choices(model, seed)
        shards = self._shards(dataset, seed, self.out)
        if folder.config.exists() and not _is_alike(folder.settings(), settings_for_shards(choices, shards.manifest)):
            raise BadInput(
                f"{folder.path} was run with other settings, which must not be mixed in. Choose another --out."
            )
        if not folder.metrics():
            console.say(f"{model} on {dataset}, seed {seed}")
            tracking = self.tracking.model_copy(update={"run_name": f"{dataset}-{model}-{seed}"})
            launch(
                TrainJob(
                    shards=shards.folder,
                    out=folder.path,
                    choices=choices,
                    resume=True,
                    tracking=tracking,
                    resources=self.resources,
                )
            )
        seconds = sum(value for name, _, value, _ in folder.history().points if name == "speed/step_seconds")
        return folder.metrics() | {"seconds": seconds}

    def _page(self, results: Results) -> str:
        lines = [f"{TABLE_START} {console.count(self.seeds, 'seed')}."]
        lines += [f"Changed from the presets: {key}={value}." for key, value in self.overrides.items()]
        rows = [_COLUMNS, ["---"] * len(_COLUMNS), *(_row(*cell, runs) for cell, runs in results.items())]
        return "\n".join([*lines, "", *(f"| {' | '.join(row)} |" for row in rows)]) + "\n"


def _is_alike(stored: Settings, wanted: Settings) -> bool:
    """The table has nothing that depends on the conformal sets, and a run settles `model.evidence=auto` itself."""
    ignored: dict[str, object] = {"eval.conformal": wanted.eval.conformal}
    if wanted.model.evidence == "auto":
        ignored["model.evidence"] = "auto"
    return dotted.changed(stored, ignored) == wanted


def _row(dataset: str, model: str, runs: list[Metrics]) -> list[str]:
    accuracy = _accuracies(runs)
    ours = f"{accuracy.mean():.1f}" + (f" ± {accuracy.std(ddof=1):.1f}" if len(runs) > 1 else "")
    nll, ece, seconds = (np.mean([run[name] for run in runs]) for name in ("test/nll", "test/ece", "seconds"))
    theirs = str(published.accuracy(model, dataset) or "")
    by_seed = " ".join(f"{each:.1f}" for each in accuracy)
    return [dataset, model, ours, theirs, f"{nll:.3f}", f"{ece:.3f}", f"{seconds:.0f}", by_seed]


def _accuracies(runs: list[Metrics]) -> np.ndarray:
    return 100 * np.array([run["test/accuracy"] for run in runs])


def _picture(results: Results) -> bytes:
    datasets, models = (list(dict.fromkeys(names)) for names in zip(*results, strict=True))
    figure = new_figure(2 + 2.4 * len(datasets), 1.4 + 0.35 * len(models))
    panels = figure.subplots(1, len(datasets), sharey=True, squeeze=False)[0]
    for (dataset, model), runs in results.items():
        axes = panels[datasets.index(dataset)]
        row = models.index(model)
        [ours] = axes.plot(_accuracies(runs), [row] * len(runs), "o", color="C0", alpha=0.5)
        [theirs] = axes.plot(published.accuracy(model, dataset) or np.nan, row, "|", color="C3", markersize=14)
        axes.set(title=dataset, xlabel="test accuracy, %", yticks=range(len(models)), yticklabels=models)
    figure.legend([ours, theirs], ["each seed", "the paper"], loc="outside lower center", ncols=2, frameon=False)
    return png(figure)
