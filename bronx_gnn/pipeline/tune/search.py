"""`bronx tune`: a search with Optuna. It looks at validation nodes alone, and never scores the test nodes."""

import tempfile
import time
import uuid
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import optuna
import yaml
from optuna.distributions import BaseDistribution

from bronx_gnn import console, machine
from bronx_gnn.config import dotted, resolve
from bronx_gnn.config.dotted import Flat
from bronx_gnn.config.resolve import SettingsSources
from bronx_gnn.config.schema import Settings
from bronx_gnn.datasets import sources
from bronx_gnn.distributed.devices import choose_device
from bronx_gnn.distributed.world import World
from bronx_gnn.errors import BadInput
from bronx_gnn.partition.read.shards import Shards
from bronx_gnn.pipeline.assembly import build_trainer, training_decoder, verify_own_shards, with_audit
from bronx_gnn.pipeline.jobs import Resources
from bronx_gnn.pipeline.partition import partition
from bronx_gnn.pipeline.plan.settings import settings_for_shards
from bronx_gnn.pipeline.source import Inputs, is_shards
from bronx_gnn.pipeline.tune.space import covers, search_space
from bronx_gnn.pipeline.tune.study import STUDY, Study, Trial
from bronx_gnn.storage import files
from bronx_gnn.storage.layout import check_writable
from bronx_gnn.storage.location import Location, locate
from bronx_gnn.tracking.mirror import Dataset, Identity, Point, RunUpdate, as_shown, send_at_once
from bronx_gnn.tracking.options import DEFAULT_EXPERIMENT, TrackingOptions, current_user, now
from bronx_gnn.train.loop import Diverged, Epoch, Loop

_HEADING = "# The best of"
_BLIND_TRIALS = 2
"""Optuna's own ten random trials would be most of a short search, and the first trial is a good one already."""


@dataclass(frozen=True)
class TuneJob:
    choices: SettingsSources
    out: Location
    trials: int
    """The number in all, with those of earlier commands."""
    timeout: float | None
    overwrite: bool
    allow_import: bool
    tracking: TrackingOptions
    resources: Resources


def tune(job: TuneJob) -> str:
    """Search, and give a line on the best trial."""
    if not job.out.name.endswith((".yaml", ".yml")):
        raise BadInput(f"{job.out} should end in .yaml.")
    check_writable(job.out.parent)
    if job.out.exists() and (job.out.is_dir() or not job.out.read_bytes().startswith(_HEADING.encode())):
        raise BadInput(f"{job.out} exists, and is not the result of a search. Choose another name.")
    machine.use_threads(job.resources.threads, 1)
    machine.keep_freed_memory()
    with tempfile.TemporaryDirectory(prefix="bronx-") as scratch:
        if is_shards(job.choices.source):
            shards = Shards.open(locate(job.choices.source))
        else:
            shards = partition(job.choices, Inputs(), Path(scratch), overwrite=False)
        return _Search(job, shards).run()


class _Search:
    def __init__(self, job: TuneJob, shards: Shards) -> None:
        self._job = job
        self._shards = shards
        self._started_at = now()
        self._tracking = job.tracking.enabled
        self._world = World(device=choose_device(job.resources.device, 0, 1))
        self._file = job.out.parent / f"{job.out.name.rpartition('.')[0]}.trials.json"
        stored = None
        layout = replace(STUDY, marker=self._file.name)
        if self._file.exists() and not (job.overwrite and layout.holds(self._file.parent)):
            stored = layout.read(self._file.parent, Study)
        # A search that is continued keeps the defaults that it began with.
        earlier = None if stored is None else dotted.build(stored.settings)
        self._base = settings_for_shards(job.choices.without_source(), shards.manifest, earlier)
        if not shards.manifest.splits["val"]:
            raise BadInput(f"{shards.manifest.name} has no validation nodes to tune on. Give it some.")
        self._monitor = self._base.train.monitor
        self._direction = training_decoder(shards, self._base).task.monitors[self._monitor]
        verify_own_shards(shards, self._base, self._world)
        self._space = self._find_space()
        self._study = self._open_study(stored)

    def run(self) -> str:
        trials = self._study.trials
        deadline = time.monotonic() + (self._job.timeout or float("inf"))
        while len(trials) < self._job.trials and (not trials or time.monotonic() < deadline):
            trial, points = self._try_next()
            trials.append(trial)
            files.write(self._file, self._study.model_dump_json(indent=1))
            best = self._write_best()
            score = f"{self._monitor} {_score(trial):.4f}" if trial.curve else "no result"
            console.say(f"Trial {len(trials)}/{self._job.trials}  {trial.state.lower()}  {score}")
            self._track(trial, points, best)
        best = self._write_best()
        if best is None:
            raise BadInput(f"No trial gave a {self._monitor}. Check the validation labels, or raise --trials.")
        return f"The best of {console.count(len(trials), 'trial')} has {self._monitor} {_score(best):.4f}."

    def _find_space(self) -> dict[str, BaseDistribution]:
        """Choose what to vary. A file with every setting, such as a run's `config.yaml`, is only the first trial."""
        choices = self._job.choices
        space_for = partial(search_space, self._base, self._shards.manifest)
        space = space_for(choices)
        if not space and choices.file:
            console.say("The file has every setting that is searched, so it is only where the search starts.")
            space = space_for(replace(choices, file={}))
        if not space:
            raise BadInput("Every setting that is searched has been given, so nothing is left to search. Give fewer.")
        held = [key for key in space_for(SettingsSources(choices.preset)) if key not in space]
        console.say(
            f"Searching {console.listing(list(space), 30)}" + (f"; holding {console.listing(held)}" if held else "")
        )
        return space

    def _open_study(self, stored: Study | None) -> Study:
        base = _without_paths(self._base)
        fingerprint = self._shards.manifest.fingerprint
        if stored is None:
            if self._job.out.exists() and not self._job.overwrite:
                raise BadInput(f"{self._job.out} exists. Choose another name, or pass --overwrite.")
            return Study(key=uuid.uuid4().hex, fingerprint=fingerprint, base=base)
        if stored.fingerprint != fingerprint or _without_paths(dotted.build(stored.settings)) != base:
            raise BadInput(f"{self._file} is a search on another graph or other settings. Choose another --out.")
        return stored.model_copy(update={"version": STUDY.version, "base": base})

    def _optuna_study(self) -> optuna.Study:
        """Make the study anew from the file's trials, so that a resumed search goes on as an unbroken one would.

        Optuna's own `JournalStorage` keeps no sampler's state, and cannot append to a file in S3.
        """
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        seed = (self._base.seed + len(self._study.trials)) % 2**32
        sampler = optuna.samplers.TPESampler(n_startup_trials=_BLIND_TRIALS, seed=seed)
        warm_up = self._base.train.epochs // 5
        pruner = optuna.pruners.MedianPruner(n_startup_trials=_BLIND_TRIALS, n_warmup_steps=warm_up)
        study = optuna.create_study(direction=self._direction, sampler=sampler, pruner=pruner)
        for trial in self._study.trials:
            inside = {key: value for key, value in trial.settings.items() if covers(self._space.get(key), value)}
            frozen = optuna.trial.create_trial(
                state=optuna.trial.TrialState[trial.state],
                value=_score(trial) if trial.state != "FAIL" else None,
                params=inside,
                distributions={key: self._space[key] for key in inside},
                intermediate_values=trial.curve,
            )
            study.add_trial(frozen)
        return study

    def _try_next(self) -> tuple[Trial, list[Point]]:
        """Run a trial. The first has the settings as they stand, so the result is never worse than those."""
        asked = self._optuna_study().ask(self._space)
        chosen = asked.params if self._study.trials else {key: self._study.base[key] for key in self._space}
        trial = Trial(settings=chosen, state="COMPLETE", curve={})
        points = []
        try:
            for epoch in self._epochs(dotted.changed(self._base, chosen)):
                points += [(name, epoch.number, value, now()) for name, value in epoch.metrics.items()]
                if self._monitor in epoch.metrics:
                    trial.curve[epoch.number] = epoch.metrics[self._monitor] if epoch.is_best else _score(trial)
                    asked.report(trial.curve[epoch.number], epoch.number)
                    if asked.should_prune():
                        trial.state = "PRUNED"
                        break
        except Diverged:
            trial.state = "PRUNED"
        if not trial.curve:
            trial.state = "FAIL"
        return trial, points

    def _epochs(self, settings: Settings) -> Iterator[Epoch]:
        may_import = self._job.allow_import or self._job.choices.names_model
        decoder, _ = with_audit(training_decoder(self._shards, settings), self._world)
        trainer = build_trainer(decoder, self._world, may_import=may_import)
        return (epoch for epoch in Loop(trainer, settings).steps() if epoch)

    def _write_best(self) -> Trial | None:
        sign = 1 if self._direction == "minimize" else -1
        complete = [trial for trial in self._study.trials if trial.state == "COMPLETE"]
        best = min(complete, key=lambda trial: sign * _score(trial), default=None)
        if best is None:
            return None
        nested = dotted.changed(self._base, best.settings).model_dump()
        content = {section: nested[section] for section in ("model", "diffusion", "train")}
        content["eval"] = {key: nested["eval"][key] for key in ("every", "validation_samples")}
        content["data"] = {key: nested["data"][key] for key in ("scaling", "label_input", "positive", "noise_keys")}
        for key, value in self._of_the_graph().items():
            section, _, name = key.partition(".")
            content.setdefault(section, {})[name] = value
        heading = f"{_HEADING} {console.count(len(self._study.trials), 'trial')}: {self._monitor} {_score(best):.4f}\n"
        text = yaml.safe_dump({"version": resolve.FILE_VERSION, **content}, sort_keys=False)
        files.write(self._job.out, heading + text)
        return best

    def _of_the_graph(self) -> Flat:
        """Give the settings that name the graph, so that the file alone trains on that one."""
        given = self._job.choices.given
        of_graph = ("tables.", "data.task", "data.unknown_nodes", "data.split_seed", "data.features")
        named = {
            key: value for key, value in dotted.flatten(self._base).items() if key in given and key.startswith(of_graph)
        }
        return named | {key: path for key, path in sources.absolute_paths(given).items() if path}

    def _track(self, trial: Trial, points: list[Point], best: Trial | None) -> None:
        if not self._tracking:
            return
        options = self._job.tracking
        manifest = self._shards.manifest
        number = len(self._study.trials)
        sent_at = now()
        user = current_user()
        common = Identity(
            key=self._study.key,
            experiment=options.experiment or DEFAULT_EXPERIMENT,
            name=options.run_name or self._job.out.name,
            parameters={key: str(value) for key, value in self._study.base.items()},
            tags=options.tags | ({"mlflow.user": user} if user else {}),
            folder=self._job.out.parent,
            started_at=self._started_at,
            dataset=Dataset(manifest.name, manifest.source_digest or manifest.fingerprint, self._job.choices.source),
        )
        own = {
            "key": f"{self._study.key}-{number}",
            "name": f"trial {number}",
            "parameters": {key: str(value) for key, value in trial.settings.items()},
            "started_at": min((at for *_, at in points), default=sent_at),
            "parent_key": self._study.key,
        }
        status = {"COMPLETE": "FINISHED", "PRUNED": "KILLED", "FAIL": "FAILED"}[trial.state]
        so_far: list[Point] = [("trials", number, number, sent_at)]
        so_far += [(self._monitor, number, _score(best), sent_at)] if best else []
        artifacts = [self._job.out.name] if self._job.out.exists() else []
        of_search = RunUpdate(points=so_far, artifacts=artifacts, status="FINISHED")
        result = [(self._monitor, max(trial.curve), _score(trial), sent_at)] if trial.curve else []
        of_trial = RunUpdate(points=[*as_shown(points), *result], status=status)
        try:
            send_at_once(common, of_search)
            send_at_once(common.model_copy(update=own), of_trial)
        except BadInput as error:
            console.warn(f"{error}\nThe search goes on without it. Every trial is in {self._file}.")
            self._tracking = False


def _score(trial: Trial) -> float:
    return trial.curve[max(trial.curve)]


def _without_paths(settings: Settings) -> Flat:
    return {key: value for key, value in dotted.flatten(settings).items() if key not in resolve.PATHS}
