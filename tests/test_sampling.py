"""Sampled halos, and the schedule of parts."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from bronx_gnn.noise.addressed import Noise
from bronx_gnn.partition.read.sampled import HaloPart
from bronx_gnn.pipeline.assembly import training_decoder
from bronx_gnn.train.feeds import PartCache
from bronx_gnn.train.schedule import Schedule
from tests.graphs import make_shards, make_trainer, small_graph
from tests.oracles import relative_error


def decoder_for(shards):
    return training_decoder(shards, make_trainer(shards)[1])


def test_with_the_whole_graph_as_halo_an_epoch_of_steps_is_the_exact_gradient():
    shards = make_shards(small_graph(40, degree=14, mixing=1, weighted=True), "shards", 3, np.arange(40) % 3, 10)
    no_dropout = [f"model.{kind}_dropout=0" for kind in ("input", "node", "output")]
    for overrides, tolerance in (
        (["train.parts_per_step=3"], 1e-5),
        (["train.parts_per_step=2", "model.edge_scale=0.01", "train.warmup=0", *no_dropout], 2e-3),
    ):
        # With all parts in one step the noise is the same too. With two steps it is not, so it is turned down.
        exact, _ = make_trainer(shards, overrides)
        sampled, _ = make_trainer(shards, [*overrides, "halo.mode=sampled", "halo.size=10"])
        terms, gradients = 0, []
        for step in range(sampled.feed.steps_per_epoch):
            terms += sampled.gradients(step)
            gradients.append({name: weight.grad.clone() for name, weight in sampled.network.named_parameters()})
        assert_close(terms, exact.gradients(0), rtol=tolerance, atol=0)
        for name, weight in exact.network.named_parameters():
            found = torch.stack([each[name] for each in gradients]).mean(0)
            assert relative_error(found, weight.grad) < tolerance, name


def test_a_sampled_graph_is_a_piece_of_the_real_one():
    graph = small_graph(weighted=True, one_way=True)
    shards = make_shards(graph, "shards", 4)
    local = HaloPart.read(decoder_for(shards), 1).sample(0.5, Noise(0, 0))
    ids, adjacency, owned = local.nodes.ids.numpy(), local.edges.adjacency, local.num_owned
    assert ids[:owned].tolist() == shards.read("nodes", 1)["index"].to_pylist()
    assert len(set(ids)) == owned + math.ceil(owned / 2)

    whole = graph.incoming.toarray() / graph.incoming.data.mean() + np.eye(graph.num_nodes)
    found = np.zeros((len(ids), len(ids)))
    found[adjacency.rows, adjacency.columns] = local.edges.data.weights
    np.testing.assert_allclose(found, whole[ids][:, ids], rtol=1e-5)
    assert local.edges.keys.tolist() == (ids[adjacency.columns] * 2**32 + ids[adjacency.rows]).tolist()
    assert local.kl_scale * local.num_owned_edges == pytest.approx(np.count_nonzero(whole[ids[:owned]]))


def test_candidates_are_drawn_in_proportion_to_their_mass():
    part = HaloPart.read(decoder_for(make_shards(small_graph(60), "shards", 3)), 0)
    candidates = part.nodes.ids[-len(part.mass) :].tolist()
    drawn = [candidates.index(int(part.sample(1e-9, Noise(0, step)).nodes.ids[-1])) for step in range(1000)]
    shares = np.bincount(drawn, minlength=len(candidates)) / 1000
    np.testing.assert_allclose(shares, part.mass / part.mass.sum(), atol=0.035)  # Three standard errors.
    assert part.sample(1e-9, None).nodes.ids[-1] == candidates[part.mass.argmax()]


@given(st.integers(1, 20), st.integers(1, 9), st.integers(1, 6), st.integers(0, 50))
def test_an_epoch_takes_each_part_once_whatever_the_workers(parts, parts_per_step, workers, epoch):
    schedule, seen = Schedule(range(parts), parts_per_step, seed=0), []
    for step in range(epoch * schedule.steps_per_epoch, (epoch + 1) * schedule.steps_per_epoch):
        dealt = [schedule.parts_of(step, rank, workers) for rank in range(workers)]
        together = sorted(part for own in dealt for part in own)
        assert together == sorted(schedule.parts_of(step, 0, 1))
        assert 1 <= len(together) <= parts_per_step
        assert all(set(own) <= set(schedule.all_parts_of(rank, workers)) for rank, own in enumerate(dealt))
        seen += together
    assert sorted(seen) == list(range(parts))


def test_parts_meet_different_partners_from_epoch_to_epoch():
    assert len({tuple(Schedule(range(8), 2, seed=0).parts_of(step, 0, 1)) for step in range(200)}) == 16


def test_the_cache_keeps_what_fits(monkeypatch):
    decoder = decoder_for(make_shards(small_graph(), "shards", 4, np.arange(200) % 4))
    budget = sum(HaloPart.read(decoder, part).nbytes for part in (0, 1))
    reads, read = [], HaloPart.read
    monkeypatch.setattr(HaloPart, "read", lambda _, part: reads.append(part) or read(decoder, part))
    cache = PartCache(decoder, budget)
    for part in [0, 1, 2, 3] * 2:
        assert cache.get(part).nodes.ids[0] % 4 == part
    assert reads == [0, 1, 2, 3, 2, 3]
