"""Links: what they learn, that no edge is evidence for itself, and every way of asking for them."""

import json
import re
import shlex
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import roc_auc_score

import bronx_gnn
from bronx_gnn.api.serving import ServedRun
from bronx_gnn.errors import BadInput
from bronx_gnn.links.pasts import Pasts
from bronx_gnn.tracking import store
from bronx_gnn.tracking.example import example_request
from tests.runs import assert_same_state, predictions_of, runs_in

SHORT = {"train.epochs": 30}
ENDS = ["source", "destination"]
NODES = 300


def clubs(seed=0):
    """People on a ring, whose friends live near them and whose features say roughly where."""
    rng = np.random.default_rng(seed)
    first = rng.integers(NODES, size=1500)
    ends = np.sort(np.stack([first, (first + rng.integers(1, 12, size=1500)) % NODES], axis=1), axis=1)
    edges = pd.DataFrame(ends, columns=ENDS).drop_duplicates(ignore_index=True).map("p{}".format)
    angles = 2 * np.pi * np.arange(NODES) / NODES + rng.normal(0, 0.3, NODES)
    return edges, pd.DataFrame({"id": [f"p{at}" for at in range(NODES)], "x": np.cos(angles), "y": np.sin(angles)})


def visits(rows=3000):
    """Users who mostly go back to one of their own three pages."""
    rng = np.random.default_rng(0)
    users = rng.integers(60, size=rows)
    pages = np.where(
        rng.random(rows) < 0.85,
        rng.integers(40, size=(60, 3))[users, rng.integers(3, size=rows)],
        rng.integers(40, size=rows),
    )
    return pd.DataFrame({"user": users, "page": 100 + pages, "time": np.arange(rows) // 2})


def fit(graph, out="run", settings=None, **options):
    return bronx_gnn.fit(graph, out=out, settings=SHORT | (settings or {}), **{"experiment": None} | options)


def records(frame):
    return json.loads(frame.to_json(orient="records", double_precision=15))


@pytest.fixture(scope="module")
def static(tmp_path_factory):
    torch.set_num_threads(1)
    folder = tmp_path_factory.mktemp("links")
    for name, table in zip(("edges", "nodes"), clubs(), strict=True):
        table.to_csv(folder / f"{name}.csv", index=False)
    return fit(bronx_gnn.Tables(folder / "edges.csv", folder / "nodes.csv", links="all"), folder / "run")


@pytest.fixture(scope="module")
def timed(tmp_path_factory):
    torch.set_num_threads(1)
    folder = tmp_path_factory.mktemp("visits")
    visits().to_csv(folder / "visits.csv", index=False)
    return fit(bronx_gnn.Tables(folder / "visits.csv", links="all", edge_time="time"), folder / "run")


def test_held_out_links_stand_beside_as_many_non_edges_and_the_metrics_are_of_those(static):
    rows = predictions_of(static.path)
    edges = {frozenset(pair) for pair in clubs()[0].to_numpy()}
    is_edge = pd.Series([frozenset(pair) in edges for pair in rows[ENDS].to_numpy()])
    held_out = rows["split"] != "train"
    assert rows["label"][held_out].equals(is_edge[held_out])
    shares = rows[rows["label"]]["split"].value_counts(normalize=True)
    assert shares[["train", "val", "test"]].tolist() == pytest.approx([0.85, 0.05, 0.1], abs=0.025)
    test = rows[rows["split"] == "test"]
    links, others = (test["positive_probability"][test["label"] == label].to_numpy() for label in (True, False))
    assert len(links) == len(others)
    assert static.metrics["test/auroc"] > 0.95
    assert static.metrics["test/hits_at_100"] == pytest.approx(np.mean(links > np.sort(others)[-100]))
    assert static.metrics["test/mrr"] == pytest.approx(np.mean(1 / (1 + (others > links[:, None]).sum(1))), abs=0.01)
    assert test["positive_probability"].mean() == pytest.approx(0.5, abs=0.05)


@pytest.mark.parametrize("directed", [False, True])
def test_on_a_random_graph_nothing_can_be_learned_even_of_the_training_links(directed):
    rng = np.random.default_rng(0)
    ends = rng.integers(1500, size=(2, 4000))
    graph = bronx_gnn.Arrays(np.hstack([ends, ends[::-1, :2000]]), rng.normal(size=(1500, 8)), directed=directed)
    rows = predictions_of(fit(graph, settings={"tables.links": "all"}).path)
    for split, most in (("train", 0.58), ("test", 0.55)):
        own = rows[rows["split"] == split]
        assert 0.45 < roc_auc_score(own["label"], own["positive_probability"]) < most


def test_a_pair_scores_the_same_with_and_without_its_own_edge_either_way_round_and_whatever_else_is_asked(static):
    edges, nodes = clubs()
    pairs = pd.concat([edges[:6], pd.DataFrame([["p1", "p150"]], columns=ENDS)], ignore_index=True)
    found = static.predict(examples=pairs)
    assert found[ENDS].equals(pairs)
    assert found["positive_probability"].iloc[-1] < 0.1 < 0.5 < found["positive_probability"][:6].mean()
    turned = static.predict(examples=pairs.set_axis(ENDS[::-1], axis=1)[ENDS])
    assert turned["positive_probability"].to_numpy() == pytest.approx(found["positive_probability"], abs=1e-5)
    for at in range(3):
        without = bronx_gnn.Tables(edges.drop(at).sample(frac=1, random_state=0), nodes[::-1])
        alone = static.predict(without, examples=pairs[at : at + 1])["positive_probability"]
        assert alone.item() == pytest.approx(found["positive_probability"][at], abs=1e-5)


def test_no_test_link_changes_the_weights():
    edges, nodes = clubs()
    edges["part"] = np.resize(["train"] * 7 + ["val", "test", "test"], len(edges))
    more = pd.concat([edges, pd.DataFrame({"source": "p0", "destination": ["p90", "p91"], "part": "test"})])
    for out, own in (("few", edges), ("more", more)):
        fit(bronx_gnn.Tables(own, nodes, links="all", split="part"), out, {"train.epochs": 3})
    assert_same_state("more", "few")


def test_one_answer_on_three_workers_and_nearly_that_with_sampled_halos(static):
    graph = bronx_gnn.Tables(*clubs(), links="all")
    three = fit(graph, "three", {"partition.parts": 4}, workers=3)
    assert predictions_of("three")[ENDS].equals(predictions_of(static.path)[ENDS])
    found, expected = (predictions_of(each)["positive_probability"].to_numpy() for each in ("three", static.path))
    assert found == pytest.approx(expected, abs=2e-3)
    sampled = fit(graph, "sampled", {"partition.parts": 8, "halo.mode": "sampled"})
    assert sampled.metrics["test/auroc"] == pytest.approx(three.metrics["test/auroc"], abs=0.02)


def test_the_top_partners_are_new_and_those_that_scoring_all_pairs_gives(static, cli):
    cli("predict", static.path, "--top=5", "--out=top.csv").ok()
    cli("predict", static.path, "--top=5", "--out=top.csv", "--overwrite").ok()
    top = pd.read_csv("top.csv")
    assert list(top) == [*ENDS, "rank", "positive_probability"]
    assert top["rank"].tolist() == [1, 2, 3, 4, 5] * NODES
    edges, nodes = clubs()
    known = {frozenset(pair) for pair in edges.to_numpy()}
    sources = ["p3", "p77", "p200"]
    pairs = pd.DataFrame([(u, v) for u in sources for v in nodes["id"] if u != v and {u, v} not in known], columns=ENDS)
    best = static.predict(examples=pairs).sort_values(["source", "positive_probability"], ascending=False)
    best = best.groupby("source").head(5).merge(top, on=ENDS, how="left")
    assert best["rank"].tolist() == [1, 2, 3, 4, 5] * 3
    assert best["positive_probability_x"].to_numpy() == pytest.approx(best["positive_probability_y"], abs=1e-5)
    assert not any({u, v} in known or u == v for u, v in top[ENDS].to_numpy())

    Path("few.csv").write_text("id\np77\n")
    cli("predict", static.path, "--top=5", "--only=few.csv", "--out=one.csv").ok()
    assert pd.read_csv("one.csv")["destination"].tolist() == top[top["source"] == "p77"]["destination"].tolist()


def test_an_explanations_effect_is_what_deleting_that_edge_does(static, cli):
    edges, nodes = clubs()
    pair = pd.DataFrame([["p10", "p24"]], columns=ENDS)
    pair.to_csv("pair.csv", index=False)
    said = cli("explain", static.path, "--examples=pair.csv", "--node=p10", "--out=why").ok().out.splitlines()
    assert "link from p10 to p24" in said[0]
    assert said[1].endswith(pd.read_csv("why/features.csv")["column"][0])
    source, destination, effect, _ = pd.read_csv("why/edges.csv").iloc[0]
    kept = edges[~edges.isin([source, destination]).all(axis=1)]
    before, after = (static.predict(bronx_gnn.Tables(own, nodes), examples=pair) for own in (edges, kept))
    assert abs(effect) > 1e-3
    assert effect == pytest.approx((before["positive_probability"] - after["positive_probability"]).item(), abs=1e-5)
    assert "shared neighbours" in pd.read_csv("why/features.csv")["column"].tolist()


def test_links_are_logged_and_served_with_examples_or_a_top(static, cli):
    cli("sync", static.path).ok()
    client, [logged] = runs_in("sqlite:///mlflow.db")
    assert logged.data.metrics["test/mrr"] == static.metrics["test/mrr"]
    model = store.mlflow().pyfunc.load_model(
        client.get_logged_model(logged.outputs.model_outputs[0].model_id).artifact_location
    )
    edges, nodes = clubs()
    request = {"nodes": records(nodes), "edges": records(edges)}
    found = model.predict(request | {"examples": records(edges[:3])})
    expected = static.predict(examples=edges[:3])
    assert found["positive_probability"].to_numpy() == pytest.approx(expected["positive_probability"], abs=1e-5)
    found = model.predict(request | {"top": 2, "only": ["p5"]})
    assert found["destination"].tolist() == static.predict(top=2, only=["p5"])["destination"].tolist()


@pytest.mark.parametrize("which", ["static", "timed"])
def test_a_served_model_answers_its_own_example_and_refuses_a_bad_top(which, request):
    served = ServedRun(request.getfixturevalue(which).path)
    example = example_request(served._schema, served._settings)
    assert len(served.predict(example)) == 1
    example.pop("examples")
    assert served.predict(example | {"top": 3})["rank"].le(3).all()
    for top in (0, "ten", 10**6, True):
        with pytest.raises(store.mlflow().MlflowException, match="whole number"):
            served.predict(example | {"top": top})


def test_one_relation_of_two_kinds_is_predicted_through_the_others():
    rng = np.random.default_rng(0)
    users = rng.integers(200, size=1500)
    buys = pd.DataFrame({"user": users, "item": users % 10 + 10 * rng.integers(12, size=1500)})
    about = pd.DataFrame({"item": np.arange(120), "topic": np.arange(120) % 10})
    graph = bronx_gnn.Tables({("user", "buys", "item"): buys, ("item", "about", "topic"): about}, links="buys")
    run = fit(graph)
    assert run.metrics["test/auroc"] > 0.9
    top = run.predict(graph, top=2)
    assert (set(top["source_type"]), set(top["destination_type"])) == ({"user"}, {"item"})
    assert np.mean(top["source"] % 10 == top["destination"] % 10) > 0.9
    both = fit(bronx_gnn.Tables(graph._inputs["edges"], links="all"), "both")
    assert set(both.predict(bronx_gnn.Tables(graph._inputs["edges"]), top=1)["destination_type"]) == {"item", "topic"}


@given(st.integers(0, 1000))
def test_a_pairs_past_is_its_strictly_earlier_rows_and_negatives_are_drawn_as_often_as_is_said(seed):
    rng = np.random.default_rng(seed)
    sources, destinations, times = rng.integers([[5], [5], [12]], size=(3, 40))
    pasts = Pasts(sources, destinations, times.astype(float), np.arange(5))
    u, v, t = rng.integers([[6], [6], [14]], size=(3, 20))
    found = pasts.columns(u, v, t.astype(float))
    for at in range(20):
        own = times[(sources == u[at]) & (destinations == v[at]) & (times < t[at])]
        assert np.expm1(found["between them: rows"][at]) == pytest.approx(len(own), abs=1e-4)
        age = t[at] - own.max() if len(own) else np.nan
        assert np.expm1(found["between them: age of the last"][at]) == pytest.approx(age, abs=1e-4, nan_ok=True)
        since = np.sum((sources == u[at]) & (times < t[at]) & (times > own.max())) if len(own) else np.nan
        column = found["between them: the source's other rows since"]
        assert np.expm1(column[at]) == pytest.approx(since, abs=1e-4, nan_ok=True)
    drawn = pasts.likely_destinations(np.full(4000, u[0]), np.full(4000, t[0]), rng.integers(2**60, size=(4000, 3)))
    said = pasts.times_drawn(np.full(5, u[0]), np.arange(5), np.full(5, t[0]))
    assert np.bincount(drawn[drawn >= 0], minlength=5) / 4000 == pytest.approx(said, abs=0.06)


@given(st.integers(0, 1000))
def test_a_walk_in_time_has_the_chance_that_powers_of_the_earlier_rows_matrix_give(seed):
    rng = np.random.default_rng(seed)
    sources, destinations, times = rng.integers([[9], [9], [12]], size=(3, 30))
    pasts = Pasts(sources, destinations, times.astype(float), np.arange(10))
    u, v, t = np.sort(rng.integers(10, size=40)), rng.integers(10, size=40), rng.choice([0, 5, 14], 40)
    found = pasts.columns(u, v, t.astype(float))
    for at in range(40):
        rows = np.zeros((10, 10))
        np.add.at(rows, (sources[times < t[at]], destinations[times < t[at]]), 1)
        rows += rows.T
        hop = rows / rows.sum(1, keepdims=True).clip(1)
        reached = {2: hop[u[at]], 3: hop[u[at]] @ hop * (np.arange(10) != u[at])}
        for hops, chances in reached.items():
            logged = found[f"chance of a walk of {hops} hops"][at]
            assert 1e-4 * np.expm1(logged) == pytest.approx(chances @ hop[v[at]], abs=1e-5)


def test_with_times_new_partners_are_found_through_those_who_have_had_the_same():
    rng = np.random.default_rng(0)
    readers = rng.integers(200, size=2500)
    books = 1000 + readers % 10 + 10 * rng.integers(30, size=2500)
    loans = pd.DataFrame({"reader": readers, "book": books}).drop_duplicates().reset_index(names="time")
    run = fit(bronx_gnn.Tables(loans, links="all", edge_time="time"))
    top = run.predict(bronx_gnn.Tables(loans), top=3).query("source < 1000")
    assert np.mean(top["source"] % 10 == top["destination"] % 10) > 0.9


def test_the_scoreboards_trees_learn_where_the_likely_pairs_are_drawn_hundreds_of_times_too_often():
    rng = np.random.default_rng(0)
    users = (100 * rng.random(6000) ** 3).astype(int)
    is_usual = rng.random(6000) < 0.95
    pages = np.where(is_usual, 5 * users + rng.integers(5, size=6000), (5000 * rng.random(6000) ** 2).astype(int))
    rows = pd.DataFrame({"user": users, "page": 1000 + pages, "time": np.arange(6000)})
    run = fit(bronx_gnn.Tables(rows, links="all", edge_time="time"), settings={"train.epochs": 1})
    # Where a twentieth of the links cannot be told from random pairs, and all others can, the NLL is 0.10.
    assert pd.read_csv(Path(run.path, "report/baselines.csv"), index_col="model")["nll"]["trees"] < 0.13


def test_two_kinds_of_node_are_not_read_as_one_and_the_advice_can_be_pasted(cli):
    rows = visits(600).set_axis(["Library Member", "page", "Seen On"], axis=1)
    rows.assign(**{"Seen On": pd.Timestamp("2025-01-01") + pd.to_timedelta(rows["Seen On"], "D")}).to_csv(
        "v.csv", index=False
    )
    said = cli("run", "--edges=v.csv", "--edge-columns=Library Member,page", "--links=all", "--dry-run")
    said.refused("two kinds of node")
    words = [*shlex.split(re.search("--edges .*(?=, or)", said.err)[0]), "--links=all", "--dry-run"]
    said = cli("run", *words).ok()
    assert "Library Member: 60 named by the edges" in said.err
    assert "timed by Seen On" in cli("run", *words, *shlex.split(re.search("--edge-time .*", said.err)[0])).ok().err


def test_with_times_the_mrr_is_among_all_destinations_and_probabilities_are_against_a_random_one(timed):
    rows = predictions_of(timed.path)
    test = rows[rows["split"] == "test"]
    assert test["positive_probability"].mean() == pytest.approx(0.5, abs=0.05)
    links = test[test["label"]][["user", "page", "time"]].reset_index(drop=True)
    everyone = links.reset_index().merge(pd.DataFrame({"other": 100 + np.arange(40)}), how="cross")
    asked = everyone[["user", "other", "time"]].rename(columns={"other": "page"})
    everyone["score"] = timed.predict(examples=asked)["positive_probability"]
    ranks = everyone.groupby("index")["score"].rank(ascending=False)[everyone["page"] == everyone["other"]]
    assert timed.metrics["test/mrr"] == pytest.approx((1 / ranks).mean(), abs=2e-3)
    assert timed.metrics["test/mrr"] > 0.45


def test_with_times_no_row_from_a_pairs_own_time_on_changes_its_score_nor_any_later_row_the_weights(timed):
    rows = visits()
    asked = rows[2000:2001]
    whole, before = (timed.predict(bronx_gnn.Tables(own), examples=asked) for own in (rows, rows[:2000]))
    assert whole["positive_probability"].item() == pytest.approx(before["positive_probability"].item(), abs=1e-6)
    changed = rows.assign(page=rows["page"].where(rows["time"] < 1300, rows["page"] + 500))
    for out, own in (("first", rows), ("second", changed)):
        fit(
            bronx_gnn.Tables(own, links="all", edge_time="time", val_from=1000, test_from=1300),
            out,
            {"train.epochs": 2},
        )
    assert_same_state("first", "second")


def test_with_times_the_top_partners_are_destinations_that_the_source_had_not_had_by_then(timed):
    top = timed.predict(top=3, as_of=500)
    earlier = visits().query("time < 500")
    assert top.merge(earlier, left_on=ENDS, right_on=["user", "page"]).empty
    assert set(top["source"]) == set(range(60))
    assert set(top["destination"]) <= set(earlier["page"])
    asked = top[ENDS].set_axis(["user", "page"], axis=1).assign(time=500)
    assert timed.predict(examples=asked)["positive_probability"].to_numpy() == pytest.approx(
        top["positive_probability"], abs=1e-5
    )


def test_a_named_graph_needs_no_tables_and_goes_through_shards_and_a_warm_start(cli):
    said = cli("partition", "generated", "--links=all", "--out=shards").ok().out
    assert [line.split()[0] for line in said.splitlines()] == ["pairs", "shards"]
    cli("train", "shards", "--out=run", "--no-tracking", "--set=train.epochs=3").ok()
    Path("pairs.csv").write_text("source,destination\n0,1\n5,9\n")
    cli("predict", "run", "--examples=pairs.csv", "--out=p.csv").ok()
    assert pd.read_csv("p.csv")[ENDS].to_numpy().tolist() == [[0, 1], [5, 9]]
    assert "test/mrr" in json.loads(cli("eval", "run", "--json").ok().out)
    cli("run", "generated", "--init-from=run", "--out=again", "--no-tracking", "--set=train.epochs=1").ok()


def test_what_makes_no_sense_is_refused(static, cli):
    edges, nodes = clubs()
    for options, message in (
        ({"links": "follows"}, "no relation"),
        ({"links": "all", "examples": edges}, "own examples"),
    ):
        with pytest.raises(BadInput, match=message):
            fit(bronx_gnn.Tables(edges, nodes, **options))
    with pytest.raises(BadInput, match="see itself"):
        fit(bronx_gnn.Tables(visits(), links="all", edge_time="time", observe="3"))
    with pytest.raises(BadInput, match="not a node that links start from"):
        static.predict(top=1, only=["nobody"])
    with pytest.raises(BadInput, match="needs two columns of ids"):
        static.predict(examples=edges.iloc[:, :1])
    of_labels = fit(
        bronx_gnn.Tables(edges, nodes.assign(far=nodes["x"] > 0), label="far"), settings={"train.epochs": 1}
    )
    cli("predict", of_labels.path, "--top=3", "--out=top.csv").refused("--links")
