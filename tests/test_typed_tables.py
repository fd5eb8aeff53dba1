"""Reading kinds, relations and edge attributes, checked against pandas on the user's own rows."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import bronx_gnn
from benchmarks.shards import read_whole
from bronx_gnn.database.static import merge_rows
from bronx_gnn.datasets import ogb_package
from bronx_gnn.graph.records import EdgeRows
from bronx_gnn.graph.whole import digest_of
from bronx_gnn.graph.workspace import IN_MEMORY
from bronx_gnn.partition.read.shards import Shards
from bronx_gnn.partition.read.whole import read_sections
from tests import shop
from tests.shop import BUYS, FLAGS, PAYS, USES
from tests.tables import probabilities_by_id


def stored(cli, *flags):
    said = cli("partition", *flags, "--parts", 1, "--out", "shards", "--overwrite").ok().err
    return read_whole(Shards.open(Path("shards"))), said


def named_edges(graph):
    values = graph.edge_values
    incoming = graph.graph.incoming
    ids = np.array(graph.ids.to_pylist(), str)
    frame = pd.DataFrame(values["attributes"], columns=graph.schema.attribute_names).assign(count=values["count"])
    titles = [graph.schema.relations[at].title for at in values["relation"]]
    return frame.set_index([pd.Index(titles), ids[incoming.indices], ids.repeat(np.diff(incoming.indptr))]).sort_index()


def summaries(graph, kind):
    position = graph.schema.kind_names.index(kind)
    columns = {
        raw.column.name: np.asarray(raw.values)[:, 0] for raw in graph.nodes.groups[position, "summaries"].columns
    }
    return pd.DataFrame(columns, np.array(graph.ids.to_pylist(), str)[graph.nodes.kinds == position])


@pytest.mark.parametrize("seed", range(3))
def test_edges_and_summaries_are_what_pandas_makes_of_the_rows(cli, seed):
    edges, nodes = shop.shop(seed=seed)
    shop.save(edges, nodes)
    graph, said = stored(cli, *FLAGS)
    assert f"buys.csv: {len(edges[BUYS])} rows" in said
    assert "buys (user → item)" in said
    assert f"device: {edges[USES]['to'].nunique()} named by the edges, with no table" in said

    rows = edges[BUYS].astype({"from": str, "to": str})
    rows["web"] = (rows["channel"] == "web").where(rows["channel"].notna()).astype(float)
    found = named_edges(graph)
    for title, ends in (("buys", ["from", "to"]), ("buys (reversed)", ["to", "from"])):
        expected = rows.groupby(ends).agg(count=("at", "size"), amount=("amount", "mean"), web=("web", "mean"))
        assert found.loc[title].index.tolist() == expected.index.tolist()
        np.testing.assert_allclose(found.loc[title, ["count", "amount", "channel=web"]], expected, rtol=1e-6)
    pays = edges[PAYS].query("`from` != to")
    assert found.loc["pays", "count"].sum() == len(pays)
    assert found.loc["pays", "amount"].isna().all()

    of_users = summaries(graph, "user")
    by_user = rows.groupby("from")
    expected = {
        "edges": np.log1p(by_user.size().reindex(of_users.index, fill_value=0)),
        "neighbours": np.log1p(by_user["to"].nunique().reindex(of_users.index, fill_value=0)),
        "mean amount": by_user["amount"].mean().reindex(of_users.index),
        "maximum amount": by_user["amount"].max().reindex(of_users.index),
        "mean channel=web": by_user["web"].mean().reindex(of_users.index),
    }
    for name, values in expected.items():
        np.testing.assert_allclose(of_users[f"buys (reversed) from item: {name}"], values, rtol=1e-6)


def test_a_date_is_an_age_at_the_examples_time_and_timed_shards_can_be_cut_again(cli):
    edges, nodes = shop.shop()
    shop.save(edges, nodes)
    in_time = [f"--{key.replace('_', '-')}={value}" for key, value in shop.IN_TIME.items()]
    cli("partition", *FLAGS, *in_time, "--feature-columns=joined,price", "--out", "shards").ok()
    sections = read_sections(Shards.open(Path("shards")))
    for graph, cut_off in zip(sections, ("2024-03-01", "2024-04-01"), strict=False):
        [(_, ages)] = graph.nodes.groups[graph.schema.kind_names.index("(user)"), "node"].columns
        joined = nodes["user"]["joined"][graph.examples.columns["node_id"].to_numpy()]
        np.testing.assert_allclose(ages[:, 0], (pd.Timestamp(cut_off) - joined).dt.days)
    cli("partition", "shards", "--parts", 3, "--out", "again").ok()
    cli("inspect", "again", "--verify").ok()
    assert digest_of(read_sections(Shards.open(Path("again")))) == digest_of(sections)
    report = json.loads(cli("inspect", "again", "--json").ok().out)
    assert report["kinds"]["(user)"] == 90
    assert report["edges_seen_by"] == {"train": sections[0].size.edges, "val": sections[1].size.edges}


def test_files_for_each_kind_and_columns_that_name_them_give_one_answer_in_any_order(cli):
    edges, nodes = shop.shop(item_prefix="i")
    del edges[USES]
    expected = probabilities_by_id(shop.fit(edges, nodes).predict())
    every_edge = pd.concat([frame.assign(type=key[1]) for key, frame in edges.items()]).sample(frac=1, random_state=0)
    every_node = pd.concat([frame.assign(kind=key) for key, frame in nodes.items()]).sample(frac=1, random_state=0)
    Path("day=1").mkdir()
    every_edge[:99].to_csv("day=1/edges.csv", index=False, sep=";")
    every_edge[99:].iloc[:, ::-1].astype({"to": str}).to_parquet("edges.parquet", index=False)
    every_node = every_node.astype({"id": str}).set_axis(range(1000, 1102))
    run = shop.fit(["day=1/edges.csv", "edges.parquet"], every_node, "columns", node_type="kind", edge_type="type")
    found = run.predict(bronx_gnn.Tables(["day=1/edges.csv", "edges.parquet"], every_node))
    assert found["node_id"].astype(str).equals(every_node["id"][every_node["kind"] == "user"].rename("node_id"))
    assert set(found["node_type"]) == {"user"}
    pd.testing.assert_frame_equal(probabilities_by_id(found), expected, atol=1e-4, rtol=0)  # Sums in another order.


def test_several_files_without_names_are_one_plain_table(cli):
    edges, nodes = shop.shop()
    for number, rows in enumerate((slice(50), slice(50, None))):
        edges[PAYS][rows].to_csv(f"e{number}.csv", index=False)
        nodes["user"][rows].to_csv(f"n{number}.csv", index=False)
    shop.save(edges, nodes)
    whole, _ = stored(cli, "--edges", "pays.csv", "--nodes", "user.csv", "--label", "label")
    flags = ("--edges", "e0.csv", "--edges", "e1.csv", "--nodes", "n0.csv", "--label", "label")
    assert stored(cli, *flags, "--nodes", "n1.csv")[0].digest() == whole.digest()
    assert not whole.edge_values
    cli("partition", *flags, "--nodes", "item.csv", "--out", "other").refused("item.csv has other columns than n0.csv")
    Path("e1.csv").write_text("from,to,at\n1,2,x\n1,nobody,x\n")
    cli("partition", *flags, "--nodes", "n1.csv", "--out", "other").refused('e1.csv, line 3: node "nobody"')


def test_a_table_without_labels_may_have_a_title_and_its_ids_in_any_column(cli):
    edges, nodes = shop.shop(item_prefix="i")
    shop.save(edges, nodes)
    flags = (*FLAGS[:6], "--edges", "buys.csv")
    items = nodes["item"][["price", "id", "colour"]]
    Path("item.csv").write_text("Our range,,\n,,\n" + items.rename(columns={"id": "ItemId"}).to_csv(index=False))
    assert stored(cli, *flags)[0].ids.to_pylist()[90:] == items["id"].tolist()
    items.rename(columns={"id": "sku"}).to_csv("item.csv", index=False)
    cli("partition", *flags, "--out", "other").refused("try --id sku")


def test_the_labels_of_two_kinds_are_one_set_of_classes():
    edges, nodes = shop.shop(item_prefix="i")
    nodes["item"]["label"] = ["bad", "ugly", None] * 4
    run = shop.fit(edges, nodes)
    assert run.classes == ["bad", "good", "ugly"]
    predictions = run.predict()
    assert predictions["node_type"].tolist() == ["user"] * 90 + ["item"] * 12
    assert predictions["label"].fillna("").tolist() == pd.concat(nodes.values())["label"].fillna("").tolist()


@pytest.mark.parametrize(
    ("file", "text", "flags", "phrases"),
    [
        ("buys.csv", "from,to,amount,channel\n1,2,,\n1,50,,\n", FLAGS, ('buys.csv, line 3: node "50"', "kind user")),
        ("buys.csv", "from,to,amount,channel\n1,x,,\n", FLAGS, ('line 2: node "x"', "data.unknown_nodes")),
        ("e.csv", "from,to\n50,51\n50,3\n", (*FLAGS, "--edges", "r=e.csv"), ("e.csv, line 3", "both user and item")),
        ("pays.csv", "from,to,at\n1,2,2024-01-01\n2,3,\n", (*FLAGS, "--edge-time", "at"), ("line 3", "is no time")),
        (
            "e.csv",
            "from,to,t\n50,51,a\n50,52,\n",
            (*FLAGS, "--edges", "e.csv", "--edge-type", "t"),
            ("line 3", "blank"),
        ),
        ("e.csv", "", (*FLAGS, "--edges", "user:buys=e.csv"), ("SOURCE_KIND:RELATION:DESTINATION_KIND",)),
        ("e.csv", "", (*FLAGS, "--nodes", "user.csv"), ("Name the kind of every node table",)),
        ("e.csv", "", (*FLAGS, "--text", "nte"), ('No table has a column "nte" for --text',)),
        ("e.csv", "", (*FLAGS, "--edge-time", "when"), ('column "when" for --edge-time',)),
        ("e.csv", "", (*FLAGS, "--feature-file", "device=e.csv"), ("device, which has no node table",)),
        (
            "e.csv",
            "",
            [word.replace("item=item", "items=item") for word in FLAGS],
            ('No edge reaches the kind "items"',),
        ),
    ],
)
def test_bad_input_is_refused_with_its_place_and_its_cure(cli, file, text, flags, phrases):
    shop.save(*shop.shop())
    Path(file).write_text(text)
    cli("partition", *flags, "--out", "shards").refused(*phrases)
    assert not Path("shards/manifest.json").exists()


def numbered():
    """The arrays of a heterogeneous graph, and the predictions of the same as tables."""
    edges, nodes = shop.shop()
    ends = {key: frame[["from", "to"]].to_numpy().T.copy() for key, frame in edges.items() if key != USES}
    x = np.random.default_rng(0).normal(size=(90, 3)).astype(np.float32)
    y = (nodes["user"]["label"] == "bad").to_numpy().astype(np.int64)
    split = np.arange(90) % 3
    frames = {"user": pd.DataFrame({"id": range(90), "y": y, "split": np.array(["train", "val", "test"])[split]})}
    tables = bronx_gnn.Tables(
        {key: pd.DataFrame(each.T, columns=["source", "target"]) for key, each in ends.items()},
        frames | {"item": pd.DataFrame({"id": range(12)})},
        features={"user": x},
        label="y",
        split="split",
    )
    return ends, x, y, split, predictions_of(tables, "tables")


def predictions_of(graph, out):
    run = bronx_gnn.fit(graph, out=out, settings=shop.SHORT, experiment=None)
    found = probabilities_by_id(run.predict(graph))
    pd.testing.assert_frame_equal(found, probabilities_by_id(run.predict()), atol=1e-6, rtol=0)
    return found


def test_heterodata_a_heterograph_and_ogbs_layouts_are_the_same_graph_as_its_tables(cli):
    import dgl
    from torch_geometric.data import HeteroData
    from torch_geometric.transforms import ToUndirected

    ends, x, y, split, expected = numbered()
    masks = {f"{name}_mask": torch.from_numpy(split == at) for at, name in enumerate(("train", "val", "test"))}
    counts = {"user": 90, "item": 12}
    data = HeteroData(
        {"user": {"x": torch.from_numpy(x), "y": torch.from_numpy(y), **masks}, "item": {"num_nodes": 12}}
    )
    data[BUYS].edge_index = torch.from_numpy(ends[BUYS])
    data[PAYS].edge_index = torch.from_numpy(ends[PAYS])
    heterograph = dgl.heterograph({key: tuple(torch.from_numpy(each)) for key, each in ends.items()}, counts)
    heterograph.nodes["user"].data.update({"feat": torch.from_numpy(x), "label": torch.from_numpy(y), **masks})

    saver = ogb_package._import("ogb.io").DatasetSaver("ogbn-mine", is_hetero=True, version=1, root="saved")
    saver.save_graph_list([{"edge_index_dict": ends, "num_nodes_dict": counts, "node_feat_dict": {"user": x}}])
    saver.save_target_labels({"user": y[:, None]})
    members = {name: np.flatnonzero(split == at) for at, name in enumerate(("train", "valid", "test"))}
    saver.save_split({name: {"user": rows} for name, rows in members.items()}, "random")
    as_text = {
        "raw/num-node-dict": [list(counts), list(counts.values())],
        "raw/triplet-type-list": list(ends),
        "raw/node-feat/user/node-feat": x,
        "raw/node-label/user/node-label": y,
        **{f"raw/relations/{'___'.join(key)}/edge": each.T for key, each in ends.items()},
        **{f"raw/relations/{'___'.join(key)}/num-edge-list": [each.shape[1]] for key, each in ends.items()},
        **{f"split/time/user/{name}": rows for name, rows in members.items()},
    }
    for name, values in as_text.items():
        Path("text", name).parent.mkdir(parents=True, exist_ok=True)
        pd.DataFrame(values).to_csv(f"text/{name}.csv.gz", index=False, header=False)

    graphs = [ToUndirected(merge=False)(data), heterograph, saver.dataset_dir, "text"]
    for number, graph in enumerate(graphs):
        pd.testing.assert_frame_equal(predictions_of(graph, f"run-{number}"), expected, atol=1e-6, rtol=0)
    for number, folder in enumerate(graphs[2:], start=2):
        parts = json.loads(cli("inspect", f"run-{number}/shards", "--json").ok().out)
        assert parts["fingerprint"] in cli("partition", folder, "--from-disk", "--out", f"disk-{number}").ok().out


def test_many_rows_are_merged_in_slices_as_pandas_merges_them():
    rng = np.random.default_rng(0)
    destinations = np.where(rng.random(150_000) < 0.4, 7, rng.integers(500, size=150_000))  # A hub spans several.
    rows = pd.DataFrame({"destination": destinations, "source": rng.integers(40, size=150_000), "amount": destinations})
    given = EdgeRows(
        rows["source"].to_numpy(), destinations, np.zeros(len(rows), int), rows[["amount"]].to_numpy(), None
    )
    found = pd.DataFrame(merge_rows([given], 1, IN_MEMORY))
    expected = rows.groupby(["destination", "source"])["amount"].agg(["count", "mean"]).reset_index()
    np.testing.assert_allclose(found[["destination", "source", "count", "mean0"]], expected)
