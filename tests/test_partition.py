import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.preprocessing import normalize

from benchmarks.shards import read_whole
from bronx_gnn.config.schema import Data, Settings
from bronx_gnn.errors import BadInput
from bronx_gnn.graph.local import SparseRows
from bronx_gnn.graph.rows import two_way
from bronx_gnn.graph.schema import LabelSchema
from bronx_gnn.partition import report
from bronx_gnn.partition.cut import metis
from bronx_gnn.partition.cut.assignment import read_assignment
from bronx_gnn.partition.cut.candidates import CandidateFinder
from bronx_gnn.partition.read.decode import Decoder
from tests.commands import contents
from tests.graphs import make_shards, save_npz, scatter, small_graph
from tests.tables import frames


def dense(matrix):
    return matrix if isinstance(matrix, np.ndarray) else matrix.toarray()


@given(st.integers(12, 50), st.integers(1, 12), st.booleans(), st.booleans(), st.booleans(), st.sampled_from([0, 1, 6]))
def test_shards_hold_the_whole_graph(tmp_path_factory, nodes, parts, sparse, weighted, one_way, degree):
    graph = small_graph(nodes, sparse=sparse, weighted=weighted, one_way=one_way, degree=degree)
    graph = replace(graph, ids=pa.array([f"{node:03d}" for node in range(nodes)]), classes=["=a", "b", "ü"])
    back = read_whole(make_shards(graph, tmp_path_factory.mktemp("shards"), parts))
    for name in ("incoming", "features", "labels", "split"):
        np.testing.assert_array_equal(dense(getattr(back, name)), dense(getattr(graph, name)))
    assert (back.ids, back.classes) == (graph.ids, graph.classes)


def test_pandas_reads_the_shards_and_finds_what_the_report_says():
    graph = small_graph()
    assignment = scatter(graph, 3)
    summary = report.summarise(make_shards(graph, "shards", 3).manifest)
    nodes, edges = pd.read_parquet("shards/nodes").sort_values("index"), pd.read_parquet("shards/edges")
    np.testing.assert_array_equal(np.stack(nodes["features_0"].str["features"]), graph.features)
    assert pd.read_parquet("shards/examples").sort_values("node")["label"].tolist() == graph.labels.tolist()
    assert (edges["source_part"] == assignment[edges["source"]]).all()
    cut = edges.assign(part=assignment[edges["destination"]]).query("part != source_part")
    assert summary["edge_cut"] == len(cut) / len(edges)
    assert summary["halo_share"] == len(cut[["part", "source"]].drop_duplicates()) / 200
    assert summary["node_balance"] == pytest.approx(np.bincount(assignment).max() / (200 / 3))


@pytest.mark.dgl
@pytest.mark.parametrize("method", list(metis.BYTES_PER_EDGE))
def test_metis_finds_the_communities_and_balances_them(method, tmp_path, capfd):
    if method.startswith("dgl") and metis.choose_method(1, 2, 1e9) == "pymetis":
        pytest.skip("DGL has no build for this Python")
    graph = small_graph(2400, mixing=0.05, one_way=True)
    assignment, edges = metis.cut_whole(graph.incoming, 4, method, tmp_path), graph.incoming.tocoo()
    assert np.mean(assignment[edges.row] != assignment[edges.col]) < 0.15  # At random it is 0.75.
    assert np.bincount(assignment).max() < 1.15 * 600
    assert np.bincount(assignment[edges.row]).max() < 1.15 * graph.num_edges / 4
    if method.endswith("partition_graph"):
        assert np.array_equal(
            assignment, metis.cut_whole(graph.incoming, 4, "dgl.metis_partition_assignment", tmp_path)
        )
    assert not list(tmp_path.iterdir())
    assert capfd.readouterr() == ("", "")


@pytest.mark.dgl
def test_as_many_parts_as_nodes_leaves_some_empty_and_loses_nothing(cli):
    cli("partition", save_npz("g.npz", small_graph(20, degree=2)), "--parts", 20, "--out", "shards").ok()
    summary = json.loads(cli("inspect", "shards", "--json", "--verify").ok().out)
    assert (len(summary["parts"]), summary["nodes"]) == (20, 20)


def test_with_room_for_all_a_candidates_mass_is_its_share_of_three_hops():
    graph = small_graph(60, degree=3, weighted=True, one_way=True)
    owned, matrix = np.arange(10), graph.incoming.toarray() + 2 * np.eye(60)
    shares = matrix / matrix.sum(1, keepdims=True)
    expected = np.mean([np.linalg.matrix_power(shares, hops)[owned].sum(0) for hops in (1, 2, 3)], axis=0)
    found = CandidateFinder(graph.incoming, 2.0, share=10).find(owned, graph.incoming[owned], owned[:0])
    assert found.nodes.tolist() == [node for node in range(10, 60) if expected[node] > 0]
    np.testing.assert_allclose(found.mass, expected[found.nodes], rtol=1e-5)


def test_a_walk_that_cannot_follow_every_edge_stops_at_the_hub(monkeypatch):
    """The part is node 0. Node 1 leads on to node 3, and the hub 2 to forty others."""
    pairs = np.array([(0, 1), (0, 2), (1, 3), *((2, leaf) for leaf in range(4, 44))])
    incoming = two_way(*pairs.T, 44)
    owned = np.arange(1)
    finder = CandidateFinder(incoming, 1.0, share=50)
    assert len(finder.find(owned, incoming[owned], owned[:0]).nodes) == 43
    monkeypatch.setattr("bronx_gnn.partition.cut.candidates._EDGES_TO_FOLLOW", 10)
    found = finder.find(owned, incoming[owned], owned[:0])
    assert found.nodes.tolist() == [1, 2, 3]
    assert [row.nonzero()[0].tolist() for row in found.incoming.toarray()] == [[0, 3], [0], [1]]


def test_candidates_are_capped_in_nodes_and_in_edges():
    incoming = small_graph(300, degree=60).incoming
    owned = np.argsort(np.diff(incoming.indptr))[:40]
    spokes = incoming.toarray()
    spokes[owned, 5:] = False  # So that the part has few edges, and its candidates many among themselves.
    incoming = type(incoming)(spokes)
    found = CandidateFinder(incoming, 1.0, share=2).find(owned, incoming[owned], owned[:0])
    assert len(found.nodes) == 80
    assert found.incoming.nnz == 2 * 2 * (incoming[owned].nnz + 40)
    assert set(found.incoming.indices) <= {*owned, *found.nodes}


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("scaling", ["unit", "row", "standard"])
def test_a_part_is_scaled_by_the_whole_graph_and_its_classes_matched_by_name(sparse, scaling):
    graph = replace(small_graph(sparse=sparse), classes=["b", "c", "d"])
    shards, raw = make_shards(graph, "shards", 3), dense(graph.features)
    schema = shards.manifest.graph_schema.with_labels(LabelSchema(classes=["a", "b", "c", "d"]))
    decoder = Decoder(shards, schema, Settings(data=Data(scaling=scaling)))
    nodes = decoder.nodes([("nodes", 1)])
    found = nodes.features
    if isinstance(found, SparseRows):
        found = torch.zeros(len(nodes), 12).index_put((found.pattern.rows, found.pattern.columns), found.values)
    standard = (raw - (0 if sparse else raw.mean(0))) / raw.std(0)
    expected = {"unit": normalize(raw, "l2"), "row": normalize(raw, "l1"), "standard": standard}[scaling]
    np.testing.assert_allclose(found, expected[nodes.ids], atol=1e-5)
    examples = decoder.examples(decoder.read_examples([1]), torch.clone)
    assert examples.labels.tolist() == (graph.labels[examples.ids] + 1).tolist()


def test_shards_can_be_cut_again_and_equal_contents_have_one_fingerprint(cli):
    np.save("cut.npy", np.arange(200) % 3)
    cli("partition", save_npz("g.npz"), "--out", "whole").ok()
    for source, out in (("g.npz", "direct"), ("whole", "again")):
        cli("partition", source, "--assignment", "cut.npy", "--out", out).ok()
    whole, direct, again = (json.loads(cli("inspect", out, "--json").out) for out in ("whole", "direct", "again"))
    assert direct == again
    assert direct["fingerprint"] != whole["fingerprint"]
    assert (pd.read_parquet("direct/nodes/part-00002.parquet")["index"] % 3 == 2).all()


@pytest.mark.parametrize(
    "content",
    [
        b"1\n0\n2\n1\n",
        b"1.0e+00\n0.0e+00\n2.0e+00\n1.0e+00\n",
        b"3 1\n0 1\n2 2\n1\t0\n",
        b"\xef\xbb\xbfnode,part\r\n0,1\r\n1,0\r\n\r\n2, 2\r\n3,1",
        "My cut\nnode;part\n0;1\n1;0\n2;2\n3;1\n;\n".encode("utf-16"),
        b"# by ParMETIS\n 1 \n0\n2.0\n1\n",
    ],
)
def test_an_assignment_is_read_as_people_save_it(content):
    Path("cut.txt").write_bytes(content)
    assert read_assignment(Path("cut.txt"), 4).tolist() == [1, 0, 2, 1]


@pytest.mark.parametrize(
    ("content", "phrase"),
    [
        ("1\n0\n", "2 rows"),
        ("1\n0\n-1\n1\n", "row 3: -1"),
        ("1\n0\n0.5\n1\n", "row 3: 0.5"),
        ("0 1\n0 1\n2 0\n3 0\n", "node 1 no part"),
        ("1\n0\nx\n1\n", "'x'"),
        ("", "lines of numbers"),
        ("node,part\n0,\n1,\n2,\n3,\n", "nodes without their parts"),
    ],
)
def test_a_bad_assignment_says_where(content, phrase):
    Path("cut.txt").write_text(content)
    with pytest.raises(BadInput, match=phrase):
        read_assignment(Path("cut.txt"), 4)


def test_a_failure_while_writing_leaves_the_old_shards_and_no_new_ones(cli, monkeypatch):
    cli("partition", save_npz("g.npz"), "--out", "old").ok()
    before = contents(".")
    monkeypatch.setattr(CandidateFinder, "find", lambda *_: 1 / 0)
    for out in ("old", "new/deep"):
        with pytest.raises(ZeroDivisionError):
            cli("partition", "g.npz", "--out", out, "--overwrite")
    assert {path: content for path, content in contents(".").items() if ".next" not in path.parts} == before


def test_a_dry_run_estimates_and_writes_nothing(cli):
    out = cli("partition", "ogbn-papers100M", "--out", "shards", "--dry-run").ok().out
    assert "111,059,956 nodes" in out
    assert all(word in out for word in ("partitioning", "disk", "training", "evaluation"))
    assert not list(Path().iterdir())


def test_what_cannot_fit_is_refused_before_it_is_downloaded(cli, monkeypatch):
    monkeypatch.setenv("BRONX_MEMORY_GB", "8")
    cli("partition", "ogbn-papers100M", "--out", "shards").refused("of memory", "8.0 GB", "larger machine")
    make_shards(small_graph(), "small")
    cli("train", "small", "--out", "run", "--set", "train.samples=100000").refused("Training needs about")
    assert [path.name for path in Path().iterdir()] == ["small"]


def test_a_dry_run_on_small_tables_reads_them(cli):
    edges, nodes = frames(small_graph(300))
    edges.to_parquet("edges.parquet")
    nodes.to_parquet("nodes.parquet")
    tables = ("--edges", "edges.parquet", "--nodes", "nodes.parquet", "--label", "label")
    said = cli("partition", *tables, "--out", "shards", "--dry-run").ok()
    assert f"300 nodes, at most {small_graph(300).incoming.nnz:,} directed edges" in said.out
    assert "label    label: " in said.err
    assert not Path("shards").exists()
