"""`--init-from`."""

import shutil

import numpy as np
import pytest

import bronx_gnn
from tests import shop
from tests.commands import UNTRACKED
from tests.graphs import small_graph
from tests.released import stored
from tests.runs import assert_same_state, network_alone
from tests.tables import FLAGS, frames, save

FROZEN = {"train.epochs": 1, "train.learning_rate": 1e-12, "train.edge_learning_rate": 0}


def two_weeks(count=600):
    """The second has more nodes, a class that sorts first, and a category that does."""
    edges, nodes = frames(small_graph(count, classes=4))
    colours = np.random.default_rng(0).choice(["red", "teal"], count)
    nodes = nodes.drop(columns="part").assign(colour=np.where(nodes["label"] == "c0", "amber", colours))
    old = nodes[nodes["label"] != "c0"]
    return (edges[edges.isin(set(old["id"])).all(axis=1)], old), (edges, nodes)


def fit(graph, out, settings, **options):
    return bronx_gnn.fit(graph, out=out, settings=settings, experiment=None, **options)


def log_odds(predictions, first, second):
    logs = np.log(np.stack(predictions["probabilities"]))
    return logs[:, first] - logs[:, second]


@pytest.mark.parametrize("blocks", [0, 2])
def test_before_any_learning_it_makes_of_new_categories_and_old_classes_what_the_earlier_run_did(blocks):
    first, second = two_weeks()
    settings = {"train.epochs": 10, "eval.samples": 1, "model.blocks": blocks, "data.label_input": 0}
    settings["model.likeness"] = not blocks
    earlier = fit(bronx_gnn.Tables(*first, label="label"), "earlier", settings)
    grown = fit(bronx_gnn.Tables(*second), "grown", FROZEN, init_from=earlier)
    assert grown.classes == ["c0", *earlier.classes]
    earlier, grown = map(network_alone, ("earlier", "grown"))
    before, after = earlier.predict(bronx_gnn.Tables(*second)), grown.predict()
    temperatures = [run.metrics["train/temperature"] for run in (earlier, grown)]
    np.testing.assert_allclose(
        temperatures[1] * log_odds(after, 1, 3), temperatures[0] * log_odds(before, 0, 2), atol=1e-3
    )
    # No node that the earlier run has learned from becomes a test node.
    was_known = before["label"].notna().to_numpy()
    assert after["split"][was_known].tolist() == before["split"][was_known].tolist()

    learned = fit(bronx_gnn.Tables(*second), "learned", {"train.epochs": 40}, init_from="earlier")
    assert (learned.predict().query("split == 'test' and label == 'c0'")["prediction"] == "c0").mean() > 0.8


def test_it_keeps_the_earlier_components_and_says_that_they_miss_new_categories(capfd):
    first, second = two_weeks(200)
    settings = {"train.epochs": 10, "eval.samples": 1, "model.components": 6}
    earlier = fit(bronx_gnn.Tables(*first, label="label"), "earlier", settings)
    fit(bronx_gnn.Tables(*first), "same", FROZEN, init_from=earlier)
    assert "add nothing" not in capfd.readouterr().err
    grown = fit(bronx_gnn.Tables(*second), "grown", FROZEN, init_from=earlier)
    assert "new categories add nothing" in capfd.readouterr().err
    earlier, grown = map(network_alone, ("earlier", "grown"))
    before = earlier.metrics["train/temperature"] * log_odds(earlier.predict(bronx_gnn.Tables(*second)), 0, 2)
    np.testing.assert_allclose(grown.metrics["train/temperature"] * log_odds(grown.predict(), 1, 3), before, atol=1e-3)


def test_a_warm_start_reaches_a_cold_ones_metric_in_a_third_of_the_epochs():
    edges, nodes = frames(small_graph(2000, classes=8))
    nodes = nodes.drop(columns="part")
    old = nodes[:1700]
    settings = {"train.epochs": 60, "eval.samples": 2, "eval.every": 2, "model.blocks": 0}
    fit(bronx_gnn.Tables(edges[edges.isin(set(old["id"])).all(axis=1)], old, label="label"), "earlier", settings)
    warm = fit(bronx_gnn.Tables(edges, nodes), "warm", {"train.epochs": 20}, init_from="earlier")
    cold = fit("warm/shards", "cold", settings)
    assert warm.metrics["val/nll"] <= cold.metrics["val/nll"] * 1.02


def test_it_resumes_without_the_earlier_run_and_refuses_another_shape(cli):
    first, second = two_weeks(200)
    save(*first)
    cli("run", *FLAGS, "--out", "earlier", *UNTRACKED).ok()
    save(*second)
    warm = ("run", *FLAGS[:4], "--init-from", "earlier", *UNTRACKED)
    assert "1 new class and 1 new category" in cli(*warm, "--out", "whole", "--set", "train.epochs=7").ok().err
    cli(*warm, "--out", "halves").ok()
    cli("train", "halves/shards", "--init-from", "earlier", "--out", "wide", "--set", "model.width=8").refused(
        "another shape"
    )
    cli(*warm, "--out", "raw", "--set", "data.scaling=none").refused("data.scaling=standard")
    shutil.rmtree("earlier")
    cli(*warm, "--out", "none").refused("does not exist")
    cli("train", "halves/shards", "--out", "halves", "--resume", "--no-tracking", "--set", "train.epochs=7").ok()
    assert_same_state("halves", "whole")


def test_typed_and_released_runs_can_be_started_from():
    edges, nodes = shop.shop()
    earlier = shop.fit(edges, nodes, "earlier", {"model.norm": "layer"})
    nodes["item"]["colour"] = "green"
    graph = bronx_gnn.Tables(edges, nodes)
    released = bronx_gnn.Run(stored.HERE / "0.1.0/edge-weights")
    for out, start, tables in (("typed", earlier, graph), ("released", released, stored.graph("columns and words"))):
        found = fit(tables, out, FROZEN, init_from=start).predict(embeddings=True)
        expected = start.predict(tables, embeddings=True)
        np.testing.assert_allclose(np.stack(found["embedding"]), np.stack(expected["embedding"]), atol=1e-4)
