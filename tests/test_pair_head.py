"""A new head, on pairs of nodes. This file is all that it takes."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from torch import nn

import bronx_gnn
from bronx_gnn.graph.schema import LabelSchema
from bronx_gnn.graph.whole import GraphExamples
from bronx_gnn.model.heads import Head
from tests.graphs import make_shards, scatter, small_graph
from tests.runs import metrics_of


class ProductHead(Head):
    def __init__(self, width, outputs):
        super().__init__()
        self.output = nn.Linear(width, outputs)

    def forward(self, states, dropout):
        first, second = states
        return self.output(dropout(first * second))


class PairBronx(bronx_gnn.Bronx):
    def __init__(self, features, classes, settings=None):
        super().__init__(features, classes, settings)
        self.head = ProductHead(self.width, classes)


def shards_of_pairs(count=1500):
    """The label is whether two nodes have one class. Most pairs have their ends in two parts."""
    nodes = small_graph()
    graph = nodes.as_graph()
    pairs = np.random.default_rng(0).integers(nodes.num_nodes, size=(count, 2))
    pairs = pairs[pairs[:, 0].argsort()]
    rows = np.arange(count)
    is_alike = nodes.labels[pairs[:, 0]] == nodes.labels[pairs[:, 1]]
    columns = pa.table({"index": rows, "node_id": rows, "has_row": np.ones(count, bool)})
    examples = GraphExamples(pairs, rows, is_alike.astype(int), (rows % 3).astype(np.int8), columns)
    schema = graph.schema.with_labels(LabelSchema(classes=[False, True]))
    make_shards(replace(graph, examples=examples, schema=schema), "shards", 4, scatter(nodes, 4))


@pytest.mark.parametrize("halos", ["exact", "sampled"])
def test_a_head_on_pairs_trains_on_two_workers_as_on_one(cli, halos):
    shards_of_pairs()
    settings = ["model.kind=tests.test_pair_head:PairBronx", f"halo.mode={halos}", "model.blocks=1", "train.epochs=40"]
    options = ["--no-tracking", "--threads", 1, *(f"--set={each}" for each in (*settings, "eval.samples=2"))]
    for workers in (1, 2):
        cli("train", "shards", "--out", workers, "--workers", workers, *options).ok()
    assert metrics_of("2")["test/auroc"] > 0.85  # Neither end alone says anything.
    one, two = (pd.read_parquet(f"{workers}/predictions.parquet") for workers in (1, 2))
    assert len(two) == 1500
    np.testing.assert_allclose(two["positive_probability"], one["positive_probability"], atol=5e-3)
