"""The baselines and the ablations."""

from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from torch.testing import assert_close

from bronx_gnn.config.defaults import ABLATIONS, BASELINES
from bronx_gnn.config.resolve import read_file
from bronx_gnn.model.kinds import KINDS
from tests.commands import UNTRACKED
from tests.graphs import make_shards, small_graph
from tests.oracles import dense_diffusion
from tests.runs import metrics_of

GRAPH = small_graph(30)
EDGES, X = torch.tensor(np.stack(GRAPH.incoming.nonzero())).long(), torch.tensor(GRAPH.features)


def built(kind, settings=None):
    torch.manual_seed(0)
    model = KINDS[kind](12, 3, {"model.heads": 8} | (settings or {})).eval()
    torch.nn.init.normal_(model.encoder.bias)
    return model


def test_the_settings_know_every_kind():
    assert set(KINDS) == {"bronx", *ABLATIONS, *BASELINES}


@pytest.mark.parametrize("kind", ["gcn", "dropedge", "gat"])
def test_layers_agree_with_pygs(kind):
    from torch_geometric.nn import GATConv, GCNConv

    model = built(kind)
    layers = (GATConv(12, 4, 8), GATConv(32, 3)) if kind == "gat" else (GCNConv(12, 32), GCNConv(32, 3))
    ours = ((model.encoder.weight.T, model.encoder.bias), (model.head.output.weight, model.head.output.bias))
    for depth, (layer, (weight, bias)) in enumerate(zip(layers, ours, strict=True)):
        layer.lin.weight.data, layer.bias.data = weight, bias
        if kind == "gat":
            layer.att_src.data, layer.att_dst.data = model.attention[depth].unsqueeze(1)
    activation = torch.nn.functional.elu if kind == "gat" else torch.relu
    assert_close(model(X, EDGES, samples=1).logits[:, 0], layers[1](activation(layers[0](X, EDGES)), EDGES))


def test_sgc_agrees_with_pygs():
    from torch_geometric.nn import SGConv

    model = built("sgc", {"diffusion.time": 3})
    layer = SGConv(12, 32, K=3)
    layer.lin.weight.data, layer.lin.bias.data = model.encoder.weight.T, model.encoder.bias
    assert_close(model(X, EDGES, samples=1).logits[:, 0], model.head.output(layer(X, EDGES)))


def test_fastgcns_samples_differ_and_have_the_gcn_for_their_mean():
    model = built("fastgcn", {"model.input_dropout": 0, "model.output_dropout": 0})
    exact = model(X, EDGES, samples=1).logits[:, 0]
    spread, mean = torch.std_mean(model.train()(X, EDGES, samples=4000).logits, dim=1)
    assert spread.min() > 0.01
    assert ((mean - exact).abs() < 5 * spread / 4000**0.5).all()


def mean_of_powers(most):
    linked = torch.tensor(GRAPH.incoming.toarray()) + torch.eye(30)
    matrix = linked / (linked.sum(0) * linked.sum(1, keepdim=True)).sqrt()
    return sum(matrix.matrix_power(hops) for hops in range(most + 1)) / (most + 1)


def test_random_propagation_is_the_mean_of_the_powers():
    model = built("grand-random", {"diffusion.time": 3})
    mixed = mean_of_powers(3) @ X
    assert_close(
        model(X, EDGES, samples=1).logits[:, 0],
        model.head.output((mixed @ model.encoder.weight + model.encoder.bias).relu()),
    )


@pytest.mark.parametrize("layout", [torch.Tensor.to_dense, torch.Tensor.to_sparse])
def test_random_propagation_with_feature_norm_is_torchs_batch_norm_after_the_hops(layout):
    still = {"model.input_dropout": 0, "model.node_dropout": 0, "model.output_dropout": 0}
    model = built("grand-random", {"diffusion.time": 3, "model.feature_norm": True} | still)
    norm = partial(torch.nn.functional.batch_norm, running_mean=None, running_var=None, training=True)
    expected = model.head.output(norm((norm(mean_of_powers(3) @ X) @ model.encoder.weight + model.encoder.bias).relu()))
    for training in (True, False):  # A prediction has the statistics of the last step.
        assert_close(model.train(training)(layout(X), EDGES, samples=2).logits[:, 1], expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("kind", "squash"), [("bronx-mle", torch.sigmoid), ("grand-diffusion", lambda z: (z / 2).exp())]
)
def test_certain_edges_give_the_matrix_exponential(kind, squash):
    model = built(kind, {"diffusion.time": 2, "diffusion.source": 0, "diffusion.tolerance": 1e-7})
    model.posterior.weight.data *= 8
    u, v = ends = torch.cat([EDGES, torch.arange(30).expand(2, -1)], dim=1)
    start = X @ model.encoder.weight + model.encoder.bias
    key, query = torch.einsum("khcw,nw->knhc", model.posterior.weight, torch.layer_norm(start, [32]))
    state = dense_diffusion(ends, squash((key[u] * query[v]).sum(-1)), start.view(30, 8, 4), 2.0)
    assert_close(model(X, EDGES, samples=1).logits[:, 0], model.head.output(state.flatten(1).relu()))


def test_features_that_diffuse_are_torchs_batch_norm_after_the_matrix_exponential():
    still = {"model.input_dropout": 0, "model.node_dropout": 0, "model.output_dropout": 0}
    diffusion = {"diffusion.time": 2, "diffusion.source": 0, "diffusion.tolerance": 1e-7}
    model = built("bronx-mle", {"model.feature_norm": True} | diffusion | still)
    model.posterior.weight.data *= 8
    u, v = ends = torch.cat([EDGES, torch.arange(30).expand(2, -1)], dim=1)
    start = X @ model.encoder.weight + model.encoder.bias
    key, query = torch.einsum("khcw,nw->knhc", model.posterior.weight, torch.layer_norm(start, [32]))
    two_to_a_head = torch.nn.functional.pad(X, (0, 4)).view(30, 8, 2)
    diffused = dense_diffusion(ends, torch.sigmoid((key[u] * query[v]).sum(-1)), two_to_a_head, 2.0).flatten(1)[:, :12]
    norm = partial(torch.nn.functional.batch_norm, running_mean=None, running_var=None, training=True)
    expected = model.head.output(norm((norm(diffused) @ model.encoder.weight + model.encoder.bias).relu()))
    for training in (True, False):
        assert_close(model.train(training)(X, EDGES, samples=2).logits[:, 1], expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("halos", ["exact", "sampled"])
def test_a_run_whose_features_diffuse_learns_and_scores_a_few_nodes_as_it_does_all(cli, halos):
    make_shards(small_graph(), "shards", 3)
    late = ("--set", "model.feature_norm=true", "--set", f"halo.mode={halos}", "--set", "train.epochs=40")
    cli("train", "shards", "--out", "run", *UNTRACKED, *late).ok()
    assert metrics_of("run")["test/accuracy"] > 0.75
    Path("ids.txt").write_text("3\n7\n")
    cli("predict", "run", "--only", "ids.txt", "--out", "few.parquet").ok()
    few, whole = (pd.read_parquet(name).set_index("node_id") for name in ("few.parquet", "run/predictions.parquet"))
    np.testing.assert_allclose(np.stack(few["probabilities"]), np.stack(whole["probabilities"][few.index]), atol=0.01)
    cli("explain", "run", "--node", 3, "--out", "why").ok()


def test_only_random_propagation_took_feature_norm_in_the_settings_of_a_release():
    for kind in ("bronx", "grand-random"):
        Path("old.yaml").write_text(f"{{version: 5, model: {{kind: {kind}, feature_norm: true}}}}")
        assert read_file(Path("old.yaml"))["model.feature_norm"] == (kind == "grand-random")


def test_the_plain_prior_is_the_unit_normal():
    model = built("bronx-plain-prior")
    model.posterior.weight.data.zero_()
    of_one = torch.distributions.kl_divergence(
        torch.distributions.Normal(0.0, 3.0), torch.distributions.Normal(0.0, 1.0)
    )
    assert_close(model(X, EDGES).kl, of_one * 8 * (EDGES.shape[1] + 30))


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_learns_and_says_truly_whether_its_samples_differ(cli, kind):
    make_shards(small_graph(), "shards")
    cli("train", "shards", "--out", "run", *UNTRACKED, "--set", f"model.kind={kind}", "--set", "train.epochs=40").ok()
    assert metrics_of("run")["test/accuracy"] > 0.75
    first, second = built(kind)(X, EDGES, samples=2).logits.unbind(1)
    assert torch.allclose(first, second) != KINDS[kind].stochastic
