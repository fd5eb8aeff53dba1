"""Stacked blocks, the encoder for tables, and the defaults that choose them."""

import itertools
import math
from dataclasses import replace
from pathlib import Path

import networkx
import numpy as np
import pandas as pd
import pytest
import scipy.stats
import sklearn.metrics
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.sparse import csr_array
from torch.distributions import Normal, kl_divergence
from torch.nn.functional import batch_norm, gelu, layer_norm
from torch.testing import assert_close

import bronx_gnn
from bronx_gnn.config.defaults import ABLATIONS
from bronx_gnn.config.resolve import SettingsSources
from bronx_gnn.eval import predictive
from bronx_gnn.eval.edges import summarise_edges
from bronx_gnn.graph.split import TRAIN
from bronx_gnn.model.bins import Bins
from bronx_gnn.model.kinds import KINDS
from bronx_gnn.noise.addressed import Noise
from bronx_gnn.partition.manifest import NeighbourLabels
from bronx_gnn.partition.statistics import measure_neighbour_labels
from bronx_gnn.pipeline.plan.facts import GraphFacts
from bronx_gnn.pipeline.plan.settings import resolve_settings, settings_for_shards
from bronx_gnn.train.trainer import under
from tests.commands import UNTRACKED
from tests.graphs import make_shards, make_trainer, small_graph
from tests.oracles import relative_error
from tests.runs import metrics_of
from tests.tables import FLAGS, save

BLOCKS = ["model.blocks=2", "model.width=8", "model.heads=2", "model.bins=4"]


def shaken(graph, overrides):
    """At their starting values some weights hardly matter, and a mistake in them would not show."""
    trainer, settings = make_trainer(make_shards(graph, "shards"), [*BLOCKS, "data.scaling=none", *overrides])
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for weight in trainer.network.parameters():
            weight += 0.1 * torch.randn(weight.shape, generator=generator)
    return trainer, settings


def dense_bins(values, bins):
    """`[nodes, bins]`, centred, from the quantiles of one column."""
    distinct = np.unique(values)
    knots = (
        distinct
        if len(distinct) <= bins + 1
        else np.unique(np.quantile(values, np.linspace(0, 1, bins + 1), method="nearest"))
    )
    inside = np.stack([np.interp(values, pair, (0, 1)) for pair in itertools.pairwise(knots)], axis=1)
    return np.pad(inside - inside.mean(0), ((0, 0), (0, bins + 1 - len(knots))))


def dense_numbers(numbers, bins, weights):
    """The line and the bins of every column, under its gain."""
    spreads = np.where(np.ptp(numbers, axis=0), numbers.std(0), 1)
    standard = torch.tensor(((numbers - numbers.mean(0)) / spreads).clip(-4, 4))
    binned = torch.tensor(
        np.stack(
            [dense_bins(column, bins) if np.ptp(column) else np.zeros((len(column), bins)) for column in numbers.T],
            axis=1,
        )
    )
    of_each = standard.unsqueeze(2) * weights["slopes"] + 0.1 * torch.einsum("nfb,fbw->nfw", binned, weights["weight"])
    return ((5 * weights["log_gains"]).exp() * of_each).sum(1)


def by_the_book(graph, network, noise, samples, time):
    """Log probabilities `[nodes, samples, classes]`, each edge's KL and its ends, in dense float64."""
    w = {name: weight.double() for name, weight in network.named_parameters()}
    own_weights = torch.tensor(graph.incoming.toarray(), dtype=torch.float64)
    v, u = own_weights.nonzero().T
    log_degree = torch.bincount(v, minlength=graph.num_nodes).double().log1p()
    numbers = np.c_[graph.features, log_degree]
    start = gelu(dense_numbers(numbers, 4, under("encoder.bins.", w)) + w["encoder.bias"])

    def linear(name, x):
        return x @ w[f"{name}.weight"].T + w[f"{name}.bias"]

    def norm(name, x):
        if name != "head.hidden" and network.settings.norm == "batch":
            return batch_norm(x, None, None, w[f"{name}.weight"], w[f"{name}.bias"], training=True)
        return layer_norm(x, [8], w[f"{name}.weight"], w[f"{name}.bias"])

    results = []
    kl = 0
    for sample in range(samples):
        h = start
        for block, owner in enumerate(("blocks.0.", "blocks.1.")):
            n = norm(f"blocks.{block}.norm", h)
            key, to_mean, to_scale = torch.einsum("khcw,nw->knhc", w[f"{owner}posterior.weight"], n)
            posterior = Normal((key[u] * to_mean[v]).sum(-1), (key[u] * to_scale[v]).sum(-1).exp())
            prior_mean, prior_log_scale = linear(f"{owner}prior", n)[u].chunk(2, dim=1)
            kl = kl + kl_divergence(posterior, Normal(prior_mean, prior_log_scale.exp())).sum(1) / samples
            standard = noise.normal(f"edges/{block}", u * 2**32 + v, range(2 * sample, 2 * sample + 2))
            weights = (posterior.loc + posterior.scale * standard).sigmoid() * own_weights[v, u, None]
            matrix = weights.new_zeros(len(h), len(h), 2).index_put((v, u), weights).permute(2, 0, 1)
            shares = matrix / matrix.sum(2, keepdim=True).clamp_min(1e-300)
            if time:
                shares = (torch.linalg.matrix_exp(time * shares.contiguous()) - torch.eye(len(h))) / math.expm1(time)
            values = linear(f"blocks.{block}.value", n).view(-1, 2, 4)
            message = torch.einsum("hvu,uhc->vhc", shares, values).flatten(1)
            counted = message * (log_degree / log_degree.mean().clamp_min(1) - 1).unsqueeze(1)
            h = h + linear(
                f"blocks.{block}.back", gelu(linear(f"blocks.{block}.mix", torch.cat([n, message, counted], 1)))
            )
        results.append(linear("head.output", norm("head.hidden", h)).log_softmax(-1))
    return torch.stack(results, dim=1), kl, (u, v)


@pytest.mark.parametrize("backend", ["numba", "torch"])
@pytest.mark.parametrize(
    ("time", "kind", "norm", "samples"),
    [(0, {}, "layer", 3), (1.5, {"weighted": True, "one_way": True}, "layer", 3), (0, {}, "batch", 1)],
)
def test_the_loss_and_gradients_of_two_blocks_agree_with_dense_float64(backend, time, kind, norm, samples):
    graph = small_graph(21, degree=3, features=3, **kind)
    overrides = ["model.output_dropout=0", f"train.samples={samples}", "train.kl_weight=0.3", "data.label_input=0"]
    overrides += [f"model.norm={norm}"]
    overrides += [f"model.block_time={time}", "diffusion.tolerance=1e-7", f"diffusion.backend={backend}"]
    trainer, _ = shaken(graph, overrides)
    found = trainer.gradients(step=3)
    log_probabilities, kl, _ = by_the_book(graph, trainer.network, Noise(0, 3), samples, time)
    train = np.flatnonzero(graph.split == TRAIN)
    log_likelihood = log_probabilities[train, :, graph.labels[train]].mean()
    loss = -log_likelihood + 0.3 * kl.sum() / len(train)
    assert_close(found.double(), torch.stack([loss, log_likelihood, kl.sum() / len(train)]), rtol=1e-5, atol=0)
    weights = dict(trainer.network.named_parameters())
    assert not weights.pop("encoder.weight").grad.any()  # Every feature here goes through bins.
    for (name, weight), expected in zip(
        weights.items(), torch.autograd.grad(loss, list(weights.values())), strict=True
    ):
        assert relative_error(weight.grad, expected) < 1e-4, name


@pytest.mark.parametrize("lanes_at_once", [1, 2, 1000])
def test_predictions_and_edges_are_the_same_in_pieces_of_any_size(lanes_at_once, monkeypatch):
    graph = small_graph(21, degree=3, features=3)
    trainer, _ = shaken(graph, ["data.label_input=0"])
    monkeypatch.setattr(predictive, "lanes_that_fit", lambda *size: lanes_at_once)
    monkeypatch.setattr(predictive, "_ROWS_AT_ONCE", 4)
    local = trainer.feed.graph
    log_probabilities, kl, (u, v) = by_the_book(graph, trainer.network, Noise(0, -1), 4, 0)
    found = predictive.predict(trainer.network, trainer.task, local, None, seed=0, samples=4)
    assert_close(found.moments, log_probabilities.detach().exp().mean(1).float()[local.nodes.ids])
    summary = summarise_edges(trainer.network, trainer.task, local, None, seed=0, samples=4)
    by_key = dict(zip(local.edges.without_loops.keys.tolist(), summary.kl.tolist(), strict=True))
    assert [by_key[key] for key in (u * 2**32 + v).tolist()] == pytest.approx(kl.tolist(), rel=1e-4)


@given(st.integers(0, 999), st.integers(1, 9))
def test_a_number_is_a_line_with_bends_at_its_quantiles_and_is_flat_beyond(seed, count):
    rng = np.random.default_rng(seed)
    sample = np.c_[rng.pareto(1, 8 * count + 1), rng.integers(3, size=8 * count + 1), np.ones(8 * count + 1)]
    bins = Bins(torch.ones(1, 3, dtype=torch.bool), 8, 5)
    bins.fit(torch.tensor(sample).float().T)
    for weight in bins.requires_grad_(False).parameters():
        weight += torch.tensor(rng.normal(0, 0.2, weight.shape))
    found = bins(bins.place(torch.tensor(sample).float()), torch.ones(len(sample), 1), torch.arange(len(sample)))
    expected = dense_numbers(sample, 8, {name: weight.double() for name, weight in bins.named_parameters()})
    np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-4)
    wild, extreme = (
        torch.tensor(np.array(each)).float() for each in ([[1e30] * 3, [-1e30] * 3], [sample.max(0), sample.min(0)])
    )
    assert_close(*(bins(bins.place(each), torch.ones(2, 1), torch.arange(2)) for each in (wild, extreme)))


def opposites(nodes=900, seed=0):
    """A node's class is whether its amount is above its neighbours' median, which no smoothing can tell."""
    rng = np.random.default_rng(seed)
    edges = pd.DataFrame(rng.integers(nodes, size=(2 * nodes, 2)), columns=["source", "target"])
    table = pd.DataFrame({"id": range(nodes), "amount": np.exp(4 * rng.normal(size=nodes))})
    both = pd.concat([edges, edges.set_axis(["target", "source"], axis=1)])
    around = table["amount"][both["source"]].groupby(both["target"].to_numpy()).median().reindex(table["id"])
    table["label"] = table["amount"] > around.fillna(1.0).to_numpy()
    table["shop"] = np.where(rng.random(nodes) < 0.02, table["id"].astype(str) + "x", rng.choice(["a", "b"], nodes))
    return edges, table


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    torch.set_num_threads(1)
    tables = bronx_gnn.Tables(*opposites(), label="label")
    out = tmp_path_factory.mktemp("deep") / "run"
    return bronx_gnn.fit(tables, out=out, settings={"train.epochs": 80}, experiment=None)


def test_the_defaults_learn_what_neither_smoothing_nor_the_features_alone_can(deep):
    assert deep.settings["model.blocks"] > 0
    baselines = pd.read_csv(Path(deep.path, "report/baselines.csv"), index_col="model")
    assert baselines["auroc"]["this model"] == pytest.approx(deep.metrics["test/auroc"])
    assert baselines["auroc"]["this model"] > baselines["auroc"]["no edges"] + 0.05 > 0.85
    test = deep.predict().query("split == 'test'")
    assert baselines["auroc"]["constant"] == 0.5
    assert baselines["nll"]["constant"] == pytest.approx(scipy.stats.entropy(test["label"].value_counts()), abs=0.01)


@pytest.mark.parametrize("wild", [1e30, -1e30])
@pytest.mark.parametrize("blocks", [None, 0])
def test_one_wild_cell_changes_few_predictions(deep, wild, blocks):
    edges, table = opposites()
    run = deep
    if blocks == 0:
        table["amount"] = np.log(table["amount"])
        run = bronx_gnn.fit(
            bronx_gnn.Tables(edges, table, label="label"),
            settings={"model.blocks": 0, "train.epochs": 30},
            experiment=None,
        )
    before = run.predict().set_index("node_id")
    table.loc[5, "amount"] = wild
    after = run.predict(bronx_gnn.Tables(edges, table)).set_index("node_id").loc[before.index]
    assert np.isfinite(np.stack(after["probabilities"])).all()
    assert np.mean(after["prediction"] != before["prediction"]) < 0.01


def test_unseen_categories_are_read_as_the_rare_ones_and_not_as_blanks(deep):
    edges, table = opposites()

    def confidence(shop):
        changed = table.assign(shop=table["shop"].mask(table["id"] < 50, shop))
        return deep.predict(bronx_gnn.Tables(edges, changed))["confidence"]

    rare = table["shop"][table["shop"].str.endswith("x")].iloc[0]
    pd.testing.assert_series_equal(confidence("never seen"), confidence(rare))
    assert (confidence("never seen") - confidence(None)).abs().max() > 1e-3


def test_a_run_that_feeds_in_labels_predicts_its_training_nodes_and_a_graph_without_labels(deep):
    edges, table = opposites()
    assert deep.settings["data.label_input"] > 0
    train = deep.predict().query("split == 'train'")
    assert np.mean(train["prediction"] == train["label"]) > 0.85
    found = deep.predict(bronx_gnn.Tables(edges, table.drop(columns="label"))).set_index("node_id").sort_index()
    assert np.mean(found["prediction"] == table["label"]) > deep.metrics["test/accuracy"] - 0.03


def test_the_trained_module_gives_the_runs_probabilities():
    graph = small_graph(features=3)
    settings = {"model.blocks": 2, "data.scaling": "none", "data.label_input": 0, "train.epochs": 20}
    run = bronx_gnn.fit(make_shards(graph, "shards").folder, settings=settings, experiment=None)
    edge_index = torch.tensor(np.stack(graph.incoming.nonzero())).long()
    torch.manual_seed(0)
    logits, kl = run.model()(torch.tensor(graph.features), edge_index, samples=16)
    expected = run.predict().sort_values("node_id")["prediction"].to_numpy()
    assert np.mean(logits.softmax(-1).mean(1).argmax(1).numpy() == expected) > 0.97  # The samples are others.
    assert kl > 0


@pytest.mark.parametrize("kind", ["bronx", *ABLATIONS])
def test_the_plain_module_trains_every_weight_of_each_ablation(kind):
    graph = small_graph(30, features=3)
    model = KINDS[kind](3, 3, {"model.blocks": 2, "model.width": 8, "model.heads": 2})
    logits, kl = model(torch.tensor(graph.features), torch.tensor(np.stack(graph.incoming.nonzero())).long(), samples=2)
    (logits.square().sum() + kl).backward()
    idle = [name for name, weight in model.named_parameters() if not weight.grad.any()]
    assert (logits.shape, idle) == ((30, 2, 3), ["encoder.weight"])


def test_blocks_fit_a_number_and_report_its_r2(cli):
    edges, table = opposites()
    save(edges, table.assign(label=np.log(table["amount"]) + table["label"]))
    outcome = cli(
        "run", *FLAGS, "--out", "run", *UNTRACKED, "--set", "data.task=regression", "--set", "train.epochs=50"
    ).ok()
    assert "Chose model.blocks=" in outcome.err
    test = pd.read_parquet("run/predictions.parquet").query("split == 'test'")
    assert metrics_of("run")["test/r2"] == pytest.approx(sklearn.metrics.r2_score(test["label"], test["prediction"]))
    assert metrics_of("run")["test/r2"] > 0.8


def test_a_model_that_is_no_better_than_its_baselines_is_warned_of(cli):
    make_shards(small_graph(3000, mixing=1), "shards")
    smoothing = ("--set", "diffusion.source=0", "--set", "train.epochs=40", "--set", "model.trees=false")
    assert "one without edges" in cli("train", "shards", "--out", "run", *UNTRACKED, *smoothing).ok().err
    make_shards(small_graph(600), "useful")
    assert "no better" not in cli("train", "useful", "--out", "other", *UNTRACKED, *smoothing).ok().err


TABLE = GraphFacts(40_000, "numbers", 10_000, 10, 6000, (3000, 3000), NeighbourLabels(homophily=0.6, reach=0.9))


@pytest.mark.parametrize(
    ("changes", "flags", "has_blocks", "feeds_labels"),
    [
        ({}, {}, True, True),
        ({"neighbours": NeighbourLabels(homophily=0.6, reach=0.1)}, {}, True, False),
        ({"train_nodes": 40, "class_sizes": (20, 20)}, {}, False, False),
        ({}, {"model.blocks": "0"}, False, False),
        ({}, {"diffusion.time": 8}, False, False),
        ({}, {"model.kind": "gcn"}, False, False),
        ({}, {"model.kind": "mine:Model"}, True, True),
        ({}, {"model.kind": "bronx-prior"}, True, True),
        ({"train_nodes": 40, "class_sizes": (20, 20)}, {"model.blocks": 3}, True, True),
        ({"features": "words"}, {}, False, False),
        ({"features": "words", "edges": 100_000}, {}, False, True),
        ({"features": "words", "neighbours": NeighbourLabels(homophily=0.2, reach=0.9)}, {}, True, True),
    ],
)
def test_defaults_go_by_the_facts_and_give_way_to_what_is_asked(changes, flags, has_blocks, feeds_labels):
    settings = resolve_settings(SettingsSources.checked(None, {}, flags), "any", replace(TABLE, **changes))
    assert (settings.model.blocks > 0, settings.data.label_input > 0) == (has_blocks, feeds_labels)


@pytest.mark.parametrize(
    ("degree", "mode", "norm", "drops_nodes"),
    [(4, "auto", "batch", False), (40, "auto", "batch", True), (40, "sampled", "batch", True)],
)
def test_many_labels_get_batch_norm_and_many_neighbours_are_dropped(degree, mode, norm, drops_nodes):
    facts = replace(TABLE, edges=degree * TABLE.nodes)
    model = resolve_settings(SettingsSources.checked(None, {}, {"halo.mode": mode}), "any", facts).model
    assert (model.norm, model.node_dropout > 0) == (norm, drops_nodes)


def test_words_that_most_nodes_share_get_less_weight_decay():
    def decay(share):
        graph = small_graph(200)
        words = csr_array(np.random.default_rng(0).random((200, 300)) < share, dtype=np.float32)
        manifest = make_shards(replace(graph, features=words), f"shards-{share}").manifest
        return settings_for_shards(SettingsSources(), manifest).train.weight_decay

    assert decay(0.35) == pytest.approx(decay(0.02) / 10)


def test_a_released_settings_file_and_the_papers_preset_mean_no_blocks():
    Path("old.yaml").write_text("version: 1\ntrain: {epochs: 5}")
    for sources in (SettingsSources.parse(None, "old.yaml", (), {}), SettingsSources("paper")):
        assert resolve_settings(sources, "any", TABLE).model.blocks == 0


def test_homophily_is_that_of_the_training_and_validation_nodes_alone():
    graph = small_graph(600)
    graph = replace(graph, split=np.arange(600) % 3)
    among = networkx.from_scipy_sparse_array(graph.incoming).subgraph(np.flatnonzero(graph.split < 2).tolist())
    networkx.set_node_attributes(among, dict(enumerate(graph.labels)), "label")
    found = measure_neighbour_labels(graph.as_graph())
    assert found.homophily == pytest.approx(networkx.attribute_assortativity_coefficient(among, "label"))
    assert found.reach == np.mean([any(other % 3 == 0 for other in among[node]) for node in among if node % 3 == 1])
