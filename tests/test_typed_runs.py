"""Training on typed graphs: no leak from later edges, one answer on any workers, and what relations are worth."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from torch.distributions import Normal, kl_divergence

import bronx_gnn
from bronx_gnn.errors import BadInput
from bronx_gnn.model.context import ForwardContext
from bronx_gnn.model.kinds import KINDS
from bronx_gnn.noise.addressed import Noise
from bronx_gnn.partition.read.shards import Shards
from bronx_gnn.runs import checkpoint
from tests import shop
from tests.commands import UNTRACKED
from tests.graphs import make_trainer
from tests.runs import assert_same_state, checkpoints_of, metrics_of
from tests.shop import BUYS, FLAGS, IN_TIME, USES
from tests.tables import probabilities_by_id


def rewired(edges, start):
    """Every edge from `start` on has other ends, attributes and times. There are more, some to new devices."""
    others, _ = shop.shop(seed=1)
    others[USES]["to"] += "new"
    others[BUYS] = others[BUYS].assign(amount=1e6 * others[BUYS]["amount"], channel="phone")
    others["user", "reports", "user"] = others["user", "pays", "user"]
    changed = {key: frame.assign(at=frame["at"].clip(lower=pd.Timestamp(start))) for key, frame in others.items()}
    for key, frame in edges.items():
        changed[key] = pd.concat([changed[key], frame[frame["at"] < start]])
    return changed


def last_weights(run):
    tensors = checkpoint.load(checkpoints_of(run)[-1]).tensors
    return {name: tensor.tolist() for name, tensor in tensors.items() if not name.startswith("best.")}


@pytest.mark.parametrize("mode", ["exact", "sampled"])
def test_no_edge_from_after_a_cut_off_reaches_the_weights_or_that_splits_predictions(mode):
    edges, nodes = shop.shop()
    settings = {"halo.mode": mode, "partition.parts": 3}
    graphs = {"run": edges, "after-test": rewired(edges, "2024-04-01"), "after-val": rewired(edges, "2024-03-01")}
    found = {out: shop.fit(each, nodes, out, settings, **IN_TIME).predict() for out, each in graphs.items()}

    def same_in(split, other):
        before, after = (
            found[out].query(f"split == '{split}'").drop(columns=["prediction_set", "run_id"]) for out in ("run", other)
        )
        assert len(before) > 10
        return len({each.to_json(double_precision=15, date_format="iso") for each in (before, after)}) == 1

    assert_same_state("after-test", "run")
    assert [same_in(split, "after-test") for split in ("train", "val", "test")] == [True, True, False]
    assert last_weights("after-val") == last_weights("run")
    assert not same_in("val", "after-val")


@pytest.mark.parametrize(("mode", "blocks"), [("exact", 2), ("sampled", 0)])
def test_one_worker_and_three_agree_and_a_resume_is_bit_for_bit(cli, mode, blocks):
    edges, nodes = shop.shop()
    edges[BUYS]["weight"] = np.linspace(1, 5, len(edges[BUYS]))
    shop.save(edges, nodes)
    in_time = [f"--{key.replace('_', '-')}={value}" for key, value in IN_TIME.items()]
    cli("partition", *FLAGS, *in_time, "--edge-weight", "weight", "--parts", 4, "--out", "shards").ok()
    settings = [f"halo.mode={mode}", f"model.blocks={blocks}", "train.cooldown=0"]
    train = ("train", "shards", *UNTRACKED, *(f"--set={each}" for each in settings))
    cli(*train, "--out", "one").ok()
    cli(*train, "--out", "three", "--workers", 3).ok()
    assert metrics_of("three") == pytest.approx(metrics_of("one"), rel=1e-3, abs=1e-5)  # Sums in another order.
    one, three = (probabilities_by_id(pd.read_parquet(f"{out}/predictions.parquet")) for out in ("one", "three"))
    pd.testing.assert_frame_equal(three, one, atol=1e-4, rtol=0)
    one, three = (pd.read_csv(f"{out}/report/relations.csv") for out in ("one", "three"))
    pd.testing.assert_frame_equal(three, one, atol=1e-4, rtol=1e-3)
    cli(*train, "--out", "resumed", "--set", "train.epochs=2", "--set", "eval.every=2").ok()
    cli(*train, "--out", "resumed", "--resume").ok()
    assert last_weights("resumed") == last_weights("one")


def test_a_relation_is_in_the_posterior_and_the_prior_and_attributes_are_in_the_posterior(cli):
    shop.save(*shop.shop())
    cli("partition", *FLAGS, "--out", "shards").ok()
    trainer, _ = make_trainer(Shards.open(Path("shards")), ["model.blocks=1"])
    terms = trainer.network.blocks[0].relation_terms
    torch.nn.init.normal_(terms.weight)
    sites = []
    context = ForwardContext(trainer.feed.graph, None, Noise(0, 0), range(1))
    trainer.network.run(
        ForwardContext(**vars(context) | {"sample_edges": lambda site: sites.append(site) or site.posterior.rsample()})
    )
    [(_, posterior, prior)] = sites
    edges = posterior.graph.edges
    sources, destinations, relations = edges.adjacency.columns, edges.adjacency.rows, edges.data.relations
    keys, mean_queries, scale_queries, base, _ = posterior.factors
    maps = terms.weight.view(len(terms.typical), -1, 4)[relations]
    mean = (keys[sources] * mean_queries[destinations]).sum(2) + torch.einsum("ea,eah->eh", edges.data.attributes, maps)
    scale = ((keys[sources] * scale_queries[destinations]).sum(2) + base).exp()
    typical = terms.typical[relations]
    of_prior = Normal(prior.parameters.mean[sources] + typical, prior.parameters.log_scale[sources].exp())
    expected_kl = kl_divergence(Normal(mean + typical, scale), of_prior).sum()
    expected = (mean + typical + scale * Noise(0, 0).normal("edges/0", edges.keys, range(4))).sigmoid()
    torch.testing.assert_close(posterior.rsample()[:, 0], expected)
    found_loss, expected_loss = posterior.kl + posterior.rsample().sum(), expected_kl + expected.sum()
    torch.testing.assert_close(found_loss, expected_loss)
    gradients = (torch.autograd.grad(loss, list(terms.parameters())) for loss in (found_loss, expected_loss))
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-3)  # Sums of hundreds in float32.
    assert len(edges.keys.unique()) == len(edges.keys)


def test_the_posterior_learns_which_edges_to_trust_from_their_attribute():
    """A user's label is the colour of the one item that they rated highest. Summaries of ratings cannot tell it."""
    rng = np.random.default_rng(0)
    colours = rng.integers(2, size=2000)
    bought = rng.permutation(2000).reshape(500, 4)
    buys = pd.DataFrame({"from": np.arange(500).repeat(4), "to": bought.ravel(), "stars": [5, -1, -1, -1] * 500})
    nodes = {
        "user": pd.DataFrame({"id": range(500), "label": colours[bought[:, 0]]}),
        "item": pd.DataFrame({"id": range(2000), "colour": np.array(["red", "blue"])[colours]}),
    }
    settings = {"train.epochs": 80}
    run = shop.fit({BUYS: buys}, nodes, "rated", settings, edge_features="stars")
    blind = shop.fit({BUYS: buys}, nodes, "blind", settings, edge_features=[])
    assert run.metrics["test/accuracy"] > 0.97 > 0.8 > blind.metrics["test/accuracy"]

    edges = run.edges()
    assert set(edges["relation"]) == {"buys"}
    back = edges.query("reversed").merge(buys, left_on=["destination", "source"], right_on=["from", "to"])
    assert (len(back), set(back["source_type"]), set(back["destination_type"])) == (2000, {"item"}, {"user"})
    assert back.groupby("stars")["mean"].mean().is_monotonic_increasing
    report = pd.read_csv("rated/report/relations.csv").set_index("reversed")
    assert report["mean"].to_dict() == pytest.approx(edges.groupby("reversed")["mean"].mean().to_dict(), abs=0.02)
    assert pd.read_csv("rated/report/baselines.csv").set_index("model").loc["no edges", "accuracy"] < 0.65


def test_a_run_scores_new_tables_by_its_own_schema_and_counts_what_it_never_saw(cli, capsys):
    edges, nodes = shop.shop()
    run = shop.fit(edges, nodes)
    expected = run.predict()
    assert expected["node_id"].tolist() == list(range(90))

    newcomer = pd.DataFrame({"id": [900], "joined": [pd.Timestamp("2030-01-01")], "score": [1e30]})
    grown = {
        "shop": pd.DataFrame({"id": [0, 1]}),
        "item": pd.concat([nodes["item"], pd.DataFrame({"id": [900], "colour": ["green"]})]),
        "user": pd.concat([newcomer, nodes["user"]], ignore_index=True),
    }
    far = pd.DataFrame({"from": [900], "to": [900], "amount": [-1e30], "channel": ["phone"]})
    more = {BUYS: pd.concat([far, edges[BUYS]]), ("user", "likes", "item"): edges[BUYS][:7]}
    more["user", "buys", "shop"] = pd.DataFrame({"from": [0, 1, 2], "to": [0, 1, 1]})
    capsys.readouterr()
    found = run.predict(bronx_gnn.Tables(edges | more, grown))
    said = capsys.readouterr().err
    assert "2 left out, since the run never saw the kind shop" in said
    assert "7 dropped, since training never saw likes (user → item)" in said
    assert "3 dropped, since training never saw buys (user → shop)" in said
    assert np.isfinite(found["entropy"]).all()
    pd.testing.assert_frame_equal(probabilities_by_id(found[1:]), probabilities_by_id(expected), atol=1e-5, rtol=0)

    assert len(run.predict(bronx_gnn.Tables({BUYS: edges[BUYS]}, nodes))) == 90
    with pytest.raises(BadInput, match="has features of each item"):
        run.predict(bronx_gnn.Tables(edges, {"user": nodes["user"]}))
    with pytest.raises(ValueError, match="with relations"):
        run.model()(torch.zeros(2, len(run.model().encoder.weight)), torch.tensor([[0], [1]]))
    shop.save(edges, nodes)
    cli("partition", *FLAGS[:-2], "--out", "fewer").ok()
    cli("predict", "run", "--shards", "fewer", "--out", "p.csv").refused("other relations than the run", "--like")


def test_a_resume_notices_a_changed_attribute(cli):
    edges, nodes = shop.shop()
    shop.save(edges, nodes)
    command = ("run", *FLAGS, *UNTRACKED, "--out", "run", "--resume")
    cli(*command).ok()
    cli(*command).ok()
    cli("run", "--config", "run/config.yaml", "--out", "again", *UNTRACKED).ok()
    assert metrics_of("again") == metrics_of("run")
    edges[BUYS].loc[0, "amount"] = 77.7
    shop.save(edges, nodes)
    cli(*command).refused("has changed since")


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_model_trains_on_a_typed_graph(kind):
    run = shop.fit(*shop.shop(), settings={"model.kind": kind, "train.epochs": 2})
    assert np.isfinite(run.metrics["test/nll"])


@pytest.mark.parametrize(
    ("settings", "options"),
    [
        ({"data.features": "none"}, {}),
        ({"data.task": "regression"}, {"label": "score", "directed": True}),
        ({"data.unknown_nodes": "add", "halo.mode": "sampled"}, {"edge_time": "at"}),
        ({"data.unknown_nodes": "drop", "model.norm": "batch"}, IN_TIME),
    ],
)
def test_a_run_gives_its_own_predictions_again_from_the_same_tables(settings, options):
    edges, nodes = shop.shop()
    if "data.unknown_nodes" in settings:
        nodes["user"] = nodes["user"][5:]
    run = shop.fit(edges, nodes, settings=settings | {"train.epochs": 2}, **options)
    stored = pd.read_parquet("run/predictions.parquet").set_index("node_id").sort_index()
    again = (
        run.predict(bronx_gnn.Tables(edges, nodes), as_of="own" if "edge_time" in options else None)
        .set_index("node_id")
        .sort_index()
    )
    assert stored.index.tolist() == list(range(5 if settings.get("data.unknown_nodes") == "drop" else 0, 90))
    pd.testing.assert_series_equal(again["aleatoric"], stored["aleatoric"], rtol=1e-4)


def test_a_kind_may_be_absent_from_a_later_table_of_all_kinds():
    edges, nodes = shop.shop(item_prefix="i")
    every_node = pd.concat([frame.assign(kind=key) for key, frame in nodes.items()]).astype({"id": str})
    run = shop.fit(edges, every_node, node_type="kind")
    fewer = {key: frame[:0] if key == BUYS else frame for key, frame in edges.items()}
    found = run.predict(bronx_gnn.Tables(fewer, every_node.query("kind == 'user'")))
    assert np.isfinite(found["entropy"]).all()
    assert len(found) == 90


def test_a_worker_without_a_part_takes_its_turn(cli):
    shop.save(*shop.shop())
    command = ("run", *FLAGS, *UNTRACKED, "--parts", 1, "--set", "halo.mode=sampled")
    cli(*command, "--out", "one").ok()
    cli(*command, "--out", "two", "--workers", 2).ok()
    assert metrics_of("two") == pytest.approx(metrics_of("one"), rel=1e-3, abs=1e-5)
