"""The evidence for edges: its measures against dense ones, the audit, and what the model makes of it."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import roc_auc_score

import bronx_gnn
from bronx_gnn.evidence import edges as of_edges
from bronx_gnn.evidence import surroundings
from bronx_gnn.evidence.space import Placed
from bronx_gnn.runs.folder import RunFolder
from tests.released import stored
from tests.runs import assert_same_state, metrics_of, predictions_of
from tests.tables import probabilities_by_id

SHORT = {"train.epochs": 4, "eval.samples": 2, "eval.validation_samples": 1}
NODES = 600


def topics(false_share, seed=0):
    """Nodes in 30 small groups, with the words of their group. Real edges stay within a group."""
    rng = np.random.default_rng(seed)
    groups = np.arange(NODES) % 30
    words = rng.random((NODES, 300)) < np.where(np.arange(300) % 30 == groups[:, None], 0.3, 0.015)
    first = rng.integers(NODES, size=1500)
    real = np.stack([first, (first + 30 * rng.integers(1, 20, size=1500)) % NODES])
    false = rng.integers(NODES, size=(2, round(1500 * false_share / (1 - false_share))))
    edges = pd.DataFrame(np.hstack([real, false]).T, columns=["source", "target"]).map("n{}".format)
    split = np.select([np.arange(NODES) < 60, np.arange(NODES) < 240], ["train", "val"], "test")
    nodes = pd.DataFrame({"id": [f"n{at}" for at in range(NODES)], "label": groups % 3, "split": split})
    return edges, nodes, scipy.sparse.csr_array(words.astype(np.float32))


def tables(edges, nodes, words, **options):
    return bronx_gnn.Tables(edges, nodes, features=words, label="label", split="split", **options)


def fit(graph, out="run", settings=None, **options):
    return bronx_gnn.fit(graph, out=out, settings=SHORT | (settings or {}), experiment=None, **options)


def is_false(edges):
    first, second = (edges[end].str[1:].astype(int) for end in ("source", "destination"))
    return (first - second) % 30 != 0


@pytest.fixture(scope="module")
def noisy(tmp_path_factory):
    torch.set_num_threads(1)
    return fit(tables(*topics(0.4)), tmp_path_factory.mktemp("evidence") / "run")


def surroundings_of(matrix, places):
    destinations, sources = matrix.nonzero()
    return surroundings.of_edges(sources, destinations, np.arange(len(matrix)), matrix.sum(1), Placed(places, None))


@given(st.integers(0, 1000))
def test_a_pairs_measures_are_those_of_the_dense_graph_without_its_edge(seed):
    rng = np.random.default_rng(seed)
    matrix = np.triu(rng.random((14, 14)) < 0.3, 1)
    matrix = matrix | matrix.T
    places = torch.nn.functional.normalize(torch.from_numpy(rng.normal(size=(14, 5))).float())
    u, v = np.triu_indices(14, 1)
    around = surroundings_of(matrix, places)
    found = of_edges.measure(around, torch.from_numpy(u), torch.from_numpy(v)).numpy()
    partners = [torch.from_numpy(np.where(matrix[u, v], other, surroundings.NOBODY)) for other in (v, u)]
    first, second = (around.ends(torch.from_numpy(own), other, 3) for own, other in zip((u, v), partners, strict=True))
    pairs = surroundings.Pairs(around, first, torch.arange(len(u)), second, torch.arange(len(u)))
    chances = {hops: pairs.chance(hops) for hops in range(2, 7)}
    for at in range(len(u)):
        without = matrix.astype(float)
        without[u[at], v[at]] = without[v[at], u[at]] = 0
        degrees = without.sum(1).clip(1)
        smoothed = torch.from_numpy(places.numpy() + 0.5 * without @ places.numpy())
        assert found[at, 2] == pytest.approx(
            torch.cosine_similarity(smoothed[u[at]], smoothed[v[at]], 0).item(), abs=1e-5
        )
        assert found[at, 3] == pytest.approx(np.log1p(10 * (without[u[at]] * without[v[at]] / degrees).sum()), abs=1e-5)
        for hops, each in chances.items():
            walk = np.linalg.matrix_power(without / degrees[:, None], hops)
            assert each[at].item() == pytest.approx(walk[u[at], v[at]] / degrees[v[at]], abs=1e-6)


def test_a_hub_is_known_by_a_bounded_number_of_neighbours_whichever_edge_is_left_out():
    leaves = np.arange(1, 5001)
    sources, destinations = np.r_[leaves, 0 * leaves], np.r_[0 * leaves, leaves]
    placed = Placed(torch.zeros(5001, 0), None)
    star = surroundings.of_edges(sources, destinations, np.arange(5001), np.bincount(destinations), placed)
    ends = star.ends(torch.zeros(5000, dtype=torch.int64), torch.from_numpy(leaves), 3)
    assert {count for walk in ends.walks for count in walk.pattern.offsets.diff().tolist()} == {1, 64}
    assert not (ends.walks[0].pattern.columns.view(5000, 64) == torch.from_numpy(leaves)[:, None]).any()


@pytest.mark.parametrize("share", [0.0, 0.2, 0.5])
def test_the_audit_estimates_the_false_share_and_only_a_noisy_graph_uses_the_evidence(share, capsys):
    run = fit(tables(*topics(share)), settings={"train.epochs": 1})
    actual = is_false(run.edges()).mean()
    assert run.metrics["graph/false_edge_share"] == pytest.approx(actual, abs=0.06)
    assert run.settings["model.evidence"] == (share > 0)
    assert f"About {run.metrics['graph/false_edge_share']:.0%} of the edges look false" in capsys.readouterr().err


def test_a_graph_too_large_to_score_quickly_is_audited_and_not_weighed(monkeypatch):
    monkeypatch.setattr("bronx_gnn.pipeline.assembly._MOST_EDGES_TO_WEIGH", 1000)
    run = fit(tables(*topics(0.4)), settings={"train.epochs": 1})
    assert run.metrics["graph/false_edge_share"] > 0.3
    assert run.settings["model.evidence"] is False


def test_where_edges_are_random_it_says_that_it_cannot_tell(capsys):
    edges, nodes, words = topics(0.0)
    edges["target"] = np.random.default_rng(1).permutation(edges["target"])
    run = fit(tables(edges, nodes, words), settings={"train.epochs": 1})
    assert "cannot tell" in capsys.readouterr().err
    assert "graph/false_edge_share" not in run.metrics
    assert run.settings["model.evidence"] is False
    assert run.edges()["false_probability"].isna().all()


def test_real_edges_without_a_common_neighbour_are_not_called_false_for_want_of_features(capsys):
    edges, nodes, _ = topics(0.0)
    run = fit(tables(edges, nodes, None), settings={"train.epochs": 1})
    assert "cannot tell" in capsys.readouterr().err
    assert run.settings["model.evidence"] is False


def test_false_probabilities_find_the_false_edges_and_the_report_names_the_worst(noisy):
    edges = noisy.edges()
    assert roc_auc_score(is_false(edges), edges["false_probability"]) > 0.95
    assert edges["false_probability"].mean() == pytest.approx(is_false(edges).mean(), abs=0.07)
    assert edges["mean"][is_false(edges)].mean() < 0.3 * edges["mean"][~is_false(edges)].mean()
    listed = pd.read_csv(Path(noisy.path, "report/doubtful_edges.csv"))
    assert is_false(listed).mean() > 0.97
    same = listed.merge(edges, on=["source", "destination"])
    assert same["false_probability_x"].to_numpy() == pytest.approx(same["false_probability_y"], abs=1e-5)
    assert same["false_probability_y"].min() >= edges["false_probability"].nlargest(201).min() - 1e-5
    assert not any("doubtful" in name for name in RunFolder(Path(noisy.path)).artifacts())


def test_evidence_lifts_the_accuracy_where_many_edges_are_false():
    graph = tables(*topics(0.6))
    settings = {"train.epochs": 40, "eval.samples": 4}
    on, off = (fit(graph, str(each), settings | {"model.evidence": each}).metrics for each in (True, False))
    assert on["test/accuracy"] > off["test/accuracy"] + 0.05


def test_scoring_fits_nothing_again_so_an_unconnected_noisy_graph_changes_no_prediction(noisy):
    edges, nodes, words = topics(0.4)
    other_edges, other_nodes, other_words = topics(0.8, seed=1)
    grown = tables(
        pd.concat([other_edges + "x", edges]),
        pd.concat([other_nodes.assign(id=other_nodes["id"] + "x"), nodes]),
        scipy.sparse.vstack([other_words, words]),
    )
    expected = probabilities_by_id(noisy.predict())
    pd.testing.assert_frame_equal(probabilities_by_id(noisy.predict(grown)).loc[expected.index], expected, atol=1e-4)
    few = probabilities_by_id(noisy.predict(only=["n7", "n300"]))
    pd.testing.assert_frame_equal(few, expected.loc[few.index], atol=0.01)


def test_the_plain_module_weighs_the_evidence_too(noisy):
    edges, _, words = topics(0.4)
    ends = torch.from_numpy(edges.map(lambda name: int(name[1:])).to_numpy().T.copy())
    ends = torch.cat([ends, ends.flip(0)], dim=1).unique(dim=1)
    features = torch.nn.functional.normalize(torch.from_numpy(words.toarray())).to_sparse()
    model = noisy.model()
    seen = []
    model.blocks[0].evidence_term.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    model(features, ends, samples=1)
    adjacency = seen[0].adjacency
    assert roc_auc_score((adjacency.rows - adjacency.columns) % 30 == 0, seen[0].data.evidence) > 0.95


@pytest.mark.parametrize(
    "settings", [{}, {"halo.mode": "sampled", "model.blocks": 2, "train.cache_gb": 0}], ids=["exact", "sampled blocks"]
)
def test_it_is_the_same_on_three_workers(settings):
    settings = settings | {"partition.parts": 5}
    one = fit(tables(*topics(0.4)), "one", settings)
    three = fit("one/shards", "three", settings, workers=3)
    assert three.settings["model.evidence"] is True
    pd.testing.assert_frame_equal(*(probabilities_by_id(predictions_of(each)) for each in ("one", "three")), atol=1e-4)
    assert three.metrics["graph/false_edge_share"] == one.metrics["graph/false_edge_share"]
    pd.testing.assert_frame_equal(*(pd.read_csv(f"{each}/report/doubtful_edges.csv") for each in ("one", "three")))


def test_it_is_the_same_for_any_cut_and_from_disk(noisy, cli, monkeypatch):
    cli("partition", Path(noisy.path, "shards"), "--parts=4", "--out", "cut").ok()
    monkeypatch.setattr("bronx_gnn.partition.read.surroundings._SHARE_OF_MEMORY", 0)
    cli("predict", noisy.path, "--shards=cut", "--from-disk", "--out=p.parquet", "--edges-out=e.parquet").ok()
    expected = probabilities_by_id(predictions_of(noisy.path))
    pd.testing.assert_frame_equal(probabilities_by_id(pd.read_parquet("p.parquet")), expected, atol=1e-4)
    found, whole = (
        each.sort_values(["source", "destination"]) for each in (pd.read_parquet("e.parquet"), noisy.edges())
    )
    assert found["false_probability"].to_numpy() == pytest.approx(whole["false_probability"], abs=1e-4)


def test_each_relation_has_its_own_share_and_one_that_cannot_be_told_has_none():
    edges, nodes, words = topics(0.4)
    rng = np.random.default_rng(3)
    by_relation = {"cites": edges, "tidy": topics(0.0, seed=2)[0], "random": edges.apply(rng.permutation)}
    found = fit(tables(by_relation, nodes, words)).edges()
    means = found.groupby("relation")["false_probability"].mean()
    assert means["cites"] == pytest.approx(0.4, abs=0.1)
    assert means["tidy"] < 0.1
    assert np.isnan(means["random"])


def test_a_run_with_evidence_resumes_to_the_same_weights(noisy):
    shards = Path(noisy.path, "shards")
    fit(shards, "parted", {"train.epochs": 2, "eval.every": 2})
    fit(shards, "parted", {"model.evidence": "auto", "eval.every": 2}, resume=True)
    fit(shards, "whole", {"eval.every": 2})
    assert_same_state("parted", "whole")


def test_a_scored_graphs_own_share_is_reported(noisy, cli):
    edges, nodes, words = topics(0.0)
    edges.to_csv("edges.csv", index=False)
    nodes.to_csv("nodes.csv", index=False)
    scipy.sparse.save_npz("words.npz", words)
    given = ("--edges=edges.csv", "--nodes=nodes.csv", "--feature-file=words.npz")
    cli("eval", noisy.path, *given, "--out=report", "--no-tracking").ok()
    assert metrics_of("report")["graph/false_edge_share"] < 0.05


def test_a_stored_run_with_the_reconstruction_term_resumes_without_it_and_says_so(cli):
    run = shutil.copytree(stored.HERE / "0.5.0/reconstruction", Path("run"))
    words = (
        "train",
        run / "shards",
        "--out",
        run,
        "--resume",
        "--no-tracking",
        "--set",
        f"train.epochs={stored.EPOCHS + 1}",
    )
    assert "train.reconstruction is gone" in cli(*words).ok().err
    assert "reconstruction" not in (run / "config.yaml").read_text()


def test_words_saved_dense_in_an_npz_file_are_words():
    edges, nodes, words = topics(0.0)
    ends = edges.map(lambda name: int(name[1:])).to_numpy()
    np.savez("graph.npz", edges=ends, node_labels=nodes["label"], node_features=words.toarray())
    assert fit("graph.npz", settings={"train.epochs": 1}).settings["data.scaling"] == "unit"
