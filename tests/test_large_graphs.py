"""A graph's size chooses how a model is trained, and never which model."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import bronx_gnn
from bronx_gnn.config.resolve import SettingsSources
from bronx_gnn.eval.samples import enough_samples
from bronx_gnn.graph.rows import two_way
from bronx_gnn.graph.split import NONE, TRAIN, VAL
from bronx_gnn.model.diffuser import Diffuser
from bronx_gnn.partition.manifest import NeighbourLabels
from bronx_gnn.pipeline.plan.facts import GraphFacts
from bronx_gnn.pipeline.plan.settings import resolve_settings
from bronx_gnn.train.loop import Loop
from tests.graphs import make_shards, make_trainer, small_graph
from tests.runs import assert_same_state, predictions_of

FROM_LABELS = ["train.consistency=0", "train.agreement=0"]


@pytest.mark.parametrize("features", ["numbers", "words", "both"])
def test_a_thousand_copies_of_a_graph_get_its_model(features):
    neighbours = NeighbourLabels(homophily=0.1, reach=0.9)
    small = GraphFacts(400_000, features, 10_000, 10, 6000, (3000, 3000), neighbours, edges_differ=features == "both")
    large = replace(small, edges=400_000_000, nodes=10_000_000, train_nodes=6_000_000, class_sizes=(3_000_000,) * 2)
    one, many = (resolve_settings(SettingsSources(), "any", facts) for facts in (small, large))
    assert (many.model, many.data) == (one.model, one.data)
    assert (one.halo.mode, many.halo.mode, one.model.norm) == ("exact", "sampled", "batch")


@pytest.mark.parametrize(
    ("changes", "flags", "is_quick"),
    [
        ({}, {}, True),
        ({"assigned_parts": 64}, {}, True),
        ({"assigned_parts": 4}, {}, False),
        ({"features": None}, {}, False),
        ({"edges": 9_000_000}, {}, False),
        ({}, {"halo.mode": "auto"}, False),
    ],
)
def test_a_short_schedule_comes_only_with_the_many_steps_that_it_counts_on(changes, flags, is_quick):
    facts = replace(GraphFacts(500_000, "words", 200_000, 900, 6000, (3000, 3000)), **changes)
    settings = resolve_settings(SettingsSources.checked(None, {}, flags), "any", facts)
    parts = settings.partition.parts
    steps = parts // settings.train.parts_in_a_step(parts) if settings.halo.mode == "sampled" else 1
    assert 100 <= steps * settings.train.epochs <= 500
    assert (settings.halo.size < 0.5) == is_quick
    assert (settings.halo.mode == "sampled" and settings.partition.parts >= 64) == is_quick


@pytest.mark.parametrize(
    ("edges", "cut_share", "mode"),
    [(2e6, None, "exact"), (2e6, 0.2, "exact"), (2e6, 0.03, "sampled"), (6e6, 0.2, "sampled")],
)
def test_blocks_take_small_parts_where_those_lose_little_or_the_graph_is_large(edges, cut_share, mode):
    facts = GraphFacts(int(edges), "numbers", 400_000, 9, 6000, (3000, 3000), cut_share=cut_share)
    settings = resolve_settings(SettingsSources(), "any", facts)
    assert (settings.halo.mode, settings.partition.parts) == (mode, 128)
    assert (settings.train.epochs < 10) == (mode == "sampled")


def ring_with_few_labels(nodes=300):
    """Each node hears the two on either side. One arc trains and another validates."""
    places = np.arange(nodes)
    incoming = two_way(np.tile(places, 2), np.concatenate([places + 1, places + 2]) % nodes, nodes)
    split = np.select([places < 20, (places >= 100) & (places < 130)], [TRAIN, VAL], NONE).astype(np.int8)
    return replace(small_graph(nodes, features=4), incoming=incoming, split=split)


SHAPES = {
    "blocks": ["model.blocks=2", "data.label_input=0.5"],
    "one diffusion": ["diffusion.time=1", "diffusion.symmetric=true", "model.likeness=true"],
}


def gradients_of(trainer):
    trainer.gradients(0)
    return {name: weight.grad.clone() for name, weight in trainer.network.named_parameters()}


@pytest.mark.parametrize("shape", SHAPES)
def test_what_no_label_reaches_is_left_out_and_changes_no_gradient_and_no_validation(shape, monkeypatch):
    shards = make_shards(ring_with_few_labels(), "shards", 3)
    chosen = [*SHAPES[shape], *FROM_LABELS, "train.kl_weight=0"]
    small, settings = make_trainer(shards, chosen)
    monkeypatch.setattr("bronx_gnn.train.reach._MOST_OF_THE_NODES", 0)
    whole, _ = make_trainer(shards, chosen)
    hops = len(whole.network.reach()) + 1
    assert [each.graph.num_owned for each in (small.feed, small.validation, whole.feed)] == [
        20 + 4 * hops,
        30 + 4 * hops,
        300,
    ]
    assert_close(gradients_of(small), gradients_of(whole))
    found, expected = (Loop(each, settings)._validate() for each in (small, whole))
    assert found == pytest.approx(expected, rel=1e-4)


def test_workers_agree_on_what_the_labels_reach():
    shards = make_shards(ring_with_few_labels(), "shards", 3).folder
    chosen = {"model.blocks": 2, "model.norm": "batch", "model.node_dropout": 0.3, "train.epochs": 5, "eval.samples": 2}
    one, three = (bronx_gnn.fit(shards, settings=chosen, workers=count, experiment=None).metrics for count in (1, 3))
    for name in ("train/loss", "train/kl", "val/nll"):
        assert three[name] == pytest.approx(one[name], rel=1e-3)


def test_later_blocks_work_on_fewer_rows_of_a_halo_and_give_the_same(monkeypatch):
    graph = replace(ring_with_few_labels(), split=np.full(300, TRAIN, np.int8))
    shards = make_shards(graph, "shards", 3, np.arange(300) // 100)
    trainer, _ = make_trainer(shards, ["model.blocks=3", "halo.mode=sampled", "model.node_dropout=0.3", *FROM_LABELS])
    rows = []
    for block in trainer.network.blocks:
        block.register_forward_hook(lambda _, __, state: rows.append(len(state)))
    narrowed = gradients_of(trainer)
    assert rows[:3] == [108, 104, 100]
    monkeypatch.setattr(Diffuser, "weighs_edges_by_their_ends", False)
    assert_close(narrowed, gradients_of(trainer))
    assert rows[-3:] == [112] * 3


def test_a_part_takes_a_step_only_for_its_training_examples_and_is_validated_only_for_its_own():
    graph = small_graph(200)
    assignment = np.arange(200) % 10
    split = np.select([assignment < 2, assignment == 7], [TRAIN, VAL], NONE).astype(np.int8)
    shards = make_shards(replace(graph, split=split), "shards", 10, assignment)
    sampled = ["halo.mode=sampled", "train.parts_per_step=1"]
    feed = make_trainer(shards, [*sampled, *FROM_LABELS])[0].feed
    assert feed.steps_per_epoch == 2
    [validated] = feed.validation_graphs()
    assert sorted(validated.examples.ids.tolist()) == np.flatnonzero(split == VAL).tolist()
    assert make_trainer(shards, [*sampled, "train.consistency=1"])[0].feed.steps_per_epoch == 10


def test_carried_statistics_come_to_those_of_the_whole_graph_and_one_part_has_the_exact_gradient():
    graph = small_graph(features=4)
    still = ["train.learning_rate=1e-12", "train.edge_learning_rate=0", "model.edge_scale=0.01", *FROM_LABELS]
    still += [f"model.{kind}_dropout=0" for kind in ("input", "node", "output")]
    chosen = ["model.blocks=1", "model.norm=batch", "data.label_input=0", *still]
    for parts in (3, 1):
        shards = make_shards(graph, f"shards-{parts}", parts)
        exact, sampled = (make_trainer(shards, [*chosen, f"halo.mode={mode}"])[0] for mode in ("exact", "sampled"))
        for trainer in (exact, sampled):
            trainer.step(0)
        assert_close(*(dict(each.network.blocks[0].norm.named_buffers()) for each in (sampled, exact)))
    for trainer in (exact, sampled):
        trainer.gradients(1)
    found, expected = (torch.cat([w.grad.flatten() for w in each.network.parameters()]) for each in (sampled, exact))
    assert_close(found, expected, rtol=1e-3, atol=1e-4)  # Float32, through a division by small spreads.


def test_carried_statistics_resume_bit_for_bit():
    shards = make_shards(small_graph(features=4), "shards", 4).folder
    chosen = {"model.blocks": 2, "model.norm": "batch", "halo.mode": "sampled", "train.parts_per_step": 2}
    chosen |= {"train.cooldown": 0, "eval.every": 2}
    bronx_gnn.fit(shards, out="whole", settings=chosen | {"train.epochs": 4}, experiment=None)
    for epochs in (2, 4):
        bronx_gnn.fit(shards, out="resumed", settings=chosen | {"train.epochs": epochs}, experiment=None, resume=True)
    assert_same_state("resumed", "whole")


@pytest.mark.parametrize(("excess", "samples"), [(0.0, 4), (0.03, 8), (0.07, 16), (1.0, 32)])
def test_samples_are_as_few_as_bring_the_nll_within_half_a_percent(excess, samples):
    assert enough_samples(1 + excess, 1 + excess, 1 + excess / 2) == samples


def test_a_run_keeps_the_number_of_samples_that_it_chose():
    shards = make_shards(small_graph(), "shards").folder
    settings = {"train.epochs": 3, "eval.samples": "auto", "model.edge_scale": 0.01}
    run = bronx_gnn.fit(shards, out="run", settings=settings, experiment=None)
    stored = predictions_of("run").set_index("node_id")["confidence"].sort_index()
    for asked, is_same in (("auto", True), (4, True), (8, False)):
        found = run.predict(settings={"eval.samples": asked}).set_index("node_id")["confidence"].sort_index()
        assert found.equals(stored) == is_same
