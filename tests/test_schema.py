"""The run owns the schema: nothing about a scored graph changes how its values are read."""

import random
from pathlib import Path

import hypothesis
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

import bronx_gnn
from bronx_gnn.errors import BadInput
from bronx_gnn.noise.keys import node_keys
from bronx_gnn.partition.read.shards import Shards
from tests.commands import UNTRACKED
from tests.graphs import make_trainer, small_graph
from tests.tables import FLAGS, frames, probabilities_by_id, read, save, write

SHORT = {"train.epochs": 15, "eval.samples": 4, "data.label_input": 0.5}


def mixed_tables():
    """With text ids, weights, blanks, categories and a Unix time."""
    rng = np.random.default_rng(0)
    edges, nodes = frames(small_graph(120, features=3))
    edges["weight"] = rng.uniform(0.5, 4, len(edges))
    nodes["f1"] = nodes["f1"].mask(rng.random(120) < 0.2)
    nodes["colour"] = rng.choice(["red", "blue", None], 120)
    nodes["seen"] = 1.7e9 + rng.normal(size=120).round(3)
    return edges, nodes.drop(columns="part")


def fit(edges, nodes, out, settings=()):
    tables = bronx_gnn.Tables(edges, nodes, label="label", edge_weight="weight")
    return bronx_gnn.fit(tables, out=out, settings=SHORT | dict(settings), experiment=None)


@pytest.fixture(
    scope="module",
    params=[{}, {"model.kind": "gcn"}, {"model.blocks": 2}, {"model.blocks": 2, "model.norm": "batch"}],
    ids=["bronx", "gcn", "blocks", "batch norm"],
)
def run(request, tmp_path_factory):
    return fit(*mixed_tables(), tmp_path_factory.mktemp("schema") / "run", request.param)


def assert_as_trained(run, edges, nodes):
    expected = probabilities_by_id(pd.read_parquet(Path(run.path, "predictions.parquet")))
    found = probabilities_by_id(run.predict(bronx_gnn.Tables(edges, nodes)))
    assert np.isfinite(found).all(axis=None)
    pd.testing.assert_frame_equal(found.loc[expected.index], expected, atol=1e-5, rtol=0)  # Sums in another order.


newcomers = st.fixed_dictionaries(
    {
        "label": st.sampled_from(["c0", "c1", "unheard of", None]),
        "f0": st.none() | st.floats(-1e38, 1e38),
        "f1": st.none() | st.floats(-1e38, 1e38),
        "colour": st.none() | st.sampled_from(["red", "RED", "green", "1"]),
        "weight": st.floats(1e-30, 1e38) | st.just(10_000.0),
    }
)


@hypothesis.settings(max_examples=12)
@given(st.lists(newcomers, min_size=2, max_size=40))
def test_an_unconnected_component_changes_no_prediction(run, rows):
    edges, nodes = mixed_tables()
    added = pd.DataFrame(rows).astype({"f0": float, "f1": float}).assign(id=[f"a{at}" for at in range(len(rows))])
    chain = pd.DataFrame({"from": added["id"], "to": added["id"].shift(), "weight": added.pop("weight")})[1:]
    assert_as_trained(run, pd.concat([chain, edges]), pd.concat([added, nodes]))


def test_shards_hold_the_values_as_they_were_given(run):
    given = mixed_tables()[1].set_index("id")
    stored = pd.read_parquet(Path(run.path, "shards/nodes")).set_index("node_id").loc[given.index]["features_0"]
    np.testing.assert_array_equal(np.stack(stored.str["features"]), given[["f0", "f1", "f2", "seen"]])
    assert stored.str["categories"].str["colour"].fillna("").tolist() == given["colour"].fillna("").tolist()


def test_a_unix_time_is_centred_before_it_is_rounded(run):
    nodes = make_trainer(Shards.open(Path(run.path, "shards")))[0].feed.graph.nodes
    seen = mixed_tables()[1]["seen"].to_numpy()
    np.testing.assert_allclose(nodes.features[:, -1], ((seen - seen.mean()) / seen.std())[nodes.ids], atol=1e-5)


@given(st.lists(st.integers(-5, 2**62), max_size=8))
def test_a_key_depends_on_its_id_alone_whether_a_number_or_text(ids):
    as_text = pa.array([*map(str, ids), "other"])
    assert node_keys(pa.array(ids, pa.int64())).tolist() == node_keys(as_text)[:-1].tolist()


def test_keys_stay_what_stored_shards_have():
    assert node_keys(pa.array(["17", "007", "n01"])).tolist() == [17, 1664409042092552847, 389584311385265840]


@pytest.mark.parametrize(
    ("trained", "scored", "expected"),
    [
        (["0,5", "2,25"], ["1.234", "7"], [1234, 7]),
        (["0,5", "2,25"], ["1,234", "7"], [1.234, 7]),
        (["0.5", "2.25"], ["1,234", "7"], [1234, 7]),
        (["0.5", "2.25"], ["1,25", "7,5"], [1.25, 7.5]),
        (["0,5", "2,25"], ["1.25", "7.5"], [1.25, 7.5]),
        (["0.5", "2.25"], ["1.234", "2.345", "0,5"], None),
    ],
)
def test_numbers_that_could_be_read_either_way_take_the_runs_decimal_mark(cli, trained, scored, expected):
    def save_with(cells):
        rows = "".join(f"{at};{cell};{'ab'[at % 2]}\n" for at, cell in enumerate(cells))
        write(f"id;x;label\n{rows}", "a;b;w\n" + "".join(f"0;1;{cell}\n" for cell in cells))

    save_with(trained)
    cli("run", *FLAGS, "--edge-weight", "w", "--out", "run", *UNTRACKED).ok()
    save_with(scored)
    if expected is None:
        with pytest.raises(BadInput, match=r'"0,5" in \w is not a number with "\."'):
            read(like="run")
        return
    graph = read(like="run")
    assert graph.columns[0].values.ravel().tolist() == expected
    assert graph.incoming[0, 1] == pytest.approx(sum(expected))


def test_the_ids_and_the_ends_are_the_runs_columns_wherever_they_stand(cli):
    write("account,x,label\n1,3,a\n2,1,b\n3,2,a\n", "payer,payee\n1,2\n")
    cli("run", *FLAGS, "--directed", "--out", "run", *UNTRACKED).ok()
    write("x,account\n3,1\n1,2\n2,3\n", "payee,payer\n2,1\n")
    graph = read(like="run")
    assert graph.ids.to_pylist() == [1, 2, 3]
    assert np.argwhere(graph.incoming.toarray()).tolist() == [[1, 0]]


def saved_somehow(edges, nodes, seed):
    """The same tables in a form that is drawn at random: the order of rows and columns, the format and the dialect."""
    chance = random.Random(seed)
    tables = []
    comma = chance.random() < 0.5
    for name, table in (("edges", edges), ("nodes", nodes)):
        table = table.sample(frac=1, random_state=seed).sample(frac=1, random_state=seed, axis=1)
        form = chance.choice(["frame", "parquet", "csv", "csv.gz", "tsv.bz2"])
        index = chance.random() < 0.5
        if form == "parquet":
            table.to_parquet(f"{name}.{form}", index=index)
        elif form != "frame":
            delimiter = chance.choice(";\t|" if comma else ",;\t|")
            table.to_csv(f"{name}.{form}", index=index, sep=delimiter, decimal="," if comma else ".")
        tables.append(table if form == "frame" else f"{name}.{form}")
    return tables


@pytest.mark.parametrize("seed", range(4))
def test_any_way_of_saving_a_graph_gives_the_same_predictions_in_training_and_under_like(run, seed):
    saved = saved_somehow(*mixed_tables(), seed)
    assert_as_trained(run, *saved)
    again = fit(*saved, "again", {key: run.settings[key] for key in ("model.kind", "model.blocks", "model.norm")})
    # Sums in another order, which some steps of training amplify.
    pd.testing.assert_frame_equal(*(probabilities_by_id(each.predict()) for each in (again, run)), atol=1e-3, rtol=0)


def test_a_category_saved_again_as_a_float_is_the_same_category():
    edges, nodes = mixed_tables()
    nodes["colour"] = np.arange(120) % 3
    tables = bronx_gnn.Tables(edges, nodes, label="label", edge_weight="weight", categorical="colour")
    run = bronx_gnn.fit(tables, settings=SHORT, experiment=None)
    save(edges, nodes.astype({"colour": float}))
    assert_as_trained(run, "edges.csv", "nodes.csv")
