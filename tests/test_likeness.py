"""`model.likeness`. The tests of workers, scoring, the accelerator and stored runs have it among their cases."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.sparse import csr_array
from sklearn.decomposition import PCA
from sklearn.feature_extraction.text import TfidfTransformer
from sklearn.metrics import roc_auc_score
from sklearn.preprocessing import normalize

import bronx_gnn
from bronx_gnn.errors import BadInput
from bronx_gnn.model.context import ForwardContext
from bronx_gnn.noise.addressed import Noise
from tests import shop
from tests.commands import UNTRACKED
from tests.graphs import make_shards, make_trainer, small_graph
from tests.runs import network_alone

ON = {"model.likeness": True}


def with_words(graph, words=90):
    """Each class favours its own share of the words."""
    chances = np.where(np.arange(words) % len(graph.classes) == graph.labels[:, None], 0.13, 0.05)
    return replace(graph, features=csr_array(np.random.default_rng(0).random(chances.shape) < chances, dtype="f4"))


@pytest.mark.parametrize("block", [None, 0])
def test_it_is_the_cosine_of_the_two_ends_surroundings_with_their_edge_taken_out(block):
    graph = with_words(small_graph(120, weighted=True), words=40)
    trainer, _ = make_trainer(make_shards(graph, "shards", 3), ["model.likeness=true", "data.scaling=none"])
    local = trainer.feed.graph if block is None else trainer.feed.graph.without_loops()
    context = ForwardContext(local, None, Noise(0, 0), range(1), block=block)
    found = trainer.network.likeness.of_edges(context, trainer.network.backend)

    places = normalize(PCA().fit_transform(TfidfTransformer().fit_transform(graph.features).toarray()))

    def surroundings(node, without):
        others = [each for each in graph.incoming[[node]].indices if each != without]
        return places[node] + 0.5 * places[others].sum(0)

    adjacency = local.edges.adjacency
    ends = local.nodes.ids[torch.stack([adjacency.columns, adjacency.rows], dim=1)].tolist()
    expected = [1 if u == v else normalize([surroundings(u, v), surroundings(v, u)]).prod(0).sum() for u, v in ends]
    np.testing.assert_allclose(found, expected, atol=1e-4)


def test_it_finds_planted_edges_and_predicts_better_in_spite_of_them():
    graph = with_words(small_graph(900, degree=8, mixing=0.02, classes=6))
    planted = np.random.default_rng(0).integers(900, size=(2, graph.num_edges // 2))
    split = np.array(["train"] + ["val"] * 2 + ["test"] * 7)[np.arange(900) % 10]
    arrays = bronx_gnn.Arrays(np.hstack([graph.incoming.nonzero(), planted]), graph.features, graph.labels, split)
    found = {}
    for likeness in (False, True):
        settings = {"model.likeness": likeness, "train.epochs": 80}
        run = bronx_gnn.fit(arrays, out=str(likeness), settings=settings, experiment=None)
        edges = run.edges()
        is_real = graph.incoming[edges["source"].to_numpy(), edges["destination"].to_numpy()]
        found[likeness] = (roc_auc_score(is_real, edges["mean"]), run.metrics["test/nll"])
    assert found[True][0] > found[False][0] + 0.03
    assert found[True][1] < found[False][1]


def test_every_way_of_scoring_a_run_gives_the_same(cli):
    graph = with_words(small_graph(300))
    make_shards(graph, "shards", 2)
    settings = ("model.likeness=true", "model.kind=bronx-mle", "train.epochs=30", "data.scaling=none")
    cli("train", "shards", "--out", "run", *UNTRACKED, *(f"--set={each}" for each in settings)).ok()
    run = bronx_gnn.Run("run")
    expected = np.stack(pd.read_parquet("run/predictions.parquet").sort_values("node_id")["probabilities"])
    cli("predict", "run", "--from-disk", "--out", "disk.parquet").ok()
    from_disk = pd.read_parquet("disk.parquet").sort_values("node_id")
    np.testing.assert_allclose(np.stack(from_disk["probabilities"]), expected, atol=1e-5)

    expected = np.stack(network_alone("run").predict()["probabilities"])
    network = run.model()
    assert network.likeness.gain.abs().min() > 0.01
    edge_index = torch.tensor(np.stack(graph.incoming.nonzero())).long()
    logits = network(torch.tensor(graph.features.toarray()), edge_index, samples=1).logits[:, 0].detach()
    np.testing.assert_allclose((logits / run.metrics["train/temperature"]).softmax(1), expected, atol=1e-4)

    cli("explain", "run", "--node", 5, "--out", "why").ok()
    assert pd.read_csv(Path("why/edges.csv"))["effect"].abs().max() > 0


def test_directed_and_typed_graphs_refuse_it():
    graph = small_graph(60)
    directed = bronx_gnn.Arrays(np.stack(graph.incoming.nonzero()), graph.features, graph.labels, directed=True)
    with pytest.raises(BadInput, match="two-way"):
        bronx_gnn.fit(directed, out="directed", settings=ON, experiment=None)
    with pytest.raises(BadInput, match="has relations"):
        shop.fit(*shop.shop(), settings=ON)
