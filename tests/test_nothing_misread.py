"""Every row is read or counted, no marker becomes a class, and no amount is taken for a word."""

import csv
import datetime
import io
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import scipy.sparse
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import bronx_gnn
from bronx_gnn.config.schema import Data
from bronx_gnn.datasets import sources
from bronx_gnn.errors import BadInput
from bronx_gnn.storage import text
from tests.graphs import fitted, save_npz
from tests.tables import FLAGS, facts, read, write

RING = np.stack([np.arange(60), np.roll(np.arange(60), 1)])
PIECES = [*"#%\"',;|\t \n\r\ue000é1x", "//", "```", "# ", "\n# ", "\n% ", "\n\n", "source", "memo"]
any_text = st.lists(st.sampled_from(PIECES), max_size=5).map("".join) | st.text(
    st.characters(codec="utf-8"), max_size=4
)


def as_csv(rows, **dialect):
    out = io.StringIO()
    csv.writer(out, **dialect).writerows(rows)
    return out.getvalue()


def read_and_skipped(said, file):
    line = next(line for line in said.splitlines() if line.startswith(("nodes", "edges")) and file in line)
    skipped = sum(map(int, re.findall(r"(\d+) rows? skipped", line)))
    return int(re.search(r": (\d+) rows?, ", line.rpartition(")")[2])[1]), skipped


@settings(max_examples=300)
@given(
    memos=st.lists(st.tuples(any_text, any_text), min_size=1, max_size=8),
    place=st.integers(0, 2),
    delimiter=st.sampled_from(",;\t|"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    block=st.sampled_from([5, 40, 1 << 22]),
)
def test_every_edge_is_read_whatever_text_stands_beside_it(memos, place, delimiter, quoting, block, monkeypatch):
    rows = [["source", "target", "memo", "more"], *([at, at + 1, *each] for at, each in enumerate(memos))]
    rows = [[*row[:place], row[2], *row[place:2], row[3]] for row in rows]
    nodes = "id,label\n" + "".join(f"{at},{'ab'[at % 2]}\n" for at in range(9))
    write(nodes, as_csv(rows, delimiter=delimiter, quoting=quoting))
    monkeypatch.setattr(text, "_BLOCK", block)
    graph = read(directed=True, encoding="utf-8")
    assert np.argwhere(graph.incoming.toarray()).tolist() == [[at + 1, at] for at in range(len(memos))]


@settings(max_examples=300)
@given(rows=st.lists(st.tuples(any_text, any_text), max_size=8), block=st.sampled_from([5, 1 << 22]))
def test_rows_read_and_rows_reported_add_up_to_rows_written(rows, block, monkeypatch, capsys):
    """Any text may stand where an id should. Such an edge is dropped, and counted like the rest."""
    rows = [("a", "b"), *(row for row in rows if all(cell.strip() for cell in row) or not "".join(row))]
    write("id,label\na,x\nb,y\n", as_csv([("source", "target"), *rows]))
    monkeypatch.setattr(text, "_BLOCK", block)
    capsys.readouterr()
    read(data_unknown_nodes="drop", encoding="utf-8")
    assert sum(read_and_skipped(capsys.readouterr().err, "edges.csv")) == len(rows)


def test_rows_that_are_not_data_are_counted_in_every_file_of_a_table(capsys):
    write("id,label\n1,a\n# 2,b\n3,b\n", "u,v\n1,3\n,\nu,v\n#x\n")
    Path("more.csv").write_text("u,v\n3,1\n# 1,2\n% 2,3\n")
    read(edges=["edges.csv", "more.csv"])
    said = capsys.readouterr().err
    assert read_and_skipped(said, "nodes.csv") == (2, 1)
    assert read_and_skipped(said, "more.csv") == (2, 5)


def test_a_stray_quote_does_not_swallow_the_rows_up_to_the_next():
    write("id,label\n1,a\n2,b\n3,a\n", 'u,v,memo\n1,2,"big\n2,3,x\n3,1,"gift"\n')
    with pytest.raises(BadInput, match="line 2: a quote is opened and not closed"):
        read()


@pytest.mark.parametrize("columns", ["index customer_id x", "level_0 x account", "row x customer", "id x node_id"])
def test_row_numbers_beside_other_ids_that_the_edges_fit_are_refused(columns):
    first, *others = columns.split()
    rival = next(name for name in others if name != "x")
    ids = np.random.default_rng(0).permutation(24)
    nodes = pd.DataFrame({first: range(24), rival: ids, "x": 0.5, "label": ids % 2})
    write(nodes[[first, *others, "label"]].to_csv(index=False), "u,v\n0,1\n")
    with pytest.raises(BadInput, match=f'either "{first}" or "{rival}"'):
        read()
    assert read(id=rival).ids.to_pylist() == ids.tolist()
    write(nodes.assign(**{rival: ids + 1000}).to_csv(index=False), "u,v\n0,1\n")
    assert read().ids.to_pylist() == list(range(24))


@pytest.mark.parametrize("given", ["table", "table/data", "table/data/zone=a", "."])
@pytest.mark.parametrize(
    ("mark", "name"),
    [
        ("_delta_log/0.json", "Delta Lake"),
        (".hoodie/hoodie.properties", "Hudi"),
        ("metadata/v1.metadata.json", "Iceberg"),
    ],
)
def test_a_folder_that_keeps_deleted_rows_is_refused(cli, mark, name, given):
    write("id,label\n1,a\n2,b\n")
    pq.write_to_dataset(pa.table({"u": [1], "v": [2], "zone": ["a"]}), "lake/table/data", ["zone"])
    Path("lake/table", mark).parent.mkdir()
    Path("lake/table", mark).write_text("{}")
    cause = "cannot be read" if (name, given) == ("Delta Lake", "table") else "Export"  # It goes by its empty log.
    cli("partition", *FLAGS[2:], "--edges", f"lake/{given}", "--out", "shards").refused(name, cause)


def test_sparks_times_do_not_wrap_round():
    times = [datetime.datetime(*day) for day in ((2024, 1, 1), (9999, 12, 31), (1600, 1, 1))]
    nodes = pa.table({"id": [1, 2, 3], "label": ["a", "b", "a"], "until": times})
    pq.write_table(nodes, "nodes.parquet", use_deprecated_int96_timestamps=True, store_schema=False)
    write(edges="u,v\n1,2\n")
    days = [(time - datetime.datetime(1970, 1, 1)).days for time in times]
    np.testing.assert_array_equal(read(nodes="nodes.parquet").columns[0].values[:, 0], [days[0], np.nan, days[2]])


def write_labels(cells):
    write(pd.DataFrame({"id": range(len(cells)), "x": 0.5, "label": cells}).to_csv(index=False), "u,v\n0,1\n")


@pytest.mark.parametrize(
    ("others", "marker"),
    [(["cat", "dog"], "NA"), (["fraud"], "NA"), (["yes", "no"], "Unknown"), ([0, 1], -1), (["a", "b"], "?")],
)
def test_a_label_that_could_mean_none_is_refused_with_both_cures(others, marker):
    write_labels([*others, marker])
    with pytest.raises(
        BadInput, match=re.escape(f"tables.unlabelled={marker}. For a class, set tables.classes={marker}")
    ):
        read()
    assert facts(read(unlabelled=str(marker).lower()))["labels"] == [*others, None]
    assert facts(read(classes=str(marker)))["labels"] == [*others, marker]


def test_a_runs_own_classes_stay_classes_and_a_new_marker_is_refused():
    write_labels(["EU", "NA", "NULL"] * 20)
    tables = bronx_gnn.Tables("edges.csv", "nodes.csv", label="label", classes=["NA", "null"])
    run = bronx_gnn.fit(tables, settings={"train.epochs": 1}, experiment=None)
    assert run.predict(bronx_gnn.Tables("edges.csv", "nodes.csv"))["label"].tolist() == ["EU", "NA", "NULL"] * 20
    write_labels(["EU", "NA", "unknown"] * 20)
    with pytest.raises(BadInput, match='"unknown" in label'):
        bronx_gnn.fit(bronx_gnn.Tables("edges.csv", "nodes.csv"), init_from=run, experiment=None)


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32])
def test_nan_that_was_cast_to_an_integer_is_a_blank(dtype):
    labels = torch.arange(60, dtype=dtype) % 2
    labels[::10] = torch.iinfo(dtype).min
    run = bronx_gnn.fit(bronx_gnn.Arrays(RING, None, labels), settings={"train.epochs": 1}, experiment=None)
    assert (run.classes, run.predict()["label"].isna().sum()) == ([0, 1], 6)
    assert sources.load(Data(source=str(save_npz("g.npz", labels=np.resize(labels, 200))))).classes == [0, 1]
    write(pd.DataFrame({"id": range(60), "x": labels, "label": ["a", "b", "c"] * 20}).to_csv(index=False), "u,v\n0,1\n")
    assert np.isnan(read().columns[0].values).sum() == 6


def test_markers_among_the_text_labels_of_an_archive():
    assert sources.load(Data(source=str(save_npz("g.npz", labels=["a", "b", "nan", ""] * 50)))).classes == ["a", "b"]
    with pytest.raises(BadInput, match='"NA" could be a class'):
        sources.load(Data(source=str(save_npz("g.npz", labels=["a", "b", "NA", ""] * 50))))


@pytest.mark.parametrize(
    "cells",
    [
        ["a|b", "b", "[]", "NA"],
        ["{a,b}", "{b,NULL}", "{}", r"\N"],
        ["['a', 'b']", "b", "[]", "nan"],
        ["a;b", "b", "()", "NULL"],
    ],
)
def test_empty_lists_and_markers_are_no_labels(cells):
    write_labels(cells)
    graph = read(data_task="multilabel")
    assert (graph.classes, graph.labels.tolist()) == (["a", "b"], [[1, 1], [0, 1], [0, 0], [-1, -1]])


@pytest.mark.parametrize("cells", [["EU|NA", "EU", "NA"], ["EU", "EU", "none"]])
def test_a_marker_that_could_be_one_of_several_labels_is_refused(cells):
    write_labels(cells)
    with pytest.raises(BadInput, match=f"tables.classes={cells[-1]}"):
        read(data_task="multilabel")
    assert read(data_task="multilabel", classes=cells[-1]).classes == ["EU", cells[-1]]


def test_each_column_of_a_matrix_of_labels_keeps_its_place():
    matrix = (np.random.default_rng(0).random((60, 4)) < 0.4) * [1, 0, 1, 1]
    options = {"settings": {"train.epochs": 1, "data.task": "multilabel"}, "experiment": None}
    run = bronx_gnn.fit(bronx_gnn.Arrays(RING, None, matrix), **options)
    predictions = run.predict()
    assert (run.classes, np.stack(predictions["probabilities"]).shape) == ([0, 1, 2, 3], (60, 4))
    assert list(map(list, predictions["label"])) == [np.flatnonzero(row).tolist() for row in matrix]
    write_labels(list(map(str, matrix.tolist())))
    assert read(data_task="multilabel").labels.tolist() == matrix.tolist()


def amounts_in(matrix, form):
    nodes = pd.DataFrame({"id": range(len(matrix)), "label": np.arange(len(matrix)) % 2})
    if form == "columns":
        write(nodes.join(pd.DataFrame(matrix).add_prefix("c")).to_csv(index=False), "u,v\n0,1\n")
        return list(fitted(read()).features.amounts)
    write(nodes.to_csv(index=False), "u,v\n0,1\n")
    np.save("x.npy", matrix)
    scipy.sparse.save_npz("x.npz", scipy.sparse.csr_array(matrix))
    return list(fitted(read(feature_file=form)).features.amounts)


@pytest.mark.parametrize("form", ["x.npy", "x.npz", "columns"])
def test_amounts_that_are_never_negative_are_told_from_codes_and_words(form):
    rng = np.random.default_rng(0)
    codes = np.eye(150)[rng.integers(150, size=400)]
    counts = rng.poisson(0.7 / np.arange(1, 151), (400, 150))
    weights = counts / np.linalg.norm(counts + 1e-9, axis=1, keepdims=True)
    income, age = rng.lognormal(10, 0.6, 400), rng.integers(18, 80, 400)
    share, children = rng.random(400), rng.poisson(2.5, 400)
    gains = rng.integers(100, 9000, 400) * (rng.random(400) < 0.1)
    for words, amounts in (
        (codes, [income, age, share, children, gains]),
        (counts, [income, age, share, gains]),
        (weights, [income, age, children, gains]),
    ):
        assert amounts_in(words, form) == []
        assert amounts_in(np.column_stack([words, *amounts]), form) == list(range(150, 150 + len(amounts)))


def test_a_matrix_of_codes_and_amounts_is_learned_from():
    rng = np.random.default_rng(0)
    income = rng.lognormal(10, 0.6, 1200)
    matrix = np.column_stack([np.eye(120)[rng.integers(120, size=1200)], income])
    graph = bronx_gnn.Arrays(rng.integers(1200, size=(2, 2400)), matrix, income > np.median(income))
    assert bronx_gnn.fit(graph, settings={"train.epochs": 30}, experiment=None).metrics["test/auroc"] > 0.95


@pytest.mark.parametrize("name", ["cora", "citeseer", "pubmed", "coauthor-cs", "amazon-photo"])
def test_the_words_of_published_graphs_stay_words(real_data, name):
    assert fitted(sources.load(Data(source=name))).features.is_bag_of_words
