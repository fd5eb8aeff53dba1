import functools
import gc
import http.server
import os
import socket
import sys
import threading
from pathlib import Path

import pytest
import torch
import typer
from hypothesis import HealthCheck, settings

from bronx_gnn import machine, signals
from bronx_gnn.partition.cut import metis
from bronx_gnn.pipeline.launch.torchrun import ON_ONE_MACHINE
from bronx_gnn.storage.location import locate
from bronx_gnn.tasks import plots
from tests.commands import Outcome
from tests.forked import ForkedWorker
from tests.services import S3_KEYS, s3_server

settings.register_profile(
    "quick", max_examples=25, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")

_parser_of = functools.cache(typer.main.get_command)
"""Typer would build every command again for each call."""
REAL_DATA = Path(os.environ["BRONX_DATA"]).absolute() if os.environ.get("BRONX_DATA") else None


def pytest_collection_modifyitems(items):
    for item in items:
        if "gpu" in item.keywords and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """Only tests marked `gpu` see one, and only those marked `dgl` cut with it. A hook covers shared fixtures too."""
    with pytest.MonkeyPatch.context() as patch:
        if not item.get_closest_marker("gpu"):
            patch.setenv("CUDA_VISIBLE_DEVICES", "")
            # This process has read that variable already.
            patch.setattr(torch.cuda, "is_available", lambda: False)
            patch.setattr(torch.cuda, "device_count", lambda: 0)
            patch.setattr("torch.distributed.elastic.multiprocessing.api.get_subprocess_handler", ForkedWorker)
        if not item.get_closest_marker("dgl"):  # It takes seconds to import for each cut. Child processes still do.
            patch.setattr(metis, "choose_method", lambda edges, parts, memory: "pymetis" if parts > 1 else "none")
        return (yield)


@pytest.fixture(scope="session", autouse=True)
def _sealed(tmp_path_factory):
    """No test reaches past this machine, or touches the user's data sets or MLflow store."""
    with pytest.MonkeyPatch.context() as patch, socket.socket() as dead_end:
        dead_end.bind(("127.0.0.1", 0))  # Bound and not listening, so it refuses every connection.
        patch.setenv("BRONX_MIRROR", f"http://127.0.0.1:{dead_end.getsockname()[1]}")
        patch.setenv("BRONX_DATA", str(tmp_path_factory.mktemp("data")))
        patch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
        # For child processes, as the Makefile has them for this one.
        patch.setenv("OMP_NUM_THREADS", "1")
        patch.setenv("OMP_WAIT_POLICY", "passive")
        patch.setenv("NO_PROXY", "127.0.0.1")
        patch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
        patch.setenv("KUBECONFIG", str(tmp_path_factory.mktemp("kube") / "none"))
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            patch.delenv(name)
        aws = {"AWS_ENDPOINT_URL": os.environ["BRONX_MIRROR"], "AWS_EC2_METADATA_DISABLED": "true", **S3_KEYS}
        for name, value in aws.items():
            patch.setenv(name, value)
        for name in ("MLFLOW_TRACKING_URI", "BRONX_MEMORY_GB", "PYTHONDONTWRITEBYTECODE"):
            patch.delenv(name, raising=False)
        yield
    gc.unfreeze()


@pytest.fixture(autouse=True)
def _quick_collections():
    """Every run collects garbage, and would spend half a second each time on the objects of the libraries."""
    gc.collect()
    gc.freeze()
    gc.set_threshold(100_000)  # At its usual pace it takes a twentieth of the tests' time.


@pytest.fixture(autouse=True)
def _own_folder_and_one_thread(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def _blank_pictures(request, monkeypatch):
    """Drawing them takes a third of a small run. Child processes and tests marked `pictures` still do."""
    if not request.node.get_closest_marker("pictures"):
        for name in ("reliability_diagrams", "reliability_of_positive", "png"):
            monkeypatch.setattr(plots, name, lambda *_: b"")


@pytest.fixture
def real_data(monkeypatch):
    if REAL_DATA is None:
        pytest.skip("set BRONX_DATA to a folder that holds the real data sets")
    monkeypatch.setenv("BRONX_DATA", str(REAL_DATA))
    return REAL_DATA


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    """A folder that a real web server offers as `BRONX_MIRROR`, with an empty `BRONX_DATA` to download into."""
    served = tmp_path / "served"
    served.mkdir()
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=served)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("BRONX_MIRROR", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("BRONX_DATA", str(tmp_path / "cache"))
        yield served
        server.shutdown()


@pytest.fixture
def cli(capsys, monkeypatch):
    """`bronx` in this process, which saves the seconds that torch takes to import. A traceback fails the test."""
    from bronx_gnn.cli.main import main

    monkeypatch.setattr(typer.main, "get_command", _parser_of)

    def run(*args):
        monkeypatch.setattr(sys, "argv", ["bronx", *map(str, args)])
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main()
        return Outcome(stop.value.code, *capsys.readouterr())

    return run


@pytest.fixture
def on_workers():
    """Run a module of the tests under a torchrun in this process."""
    from torch.distributed import run as torchrun

    def run(workers, module, *args):
        words = (f"--nproc-per-node={workers}", *ON_ONE_MACHINE, "--module", module, *map(str, args))
        with signals.stopping_at_once(), machine.own_environment():  # torchrun would leave its own of both.
            torchrun.run(torchrun.parse_args(words))

    return run


@pytest.fixture(scope="session")
def s3_variables(tmp_path_factory):
    with s3_server(tmp_path_factory.mktemp("s3") / "store") as variables:
        yield variables


@pytest.fixture
def bucket(s3_variables, monkeypatch, tmp_path):
    """An empty place in a real S3 server."""
    for name, value in s3_variables.items():
        monkeypatch.setenv(name, value)
    return locate(f"s3://bucket/{tmp_path.name} é+")
