"""Boosted trees as a member: what they are told, when they are kept, and that every way of predicting has them."""

import json
from dataclasses import replace
from pathlib import Path

import lightgbm
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import scipy.special
import torch

import bronx_gnn
from bronx_gnn.runs import checkpoint
from tests.commands import UNTRACKED
from tests.runs import metrics_of

NODES = 1200
BRIEF = {"train.epochs": 2, "eval.samples": 2, "model.blocks": 1, "data.label_input": 0}
"""The network learns next to nothing, so that whatever is right is the trees'."""


def problem(task="classification", seed=0):
    """The label goes by a node's first feature, and by its neighbours' mean of the second. Also give their means."""
    rng = np.random.default_rng(seed)
    features = rng.normal(size=(NODES, 3)).astype(np.float32)
    edges = np.stack([np.tile(np.arange(NODES), 2), np.r_[np.roll(np.arange(NODES), 1), rng.permutation(NODES)]])
    edges = edges[:, edges[0] != edges[1]]
    adjacency = scipy.sparse.csr_array((np.ones(edges.shape[1]), edges), (NODES, NODES))
    adjacency = (adjacency + adjacency.T) > 0
    mean = adjacency / adjacency.sum(1)[:, None]
    value = np.abs(features[:, 0]) + 2 * (mean @ features)[:, 1]
    labels = {
        "classification": np.digitize(value, [0.3, 1.3]),
        "regression": value,
        "multilabel": np.column_stack([value > 0.8, features[:, 2] > 0]).astype(int),
    }
    return bronx_gnn.Arrays(edges, features, labels[task]), mean


def fit(graph, out="run", workers=1, **settings):
    settings = BRIEF | {key.replace("_", ".", 1): value for key, value in settings.items()}
    return bronx_gnn.fit(graph, out=out, settings=settings, workers=workers, experiment=None)


def probabilities(table):
    return np.stack(table.sort_values("node_id")["probabilities"])


@pytest.mark.parametrize(
    ("task", "metric"), [("classification", "accuracy"), ("regression", "r2"), ("multilabel", "micro_f1")]
)
def test_trees_carry_a_weak_network_in_every_task(task, metric):
    run = fit(problem(task)[0], data_task=task)
    board = pd.read_csv("run/report/baselines.csv", index_col="model")[metric]
    assert board["this model"] == pytest.approx(run.metrics[f"test/{metric}"])
    assert board["this model"] > 0.85
    assert board["this model"] > max(board["network alone"], board["no edges"]) + 0.08
    assert board["trees"] == pytest.approx(board["this model"], abs=0.03)
    assert (run.predict()["epistemic"] > 0).mean() > 0.99


def test_a_whole_run_on_two_threads_gives_what_one_thread_does():
    graph, _ = problem()
    found = {}
    for threads in (1, 2):
        torch.set_num_threads(threads)
        found[threads] = probabilities(fit(graph, f"on-{threads}").predict())
        assert json.loads(Path(f"on-{threads}/run.json").read_text())["started_with"]["threads"] == str(threads)
    np.testing.assert_allclose(found[2], found[1], atol=1e-4)  # Threads add their shares in another order.


def test_the_stored_text_is_lightgbms_and_takes_the_means_over_two_hops():
    graph, mean = problem()
    run = fit(graph)
    tensors, facts = checkpoint.load(Path("run/trees.safetensors"))
    assert facts["weight"] > 0.9
    own = (graph.features - graph.features.mean(0)) / graph.features.std(0)
    first = mean @ own / tensors["units"].numpy()
    unused = np.zeros((NODES, 5))
    table = np.column_stack([own, first, unused, mean @ first, unused, np.diff(mean.tocsr().indptr)])
    folds = [
        scipy.special.softmax(lightgbm.Booster(model_str=text).predict(table, raw_score=True), 1)
        for [text] in facts["folds"]
    ]
    assert len(folds) == 5
    agrees = np.mean(folds, 0).argmax(1) == run.predict()["prediction"]
    assert agrees[run.predict()["split"] != "train"].mean() > 0.99


def test_stored_trees_name_no_example_and_no_prediction_needs_a_label():
    graph, _ = problem()
    run = fit(graph, model_trees=True)
    tensors = checkpoint.load(Path("run/trees.safetensors")).tensors
    assert max(map(len, tensors.values())) <= graph.features.shape[1]
    unlabelled = run.predict(replace(graph, labels=None))
    np.testing.assert_allclose(probabilities(unlabelled), probabilities(run.predict()), atol=1e-5)


def test_any_workers_disk_a_few_nodes_and_new_tables_give_one_answer(cli):
    graph, _ = problem()
    run = fit(graph, partition_parts=4, model_blocks=0, diffusion_time=0.2)
    expected = probabilities(pd.read_parquet("run/predictions.parquet"))
    np.testing.assert_allclose(probabilities(run.predict(graph)), expected, atol=1e-5)
    np.testing.assert_allclose(probabilities(run.predict(only=[5, 700])), expected[[5, 700]], atol=2e-3)

    cli(
        "train",
        "run/shards",
        "--config",
        "run/config.yaml",
        "--out",
        "two",
        "--workers",
        2,
        "--from-disk",
        "--no-tracking",
    ).ok()
    first, second = (checkpoint.load(Path(name, "trees.safetensors")).facts["folds"] for name in ("run", "two"))
    assert [text.partition("parameters:")[0] for [text] in first] == [
        text.partition("parameters:")[0] for [text] in second
    ]
    np.testing.assert_allclose(probabilities(pd.read_parquet("two/predictions.parquet")), expected, atol=1e-3)


def test_an_explanation_has_the_trees_part(cli):
    graph, _ = problem("regression")
    run = fit(graph, data_task="regression")
    cli("explain", "run", "--node", 7, "--out", "why").ok()
    strongest = pd.read_csv("why/edges.csv").iloc[0]
    is_it = np.isin(graph.edge_index, strongest[["source", "destination"]].to_numpy()).all(0)
    without = run.predict(replace(graph, edge_index=graph.edge_index[:, ~is_it]), settings={"eval.drift": "off"})
    assert abs(strongest["effect"]) > 0.1
    assert strongest["effect"] == pytest.approx(run.predict()["prediction"][7] - without["prediction"][7], abs=1e-3)


def test_trees_are_left_out_where_they_gain_nothing_or_are_not_wanted(cli):
    graph, _ = problem()
    words = (np.random.default_rng(0).random((NODES, 200)) < 0.05).astype(np.float32)
    fit(
        replace(graph, labels=np.random.default_rng(1).integers(2, size=NODES), features=np.ones((NODES, 1))), "useless"
    )
    fit(replace(graph, features=words), "words")
    fit(graph, "refused", model_trees=False)
    for name in ("useless", "words", "refused"):
        assert not Path(name, "trees.safetensors").exists(), name
    assert pd.read_csv("refused/report/baselines.csv", index_col="model")["accuracy"]["trees"] > 0.75
    assert metrics_of("refused")["test/accuracy"] < 0.7


def test_trees_are_no_more_than_can_predict_all_examples_quickly(monkeypatch):
    monkeypatch.setattr("bronx_gnn.eval.boosting._MOST_WALKS", 5 * NODES * 180)
    fit(problem()[0])
    folds = checkpoint.load(Path("run/trees.safetensors")).facts["folds"]
    assert max(lightgbm.Booster(model_str=text).num_trees() for [text] in folds) <= 180
    monkeypatch.setattr("bronx_gnn.eval.boosting._MOST_WALKS", 5 * NODES * 90)
    fit(problem()[0], "none")
    assert not Path("none/trees.safetensors").exists()


def test_a_later_run_grows_its_own_trees_and_a_recalibrated_one_keeps_them(cli):
    graph, _ = problem()
    run = fit(graph)
    changed = replace(graph, labels=2 - graph.labels)
    later = bronx_gnn.fit(changed, out="later", init_from=run, experiment=None)
    assert later.metrics["test/accuracy"] > 0.8
    cli("eval", "run", "--recalibrate", "--out", "again", "--no-tracking").ok()
    np.testing.assert_allclose(probabilities(bronx_gnn.Run("again").predict()), probabilities(run.predict()), atol=1e-5)
    Path("run/trees.safetensors").unlink()
    cli("eval", "run").refused("trees.safetensors is damaged")


def test_the_scoreboard_goes_to_mlflow_with_its_intervals(cli):
    cli("run", "generated", "--out", "run", *UNTRACKED).ok()
    points = {name: value for name, _, value, _ in json.loads(Path("run/history.json").read_text())["points"]}
    for model, row in pd.read_csv("run/report/scoreboard.csv", index_col="model").iterrows():
        name = f"scoreboard/{model}".replace(" ", "_")
        assert [points[name], points[f"{name}/low"], points[f"{name}/high"]] == pytest.approx(
            list(row[["value", "low", "high"]])
        )
