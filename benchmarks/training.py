"""Timing BRONX's own trainer, under torchrun. `scale` shares its settings."""

import json
import subprocess
import sys
import time
from pathlib import Path

import torch

from benchmarks.harness import ROOT
from bronx_gnn import machine
from bronx_gnn.config.resolve import SettingsSources
from bronx_gnn.distributed import world
from bronx_gnn.partition.read.decode import Decoder
from bronx_gnn.partition.read.shards import Shards
from bronx_gnn.pipeline import assembly
from bronx_gnn.pipeline.launch.torchrun import ON_ONE_MACHINE
from bronx_gnn.pipeline.plan import sizing
from bronx_gnn.pipeline.plan.settings import settings_for_shards

SETTINGS = (
    "model.width=128",
    "model.heads=8",
    "train.samples=1",
    "train.distillation=0",
    "train.agreement=0",
    "diffusion.time=4",
    "diffusion.tolerance=1e-3",
    "halo.size=0.5",
)


def measure(shards: Path, task: str, workers: int, threads: int, epochs: int = 1, *settings: str) -> dict[str, float]:
    """`task` is the halo mode to train in. With several epochs, the first only warms up."""
    command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={workers}", *ON_ONE_MACHINE]
    command += ["-m", "benchmarks.training", str(shards.absolute()), task, str(threads), str(epochs), *settings]
    return json.loads(subprocess.run(command, cwd=ROOT, check=True, stdout=subprocess.PIPE, text=True).stdout)


def decoder_for(folder: Path, mode: str, *settings: str) -> Decoder:
    shards = Shards.open(folder)
    choices = SettingsSources.parse("none", None, [*SETTINGS, f"halo.mode={mode}", *settings], {})
    return assembly.training_decoder(shards, settings_for_shards(choices, shards.manifest))


def work(decoder: Decoder, epochs: int, joined: world.World) -> dict[str, float]:
    shards = decoder.shards
    settings = decoder.settings
    trainer = assembly.build_trainer(decoder, joined)
    marks = [time.perf_counter()]
    steps = trainer.feed.steps_per_epoch
    for epoch in range(epochs):
        for step in range(steps):
            trainer.step(epoch * steps + step)
        marks.append(time.perf_counter())
    # A sum of long gradients sends 2 (n − 1) / n of the gradients from each of n workers.
    sent = sum(weight.nbytes for weight in trainer.network.parameters()) * 2 * (joined.size - 1) / joined.size
    sent += trainer.feed.halo.bytes_sent / epochs if trainer.feed.halo else 0
    durations = torch.tensor(marks, dtype=torch.float64).diff()
    size = sizing.size_of_shards(shards.manifest, settings)
    needs = sizing.worker_memory(size, settings, joined.size, len(shards.manifest.graph_schema.labels.classes))
    return {
        "seconds": float(durations[min(1, len(durations) - 1) :].quantile(0.5)),
        "bytes_sent": sum(joined.gather(sent)),
        "peak_memory": max(joined.gather(machine.peak_memory())),
        "estimate": needs.training,
    }


if __name__ == "__main__":
    _, folder, task, threads, epochs, *others = sys.argv
    machine.use_threads(int(threads), 1)
    machine.keep_freed_memory(large_blocks=task == "exact")
    with world.join("auto", 120, print) as joined:
        mode = "exact" if task == "exact" else "sampled"
        result = work(decoder_for(Path(folder), mode, *others), int(epochs), joined)
        assert torch.get_num_threads() == int(threads)
        if joined.leads:
            print(json.dumps(result))
