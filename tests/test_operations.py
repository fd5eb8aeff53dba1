"""Downloads that drop, upgrades, narrow S3 policies, signals inside libraries, and frames under torchrun."""

import contextlib
import http.server
import json
import os
import shutil
import signal
import sys
import threading
import time
import urllib.parse
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import boto3
import duckdb
import numpy as np
import pytest

import bronx_gnn
from bronx_gnn import signals
from bronx_gnn.datasets import download
from bronx_gnn.errors import Interrupted, Outage
from bronx_gnn.graph.workspace import DiskWorkspace
from bronx_gnn.storage.location import locate
from tests.commands import UNTRACKED, contents, execute
from tests.graphs import make_shards, save_ogb, small_graph
from tests.services import S3_KEYS, refusing_proxy


@contextlib.contextmanager
def serving(answer):
    """A web server on loopback whose every request goes to `answer(handler)`."""
    methods = dict.fromkeys(("do_GET", "do_PUT"), answer) | {"log_message": lambda *_: None}
    handler = type("Handler", (http.server.BaseHTTPRequestHandler,), methods)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


class Archive:
    """It serves a zip file with ranges, and as `plan` says for each request: the share that arrives, or a status."""

    def __init__(self, plan=(), pause=0.0):
        save_ogb("staging/inner", small_graph(20_000), binary=True)
        self.content = Path(shutil.make_archive("archive", "zip", "staging")).read_bytes()
        self.plan = list(plan)
        self.pause = pause
        self.sent = 0

    def answer(self, handler):
        step = self.plan.pop(0) if self.plan else 1.0
        if isinstance(step, int):
            handler.send_error(step)
            return
        start = int(handler.headers.get("Range", "bytes=0-")[6:-1])
        handler.send_response(206 if start else 200)
        handler.send_header("Content-Length", len(self.content) - start)
        handler.end_headers()
        time.sleep(self.pause)
        self.sent += handler.wfile.write(self.content[start : int(step * len(self.content))])

    @contextlib.contextmanager
    def as_the_mirror(self, monkeypatch):
        with serving(lambda handler: self.answer(handler)) as url:
            monkeypatch.setenv("BRONX_MIRROR", url)
            monkeypatch.setenv("BRONX_DATA", str(Path("data").absolute()))
            yield


def unpacked(folder):
    return {path.relative_to(folder): content for path, content in contents(folder).items()}


def test_a_download_goes_on_from_where_it_dropped_even_in_another_job(monkeypatch):
    archive = Archive([0.4, 0.95, 503])
    with archive.as_the_mirror(monkeypatch):
        with pytest.raises(Outage):
            download.fetch_archive("", "graph")
        assert unpacked(download.fetch_archive("", "graph")) == unpacked(Path("staging/inner"))
    assert archive.sent < 1.15 * len(archive.content)  # Each drop may lose the 64 kB that were being read.
    assert [path.name for path in Path("data").iterdir()] == ["graph"]


def test_two_jobs_that_want_one_graph_download_it_once(monkeypatch):
    archive = Archive(pause=0.5)
    with archive.as_the_mirror(monkeypatch), ThreadPoolExecutor() as pool:
        folders = list(pool.map(download.fetch_archive, ["", ""], ["graph", "graph"]))
    assert list(map(unpacked, folders)) == [unpacked(Path("staging/inner"))] * 2
    assert archive.sent == len(archive.content)


def test_pods_keep_their_downloads_on_the_volume(cli):
    command = ("k8s", "render", "--name", "a", "--image", "b", "--volume-claim", "c", "--", "run", "cora")
    assert "name: BRONX_DATA\n          value: /data/" in cli(*command, "--out", "run", "--no-tracking").ok().out


def test_a_kernel_is_compiled_again_when_a_helper_of_it_changes():
    shutil.copytree(Path(bronx_gnn.__file__).parent, "bronx_gnn", ignore=shutil.ignore_patterns("__pycache__"))
    program = """
import sys, torch
from bronx_gnn.noise import kernel, splitmix
keys = torch.arange(9)
print(kernel.uniform(1, keys, range(2)).equal(splitmix.uniform_in_torch(1, keys, range(2))), kernel.__file__)
"""
    expected = ["True", str(Path("bronx_gnn/noise/kernel.py").absolute())]
    assert execute(sys.executable, "-c", program).ok().out.split() == expected
    assert list(Path("bronx_gnn").rglob("*.nbi"))
    helper = Path("bronx_gnn/noise/splitmix.py")
    changed = helper.read_text().replace("0x9E3779B97F4A7C15", "0x9E3779B97F4A7C17")
    assert changed != helper.read_text()
    helper.write_text(changed)
    assert execute(sys.executable, "-c", program).ok().out.split() == expected


def test_shards_and_runs_work_under_a_policy_for_their_prefix_alone(cli, s3_variables, monkeypatch, tmp_path):
    prefix = tmp_path.name
    for name, value in s3_variables.items():
        monkeypatch.setenv(name, value)

    def is_outside(method, path):
        url = urllib.parse.urlsplit(path)
        listed = urllib.parse.parse_qs(url.query).get("prefix", [""])[0]
        key = listed if url.path.rstrip("/") == "/bucket" else url.path.removeprefix("/bucket/")
        # Without leave to list the whole bucket, S3 also refuses to say that a key is missing.
        return not key.startswith((f"{prefix}-a/", f"{prefix}-b/")) or (method == "HEAD" and key not in stored())

    def stored():
        return {each["Key"] for each in client.list_objects_v2(Bucket="bucket", Prefix=prefix).get("Contents", ())}

    client = boto3.client("s3")
    with refusing_proxy(s3_variables["AWS_ENDPOINT_URL"], is_outside, status=403) as url:
        monkeypatch.setenv("AWS_ENDPOINT_URL", url)
        make_shards(small_graph(), "shards")
        cli("partition", "shards", "--out", f"s3://bucket/{prefix}-a").ok()
        cli("train", f"s3://bucket/{prefix}-a", "--out", f"s3://bucket/{prefix}-b", *UNTRACKED).ok()
        cli("eval", f"s3://bucket/{prefix}-b").ok()
        cli("inspect", "s3://bucket/another").refused("cannot be used")


def test_one_failed_look_up_of_a_machines_credentials_is_an_outage(cli, bucket, monkeypatch):
    make_shards(small_graph(), "shards")
    bucket.upload(Path("shards"))
    is_up = False

    def stub(handler):
        keys = dict(zip(("AccessKeyId", "SecretAccessKey"), S3_KEYS.values(), strict=False))
        body = json.dumps(keys | {"Token": "", "Expiration": "2999-01-01T00:00:00Z"})
        body = body if handler.path.endswith("/role") else "role"
        handler.send_response(200 if is_up else 500)
        handler.end_headers()
        handler.wfile.write(body.encode())

    with serving(stub) as url:
        monkeypatch.setenv("AWS_EC2_METADATA_SERVICE_ENDPOINT", url)
        for name in ("AWS_EC2_METADATA_DISABLED", "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
            monkeypatch.delenv(name)
        for name in ("AWS_SHARED_CREDENTIALS_FILE", "AWS_CONFIG_FILE"):
            monkeypatch.setenv(name, os.devnull)
        cli("inspect", bucket).failed_for_now("no credentials were found")
        is_up = True
        assert (locate(str(bucket)) / "manifest.json").exists()


def test_a_signal_during_the_sort_stops_the_job(monkeypatch):
    class Slow:
        """DuckDB itself, but with a query that lasts, and a signal once it has begun."""

        def __init__(self, **options):
            self._connection = connect(**options)
            self.interrupt = self._connection.interrupt

        def __enter__(self):
            return self

        def __exit__(self, *_):
            self._connection.close()

        def execute(self, query, *_):
            if "ORDER BY" in query:
                threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGTERM)).start()
                self._connection.execute("SELECT sum(hash(range)) FROM range(10000000000)")
                finished.append(query)
            return self

    connect = duckdb.connect
    finished = []
    monkeypatch.setattr(duckdb, "connect", Slow)
    with pytest.raises(Interrupted) as caught, signals.stopping_at_once():
        list(DiskWorkspace().query("FROM rows ORDER BY key", [{"key": np.arange(9)}]))
    assert caught.value.signal_number == signal.SIGTERM
    assert not finished


def test_frames_are_trained_on_and_scored_under_torchrun(on_workers, monkeypatch):
    Path("program.py").write_text("""
import os, numpy as np, pandas as pd, bronx_gnn
nodes = pd.DataFrame({"id": range(80), "x": np.sin(range(80)), "y": [0, 1] * 40})
tables = bronx_gnn.Tables(pd.DataFrame({"u": range(78), "v": range(2, 80)}), nodes, label="y")
settings = {"train.epochs": 2, "eval.samples": 2, "partition.parts": 1}
run = bronx_gnn.fit(tables, settings=settings, experiment=None, out=f"run-{os.environ.get('WORLD_SIZE')}")
run.predict(tables)["positive_probability"].to_numpy().tofile(f"rank-{os.environ.get('RANK')}")
""")
    monkeypatch.syspath_prepend(".")
    on_workers(2, "program")
    execute(sys.executable, "program.py").ok()
    for rank in (0, 1):
        np.testing.assert_allclose(*(np.fromfile(f"rank-{each}", np.float32) for each in (rank, None)), atol=1e-5)


def test_sqlite_is_loaded_before_torch_and_only_a_sqlite_file_needs_it_afterwards():
    """In some conda environments, it cannot be loaded after torch."""
    before = "import sys, bronx_gnn; assert '_sqlite3' in sys.modules and 'torch' not in sys.modules"
    execute(sys.executable, "-c", before).ok()
    after = """
import sys, torch
sys.modules["_sqlite3"] = None
from bronx_gnn import Run, Tables, fit
from bronx_gnn.pipeline import partition, predict, train
"""
    execute(sys.executable, "-c", after).ok()
