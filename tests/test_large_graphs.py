"""A graph's size chooses how a model is trained, and never which model."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import bronx_gnn
from bronx_gnn.config.resolve import SettingsSources
from bronx_gnn.eval.samples import enough_samples
from bronx_gnn.graph.split import NONE, TRAIN, VAL
from bronx_gnn.partition.manifest import NeighbourLabels
from bronx_gnn.pipeline.plan.facts import GraphFacts
from bronx_gnn.pipeline.plan.settings import resolve_settings
from tests.graphs import make_shards, make_trainer, small_graph
from tests.runs import assert_same_state, predictions_of

FROM_LABELS = ["train.consistency=0", "train.agreement=0"]


@pytest.mark.parametrize("features", ["numbers", "words", "typed"])
def test_a_thousand_copies_of_a_graph_get_its_model(features):
    neighbours = NeighbourLabels(homophily=0.1, reach=0.9)
    small = GraphFacts(400_000, features, 10_000, 10, 6000, (3000, 3000), neighbours)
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
    assert (settings.train.epochs <= 30) == is_quick
    assert (settings.halo.mode == "sampled" and settings.partition.parts >= 64) == is_quick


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
