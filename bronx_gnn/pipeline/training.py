"""The middle stage: train on shards, evaluate the best weights, and record it all."""

import contextlib
from collections.abc import Iterator

import torch

from bronx_gnn import console, storage
from bronx_gnn.config import resolve
from bronx_gnn.config.schema import Settings
from bronx_gnn.eval.plots import reliability_diagram
from bronx_gnn.partition.decode import Decoder
from bronx_gnn.partition.shards import Shards
from bronx_gnn.pipeline import machine
from bronx_gnn.pipeline.assembly import build_trainer, exact_graph, training_decoder
from bronx_gnn.pipeline.evaluation import Evaluation, evaluate, write_predictions
from bronx_gnn.pipeline.jobs import Metrics, TrainJob
from bronx_gnn.pipeline.planning import announce
from bronx_gnn.runs import checkpoint
from bronx_gnn.runs.folder import RunFolder
from bronx_gnn.tracking.tracker import MlflowTracker, Tracker
from bronx_gnn.train.feeds import ExactFeed
from bronx_gnn.train.loop import Epoch, epochs
from bronx_gnn.train.trainer import Trainer
from bronx_gnn.world import World


def run_training(job: TrainJob, world: World) -> Metrics:
    settings, folder = job.settings, RunFolder(job.out)
    with world.checking():
        shards = Shards.open(job.shards)
        if world.leads:
            folder.check_free(overwrite=job.overwrite)
        shards.verify(range(world.rank, shards.num_parts, world.size))
        decoder = training_decoder(shards, settings)
    if world.leads:
        announce(settings, world.size, world.device.type, torch.get_num_threads())
    trainer = build_trainer(decoder, settings, world)

    # Up to here nothing has been written, so bad input has cost nothing.
    with _tracked(job, decoder, world) as tracker:
        if world.leads:
            folder.create(settings, job.shards, shards.manifest.fingerprint, decoder.vocabulary, machine.versions())
            tracker.artifact(folder.config)
        best, last = _fit(trainer, settings, folder, tracker)

        network, exact = trainer.network, trainer.feed
        del trainer
        if not isinstance(exact, ExactFeed):
            del exact  # Its cache of parts goes before the merged graph comes.
            exact = exact_graph(decoder, world)
        if world.leads:
            console.say(f"Evaluating the weights of epoch {best.number} on the whole graph")
        evaluation = evaluate(network, exact, settings, shards.manifest.name, world)
        write_predictions(folder.predictions, evaluation.predictive, decoder, world)

        metrics = {name: value for name, value in best.metrics.items() if name.startswith("train/")}
        metrics |= {"train/best_epoch": best.number, **evaluation.metrics}
        # One past the last epoch, so that MLflow's tables, which show a metric's last value, agree with the file.
        tracker.metrics(metrics | _peak_memory(world), last.number + 1)
        if world.leads:
            _plot(evaluation, folder, tracker)
            folder.write_metrics(metrics)
    return metrics


def _fit(trainer: Trainer, settings: Settings, folder: RunFolder, tracker: Tracker) -> tuple[Epoch, Epoch]:
    """Train, leave the network with its best weights, and give the best epoch and the last."""
    world, remark = trainer.world, ""
    with console.progress("Epoch", settings.train.epochs, show=world.leads) as advance:
        for epoch in epochs(trainer, settings):
            tracker.metrics(epoch.metrics | (_peak_memory(world) if epoch.validated else {}), epoch.number)
            if "val/nll" in epoch.metrics:
                remark = f"val accuracy {epoch.metrics['val/accuracy']:.3f}  val nll {epoch.metrics['val/nll']:.3f}"
            advance(epoch.number, f"loss {epoch.metrics['train/loss']:.3f}  {remark}")
            if epoch.is_best:
                best, weights = epoch, {name: tensor.clone() for name, tensor in trainer.network.state_dict().items()}
                if world.leads:
                    checkpoint.save(folder.best_checkpoint, checkpoint.Checkpoint(weights, {"epoch": epoch.number}))
    if world.leads and epoch.number < settings.train.epochs:
        console.say(f"Stopped after epoch {epoch.number}: no better {settings.train.monitor} since epoch {best.number}")
    trainer.network.load_state_dict(weights)
    return best, epoch


@contextlib.contextmanager
def _tracked(job: TrainJob, decoder: Decoder, world: World) -> Iterator[Tracker]:
    tracker = Tracker()
    with world.checking():
        if world.leads and job.tracking is not None:
            manifest = decoder.shards.manifest
            facts = {"dataset": manifest.name, "shards.fingerprint": manifest.fingerprint, "workers": world.size}
            facts |= {"device": world.device.type, "threads": torch.get_num_threads()}
            tags = {f"version.{package}": version for package, version in machine.versions().items()}
            tags |= {"run_folder": str(job.out.resolve()), "mlflow.source.name": "bronx"}
            options = job.tracking.model_copy(update={"run_name": job.tracking.run_name or job.out.resolve().name})
            tracker = MlflowTracker(options, resolve.flatten(job.settings) | facts, tags)
    try:
        yield tracker
    except BaseException as error:
        tracker.finish("KILLED" if isinstance(error, KeyboardInterrupt) else "FAILED")
        raise
    tracker.finish("FINISHED")


def _peak_memory(world: World) -> Metrics:
    """Of the worker that has used the most."""
    peaks = {"memory/peak_gb": machine.peak_memory()}
    if world.device.type == "cuda":
        peaks["memory/gpu_peak_gb"] = torch.cuda.max_memory_allocated()
    everyone = world.gather(peaks)
    return {name: max(each[name] for each in everyone) / 1e9 for name in peaks}


def _plot(evaluation: Evaluation, folder: RunFolder, tracker: Tracker) -> None:
    for split in ("test", "val"):
        if evaluation.tallies[split].metrics(split):
            with storage.atomic_file(folder.reliability_diagram) as partial:
                partial.write_bytes(reliability_diagram(evaluation.tallies[split], split))
            tracker.artifact(folder.reliability_diagram)
            return
