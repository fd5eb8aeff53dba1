"""Two machines, made of network namespaces. They share no folder."""

import contextlib
import os
import sys
from pathlib import Path

import pandas as pd
import pytest

from tests.commands import BRONX, QUICK, TORCHRUN, execute
from tests.graphs import make_shards, save_npz, small_graph
from tests.ports import reserve_port
from tests.runs import ENDLESS, Job, checkpoints_of, metrics_of, predictions_of, runs_in, steps_of
from tests.services import Machines, mlflow_server, s3_server, wait_for

FIRST = Machines.addresses[0]


@pytest.fixture
def machines():
    with Machines() as both:
        yield both


def start(machines, machine, *args, env=None):
    Path(f"m{machine}").mkdir(exist_ok=True)
    env = {"GLOO_SOCKET_IFNAME": machines.interface, "NO_PROXY": FIRST, **(env or {})}
    return Job(*args, launcher=machines.inside(machine), env=env, cwd=f"m{machine}")


def from_variables(machine):
    return {"PET_NNODES": "2", "PET_NODE_RANK": str(machine), "PET_MASTER_ADDR": FIRST, "PET_MASTER_PORT": "29500"}


def outcomes(*jobs):
    with contextlib.ExitStack() as stack:
        return [job.outcome() for job in [stack.enter_context(job) for job in jobs]]


def test_two_agents_with_s3_and_mlflow_give_the_single_process_result(cli, machines, tmp_path):
    make_shards(small_graph(), "shards", parts=4)
    settings = (*QUICK, "--device", "cpu", "--set", "halo.mode=sampled")
    cli("train", "shards", "--out", "one", "--no-tracking", *settings).ok()

    where = {"host": FIRST, "inside": machines.inside(0)}
    with s3_server(tmp_path / "s3", **where) as env, mlflow_server(tmp_path / "server", **where) as uri:
        upload = "from bronx_gnn.storage.location import *; locate('s3://bucket/shards').upload(Path('shards'))"
        execute(*machines.inside(0), sys.executable, "-c", upload, env=os.environ | env | {"NO_PROXY": FIRST}).ok()
        env |= {"MLFLOW_TRACKING_URI": uri}

        def train(machine):
            static = ("--nnodes=2", f"--node-rank={machine}", f"--master-addr={FIRST}", "--master-port=29500")
            command = ("-m", "bronx_gnn", "train", "s3://bucket/shards", "--out", "run", *settings)
            return start(machines, machine, *TORCHRUN, *static, *command, env=env)

        early = train(1)
        early.until(
            lambda: machines.refused_connections(1), "the second machine to be waiting for the first", pause=0.3
        )
        for outcome in outcomes(early, train(0)):
            outcome.ok()

        def evaluate(machine):
            c10d = ("--nnodes=2", "--rdzv-backend=c10d", f"--rdzv-endpoint={FIRST}:29400", "--rdzv-id=e")
            own = (f"--rdzv-conf=is_host={int(machine == 0)}", f"--local-addr={Machines.addresses[machine]}")
            return start(machines, machine, *TORCHRUN, *c10d, *own, "-m", "bronx_gnn", "eval", "run", env=env)

        said = "".join(outcome.ok().err for outcome in outcomes(evaluate(0), evaluate(1)))
        assert said.count(f"{metrics_of('m0/run')['test/nll']:.4f}") == 1

    assert not Path("m1/run").exists()
    assert metrics_of("m0/run") == pytest.approx(metrics_of("one"), rel=1e-4)
    one, two = map(predictions_of, ("one", "m0/run"))
    pd.testing.assert_series_equal(one.pop("ood_score"), two.pop("ood_score"), atol=1e-4)
    pd.testing.assert_frame_equal(one, two, atol=1e-5)
    client, [run] = runs_in(f"sqlite:///{tmp_path}/server/mlflow.db")
    assert (run.info.status, steps_of(client, run, "train/loss")) == ("FINISHED", [1, 2, 3, 4])


def test_a_cut_link_ends_both_machines_with_the_cause(machines, tmp_path):
    make_shards(small_graph(), "shards", parts=2)
    command = (*TORCHRUN, "-m", "bronx_gnn", "train", tmp_path / "shards", "--out", "run", "--no-tracking", *ENDLESS)
    jobs = [start(machines, each, *command, "--peer-timeout", 8, env=from_variables(each)) for each in (0, 1)]
    with jobs[0], jobs[1]:
        wait_for(lambda: checkpoints_of("m0/run"), "the first checkpoint")
        machines.cut()
        first, second = (job.outcome() for job in jobs)
    assert first.code == second.code == 1
    assert "Worker 1 has been silent for 8 s" in first.err
    assert "The first machine has been silent for 8 s" in second.err


@pytest.mark.parametrize(
    ("difference", "phrase"), [(("other",), "differ in the shards"), (("shards", "--seed", 1), "differ in seed")]
)
def test_machines_that_differ_are_both_refused(difference, phrase):
    make_shards(small_graph(), "shards", parts=2)
    make_shards(small_graph(seed=1), "other", parts=2)
    here = {"PET_MASTER_ADDR": "127.0.0.1", "PET_MASTER_PORT": str(reserve_port())}
    jobs = [
        Job("train", *args, "--out", "run", "--device", "cpu", launcher=(BRONX,), env=from_variables(machine) | here)
        for machine, args in enumerate([("shards",), difference])
    ]
    for outcome in outcomes(*jobs):
        outcome.refused(phrase)
    assert not Path("run").exists()


def test_two_machines_make_the_shards_of_one_if_they_share_the_folder_for_them(cli, machines, tmp_path):
    source = (save_npz(tmp_path / "g.npz", small_graph(1500)), "--parts", 5, "--from-disk")
    expected = cli("partition", *source, "--out", "one").ok().out

    def on_both(out):
        command = (BRONX, "partition", *source, "--scratch", "own", "--out", out)
        return outcomes(*(start(machines, each, *command, env=from_variables(each)) for each in (0, 1)))

    first, second = (outcome.ok().err for outcome in on_both(tmp_path / "shared"))
    assert expected in first
    assert "Sorting" in second
    for outcome in on_both("apart"):
        outcome.refused("does not see", "shared volume")
