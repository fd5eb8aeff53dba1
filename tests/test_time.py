"""Each example is predicted from its own past, and from nothing else."""

import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import bronx_gnn
from bronx_gnn import BadInput, Tables
from bronx_gnn.api.serving import ServedRun
from bronx_gnn.graph.features import SUMMARIES, Group
from bronx_gnn.partition.read.shards import Shards
from bronx_gnn.partition.read.whole import read_sections
from bronx_gnn.runs import checkpoint
from tests.events import BUYS, CUT_OFFS, PAYS, SHORT, day, events, fit
from tests.runs import assert_same_state, predictions_of

WAYS = ("examples", "edges", "nodes")
NO_DRIFT = {"eval.drift": "off"}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("timed")
    return {way: fit(events().tables(way), folder / way, {"model.trees": True}) for way in WAYS}


def rewritten(data, since, seed, keeping=None):
    """Change, remove and add rows from a time on, in every table. `keeping` is the index of a payment that stays."""
    rng = np.random.default_rng(seed)
    other = events(seed=seed + 1)
    late = data.users["joined"] >= since
    users = data.users.assign(score=data.users["score"].mask(late, 9.0), is_bad=data.users["is_bad"] ^ late)
    tables = {
        "users": pd.concat([users, other.users[:5].assign(id=range(900, 905), joined=since + pd.Timedelta(days=1))])
    }
    for name, time in (("buys", "at"), ("pays", "at"), ("examples", "when")):
        own, more = getattr(data, name), getattr(other, name)
        stays = (own[time] < since) | (own.index == (keeping if name == "pays" else None))
        changed = own[~stays].sample(frac=0.5, random_state=rng)
        for column in {"amount", "refunded", "leaves"} & set(own):
            changed[column] = ~changed[column] if own[column].dtype == bool else changed[column] * 50
        tables[name] = pd.concat([own[stays], changed, more[more[time] >= since], more[:9].assign(**{time: since})])
    tables["buys"] = pd.concat(
        [tables["buys"], other.buys[:3].assign(to=range(3), at=since, channel="kiosk", **{"from": 0})]
    )
    return data._replace(**tables)


@settings(max_examples=6)
@given(way=st.sampled_from(WAYS), cut=st.integers(20, 125), seed=st.integers(0, 99))
def test_no_row_at_or_after_an_examples_time_changes_its_prediction(runs, way, cut, seed):
    since = day(cut)
    changed = rewritten(events(), since, seed)
    before, after = (
        runs[way].predict(data.tables(way), settings=NO_DRIFT, as_of="own") for data in (events(), changed)
    )
    # Rows of that very time are changed too, so a payment of then is compared by the next test.
    before, after = (each[each["as_of"].dt.tz_localize(None) <= since] for each in (before, after))
    if way == "edges":
        before, after = (each[each["at"] < since] for each in (before, after))
    rows = slice(len(before))  # The rows that stayed come first.
    if way == "examples":
        after = runs[way].predict(changed.tables(), settings=NO_DRIFT, examples=events().examples.loc[before.index])
    assert len(before) > 3
    np.testing.assert_allclose(after["positive_probability"][rows], before["positive_probability"], atol=1e-5)


def test_a_labelled_edge_sees_neither_its_own_outcome_nor_the_other_rows_of_its_time(runs):
    data = events()
    [row] = data.pays.index[data.pays["at"] == day(70)][:1]
    own = data.pays.loc[row]
    twin = pd.DataFrame([own]).assign(amount=777.0)
    changed = rewritten(data, day(70), 0, keeping=row)
    pays = changed.pays.assign(refunded=changed.pays["refunded"] ^ (changed.pays["at"] == day(70)))
    changed = changed._replace(users=data.users, pays=pd.concat([pays, twin]))
    found = [runs["edges"].predict(each.tables("edges"), settings=NO_DRIFT) for each in (data, changed)]
    before, after = (
        each[(each[["from", "to", "at"]] == own[["from", "to", "at"]]).all(axis=1)].iloc[0] for each in found
    )
    assert after["label"] != before["label"]
    assert after["positive_probability"] == pytest.approx(before["positive_probability"], abs=1e-5)


@pytest.mark.parametrize("way", WAYS)
def test_an_earlier_row_does_change_a_prediction(runs, way):
    data = events()
    changed = data._replace(buys=data.buys.assign(amount=data.buys["amount"] * 3))
    before, after = (runs[way].predict(each.tables(way), settings=NO_DRIFT, as_of="own") for each in (data, changed))
    assert (after["positive_probability"] - before["positive_probability"]).abs().median() > 1e-4


@pytest.mark.parametrize("way", WAYS)
def test_rows_from_the_validation_period_on_change_neither_the_schema_nor_any_weight(way):
    every_step = {"eval.every": 1000, "partition.parts": 2}  # So that validation chooses nothing.
    for out, data in {"a": events(), "b": rewritten(events(), pd.Timestamp(CUT_OFFS["val_from"]), 3)}.items():
        fit(data.tables(way), out, every_step | {"model.trees": True})
    first, second = (json.loads(Path(out, "run.json").read_text())["graph_schema"] for out in "ab")
    assert first == second
    assert_same_state("a", "b")
    first, second = (checkpoint.load(Path(out, "trees.safetensors")).tensors for out in "ab")
    assert len(first["averaged"])
    assert all(first[name].equal(second[name]) for name in first)


@pytest.mark.parametrize(
    ("task", "labels", "classes"),
    [
        ("classification", ["a", "b", "late"], ["a", "b"]),
        ("multilabel", [["a"], ["b"], ["a", "late"]], ["a", "b"]),
        ("multilabel", [[1, 0, 0], [0, 0, 1], [1, 1, 0]], [0, 2]),
    ],
)
def test_a_class_that_comes_only_later_is_not_among_the_runs(task, labels, classes, capsys):
    data = events()
    is_late = (data.examples["when"] >= CUT_OFFS["val_from"]) & (data.examples.index % 9 == 0)
    chosen = [labels[at] for at in np.where(is_late, 2, data.examples["leaves"])]
    run = fit(data._replace(examples=data.examples.assign(leaves=chosen)).tables(), settings={"data.task": task})
    assert run.classes == classes
    assert "the run does not" in capsys.readouterr().err


@pytest.mark.parametrize("table", ["users", "items", "examples"])
def test_a_column_that_was_filled_in_with_a_later_date_changes_no_prediction(table, capsys):
    data = events()
    data = data._replace(items=pd.DataFrame({"id": range(30), "price": np.arange(30) % 7 + 0.5}))
    rows = getattr(data, table)
    is_closed = rows.index % 2 == 0
    rows = rows.assign(closed=pd.Series(day(200), rows.index).where(is_closed))
    told = rows.assign(reason=np.where(is_closed, np.where(rows.index % 4, "sold", "moved"), None), is_open=~is_closed)
    for out, own in {"without": rows, "with": told}.items():
        fit(data._replace(**{table: own}).tables(), out)
    assert "(filled in with closed, which is later): reason, is_open" in capsys.readouterr().err
    pd.testing.assert_frame_equal(predictions_of("with"), predictions_of("without"))


@pytest.mark.parametrize(("own", "later"), [("dates", "numbers"), ("numbers", "numbers"), ("numbers", "dates")])
def test_a_later_time_that_cannot_be_hidden_changes_no_prediction(own, later, capsys):
    def written(times, form):
        return times if form == "dates" else (times - pd.Timestamp(0)) / pd.Timedelta(seconds=1)

    data = events()
    left = written((data.examples["when"] + pd.Timedelta(days=20)).where(data.examples["leaves"]), later)
    for name, time in {"users": "joined", "buys": "at", "pays": "at", "examples": "when"}.items():
        rows = getattr(data, name)
        data = data._replace(**{name: rows.assign(**{time: written(rows[time], own)})})
    options = {name: str(written(pd.Timestamp(cut), own)) for name, cut in CUT_OFFS.items()} | {"edge_time": "at"}
    fit(data.tables(**options), "without")
    fit(data._replace(examples=data.examples.assign(left=left)).tables(**options), "with")
    assert re.search(r"\(a later time, .*\): left", capsys.readouterr().err)
    pd.testing.assert_frame_equal(predictions_of("with"), predictions_of("without"))


def test_the_passing_of_time_is_no_drift_and_amounts_in_cents_are(runs, capsys):
    data = events()
    runs["nodes"].predict(data.tables("nodes"), as_of="2030-01-01")
    assert not re.search(r"(age|rows|degree).* has drifted", capsys.readouterr().err)
    in_cents = data._replace(buys=data.buys.assign(amount=100 * data.buys["amount"]))
    runs["nodes"].predict(in_cents.tables("nodes"), as_of="own")
    assert "mean amount of the last 4 has drifted" in capsys.readouterr().err


@pytest.mark.parametrize("way", ["edges", "examples"])
def test_coin_flips_cannot_be_predicted_from_their_own_outcome(way):
    rng = np.random.default_rng(0)
    count = 16_000
    ends = rng.integers(300, size=(count, 2)) + np.array([0, 300])
    ratings = pd.DataFrame(
        {"source": ends[:, 0], "target": ends[:, 1], "time": np.arange(count), "flip": rng.random(count) < 0.5}
    )
    asking = {"outcomes": "flip"} if way == "edges" else {"examples": ratings, "edge_features": "flip"}
    graph = Tables(
        ratings, label="flip", edge_time="time", val_from=6000, test_from=7000, hops=1, neighbours=2, **asking
    )
    run = fit(graph, settings={"train.epochs": 25})
    assert run.metrics["test/auroc"] == pytest.approx(0.5, abs=0.03)  # Five standard errors.


def test_summaries_are_those_that_pandas_gives(runs):
    data = events()
    for graph in read_sections(Shards.open(Path(runs["examples"].path, "shards"))):
        kind = graph.schema.kind_names.index("(user)")
        found = {column.name: values[:, 0] for column, values in graph.nodes.groups[Group(kind, SUMMARIES)].columns}
        for at, row in enumerate(graph.examples.columns["index"].to_pylist()):
            user, when = data.examples.loc[row, ["user", "when"]]
            past = data.buys[(data.buys["from"] == user) & (data.buys["at"] < when)]
            week = past[past["at"] >= when - pd.Timedelta(days=7)]
            expected = {
                "rows": np.log1p(len(past)),
                "age of the last": np.log1p((when - past["at"].max()) / pd.Timedelta(days=1)),
                "age of the first": np.log1p((when - past["at"].min()) / pd.Timedelta(days=1)),
                "mean amount": past["amount"].mean(),
                "rows in 7 days": np.log1p(len(week)),
                "mean amount in 7 days": week["amount"].mean(),
                "maximum amount": past["amount"].max(),
                "mean channel=web": (past["channel"].dropna() == "web").mean(),
            }
            if past["at"].is_unique:
                expected["mean amount of the last 4"] = past.sort_values("at")["amount"][-4:].mean()
            own = {name: found[f"buys (reversed) from item: {name}"][at] for name in expected}
            assert own == pytest.approx(expected, rel=1e-5, nan_ok=True)


def request(data, **more):
    def rows(table):
        return json.loads(table.to_json(orient="records", date_format="iso"))

    edges = {":".join(BUYS): rows(data.buys), ":".join(PAYS): rows(data.pays)}
    return {"nodes": {"user": rows(data.users.drop(columns="is_bad")), "item": rows(data.items)}, "edges": edges} | {
        name: rows(value) if isinstance(value, pd.DataFrame) else value for name, value in more.items()
    }


def test_an_example_gets_one_answer_in_training_in_a_batch_alone_and_from_the_server(runs):
    data = events()
    run = runs["examples"]
    trained = predictions_of(run.path)
    pd.testing.assert_frame_equal(trained[["user", "when"]], data.examples[["user", "when"]], check_dtype=False)
    expected = trained["positive_probability"]
    some = data.examples.sample(7, random_state=0).drop(columns="leaves")
    user = some["user"].iloc[0]
    answers = {
        "a batch": (run.predict(data.tables()), expected.index),
        "a few": (run.predict(data.tables(), examples=some), some.index),
        "only": (run.predict(only=[user]), expected.index[trained["user"] == user]),
        "served": (ServedRun(run.path).predict(request(data, examples=some)), some.index),
    }
    for name, (found, rows) in answers.items():
        np.testing.assert_allclose(found["positive_probability"], expected[rows], atol=1e-5, err_msg=name)


def test_scoring_takes_no_clock_from_the_data(runs):
    run = runs["nodes"]
    data = events()
    with pytest.raises(BadInput, match="--as-of"):
        run.predict(data.tables("nodes"))
    stray = data._replace(buys=pd.concat([data.buys, data.buys[:1].assign(at=day(9000))]))
    before, after = (run.predict(each.tables("nodes"), as_of="2024-06-01", settings=NO_DRIFT) for each in (data, stray))
    assert (before["as_of"].dt.strftime("%F") == "2024-06-01").all()
    pd.testing.assert_frame_equal(before, after, atol=1e-5)
    last = run.predict(data.tables("nodes"), as_of="last", settings=NO_DRIFT)["as_of"].dt.tz_localize(None)
    assert (last.dt.floor("s") == max(data.buys["at"].max(), data.pays["at"].max())).all()


def test_a_request_may_have_no_edges_and_only_blank_dates(runs):
    alone = {
        "nodes": {"user": [{"id": 5, "score": 0.1, "joined": None}], "item": []},
        "edges": {},
        "as_of": "2024-06-01",
    }
    answer = ServedRun(runs["nodes"].path).predict(alone)
    assert answer["node_id"].tolist() == ["5"]
    assert 0 < answer["positive_probability"][0] < 1


@pytest.mark.parametrize("halos", ["exact", "sampled"])
def test_one_worker_and_three_agree_and_a_resumed_run_is_the_same_bit_for_bit(halos):
    graph = events().tables("edges")
    chosen = {"partition.parts": 3, "halo.mode": halos, "train.cooldown": 0}
    fit(graph, "one", chosen)
    fit("one/shards", "three", chosen, workers=3)
    pd.testing.assert_frame_equal(
        *(predictions_of(out)[["at", "positive_probability"]] for out in ("one", "three")), atol=1e-4
    )
    fit(graph, "resumed", chosen | {"train.epochs": 3})
    fit(graph, "resumed", chosen, resume=True)
    assert_same_state("resumed", "one")


def save(data):
    for name, table in data._asdict().items():
        table.drop(columns="is_bad", errors="ignore").to_csv(f"{name}.csv", index=False)


FILES = (
    "--nodes=user=users.csv",
    "--nodes=item=items.csv",
    "--edges=user:buys:item=buys.csv",
    "--edges=user:pays:user=pays.csv",
)
ASKING = (*FILES, "--examples=examples.csv", "--label=leaves", "--time=joined,when", "--edge-features=amount")
QUICKLY = (*(f"--set={key}={value}" for key, value in SHORT.items()), "--no-tracking")


def test_the_commands_work_in_time_and_from_disk(cli):
    data = events()
    save(data)
    said = cli("run", *ASKING, *QUICKLY, "--out", "run", "--parts", 2).ok().err
    assert "timed by at" in said
    assert "see earlier edges" in said
    assert predictions_of("run")["split"].value_counts(normalize=True)[
        ["train", "val", "test"]
    ].tolist() == pytest.approx([0.7, 0.15, 0.15], abs=0.02)
    assert pd.read_csv("run/report/groups.csv")["group"].str.startswith("from 2024").sum() > 1
    cli("partition", *ASKING, "--out", "disk", "--parts", 2, "--from-disk").ok()
    cli("predict", "run", "--shards", "disk", "--out", "disk.parquet", "--from-disk", "--edges-out", "e.parquet").ok()
    data.examples[:9].drop(columns="leaves").to_csv("few.csv", index=False)
    cli("predict", "run", "--examples", "few.csv", "--out", "few.parquet").ok()
    expected = predictions_of("run")["positive_probability"]
    for file in ("disk.parquet", "few.parquet"):
        found = pd.read_parquet(file)["positive_probability"]
        np.testing.assert_allclose(found, expected[: len(found)], atol=1e-5)
    edges = pd.read_parquet("e.parquet").dropna()
    assert (edges["source_as_of"] <= edges["destination_as_of"]).all()
    cli("explain", "run", "--node", data.examples["user"][0], "--out", "why").ok()
    assert pd.read_csv("why/edges.csv")["effect"].abs().max() > 0
    cli("suggest", "run", "--examples", "few.csv", "--count", 3, "--out", "next.csv").ok()
    assert (
        len(
            pd.read_csv("next.csv").merge(pd.read_csv("few.csv").drop_duplicates(["user", "when"]), on=["user", "when"])
        )
        == 3
    )


@pytest.mark.parametrize(
    ("file", "change", "phrases"),
    [
        (
            "examples",
            lambda table: table.replace({"user": {table["user"][2]: 7777}}),
            ("examples.csv, line", "7777", "is no user"),
        ),
        (
            "examples",
            lambda table: table.assign(when=table["when"].mask(table.index == 3)),
            ("examples.csv, line 5", "is no time"),
        ),
        ("examples", lambda table: table.assign(when=table.index), ("examples.csv, line 2", "is a number", "dates")),
        ("buys", lambda table: table.assign(shipped=table["at"]), ("buys.csv has dates in", "--edge-time")),
    ],
)
def test_bad_input_is_refused_with_its_place_and_its_cure(cli, file, change, phrases):
    data = events()
    save(data._replace(**{file: change(getattr(data, file))}))
    cli("partition", *ASKING, "--out", "shards").refused(*phrases)


def test_what_could_leak_or_could_see_nothing_is_refused():
    data = events()
    refusals = {
        "code gives the label refunded away.*--outcomes": data._replace(
            pays=data.pays.assign(code=data.pays["refunded"] * 7)
        ).tables("edges", edge_features="code"),
        "--observe all": data.tables("edges", observe="all"),
        "no training example sees any edge.*--observe": data._replace(
            users=data.users.assign(joined=data.users["joined"] - pd.Timedelta(days=1))
        ).tables("nodes", observe="0"),
    }
    for message, graph in refusals.items():
        with pytest.raises(BadInput, match=message):
            fit(graph)


def test_a_later_run_moves_its_cut_offs_on_with_the_labels(runs):
    data = events()
    more = events(seed=1).examples.assign(when=lambda table: table["when"] + pd.Timedelta(days=60))
    grown = data._replace(examples=pd.concat([data.examples, more], ignore_index=True))
    edges, nodes = (grown.tables()._inputs[name] for name in ("edges", "nodes"))
    later = fit(Tables(edges, nodes, examples=grown.examples), init_from=runs["examples"])
    moved = grown.examples["when"].max() - data.examples["when"].max()
    assert (
        pd.Timestamp(later.settings["tables.val_from"]).tz_localize(None) == pd.Timestamp(CUT_OFFS["val_from"]) + moved
    )
    assert (predictions_of(later.path)["split"][len(data.examples) :] == "train").sum() > 50


def test_intervals_hold_on_a_label_that_drifts():
    rng = np.random.default_rng(0)
    count = 1500
    x = rng.normal(size=count)
    nodes = pd.DataFrame(
        {
            "id": range(count),
            "day": np.arange(count) // 5,
            "x": x,
            "price": x + np.arange(count) / 150 + 0.3 * rng.normal(size=count),
        }
    )
    edges = pd.DataFrame(rng.integers(count, size=(3000, 2)), columns=["source", "target"])
    graph = Tables(edges, nodes, label="price", time="day", val_from=180, test_from=240)
    run = fit(graph, settings={"data.task": "regression", "train.epochs": 50})
    assert run.metrics["test/coverage"] > 0.87
    assert pd.read_csv("run/report/groups.csv").set_index("group").filter(like="from", axis=0)["coverage"].min() > 0.75


def test_pairs_and_labelled_edges_work_without_times():
    """The label is in the two ends' scores together, and in nothing else."""
    data = events(200)
    score = data.users.set_index("id")["score"]
    pays = data.pays.assign(refunded=score[data.pays["from"]].to_numpy() > score[data.pays["to"]].to_numpy())
    users = data.users[["id", "score"]]
    ends = pays[["from", "to"]]
    graphs = {
        "edges": Tables(pays, users, label="refunded", outcomes="refunded"),
        "pairs": Tables(ends, users, examples=pays[["from", "to", "refunded"]], label="refunded"),
    }
    for out, graph in graphs.items():
        run = bronx_gnn.fit(graph, out=out, settings=SHORT | {"train.epochs": 60}, experiment=None)
        assert run.metrics["test/auroc"] > 0.9
        assert predictions_of(out)[["from", "to"]].to_numpy().tolist() == ends.to_numpy().tolist()


def test_a_column_named_as_the_label_is_a_feature_of_past_events_and_of_nothing_else(capsys):
    data = events()
    orders = data.buys[["at", "amount"]].rename_axis("id").reset_index()
    edges = {("order", "by", "user"): pd.DataFrame({"source": orders["id"], "target": data.buys["from"]})}
    nodes = {"order": orders, "user": data.users.assign(amount=data.users["score"] * 2)}
    examples = data.examples.assign(amount=np.arange(len(data.examples)) % 7)
    graph = bronx_gnn.Tables(edges, nodes, examples=examples, label="amount", time="at,joined,when")
    run = fit(graph, settings={"data.task": "regression"})
    printed = capsys.readouterr().err
    assert "features numeric: amount\n" in printed
    assert "of user (named as the label): amount" in printed

    before = run.predict(graph)["prediction"]
    for kind, matters in (("order", True), ("user", False)):
        changed = nodes | {kind: nodes[kind].assign(amount=nodes[kind]["amount"] + 9)}
        after = run.predict(bronx_gnn.Tables(edges, changed, examples=examples))["prediction"]
        assert np.allclose(before, after) != matters


def test_later_examples_recalibrate_a_run_and_are_then_held_out_no_longer(cli):
    data = events()
    save(data)
    cli("run", *ASKING, *QUICKLY, "--out", "run").ok()
    data.examples.assign(when=data.examples["when"] + pd.Timedelta(days=200)).to_csv("late.csv", index=False)
    cli("eval", "run", "--labels", "late.csv", "--out", "check").refused("--examples")
    cli("eval", "run", "--examples", "late.csv", "--recalibrate", "--out", "again", "--no-tracking").ok()
    before, after = (json.loads(Path(run, "calibration.json").read_text()) for run in ("run", "again"))
    assert len(after["scores"]) > 4 * len(before["scores"])
    assert "no validation or test" in cli("eval", "again", "--examples", "late.csv").out


def test_a_time_that_was_not_named_is_refused_and_not_passed_over():
    data = events()
    asking = {"examples": data.examples, "label": "leaves", "time": "when"}
    for name in ("timestamp", "sentAt", "order time"):
        seconds = data.pays.assign(**{name: data.pays["at"].astype("int64")}).drop(columns="at")
        with pytest.raises(BadInput, match=f"{name} may be its time.*--edge-time"):
            fit(Tables({PAYS: seconds}, **asking))

    orders = data.buys[["at", "amount"]].rename_axis("id").reset_index()
    edges = {("order", "by", "user"): pd.DataFrame({"source": orders["id"], "target": data.buys["from"]})}
    with pytest.raises(BadInput, match="Add at to --time"):
        fit(Tables(edges, {"order": orders, "user": data.users}, **asking))
