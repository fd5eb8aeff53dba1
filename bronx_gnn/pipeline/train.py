"""The middle stage: train on shards, evaluate the best weights, and record it all."""

import contextlib
import shlex
import uuid
from dataclasses import dataclass, replace

import torch

from bronx_gnn import console, machine
from bronx_gnn.analysis import drift, graph_sample
from bronx_gnn.analysis.audit import Audit
from bronx_gnn.analysis.report import make_report
from bronx_gnn.config import dotted, resolve
from bronx_gnn.config.schema import Settings
from bronx_gnn.distributed import devices
from bronx_gnn.distributed.lease import Lease
from bronx_gnn.distributed.ranks import local_workers
from bronx_gnn.distributed.world import World
from bronx_gnn.eval import outputs
from bronx_gnn.eval.evaluation import Evaluation
from bronx_gnn.eval.predictor import Predictor
from bronx_gnn.graph.schema import Schema
from bronx_gnn.graph.seen import SeenNodes
from bronx_gnn.graph.split import TRAIN
from bronx_gnn.kernels import scratch
from bronx_gnn.kernels.backends import choose_backend
from bronx_gnn.partition.read.decode import Decoder
from bronx_gnn.partition.read.shards import Shards
from bronx_gnn.pipeline import warm_start
from bronx_gnn.pipeline.assembly import (
    build_trainer,
    evaluates_from_disk,
    seen_in,
    training_decoder,
    verify_own_shards,
    with_audit,
    without_spent_nodes,
)
from bronx_gnn.pipeline.claims import claim_run_folder
from bronx_gnn.pipeline.jobs import Metrics, TrainJob
from bronx_gnn.pipeline.plan import sizing
from bronx_gnn.pipeline.plan.checks import announce, check_training, warn_of_overridden
from bronx_gnn.pipeline.plan.defaults import defaults_for, explain
from bronx_gnn.pipeline.plan.facts import GraphFacts
from bronx_gnn.pipeline.plan.scoring import check_metrics_are_held_out
from bronx_gnn.pipeline.plan.settings import settings_for_shards
from bronx_gnn.pipeline.race import race
from bronx_gnn.runs.checkpoint import origin
from bronx_gnn.runs.folder import History, RunFolder, RunInfo
from bronx_gnn.runs.trained import Trained, read_seen, write_seen
from bronx_gnn.storage import files
from bronx_gnn.tracking.artifacts import absolute_run, open_run
from bronx_gnn.tracking.options import DEFAULT_EXPERIMENT, current_user
from bronx_gnn.tracking.recorder import Recorder, default_name, identity
from bronx_gnn.tracking.tracker import Tracker
from bronx_gnn.train.driver import fit, peak_memory
from bronx_gnn.train.feeds import ExactFeed
from bronx_gnn.train.loop import Loop, Progress
from bronx_gnn.train.resume import ResumeState
from bronx_gnn.train.schedule import Schedule


@dataclass(frozen=True)
class _Plan:
    settings: Settings
    decoder: Decoder
    earlier: ResumeState | None
    folder: RunFolder
    """Where the run is made."""
    key: str
    start: Trained | None
    """The run whose weights it begins with."""
    seen: SeenNodes | None
    """Only the leader has it."""
    audit: Audit


def run_training(job: TrainJob, world: World) -> Metrics:
    lease = Lease(job.out, token=job.lease_token)
    with contextlib.ExitStack() as stack:
        plan = _plan(job, *world.from_leader(lambda: _claim(job, lease, stack)), world)
        stack.enter_context(sizing.advising_on_memory(sizing.cure_of_training(plan.settings)))
        loop = Loop(build_trainer(plan.decoder, world, may_import=job.may_import), plan.settings)
        if plan.start is not None:
            warm_start.start_from(plan.start, loop.trainer, plan.decoder.schema)
        if plan.earlier is not None and plan.earlier.state is not None:
            loop.load_state_dict(plan.earlier.state)
            if world.leads:
                console.say(f"Resuming after step {loop.progress.steps}")

        # Up to here nothing has been written, so bad input has cost nothing.
        recorder = None
        with world.checking():
            if world.leads:
                recorder = _begin(job, plan, lease, world, loop.trainer.network.backend.name)
                stack.enter_context(recorder.until_the_end())
                stack.push(lambda failure, *_: world.is_leaving.set() if failure else None)
                world.on_peer_loss.append(lambda: recorder.end("FAILED"))
        stack.enter_context(machine.keeping_freed_memory(large_blocks=plan.settings.halo.mode == "exact"))
        fit(loop, plan.settings.train, recorder)
        progress = loop.progress
        weights = loop.best_weights
        feed = loop.trainer.feed
        is_whole = plan.decoder.shards.manifest.sections == 1 and not job.resources.from_disk
        exact = (feed.graph, feed.halo) if isinstance(feed, ExactFeed) and feed.is_whole and is_whole else None
        del loop, feed  # The optimiser and the cache of parts go before the merged graph comes.
        scratch.release()
        machine.release_freed_memory()
        if world.leads:
            console.say(f"Evaluating the weights of epoch {progress.best_epoch} on the whole graph")
        from_disk = exact is None and evaluates_from_disk(plan.decoder, job.resources, world)
        evaluating = world.on_hosts() if from_disk else world
        options = {"may_import": job.may_import, "from_disk": from_disk}
        predictor = Predictor.of_weights(weights, plan.decoder.schema, plan.settings, evaluating, **options)
        evaluation = Evaluation.make(replace(predictor, key=plan.key), plan.decoder, evaluating, exact)
        return progress.train_metrics | _conclude(evaluation, progress, plan, recorder)


def _conclude(evaluation: Evaluation, progress: Progress, plan: _Plan, recorder: Recorder | None) -> Metrics:
    folder = plan.folder
    world = evaluation.world
    calibration = evaluation.calibration
    results = {"train/best_epoch": progress.best_epoch, "train/temperature": calibration.temperature}
    results |= evaluation.metrics() | plan.audit.metrics
    report, scoreboard = make_report(evaluation, plan.audit)
    if world.leads and evaluation.shards.manifest.graph_schema.split_cuts:
        console.say("These figures are of a random split." + _advice_on_time(evaluation.predictor.schema))
    inputs = graph_sample.of_inputs(evaluation.shards, evaluation.predictor.schema, world)
    profile = drift.profile_of(inputs | graph_sample.of_predictions(evaluation))
    world.on_leader(lambda: None if recorder is None else recorder.confirm_folder())
    with outputs.leaders_writer(folder.predictions, evaluation) as write:
        outputs.write_predictions(write, evaluation)
    peaks = peak_memory(world)
    with world.checking():
        if recorder is not None:
            # One past the last epoch, so that MLflow's tables, which show a last value, agree with the file.
            recorder.metrics(results | scoreboard | peaks, progress.epochs + 1)
            folder.write_info(folder.info().model_copy(update={"report_files": sorted(report)}))
            evaluation.predictor.save_calibration(folder, evaluation.predictor.key)
            files.write(folder.profile, profile.model_dump_json() + "\n")
            for name, content in report.items():
                files.write(folder.report / name, content)
            recorder.finish(progress.train_metrics | results)
    return results


def _advice_on_time(schema: Schema) -> str:
    tables = schema.of_tables
    groups = [tables.examples.features, *(kind.features for kind in tables.kinds if kind.has_labels)]
    dates = [column.name for features in groups if features for column in features.columns if column.type == "date"]
    return f" To see how the run does on later rows, give --time {shlex.quote(dates[0])}." if dates else ""


def _claim(job: TrainJob, lease: Lease, stack: contextlib.ExitStack) -> tuple[ResumeState | None, RunFolder]:
    """Give what there is to resume, and where to work: beside any run that this job must not damage."""
    out = RunFolder(job.out)
    claim_run_folder(job, lease, stack)
    earlier = ResumeState.find(out) if job.resume else None
    if earlier is None:
        out.check_free(overwrite=job.overwrite)
        return None, out.next if out.has_run() else out
    return earlier, out.next if out.metrics_file.exists() else earlier.folder


def _plan(job: TrainJob, earlier: ResumeState | None, folder: RunFolder, world: World) -> _Plan:
    start = world.from_leader(lambda: _run_to_start_from(job, earlier))
    key = world.from_leader(lambda: earlier.info.key if earlier else uuid.uuid4().hex)
    with world.checking():
        shards = Shards.open(job.shards)
        if earlier is not None:
            earlier.check_shards(shards)
        before = next((each.settings for each in (earlier, start) if each and each.settings), None)
        settings = settings_for_shards(job.choices, shards.manifest, before)
        if before is not None and settings.model.evidence == "auto":  # The weights have settled it.
            settings = dotted.changed(settings, {"model.evidence": before.model.evidence})
    # Each machine may have had the graph at a path of its own.
    world.agree({"the shards": shards.manifest.fingerprint, **dotted.flatten(settings), **dict.fromkeys(resolve.PATHS)})
    inherited = world.from_leader(lambda: _seen_before(earlier, start, shards))
    shards = without_spent_nodes(shards, inherited, world)
    with world.checking():
        if earlier is not None:
            earlier.check_settings(settings)
        if earlier is not None and earlier.info.started_from is not None:
            decoder = Decoder(shards, earlier.info.graph_schema, settings)
        elif start is not None:
            decoder = Decoder(shards, warm_start.grown_schema(start, shards.manifest, settings), settings)
        else:
            decoder = training_decoder(shards, settings)
        size = sizing.size_of_shards(shards.manifest, settings, TRAIN)
        backend = choose_backend(settings.diffusion.backend, world.device).name
        check_training(size, decoder.schema, settings, world.device, backend, local_workers(), world.size)
        verify_own_shards(shards, settings, world)
    has_begun = earlier is not None and earlier.state is not None
    if earlier is not None and has_begun:
        schema = decoder.schema.model_copy(update={"evidence": earlier.info.graph_schema.evidence})
        decoder = replace(decoder, schema=schema)
    decoder, found = with_audit(decoder, world, fits=not has_begun)
    is_chosen = settings.model.evidence == "auto" and decoder.settings.model.evidence is True
    winner = None
    if before is None:
        decoder, winner = race(decoder, job.choices, world, may_import=job.may_import)
    settings = decoder.settings

    own = seen_in(shards, world)
    seen = SeenNodes.of(*own).after(inherited) if world.leads else None
    if world.leads:
        warn_of_overridden(job.choices, shards.manifest)
        per_step = Schedule.of(shards.section(TRAIN), settings).parts_per_step
        announce(settings, per_step, world.size, world.device.type, torch.get_num_threads())
        facts = replace(GraphFacts.of_shards(shards.manifest), winner=winner)
        defaults = defaults_for(job.choices, shards.manifest.name, facts)
        reasons = explain(defaults, job.choices, settings) if before is None else []
        for line in (*reasons, *decoder.task.advice(settings)):
            console.say(line)
        if decoder.schema.links is None and decoder.schema.times is None:
            console.say(str(found) + " Chose model.evidence=true, so those weigh less." * is_chosen)
    return _Plan(settings, decoder, earlier, folder, key, start, seen, found)


def _seen_before(earlier: ResumeState | None, start: Trained | None, shards: Shards) -> SeenNodes | None:
    """Give the nodes seen by the runs that this one starts from, if it does."""
    if start is not None:
        check_metrics_are_held_out(start, shards, has_late_labels=False)
        return start.seen
    if earlier is None or earlier.info.started_from is None:
        return None
    return read_seen(earlier.folder, earlier.info.key)


def _run_to_start_from(job: TrainJob, earlier: ResumeState | None) -> Trained | None:
    if earlier is not None and earlier.state is not None:
        return None  # Its own checkpoint has the weights.
    name = job.init_from if earlier is None else earlier.info.started_from
    return None if name is None else open_run(name)


def _begin(job: TrainJob, plan: _Plan, lease: Lease, world: World, backend: str) -> Recorder:
    out = RunFolder(job.out)
    folder = plan.folder
    earlier = plan.earlier
    manifest = plan.decoder.shards.manifest
    resources = {"workers": str(world.size), "threads": str(torch.get_num_threads()), "backend": backend}
    name = job.out.resolve().name if job.is_out_given else default_name(manifest.name, plan.settings)
    info = RunInfo(
        key=plan.key,
        dataset=manifest.name,
        shards=out.reference_to(job.shards),
        fingerprint=manifest.fingerprint,
        source_digest=manifest.source_digest,
        graph_schema=plan.decoder.schema,
        experiment=earlier.info.experiment if earlier else job.tracking.experiment or DEFAULT_EXPERIMENT,
        name=earlier.info.name if earlier else job.tracking.run_name or name,
        tags=(earlier.info.tags if earlier else {}) | job.tracking.tags,
        started_with=resources | devices.describe(world.device),
        versions=machine.versions(),
        labelled_until=manifest.labelled_until,
        started_at=earlier.info.started_at if earlier else job.started_at,
        user=earlier.info.user if earlier else current_user(),
        started_from=earlier.info.started_from if earlier else job.init_from and absolute_run(job.init_from),
    )
    if earlier is None or earlier.folder != folder:
        out.abandon_next(keeping=job.shards)
    files.remove(folder.metrics_file)
    folder.begin(info, plan.settings)
    assert plan.seen is not None
    write_seen(folder, plan.seen, info.key)
    mirrored = identity(out, info, plan.settings).model_copy(update={"active_run": job.tracking.active_run})
    tracker = Tracker(mirrored) if job.tracking.enabled else None
    history = earlier.history if earlier else History()
    return Recorder(out, folder, origin(info.key, plan.settings), lease, history, tracker)
