"""A run refuses inputs that are not the ones that it means, and results that mean nothing."""

import itertools
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import bronx_gnn
from bronx_gnn.errors import BadInput
from bronx_gnn.graph.split import VAL
from tests.commands import UNTRACKED, contents
from tests.graphs import make_shards, small_graph
from tests.tables import FLAGS, frames, save, write

SHORT = {"settings": {"train.epochs": 2, "eval.samples": 2}, "experiment": None}


def test_a_resumed_run_notices_changed_tables_and_takes_ones_that_are_only_saved_again(cli):
    edges, nodes = frames(small_graph())
    save(edges, nodes)
    command = ("run", *FLAGS, "--out", "run", "--resume", *UNTRACKED)
    cli(*command).ok()
    before = contents("run")
    for changed in (
        (edges[1:], nodes),
        (edges, nodes.assign(f3=0.5)),
        (edges, nodes.assign(label=nodes["label"][::-1].array)),
    ):
        save(*changed)
        cli(*command).refused("has changed since it was partitioned")
    assert contents("run") == before
    write(nodes.to_csv(index=False, sep=";"), edges.to_csv(index=False))
    cli(*command).ok()


def test_so_does_fit_with_arrays():
    graph = small_graph()
    edge_index = np.stack(graph.incoming.nonzero())
    for _ in range(2):
        bronx_gnn.fit(bronx_gnn.Arrays(edge_index, graph.features, graph.labels), out="run", resume=True, **SHORT)
    with pytest.raises(BadInput, match="has changed"):
        bronx_gnn.fit(bronx_gnn.Arrays(edge_index, -graph.features, graph.labels), out="run", resume=True, **SHORT)


def test_shards_that_were_not_made_as_the_runs_are_refused(cli):
    edges, nodes = frames(small_graph())
    save(edges.assign(w=2.0), nodes)
    flags = {"weights": ("--edge-weight", "w"), "direction": ("--directed",), "split": ("--split", "part")}
    cli("run", *FLAGS, *itertools.chain(*flags.values()), "--out", "run", *UNTRACKED).ok()
    for lacking, phrase in (("weights", "no edge weights"), ("direction", "one-way edges"), ("split", "another split")):
        others = itertools.chain(*(each for name, each in flags.items() if name != lacking))
        cli("partition", *FLAGS, *others, "--out", lacking).ok()
        cli("predict", "run", "--shards", lacking, "--out", "p.csv").refused(phrase, "--like")
    save(edges.assign(w=2.0), nodes.assign(part=nodes["part"][::-1].array))
    cli("partition", *FLAGS, *itertools.chain(*flags.values()), "--out", "dealt again").ok()
    cli("predict", "run", "--shards", "dealt again", "--out", "again.csv").ok()
    tested = pd.read_csv("again.csv").query("split == 'test'")["node_id"]
    assert set(tested) == set(nodes["id"][(nodes["part"] == "test") & (nodes["part"][::-1].array == "test")])
    cli("partition", *FLAGS[:4], "--label", "lable", "--like", "run", "--out", "x").refused('no column "lable"')


def test_a_featureless_run_is_not_scored_without_its_labels(cli):
    edges, nodes = frames(small_graph())
    save(edges, nodes[["id", "label", "part"]])
    cli("run", *FLAGS, "--split", "part", "--out", "run", *UNTRACKED).ok()
    save(edges, nodes[["id", "label"]])
    cli("partition", *FLAGS, "--like", "run", "--out", "new").ok()
    cli("predict", "run", "--shards", "new", "--out", "p.csv").refused("takes training labels as input")


@pytest.mark.parametrize(
    ("damage", "phrase"),
    [
        (lambda config: config.write_text(""), "config.yaml is damaged"),
        (lambda config: config.write_text(config.read_text().partition("diffusion:")[0]), "lacks diffusion.solver"),
        (lambda config: config.write_text(config.read_text().replace("time: 5.0", "time: 1.0")), "diffusion.time=5.0"),
        (lambda _: shutil.copytree("other/checkpoints", "run/checkpoints", dirs_exist_ok=True), "another run"),
    ],
)
def test_settings_and_weights_that_are_not_the_runs_own_are_refused(cli, damage, phrase):
    make_shards(small_graph(), "shards")
    for name in ("run", "other"):
        cli("train", "shards", "--out", name, *UNTRACKED).ok()
    damage(Path("run/config.yaml"))
    cli("eval", "run").refused(phrase)
    cli("train", "shards", "--out", "run", "--resume", "--no-tracking").refused(phrase)


def test_predictions_that_are_not_finite_are_a_failure(cli):
    make_shards(small_graph(), "shards")
    wild = ("--set", "train.learning_rate=1e19", "--set", "train.epochs=1")
    outcome = cli("train", "shards", "--out", "run", *UNTRACKED, *wild)
    assert (outcome.code, "not finite" in outcome.err) == (1, True)
    assert not Path("run/predictions.parquet").exists()


def test_a_monitor_that_is_undefined_is_refused(cli):
    graph = small_graph(classes=2)
    graph.labels[graph.split == VAL] = 0
    make_shards(graph, "shards")
    cli("train", "shards", "--out", "run", *UNTRACKED, "--set", "train.monitor=auroc").refused("val/auroc is undefined")


@pytest.mark.parametrize(("asked", "used"), [("3", 3), ("", 2)])
def test_the_threads_that_the_environment_asks_for_are_used_or_else_all_cores(cli, monkeypatch, asked, used):
    make_shards(small_graph(), "shards")
    monkeypatch.setenv("OMP_NUM_THREADS", asked)
    monkeypatch.setattr("bronx_gnn.machine.cores", lambda: 2)
    said = cli("train", "shards", "--out", "run", "--set", "train.epochs=1", "--no-tracking").ok().err
    assert f"{used} threads each" in said
