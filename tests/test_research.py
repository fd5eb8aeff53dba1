"""`bronx tune` and `bronx reproduce`."""

import itertools
import json
import math
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import scipy.integrate
import scipy.special
import scipy.stats
import yaml

from bronx_gnn.reproduce import published, theory
from tests.commands import contents
from tests.graphs import make_shards, small_graph
from tests.runs import metrics_of, runs_in
from tests.tables import FLAGS, frames, save

BRIEF = ("--set", "train.epochs=10", "--set", "eval.every=2", "--set", "model.width=32", "--threads", 1)


def test_a_search_resumes_prunes_ignores_the_test_nodes_and_its_result_trains(cli, tmp_path):
    graph = small_graph()
    make_shards(graph, "shards")
    graph.labels[graph.split == 2] = 0
    make_shards(graph, "spoilt")
    cli("tune", "shards", "--out", "a.yaml", "--trials", 3, *BRIEF).ok()
    assert "Trial 3" not in cli("tune", "shards", "--out", "a.yaml", "--trials", 10, *BRIEF).ok().err
    cli("tune", "spoilt", "--out", "b.yaml", "--trials", 10, *BRIEF, "--no-tracking").ok()
    trials, unbroken = (json.loads(Path(f"{name}.trials.json").read_text())["trials"] for name in "ab")
    assert trials == unbroken
    assert {trial["state"] for trial in trials} == {"COMPLETE", "PRUNED"}
    assert not any("model.width" in trial["settings"] for trial in trials)

    best = min((trial for trial in trials if trial["state"] == "COMPLETE"), key=lambda trial: trial["curve"]["10"])
    assert yaml.safe_load(Path("a.yaml").read_text())["diffusion"]["time"] == best["settings"]["diffusion.time"]
    cli("train", "shards", "--out", "run", "--config", "a.yaml", "--no-tracking", *BRIEF[2:]).ok()
    points = json.loads(Path("run/history.json").read_text())["points"]
    assert min(value for name, step, value, _ in points if name == "val/nll" and step <= 10) == best["curve"]["10"]

    _, runs = runs_in(f"sqlite:///{tmp_path}/mlflow.db")
    [parent] = [run for run in runs if run.info.run_name == "a.yaml"]
    assert sum(run.data.tags.get("mlflow.parentRunId") == parent.info.run_id for run in runs) == 10
    assert parent.data.metrics["val/nll"] == best["curve"]["10"]
    assert not any(name.startswith("test/") for run in runs for name in run.data.metrics)

    Path("mine.yaml").write_text("precious")
    before = contents(".")
    cli("tune", "spoilt", "--out", "a.yaml", *BRIEF).refused("another graph")
    cli("tune", "shards", "--out", "mine.yaml", *BRIEF).refused("not the result of a search")
    assert contents(".") == before


def test_a_table_is_estimated_made_from_its_runs_and_resumed(cli):
    command = ("reproduce", "table1", "--out", "out", "--datasets", "generated", "--no-tracking", "--threads", 1)
    command += ("--models", "gcn,bronx-paper", "--set", "train.epochs=3", "--set", "eval.samples=2")
    assert cli(*command, "--seeds", 2, "--dry-run").ok().out.startswith("4 runs to do")
    assert not Path("out").exists()
    cli(*command, "--seeds", 1).ok()
    outcome = cli(*command, "--seeds", 2).ok()
    assert "2 runs to do" in outcome.err
    found = [100 * metrics_of(f"out/runs/generated/gcn/{seed}")["test/accuracy"] for seed in (0, 1)]
    assert f"| generated | gcn | {np.mean(found):.1f} ± {np.std(found, ddof=1):.1f} |" in outcome.out
    assert Path("out/table1.md").read_text() == outcome.out
    assert yaml.safe_load(Path("out/runs/generated/bronx-paper/1/config.yaml").read_text())["diffusion"]["source"] == 0
    cli(*command, "--seeds", 2, "--set", "train.epochs=4").refused("other settings")
    cli(*command, "--models", "gnc").refused('no model "gnc"')


def test_every_model_of_a_table_has_a_published_figure_to_stand_beside():
    for subject, models in published.MODELS.items():
        missing = {model for model in models if published.accuracy(model, "cora") is None}
        assert missing <= {"bronx-defaults", "sgc", "fastgcn"}, subject  # The paper gives no figure for these.
    assert [name for name in published.DATASETS if published.accuracy("bronx", name) is None] == []


def test_the_theory_page_has_its_pictures(cli):
    page = cli("reproduce", "theory", "--out", "out", "--datasets", "generated").ok().out
    assert sorted(path.name for path in Path("out").glob("*.png") if path.name in page) == [
        "energy.png",
        "jacobians.png",
        "logit-normal.png",
        "rewiring.png",
    ]


def moment(power, scale=3.0):
    return scipy.integrate.quad(
        lambda z: (2 * scipy.special.expit(scale * z)) ** power * scipy.stats.norm.pdf(z), -9, 9
    )[0]


def test_rings_differ_under_one_sample_and_agree_when_it_is_drawn_again():
    """The exact mean is a sum over walks, in which an edge that is taken twice brings its second moment."""
    moments, exact = [moment(power) for power in range(7)], {}
    for size in (3, 6):
        walks = (np.cumsum([0, *turns]) % size for turns in itertools.product((1, -1), repeat=6))
        exact[size] = np.mean(
            [math.prod(moments[n] for n in Counter(itertools.pairwise(walk)).values()) for walk in walks]
        )
        assert theory.ring_outputs(size, 6, 3.0, 200_000, shared=True).mean() == pytest.approx(exact[size], rel=0.01)
        assert theory.ring_outputs(size, 6, 3.0, 200_000, shared=False).mean() == pytest.approx(1, rel=0.01)
    assert exact[3] > 1.1 * exact[6]


def test_multisets_with_one_sum_differ_in_their_variance():
    for multiset in ((1.0, 3.0), (2.0, 2.0)):
        sums = theory.aggregate(multiset, 3.0, 200_000)
        assert (sums.mean(), sums.var()) == pytest.approx((4, (moment(2) - 1) * np.square(multiset).sum()), rel=0.01)


def test_noise_delays_smoothing_and_keeps_jacobians_up():
    graph = small_graph(40)
    energies = [theory.dirichlet_energies(graph.incoming, graph.features, 5, scale, 30) for scale in (0, 1, 3)]
    assert np.all(np.diff(energies, axis=0)[:, 1:] > 0)
    plain, noisy = (theory.jacobians(graph.incoming, 6, scale, 2000) for scale in (0, 3))
    np.testing.assert_allclose(plain, np.linalg.matrix_power(theory.symmetric(graph.incoming).toarray(), 6))
    assert noisy.sum() > 1.1 * plain.sum()
    assert np.all(noisy >= 0.85 * plain)  # At least, but for the sampling error.


def test_the_logit_normals_density_gives_its_distribution():
    mass = scipy.integrate.quad(theory.logit_normal_density, 0, 0.8, args=(1.0, 2.0))[0]
    assert mass == pytest.approx(scipy.stats.norm.cdf(scipy.special.logit(0.8), 1, 2))


def test_a_searchs_file_trains_on_its_tables_and_a_runs_own_file_is_where_one_starts(cli):
    save(*frames(small_graph(90)))
    brief = ("--set", "train.epochs=2", "--set", "eval.samples=2", "--no-tracking")
    printed = cli("tune", *FLAGS, "--out", "t.yaml", "--trials", 1, *brief).ok().out
    assert "nodes.csv: 90 nodes" in cli(*printed.rpartition("bronx ")[2].split(), "--out", "run", *brief).ok().err
    said = cli("tune", "--config", "run/config.yaml", "--out", "u.yaml", "--trials", 2, "--no-tracking").ok().err
    assert "only where the search starts" in said
    first, second = (trial["settings"] for trial in json.loads(Path("u.trials.json").read_text())["trials"])
    assert first["train.learning_rate"] != second["train.learning_rate"]
    everything = (f"--set={key}={value}" for key, value in first.items())
    cli("tune", *FLAGS, "--out", "v.yaml", *everything, *brief).refused("nothing is left to search")


@pytest.mark.parametrize(
    ("features", "given", "key", "is_searched"),
    [
        (200, [], "model.components", True),
        (12, [], "model.components", False),
        (200, ["--preset", "paper"], "model.components", False),
        (200, ["--set", "model.blocks=1"], "model.input_dropout", True),
        (12, ["--set", "model.blocks=1"], "model.input_dropout", False),
    ],
)
def test_a_search_varies_only_what_can_matter_on_its_graph(cli, features, given, key, is_searched):
    make_shards(small_graph(90, features=features), "shards")
    cli("tune", "shards", "--out", "a.yaml", "--trials", 2, "--set", "train.epochs=1", "--no-tracking", *given).ok()
    trials = json.loads(Path("a.trials.json").read_text())["trials"]
    assert [key in trial["settings"] for trial in trials] == [is_searched] * 2
