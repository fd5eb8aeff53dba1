"""A small class is predicted, covered and calibrated under the defaults."""

from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch

import bronx_gnn
from bronx_gnn.config.schema import Eval, Settings
from bronx_gnn.graph.schema import LabelSchema
from bronx_gnn.tasks.calibration import Calibration, Predictive, Scored
from bronx_gnn.tasks.classification import Classification
from tests.graphs import communities


def frauds(seed, count, known, share=0.12):
    rng = np.random.default_rng(seed)
    labels = (rng.random(count) < share).astype(int)
    nodes = pd.DataFrame(rng.normal(size=(count, 8)) + 0.7 * labels[:, None]).add_prefix("x")
    nodes = nodes.assign(id=range(count), fraud=pd.Series(labels[:known], dtype="Int64"))
    return bronx_gnn.Tables(communities(labels, 8, 0.3, rng), nodes, label="fraud"), labels


def test_with_few_labels_a_class_of_an_eighth_is_found_and_its_share_is_about_right():
    recalls = []
    shares = []
    for seed in range(3):
        tables, labels = frauds(seed, 1200, known=250)
        rows = bronx_gnn.fit(tables, settings={"train.epochs": 150}, experiment=None).predict()[250:]
        recalls.append(rows["prediction"][labels[250:] == 1].mean())
        shares.append(rows["positive_probability"].mean())
    assert np.mean(recalls) > 0.3
    assert np.mean(shares) == pytest.approx(0.12, abs=0.04)


def task_with(sizes, **settings):
    classes = list("abcde")[: len(sizes)]
    return Classification(LabelSchema(classes=classes, train_nodes=sizes), Eval(**settings))


def drawn(nodes, shares, seed, bias=0.0):
    """Labels from true probabilities, and those with the first class's log odds raised by `bias`."""
    generator = torch.Generator().manual_seed(seed)
    logits = torch.randn(nodes, len(shares), generator=generator) + torch.tensor(shares).log()
    labels = torch.multinomial(logits.softmax(1), 1, generator=generator).squeeze(1)
    said = (logits + bias * torch.eye(len(shares))[0]).softmax(1)
    return Scored(Predictive(said, *torch.zeros(2, nodes)), labels, torch.arange(nodes)), logits.softmax(1)


def coverage_by_class(task, shares, seed):
    kept, fresh = (drawn(nodes, shares, seed + nodes)[0] for nodes in (1000, 10_000))
    columns = task.columns(fresh.predictive, task.with_scores(Calibration(), kept), pa.nulls(10_000))
    sets = zip(fresh.labels.tolist(), columns["prediction_set"].to_pylist(), strict=True)
    return pd.Series([task.classes[label] in each for label, each in sets]).groupby(fresh.labels.numpy()).mean()


@pytest.mark.parametrize("shares", [[0.88, 0.12], [0.998, 0.002], [0.9, 0.085, 0.005, 0.005, 0.005]], ids=str)
def test_default_sets_cover_each_class_where_one_is_rare(shares):
    task = task_with([round(3000 * share) for share in shares])
    coverage = pd.concat([coverage_by_class(task, shares, seed) for seed in range(10)], axis=1).mean(axis=1)
    assert coverage.min() > 0.86  # Ten draws of some 20 conformal nodes give a standard error of 0.02.
    if len(shares) > 2:
        assert coverage.max() < 0.99, "the classes that have too few nodes each have enough together"


def test_default_sets_of_balanced_classes_are_sized_on_all_nodes():
    shares = [0.4, 0.3, 0.3]
    found, expected = (task_with([400, 300, 300], **each) for each in ({}, {"conformal": "marginal"}))
    assert coverage_by_class(found, shares, 0).equals(coverage_by_class(expected, shares, 0))


def test_calibration_after_few_labels_takes_out_a_bias_towards_the_largest_class():
    scored, truth = drawn(20_000, [0.8, 0.15, 0.05], 0, bias=1.5)
    task = task_with([160, 30, 10])
    assert (task.expected(scored.predictive, task.calibrate(scored)) - truth).abs().max() < 0.03


def test_no_setting_is_advised_for_a_rare_class():
    [line] = task_with([900, 90, 10]).advice(Settings())
    assert "'c' has 1.00%" in line
    assert "--set" not in line


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    torch.set_num_threads(1)
    tables, labels = frauds(0, 3000, known=1500)
    out = tmp_path_factory.mktemp("frauds") / "run"
    late = pd.DataFrame({"id": range(3000), "fraud": labels})[1500:]
    return bronx_gnn.fit(tables, out=out, settings={"train.epochs": 10}, experiment=None).path, late


@pytest.mark.parametrize(("frauds", "others"), [(150, 0), (150, 10), (0, 500), (1, 1200), (2, 0)])
def test_labels_that_were_picked_by_their_value_calibrate_nothing(cli, trained, frauds, others):
    run, late = trained
    pd.concat([late.query("fraud == 1")[:frauds], late.query("fraud == 0")[:others]]).to_csv("late.csv", index=False)
    options = ("--labels", "late.csv", "--out", "check", "--no-tracking")
    cli("eval", run, *options, "--recalibrate").refused("no sample of the nodes", "Label a random sample")
    assert not Path("check").exists()
    cli("eval", run, *options).ok()


def test_labels_that_have_calibrated_a_run_do_not_score_it(cli, trained):
    run, late = trained
    late.to_csv("late.csv", index=False)
    options = ("--labels", "late.csv", "--no-tracking", "--out")
    cli("eval", run, *options, "again", "--recalibrate").ok()
    cli("eval", "again", *options, "twice").refused("1,500 are training or validation nodes")


def test_validation_nodes_of_one_class_give_no_threshold():
    scored, _ = drawn(50, [0.5, 0.5], 0)
    task = Classification(LabelSchema(classes=[0, 1], train_nodes=[9, 9], positive=1), Eval(threshold="precision:0.9"))
    calibration = task.with_thresholds(Calibration(), scored._replace(labels=torch.ones(50, dtype=torch.int64)))
    assert not any(task.columns(scored.predictive, calibration, ood_score=None)["flagged"].to_pylist())
