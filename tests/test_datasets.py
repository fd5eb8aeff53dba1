import http.server
import os
import pickle
import shutil
import sys
import threading
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bronx_gnn.config.schema import Data, Settings
from bronx_gnn.datasets import download, sources
from bronx_gnn.datasets.catalogue import Remote
from bronx_gnn.datasets.generated import generate
from bronx_gnn.datasets.planetoid import unpickle
from bronx_gnn.datasets.splits import per_class_split
from bronx_gnn.errors import BadInput
from bronx_gnn.graph.rows import two_way
from bronx_gnn.storage.location import Downloads
from tests.commands import UNTRACKED, contents, execute
from tests.graphs import save_npz, save_ogb, small_graph, sparse_arrays

HELLO = Remote("greeting", "unused", {"hello.txt": "ce013625030ba8dba906f756967f9e9ca394464a"})
"""The id is what `git hash-object` gives for "hello" and a newline."""


def load(source, **options):
    return sources.load(Data(source=str(source), **options))


@given(st.lists(st.tuples(st.integers(0, 6), st.integers(0, 6)), max_size=300))
def test_repeated_one_way_and_self_edges_become_a_simple_graph(pairs):
    found = two_way(*np.array(pairs, int).reshape(-1, 2).T, 8).tocoo()
    expected = {edge for u, v in pairs if u != v for edge in ((u, v), (v, u))}
    assert sorted(zip(found.row, found.col, strict=True)) == sorted(expected)


def test_the_generated_graph_is_seeded_with_communities_and_skewed_degrees():
    graph, same, other = generate(), generate(), generate(seed=1)
    assert (graph.incoming != same.incoming).nnz == 0 < (graph.incoming != other.incoming).nnz
    assert np.array_equal(graph.features, same.features)
    edges, degrees = graph.incoming.tocoo(), np.diff(graph.incoming.indptr)
    assert np.mean(graph.labels[edges.row] == graph.labels[edges.col]) > 0.6
    assert degrees.max() > 10 * np.median(degrees)


def test_the_split_takes_twenty_and_thirty_of_each_class_by_seed():
    labels = np.repeat([0, 1, 2, -1], [500, 10, 1, 7])
    split = per_class_split(labels, seed=0)
    counts = [np.bincount(split[labels == label] + 1, minlength=4).tolist() for label in (0, 1, 2, -1)]
    assert counts == [[0, 20, 30, 450], [0, 2, 3, 5], [0, 1, 0, 0], [7, 0, 0, 0]]
    assert not np.array_equal(split, per_class_split(labels, seed=1))


def test_an_npz_gives_its_names_in_sorted_class_order():
    graph = small_graph(sparse=True)
    names = {"class_names": ["z", "m", "a"], "node_names": [f"{n:03d}" for n in range(200)]}
    found = load(save_npz("g.npz", graph, labels=graph.labels.astype(np.int8), **names))
    assert found.classes == ["a", "m", "z"]
    assert np.array_equal(found.labels, 2 - graph.labels)
    assert found.ids[7].as_py() == "007"
    assert (found.features != graph.features).nnz == 0


@pytest.mark.parametrize(
    ("changes", "phrase"),
    [
        ({"attr_matrix": np.where(np.arange(2400).reshape(200, 12) == 38, np.nan, 1)}, "feature 2 of node 3 is nan"),
        (sparse_arrays("attr", 1e300 * np.eye(200, k=1)), "feature 1 of node 0 is inf"),
        ({"attr_matrix": np.ones((5, 3))}, "200 nodes but 5 feature rows"),
        ({"attr_matrix": None}, "data.features=none"),
        ({"labels": np.full(200, -1)}, "no training labels"),
        ({"labels": np.zeros(200)}, "only the class 0"),
        ({"labels": np.linspace(0, 1, 200)}, "is not a class"),
        ({"labels": np.eye(200)}, "one class for each node"),
        ({"labels": None}, "no training labels"),
        ({"adj_shape": None}, 'no array "adj_shape"'),
        ({"labels": np.array([print] * 200)}, "Python objects"),
        ({"adj_shape": [200, 100]}, "damaged"),
        ({"adj_shape": [200, 300]}, "square"),
    ],
)
def test_a_bad_npz_is_refused_and_nothing_is_written(cli, changes, phrase):
    cli("run", save_npz("g.npz", **changes), *UNTRACKED).refused(phrase)
    assert [path.name for path in Path().iterdir()] == ["g.npz"]


@pytest.mark.parametrize("keep", [0, 10, 5000, -30])
def test_a_truncated_npz_is_refused(cli, keep):
    path = save_npz("g.npz")
    path.write_bytes(path.read_bytes()[:keep])
    cli("partition", path, "--out", "shards").refused("g.npz is damaged")


def test_a_pickle_cannot_run_code(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "sprung"),)

    Path("ind.x").write_bytes(pickle.dumps(Trap(), protocol=2))
    with pytest.raises(BadInput, match="mkdir"):
        unpickle(Path("ind.x"))
    assert not Path("sprung").exists()


def test_a_download_is_checked_and_then_cached(mirror):
    (mirror / "greeting").mkdir()
    (mirror / "greeting/hello.txt").write_text("hellp\n")
    with pytest.raises(BadInput, match="damaged"):
        download.fetch(HELLO)
    assert not contents("cache")

    (mirror / "greeting/hello.txt").write_text("hello\n")
    path = download.fetch(HELLO) / "hello.txt"
    shutil.rmtree(mirror / "greeting")
    assert (download.fetch(HELLO) / "hello.txt").read_text() == "hello\n"
    path.write_text("hell")
    with pytest.raises(BadInput, match="Delete it"):
        download.fetch(HELLO)


def test_without_a_network_the_error_says_which_files_to_put_where(cli):
    data = Path(os.environ["BRONX_DATA"])
    cli("run", "cora").failed_for_now(
        "no connection", str(data / "cora"), "ind.cora.allx", "ind.cora.test.index", "kimiyoung"
    )
    cli("run", "ogbn-arxiv").failed_for_now("arxiv.zip", str(data / "ogbn_arxiv" / "raw"))
    assert not list(Path().iterdir())
    assert not contents(data)


@pytest.mark.parametrize(("status", "code"), [(503, 1), (429, 1), (404, 2), (403, 2)])
@pytest.mark.parametrize("command", [("run", "cora"), ("run", "ogbn-arxiv"), ("eval", "runs:/abc")])
def test_a_servers_outage_may_be_retried_and_its_refusal_may_not(cli, monkeypatch, command, status, code):
    class Answer(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_error(status)

        do_POST = do_GET

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Answer) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        for name in ("BRONX_MIRROR", "MLFLOW_TRACKING_URI"):
            monkeypatch.setenv(name, f"http://127.0.0.1:{server.server_port}")
        outcome = cli(*command)
        server.shutdown()
    assert outcome.code == code, outcome.err


@pytest.mark.parametrize("binary", [False, True])
def test_an_ogb_folder_loads_twice_and_is_not_written_to(binary, capfd):
    graph = small_graph()
    graph = replace(graph, labels=np.r_[graph.labels[:-1], -1], split=np.r_[graph.split[:-1], -1])
    folder = save_ogb("mine", graph, binary=binary)
    before = sorted(folder.rglob("*")), contents(folder)
    for _ in range(2):
        found = load(folder)
        assert (found.incoming != graph.incoming).nnz == 0
        for name in ("features", "labels", "split"):
            np.testing.assert_array_equal(getattr(found, name), getattr(graph, name))
    assert sources.size_of(Settings(data=Data(source=str(folder))), Downloads()) == graph.as_graph().size
    assert (sorted(folder.rglob("*")), contents(folder)) == before
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("name", "folder", "binary"), [("ogbn-arxiv", "ogbn_arxiv", False), ("ogbn-papers100M", "ogbn_papers100M", True)]
)
def test_an_ogb_set_is_downloaded_by_name_without_a_question(mirror, name, folder, binary):
    save_ogb("staging/inner", small_graph(), binary=binary)
    archive = Path(shutil.make_archive(mirror / folder, "zip", "staging"))
    whole = archive.read_bytes()
    archive.write_bytes(whole[:-40])
    with pytest.raises(BadInput, match="damaged"):
        load(name)
    assert not list(Path().glob("cache/*"))
    archive.write_bytes(whole)
    assert (load(name).name, load(f"cache/{folder}").name) == (name.lower(), name.lower())


def test_ogbs_own_evaluator_scores_its_sets(cli):
    out = cli("run", save_ogb("ogbn_arxiv", small_graph()), "--preset", "none", *UNTRACKED).ok().out
    rows = {line.split()[0]: line.split()[1:] for line in out.splitlines() if line}
    assert rows["ogb_accuracy"] == rows["accuracy"]


def test_importing_ogb_starts_no_version_check_and_loads_no_dgl():
    script = (
        "import sys, numpy; from bronx_gnn.datasets.ogb_package import official_accuracy;"
        "assert official_accuracy('ogbn-arxiv', numpy.arange(4), numpy.array([0, 1, 2, 0])) == 0.75;"
        "assert sys.modules['ogb.version'].check_outdated is None and 'dgl' not in sys.modules"
    )
    execute(sys.executable, "-c", script).ok()


@pytest.mark.parametrize(
    ("file", "phrase"),
    [
        ("raw/node-feat.csv.gz", "data.features=none"),
        ("raw/edge.csv.gz", "edge.csv.gz is missing"),
        ("split/time/valid.csv.gz", "valid.csv.gz is missing"),
    ],
)
def test_an_ogb_folder_with_a_file_damaged_or_missing_is_refused(cli, file, phrase):
    path = save_ogb("mine", small_graph()) / file
    path.write_bytes(path.read_bytes()[:-20])
    cli("partition", "mine", "--out", "shards").refused(f"{path.name} is damaged")
    path.unlink()
    cli("partition", "mine", "--out", "shards").refused(phrase)


@pytest.mark.parametrize(
    ("source", "phrase"),
    [
        ("ogbn-mag", "ogbn-mag is heterogeneous"),
        ("ogbn-proteins", "ogbn-proteins is multi-label"),
        ("corra", 'Did you mean "cora"?'),
        ("nowhere/g.npz", "does not exist"),
        (".", "is not an .npz file"),
    ],
)
def test_an_unknown_or_unsupported_source_is_refused_by_name(cli, source, phrase):
    cli("run", source).refused(phrase)


def test_an_npz_of_edges_and_several_splits_is_read_with_the_one_that_is_picked():
    graph = small_graph()
    splits = np.stack([np.roll(graph.split, shift) for shift in range(3)])
    masks = {f"{name}_masks": splits == code for code, name in enumerate(("train", "val", "test"))}
    edges = np.argwhere(np.triu(graph.incoming.toarray()))
    np.savez("g.npz", edges=edges, node_features=graph.features, node_labels=graph.labels, **masks)
    found = load("g.npz", split_seed=2)
    assert (found.incoming != graph.incoming).nnz == 0
    np.testing.assert_array_equal(found.split, splits[2])
    np.testing.assert_array_equal(found.features, graph.features)
    with pytest.raises(BadInput, match="picks one of 3 splits"):
        load("g.npz", split_seed=3)
