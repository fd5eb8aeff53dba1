"""`ood_score` and `bronx suggest`, which go by the same places of the nodes."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import scipy.spatial
import torch
from sklearn.decomposition import PCA
from sklearn.feature_extraction.text import TfidfTransformer
from sklearn.metrics import roc_auc_score

import bronx_gnn
from bronx_gnn.analysis.suggestions import greedy_medoids
from bronx_gnn.graph.split import NONE, TRAIN
from bronx_gnn.runs import checkpoint
from tests.commands import UNTRACKED
from tests.graphs import make_shards, small_graph

SHORT = {"train.epochs": 3, "eval.samples": 2}


def fit(graph, labels, settings, features=None):
    arrays = bronx_gnn.Arrays(
        np.stack(graph.incoming.nonzero()), graph.features if features is None else features, labels
    )
    return bronx_gnn.fit(arrays, out="run", settings=SHORT | settings, experiment=None)


@pytest.mark.parametrize(
    ("is_words", "settings"), [(True, {}), (False, {"model.blocks": 2}), (False, {"data.task": "multilabel"})]
)
def test_classes_that_have_no_label_get_the_highest_scores(is_words, settings):
    graph = small_graph(1200, classes=6, features=100 if is_words else 24, sparse=is_words)
    is_unseen = graph.labels >= 4
    labels = np.where(is_unseen, -1, graph.labels)
    if "data.task" in settings:
        labels = np.where(is_unseen[:, None], np.nan, np.eye(6)[graph.labels, :4])
    found = fit(graph, labels, settings).predict()
    assert roc_auc_score(is_unseen, found["ood_score"]) > 0.9
    assert found.query("split == 'val'")["ood_score"].mean() == pytest.approx(0, abs=0.3)


def test_the_components_are_scikit_learns_of_tf_idf():
    rng = np.random.default_rng(0)
    graph = small_graph(600)
    topics = rng.random((8, 300)) < 0.1
    words = scipy.sparse.csr_array(rng.random((600, 300)) < 0.02 + 0.5 * topics[rng.integers(8, size=600)], dtype="f")
    fit(graph, graph.labels, {}, words)
    basis = checkpoint.load(Path("run/novelty.safetensors")).tensors["basis"].numpy()
    leading = PCA(7).fit(TfidfTransformer().fit_transform(words).toarray()).components_
    np.testing.assert_allclose(np.linalg.norm(leading @ basis, axis=1), 1, atol=1e-3)


@pytest.mark.parametrize("task", ["classification", "regression"])
def test_a_column_in_other_units_is_unfamiliar_whichever_way_it_points(task):
    graph = small_graph(600)
    run = fit(graph, graph.labels if task == "classification" else graph.features[:, 1], {"data.task": task})
    for factor in (100, -100, 1e30):
        features = graph.features * np.where(np.arange(12) == 0, factor, 1)
        scores = run.predict(bronx_gnn.Arrays(np.stack(graph.incoming.nonzero()), features))["ood_score"]
        assert scores.median() > 3


def test_a_run_without_its_file_is_refused_and_resuming_writes_it_again(cli):
    graph = small_graph()
    expected = fit(graph, graph.labels, {}).predict()["ood_score"]
    Path("run/novelty.safetensors").unlink()
    cli("eval", "run").refused("novelty.safetensors is damaged", "--resume")
    cli("train", "run/shards", "--out", "run", "--resume", *UNTRACKED).ok()
    np.testing.assert_allclose(bronx_gnn.Run("run").predict()["ood_score"], expected, atol=1e-4)


@pytest.mark.parametrize(("seed", "labelled"), [(0, 0), (1, 3), (2, 1500)])
def test_each_choice_is_the_best_by_brute_force(seed, labelled):
    rng = np.random.default_rng(seed)
    places, weights, known = rng.normal(size=(80, 8)), rng.random(80), rng.normal(size=(labelled, 8))
    between = scipy.spatial.distance.cdist(places, places)
    nearest = np.column_stack([between.max(1), scipy.spatial.distance.cdist(places, known)]).min(1)
    for chosen in greedy_medoids(*map(torch.tensor, (places, weights, known)), 20):
        assert chosen == (weights @ np.minimum(nearest[:, None], between)).argmin()
        nearest = np.minimum(nearest, between[:, chosen])


def test_suggestions_reach_the_classes_without_labels_and_are_the_same_on_two_workers(cli):
    graph = small_graph(600, classes=6, features=24, mixing=0.05)
    split = np.where(graph.labels >= 3, NONE, graph.split)
    split[(split == TRAIN) & (np.arange(600) % 2 == 0)] = NONE
    graph = replace(graph, split=split, labels=np.where(split == NONE, -1, graph.labels), classes=[0, 1, 2])
    truth = small_graph(600, classes=6, features=24, mixing=0.05).labels
    make_shards(graph, "shards", parts=3)
    cli("train", "shards", "--out", "run", *UNTRACKED, "--set", "train.epochs=20").ok()
    cli("suggest", "run", "--count", 12, "--out", "one.csv").ok()
    ids = pd.read_csv("one.csv")["node_id"]
    assert ids.nunique() == 12
    assert (split[ids] == NONE).all()
    assert set(truth[ids[:3]]) == {3, 4, 5}
    cli("suggest", "run", "--count", 12, "--out", "two.parquet", "--workers", 2).ok()
    two = pd.read_parquet("two.parquet")
    assert two["node_id"].tolist() == ids.tolist()
    expected = pd.read_parquet("run/predictions.parquet").set_index("node_id").loc[ids]
    np.testing.assert_allclose(two[["confidence", "ood_score"]], expected[["confidence", "ood_score"]], atol=1e-4)

    assert len(bronx_gnn.Run("run").suggest(2000)) == np.sum(split == NONE)
    cli("suggest", "run", "--count", 12, "--out", "one.csv").refused("--overwrite")
    cli("suggest", "run", "--count", 0, "--out", "none.csv").refused("--count")


def test_a_graph_that_is_all_labelled_has_nothing_to_suggest():
    graph = small_graph()
    with pytest.raises(bronx_gnn.BadInput, match="Every node has a label"):
        fit(graph, graph.labels, {}).suggest(3)
