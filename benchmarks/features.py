"""Every feature through the command line, Python and the server, beside a plain pipeline. It resumes.

The inputs are generated, and no default was chosen on them. Everyone has one thread. A peer's time on the command line
is its time in Python and that of its imports, and on a server that of reading and writing the same JSON besides.
"""

import argparse
import contextlib
import json
import os
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import psutil

import bronx_gnn
from benchmarks import plain_pipeline as plain
from benchmarks.harness import bronx, hardware, importing, kept, table
from benchmarks.timed_scale import write_shop
from bronx_gnn import machine
from bronx_gnn.datasets.generated import generate
from bronx_gnn.partition.read.shards import Shards

SIZES = {"small": 2_000, "large": 50_000}
FEW = 50
Call = Callable[[], object]


class Bench:
    """One size of input, with a run and a peer that have been trained on it."""

    def __init__(self, size: str) -> None:
        self.folder = Path("runs/features", size).absolute()
        self.folder.mkdir(parents=True, exist_ok=True)
        count = SIZES[size]
        graph = generate(count, degree=7, features=20, classes=4, seed=11)
        ids = pd.Series(np.arange(count)).map("n{}".format)
        split = np.random.default_rng(0).choice(["train", "val", "test", None], count, p=[0.4, 0.1, 0.2, 0.3])
        nodes = pd.DataFrame(graph.features).add_prefix("f").assign(id=ids, split=split)
        self.nodes = nodes.assign(label=pd.Series(graph.labels, dtype="Int64").mask(nodes["split"].isna()))
        ends = np.stack(graph.incoming.nonzero(), axis=1)
        self.edges = pd.DataFrame(ids.to_numpy()[ends[ends[:, 0] < ends[:, 1]]], columns=["source", "target"])
        self.nodes.to_parquet(self.folder / "nodes.parquet")
        self.edges.to_parquet(self.folder / "edges.parquet")
        self.nodes[["id"]][:FEW].to_csv(self.folder / "few.csv", index=False)
        write_shop(self.folder, 10 * count, 0.0)
        self.tables = bronx_gnn.Tables(self.edges, self.nodes, label="label", split="split")
        self.words = [f"--{role}={self.folder}/{role}.parquet" for role in ("nodes", "edges")]

    def fit(self, name: str, **options: Any) -> bronx_gnn.Run:
        return bronx_gnn.fit(self.tables, out=self.folder / name, experiment=None, **options)

    @cached_property
    def run(self) -> bronx_gnn.Run:
        return bronx_gnn.Run(self.folder / "run") if (self.folder / "run/metrics.json").exists() else self.fit("run")

    @cached_property
    def peer(self) -> plain.GraphSAGE:
        return plain.train(self.graph(), self.run.settings["model.blocks"])

    def graph(self) -> plain.Graph:
        return plain.Graph.read(self.folder)

    @property
    def samples(self) -> int:
        return json.loads((self.folder / "run/calibration.json").read_text())["samples"]

    def by_peer(self, function: Callable[..., object], *args: object) -> Call:
        return lambda: function(self.peer, self.graph(), self.samples, *args)

    def command(self, name: str, *words: object, out: str = "out.parquet") -> Call:
        source = [] if name in ("run", "partition") else [self.run.path]
        return partial(bronx, name, *source, *words, "--out", self.folder / out)

    def features(self) -> dict[str, tuple[Call, Call | None, Call]]:
        """Give each feature's command, its call in Python if it has one, and its peer."""
        run, folder, command = self.run, self.folder, self.command
        labelled = [*self.words, "--label=label", "--split=split"]
        parts = len(Shards.open(folder / "run/shards").parts)
        shop = [f"--edges=user:buys:item={folder}/purchases.parquet", f"--examples={folder}/examples.parquet"]
        shop += ["--label=leaves", "--time=at", "--edge-features=amount"]
        every = self.by_peer(plain.predict)
        return {
            "Partitioning": (
                command("partition", *labelled, out="shards"),
                None,
                lambda: plain.partition(self.graph(), parts, folder),
            ),
            "Examples in time": (
                command("partition", *shop, out="timed"),
                None,
                partial(plain.summarise_pasts, folder),
            ),
            "A run": (
                command("run", *labelled, "--no-tracking", out="again"),
                partial(self.fit, "again", overwrite=True),
                lambda: plain.train(self.graph(), run.settings["model.blocks"]),
            ),
            "Predicting": (command("predict"), run.predict, every),
            "Predicting new tables": (command("predict", *self.words), partial(run.predict, self.tables), every),
            "Embeddings": (command("predict", "--embeddings"), partial(run.predict, embeddings=True), every),
            f"{FEW} nodes": (
                command("predict", "--only", folder / "few.csv"),
                partial(run.predict, only=self.nodes["id"][:FEW]),
                self.by_peer(plain.predict_few, np.arange(FEW)),
            ),
            "Edges": (
                command("predict", "--edges-out", folder / "e.parquet"),
                run.edges,
                self.by_peer(plain.score_edges),
            ),
            "A report": (command("eval", "--no-tracking", out="report"), None, self.by_peer(plain.evaluate)),
            "Suggestions": (
                command("suggest", "--count=20"),
                partial(run.suggest, 20),
                self.by_peer(plain.suggest, 20),
            ),
            "An explanation": (
                command("explain", "--node=n7", out="why"),
                None,
                lambda: plain.explain(self.peer, self.graph(), 7),
            ),
        }

    @cached_property
    def request(self) -> bytes:
        rows = {name: json.loads(getattr(self, name).to_json(orient="records")) for name in ("nodes", "edges")}
        return json.dumps({"inputs": rows}).encode()

    def answer_of_peer(self) -> str:
        rows = json.loads(self.request)["inputs"]
        graph = plain.Graph.of(pd.DataFrame(rows["nodes"]), pd.DataFrame(rows["edges"]))
        return plain.predict(self.peer, graph, self.samples).to_json(orient="records")

    @contextlib.contextmanager
    def serving(self) -> Iterator[Call]:
        """Start MLflow's server on this machine's loopback, and give a call that sends it the whole graph."""
        env = os.environ | {"MLFLOW_TRACKING_URI": f"sqlite:///{self.folder}/mlflow.db", "OMP_NUM_THREADS": "1"}
        env["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{env['PATH']}"
        subprocess.run([sys.executable, "-m", "bronx_gnn", "sync", self.run.path], env=env, cwd=self.folder, check=True)
        [model] = self.folder.glob("**/MLmodel")
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        options = ["-m", str(model.parent), "--env-manager=local", "--host=127.0.0.1", f"--port={port}"]
        server = psutil.Popen([sys.executable, "-m", "mlflow", "models", "serve", *options], env=env, stdout=sys.stderr)
        headers = {"Content-Type": "application/json"}
        request = urllib.request.Request(f"http://127.0.0.1:{port}/invocations", self.request, headers)
        try:
            while server.poll() is None and not _is_open(port):
                time.sleep(0.3)
            yield lambda: urllib.request.urlopen(request).read()
        finally:
            for each in (*server.children(recursive=True), server):
                each.kill()


def _is_open(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def least_seconds(call: Call) -> float:
    """Give the better of two calls. One that takes long has little to gain from warm caches, and is made once."""
    times: list[float] = []
    while len(times) < 2 and sum(times) < 20:
        started = time.perf_counter()
        call()
        times.append(time.perf_counter() - started)
    return min(times)


def measure(size: str) -> Iterator[list[str]]:
    bench = Bench(size)
    start_up = importing(plain.IMPORTS)

    def timed(name: str, call: Call) -> float:
        return kept(bench.folder / "times" / f"{name}.json", partial(least_seconds, call))

    def cell(ours: float, theirs: float) -> str:
        return f"{ours:.2f} s ({ours / theirs:.1f}×)"

    bench.peer  # noqa: B018 (trained before anything is timed)
    for name, (command, in_python, peer) in bench.features().items():
        theirs = timed(f"{name}, peer", peer)
        of_python = cell(timed(f"{name}, Python", in_python), theirs) if in_python else ""
        yield [name, size, cell(timed(f"{name}, command", command), start_up + theirs), of_python]
    with bench.serving() as ask:
        yield [
            "A request to the server",
            size,
            "",
            cell(timed("server", ask), timed("server, peer", bench.answer_of_peer)),
        ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", nargs="*", default=list(SIZES))
    machine.use_threads(1, 1)
    machine.keep_freed_memory(large_blocks=True)
    rows = [row for size in parser.parse_args().sizes for row in measure(size)]
    print(hardware(), table(["Feature", "Input", "Command (over the peer)", "Warm process"], rows), sep="\n")
