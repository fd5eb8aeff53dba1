"""`model.components`. The tests of workers, scoring, warm starts, the accelerator and stored runs have it too."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.sparse import csr_array
from sklearn.decomposition import PCA
from sklearn.preprocessing import normalize

import bronx_gnn
from bronx_gnn.config.resolve import SettingsSources
from bronx_gnn.partition.manifest import NeighbourLabels
from bronx_gnn.pipeline.plan.facts import GraphFacts
from bronx_gnn.pipeline.plan.settings import resolve_settings
from tests import shop
from tests.graphs import make_shards, make_trainer, small_graph


@pytest.mark.parametrize("is_sparse", [False, True])
def test_the_encoder_takes_the_first_principal_components_at_length_one(is_sparse):
    graph = small_graph(300, classes=4)
    chances = np.where(np.arange(120) % 4 == graph.labels[:, None], 0.3, 0.02)
    words = (np.random.default_rng(0).random(chances.shape) < chances).astype("f4")
    graph = replace(graph, features=csr_array(words) if is_sparse else words)
    trainer, _ = make_trainer(make_shards(graph, "shards", 3), ["model.components=3", "data.scaling=none"])
    nodes = trainer.feed.graph.nodes
    encoder = trainer.network.encoder
    with torch.no_grad():
        encoder.weight.copy_(torch.eye(*encoder.weight.shape))
        found = encoder(nodes).numpy()
    expected = normalize(PCA(3).fit_transform(words))[nodes.ids]
    # Any basis of the same span will do, and they all give the same angles.
    np.testing.assert_allclose(found @ found.T, expected @ expected.T, atol=1e-3)


@pytest.mark.parametrize("kind", ["bronx", "bronx-weights", "gcn"])
def test_a_few_components_of_many_features_are_enough_to_learn_from(kind):
    graph = small_graph(300, features=40)
    arrays = bronx_gnn.Arrays(np.stack(graph.incoming.nonzero()), graph.features, graph.labels)
    settings = {"model.kind": kind, "model.components": 4, "train.epochs": 40}
    run = bronx_gnn.fit(arrays, out="run", settings=settings, experiment=None)
    assert len(run.model().encoder.weight) == 4
    assert run.metrics["test/accuracy"] > 0.8


def test_to_ask_for_them_is_to_ask_for_no_blocks():
    run = shop.fit(*shop.shop(), settings={"model.components": 4, "train.epochs": 2})
    assert run.settings["model.blocks"] == 0
    assert len(run.model().encoder.weight) == 4


@pytest.mark.parametrize("given", ["version: 3", "model: {components: '0'}"])
def test_to_ask_for_none_leaves_the_blocks_that_a_graph_would_get(given):
    facts = GraphFacts(9000, "numbers", 2000, 10, 1000, (500, 500), NeighbourLabels(homophily=0.4))
    Path("given.yaml").write_text(given)
    assert resolve_settings(SettingsSources.parse(None, "given.yaml", (), {}), "any", facts).model.blocks


@pytest.mark.parametrize(
    ("preset", "given", "is_on"),
    [(None, "{}", True), (None, "version: 4", True), (None, "version: 3", False), ("paper", "{}", False)],
)
def test_the_preset_does_not_change_what_an_older_file_means(preset, given, is_on):
    Path("given.yaml").write_text(given)
    sources = SettingsSources.parse(preset, "given.yaml", (), {})
    assert bool(resolve_settings(sources, "amazon-photo").model.components) == is_on
