"""Scoring tables directly, a few nodes alone, drift, late labels and an operating point."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn import metrics as sk

import bronx_gnn
from bronx_gnn.errors import BadInput
from bronx_gnn.eval import few_nodes
from bronx_gnn.partition.read.neighbourhoods import Neighbourhoods
from tests import shop
from tests.commands import UNTRACKED, bronx
from tests.graphs import make_shards, small_graph
from tests.released import stored
from tests.runs import metrics_of, network_alone
from tests.tables import FLAGS, save

TABLES = FLAGS[:4]
SETTINGS = {"train.epochs": 30, "eval.samples": 4, "model.blocks": 0}


def accounts(seed, count=2000):
    """A fresh draw of one generated process: frauds are richer, and pay each other."""
    rng = np.random.default_rng(seed)
    is_fraud = rng.random(count) < 0.07
    columns = {
        "id": [f"a{number}" for number in range(count)],
        "label": np.where(is_fraud, "fraud", "legit"),
        "balance": rng.lognormal(3 + 0.7 * is_fraud).round(2),
        "age": rng.integers(18, 80, count),
        "country": rng.choice(["fr", "de", "es"], count, p=[0.6, 0.3, 0.1]),
    }
    nodes = pd.DataFrame(columns)
    frauds = rng.choice(np.flatnonzero(is_fraud), (is_fraud.sum() // 2, 2))
    ends = nodes["id"].to_numpy()[np.vstack([rng.integers(count, size=(2 * count, 2)), frauds])]
    return pd.DataFrame(ends, columns=["from", "to"]), nodes


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    torch.set_num_threads(1)
    tables = bronx_gnn.Tables(*accounts(0), label="label")
    return bronx_gnn.fit(tables, out=tmp_path_factory.mktemp("scored") / "run", settings=SETTINGS, experiment=None)


def test_tables_are_scored_as_their_shards_would_be_with_the_run_and_the_added_nodes_marked(cli, trained):
    edges, nodes = accounts(1)
    save(pd.concat([edges, pd.DataFrame({"from": ["a1"], "to": ["stranger"]})]), nodes)
    adding = ("--set", "data.unknown_nodes=add")
    cli("predict", trained.path, *TABLES, "--out", "p.parquet").refused('"stranger"')
    cli("predict", trained.path, *TABLES, *adding, "--out", "p.parquet", "--embeddings").ok()
    cli("partition", "--like", trained.path, *TABLES, *adding, "--parts", 1, "--out", "shards").ok()
    cli("predict", trained.path, "--shards", "shards", "--out", "q.parquet").ok()
    found = pd.read_parquet("p.parquet")
    pd.testing.assert_frame_equal(found.drop(columns="embedding"), pd.read_parquet("q.parquet"))
    assert found.query("not has_row")["node_id"].tolist() == ["stranger"]
    assert set(found["run_id"]) == {json.loads(Path(trained.path, "run.json").read_text())["key"]}
    assert found["positive_probability"].tolist() == np.stack(found["probabilities"])[:, 0].tolist()

    # With one sample, the readout of the mean state is that sample's prediction.
    one = network_alone(shutil.copytree(trained.path, "copy")).predict(settings={"eval.samples": 1}, embeddings=True)
    network = trained.model()
    logits = (
        network.head([torch.tensor(np.stack(one["embedding"])).unsqueeze(1)], torch.nn.Identity()).squeeze(1).detach()
    )
    temperature = trained.metrics["train/temperature"]
    np.testing.assert_allclose((logits / temperature).softmax(1), np.stack(one["probabilities"]), atol=1e-5)


@pytest.mark.parametrize(
    "arguments",
    [("absent", "--out", "p.csv"), (stored.HERE / "0.1.0/gcn", "--nodes", "absent", "--edges", "e", "--out", "p.csv")],
)
def test_a_wrong_path_is_refused_before_torch_is_imported(arguments):
    outcome = bronx("predict", *arguments, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    outcome.refused("does not exist")
    assert "torch" not in {line.rpartition("|")[2].strip() for line in outcome.err.splitlines()}


@pytest.mark.parametrize(
    ("graph", "settings"),
    [
        ({"weighted": True}, []),
        ({"sparse": True}, ["diffusion.symmetric=true", "data.label_input=0.5"]),
        ({"sparse": True}, ["model.likeness=true", "model.components=8"]),
        ({"one_way": True}, ["model.blocks=2"]),
        ({}, ["model.kind=gcn"]),
    ],
)
def test_a_few_nodes_get_what_the_whole_graph_gives_them_from_a_part_of_it(cli, monkeypatch, graph, settings):
    make_shards(small_graph(20_000, degree=4, mixing=0.05, **graph), "shards", parts=3, candidates=0)
    cli(
        "train", "shards", "--out", "run", *UNTRACKED, *(f"--set={each}" for each in (*settings, "train.epochs=12"))
    ).ok()
    sizes = []
    make = Neighbourhoods.graph
    monkeypatch.setattr(Neighbourhoods, "graph", lambda *args: sizes.append(len(args[1])) or make(*args))
    ids = [7, 19_000, 3, 7, 512]
    found = bronx_gnn.Run("run").predict(only=ids)
    expected = pd.read_parquet("run/predictions.parquet").set_index("node_id").loc[ids].reset_index()
    assert found["node_id"].tolist() == ids
    assert list(found) == list(expected)
    np.testing.assert_allclose(np.stack(found["probabilities"]), np.stack(expected["probabilities"]), atol=0.01)
    assert max(sizes) < 20_000 / 4


def test_a_few_nodes_of_a_typed_graph_are_scored_at_their_own_cut_offs(monkeypatch):
    monkeypatch.setattr(few_nodes, "_MOST_OF_THE_GRAPH", 2)
    run = shop.fit(*shop.shop(), settings={"partition.parts": 2}, **shop.IN_TIME)
    expected = run.predict(embeddings=True)[::7].reset_index(drop=True)
    assert expected["split"].nunique() == 3
    found = run.predict(only=expected["node_id"], embeddings=True, settings={"eval.tolerance": 1e-6})
    for column in ("probabilities", "embedding"):
        np.testing.assert_allclose(np.stack(found[column]), np.stack(expected[column]), atol=1e-4)
    with pytest.raises(BadInput, match="not a node that gets a prediction"):
        run.predict(only=["d3"])


@pytest.mark.parametrize("settings", [{}, {"model.block_time": 0}], ids=["diffusing", "one hop"])
def test_a_node_beside_hubs_keeps_the_tolerance_and_the_whole_graph_takes_over_where_that_is_quicker(
    monkeypatch, settings
):
    run = shop.fit(
        *shop.spenders(), settings={"train.epochs": 40, "eval.samples": 4, **settings}, edge_features="amount"
    )
    whole = run.predict()["positive_probability"]
    sizes = []
    make = Neighbourhoods.graph
    monkeypatch.setattr(Neighbourhoods, "graph", lambda *args: sizes.append(len(args[1])) or make(*args))
    assert run.predict(only=whole.index[::3])["positive_probability"].tolist() == whole[::3].tolist()
    assert sizes == []
    monkeypatch.setattr(few_nodes, "_MOST_OF_THE_GRAPH", 2)
    doubtful = (whole - 0.5).abs().nsmallest(25).index
    errors = [abs(run.predict(only=[node])["positive_probability"].item() - whole[node]) for node in doubtful]
    assert max(errors) < 0.01


@pytest.mark.parametrize(
    "content",
    [
        "a5\na1\n",
        "\ufeffid\r\na5\r\n\r\na1",
        "# new\na5\n a1 \n",
        "note,node_id\nx y,a5\nz,a1\n",
        'Account ID\n"a5"\na1',
    ],
)
def test_ids_are_read_as_people_save_them(cli, trained, content):
    Path("ids.txt").write_bytes(content.encode())
    cli("predict", trained.path, "--only", "ids.txt", "--out", "p.csv").ok()
    assert pd.read_csv("p.csv")["node_id"].tolist() == ["a5", "a1"]


@pytest.mark.parametrize(
    ("content", "phrase"), [("b5\na1\n", 'line 1: "b5"'), ("id\na1\nA5\n", 'line 3: "A5"'), ("id\n", "no node")]
)
def test_an_unknown_id_is_named_with_its_line(cli, trained, content, phrase):
    Path("ids.txt").write_text(content)
    cli("predict", trained.path, "--only", "ids.txt", "--out", "p.csv").refused(phrase)
    assert not Path("p.csv").exists()


def test_drift_is_reported_by_column_and_may_stop_the_job(cli, trained):
    edges, nodes = accounts(1)
    save(
        edges[:1500],
        nodes.assign(balance=100 * nodes["balance"], age=None, country=nodes["country"].replace("de", "it")),
    )
    said = cli("predict", trained.path, *TABLES, "--out", "p.csv").ok().err
    drifted = pd.read_csv("p.drift.csv").query("has_drifted")
    expected = {
        ("balance", "values"),
        ("age", "blanks"),
        ("country", "unseen"),
        ("(degree)", "values"),
        ("(positive_probability)", "values"),
    }
    assert expected <= set(zip(drifted["column"], drifted["aspect"], strict=True))
    assert "age has drifted: 100% are blank, against 0%" in said
    cli("predict", trained.path, *TABLES, "--out", "q.csv", "--set", "eval.drift=error").refused(
        "balance", "q.drift.csv"
    )
    assert [path.name for path in Path().glob("q.*")] == ["q.drift.csv"]
    assert "drifted" not in cli("predict", trained.path, *TABLES, "--out", "q.csv", "--set", "eval.drift=off").ok().err
    Path("mine.drift.csv").write_text("mine")
    cli("predict", trained.path, *TABLES, "--out", "mine.csv").refused("holds something else")


@pytest.mark.parametrize("has_its_nodes", [True, False])
def test_a_broken_feed_is_found_in_the_new_rows_and_a_sound_one_is_not(cli, trained, has_its_nodes):
    shutil.copytree(trained.path, "run", ignore=None if has_its_nodes else shutil.ignore_patterns("shards", "seen.*"))
    edges, nodes = accounts(0)
    new = accounts(1, count=100)[1].assign(id=[f"new{number}" for number in range(100)], label=None)
    strict = ("predict", "run", *TABLES, "--out", "p.csv", "--overwrite", "--set", "eval.drift=error")
    save(edges, pd.concat([nodes, new]))
    cli(*strict).ok()
    save(edges, pd.concat([nodes, new.assign(balance=100 * new["balance"])]))
    cli(*strict).refused("balance has drifted among the new nodes")


def test_drift_is_found_among_the_nodes_asked_for_on_every_call(cli, trained):
    edges, nodes = accounts(0)
    save(edges, nodes.assign(age=nodes["age"].where(nodes.index >= 60)))
    cli("partition", "--like", trained.path, *TABLES, "--parts", 1, "--out", "shards").ok()
    strict = {"eval.drift": "error"}
    trained.predict("shards", only=nodes["id"][60:120], settings=strict)
    with pytest.raises(BadInput, match="differs from the run's in age"):
        trained.predict("shards", only=nodes["id"][:60], settings=strict)


@pytest.mark.parametrize("options", [{}, {"edge_type": "relation"}], ids=["plain", "typed"])
def test_edge_weights_that_were_lost_are_drift_even_for_a_profile_without_them(options):
    edges, nodes = accounts(0, count=600)
    edges = edges.assign(amount=np.random.default_rng(0).lognormal(size=len(edges)), relation="pays")
    tables = bronx_gnn.Tables(edges, nodes, label="label", edge_weight="amount", **options)
    bronx_gnn.fit(tables, out="run", settings=SETTINGS | {"train.epochs": 1}, experiment=None)
    profile = json.loads(Path("run/profile.json").read_text())
    older = profile | {"columns": {name: each for name, each in profile["columns"].items() if "weight" not in name}}
    for stored_profile in (profile, older):
        Path("run/profile.json").write_text(json.dumps(stored_profile))
        run = bronx_gnn.Run("run")
        run.predict(bronx_gnn.Tables(edges[1:], nodes), settings={"eval.drift": "error"})
        with pytest.raises(BadInput, match="edge weight"):
            run.predict(bronx_gnn.Tables(edges.assign(amount=1.0), nodes), settings={"eval.drift": "error"})


def test_twenty_fresh_draws_give_at_most_one_warning(trained, capsys):
    for seed in range(1, 21):
        trained.predict(bronx_gnn.Tables(*accounts(seed, count=100 * seed + 100)))
    assert capsys.readouterr().err.count("has drifted") <= 1


def test_a_released_run_takes_its_profile_from_its_shards(capsys):
    run = shutil.copytree(stored.HERE / "0.1.0/edge-weights", Path("run"))
    edges, nodes, words = stored.graph("columns and words")._inputs.values()
    bronx_gnn.Run(run).predict(bronx_gnn.Tables(edges, nodes.assign(colour="mauve"), features=words))
    assert "colour has drifted" in capsys.readouterr().err


def test_late_labels_are_scored_and_can_calibrate_a_copy_of_the_run(cli, trained):
    edges, nodes = accounts(2, count=6000)
    edges, nodes = "b" + edges, nodes.assign(id="b" + nodes["id"])  # Not the nodes that the run has learned from.
    save(edges, nodes.drop(columns="label"))
    # Fraud has become commoner than the model has learned.
    late = (
        nodes[["label", "id"]]
        .assign(label=nodes["label"].where(nodes.index % 5 > 0, "FRAUD"))
        .sample(4000, random_state=0)
    )
    pd.concat([late, pd.DataFrame({"id": ["gone"], "label": ["legit"]})]).to_csv("late.csv", index=False, sep=";")
    options = ("--labels", "late.csv", "--no-tracking")
    said = cli("eval", trained.path, *TABLES, *options, "--out", "again", "--recalibrate").ok().err
    assert "1 are not in the graph" in said

    def on_late(run):
        rows = bronx_gnn.Run(run).predict(bronx_gnn.Tables("edges.csv", "nodes.csv")).loc[late.index]
        covered = [label.lower() in each for label, each in zip(late["label"], rows["prediction_set"], strict=True)]
        return sk.log_loss(late["label"] != "legit", rows["positive_probability"].astype(float)), np.mean(covered)

    nll, coverage = on_late(trained.path)
    assert (metrics_of("again")["test/nll"], metrics_of("again")["test/coverage"]) == pytest.approx(
        (nll, coverage), rel=1e-4
    )
    assert Path("again/report/thresholds.csv").exists()
    better, restored = on_late("again")
    assert better < nll
    assert coverage < 0.85
    assert restored == pytest.approx(0.9, abs=0.03)
    cli("eval", trained.path, *TABLES, *options, "--out", "again").refused("not empty")
    late.assign(id="x" + late["id"]).to_csv("late.csv", index=False)
    cli("eval", trained.path, *TABLES, *options, "--out", "other").refused("4,000 are not in the graph")


@pytest.mark.parametrize("wish", ["precision:0.1", "recall:0.8", "budget:0.05"])
def test_a_threshold_is_the_best_that_meets_the_wish_on_the_validation_nodes(trained, wish):
    rows = trained.predict(settings={"eval.threshold": wish}).query("split == 'val'")
    is_fraud = (rows["label"] == "fraud").to_numpy()
    found = is_fraud[np.argsort(-rows["positive_probability"].to_numpy())].cumsum()
    top = np.arange(1, len(rows) + 1)
    best = {
        "precision:0.1": top[found / top >= 0.1].max(),
        "recall:0.8": top[found / is_fraud.sum() >= 0.8].min(),
        "budget:0.05": int(0.05 * len(rows)),
    }
    assert rows["flagged"].sum() == best[wish]


def test_the_report_of_a_rare_class_agrees_with_scikit_learn_and_its_coverage_is_said(cli, trained):
    test = trained.predict().query("split == 'test'")
    is_fraud, scores = test["label"] == "fraud", test["positive_probability"]
    report = Path(trained.path, "report")
    confusion = pd.read_csv(report / "confusion.csv", index_col="class").to_numpy()
    assert confusion.tolist() == sk.confusion_matrix(test["label"], test["prediction"]).tolist()
    row = pd.read_csv(report / "thresholds.csv", index_col="threshold").loc[0.1]
    expected = sk.precision_recall_fscore_support(is_fraud, scores >= 0.1, average="binary")[:2]
    assert (row["precision"], row["recall"]) == pytest.approx(expected)
    at_k = pd.read_csv(report / "precision_at_k.csv", index_col="k")["precision"]
    assert at_k[20] == pytest.approx(is_fraud[scores.nlargest(20).index].mean())
    covered = np.mean(["fraud" in each for each in test["prediction_set"][is_fraud]])
    assert covered > 0.75  # Of some 28 frauds.
    marginal = trained.predict(settings={"eval.conformal": "marginal"}).query("split == 'test'")
    covered = np.mean(["fraud" in each for each in marginal["prediction_set"][is_fraud]])
    outcome = cli(
        "eval", trained.path, "--json", "--set", "eval.threshold=0.1", "--set", "eval.conformal=marginal"
    ).ok()
    assert f"{covered:.2f} of 'fraud'" in outcome.err
    assert json.loads(outcome.out)["test/recall"] == pytest.approx(expected[1])
    cli("eval", stored.HERE / "0.1.0/regression", "--set", "eval.threshold=0.1").refused("one class against the rest")
    cli("eval", trained.path, "--set", "eval.threshold=budget:200").refused("a share above 0")
