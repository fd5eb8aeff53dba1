"""The published graphs, found under `BRONX_DATA`."""

import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest

from bronx_gnn.config.schema import Data
from bronx_gnn.datasets import sources
from bronx_gnn.partition.cut import metis
from tests.commands import contents


@pytest.mark.parametrize(
    ("name", "nodes", "pairs", "features", "classes", "split"),
    [
        ("cora", 2708, 5278, 1433, 7, [140, 500, 1000]),
        ("citeseer", 3327, 4552, 3703, 6, [120, 500, 1000]),
        ("pubmed", 19717, 44324, 500, 3, [60, 500, 1000]),
        ("coauthor-cs", 18333, 81894, 6805, 15, [300, 450, 17583]),
        ("amazon-photo", 7650, 119081, 745, 8, [160, 240, 7250]),
        ("ogbn-arxiv", 169343, 1157799, None, 40, [90941, 29799, 48603]),
    ],
)
def test_each_graph_has_its_published_counts(real_data, name, nodes, pairs, features, classes, split):
    graph = sources.load(Data(source=name, features="auto" if features else "none"))
    assert (graph.num_nodes, graph.num_edges, len(graph.classes)) == (nodes, 2 * pairs, classes)
    assert (graph.features.shape[1] if features else graph.features) == features
    assert np.bincount(graph.split + 1)[1:].tolist() == split
    # Labels in the wrong rows would agree along an edge only by chance.
    edges = graph.incoming.tocoo()
    among_test = (graph.split[edges.row] == 2) & (graph.split[edges.col] == 2)
    assert np.mean((graph.labels[edges.row] == graph.labels[edges.col])[among_test]) > 0.6


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:dtype")
def test_citeseers_test_rows_land_on_their_nodes_around_the_gaps(real_data):
    graph, folder = sources.load(Data(source="citeseer")), real_data / "citeseer"
    rows = pickle.loads((folder / "ind.citeseer.tx").read_bytes(), encoding="latin1")
    test_nodes = [int(line) for line in (folder / "ind.citeseer.test.index").read_text().split()]
    assert np.array_equal(graph.features[test_nodes].toarray(), rows.toarray())
    assert np.sum(graph.labels == -1) == 15
    assert graph.features[graph.labels == -1].nnz == 0


def test_cora_downloads_and_matches_its_checksums(real_data, mirror):
    shutil.copytree(real_data / "cora", mirror / "cora", copy_function=shutil.copyfile)
    (mirror / "cora").chmod(0o755)
    assert sources.load(Data(source="cora")).num_nodes == 2708
    assert len(contents("cache")) == 7


def test_cora_is_learned_with_sampled_halos(cli, real_data):
    """A short run; `benchmarks/accuracy.py` has the full ones. Without the graph, a model gets under 0.6."""
    short = ("--preset", "none", "--set", "train.epochs=100", "--set", "halo.mode=sampled", "--no-tracking")
    cli("run", "cora", "--parts", 4, "--threads", 1, "--out", "run", *short).ok()
    assert json.loads(Path("run/metrics.json").read_text())["val/accuracy"] > 0.79


@pytest.mark.parametrize("name", ["cora", "pubmed"])
def test_the_cut_does_not_depend_on_what_the_heap_held(real_data, monkeypatch, tmp_path, name):
    graph, cuts = sources.load(Data(source=name)), []
    for filling, cached_blocks in ((127, 0), (254, 100)):
        monkeypatch.setenv("MALLOC_PERTURB_", str(filling))
        monkeypatch.setenv("GLIBC_TUNABLES", f"glibc.malloc.tcache_count={cached_blocks}")
        cuts.append(metis.cut_whole(graph.incoming, 4, metis.choose_method(graph.num_edges, 4, memory=1e9), tmp_path))
    assert np.array_equal(*cuts)
