"""`bronx explain`, on a generated graph with planted causes."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import bronx_gnn
from bronx_gnn.tasks import plots
from tests import shop
from tests.commands import contents


def planted(count=900):
    """A node is a fraud if it is joined to one that is marked. Nothing else says anything."""
    rng = np.random.default_rng(0)
    ids = np.array([f"${number}_x" for number in range(count)])
    marked = rng.random(count) < 0.05
    ends = rng.integers(count, size=(2, 3 * count))
    ends = np.unique(np.sort(ends[:, ends[0] != ends[1]], axis=0), axis=1)
    causes = np.bincount(ends.ravel(), marked[ends[::-1]].ravel(), count)
    nodes = pd.DataFrame({"id": ids, "marked": marked, "noise": rng.normal(size=count), "fraud": causes > 0})
    nodes["colour"] = rng.choice(["red", "blue"], count)
    return pd.DataFrame({"from": ids[ends[0]], "to": ids[ends[1]]}), nodes, ids[(causes == 1) & ~marked]


@pytest.mark.pictures
def test_planted_causes_come_first_and_matter_more_than_other_edges(cli):
    edges, nodes, with_one_cause = planted()
    settings = {"model.blocks": 1, "train.epochs": 80, "eval.samples": 4, "data.label_input": 0}
    run = bronx_gnn.fit(bronx_gnn.Tables(edges, nodes, label="fraud"), out="run", settings=settings, experiment=None)
    marked = set(nodes["id"][nodes["marked"]])
    rng = np.random.default_rng(0)

    def fraud_without(node, rows):
        predictions = run.predict(bronx_gnn.Tables(edges.drop(index=rows), nodes), only=[node])
        return predictions["positive_probability"].item()

    for number, node in enumerate(with_one_cause[:4]):
        assert "probability of True" in cli("explain", "run", "--node", node, "--out", f"why-{number}").ok().out
        first = pd.read_csv(f"why-{number}/edges.csv").iloc[0]
        assert first["destination"] == node
        assert first["source"] in marked
        assert first["effect"] > first["spread"] > 0
        columns = pd.read_csv(f"why-{number}/features.csv", index_col="column")
        assert columns.index[0] == "marked"
        assert columns["own_effect"]["marked"] == 0
        own = edges[(edges == node).any(axis=1)]
        is_cause = (own == first["source"]).any(axis=1)
        others = rng.permutation(own.index[~is_cause])[:1]
        assert fraud_without(node, own.index[is_cause]) < 0.5 < fraud_without(node, others)


@pytest.mark.parametrize("case", ["typed", "relations", "plain", "numbers"])
def test_an_effect_is_what_deleting_the_row_does_to_the_positive_class(cli, monkeypatch, case):
    edges, nodes = shop.spenders(400)
    settings = {"train.epochs": 30, "eval.samples": 2, "eval.tolerance": 1e-5, "data.label_input": 0.5}
    if case == "relations":  # A second relation joins some of the same nodes.
        edges["user", "likes", "item"] = edges[shop.BUYS][::2].assign(amount=1.0)
    if case == "plain":
        edges, nodes = edges[shop.BUYS], nodes["user"]
        edges = edges[edges["from"] >= 30]
    if case == "numbers":
        nodes["user"]["label"] = 100.0 * nodes["user"]["label"]
        settings["data.task"] = "regression"
    options = {"edge_features": []} if case == "plain" else {"edge_features": "amount"}
    run = shop.fit(edges, nodes, settings=settings | {"model.blocks": 2}, **options)
    column = "prediction" if case == "numbers" else "positive_probability"
    whole = run.predict()
    pictures = []
    monkeypatch.setattr(plots, "png", lambda figure: pictures.append(figure) or b"")
    for split in ("train", "test"):
        node = whole[30:].query("split == @split")[column].sort_values().index[10]  # One that is not predicted bad.
        said = cli("explain", "run", "--node", node, "--out", split).ok().out
        assert ("the prediction" if case == "numbers" else "probability of True") in said
        for row in pd.read_csv(f"{split}/edges.csv")[:3].to_dict("records"):
            key = ("user", row.get("relation"), "item")
            table = edges if case == "plain" else edges[key]
            is_reversed = row["source"] < 30 if case == "plain" else row["reversed"]
            user, item = (row["destination"], row["source"]) if is_reversed else (row["source"], row["destination"])
            rest = table[(table["from"] != user) | (table["to"] != item)]
            assert len(rest) == len(table) - 1
            without = run.predict(bronx_gnn.Tables(rest if case == "plain" else edges | {key: rest}, nodes))
            assert row["effect"] == pytest.approx(whole[column][node] - without[column][node], rel=0.01, abs=1e-4)
    texts = "\n".join(text.get_text() for text in pictures[-1].axes[0].texts)
    assert case == "plain" or (f"user\n{node}" in texts and "buys " in texts)


@pytest.mark.parametrize("kind", ["bronx", "gcn"])
@pytest.mark.pictures
def test_a_typed_node_is_explained_in_its_relations_and_no_table_of_the_users_is_replaced(cli, kind):
    shop.fit(*shop.shop(), settings={"model.kind": kind}, **shop.IN_TIME)
    cli("explain", "run", "--node", "user=3", "--out", "why").ok()
    assert set(pd.read_csv("why/edges.csv")["relation"]) <= {"buys", "uses", "pays"}
    assert {"user: score", "item: colour"} <= set(pd.read_csv("why/features.csv")["column"])
    assert Path("why/neighbourhood.png").read_bytes().startswith(b"\x89PNG")
    before = contents("why")
    cli("explain", "run", "--node", "3", "--out", "why").refused("--overwrite")
    cli("explain", "run", "--node", "d3", "--out", "why", "--overwrite").refused('"d3" is not a node')
    assert contents("why") == before
    Path("edges.csv").write_text("mine")
    cli("explain", "run", "--node", "3", "--out", ".", "--overwrite").refused("edges.csv exists")
