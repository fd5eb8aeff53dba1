"""`model.members`. `test_workers.py` and `test_resume.py` have ensembles among their cases."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from torch.testing import assert_close

import bronx_gnn
from bronx_gnn.errors import BadInput
from tests import shop
from tests.graphs import make_shards, make_trainer, small_graph, train_epoch
from tests.runs import network_alone

GRAPH = small_graph()
EDGES = np.stack(GRAPH.incoming.nonzero())
SHORT = {"train.epochs": 10, "eval.samples": 5, "model.members": 3}


def test_the_first_member_trains_as_a_single_network_does_and_the_others_differently():
    shards = make_shards(GRAPH, "shards")
    single, ensemble = (make_trainer(shards, [f"model.members={count}"])[0] for count in (1, 3))
    for epoch in range(5):
        train_epoch(single, epoch)
        train_epoch(ensemble, epoch)
    first, *others = ensemble.network.members()
    assert_close(first.state_dict(), single.network.state_dict(), rtol=0, atol=0)
    assert not any(torch.allclose(other.head.output.weight, first.head.output.weight, atol=0.05) for other in others)


def test_it_predicts_its_members_mean_and_their_disagreement_is_epistemic():
    arrays = bronx_gnn.Arrays(EDGES, GRAPH.features, GRAPH.labels)
    settings = SHORT | {"model.kind": "bronx-mle", "data.scaling": "none"}
    run = network_alone(bronx_gnn.fit(arrays, out="run", settings=settings, experiment=None).path)
    found = run.predict(embeddings=True)
    network = run.model()
    each = network(torch.tensor(GRAPH.features), torch.tensor(EDGES).long(), samples=1).logits.softmax(2).detach()
    assert each.shape[1] == 3
    expected = (each.mean(1).log() / run.metrics["train/temperature"]).softmax(1)
    np.testing.assert_allclose(np.stack(found["probabilities"]), expected, atol=1e-5)
    share = 1 - torch.special.entr(each).sum(2).mean(1) / torch.special.entr(each.mean(1)).sum(1)
    np.testing.assert_allclose(found["epistemic"], found["entropy"] * share.numpy(), atol=1e-5)
    assert found["epistemic"].max() > 0.01

    states = torch.tensor(np.stack(found["embedding"])).view(len(found), 3, 1, -1)
    for number, member in enumerate(network.members()):
        assert_close(
            member.head([states[:, number]], torch.nn.Identity()).softmax(2)[:, 0], each[:, number], atol=1e-5, rtol=0
        )


def test_a_typed_ensemble_scores_explains_and_starts_another(cli):
    run = shop.fit(*shop.shop(), settings=SHORT)
    expected = run.predict()[:5]
    few = run.predict(only=expected["node_id"], settings={"eval.tolerance": 1e-6})
    np.testing.assert_allclose(np.stack(few["probabilities"]), np.stack(expected["probabilities"]), atol=1e-4)
    assert run.edges()["mean"].between(0, 1).all()
    cli("predict", run.path, "--from-disk", "--out", "disk.parquet").ok()
    from_disk, in_memory = (pd.read_parquet(file) for file in ("disk.parquet", Path(run.path, "predictions.parquet")))
    np.testing.assert_allclose(
        from_disk[["confidence", "ood_score"]], in_memory[["confidence", "ood_score"]], atol=1e-4
    )
    cli("explain", run.path, "--node", expected["node_id"].iloc[0], "--out", "why").ok()
    assert pd.read_csv("why/features.csv")["spread"].max() > 0

    options = {"init_from": run, "experiment": None}
    shards = Path(run.path, "shards")
    warm = bronx_gnn.fit(shards, out="warm", settings={"train.epochs": 1, "train.learning_rate": 1e-9}, **options)
    assert warm.metrics["test/nll"] == pytest.approx(run.metrics["test/nll"], rel=0.1)
    with pytest.raises(BadInput, match="another shape"):
        bronx_gnn.fit(shards, out="other", settings={"model.members": 2}, **options)
