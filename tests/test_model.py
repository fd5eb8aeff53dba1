import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.distributions import Normal, kl_divergence
from torch.testing import assert_close

from bronx_gnn.eval import predictive
from bronx_gnn.graph.split import TRAIN
from bronx_gnn.kernels.reference import EdgeFactors, NormalParameters
from bronx_gnn.model.adam import Adam
from bronx_gnn.model.context import ForwardContext
from bronx_gnn.model.edge_posterior import EdgePosterior, EdgePrior
from bronx_gnn.noise.addressed import Noise
from tests.graphs import make_shards, make_trainer, small_graph, train_epoch
from tests.oracles import dense_diffusion, relative_error

NO_DROPOUT = [f"model.{kind}_dropout=0" for kind in ("input", "node", "output")]


def trainer_with_large_weights(graph, overrides, folder="shards"):
    """At their starting size the edge weights hardly matter, and a mistake in them would not show."""
    trainer, settings = make_trainer(make_shards(graph, folder), ["data.scaling=none", "model.heads=8", *overrides])
    with torch.no_grad():
        for weight in trainer.network.edge_parameters():
            weight += 0.05 * torch.randn(weight.shape, generator=torch.Generator().manual_seed(0))
    return trainer, settings


def by_the_book(graph, network, settings, noise, samples):
    """Log probabilities `[nodes, samples, classes]`, the KL, undiffused probabilities and the edges' means,
    from the equations."""
    w = {name: weight.double() for name, weight in network.named_parameters()}
    nodes, heads, time, source = graph.num_nodes, 8, settings.diffusion.time, settings.diffusion.source
    matrix = torch.tensor(graph.incoming.toarray(), dtype=torch.float64)
    matrix = matrix / matrix[matrix > 0].mean() + torch.eye(nodes)
    v, u = matrix.nonzero().T
    features = graph.features if isinstance(graph.features, np.ndarray) else graph.features.toarray()

    x0 = torch.tensor(features).double() @ w["encoder.weight"] + w["encoder.bias"]
    x = (x0 - x0.mean(1, keepdim=True)) / (x0.var(1, correction=0, keepdim=True) + 1e-5).sqrt()
    key, to_mean, to_scale = torch.einsum("khcw,nw->knhc", w["blocks.0.posterior.weight"], x)
    posterior = Normal((key[u] * to_mean[v]).sum(-1), 3 * (key[u] * to_scale[v]).sum(-1).exp())
    of_source = (x @ w["blocks.0.prior.weight"].T + w["blocks.0.prior.bias"])[u]
    kl = kl_divergence(posterior, Normal(of_source[:, :heads], 3 * of_source[:, heads:].exp())).sum()

    log_probabilities = []
    for sample in range(samples):
        standard = noise.normal("edges", u * 2**32 + v, range(sample * heads, (sample + 1) * heads))
        weights = (posterior.loc + posterior.scale * standard).sigmoid() * matrix[v, u, None]
        root = torch.bincount(v).double().view(-1, 1, 1) ** (0.5 if settings.diffusion.symmetric else 0)
        state = root * dense_diffusion(torch.stack([u, v]), weights, x0.view(nodes, heads, -1) / root, time, source)
        hidden = (state.reshape(nodes, -1) / (1 + source * time)).relu()
        log_probabilities.append((hidden @ w["head.output.weight"].T + w["head.output.bias"]).log_softmax(-1))
    alone = (x0.relu() @ w["head.output.weight"].T + w["head.output.bias"]).softmax(-1)
    return torch.stack(log_probabilities, dim=1), kl, alone.unsqueeze(1), (u, v, posterior.loc)


@pytest.mark.parametrize("backend", ["numba", "torch"])
@pytest.mark.parametrize("solver", ["series", "dopri5"])
@pytest.mark.parametrize("kind", [{}, {"sparse": True, "weighted": True, "one_way": True}], ids=["plain", "awkward"])
def test_the_elbo_loss_and_gradients_agree_with_the_equations(backend, solver, kind):
    """The oracle uses one matrix for the whole diffusion, so this also fails if edges are drawn again on the way."""
    graph = small_graph(15, degree=4, **kind)
    overrides = [*NO_DROPOUT, "diffusion.tolerance=1e-6", "train.kl_weight=0.3", "train.consistency=0.7"]
    overrides += [
        "train.samples=4",
        "train.agreement=0.9",
        "train.distillation=0.4",
        "train.warmup=9",
        f"diffusion.symmetric={bool(kind)}",
    ]
    trainer, settings = trainer_with_large_weights(
        graph, [*overrides, f"diffusion.backend={backend}", f"diffusion.solver={solver}"]
    )
    found = trainer.gradients(step=3)

    log_probabilities, kl, alone, (u, v, edge_means) = by_the_book(
        graph, trainer.network, settings, Noise(0, 3), samples=4
    )
    train = np.flatnonzero(graph.split == TRAIN)
    log_likelihood = log_probabilities[train, :, graph.labels[train]].mean()
    sharpened = log_probabilities.exp().mean(1, keepdim=True).detach() ** 2
    consensus = sharpened / sharpened.sum(-1, keepdim=True)
    of_samples, of_own = ((each - consensus).square().sum(-1).mean() for each in (log_probabilities.exp(), alone))
    same_class = (consensus[u] * consensus[v]).sum(-1)
    disagreement = -(same_class * edge_means.sigmoid().log() + (1 - same_class) * (-edge_means).sigmoid().log()).mean()
    regularisers = 0.7 * (of_samples + 0.4 * of_own) + 0.9 * disagreement
    loss = -log_likelihood + 0.3 * kl / len(train) + 4 / 10 * regularisers
    assert_close(found.double(), torch.stack([loss, log_likelihood, kl / len(train)]), rtol=1e-5, atol=0)
    weights = list(trainer.network.parameters())
    for weight, expected in zip(weights, torch.autograd.grad(loss, weights), strict=True):
        assert relative_error(weight.grad, expected) < 1e-4


@pytest.mark.parametrize("solver", ["series", "dopri5"])
def test_edges_are_drawn_once_in_a_step(solver, monkeypatch):
    purposes = []
    stream = Noise.stream
    monkeypatch.setattr(Noise, "stream", lambda self, purpose: purposes.append(purpose) or stream(self, purpose))
    trainer, _ = make_trainer(make_shards(small_graph(30), "shards"), [f"diffusion.solver={solver}"])
    generator = torch.get_rng_state()
    trainer.gradients(0)
    assert sorted(purposes) == ["edges", "input_dropout", "node_dropout", "output_dropout"]
    assert torch.equal(torch.get_rng_state(), generator)


@pytest.mark.parametrize("lanes_at_once", [1, 4, 8, 16, 1000])
def test_the_predictive_is_the_mean_over_samples_in_blocks_of_any_size(lanes_at_once, monkeypatch):
    graph = small_graph(15, degree=4, sparse=True)
    trainer, settings = trainer_with_large_weights(graph, ["diffusion.tolerance=1e-6"])
    monkeypatch.setattr(predictive, "lanes_that_fit", lambda *size: lanes_at_once)
    monkeypatch.setattr(predictive, "_ROWS_AT_ONCE", 4)
    local = trainer.feed.graph
    found = predictive.predict(trainer.network, trainer.task, local, None, seed=0, samples=4)

    each = by_the_book(graph, trainer.network, settings, Noise(0, -1), samples=4)[0].detach()[local.nodes.ids]
    assert_close(found.moments, each.exp().mean(1).float())
    assert_close(found.aleatoric, -(each.exp() * each).sum(-1).mean(1).float())


def test_the_edge_densities_agree_with_the_closed_form_kl():
    trainer, _ = make_trainer(make_shards(small_graph(15), "shards"))
    graph = trainer.feed.graph
    generator = torch.Generator().manual_seed(0)
    factors = EdgeFactors(*0.4 * torch.randn(3, 15, 8, 4, generator=generator), 0.0)
    noise = ForwardContext(graph, None, Noise(0, 0), range(500)).edge_noise(range(8), 8)
    prior = EdgePrior(graph, 500, 8, NormalParameters(*0.3 * torch.randn(2, 15, 8, generator=generator)))
    posterior = EdgePosterior(factors, prior, noise, trainer.network.backend)
    weights = posterior.rsample()
    estimate = posterior.log_prob(weights) - prior.log_prob(weights)
    assert float(estimate) == pytest.approx(float(kl_divergence(posterior, prior)), rel=0.02)


@pytest.mark.parametrize("mode", ["exact", "sampled"])
@pytest.mark.parametrize("inputs", ["data.features=none", "data.label_input=0.6"])
def test_validation_and_test_labels_cannot_leak(mode, inputs):
    def train_and_predict(graph, folder):
        shards = make_shards(graph, folder, parts=3)
        trainer, _ = make_trainer(shards, [inputs, f"halo.mode={mode}"])
        for epoch in range(3):
            train_epoch(trainer, epoch)
        whole = make_trainer(shards, [inputs])[0].feed.graph
        return predictive.predict(trainer.network, trainer.task, whole, None, seed=0, samples=4).moments

    graph, trains = small_graph(), small_graph().split == TRAIN
    shifted = (graph.labels + 1) % 3
    honest = train_and_predict(graph, "honest")
    assert torch.equal(
        train_and_predict(replace(graph, labels=np.where(trains, graph.labels, shifted)), "others"), honest
    )
    assert not torch.allclose(
        train_and_predict(replace(graph, labels=np.where(trains, shifted, graph.labels)), "own"), honest
    )


def test_a_label_that_is_fed_in_is_not_scored():
    """With no edges and no features, only a node's own label could tell its class, so nothing can be learned."""
    graph = small_graph(300, degree=0)
    trainer, _ = make_trainer(make_shards(graph, "shards"), ["data.features=none", "train.consistency=0", *NO_DROPOUT])
    log_likelihoods = [float(train_epoch(trainer, epoch).log_likelihood) for epoch in range(120)]
    assert np.mean(log_likelihoods[-60:]) == pytest.approx(-math.log(3), abs=0.06)
    nodes, encoder = trainer.feed.graph.nodes, trainer.network.encoder
    assert not torch.equal(encoder.shows_label(nodes, Noise(0, 0)), encoder.shows_label(nodes, Noise(0, 1)))


def test_extreme_edge_weights_and_no_kl_keep_the_gradients_finite():
    trainer, _ = make_trainer(make_shards(small_graph(30), "shards"), ["train.kl_weight=0"])
    with torch.no_grad():
        trainer.network.posterior.weight *= 3000
    assert trainer.gradients(0).isfinite().all()
    assert all(weight.grad.isfinite().all() for weight in trainer.network.parameters())
    assert not trainer.network.prior.weight.grad.any()


def test_a_cooldown_lowers_both_rates_in_a_line_over_the_last_steps():
    rates = ["train.learning_rate=0.1", "train.edge_learning_rate=0.01"]
    overrides = ["train.epochs=4", "train.cooldown=0.5", "halo.mode=sampled", "train.parts_per_step=1", *rates]
    trainer, found = make_trainer(make_shards(small_graph(30), "shards", 2), overrides)[0], []
    for step in range(8):
        trainer.step(step)
        found.append([optimiser.rate for optimiser in trainer.optimisers])
    np.testing.assert_allclose(found, np.outer([1, 1, 1, 1, 1, 0.75, 0.5, 0.25], [0.1, 0.01]))


def test_adam_takes_the_steps_of_torchs_class_and_leaves_a_weight_without_a_gradient_alone():
    ours, theirs = ([torch.linspace(-1, 1, 5).requires_grad_() for _ in range(2)] for _ in range(2))
    optimisers = (Adam(ours, rate=0.1, decay=0.01), torch.optim.Adam(theirs, lr=0.1, weight_decay=0.01))
    for step in range(6):
        for weights, optimiser in zip((ours, theirs), optimisers, strict=True):
            weights[0].grad = (weights[0].detach() + step).sin()
            weights[1].grad = weights[0].grad.square() if step % 3 == 2 else None
            optimiser.step()
    torch.testing.assert_close(ours, theirs)
