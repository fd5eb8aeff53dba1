"""A worker that waits inside NCCL is ended by its watchdog, however its peer has died."""

import multiprocessing
from pathlib import Path

import pytest
import torch.distributed as dist

from tests import peers

PROCESSES = multiprocessing.get_context("forkserver")


@pytest.mark.parametrize(
    ("fate", "is_replaced", "cause"),
    [
        ("is killed", False, "Worker 1 has been silent for 4 s"),
        ("raises", False, "Worker 1 has failed (CUDA out of memory)"),
        ("is killed", True, "Worker 1 has died and been replaced"),
    ],
)
def test_a_waiting_worker_ends_within_the_peer_timeout(tmp_path, monkeypatch, fate, is_replaced, cause):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[1]))
    PROCESSES.set_forkserver_preload(["tests.peers"])
    agent = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    started = []

    def start(rank, fate):
        started.append(PROCESSES.Process(target=peers.work, args=(rank, agent.port, tmp_path, fate)))
        started[-1].start()
        return started[-1]

    try:
        waiting = start(0, "waits")
        start(1, fate).join()
        if is_replaced:
            start(1, "waits")
        waiting.join(3 * peers.TIMEOUT)
        assert waiting.exitcode == 1
        assert cause in (tmp_path / "cause-0").read_text()
    finally:
        for process in started:
            process.kill()
            process.join()
