"""No command replaces its input or a file that we did not write, and none is stopped by what it has left itself."""

import errno
import shutil
from pathlib import Path

import pandas as pd
import pytest
import torch

import bronx_gnn
from bronx_gnn.storage import files
from tests.commands import UNTRACKED, contents
from tests.graphs import small_graph
from tests.tables import FLAGS, frames, save

TABLES = FLAGS[:4]


@pytest.fixture(scope="module")
def kept(tmp_path_factory):
    torch.set_num_threads(1)
    edges, nodes = frames(small_graph(120))
    nodes = nodes.drop(columns="part").assign(label=nodes["label"].where(nodes.index % 4 > 0))
    out = tmp_path_factory.mktemp("own") / "run"
    settings = {"train.epochs": 2, "eval.samples": 2}
    bronx_gnn.fit(bronx_gnn.Tables(edges, nodes, label="label"), out=out, settings=settings, experiment=None)
    return out, edges, nodes


@pytest.fixture(autouse=True)
def _a_run_and_its_tables(kept):
    out, edges, nodes = kept
    shutil.copytree(out, "run")
    save(edges, nodes)


def refused_and_untouched(cli, *command, phrase):
    before = contents(".")
    for flags in ((), ("--overwrite",)):
        outcome = cli(*command, *flags)
        outcome.refused()
    assert phrase in outcome.err
    assert contents(".") == before


def test_no_input_is_replaced_even_if_we_wrote_it(cli):
    cli("predict", "run", "--out", "scores.csv").ok()
    cli("predict", "run", "--out", "parts/").ok()
    cli("partition", *FLAGS, "--out", "shards").ok()
    Path("link.csv").symlink_to("nodes.csv")
    of_shards = ("--nodes", "shards/nodes", "--edges", "shards/edges", "--label", "label")
    of_predictions = ("--nodes", "run/predictions.parquet", "--edges", "edges.csv", "--label", "prediction")
    for command in (
        ("predict", "run", *TABLES, "--out", "nodes.csv"),
        ("predict", "run", *TABLES, "--out", "run/../link.csv"),
        ("predict", "run", *TABLES, "--out", "p.csv", "--edges-out", "edges.csv"),
        ("predict", "run", "--only", "scores.csv", "--out", "scores.csv"),
        ("predict", "run", "--out", "run/predictions.parquet"),
        ("predict", "run", "--nodes", "parts", "--edges", "edges.csv", "--out", "parts/"),
        ("predict", "run", "--nodes", "parts", "--edges", "edges.csv", "--out", "parts/more.parquet"),
        ("suggest", "run", *TABLES, "--count", 2, "--out", "nodes.csv"),
        ("explain", "run", *TABLES, "--node", "n0001", "--out", "."),
        ("partition", "shards", "--parts", 2, "--out", "shards"),
        ("partition", *of_shards, "--out", "shards"),
        ("run", *of_predictions, "--out", "run", *UNTRACKED),
    ):
        refused_and_untouched(cli, *command, phrase="is an input of this command")
    for command in (("run", *TABLES), ("train", "run/shards")):
        refused_and_untouched(cli, *command, "--init-from", "run", "--out", "run", phrase="the run to start from")


@pytest.mark.parametrize("suffix", ["csv", "csv.gz", "parquet"])
def test_only_a_file_that_is_as_we_wrote_it_is_replaced(cli, suffix):
    read, write = (pd.read_parquet, "to_parquet") if suffix == "parquet" else (pd.read_csv, "to_csv")
    for name, command in {
        "predictions": ("predict", "run", "--embeddings", "--out"),
        "edges": ("predict", "run", "--out", "p.parquet", "--edges-out"),
        "suggestions": ("suggest", "run", "--count", 3, "--out"),
    }.items():
        file = f"{name}.out.{suffix}"
        cli(*command, file, "--overwrite").ok()
        cli(*command, file, "--overwrite").ok()
        getattr(read(file).assign(checked_by="me"), write)(file, index=False)
        before = Path(file).read_bytes()
        outcome = cli(*command, file, "--overwrite")
        outcome.refused("is not as bronx wrote it")
        assert "--overwrite" not in outcome.err
        assert Path(file).read_bytes() == before


def test_a_search_and_a_reproduction_replace_no_file_of_the_users(cli):
    for name in ("mine.yaml", "search.trials.json", "theory.md", "table1.png"):
        Path(name).write_text("seed: 1")
    before = contents(".")
    cli("tune", "run/shards", "--out", "mine.yaml", "--overwrite", *UNTRACKED).refused("not the result of a search")
    cli("tune", "run/shards", "--out", "search.yaml", "--overwrite", *UNTRACKED).refused("search.trials.json")
    for subject in ("theory", "table1"):
        cli("reproduce", subject, "--datasets", "generated", "--out", ".").refused("bronx did not write it")
    assert contents(".") == before


@pytest.mark.parametrize(
    ("command", "failing"),
    [
        (("explain", "run", "--node", "n0001", "--out", "out"), ["features.csv", "neighbourhood.png"]),
        (("eval", "run", *TABLES, "--recalibrate", "--no-tracking", "--out", "out"), ["groups.csv", "metrics.json"]),
        (("predict", "run", "--out", "out/nodes.csv", "--edges-out", "out/edges.csv"), ["nodes.csv"]),
    ],
    ids=lambda value: value[0],
)
def test_after_a_full_disk_the_same_command_succeeds(cli, kept, monkeypatch, command, failing):
    save(kept[1][1:], kept[2])  # Another graph, so that there is a report on drift too.
    flush = files.flush
    for name in failing:

        def flush_unless_full(path, name=name):
            if path.name.endswith(f"-{name}"):
                raise OSError(errno.ENOSPC, "full")
            flush(path)

        with monkeypatch.context() as patch:
            patch.setattr(files, "flush", flush_unless_full)
            cli(*command).failed_for_now("No space left")
    cli(*command).ok()
    found = {path.name for path in contents("out")}
    assert found >= set(failing)
    assert not [name for name in found if name.startswith(".")]
