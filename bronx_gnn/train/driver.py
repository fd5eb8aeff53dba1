"""Driving the training loop: its progress, its checkpoints, and stopping when a signal asks."""

import math
import signal
import time
from collections.abc import Iterator

import torch

from bronx_gnn import console, machine, signals
from bronx_gnn.config.schema import Train
from bronx_gnn.distributed.world import World
from bronx_gnn.errors import Interrupted
from bronx_gnn.runs import checkpoint
from bronx_gnn.runs.checkpoint import Checkpoint
from bronx_gnn.runs.series import CheckpointSeries
from bronx_gnn.tracking.recorder import Recorder
from bronx_gnn.train.loop import Diverged, Epoch, Loop

_LEAST_SECONDS = 2.0
"""Better weights are saved sooner than the next checkpoint is due, but no more often than this."""


def fit(loop: Loop, settings: Train, recorder: Recorder | None) -> None:
    """Train to the end. Only the leader has a `recorder`."""
    world = loop.trainer.world
    progress = loop.progress
    remark = ""
    saved_at = -math.inf
    with signals.deferred() as received, console.progress("Epoch", settings.epochs, show=world.leads) as advance:
        for epoch in _steps(loop, recorder):
            if epoch is not None:
                metrics = epoch.metrics | (peak_memory(world) if epoch.validated else {})
                if recorder is not None:
                    recorder.metrics(metrics, epoch.number)
                remark = _remark(epoch, settings.monitor) or remark
                advance(epoch.number, f"loss {metrics['train/loss']:.3f}  {remark}")

            # A signal reaches one worker, and clocks differ, so the workers vote.
            waited = time.monotonic() - saved_at
            due = waited >= settings.checkpoint_seconds or bool(epoch and epoch.is_best and waited >= _LEAST_SECONDS)
            stopping, saving = world.sum(torch.tensor([bool(received), due], dtype=torch.int32)).tolist()
            if stopping or (saving and not loop.finished):
                _save(loop, recorder)
                saved_at = time.monotonic()
            if stopping:
                message = f"Stopped after step {progress.steps}, with a checkpoint. Training continues with --resume."
                raise Interrupted(received[0] if received else signal.SIGTERM, message)
        _save(loop, recorder)
    if world.leads and progress.epochs < settings.epochs:
        console.say(f"Stopped after epoch {progress.epochs}: no better {settings.monitor} since {progress.best_epoch}")
    elif world.leads and progress.best_epoch == settings.epochs and remark:
        console.say(
            f"The last epoch had the best {settings.monitor}. To train on, give --resume and more train.epochs."
        )


def _steps(loop: Loop, recorder: Recorder | None) -> Iterator[Epoch | None]:
    resumed_at = loop.progress.steps
    try:
        yield from loop.steps()
    except Diverged:
        # Weights that led straight to it are no place to continue from, unless they are an earlier job's.
        if recorder is not None and loop.progress.steps > resumed_at:
            CheckpointSeries(recorder.folder.checkpoints).discard(loop.progress.steps)
        loop.trainer.world.gather(None)
        raise


def _remark(epoch: Epoch, monitor: str) -> str:
    shown = dict.fromkeys(name for name in ("val/accuracy", monitor) if name in epoch.metrics)
    return "  ".join(f"{name} {epoch.metrics[name]:.3f}" for name in shown)


def _save(loop: Loop, recorder: Recorder | None) -> None:
    """Write the history, a checkpoint, and then the best weights, which that can make again. A collective call."""
    with loop.trainer.world.checking():
        if recorder is None:
            return
        recorder.save()
        folder = recorder.folder
        tensors, facts = loop.state_dict()
        CheckpointSeries(folder.checkpoints).add(loop.progress.steps, Checkpoint(tensors, {**facts, **recorder.origin}))
        if loop.best_weights:
            facts = {"epoch": loop.progress.best_epoch, **recorder.origin}
            checkpoint.save(folder.best_checkpoint, Checkpoint(loop.best_weights, facts))


def peak_memory(world: World) -> dict[str, float]:
    """The peak memory of the worker that has used the most."""
    peaks = {"memory/peak_gb": machine.peak_memory()}
    if world.device.type == "cuda":
        peaks["memory/gpu_peak_gb"] = torch.cuda.max_memory_allocated()
    everyone = world.gather(peaks)
    return {name: max(each[name] for each in everyone) / 1e9 for name in peaks}
