"""Any number of real processes gives the answer of one."""

import json

import numpy as np
import pytest
import torch

from bronx_gnn.distributed.world import World
from bronx_gnn.graph.split import TRAIN
from bronx_gnn.model.kinds import KINDS
from tests.graphs import make_shards, small_graph
from tests.oracles import relative_error
from tests.worker_probe import probe


@pytest.fixture
def probed(on_workers):
    def run(workers, cases, epochs=5):
        cases = {name: (str(shards.folder), overrides) for name, (shards, overrides) in cases.items()}
        on_workers(workers, "tests.worker_probe", json.dumps(cases), "out.pt", epochs)
        return torch.load("out.pt")

    return run


def assert_same(found, expected, case):
    assert torch.allclose(found["terms"], expected["terms"], rtol=1e-5, atol=0), case
    for name, gradient in expected["gradients"].items():
        assert (found["gradients"][name] - gradient).norm() <= 1e-5 * gradient.norm(), (case, name)
        # DDP has rearranged its bucket between the two.
        assert torch.equal(found["again"][name], found["gradients"][name]), (case, name)
    assert (found["probabilities"] - expected["probabilities"]).abs().max() < 1e-3, case


def test_exact_halos_give_the_single_process_result(probed, tmp_path):
    """Dropout, edge noise and the consistency term are on, as they are by default."""
    graph, awkward = small_graph(), small_graph(sparse=True, weighted=True, one_way=True, degree=3)
    labelled, plain = ["data.label_input=0.5", "model.readout=mlp", "train.agreement=1", "train.class_weights=0:3"], []
    labelled += ["diffusion.symmetric=true", "model.likeness=true"]
    expected = probe(make_shards(graph, tmp_path / "1").folder, plain, World())
    of_awkward = {"awkward": labelled, "components": ["model.components=8"]}
    whole, cut = make_shards(awkward, tmp_path / "a1"), make_shards(awkward, tmp_path / "a5", 5)
    others = {case: probe(whole.folder, settings, World()) for case, settings in of_awkward.items()}
    # Of three workers, the first has all the labels and the second only empty parts.
    lopsided = make_shards(graph, tmp_path / "lopsided", 6, np.where(graph.split == TRAIN, 0, 5))

    narrow = ["diffusion.states=bfloat16"]
    cases = {
        "torch backend": (make_shards(graph, tmp_path / "3", 3), ["diffusion.backend=torch"]),
        "bfloat16": (make_shards(graph, tmp_path / "b4", 4), narrow),
        "five parts": (make_shards(graph, tmp_path / "5", 5), plain),
        "fewer parts than workers": (make_shards(graph, tmp_path / "2", 2), plain),
        "no labels and no nodes": (lopsided, plain),
        **{case: (cut, settings) for case, settings in of_awkward.items()},
    }
    for case, found in probed(3, cases).items():
        if case == "bfloat16":  # Workers round their shares of a gradient before they are summed.
            assert 0 < relative_error(*(each["gradients"]["encoder.weight"] for each in (found, expected))) < 2**-6
            continue
        assert_same(found, others.get(case, expected), case)


def test_sampled_halos_give_the_same_on_one_worker_and_three(probed, tmp_path):
    graph, sampled = small_graph(sparse=True, weighted=True), "halo.mode=sampled"
    five = make_shards(graph, tmp_path / "5", 5)
    cases = {
        "gaps in the schedule": (five, [sampled, "train.parts_per_step=3", "train.cache_gb=0"]),
        "features that diffuse": (five, [sampled, "model.feature_norm=true", "model.components=5"]),
        "no labels and no nodes": (
            make_shards(graph, tmp_path / "odd", 3, np.where(graph.split == TRAIN, 0, 2)),
            [sampled],
        ),
        "idle workers and dopri5": (
            make_shards(graph, tmp_path / "1"),
            [sampled, "diffusion.solver=dopri5", "diffusion.time=1"],
        ),
    }
    expected = {case: probe(shards.folder, overrides, World()) for case, (shards, overrides) in cases.items()}
    for case, found in probed(3, cases).items():
        assert_same(found, expected[case], case)


def test_every_other_kind_of_model_gives_the_single_process_result_too(probed, tmp_path):
    graph, short = small_graph(weighted=True), ["diffusion.time=2", "model.width=32", "train.samples=2"]
    one, three = make_shards(graph, tmp_path / "1"), make_shards(graph, tmp_path / "3", 3)
    cases = {kind: (three, [f"model.kind={kind}", *short]) for kind in KINDS if kind != "bronx"}
    cases["feature norm"] = (three, [*cases["grand-random"][1], "model.feature_norm=true"])
    late = [*short, "model.feature_norm=true", "data.label_input=0.5"]
    cases["features that diffuse"] = (three, late)
    for kind, found in probed(2, cases, epochs=2).items():
        assert_same(found, probe(one.folder, cases[kind][1], World(), epochs=2), kind)


def test_blocks_give_the_same_on_one_worker_and_three(probed, tmp_path):
    graph = small_graph(weighted=True, one_way=True, features=4)
    one = make_shards(graph, tmp_path / "1")
    five = make_shards(graph, tmp_path / "5", 5)
    blocks = ["model.blocks=2", "data.label_input=0.5", "train.samples=2"]
    cases = {
        "one hop": (five, blocks),
        "idle workers": (make_shards(graph, tmp_path / "2", 2), [*blocks, "model.block_time=1", "train.agreement=1"]),
        "likeness": (make_shards(graph, tmp_path / "l2", 2), [*blocks, "model.likeness=true"]),
        "batch norm": (five, [*blocks, "model.norm=batch"]),
        "uncertain weights": (five, [*blocks, "model.kind=bronx-weights"]),
        "ensemble": (five, [*blocks, "model.members=2"]),
        "sampled": (five, [*blocks, "halo.mode=sampled", "model.norm=batch", "model.members=2"]),
    }
    for case, found in probed(3, cases, epochs=5).items():
        reference = five if case == "sampled" else one
        assert_same(found, probe(reference.folder, cases[case][1], World(), epochs=5), case)
