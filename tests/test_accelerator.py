"""What a job does about GPUs, as far as that can be seen without one."""

import json
import os
import re
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

import bronx_gnn
from bronx_gnn.config import dotted
from bronx_gnn.distributed import devices, world
from bronx_gnn.errors import BadInput, JobFailed, PeerLost
from bronx_gnn.graph.whole import Size
from bronx_gnn.kernels import backends
from bronx_gnn.kernels.reference import Reference
from bronx_gnn.model.kinds import KINDS
from bronx_gnn.noise.addressed import Noise
from bronx_gnn.pipeline.plan import sizing
from bronx_gnn.train.trainer import Trainer
from tests.commands import UNTRACKED, execute
from tests.device_cases import BLOCKS, SHORT
from tests.graphs import make_shards, make_trainer, small_graph
from tests.runs import metrics_of

ROOT = Path(__file__).parents[1]
GPU = torch.device("cuda", 0)
ARXIV = Size(169_343, 2_315_598, 0)
EXACT = {"halo.mode": "exact", "partition.parts": 1, "model.width": 128, "model.heads": 8, "train.samples": 1}


@pytest.mark.parametrize("mode", ["exact", "sampled"])
def test_every_kind_and_task_trains_resumes_and_predicts_on_a_pretend_accelerator(mode):
    execute(sys.executable, "-m", "tests.accelerator_probe", mode, env=os.environ | {"PYTHONPATH": str(ROOT)}).ok()
    found = json.loads(Path("found.json").read_text())
    assert found["races"] == {}
    assert len(found["syncs"]) == (len(KINDS) if mode == "exact" else 4) + 6
    for case, syncs in found["syncs"].items():
        # Pyro reads the loss four times, and we read the terms once. A sampled step here has two parts, to copy over
        # and to count the labels of.
        reads = 4 * (2 if "ensemble" in case else 1)
        copies = 28 if "typed" in case else 20  # Its edges have more tensors, and its features are sparse.
        assert sum(syncs.values()) <= 1 + (reads if mode == "exact" else 2 * (reads + copies)), (case, syncs)


def test_two_pretend_accelerators_exchange_only_contiguous_tensors_of_their_own_and_match_one_cpu(on_workers):
    shards = str(make_shards(small_graph(60, features=4), "shards", parts=2).folder)
    quick = SHORT | {"train.epochs": 2}
    cases = {
        "diffusion": (shards, quick | {"model.likeness": True}),
        "blocks": (shards, quick | BLOCKS | {"model.norm": "batch", "eval.samples": "auto"}),
        "sampled": (shards, quick | BLOCKS | {"model.norm": "batch", "halo.mode": "sampled"}),
    }
    on_workers(2, "tests.collectives_probe", json.dumps(cases))
    assert json.loads(Path("calls.json").read_text()).keys() == {"all_reduce", "all_to_all_single"}
    for name, (_, settings) in cases.items():
        expected = bronx_gnn.fit(shards, settings=settings, out=f"cpu/{name}", experiment=None).metrics
        assert metrics_of(f"device/{name}")["test/nll"] == pytest.approx(expected["test/nll"], rel=1e-3), name


@pytest.fixture
def old_driver(monkeypatch):
    def refuse():
        raise RuntimeError("The NVIDIA driver on your system is too old (found version 12020). Please update it.")

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "init", refuse)


def test_gpus_that_the_driver_cannot_serve_are_not_taken_and_the_cause_is_named(cli, old_driver):
    make_shards(small_graph(), "shards")
    cli("train", "shards", "--out", "run", "--device", "cuda", *UNTRACKED).refused("too old (found version 12020)")
    assert cli("train", "shards", "--out", "run", *UNTRACKED).ok().err.count("too old") == 1
    started_with = json.loads(Path("run/run.json").read_text())["started_with"]
    assert started_with == {"workers": "1", "threads": "1", "backend": "numba", "device": "cpu"}


@pytest.fixture
def one_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)


def test_more_workers_than_gpus_run_on_the_cpu_unless_gpus_were_asked_for(cli, one_gpu):
    make_shards(small_graph(), "shards", parts=2)
    command = ("train", "shards", "--out", "run", "--workers", 2, *UNTRACKED)
    cli(*command, "--device", "cuda").refused("2 workers need a GPU each, and it has 1")
    assert cli(*command).ok().err.count("The job runs on the CPU") == 1
    assert json.loads(Path("run/run.json").read_text())["started_with"]["device"] == "cpu"


@pytest.mark.parametrize(
    "place", [{"PET_NNODES": "2"}, {"LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "2", "WORLD_SIZE": "4"}]
)
def test_one_of_many_machines_does_not_leave_its_gpus_by_itself(one_gpu, monkeypatch, place):
    for name, value in place.items():
        monkeypatch.setenv(name, value)
    assert devices.choose_device("auto", 0, 1) == GPU
    with pytest.raises(BadInput, match="too few GPUs"):
        devices.choose_device("auto", 0, 2)


def test_triton_that_was_asked_for_does_not_give_way(monkeypatch):
    monkeypatch.setattr(backends, "checked_triton", lambda device: "it failed with RuntimeError: no C compiler")
    with pytest.raises(BadInput, match="no C compiler"):
        backends.choose_backend("triton", GPU)
    with pytest.warns(RuntimeWarning, match="no C compiler"):
        assert type(backends.choose_backend("auto", GPU)) is Reference


@pytest.mark.parametrize("settings", [["diffusion.time=4"], ["model.blocks=3"]])
def test_the_torch_backends_estimate_is_near_what_autograd_keeps(settings):
    graph = small_graph(500, degree=60)
    trainer, settings = make_trainer(make_shards(graph, "shards"), [*settings, "diffusion.backend=torch"])
    kept = {}

    def keep(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        trainer.objectives[0](trainer.feed.graph, None, Noise(0, 0))
    estimate = sizing.worker_memory(graph.as_graph().size, settings, 1, 3, "torch").training_on_device
    # The backward pass needs a few tensors more.
    assert 1 <= estimate / sum(kept.values()) <= 1.6


def test_a_job_is_held_to_the_gpus_memory_by_its_backend_and_to_the_hosts(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: SimpleNamespace(total_memory=16e9))
    settings = dotted.build(EXACT)

    def check(backend, workers=1):
        sizing.check_workers(sizing.worker_memory(ARXIV, settings, 1, 40, backend), settings, workers, GPU)

    check("triton")
    with pytest.raises(BadInput, match=r"of each GPU's memory, and there is 16.*halo\.mode=sampled"):
        check("torch")
    monkeypatch.setenv("BRONX_MEMORY_GB", "8")
    with pytest.raises(BadInput, match=r"Training needs about .* of memory here"):
        check("triton", workers=8)


def on_the_gpu():
    raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")


@pytest.mark.parametrize(("allocate", "where"), [(on_the_gpu, "The GPU"), (lambda: torch.empty(2**56), "This machine")])
def test_running_out_of_memory_gives_advice_and_the_exit_code_that_is_not_retried(cli, monkeypatch, allocate, where):
    make_shards(small_graph(), "shards")
    monkeypatch.setattr(Trainer, "step", lambda *_: allocate())
    cli("train", "shards", "--out", "run", *UNTRACKED).refused(f"{where} ran out of memory", "halo.mode=sampled")


def test_nccls_own_error_is_not_taken_for_a_lost_peer():
    def failure(kind, last):
        where = "NCCL error in: NCCLUtils.cpp:77, unhandled system error, NCCL version 2.27.3"
        return world.explained(dist.DistBackendError(f"{where}\n{kind}: A call failed.\nLast error:\n{last}"), 3)

    full = failure("ncclSystemError", "Error while creating shared memory segment /dev/shm/nccl-x (size 9637888)")
    assert type(full) is JobFailed
    assert "NCCL failed on worker 3: Error while creating shared memory" in str(full)
    assert "Give /dev/shm more room" in str(full)
    assert type(failure("ncclRemoteError", "Connection closed by remote peer")) is PeerLost


def test_a_gpu_is_recorded_with_its_driver(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "NVIDIA H100")
    monkeypatch.setattr(torch.version, "cuda", "12.8")
    recorded = devices.describe(GPU)
    assert re.fullmatch(r"unknown|\d+(\.\d+)+", recorded.pop("driver"))
    assert recorded == {"device": "cuda", "gpu": "NVIDIA H100", "cuda": "12.8"}
