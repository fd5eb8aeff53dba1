"""Tables and graphs as pandas, Neo4j, PyG and DGL give them."""

import json
import math
import os
import sys
import uuid
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import bronx_gnn
from benchmarks.shards import ByNode
from bronx_gnn.api.reading import describe
from bronx_gnn.config.resolve import SettingsSources
from bronx_gnn.config.schema import Data
from bronx_gnn.datasets import ogb_package, sources
from bronx_gnn.errors import BadInput
from bronx_gnn.pipeline.source import Inputs, Source
from tests.commands import UNTRACKED
from tests.graphs import fitted, make_shards, make_trainer, save_npz, small_graph, sparse_arrays
from tests.tables import FLAGS, facts, frames, read, splits, write

SHORT = {"settings": {"train.epochs": 2, "eval.samples": 2}, "experiment": None}
NODES = "id,x,label\na,1.5,p\nb,2.5,q\nc,0.5,q\n"
CHAIN = [[0, 0, 0], [1, 0, 0], [0, 1, 0]]


@pytest.mark.parametrize(
    ("nodes", "edges", "options", "ids"),
    [
        (NODES, "memo,source,target\n# 7,a,b\n# a note\n% fee,b,c\n", {}, "abc"),
        ("memo,id,label\n# 7,a,p\nx,b,q\n% y,c,q\n", "u,v\na,b\n# a,c\nb,c\n", {}, "abc"),
        ("who,state,fraud\na,CA,ok\nb,ID,fraud\nc,NY,ok\n", "u,v\na,b\nb,c\n", {"label": "fraud"}, "abc"),
        ("2 7\n0 8\n1 8\n", "2 0\n0 1\n", {"label": "2"}, [2, 0, 1]),
        ("5\t1\t3\tp\n6\t0\t1\tq\n7\t4\t1\tq\n", "5\t6\n6\t7\n", {"id": "1", "label": "4"}, [5, 6, 7]),
        ("0,1,2\n7,p,1\n8,q,0\n9,q,1\n", "7,8\n8,9\n", {"label": "1"}, [7, 8, 9]),
        ("id,label\n2,p\n0,q\n1,q\n", "u,v\n2.0,0.0\n0.0,1.0\n", {"data_unknown_nodes": "add"}, [2, 0, 1]),
        ("id,label\n2.0,p\n0.0,q\n1.0,q\n", "u,v\n2,0\n0,1\n", {"data_unknown_nodes": "add"}, ["2.0", "0.0", "1.0"]),
        ("label,key:ID(Cell)\np,a\nq,b\nq,c\n", ":END_ID(Cell),n:int,:START_ID(Cell)\nb,1,a\nc,1,b\n", {}, "abc"),
        (NODES, "node_id\tnode_id\na\tb\nb\tc\n", {}, "abc"),
    ],
)
def test_an_export_gives_the_chain_that_it_holds(nodes, edges, options, ids):
    write(nodes, edges)
    found = facts(read(directed=True, **options))
    assert (found["ids"], found["edges"]) == (list(ids), CHAIN)
    assert found["labels"][0] != found["labels"][1]


@pytest.mark.parametrize(
    ("nodes", "options", "phrase"),
    [
        (",account,label\n0,2,p\n1,0,q\n2,1,q\n", {}, "Name one with --id"),
        ("~id,kind,state:string\n0,a,OR\n1,b,ID\n2,a,WA\n", {"label": "state"}, "It has: ~id, kind, state:string"),
        ("who,y\n0,ok\n1,fraud\n2,fraud\n", {"label": "fraud"}, 'no column "fraud"'),
        ("id,x,label\n0,1 2,p\n1,12,q\n2,3,q\n", {}, '"1 2" in x is not a number'),
        ("id\tx\tlabel\n" + "".join(f"{n}\t{'512,' * (1 + n % 3)}700\t{n % 2}\n" for n in range(12)), {}, "x.json"),
    ],
)
def test_what_could_mean_two_things_is_refused(nodes, options, phrase):
    write(nodes, "u,v\n0,1\n")
    with pytest.raises(BadInput, match=phrase):
        read(**options)


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["0,1,0", "1,0,0.5", "0,0,1"], [[0, 1, 0], [1, 0, 0.5], [0, 0, 1]]),
        (["-1.5;2", "0;1", "3;4"], [[-1.5, 2], [0, 1], [3, 4]]),
        (["1,234,567", "12,000", "5"], [[1234567], [12000], [5]]),
        (["1 234 567", "- 12", "$ 5"], [[1234567], [-12], [5]]),
        (["F", "N", "T"], np.eye(3).tolist()),
        (["Ko\u0308ln", "Köln.", "ＫÖＬＮ"], [[1], [1], [1]]),
        (["F", "T", "t"], [[0], [1], [1]]),
        (["train", "test", "val"], None),
    ],
)
def test_a_cell_is_a_list_a_number_a_code_or_a_split(cells, expected):
    write("id\tx\tlabel\n" + "".join(f"{at}\t{cell}\t{at % 2}\n" for at, cell in enumerate(cells)), "u,v\n0,1\n")
    assert facts(read())["features"] == expected


def test_weights_take_the_decimal_mark_of_the_node_table():
    write("id;x;label\na;1,5;p\nb;2,5;q\n", "u;v;w\na;b;950\nb;a;1.200\n")
    assert facts(read(edge_weight="w", directed=True))["edges"] == [[0, 1200], [950, 0]]


@pytest.mark.parametrize("header", ["", "tx,f,g\n"])
def test_a_table_of_features_is_joined_by_id(header):
    write(NODES, "u,v\na,b\n")
    Path("x.csv").write_text(f"{header}c,5,6\na,1,2\nb,3,4\n")
    assert facts(read(feature_file="x.csv"))["features"] == [[1, 2], [3, 4], [5, 6]]
    Path("x.csv").write_text(",f,note,tx,g,\n0,5,x,c,6,\n1,1,y,a,2,\n2,3,z,b,4,\n")
    assert facts(read(feature_file="x.csv"))["features"] == [[1, 2], [3, 4], [5, 6]]
    Path("x.csv").write_text(f"{header}c,5,6\na,1,2\n")
    with pytest.raises(BadInput, match='no row for node "b"'):
        read(feature_file="x.csv")


@pytest.mark.parametrize("as_file", [False, True])
@pytest.mark.parametrize("index", ["named", "unnamed", "left over"])
def test_pandas_index_is_the_ids_or_nothing(index, as_file):
    edges, nodes = frames(small_graph(features=2))
    nodes = nodes.drop(columns="part").rename(columns={"id": "account"})
    given = {
        "named": nodes.set_index("account"),
        "unnamed": nodes.set_index("account").rename_axis(None),
        "left over": nodes,
    }[index]
    given.to_parquet("nodes.parquet")
    run = bronx_gnn.fit(bronx_gnn.Tables(edges, "nodes.parquet" if as_file else given, label="label"), **SHORT)
    assert run.predict()["node_id"].tolist() == nodes["account"].tolist()
    assert run.model().encoder.weight.shape[0] == 2
    assert run.predict(bronx_gnn.Tables(edges, given)).index.equals(given.index)


@pytest.mark.parametrize("by_arrow", [True, False])
def test_uuids_are_ids_and_come_back_as_they_were(cli, by_arrow):
    ids = [uuid.UUID(int=number * 7919**8) for number in range(20)]
    column = pa.array([each.bytes for each in ids], pa.uuid())
    nodes = pa.table({"id": column, "x": np.arange(20.0) % 7, "label": np.arange(20) % 2})
    pq.write_table(nodes, "nodes.csv", store_schema=by_arrow)
    pq.write_table(pa.table({"source": column[1:], "target": column[:-1]}), "edges.csv", store_schema=by_arrow)
    cli("run", *FLAGS, "--out", "run", *UNTRACKED).ok()
    assert sorted(pq.read_table("run/predictions.parquet")["node_id"].to_pylist()) == sorted(ids)
    cli("predict", "run", "--out", "p.csv", "--edges-out", "e.csv").ok()
    assert set(pd.read_csv("p.csv")["node_id"]) == set(pd.read_csv("e.csv")["source"]) == set(map(str, ids))


@pytest.mark.parametrize("zone", ["America/New_York", "offset"])
def test_a_bare_cut_off_is_in_the_columns_zone(zone):
    times = pd.Series(pd.to_datetime(["2024-01-31 22:00", "2024-02-01 01:00", "2024-02-29 23:00", "2024-03-01 01:00"]))
    nodes = pd.DataFrame({"id": range(4), "label": "a", "at": times.dt.tz_localize("America/New_York")})
    write(nodes.to_csv(index=False) if zone == "offset" else nodes.to_parquet(), "u,v\n0,1\n")
    assert splits(time="at", val_from="2024-02-01", test_from="2024-03-01") == [0, 1, 1, 2]
    assert splits(time="at", val_from="2024-02-01T00:00Z", test_from="2024-03-01T00:00Z") == [1, 1, 2, 2]


def test_dates_that_mean_none_are_in_no_split_and_mixed_zones_are_refused():
    cuts = {"time": "at", "val_from": "2024-02-01", "test_from": "2024-03-01"}
    write("id,label,at\n0,a,9999-12-31\n1,b,0001-01-01 00:00:00\n2,a,1600-01-01\n3,b,2024-03-05\n", "u,v\n0,1\n")
    assert splits(**cuts) == [-1, -1, 0, 2]
    write("id,label,at\n0,a,2024-01-01T00:00+01:00\n1,b,2024-06-01T00:00+02:00\n", "u,v\n0,1\n")
    with pytest.raises(BadInput, match="several zones"):
        read(**cuts)


def test_no_single_cell_makes_a_table_a_bag_of_words():
    rng = np.random.default_rng(0)
    nodes = pd.DataFrame(np.eye(120)[rng.integers(120, size=300)]).add_prefix("is")
    nodes = nodes.copy().assign(id=range(300), label=np.arange(300) % 2, amount=rng.integers(1, 900, 300))
    for first in (1, 0, -1):
        nodes.loc[0, "amount"] = first
        write(nodes.to_csv(index=False), "u,v\n0,1\n")
        assert not fitted(read()).features.is_bag_of_words
        write(nodes.drop(columns="amount").assign(is0=np.r_[first, np.zeros(299)]).to_csv(index=False), "u,v\n0,1\n")
        assert fitted(read()).features.is_bag_of_words


def test_two_huge_weights_leave_the_others_their_scale():
    write(
        "id,label\n" + "".join(f"{n},{n % 2}\n" for n in range(9)), "u,v,w\n0,1,3e38\n1,2,3e38\n2,3,1\n3,4,2\n4,5,3\n"
    )
    assert fitted(read(edge_weight="w")).relations[0].mean_weight == 2


def ring():
    nodes = torch.arange(120)
    x = torch.randn(120, 6, generator=torch.Generator().manual_seed(0))
    return x, torch.stack([nodes, (nodes + 3) % 120]), nodes % 3, nodes // 3 % 4


def read_graph(graph, **settings):
    naming, in_memory = describe(graph, Data(**settings))
    return ByNode(
        *Source.find(SettingsSources.checked(None, {}, naming), Inputs(in_memory=in_memory)).graphs().sections
    )


@pytest.mark.parametrize("blank", [-1, -100, -1.0, -100.0, math.nan])
def test_the_usual_codes_mean_no_label_in_arrays_and_files(blank):
    x, edges, y, _ = ring()
    labels = np.where(np.arange(120) < 60, y, blank)
    for graph in (
        read_graph(bronx_gnn.Arrays(edges, x, labels)),
        sources.load(Data(source=str(save_npz("g.npz", small_graph(120), labels=labels)))),
    ):
        assert (graph.classes, graph.labels.tolist()) == ([0, 1, 2], [*y[:60].tolist(), *[-1] * 60])


def test_pygs_other_forms_give_the_same_graph(capsys):
    from torch_geometric.data import Data as Pyg
    from torch_geometric.transforms import ToSparseTensor

    x, edges, y, fold = ring()
    x = x.half().float()
    masks = {"train_mask": fold < 2, "val_mask": fold == 2, "test_mask": fold == 3}
    expected = facts(read_graph(Pyg(x, edges, y=y, **masks)))
    indices = {name.replace("mask", "idx"): mask.nonzero()[:, 0] for name, mask in masks.items()}
    several = {name: torch.stack([mask.roll(1), mask], dim=1) for name, mask in masks.items()}
    for graph in (
        Pyg(x.half().to_sparse(), edges, y=y, **indices),
        Pyg(x, edges, y=y, **several),
        ToSparseTensor(layout=torch.sparse_csr)(Pyg(x, edges, y=y, **masks)),
    ):
        assert facts(read_graph(graph, split_seed=1)) == expected
    assert read_graph(Pyg(edge_index=edges[:, :100], y=y)).num_nodes == 120
    read_graph(Pyg(x, edges, y=y, train_mask=y < 2, pos=x))
    said = capsys.readouterr().err
    assert "left out of the graph: pos" in said
    assert "never learned: 2" in said


@pytest.mark.skipif(sys.version_info >= (3, 12), reason="DGL has no build for this Python")
def test_dgls_other_keys_are_read_or_named(monkeypatch):
    monkeypatch.setenv("DGLBACKEND", "pytorch")
    import dgl

    x, edges, y, _ = ring()
    graph = dgl.graph(tuple(edges))
    graph.ndata.update({"feature": x, "labels": y})
    with pytest.raises(BadInput, match="It has: feature, labels"):
        read_graph(graph)
    graph.ndata["label"] = y
    np.testing.assert_array_equal(read_graph(graph).features, x)


def test_a_frame_of_features_goes_by_its_index_and_its_names():
    x, edges, y, _ = ring()
    frame = pd.DataFrame(x.numpy(), columns=list("fedcba"))
    run = bronx_gnn.fit(bronx_gnn.Arrays(edges, frame, y, directed=True), **SHORT)
    shuffled = frame.sample(frac=1, random_state=0)[list("abcdef")]
    nodes = pd.DataFrame({"ids": np.arange(120) + 0, "labels": y})
    links = pd.DataFrame({"source": edges[0], "target": edges[1]})
    for graph in (
        bronx_gnn.Arrays(edges, shuffled, y),  # It says nothing of the direction, which is the run's.
        bronx_gnn.Tables(links, nodes, features=shuffled),
        bronx_gnn.Tables(links, pa.table(nodes), features=shuffled),
    ):
        np.testing.assert_allclose(run.predict(graph)["confidence"], run.predict()["confidence"], atol=1e-6)
    with pytest.raises(BadInput, match="lack the run's f"):
        run.predict(bronx_gnn.Arrays(edges, shuffled.drop(columns="f")))


def test_unix_times_in_a_matrix_keep_their_last_digits():
    _, edges, y, _ = ring()
    times = 1_700_000_000 + np.arange(120)
    shards = make_shards(read_graph(bronx_gnn.Arrays(edges, times[:, None], y)), "shards")
    nodes = make_trainer(shards)[0].feed.graph.nodes
    np.testing.assert_allclose(nodes.features[:, 0], ((times - times.mean()) / times.std())[nodes.ids], atol=1e-6)


def test_the_module_of_a_run_takes_the_columns_in_the_tables_order():
    edges, nodes = frames(small_graph(features=3))
    nodes = nodes[["id", "label", "f2", "f0", "f1"]].sort_values("id")
    settings = {"model.kind": "gcn", "data.scaling": "none", "train.epochs": 20}
    run = bronx_gnn.fit(bronx_gnn.Tables(edges, nodes, label="label"), settings=settings, experiment=None)
    edge_index = torch.tensor(np.stack(small_graph(features=3).incoming.nonzero())).long()
    logits, _ = run.model()(torch.tensor(nodes.iloc[:, 2:].to_numpy()), edge_index, samples=1)
    assert [run.classes[at] for at in logits[:, 0].argmax(1)] == run.predict()["prediction"].tolist()


def test_a_folder_from_ogbs_own_saver_is_read_and_its_pickle_cannot_run_code():
    graph = small_graph()
    saver = ogb_package._import("ogb.io").DatasetSaver("ogbn-mine", is_hetero=False, version=1, root="saved")
    saver.save_graph_list(
        [{"edge_index": np.stack(graph.incoming.nonzero()), "num_nodes": 200, "node_feat": graph.features}]
    )
    saver.save_target_labels(graph.labels[:, None])
    saver.save_split(
        {name: np.flatnonzero(graph.split == at) for at, name in enumerate(("train", "valid", "test"))}, "random"
    )
    found = sources.load(Data(source=saver.dataset_dir))
    assert (found.split.tolist(), found.labels.tolist()) == (graph.split.tolist(), graph.labels.tolist())

    class Trap:
        def __reduce__(self):
            return os.mkdir, ("sprung",)

    torch.save({"train": Trap()}, Path(saver.dataset_dir, "split/random/split_dict.pt"))
    with pytest.raises(BadInput, match="is not loaded"):
        sources.load(Data(source=saver.dataset_dir))
    assert not Path("sprung").exists()


def test_a_cut_that_leaves_the_last_parts_empty_is_made_all_the_same(cli):
    star = np.zeros((70, 70), bool)
    star[0, 1:] = True
    cli("partition", save_npz("g.npz", small_graph(70), **sparse_arrays("adj", star)), "--parts", 64, "--out", "s").ok()
    summary = json.loads(cli("inspect", "s", "--json", "--verify").ok().out)
    assert (len(summary["parts"]), summary["nodes"]) == (64, 70)


def test_plain_ascii_is_not_reported_as_a_legacy_encoding(cli):
    write("id,x,label\na,1,u\nb,2,v\n", "source,target\na,b\n")
    said = cli("partition", *FLAGS, "--out", "shards").ok().err
    assert "nodes.csv: 2 rows" in said
    assert "edges.csv: 1 row" in said
