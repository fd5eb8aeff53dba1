"""`bronx eval`, perhaps with labels that have come later: the report, its MLflow run, and a new calibration."""

import uuid
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import torch

from bronx_gnn import console
from bronx_gnn.analysis.audit import audit
from bronx_gnn.analysis.report import make_report
from bronx_gnn.database.id_files import read_late_labels
from bronx_gnn.distributed import replacement
from bronx_gnn.distributed.world import World
from bronx_gnn.errors import BadInput
from bronx_gnn.eval.evaluation import Evaluation
from bronx_gnn.eval.known import KnownExamples
from bronx_gnn.eval.predictor import Predictor
from bronx_gnn.graph.categories import as_text, positions_in
from bronx_gnn.graph.local import Examples
from bronx_gnn.graph.split import NONE, SPLITS, TEST, VAL
from bronx_gnn.pipeline.jobs import EvalJob, Metrics
from bronx_gnn.pipeline.plan.scoring import check_metrics_are_held_out
from bronx_gnn.pipeline.scorer import Scorer, scoring
from bronx_gnn.runs import checkpoint
from bronx_gnn.runs.checkpoint import Checkpoint
from bronx_gnn.runs.folder import DOUBTFUL_EDGES, History, RunFolder, RunInfo
from bronx_gnn.runs.trained import write_seen
from bronx_gnn.storage import files
from bronx_gnn.storage.location import Location
from bronx_gnn.tracking.mirror import RunUpdate, send_at_once
from bronx_gnn.tracking.options import RUN_URI, current_user, now
from bronx_gnn.tracking.recorder import identity


class _Late(NamedTuple):
    indices: torch.Tensor
    """The examples' rows in their source, rising."""
    targets: torch.Tensor
    keys: np.ndarray


def run_evaluation(job: EvalJob, world: World) -> Metrics:
    with scoring(job, world) as scorer:
        world.on_leader(lambda: check_metrics_are_held_out(scorer.run, scorer.shards, has_late_labels=bool(job.labels)))
        return scorer.evaluate().metrics() if job.out is None else _assess(job, job.out, scorer)


def _assess(job: EvalJob, out: Location, scorer: Scorer) -> Metrics:
    """Score the graph and write the report. Any late labels are the test examples, under the run's own calibration."""
    started_at = now()
    late = scorer.world.from_leader(lambda: _late_labels(job.labels, scorer) if job.labels else None)
    evaluation = scorer.evaluate(job.drift_out)
    world = evaluation.world
    folder = RunFolder(out)
    if late:
        evaluation = evaluation.with_examples(_with_late_labels(evaluation.examples, late))
    metrics = evaluation.metrics()
    if not metrics:
        raise BadInput("The graph has no validation or test nodes. Give their labels with --labels.")
    is_later = scorer.decoder.schema.examples.source != "nodes" and not world.count(evaluation.examples.split == VAL)
    spent = TEST if late or is_later else VAL
    recalibrated = _calibrated_anew(evaluation, spent) if job.recalibrate else None
    found = audit(evaluation.decoder, world, fits=False)
    metrics |= found.metrics
    report, scoreboard = make_report(evaluation, found)

    def write() -> None:
        names = sorted([*report, *(entry.name for entry in files.entries(folder.report))])
        info = _info(job, out, scorer).model_copy(update={"started_at": started_at, "report_files": names})
        points = [(name, 0, value, now()) for name, value in (metrics | scoreboard).items()]
        with replacement.staging(out, folder.metrics_file.name) as path:
            staged = RunFolder(path)
            for name, content in report.items():
                files.write(staged.report / name, content)
            if recalibrated is not None:
                _write_run(staged, info, scorer, recalibrated)
                _write_seen(staged, info, scorer, late, spent)
                staged.write_history(History(status="FINISHED", points=points))
            staged.write_metrics(metrics)
        if job.tracking.enabled:
            of_report = [f"report/{name}" for name in names if name != DOUBTFUL_EDGES]
            artifacts = folder.artifacts() if recalibrated else [folder.metrics_file.name, *of_report]
            update = RunUpdate(points=points, artifacts=artifacts, status="FINISHED", has_model=job.recalibrate)
            _track(folder, info, scorer, update)

    world.on_leader(write)
    return metrics


def _late_labels(file: Location, scorer: Scorer) -> _Late:
    if scorer.decoder.schema.examples.source != "nodes":
        raise BadInput("--labels is for nodes, and an id does not name this run's examples. Give them with --examples.")
    late = read_late_labels(file, scorer.settings, scorer.decoder.schema)
    known = KnownExamples(scorer.shards)
    asked, rows = known.rows_of(late.ids, late.kinds)
    if np.any(np.diff(asked) == 0):
        name = as_text(late.ids)[asked[np.argmin(np.diff(asked))]]
        raise BadInput(f'{late.name}: "{name}" is an id among several kinds. Add a column node_type.')
    nodes = known.table.take(rows)
    is_new = positions_in(nodes["split"], SPLITS[:TEST]) < 0
    keys = nodes["key"].to_numpy()
    if scorer.run.seen is not None:
        is_new &= scorer.run.seen.split_of(keys) == NONE
    left_out = {"not in the graph": len(late.ids) - len(asked), "training or validation nodes": int(np.sum(~is_new))}
    reasons = ", and ".join(f"{count:,} are {reason}" for reason, count in left_out.items() if count)
    if not is_new.any():
        hint = known.lookup.hint(as_text(late.ids)[0].as_py()) if len(late.ids) and not len(asked) else ""
        raise BadInput(f"{late.name} has no label to score: {reasons or 'all are blank'}.{hint} Check the graph given.")
    console.say(
        f"The test nodes are the {is_new.sum():,} of {late.name}." + (f" Of its others, {reasons}." if reasons else "")
    )
    indices, order = torch.from_numpy(nodes["index"].to_numpy()[is_new]).sort()
    targets = scorer.decoder.task.targets(pa.chunked_array([late.labels.take(asked[is_new])]))
    return _Late(indices, targets[order], keys[is_new])


def _with_late_labels(examples: Examples, late: _Late) -> Examples:
    is_late = torch.isin(examples.ids, late.indices)
    labels = examples.labels.clone()
    labels[is_late] = late.targets[torch.searchsorted(late.indices, examples.ids[is_late])]
    split = examples.split.where(examples.split != TEST, NONE).where(~is_late, TEST)
    return replace(examples, labels=labels, split=split)


def _calibrated_anew(evaluation: Evaluation, split: int) -> Predictor:
    examples = evaluation.examples
    if not evaluation.world.count(examples.split == split):
        raise BadInput("The graph has no validation nodes to calibrate on. Give labels with --labels.")
    skew = evaluation.predictor.task.skewed_label(evaluation.scored(examples.split == split).pooled(evaluation.world))
    if skew is not None:
        raise BadInput(
            f"These labels are no sample of the nodes: {skew}. To calibrate on them would spoil every probability. "
            "Label a random sample, whatever its classes, or if the classes have changed so much, use --init-from."
        )
    examples = replace(examples, split=torch.where(examples.split == split, VAL, NONE).to(examples.split))
    predictor = evaluation.predictor.calibrated_on(evaluation.predictive, examples, evaluation.world)
    if evaluation.world.leads:
        predictor.warn_of_calibration()
    return predictor


def _info(job: EvalJob, out: Location, scorer: Scorer) -> RunInfo:
    trained = scorer.run
    own = {
        "version": RunInfo.model_fields["version"].default,
        "key": uuid.uuid4().hex,
        "name": job.tracking.run_name or out.resolve().name,
        "experiment": job.tracking.experiment or trained.info.experiment,
        "tags": job.tracking.tags | {"evaluates": trained.info.key},
        "user": current_user(),
        "shards": str(trained.shards.resolve()),
        "graph_schema": scorer.decoder.schema,
        "started_from": f"{RUN_URI}{trained.info.key}",
        "folder": None,
    }
    return trained.info.model_copy(update=own)


def _write_run(folder: RunFolder, info: RunInfo, scorer: Scorer, predictor: Predictor) -> None:
    """Write a recalibrated copy of the run, so that the one which may be registered or in use stays as it is."""
    trained = scorer.run
    folder.begin(info, scorer.settings)
    checkpoint.save(folder.best_checkpoint, Checkpoint(trained.weights, checkpoint.origin(info.key, scorer.settings)))
    predictor.save_calibration(folder, info.key)
    if trained.profile is not None:
        files.write(folder.profile, trained.profile.model_dump_json() + "\n")


def _write_seen(folder: RunFolder, info: RunInfo, scorer: Scorer, late: _Late | None, spent: int) -> None:
    """Record that the nodes which have calibrated the run are held out no longer."""
    if scorer.run.seen is None:
        return
    if late is None:
        keys, splits, _ = scorer.shards.seen_in(scorer.shards.parts)
        keys = keys[splits == spent]
    else:
        keys = late.keys
    write_seen(folder, scorer.run.seen.with_validation(keys), info.key)


def _track(folder: RunFolder, info: RunInfo, scorer: Scorer, update: RunUpdate) -> None:
    manifest = scorer.shards.manifest
    graph = {"dataset": manifest.name, "fingerprint": manifest.fingerprint, "source_digest": manifest.source_digest}
    scored = info.model_copy(update=graph)
    own = {"parent_key": scorer.run.info.key, "context": "evaluation"}
    try:
        send_at_once(identity(folder, scored, scorer.settings).model_copy(update=own), update)
    except BadInput as error:
        console.warn(f"{error}\nThe report is in {folder.path} all the same.")
