"""Columns of free text and of dates."""

import unicodedata
from collections import Counter

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

import bronx_gnn
from bronx_gnn.columns.words import hashed_words
from tests.graphs import small_graph
from tests.tables import frames, read, write

WORDS = ["café", "Straße", "x2", "猫", "привет", "rent"]


@given(
    st.lists(st.lists(st.sampled_from(WORDS), max_size=6), min_size=1, max_size=5), st.sampled_from([" ", ", ", "!\n"])
)
def test_text_is_the_counts_of_its_words_however_it_was_typed(documents, between):
    typed = [unicodedata.normalize("NFD", between.join(words).title()) or None for words in documents]
    found = hashed_words(pa.array(typed, pa.string()), 1 << 15).toarray()
    bucket_of = dict(zip(WORDS, hashed_words(pa.array(WORDS), 1 << 15).indices, strict=True))
    assert len(set(bucket_of.values())) == len(WORDS)
    expected = np.zeros_like(found)
    for row, words in zip(expected, documents, strict=True):
        for word, count in Counter(words).items():
            row[bucket_of[word]] = np.log1p(count)
        row /= np.linalg.norm(row) or 1
    np.testing.assert_allclose(found, expected, atol=1e-6)


def test_the_buckets_of_stored_runs_never_move():
    assert hashed_words(pa.array(["rent", "猫"]), 1 << 15).indices.tolist() == [30526, 31300]


def test_a_run_learns_from_text_and_reads_new_words_by_its_own_buckets(capsys):
    edges, nodes = frames(small_graph(300, features=1))
    rng = np.random.default_rng(0)
    nodes["label"] = rng.choice(["spam", "ham"], 300)
    filler = [" ".join(map(str, rng.integers(50, size=4))) for _ in range(300)]
    nodes["memo"] = np.where(nodes["label"] == "spam", "Win NOW, ", "see you: ") + np.array(filler, object)
    settings = {"train.epochs": 40, "eval.samples": 2, "model.blocks": 1}
    tables = bronx_gnn.Tables(edges, nodes.drop(columns="part"), label="label", text="memo")
    run = bronx_gnn.fit(tables, settings=settings, experiment=None)
    assert run.metrics["test/accuracy"] > 0.95
    later = nodes.assign(memo=nodes["memo"].str.upper() + [f" w{number}" for number in range(300)])
    assert np.mean(run.predict(bronx_gnn.Tables(edges, later))["prediction"] == nodes["label"]) > 0.95
    write(nodes.to_csv(index=False), edges.to_csv(index=False))
    read()
    assert "left out (free text, which --text would use): memo" in capsys.readouterr().err


def test_a_date_is_a_number_of_days_and_one_that_is_not_iso_is_left_out(capsys):
    rows = ["a,2024-01-31T12:00+02:00,01/02/2024,x", "b,9999-12-31,02/03/2024,y", "c,1969-12-31,03/04/2024,x"]
    write("id,since,local,label\n" + "\n".join(rows), "from,to\na,b\n")
    [(column, values)] = read().columns
    assert (column.name, column.type) == ("since", "date")
    days = (pd.Timestamp("2024-01-31 10:00") - pd.Timestamp(0)) / pd.Timedelta(days=1)
    assert values[:, 0].tolist() == pytest.approx([days, np.nan, -1], nan_ok=True)
    assert "left out (not ISO dates): local" in capsys.readouterr().err
