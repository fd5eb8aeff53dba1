"""From disk, reading, writing and evaluating give what they give in memory. Chunks are made a few rows long."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bronx_gnn.graph import adjacency
from bronx_gnn.graph.rows import EdgeList, merge_edges
from bronx_gnn.graph.workspace import IN_MEMORY, DiskWorkspace
from bronx_gnn.kernels.cpu import streamed
from bronx_gnn.partition.read.shards import Shards
from bronx_gnn.pipeline.plan import sizing
from bronx_gnn.storage import mapped
from tests import shop
from tests.commands import UNTRACKED
from tests.graphs import make_shards, save_npz, save_ogb, small_graph
from tests.tables import FLAGS, frames, save

IN_TIME = ("--time=joined", "--edge-time=at", "--val-from=2024-03-01", "--test-from=2024-04-01", "--observe=20d")


@pytest.fixture(autouse=True)
def _short_chunks(monkeypatch):
    monkeypatch.setattr(DiskWorkspace, "rows_at_once", 53)
    monkeypatch.setattr("bronx_gnn.tables.table._BATCH_ROWS", 70)
    monkeypatch.setattr(mapped, "CHUNK_BYTES", 3000)
    monkeypatch.setattr(mapped, "_WINDOW_BYTES", 2000)
    monkeypatch.setattr(adjacency, "EDGES_AT_ONCE", 300)
    monkeypatch.setattr("bronx_gnn.eval.predictive._ROWS_AT_ONCE", 64)


@given(st.lists(st.tuples(st.integers(0, 6), st.integers(0, 6), st.integers(1, 9)), max_size=150), st.booleans())
def test_repeats_add_up_and_two_ways_take_the_larger(rows, directed):
    rows = np.array([row for row in rows if row[0] != row[1]], np.int32).reshape(-1, 3)
    expected = np.zeros((7, 7))
    np.add.at(expected, (rows[:, 1], rows[:, 0]), rows[:, 2])
    edges = EdgeList(rows[:, 0], rows[:, 1], rows[:, 2].astype(np.float32))
    for workspace in (IN_MEMORY, DiskWorkspace()):
        incoming, one_way = merge_edges([edges], 7, workspace, directed=directed)
        assert one_way == np.count_nonzero(expected)
        shuffled = np.array([5, 0, 6, 2])
        assert np.array_equal(
            incoming[shuffled].toarray(), (expected if directed else np.maximum(expected, expected.T))[shuffled]
        )


def untidy_tables():
    """With weights, repeats, loops, unknown nodes, categories, text, blanks and a list."""
    edges, nodes = frames(small_graph(150))
    rng = np.random.default_rng(0)
    extra = pd.DataFrame({"from": ["n0001", "new", "n0002", "other"], "to": ["n0001", "n0003", "newer", "new"]})
    edges = pd.concat([edges, extra, edges[:40], edges[40:60].rename(columns={"from": "to", "to": "from"})])
    edges["amount"] = rng.integers(0, 9, len(edges)) / 2
    nodes["colour"] = rng.choice(["red", "blue", None], len(nodes))
    nodes["note"] = rng.choice(["a b c", "d e", "b f g h"], len(nodes))
    nodes["vector"] = rng.normal(size=(len(nodes), 3)).round(2).tolist()
    return edges, nodes.assign(f0=nodes["f0"].where(nodes["f0"] > -1))


def as_text():
    save(*untidy_tables())
    return (*FLAGS, "--edge-weight", "amount", "--text", "note", "--set", "data.unknown_nodes=add")


def as_parquet():
    edges, nodes = untidy_tables()
    nodes.to_parquet("nodes.parquet")
    pq.write_to_dataset(pa.table(edges.assign(day=np.arange(len(edges)) % 3).reset_index(drop=True)), "edges", ["day"])
    tables = ("--nodes", "nodes.parquet", "--edges", "edges", "--label", "label", "--directed")
    return (*tables, "--set", "data.unknown_nodes=drop")


def in_several_files():
    edges, nodes = frames(small_graph(150))
    save(edges[:200], nodes[["id", "label"]])
    edges[200:].to_parquet("more.parquet", index=False)
    nodes.drop(columns=["label", "part"]).sample(frac=1, random_state=1).to_csv("features.csv", index=False)
    return (*FLAGS, "--edges", "more.parquet", "--feature-file", "features.csv")


def with_a_matrix():
    save(*untidy_tables())
    np.save("features.npy", np.random.default_rng(0).normal(size=(150, 5)))
    return (*FLAGS, "--feature-file", "features.npy", "--set", "data.unknown_nodes=add")


def typed():
    shop.save(*shop.shop())
    return shop.FLAGS


def timed():
    return (*typed(), *IN_TIME)


def typed_by_columns():
    edges, nodes = shop.shop(item_prefix="i")
    del edges[shop.USES]
    rows = pd.concat(frame.assign(relation=key[1], weight=np.arange(len(frame)) % 3) for key, frame in edges.items())
    save(rows, pd.concat(frame.assign(kind=kind) for kind, frame in nodes.items()).sample(frac=1, random_state=0))
    return (*FLAGS, "--node-type", "kind", "--edge-type", "relation", "--edge-weight", "weight", "--directed")


SOURCES = {
    "npz": lambda: [save_npz("g.npz")],
    "sparse npz": lambda: [save_npz("g.npz", small_graph(sparse=True))],
    "ogb": lambda: [save_ogb("ogb", small_graph())],
    "binary ogb": lambda: [save_ogb("ogb", small_graph(), binary=True)],
    **{make.__name__: make for make in (as_text, as_parquet, in_several_files, with_a_matrix, typed, typed_by_columns)},
}


def assert_same_shards(cli, *source):
    """Under one assignment, byte for byte, and with the same words on what was understood."""
    cli("partition", *source, "--parts", 1, "--out", "whole").ok()
    np.save("cut.npy", np.arange(Shards.open(Path("whole")).manifest.num_nodes) % 3)
    said = [
        cli("partition", *source, "--assignment", "cut.npy", "--out", out, *how).ok().err.splitlines()
        for out, how in (("memory", []), ("disk", ["--from-disk"]))
    ]
    assert set(said[0]) < set(said[1])
    in_memory, from_disk = (json.loads(Path(out, "manifest.json").read_text()) for out in ("memory", "disk"))
    assert from_disk == in_memory
    assert sorted(path.name for path in Path("disk").iterdir()) == sorted(
        path.name for path in Path("memory").iterdir()
    )


@pytest.mark.parametrize("source", SOURCES)
def test_shards_from_disk_are_those_from_memory(cli, source):
    assert_same_shards(cli, *SOURCES[source]())


def test_a_timed_graph_from_disk_is_that_from_memory(cli):
    for out, how in (("memory", []), ("disk", ["--from-disk"])):
        cli("partition", *timed(), "--parts", 1, "--out", out, *how).ok()
    assert Shards.open(Path("disk")).manifest == Shards.open(Path("memory")).manifest


def test_a_bad_cell_far_down_is_named_by_its_line(cli):
    edges, nodes = untidy_tables()
    edges = edges.reset_index(drop=True).astype({"amount": object})
    edges.loc[300, "amount"] = "lots"
    save(edges, nodes)
    command = ("partition", *FLAGS, "--out", "shards", "--from-disk")
    cli(*command).refused(f"line {edges.index[edges['from'] == 'new'][0] + 2}", '"new"', "3 such edges")
    adding = ("--set", "data.unknown_nodes=add", "--edge-weight", "amount")
    cli(*command, *adding).refused('edges.csv, line 302: "lots"')
    cli(*command, *adding, "--edges", "more=edges.csv").refused('edges.csv, line 302: "lots"')
    assert not Path("shards").exists()


def assert_same_outputs(cli, run, *, edges):
    for name, how in (("memory", []), ("disk", ["--from-disk", "--scratch", "scratch"])):
        files = ["--out", f"{name}.parquet", *(["--edges-out", f"{name}-edges.parquet"] if edges else [])]
        assert ("from disk" in cli("predict", run, *files, *how).ok().err) == bool(how)
    assert not list(Path("scratch").iterdir())
    for suffix in ("", "-edges")[: 1 + edges]:
        found, expected = (pd.read_parquet(f"{name}{suffix}.parquet") for name in ("disk", "memory"))
        assert_close(found, expected)


def assert_close(found, expected):
    """`ood_score` is divided by a small spread, and a conformal node's set may hang on its score's last bit."""
    loose = ["ood_score", "prediction_set"]
    pd.testing.assert_frame_equal(*(each.drop(columns=loose, errors="ignore") for each in (found, expected)), atol=1e-5)
    np.testing.assert_allclose(found.get("ood_score", 0), expected.get("ood_score", 0), atol=1e-4)


@pytest.mark.parametrize(
    ("graph", "settings"),
    [
        ({"weighted": True}, ["diffusion.symmetric=true", "data.label_input=0.5"]),
        ({"sparse": True}, ["model.blocks=2", "model.block_time=1"]),
        ({"one_way": True}, ["model.kind=bronx-mle", "model.blocks=2"]),
        ({}, ["model.kind=gat"]),
    ],
)
def test_evaluation_from_disk_equals_that_in_memory(cli, monkeypatch, graph, settings):
    make_shards(small_graph(**graph), "shards", parts=3)
    cli("train", "shards", "--out", "run", *UNTRACKED, *(f"--set={each}" for each in settings)).ok()
    if "weighted" in graph:  # One lane, and half of its channels, at a time.
        monkeypatch.setattr("bronx_gnn.eval.predictive.PIECE_BYTES", 1)
        monkeypatch.setattr(streamed, "MOST_STATE_BYTES", 200 * 4 * 5)
    assert_same_outputs(cli, "run", edges="kind" not in settings[0])


def test_a_typed_run_in_time_ends_with_the_same_report_from_disk(cli):
    cli("run", *timed(), "--parts", 2, "--out", "run", *UNTRACKED).ok()
    cli("train", "run/shards", "--out", "disk", "--from-disk", *UNTRACKED).ok()
    for name in ("relations", "groups", "baselines"):
        found, expected = (pd.read_csv(f"{run}/report/{name}.csv") for run in ("disk", "run"))
        pd.testing.assert_frame_equal(found, expected, atol=1e-5)
    assert_same_outputs(cli, "run", edges=True)


def test_workers_evaluate_from_disk_and_each_writes_its_own_parts(cli):
    make_shards(small_graph(weighted=True), "shards", parts=3)
    cli("train", "shards", "--out", "run", *UNTRACKED).ok()
    cli("predict", "run", "--out", "all/", "--from-disk", "--workers", 2, "--device", "cpu").ok()
    assert sorted(path.name for path in Path("all").iterdir())[:2] == ["_SUCCESS", "predictions-00000.parquet"]
    assert_close(pd.read_parquet("all"), pd.read_parquet("run/predictions.parquet"))

    cli("predict", "run", "--out", "all/").refused("--overwrite")
    one_part = make_shards(small_graph(weighted=True), "one").folder
    cli("predict", "run", "--out", "all/", "--overwrite", "--shards", one_part).ok()
    assert len(pd.read_parquet("all")) == 200
    Path("all/mine.txt").write_text("mine")
    cli("predict", "run", "--out", "all/", "--overwrite").refused("not empty")


def test_what_does_not_fit_goes_to_disk_by_itself(cli, monkeypatch):
    save(*frames(small_graph(3000)))
    monkeypatch.setenv("BRONX_MEMORY_GB", "0.7")
    plan = cli("partition", *FLAGS, "--parts", 2, "--out", "shards", "--dry-run").ok().out
    assert "3,001 nodes" in plan  # The header is counted too.
    assert "from disk," in plan
    assert "by pymetis on clusters" in cli("partition", *FLAGS, "--parts", 2, "--out", "shards").ok().out
    monkeypatch.delenv("BRONX_MEMORY_GB")
    cli("train", "shards", "--out", "run", *UNTRACKED).ok()
    assert "from disk" not in cli("eval", "run").ok().err
    monkeypatch.setattr(sizing, "lane_bytes", lambda *_: 1e12)
    assert "from disk" in cli("eval", "run").ok().err
