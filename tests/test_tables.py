"""Reading users' tables."""

import csv
import functools
import gzip
import io
import json
import lzma
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import scipy.sparse
import scipy.stats
from hypothesis import given
from hypothesis import strategies as st

from bronx_gnn.errors import BadInput
from bronx_gnn.partition.read.shards import Shards
from bronx_gnn.storage import text
from tests.graphs import make_trainer
from tests.tables import EDGES, FLAGS, NODES, facts, read, splits, write

IDS = ["007", "NA", "9999999999999999999", "d", "e"]


def rewritten(content, change=lambda cell: cell, **dialect):
    out = io.StringIO()
    rows = [[change(cell) for cell in row] for row in csv.reader(io.StringIO(content))]
    csv.writer(out, **{"lineterminator": "\n", **dialect}).writerows(rows)
    return out.getvalue()


def below_the_header(content, line):
    header, first, rest = content.split("\n", 2)
    return f"{header}\n{first}\n{line}\n{rest}"


def test_the_clean_tables_give_the_graph_worked_out_by_hand(capsys):
    write()
    found = facts(read(edge_weight="weight", drop_columns="age"))
    assert found["ids"] == IDS
    assert found["labels"] == ["spam", "ham", None, "spam", "ham"]
    assert found["edges"] == [
        [0, 1.5, 0, 0, 4],
        [1.5, 0, 2, 0, 0],
        [0, 2, 0, 0, 0],
        [0, 0, 0, 0, 0.25],
        [4, 0, 0, 0.25, 0],
    ]
    # score, member, and then köln, oslo and paris.
    assert found["features"] == [
        [0.5, 1, 1, 0, 0],
        [1.25, 0, 0, 0, 1],
        [-2.75, 1, 1, 0, 0],
        [1000.5, 0, 0, 1, 0],
        [3, 1, 0, 1, 0],
    ]
    said = capsys.readouterr().err
    for phrase in ("named by id", "ham 50.0%", "1 unlabelled", "categorical: city (3)", "(an id or a name): name"):
        assert phrase in said
    assert [row[:2] for row in facts(read())["features"]] == [[31, 0], [45, 0], [38, 1], [28, 0], [60, 0]]


VARIANTS = {
    "tabs": lambda content: rewritten(content, delimiter="\t"),
    "bars": lambda content: rewritten(content, delimiter="|"),
    "spaces": lambda content: rewritten(content, delimiter=" ", quoting=csv.QUOTE_ALL),
    "decimal commas": lambda content: rewritten(content, lambda cell: cell.replace(".", ","), delimiter=";"),
    "quoted decimal commas": lambda content: rewritten(content, lambda cell: cell.replace(".", ",")),
    "thousands": lambda content: content.replace("1000.5", '"1,000.5"'),
    "excel's hint": lambda content: "sep=;\n" + rewritten(content, delimiter=";"),
    "all quoted": lambda content: rewritten(content, quoting=csv.QUOTE_ALL),
    "bom and crlf": lambda content: "\ufeff" + content.replace("\n", "\r\n"),
    "cr": lambda content: content.replace("\n", "\r"),
    "no last newline": str.rstrip,
    "utf-16": lambda content: content.encode("utf-16"),
    "utf-16 with no mark": lambda content: content.encode("utf-16-be"),
    "windows-1252": lambda content: content.encode("cp1252"),
    "gzip": lambda content: gzip.compress(content.encode()),
    "upper-case header": lambda content: re.sub(".*", lambda line: line[0].upper(), content, count=1),
    "upper-case truth": lambda content: content.replace("true", "TRUE").replace("false", "No"),
    "stray spaces": lambda content: rewritten(content, lambda cell: f" {cell}  "),
    "space after commas": lambda content: re.sub(r",(?! TX)", ", ", content),
    "titles": lambda content: "Export of 3 May, by Al\nDraft\n\n" + content,
    "padded title": lambda content: "Report" + "," * content.split("\n")[0].count(",") + "\n" + content,
    "comments": lambda content: '# one, two, "three\n#four\n' + below_the_header(content, "# a, b, c") + "#end\n",
    "commented header": lambda content: "# " + content,
    "empty rows": lambda content: "\n" + below_the_header(content, "\n  \n,,") + ",,,,,,\n\n",
    "header again": lambda content: below_the_header(content, content.split("\n")[0]),
    "trailing delimiters": lambda content: content.replace("\n", ",\n"),
    "row numbers": lambda content: pd.read_csv(io.StringIO(content), dtype=str, keep_default_na=False).to_csv(),
    "accounts' negatives": lambda content: content.replace("-2.75", "(2.75)"),
    "full-width digits": lambda content: content.replace("1.5", "１.５").replace("45", "４５"),
    "fenced": lambda content: f"```csv\n{content}```\n",
    "a total": lambda content: content + "Total,,164,1002.5,,,\n" * content.startswith("id"),
    "a column called #": lambda content: "#" + VARIANTS["row numbers"](content),
    "NA for a blank": lambda content: content.replace("Dow,,", "Dow,N/A,"),
}


@pytest.mark.parametrize("block", [1 << 22, 7])
@pytest.mark.parametrize("variant", VARIANTS)
def test_a_file_as_people_save_it_gives_the_clean_files_graph(variant, block, monkeypatch):
    write()
    expected = facts(read(edge_weight="weight"))
    write(*map(VARIANTS[variant], (NODES, EDGES)))
    monkeypatch.setattr(text, "_BLOCK", block)
    assert facts(read(edge_weight="weight")) == expected


@pytest.mark.parametrize(
    "edges",
    [
        "1,2\n3,1\n",
        "a,b\n1,2\n3,1\n",
        "# Directed graph\n# FromNodeId\tToNodeId\n1\t2\n3\t1\n",
        "% sym unweighted\n  1   2  9\n 3 \t1 9 \n",
        "Edge list\nfirst second\n1 2\n3 1\n",
        "when,dst,src\n1,2,1\n1,1,3\n",
        "edge,payer,payee\n70,1,2\n71,3,1\n",
        ",a,b\n0,1,2\n1,3,1\n",
    ],
)
def test_edge_lists_with_and_without_a_header(edges):
    write("id,label\n1,a\n2,b\n3,a\n", edges)
    found = facts(read(directed=True))
    assert (found["ids"], found["edges"]) == ([1, 2, 3], [[0, 0, 1], [1, 0, 0], [0, 0, 0]])


def test_repeats_add_up_but_a_pair_listed_both_ways_does_not_count_double(capsys):
    write("id,label\na,x\nb,y\nc,x\n", "u,v,w\na,b,1\na,b,2\nb,c,5\nc,b,5\nc,c,9\na,c,0\n")
    assert facts(read(edge_weight="w"))["edges"] == [[0, 3, 0], [3, 0, 5], [0, 5, 0]]
    assert "1 repeats merged" in capsys.readouterr().err
    assert facts(read(edge_weight="w", directed=True))["edges"] == [[0, 0, 0], [3, 0, 5], [0, 5, 0]]


id_text = st.text(
    st.characters(codec="utf-8", exclude_categories=("Cc", "Cf", "Co", "Zl", "Zp", "Zs")), min_size=1, max_size=6
)


@given(
    st.lists(
        id_text | st.integers().map(str) | st.sampled_from(["a,b", 'a"b', "a\nb", "#tag", "nan", "1e3"]),
        min_size=4,
        max_size=9,
        unique=True,
    )
)
def test_any_ids_come_back_exactly(ids):
    ids = ["first", *(each for each in ids if each.strip("#%/"))]
    nodes = pd.DataFrame({"id": ids, "label": ["x", "y"] * (len(ids) // 2) + ["x"] * (len(ids) % 2)})
    write(nodes.to_csv(index=False), pd.DataFrame({"source": ids[1:], "target": ids[:-1]}).to_csv(index=False))
    found = facts(read(directed=True))
    assert found["ids"] == ids
    assert found["edges"] == np.eye(len(ids), k=1, dtype=bool).tolist()


def test_parquet_keeps_its_types_and_a_hive_folder_reads_as_one_table():
    ids = pa.array([2**63 + 5, 2**53 + 1, 7, 8], pa.uint64())
    columns = {"id": ids, "label": [True, False, None, True], "embedding": [[1.0, 2], [3, 4], [5, 6], [7, 8]]}
    pq.write_to_dataset(pa.table(columns | {"zone": ["007", "007", "08", "08"]}), "nodes", ["zone"])
    Path("nodes/_SUCCESS").touch()
    write(edges=f"a,b\n{2**63 + 5},{2**53 + 1}\n")
    graph = read(nodes="nodes", categorical="zone")
    found = facts(graph)
    assert (graph.ids.type, found["ids"], found["labels"]) == (pa.uint64(), ids.to_pylist(), columns["label"])
    assert found["features"] == [[1, 2, 1, 0], [3, 4, 1, 0], [5, 6, 0, 1], [7, 8, 0, 1]]
    assert graph.columns[1].values.unique().to_pylist() == ["007", "08"]
    assert np.argwhere(found["edges"]).tolist() == [[0, 1], [1, 0]]


def test_features_from_npy_npz_and_json_are_the_same():
    write()
    matrix = np.array([[1, 0, 1], [0, 0, 0], [0, 1, 0], [0, 0, 0], [1, 1, 0]], np.float32)
    np.save("x.npy", matrix)
    scipy.sparse.save_npz("x.npz", scipy.sparse.coo_array(matrix))
    Path("x.json").write_text(json.dumps({"e": [1, 0, 1], "007": [2.0, 0], IDS[2]: [1], "NA": []}))
    for file in ("x.npy", "x.npz", "x.json"):
        assert facts(read(feature_file=file))["features"] == matrix.tolist()
        assert (
            facts(read(feature_file=file, feature_columns="member"))["features"]
            == np.c_[[1, 0, 1, 0, 1], matrix].tolist()
        )
    assert read(data_features="none").features is None


def test_ids_names_local_dates_and_copies_of_the_label_are_features_only_if_asked():
    rng, rows = np.random.default_rng(0), np.arange(60)
    columns = {"id": rows, "label": np.array(list("abc"))[rows % 3], "amount": rng.integers(10**6, size=60)}
    unfit = {"code": rows % 3, "userId": rows // 2, "row": rows + 1, "phone": rng.integers(10**15, 10**16, size=60)}
    unfit |= {"bio": [f"text {row}" for row in rows], "seen": "31/01/2024", "Full Name": ["Al", "Bo"] * 30}
    write(pd.DataFrame(columns | unfit).to_csv(index=False), "a,b\n0,1\n")
    assert [raw.column.name for raw in read().columns] == ["amount"]
    assert [raw.column.name for raw in read(feature_columns="code,amount").columns] == ["amount", "code"]


@pytest.mark.parametrize(
    ("cells", "labels"),
    [
        ("10,9,,NaN", [10, 9, None, None]),
        ("1.0,-1,,1", [1, -1, None, 1]),
        ("+,-,-,+", ["+", "-", "-", "+"]),
        (r"cat,\N,NULL,dog,NaN", ["cat", None, None, "dog", None]),
        ("yes,NA,no,n/a", ["yes", None, "no", None]),
        (f"0,{-(2**63)},1,{-(2**31)}", [0, None, 1, None]),
        ("TRUE,false,,True", [True, False, None, True]),
        ("True,false,1,0", [True, False, True, False]),
        ("1 2,12,12,1 2", ["1 2", "12", "12", "1 2"]),
        ("NA,EU,,EU", ["NA", "EU", None, "EU"]),
        ("Spam,spam,ham,spam", ["spam", "spam", "ham", "spam"]),
        ("01,1,02,01", ["01", "1", "02", "01"]),
    ],
)
def test_labels_are_numbers_truth_values_or_text(cells, labels):
    write("id,label\n" + "".join(f"n{at},{cell}\n" for at, cell in enumerate(cells.split(","))), "a,b\nn0,n1\n")
    graph = read()
    assert [(each, type(each)) for each in facts(graph)["labels"]] == [(each, type(each)) for each in labels]
    assert graph.classes == sorted(graph.classes)


def test_splits_by_column_and_by_time():
    rows = ["1,a,Train,2020-05-01,3", "2,b,train,2020-12-31T23:00,4", "3,a,valid,2021-01-01,5", "4,b,TEST,2022-03-01,9"]
    write("\n".join(["id,label,part,day,year", *rows, "5,,test,2022-03-01,9", "6,a,,,"]), "a,b\n1,2\n")
    by_day, by_year = (
        {"time": "day", "val_from": "2021-01-01", "test_from": "2022"},
        {"time": "year", "val_from": 5, "test_from": 9},
    )
    for options in ({"split": "part"}, by_day, by_year):
        assert splits(**options) == [0, 0, 1, 2, -1, -1]


def test_the_seeded_split_is_stratified_and_hardly_moves_as_the_graph_grows():
    def split_of(nodes, **options):
        write(nodes.to_csv(index=False), "a,b\n0,1\n")
        graph = read(**options)
        return pd.Series(graph.split, graph.ids.to_pylist()).sort_index()

    nodes = pd.DataFrame({"id": range(1100), "label": ["rare", *["usual"] * 99] * 11})
    split = split_of(nodes[:1000])
    assert np.bincount(split[::100]).tolist() == [6, 2, 2]
    assert np.bincount(split).tolist() == [600, 200, 200]
    assert split_of(nodes[:1000].sample(frac=1, random_state=0)).equals(split)
    assert (split_of(nodes)[:1000] == split).mean() > 0.97
    assert (split_of(nodes[:1000], data_split_seed=1) == split).mean() < 0.6


def test_unknown_nodes_are_dropped_or_added_when_asked():
    write("id,x,label\n1,5,a\n2,7,b\n", "a,b\n1,2\n2,9\nz,9\n")
    assert facts(read(data_unknown_nodes="drop"))["edges"] == [[0, 1], [1, 0]]
    found = facts(read(data_unknown_nodes="add", directed=True))
    assert (found["ids"], found["labels"], found["features"]) == (
        ["1", "2", "z", "9"],
        ["a", "b", None, None],
        [[5, 0], [7, 0], [6, 1], [6, 1]],
    )
    assert np.argwhere(found["edges"]).tolist() == [[1, 0], [3, 1], [3, 2]]


@pytest.mark.parametrize(
    ("nodes", "edges", "flags", "phrases"),
    [
        (NODES, "# a\n" + EDGES + "\nd,u_77,1\nu_78,e,1\n", (), ['edges.csv, line 8: node "u_77"', "2 such edges"]),
        (NODES, EDGES.replace("e,007", "e,7"), (), ['line 5: node "7"', 'There is a "007"']),
        ("id,label\n1,a\n2,b\n", "8,9\n1,2\n", (), ['line 1: node "8"']),
        ("id,new,label\n8,1,a\n9,2,b\n", "a,b\n1,2\n", (), ["try --id new"]),
        (NODES + "\nd,Al,1,1,true,Oslo,ham\n", EDGES, (), ['nodes.csv, line 8: "d" in id', "line 5 too"]),
        (NODES.replace("\nd,", "\n,"), EDGES, (), ["line 5", "is blank"]),
        (NODES.replace("45", "4S"), EDGES, (), ['line 3: "4S" in age is not a number']),
        (NODES.replace("45", "inf"), EDGES, (), ["line 3", "infinite"]),
        (NODES.replace("3.0", '"3,5"'), EDGES, (), ['line 6: "3,5" in score']),
        ('id,x,label\n1,"1,234",a\n2,7,b\n', "a,b\n1,2\n", (), ['line 2: "1,234"', "tables.decimal"]),
        (NODES.replace("Bo Li", "Li, Bo"), EDGES, (), ["line 3: 8 cells where the table has 7"]),
        (NODES.replace("Di Eco", '"Di Eco'), EDGES, (), ["line 5", "not closed"]),
        (NODES[:-9], EDGES, (), ["line 6: 6 cells"]),
        (NODES.replace("age", "score"), EDGES, (), ['two columns named "score"']),
        (NODES, EDGES, ("--label", "lable"), ['no column "lable"', "city, label"]),
        (NODES, EDGES, ("--label", "score"), ['"0.5" in score is not a class', "data.task=regression"]),
        (NODES, EDGES, ("--feature-columns", "label"), ["cannot be a feature"]),
        (NODES, EDGES, ("--split", "city"), ['line 2: "Köln" in city is not a split']),
        (
            "id,t,label\n1,01/02/2024,a\n",
            "a,b\n",
            ("--time", "t", "--val-from", "2024", "--test-from", "2025"),
            ["ISO"],
        ),
        (NODES, EDGES.replace("0.25", "-1"), ("--edge-weight", "weight"), ['line 4: "-1" in weight']),
        ("id,label\n1,a\n2,b\n", "k,l,m\n1,2,1\n", (), ["--edge-columns"]),
        ("id,label\n1,a\n2,a\n", "a,b\n1,2\n", (), ["only the class"]),
        ("id,label\n" + "".join(f"{n},c{n}\n" for n in range(10_001)), "a,b\n1,2\n", (), ["10,001 classes"]),
        ("", EDGES, (), ["nodes.csv is empty"]),
        ("id,label\n", EDGES, (), ["no rows"]),
        (b"PK\x03\x04", EDGES, (), ["spreadsheet"]),
        (b"PAR1 cut short", EDGES, (), ["cannot be read as a table"]),
        (gzip.compress(NODES.encode())[:-20], EDGES, (), ["cannot be read"]),
        (NODES, EDGES, ("--edges", "absent.csv"), ["absent.csv cannot be read"]),
        (NODES, EDGES, ("cora",), ["not both"]),
    ],
    ids=lambda value: value[0][:30] if isinstance(value, list) else "",
)
def test_what_is_wrong_or_ambiguous_is_refused_with_its_place(cli, nodes, edges, flags, phrases):
    write(nodes, edges)
    cli("partition", *FLAGS, *flags, "--out", "shards").refused(*phrases)
    assert not Path("shards").exists()


@pytest.mark.parametrize(
    ("name", "make", "phrase"),
    [
        ("x.npy", lambda: np.save("x.npy", np.ones((4, 2))), "each of the 5 nodes"),
        ("x.npy", lambda: np.save("x.npy", np.array([{}] * 5)), "cannot be read"),
        ("x.npy", lambda: np.save("x.npy", np.full((5, 2), np.nan)), "is nan"),
        ("x.npz", lambda: np.savez("x.npz", np.ones((5, 2))), "save_npz"),
        ("x.json", lambda: Path("x.json").write_text('{"zz": [1]}'), '"zz" is not a node'),
        ("x.json", lambda: Path("x.json").write_text('{"d": [1], "d": [2]}'), '"d" appears twice'),
        ("x.json", lambda: Path("x.json").write_text('{"d": [0.5]}'), "feature indices"),
        ("x.json", lambda: Path("x.json").write_text('{"d": [99999999999]}'), "below 1,000,000"),
        ("x.json", lambda: Path("x.json").write_text('{"d":\n[1,]}'), "line 2"),
    ],
)
def test_a_bad_feature_file_is_refused(name, make, phrase):
    write()
    make()
    with pytest.raises(BadInput, match=phrase):
        read(feature_file=name)


def test_a_line_without_end_is_refused(monkeypatch):
    monkeypatch.setattr(text, "_BLOCK", 10)
    monkeypatch.setattr(text, "MAX_LINE_CHARACTERS", 100)
    write("x" * 200)
    with pytest.raises(BadInput, match="line of over 100"):
        read()


def features_after_partitioning(cli, *flags):
    cli("partition", *FLAGS, *flags, "--out", "shards", "--overwrite").ok()
    nodes = make_trainer(Shards.open(Path("shards")))[0].feed.graph.nodes
    rows = nodes[nodes.ids.argsort()].features
    return scipy.sparse.csr_array((rows.values, rows.pattern.columns, rows.pattern.offsets)).toarray()


def test_a_bag_of_words_is_scaled_alike_from_columns_and_from_a_file_and_other_numbers_are_centred(cli):
    words = (np.random.default_rng(0).random((40, 120)) < 0.1).astype(np.float32)
    nodes = (
        pd.DataFrame(words)
        .rename(columns="w{:03}".format)
        .assign(id=range(40), label=["a", "b"] * 20, year=[2000, 2010] * 10 + [2005] * 20)
    )
    write(nodes.to_csv(index=False), "a,b\n0,1\n")
    scipy.sparse.save_npz("x.npz", scipy.sparse.csr_array(words))

    scaled = functools.partial(features_after_partitioning, cli)
    for flags in (("--drop-columns", "year"), ("--feature-file", "x.npz")):
        np.testing.assert_allclose(scaled(*flags), words / np.linalg.norm(words, axis=1, keepdims=True))
    expected = np.c_[scipy.stats.zscore(nodes["year"]), words]
    np.testing.assert_allclose(scaled("--feature-file", "x.npz", "--feature-columns", "year"), expected, atol=1e-6)


def test_amounts_in_a_sparse_matrix_are_standardised_and_go_through_bins_and_a_common_word_stays_a_word(cli):
    rng = np.random.default_rng(0)
    words = rng.poisson(5 / np.arange(1, 121), (200, 120)).astype(np.float32)  # Zipf's law.
    words[0, 0] = -1
    balance = rng.normal(1000, 2000, 200) * (rng.random(200) < 0.8)
    write(pd.DataFrame({"id": range(200), "label": ["a", "b"] * 100}).to_csv(index=False), "a,b\n0,1\n")

    def scaled_and_amounts(matrix):
        scipy.sparse.save_npz("x.npz", scipy.sparse.csr_array(matrix))
        scaled = features_after_partitioning(cli, "--feature-file", "x.npz")
        return scaled, Shards.open(Path("shards")).manifest.graph_schema.features.amounts.keys()

    scaled, amounts = scaled_and_amounts(np.c_[words, balance])
    np.testing.assert_allclose(scaled, np.c_[words, scipy.stats.zscore(balance)], atol=1e-6)
    assert list(amounts) == [120]

    for matrix in (words, np.c_[words, rng.normal(size=(200, 65))]):  # The second ends in an embedding.
        scaled, amounts = scaled_and_amounts(matrix)
        np.testing.assert_allclose(scaled, matrix / np.linalg.norm(matrix, axis=1, keepdims=True), atol=1e-6)
        assert not amounts


@pytest.mark.parametrize(
    ("nodes", "edges", "options", "ids"),
    [
        ("id,label\n東京,a\n大阪,b\n", "u,v\n東京,大阪\n", {"encoding": "shift_jis"}, ["東京", "大阪"]),
        ("id:label\nx,1:a\ny:b\n", "u:v\nx,1:y\n", {"delimiter": ":"}, ["x,1", "y"]),
        ("id\tlabel\nx;1\ta\ny;2\tb\n", "x;1\ty;2\n", {"delimiter": "tab"}, ["x;1", "y;2"]),
        ("7,a\n9,b\n", "7,9\n", {"header": "false", "label": "2"}, [7, 9]),
        ("id,label\n0,a\n1,b\n", "1,0\n0,1\n", {"header": "true"}, [0, 1]),
        ("id,label\nsource,a\ntarget,b\n", "source,target\n", {"header": "nodes"}, ["source", "target"]),
    ],
)
def test_the_user_can_overrule_each_guess(nodes, edges, options, ids):
    write(nodes, edges, options.get("encoding", "utf-8"))
    found = facts(read(directed=True, **options))
    assert (found["ids"], found["labels"], found["edges"]) == (ids, ["a", "b"], [[0, 0], [1, 0]])


def test_the_encoding_and_the_compression_are_found_from_the_content():
    write("id,label\né,a\nb,b\n", "u,v\nb,é\n", "cp1252")
    Path("edges.csv").rename("edges.csv.gz")
    Path("nodes.csv").write_bytes(lzma.compress(Path("nodes.csv").read_bytes(), preset=0))
    assert read(edges="edges.csv.gz").ids.to_pylist() == ["é", "b"]


def test_an_accent_past_the_sample_is_read_as_utf_8_or_refused_and_never_garbled():
    nodes = "id,label\n" + "\n" * (5 << 20) + "é,a\nb,b\n"
    write(nodes, "u,v\nb,é\n")
    assert read().ids.to_pylist() == ["é", "b"]
    write(nodes, "u,v\nb,é\n", "cp1252")
    with pytest.raises(BadInput, match=r"not all utf-8.*tables.encoding"):
        read()
