"""From a user's tables to predictions under their own ids."""

import csv
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn import metrics as sk
from torch.distributions import Normal, kl_divergence

import bronx_gnn
from bronx_gnn.tasks.calibration import validation_roles
from tests.commands import QUICK, UNTRACKED, contents
from tests.graphs import make_shards, make_trainer, small_graph
from tests.runs import metrics_of, runs_in
from tests.tables import FLAGS, frames, save

LONGER = (*UNTRACKED, "--set", "train.epochs=40")
COLUMNS = "node_id split label prediction confidence probabilities entropy epistemic aleatoric ood_score prediction_set"
COLUMNS += " has_row run_id"


def by_id(path):
    return pd.read_parquet(path).set_index("node_id").sort_index()


@pytest.mark.pictures
def test_the_metrics_and_the_report_describe_the_predictions_that_users_get(cli):
    edges, nodes = frames(small_graph(600))
    save(edges, nodes)
    underconfident = ("--set", "train.learning_rate=0.005")
    cli("run", *FLAGS, "--split", "part", "--parts", 3, "--out", "run", *LONGER, *underconfident).ok()
    assert list(pd.read_parquet("run/predictions.parquet")) == COLUMNS.split()
    table, metrics = by_id("run/predictions.parquet"), metrics_of("run")
    assert table["label"].equals(nodes.set_index("id")["label"].sort_index())
    test = table.query("split == 'test'")
    assert metrics["test/nll"] == pytest.approx(sk.log_loss(test["label"], np.stack(test["probabilities"])), rel=1e-5)
    assert metrics["test/nll"] < metrics["test/raw_nll"]
    assert metrics["test/coverage"] == pytest.approx(
        np.mean([row.label in row.prediction_set for row in test.itertuples()])
    )

    classes = pd.read_csv("run/report/classes.csv")
    np.testing.assert_allclose(classes["f1"], sk.f1_score(test["label"], test["prediction"], average=None))
    groups, right = pd.read_csv("run/report/groups.csv", index_col="group"), test["label"] == test["prediction"]
    degree = edges.stack().value_counts().reindex(test.index, fill_value=0)
    assert groups["accuracy"]["degree 5 to 9"] == pytest.approx(right[degree.between(5, 9)].mean())
    part_of = {
        node: at for at in range(3) for node in pd.read_parquet(f"run/shards/nodes/part-0000{at}.parquet")["node_id"]
    }
    cut = edges[edges["from"].map(part_of) != edges["to"].map(part_of)]
    assert groups["nodes"]["boundary"] == test.index.isin(cut.stack()).sum()
    assert all(
        Path("run/report", name).read_bytes().startswith(b"\x89PNG") for name in ("reliability.png", "selective.png")
    )

    cli("predict", "run", "--out", "one.parquet", "--edges-out", "e1.parquet", "--threads", 1).ok()
    pd.testing.assert_frame_equal(by_id("one.parquet"), table)
    cli("predict", "run", "--out", "two.parquet", "--edges-out", "e2.parquet", "--workers", 2, "--device", "cpu").ok()
    pd.testing.assert_frame_equal(by_id("two.parquet"), table, atol=1e-4)
    pd.testing.assert_frame_equal(found := pd.read_parquet("e1.parquet"), pd.read_parquet("e2.parquet"), atol=1e-5)
    pairs = list(edges.itertuples(index=False, name=None))
    assert sorted(zip(found["source"], found["destination"], strict=True)) == sorted(
        pairs + [pair[::-1] for pair in pairs]
    )

    before = contents(".")
    cli("predict", "run", "--out", "one.parquet").refused("--overwrite")
    cli("predict", "run", "--out", "new.xlsx").refused("should end in")
    cli("predict", "run", "--out", "new.csv", "--coverage", 90).refused("eval.coverage")
    cli("predict", "run", "--out", "new.csv", "--set", "model.width=8").refused("settled in training")
    assert contents(".") == before
    cli("predict", "run", "--out", "one.parquet", "--overwrite", "--coverage", 0.5).ok()
    assert by_id("one.parquet")["prediction_set"].map(len).mean() < table["prediction_set"].map(len).mean()


def test_conformal_nodes_choose_neither_the_weights_nor_the_temperature_and_test_nodes_nothing(cli):
    graph = small_graph(600)
    examples = make_trainer(make_shards(graph, "honest"))[0].feed.graph.examples
    kept = examples.ids[validation_roles(examples, 0.33)[1]].numpy()
    for name, changed in (("kept", kept), ("test", graph.split == 2)):
        other = small_graph(600)
        other.labels[changed] = (graph.labels[changed] + 1) % 3
        make_shards(other, name)
    for name in ("honest", "kept", "test"):
        cli("train", name, "--out", f"{name}-run", *LONGER).ok()
    honest, of_kept, of_test = (
        by_id(f"{name}-run/predictions.parquet").drop(columns=["label", "run_id"])
        for name in ("honest", "kept", "test")
    )
    pd.testing.assert_frame_equal(of_test, honest)
    pd.testing.assert_frame_equal(*(each.drop(columns="prediction_set") for each in (of_kept, honest)))
    assert of_kept["prediction_set"].map(len).mean() > honest["prediction_set"].map(len).mean()


def test_each_edges_posterior_is_that_of_the_equations():
    graph = small_graph(40)
    settings = {"train.epochs": 20, "data.scaling": "none", "train.edge_learning_rate": 0.005}
    run = bronx_gnn.fit(make_shards(graph, "shards", parts=3).folder, settings=settings, experiment=None)
    found, weights = run.edges(), run.model().state_dict()
    x = torch.layer_norm(torch.tensor(graph.features) @ weights["encoder.weight"] + weights["encoder.bias"], [32])
    key, to_mean, to_scale = torch.einsum("khcw,nw->knhc", weights["blocks.0.posterior.weight"], x)
    u, v = (torch.tensor(found[end].to_numpy()) for end in ("source", "destination"))
    posterior = Normal((key[u] * to_mean[v]).sum(-1), 3 * (key[u] * to_scale[v]).sum(-1).exp())
    mean, log_scale = (x @ weights["blocks.0.prior.weight"].T + weights["blocks.0.prior.bias"])[u].chunk(2, dim=1)
    np.testing.assert_allclose(
        found["kl"], kl_divergence(posterior, Normal(mean, 3 * log_scale.exp())).sum(1), rtol=1e-3, atol=1e-5
    )
    torch.manual_seed(0)
    samples = posterior.sample([4000]).sigmoid()
    np.testing.assert_allclose(found["mean"], samples.mean((0, 2)), atol=0.01)
    np.testing.assert_allclose(found["spread"], samples.std(0).mean(1), atol=0.01)


def test_a_grown_graph_is_read_as_the_run_read_its_own(cli):
    edges, nodes = frames(small_graph())
    nodes["kind"] = np.where(nodes["f0"] > 0, "high", "low")
    save(edges, nodes)
    cli("run", *FLAGS, "--split", "part", "--out", "run", *LONGER).ok()

    newcomers = nodes[:50].assign(id=[f"new{number}" for number in range(50)], f1=1000.0, kind="unheard of")
    grown = pd.concat([nodes, newcomers]).drop(columns=["label", "part"])
    save(edges, grown[grown.columns[::-1]])
    outcome = cli("partition", *FLAGS[:4], "--like", "run", "--parts", 2, "--out", "grown").ok()
    assert "50 values of kind are new categories" in outcome.err
    cli("predict", "run", "--shards", "grown", "--out", "grown.parquet", "--threads", 1).ok()
    before, after = by_id("run/predictions.parquet"), by_id("grown.parquet")
    assert sorted(after.index) == sorted(grown["id"])
    assert after["label"].isna().all()
    # Scaling fitted again would be thrown by the newcomers' values.
    np.testing.assert_allclose(*(np.stack(each["probabilities"][before.index]) for each in (after, before)), atol=1e-5)
    cli("train", "grown", "--out", "other").refused("no training labels")

    save(edges, grown.drop(columns="f3"))
    cli("partition", *FLAGS[:4], "--like", "run", "--out", "lacking").refused('no column "f3"')
    save(edges, nodes.rename(columns={"f3": "g3"}))
    cli("partition", *FLAGS, "--split", "part", "--out", "unlike").ok()
    cli("predict", "run", "--shards", "unlike", "--out", "p.csv").refused("--like")


@pytest.mark.pictures
def test_text_in_a_csv_is_never_a_formula_and_a_run_comes_back_from_mlflow(cli, tmp_path):
    edges, nodes = frames(small_graph(classes=2))
    ids = {"n0000": "=1+1", "n0001": "@SUM(A1)", "n0002": "-5", "n0003": "-2+3", "n0004": "007"}
    save(edges.replace(ids), nodes.replace(ids | {"c0": "+cmd"}))
    cli("run", *FLAGS, "--out", "run", *QUICK).ok()
    client, [tracked] = runs_in(f"sqlite:///{tmp_path}/mlflow.db")
    uri = f"runs:/{tracked.info.run_id}"
    assert "apostrophe" in cli("predict", uri, "--out", "p.csv", "--edges-out", "e.csv", "--threads", 1).ok().err
    for file in ("p.csv", "e.csv", "run/report/classes.csv"):
        cells = {cell for row in csv.reader(Path(file).read_text().splitlines()) for cell in row}
        assert {cell for cell in cells if cell.startswith(("=", "+", "@", "-2+"))} == set()
    found, exact = pd.read_csv("p.csv", dtype={"node_id": str}), pd.read_parquet("run/predictions.parquet")
    assert {"'=1+1", "-5", "007"} <= set(found["node_id"])
    assert set(ids.values()) <= set(exact["node_id"])
    np.testing.assert_allclose(np.stack(found["probabilities"].map(json.loads)), np.stack(exact["probabilities"]), 1e-6)
    assert found["prediction_set"].map(json.loads).tolist() == exact["prediction_set"].map(list).tolist()

    assert json.loads(cli("eval", uri, "--json", "--threads", 1).ok().out)["test/nll"] == metrics_of("run")["test/nll"]
    cli("eval", "runs:/0123").refused("0123")
    uploaded = contents(client.download_artifacts(tracked.info.run_id, ""))
    assert {"config.yaml", "best.safetensors"} < {path.name for path in uploaded}
    assert not any(b"n0007" in content for content in uploaded.values())


@pytest.mark.parametrize(("blocks", "least_bias"), [(0, 1.5), (2, 1.0)])
def test_a_rare_class_is_the_positive_one_and_weights_do_not_bias_the_probabilities(cli, blocks, least_bias):
    """Blocks tell the classes further apart, so the weights move fewer of their raw probabilities."""
    edges, nodes = frames(small_graph(3000, classes=20))
    save(edges, nodes.drop(columns="part").assign(label=np.where(nodes["label"] == "c3", "fraud", "legit")))
    assert "The positive class is 'fraud'" in cli("run", *FLAGS, "--out", "plain", *UNTRACKED).ok().err
    flags = ("--set", "train.class_weights=balanced", "--set", "train.monitor=average_precision")
    cli("train", "plain/shards", "--out", "run", *LONGER, *flags, "--set", f"model.blocks={blocks}").ok()

    test = pd.read_parquet("run/predictions.parquet").query("split == 'test'")
    fraud, scores = test["label"] == "fraud", np.stack(test["probabilities"])[:, 0]
    assert metrics_of("run")["test/average_precision"] == pytest.approx(sk.average_precision_score(fraud, scores))
    assert scores.mean() == pytest.approx(fraud.mean(), rel=0.4)  # Fitted to some 20 positives.
    assert metrics_of("run")["test/raw_nll"] > least_bias * metrics_of("run")["test/nll"]
    cli("train", "plain/shards", "--out", "x", "--set", "data.positive=frod").refused('Did you mean "fraud"')
    cli("train", "plain/shards", "--out", "x", "--set", "train.monitor=rmse").refused("no meaning")


@pytest.mark.parametrize("inputs", ["data.features=auto", "data.features=none"])
@pytest.mark.pictures
def test_a_numeric_target_gets_predictions_and_intervals_in_its_own_units(cli, inputs):
    graph = small_graph(1500, mixing=0.02)
    edges, nodes = frames(graph)
    target = 5000 + 300 * graph.labels + np.random.default_rng(0).normal(0, 50, 1500)
    save(edges, nodes.drop(columns="part").assign(label=pd.Series(target).where(np.arange(1500) > 9)))
    flags = (
        "--set",
        "data.task=regression",
        "--set",
        inputs,
        "--set",
        "train.monitor=rmse",
        "--set",
        "train.epochs=100",
    )
    assert "rmse" in cli("run", *FLAGS, "--out", "run", *UNTRACKED, *flags).ok().out
    table, metrics = by_id("run/predictions.parquet"), metrics_of("run")
    np.testing.assert_allclose(table["label"][10:], target[10:])
    test = table.query("split == 'test'")
    assert metrics["test/rmse"] == pytest.approx(
        sk.root_mean_squared_error(test["label"], test["prediction"]), rel=1e-5
    )
    assert metrics["test/rmse"] < 0.6 * target.std()
    assert metrics["test/coverage"] == pytest.approx(test["label"].between(test["lower"], test["upper"]).mean())
    assert 0.8 < metrics["test/coverage"] < 0.98
