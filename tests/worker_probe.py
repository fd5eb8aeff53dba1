"""Run by `test_workers.py` under torchrun: the first step's loss and gradients, and the predictions after training."""

import json
import sys
from pathlib import Path

import pytest
import torch

from bronx_gnn import machine
from bronx_gnn.distributed import world
from bronx_gnn.eval import predictive
from bronx_gnn.eval.predictor import Predictor
from bronx_gnn.partition.read.merged import exact_graph
from bronx_gnn.partition.read.shards import Shards
from bronx_gnn.pipeline.assembly import training_decoder
from tests.graphs import make_trainer, train_epoch


def probe(folder, overrides, joined, epochs=5):
    shards = Shards.open(Path(folder))
    trainer, settings = make_trainer(shards, overrides, joined)

    def first_step():
        terms = joined.sum(trainer.gradients(0))
        return terms, {name: weight.grad.clone() for name, weight in trainer.network.named_parameters()}

    terms, gradients = first_step()
    _, again = first_step()
    for epoch in range(epochs):
        train_epoch(trainer, epoch)
    decoder = training_decoder(shards, settings)
    graph, halo = exact_graph(decoder, joined)
    predictor = Predictor.of_weights(trainer.network.state_dict(), decoder.schema, settings, joined)
    mine = predictive.predict(predictor.network, trainer.task, graph, halo, seed=0, samples=4).moments
    ids, probabilities = (torch.cat(joined.gather(local)) for local in (graph.nodes.ids, mine))
    assert sorted(ids.tolist()) == list(range(shards.manifest.num_nodes))
    return {"terms": terms, "gradients": gradients, "again": again, "probabilities": probabilities[ids.argsort()]}


if __name__ == "__main__":
    # Room for a number of lanes that follows from a worker's size, so that workers would differ unless they agreed.
    pytest.MonkeyPatch().setattr(predictive, "PIECE_BYTES", 600_000)  # Unlike an assignment, it fails if that moves.
    assert predictive.lanes_that_fit(200, 1700, 8) < predictive.lanes_that_fit(100, 500, 8) < 32
    with world.join("cpu", 120, print) as joined:
        results = {name: probe(*case, joined, int(sys.argv[3])) for name, case in json.loads(sys.argv[1]).items()}
        if joined.leads:
            torch.save(results, sys.argv[2])
    machine.exit_at_once(0)
