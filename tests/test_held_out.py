"""No prediction has seen its own label, and no metric counts a node that the run has learned from."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.metrics import roc_auc_score

import bronx_gnn
from bronx_gnn.errors import BadInput
from bronx_gnn.eval import few_nodes
from tests.graphs import communities
from tests.runs import metrics_of
from tests.tables import FLAGS, probabilities_by_id, save

TABLES = FLAGS[:4]
LEARNS_BY_HEART = {"train.epochs": 40, "eval.every": 40, "eval.samples": 4, "data.label_input": 0.5}


def coin_flips(seed, count=900):
    """Many features and no signal, so that the only way to know a label is to have seen it."""
    rng = np.random.default_rng(seed)
    nodes = pd.DataFrame(rng.normal(size=(count, 150)).round(2)).add_prefix("x")
    nodes = nodes.assign(id=range(count), label=rng.integers(2, size=count))
    return communities(nodes["label"], 2, 0, rng), nodes


def fit(graph, out, settings, **options):
    return bronx_gnn.fit(graph, out=out, settings=settings, experiment=None, **options)


def assert_chance(auroc, nodes):
    """Within four standard errors."""
    assert abs(auroc - 0.5) < 4 / np.sqrt(3 * nodes)


def assert_held_out_rows_are_chance(predictions):
    rows = predictions[predictions["split"].isin(["val", "test"])]
    assert_chance(roc_auc_score(rows["label"].astype(int), rows["positive_probability"]), len(rows))


@pytest.mark.parametrize(("seed", "blocks", "column"), [(0, 2, False), (1, 2, True), (2, 0, True)])
def test_on_coin_flips_no_command_reports_or_writes_more_than_chance(cli, seed, blocks, column):
    edges, nodes = coin_flips(seed)
    rng = np.random.default_rng(seed)

    def with_split(frame):
        return (
            frame.assign(part=rng.choice(["train", "val", "test"], len(frame), p=[0.5, 0.2, 0.3])) if column else frame
        )

    options = {"label": "label", "split": "part"} if column else {"label": "label"}
    run = fit(bronx_gnn.Tables(edges, with_split(nodes), **options), "run", LEARNS_BY_HEART | {"model.blocks": blocks})
    own = pd.read_parquet("run/predictions.parquet")
    learned = own.query("split == 'train'")
    assert roc_auc_score(learned["label"], learned["positive_probability"]) > 0.7, "or there would be nothing to leak"
    assert_held_out_rows_are_chance(own)
    tested = own.query("split == 'test'")

    save(edges, nodes.drop(columns="label"))
    nodes[["id", "label"]].to_csv("late.csv", index=False)
    said = cli("eval", "run", *TABLES, "--labels", "late.csv", "--out", "check", "--no-tracking").ok().err
    assert f"The test nodes are the {len(tested)} of" in said
    assert_chance(metrics_of("check")["test/auroc"], len(tested))

    save(edges, with_split(nodes))  # A column is drawn anew.
    cli("predict", "run", *TABLES, "--out", "p.parquet").ok()
    again = pd.read_parquet("p.parquet")
    assert_held_out_rows_are_chance(again)
    still_tested = again.query("split == 'test'")
    assert set(still_tested["node_id"]) <= set(tested["node_id"])
    auroc = roc_auc_score(still_tested["label"], still_tested["positive_probability"])
    assert json.loads(cli("eval", "run", *TABLES, "--json").ok().out)["test/auroc"] == pytest.approx(auroc, abs=1e-3)

    for out in ("second", "third"):
        run = fit(bronx_gnn.Tables(edges, with_split(nodes)), out, {"train.epochs": 1}, init_from=run)
        for rows in (pd.read_parquet(f"{out}/predictions.parquet"), run.predict()):
            assert set(rows.query("split == 'test'")["node_id"]) <= set(tested["node_id"])


@pytest.fixture(scope="module", params=[{"model.blocks": 2}, {"model.blocks": 0}, {"data.features": "none"}], ids=str)
def with_labels_as_input(request, tmp_path_factory):
    torch.set_num_threads(1)
    rng = np.random.default_rng(0)
    labels = rng.integers(2, size=400)
    nodes = pd.DataFrame({"id": range(400), "x": rng.normal(size=400), "label": labels})
    nodes["part"] = rng.choice(["train", "val", "test"], 400, p=[0.6, 0.2, 0.2])
    edges = communities(labels, 8, 0.8, rng)
    tables = bronx_gnn.Tables(edges, nodes, label="label", split="part")
    return fit(tables, tmp_path_factory.mktemp("fed") / "run", LEARNS_BY_HEART | request.param), edges, nodes


def test_a_nodes_row_does_not_depend_on_its_own_label_and_its_neighbours_rows_do(with_labels_as_input):
    run, edges, nodes = with_labels_as_input
    before = run.predict(bronx_gnn.Tables(edges, nodes), embeddings=True)
    for node in nodes.query("part == 'train'").index[:3]:
        flipped = bronx_gnn.Tables(edges, nodes.assign(label=nodes["label"] ^ (nodes.index == node)))
        after = run.predict(flipped, embeddings=True)
        for column in ("probabilities", "embedding", "ood_score", "epistemic"):
            np.testing.assert_allclose(after[column][node], before[column][node], atol=1e-6)
        assert (after["positive_probability"] - before["positive_probability"]).abs().max() > 1e-3
    assert (before["prediction"] == before["label"])[before["split"] == "train"].mean() > 0.85


def test_folds_give_one_answer_in_training_from_disk_and_for_a_few_nodes(cli, with_labels_as_input, monkeypatch):
    run, *_ = with_labels_as_input
    expected = probabilities_by_id(pd.read_parquet(Path(run.path, "predictions.parquet")))
    cli("predict", run.path, "--out", "p.parquet", "--from-disk").ok()
    pd.testing.assert_frame_equal(probabilities_by_id(pd.read_parquet("p.parquet")), expected, atol=1e-5)
    monkeypatch.setattr(few_nodes, "_MOST_OF_THE_GRAPH", 2)
    few = probabilities_by_id(run.predict(only=range(12), settings={"eval.tolerance": 1e-6}))
    pd.testing.assert_frame_equal(few, expected.loc[few.index], atol=1e-4)


def test_two_workers_hold_back_the_same_labels_and_leave_out_the_same_nodes(cli):
    edges, nodes = coin_flips(0, count=200)
    nodes["part"] = ["train", "train", "val", "test"] * 50
    fit(bronx_gnn.Tables(edges, nodes, label="label", split="part"), "run", LEARNS_BY_HEART | {"train.epochs": 3})
    save(edges, nodes.assign(part=np.roll(nodes["part"], 1)))
    cli("partition", *TABLES, "--like", "run", "--parts", 3, "--out", "shards").ok()
    cli("predict", "run", "--shards", "shards", "--out", "one.parquet").ok()
    cli("predict", "run", "--shards", "shards", "--out", "two.parquet", "--workers", 2, "--threads", 1).ok()
    one, two = map(pd.read_parquet, ("one.parquet", "two.parquet"))
    assert one["split"].value_counts().to_dict() == two["split"].value_counts().to_dict() == {"train": 100, "val": 50}
    pd.testing.assert_frame_equal(probabilities_by_id(one), probabilities_by_id(two), atol=1e-5)


def test_a_model_finds_its_nodes_in_its_folder_and_without_that_scores_only_what_is_sure(cli, monkeypatch, tmp_path):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/mlflow.db")
    edges, nodes = coin_flips(0, count=300)
    fit(bronx_gnn.Tables(edges, nodes, label="label"), "run", {"train.epochs": 2})
    model = f"runs:/{cli('sync', 'run').ok().out.strip()}"
    assert not list(Path("mlruns").rglob("seen.*"))
    nodes[["id", "label"]].to_csv("late.csv", index=False)
    late = ("eval", model, *TABLES, "--labels", "late.csv", "--no-tracking", "--out")
    tested = f"The test nodes are the {pd.read_parquet('run/predictions.parquet')['split'].eq('test').sum()} of"
    save(edges, nodes.drop(columns="label"))
    shutil.rmtree("run/shards")
    assert tested in cli(*late, "a").ok().err
    shutil.rmtree("run")
    cli(*late, "b").refused("out of reach", "all the labels that it was trained with")
    save(edges, nodes)
    assert tested in cli(*late, "c").ok().err


@pytest.mark.parametrize("tiny", [1, 3, 6])
def test_a_class_that_was_tiny_gets_its_share_of_each_split_as_it_grows(tiny):
    rng = np.random.default_rng(tiny)
    labels = rng.choice(["fraud", "ok"], 900).astype(object)
    labels[:tiny] = labels[600:] = "mule"
    nodes = pd.DataFrame({"id": range(900), "x": rng.normal(size=900), "label": labels})
    edges = pd.DataFrame({"source": range(599), "target": range(1, 600)})
    first = fit(bronx_gnn.Tables(edges, nodes[:600], label="label"), "first", {"train.epochs": 1})
    before = first.predict()
    after = fit(bronx_gnn.Tables(edges, nodes), "second", {}, init_from=first).predict()
    shares = after.query("label == 'mule'")["split"].value_counts(normalize=True, dropna=False).to_dict()
    assert shares == pytest.approx({"train": 0.6, "val": 0.2, "test": 0.2}, abs=0.06)
    assert set(after["split"][:600][before["split"] == "train"]) == {"train"}
    assert "test" not in set(after["split"][:600][before["split"] == "val"])


def test_a_run_to_start_from_that_cannot_name_its_nodes_refuses_a_split_by_column():
    edges, nodes = coin_flips(0, count=120)
    tables = bronx_gnn.Tables(edges, nodes.assign(part=["train", "val", "test"] * 40), label="label", split="part")
    fit(tables, "run", {"train.epochs": 1})
    shutil.rmtree("run/shards")
    Path("run/seen.safetensors").unlink()
    with pytest.raises(BadInput, match="out of reach"):
        fit(bronx_gnn.Tables(edges[1:], tables._inputs["nodes"]), "next", {}, init_from="run")
