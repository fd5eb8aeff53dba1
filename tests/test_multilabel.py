"""Several labels for each node, checked against scikit-learn."""

import json
import os

import numpy as np
import pandas as pd
import pytest
import scipy.optimize
import scipy.special
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics as sk

import bronx_gnn
from bronx_gnn.config.schema import Eval
from bronx_gnn.errors import BadInput
from bronx_gnn.graph.schema import LabelSchema
from bronx_gnn.tasks.calibration import Predictive, Scored
from bronx_gnn.tasks.multilabel import MultiLabel
from tests.commands import UNTRACKED
from tests.graphs import small_graph
from tests.runs import metrics_of
from tests.tables import FLAGS, frames, read, save, write

NAMES = ["art", "folk music", "war"]
MULTILABEL = {"data.task": "multilabel"}


def tagged(count):
    edges, nodes = frames(small_graph(count, features=3))
    noise = np.random.default_rng(0).normal(size=(count, 3))
    applies = nodes[["f0", "f1", "f2"]].to_numpy() + noise > [0, 0.5, 1]
    lists = [[name for name, yes in zip(NAMES, row, strict=True) if yes] for row in applies]
    return edges, nodes.drop(columns="part").assign(label=lists), applies


def test_metrics_are_scikit_learns_and_each_labels_sets_cover():
    edges, nodes, applies = tagged(3000)
    settings = MULTILABEL | {"train.epochs": 40, "eval.samples": 2, "model.blocks": 1}
    run = bronx_gnn.fit(bronx_gnn.Tables(edges, nodes, label="label"), out="run", settings=settings, experiment=None)
    predictions = run.predict()
    assert run.classes == NAMES
    assert list(map(list, predictions["label"])) == nodes["label"].tolist()
    test = (predictions["split"] == "test").to_numpy()
    actual = applies[test]
    probabilities = np.stack(predictions["probabilities"])[test].astype(float)
    predicted, sets = (
        np.array([np.isin(NAMES, each) for each in predictions[name]])[test]
        for name in ("prediction", "prediction_set")
    )
    expected = {
        "micro_f1": sk.f1_score(actual, predicted, average="micro"),
        "macro_f1": sk.f1_score(actual, predicted, average="macro"),
        "accuracy": sk.accuracy_score(actual, predicted),
        "nll": 3 * sk.log_loss(actual.ravel(), probabilities.ravel()),
        "brier": 3 * sk.brier_score_loss(actual.ravel(), probabilities.ravel()),
        "average_precision": sk.average_precision_score(actual, probabilities, average="micro"),
        "coverage": sets[actual].mean(),
        "set_size": sets.sum(1).mean(),
    }
    assert {name: run.metrics[f"test/{name}"] for name in expected} == pytest.approx(expected, abs=1e-5)
    coverage = pd.read_csv("run/report/classes.csv")["coverage"]
    assert coverage.tolist() == pytest.approx(((sets & actual).sum(0) / actual.sum(0)).tolist())
    assert coverage.between(0.78, 0.99).all()  # Each bound rests on 40 to 100 nodes.
    baselines = pd.read_csv("run/report/baselines.csv").set_index("model")["nll"]
    assert baselines["this model"] < 0.8 * baselines["constant"]


@given(st.integers(0, 1000), st.sampled_from([0.1, 1.0, 6.0]), st.sampled_from([0, 3, 300]))
def test_each_labels_line_is_the_best_under_its_prior(seed, sureness, nodes):
    rng = np.random.default_rng(seed)
    truth = rng.normal(-1, 2, (nodes, 2))
    labels = rng.random(truth.shape) < scipy.special.expit(truth)
    claimed = (sureness * truth + [0, 2]).clip(-15, 15)
    moments = torch.from_numpy(claimed).sigmoid()
    scored = Scored(Predictive(moments, moments[:, 0], moments[:, 0]), torch.from_numpy(labels).float(), moments[:, 0])
    found = MultiLabel(LabelSchema(classes=["a", "b"]), Eval()).calibrate(scored)
    for label in range(2):

        def cost(line, x=claimed[:, label], y=labels[:, label]):
            log_odds = line[0] * x + line[1]
            return np.sum(np.logaddexp(0, log_odds) - y * log_odds) + np.sum(np.square(line - [1, 0])) / 2

        best = scipy.optimize.minimize(cost, [1, 0]).x
        assert [found.slopes[label], found.intercepts[label]] == pytest.approx(best, abs=1e-3)


@pytest.mark.parametrize(
    ("cells", "classes"),
    [
        (["art|folk music", "War", "", "war |art", "war"], NAMES),
        (["art; folk music", "war", "", "war;art;", "war"], NAMES),
        (["art, folk music", "war", "", "war,art", "war"], NAMES),
        (["['art', 'folk music']", "['war']", "", "['war' 'art']", '["war"]'], NAMES),
        (['{art,"folk music"}', "{war}", "", "{war,art}", "{war}"], NAMES),
        (["[0 5]", "[12]", "", "[12  0]", "[12.]"], [0, 5, 12]),
        (["[0, 5]", "[12]", "", "[12, 0]", "[12]"], [0, 5, 12]),
    ],
)
def test_lists_are_read_however_they_were_printed(cells, classes):
    write(pd.DataFrame({"id": list("abcde"), "x": [0.5] * 5, "label": cells}).to_csv(index=False), "from,to\na,b\n")
    graph = read(data_task="multilabel")
    assert graph.classes == classes
    assert graph.labels.tolist() == [[1, 1, 0], [0, 0, 1], [-1, -1, -1], [1, 0, 1], [0, 0, 1]]


def test_columns_of_zeros_and_ones_are_labels_and_never_features():
    write("id,b,x,a\nu,1,0.5,false\nv,,0.7,\nw,0,0.1,no\n", "from,to\nu,v\n")
    graph = read(data_task="multilabel", label="b,a")
    assert (graph.classes, graph.labels.tolist()) == (["a", "b"], [[0, 1], [-1, -1], [0, 0]])
    assert [raw.column.name for raw in graph.columns] == ["x"]
    with pytest.raises(BadInput, match=r"data\.task=multilabel"):
        read(label="b,a")
    for cell, problem in (("", "is blank"), ("2", "is neither 0 nor 1")):
        write(f"id,b,x,a\nu,1,0.5,1\nv,1,0.7,{cell}\n", "from,to\nu,v\n")
        with pytest.raises(BadInput, match=f'line 3: "{cell}" in a {problem}'):
            read(data_task="multilabel", label="a,b")


def test_a_matrix_trains_and_a_graph_without_labels_is_scored():
    graph = small_graph(features=3)
    labels = np.where(np.arange(200)[:, None] < 150, graph.features > 0, np.nan)
    edges = np.stack(graph.incoming.nonzero())
    settings = MULTILABEL | {"train.epochs": 3}
    run = bronx_gnn.fit(bronx_gnn.Arrays(edges, graph.features, labels), settings=settings, experiment=None)
    known = run.predict()
    assert [each.tolist() for each in known["label"][:150]] == [np.flatnonzero(row).tolist() for row in labels[:150]]
    assert known["label"][150:].isna().all()
    found = run.predict(bronx_gnn.Arrays(edges, graph.features))
    np.testing.assert_allclose(np.stack(found["probabilities"]), np.stack(known["probabilities"]), atol=1e-6)


def test_one_worker_and_two_agree_and_a_csv_has_the_lists(cli):
    edges, nodes, _ = tagged(200)
    save(edges, nodes)
    cli("partition", *FLAGS, "--set", "data.task=multilabel", "--parts", 2, "--out", "shards").ok()
    train = ("train", "shards", *UNTRACKED, "--set", "data.label_input=0.5", "--set", "train.monitor=micro_f1")
    cli(*train, "--out", "one").ok()
    environment = dict(os.environ)
    cli(*train, "--out", "two", "--workers", 2).ok()
    assert os.environ == environment  # What the workers needed would change the caller's later programs.
    assert metrics_of("two") == pytest.approx(metrics_of("one"), rel=1e-3, abs=1e-5)
    cli("predict", "one", "--out", "p.csv").ok()
    written = pd.read_csv("p.csv").set_index("node_id")["label"].map(json.loads)
    assert written[nodes["id"]].tolist() == nodes["label"].tolist()


def test_a_node_is_in_the_group_of_each_of_its_labels_or_else_in_one_of_its_own():
    task = MultiLabel(LabelSchema(classes=["a", "b", "c"]), Eval())
    groups = task.groups(torch.tensor([[1.0, 0, 1], [0, 1, 0], [0, 0, 0]]))
    assert groups.tolist() == [[1, 0, 1, 0], [0, 1, 0, 0], [0, 0, 0, 1]]
