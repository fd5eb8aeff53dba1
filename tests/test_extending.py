"""A subclass's steps are obeyed wherever the model runs, and a task is one module."""

import math
import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from torch.distributions import Normal, kl_divergence

import bronx_gnn
from bronx_gnn.distributed.world import World
from bronx_gnn.eval.predictor import Predictor
from bronx_gnn.graph.split import TRAIN
from bronx_gnn.kernels.reference import EdgeFactors, NormalParameters
from bronx_gnn.partition.read.decode import Decoder
from bronx_gnn.partition.read.merged import exact_graph
from bronx_gnn.tracking.artifacts import open_run
from tests.commands import UNTRACKED
from tests.graphs import make_shards, small_graph
from tests.runs import network_alone

SHORT = {"train.epochs": 3, "eval.samples": 4, "eval.every": 1}


class Blind(bronx_gnn.Bronx):
    def encode(self, context):
        return 0 * super().encode(context)


class BlindEdges(bronx_gnn.Bronx):
    def normalise(self, hidden):
        return 0 * hidden


class Sure(bronx_gnn.Bronx):
    def run(self, context):
        activations = super().run(context)
        return activations._replace(logits=0 * activations.logits + torch.tensor([0.0, 0.0, math.log(2)]))


class Shifted(bronx_gnn.Bronx):
    def edge_posterior(self, hidden, heads, context):
        keys, mean_queries, scale_queries, *_ = super().edge_posterior(hidden, heads, context)
        return EdgeFactors(0 * keys + 0.5, 0 * mean_queries + 0.5, 0 * scale_queries, -6.0)

    def edge_prior(self, hidden, heads, context):
        return NormalParameters(*(0 * each for each in super().edge_prior(hidden, heads, context)))


def trained(kind, **settings):
    shards = make_shards(small_graph(), "shards", parts=2)
    settings = SHORT | {"model.kind": f"{__name__}:{kind.__name__}"} | settings
    return bronx_gnn.fit(shards.folder, settings=settings, experiment=None)


def test_a_subclasss_run_is_what_trains_and_predicts():
    run = trained(Sure)
    entropy = -np.mean(np.log([0.25, 0.25, 0.5])[small_graph().labels[small_graph().split == TRAIN]])
    assert run.metrics["train/log_likelihood"] == pytest.approx(-entropy)
    assert set(run.predict()["prediction"]) == {2}
    assert run.model()(torch.ones(2, 12), torch.tensor([[0], [1]])).logits[0, 0].tolist() == pytest.approx(
        [0, 0, math.log(2)]
    )


@pytest.mark.parametrize("kind", [Blind, BlindEdges])
def test_one_step_is_obeyed_in_training_evaluation_and_the_edge_output(kind):
    """Edges that see nothing have the posterior that they start with, which is the prior."""
    run = trained(kind, **{"train.edge_learning_rate": 0})
    assert run.metrics["train/kl"] == pytest.approx(0, abs=1e-4)
    np.testing.assert_allclose(run.edges()[["mean", "kl"]], np.tile([0.5, 0], (small_graph().num_edges, 1)), atol=1e-6)
    assert (network_alone(run.path, allow_import=True).predict()["confidence"].std() < 1e-6) == (kind is Blind)


def test_a_subclasss_posterior_gives_the_elbo_the_samples_and_the_edge_output():
    run = trained(Shifted)
    graph = small_graph()
    of_edge = 4 * float(kl_divergence(Normal(1.0, math.exp(-6)), Normal(0.0, 1.0)))
    assert run.metrics["train/kl"] == pytest.approx(of_edge * (graph.num_edges + 200) / np.sum(graph.split == TRAIN))
    np.testing.assert_allclose(run.edges()[["mean", "kl"]].mean(), [1 / (1 + math.exp(-1)), of_edge], rtol=1e-4)
    assert network_alone(run.path, allow_import=True).predict()["epistemic"].max() < 1e-5


def test_a_predictor_needs_no_folder():
    shards = make_shards(small_graph(), "shards")
    run = bronx_gnn.fit(shards.folder, out="run", settings=SHORT, experiment=None)
    expected = run.predict()
    kept = open_run("run")
    graph, _ = exact_graph(Decoder(shards, kept.schema, kept.settings), World())
    known = shards.read("examples", 0)
    for folder in ("run", "shards"):
        shutil.rmtree(folder)
    predictor = Predictor.load(kept)
    pd.testing.assert_frame_equal(
        predictor.table(known, predictor.predict(graph)).sort_by("node_id").to_pandas(), expected
    )


def test_a_solver_is_never_swapped_without_a_word(cli):
    make_shards(small_graph(), "shards", parts=2)
    adaptive = ("--set", "diffusion.solver=dopri5", "--set", "diffusion.time=1")
    assert "series" not in cli("train", "shards", "--out", "run", *adaptive, *UNTRACKED).ok().err
    assert "evaluated with diffusion.solver=series" in cli("eval", "run", "--workers", 2, "--device", "cpu").ok().err
