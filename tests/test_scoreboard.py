"""The intervals of the scoreboard, held against generated populations whose metrics are known."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn import metrics as sk

from bronx_gnn.analysis.scoreboard import CONSTANT, GAIN, MODEL, NO_EDGES, Entrant, Scoreboard
from bronx_gnn.config.schema import Eval
from bronx_gnn.distributed.world import World
from bronx_gnn.graph.schema import LabelSchema
from bronx_gnn.tasks import operating
from bronx_gnn.tasks.calibration import Calibration, Scored
from bronx_gnn.tasks.classification import Classification
from tests.commands import UNTRACKED

ORACLES = {
    "accuracy": lambda labels, scores: np.mean(labels == (scores > 0)),
    "auroc": sk.roc_auc_score,
    "average_precision": sk.average_precision_score,
}


def draw(nodes, offset, seed):
    """Labels, with the log odds of a good model and of a poor one."""
    random = np.random.default_rng(seed)
    seen, unseen = 1.5 * random.normal(size=(2, nodes))
    return (seen + unseen + offset + random.logistic(size=nodes) > 0).astype(int), seen + unseen + offset, seen + offset


def board_of(task, labels, good, poor, nodes):
    def entrant(log_odds):
        outputs = torch.from_numpy(np.column_stack([0 * log_odds, log_odds])).unsqueeze(1)
        return Entrant(Scored(task.sums(outputs), torch.from_numpy(labels), torch.arange(len(labels))), Calibration())

    entrants = {MODEL: entrant(good), CONSTANT: entrant(poor)}
    return Scoreboard.of(entrants, torch.from_numpy(nodes), task, World())


@pytest.mark.parametrize(
    ("metric", "counts", "offset", "repeats"),
    [("accuracy", [50, 50], 0, 5), ("auroc", [50, 50], 0, 1), ("average_precision", [95, 5], -5, 1)],
)
def test_intervals_hold_the_true_metric_in_90_to_99_of_100_draws(metric, counts, offset, repeats):
    """With `repeats`, each node is asked about several times, which tells no more than once."""
    positive = None if metric == "accuracy" else 1
    task = Classification(LabelSchema(classes=[0, 1], train_nodes=counts, positive=positive), Eval())
    labels, *models = draw(500_000, offset, 1000)
    good, poor = (ORACLES[metric](labels, each) for each in models)
    held = {MODEL: 0, GAIN: 0}
    for seed in range(100):
        board = board_of(task, *(each.repeat(repeats) for each in (*draw(600, offset, seed), np.arange(600))))
        assert board.headline == metric
        for name, truth in ((MODEL, good), (GAIN, good - poor)):
            held[name] += abs(board.estimates[name].value - truth) <= board.estimates[name].margin
    assert all(90 <= count <= 99 for count in held.values()), held


def test_one_positive_gives_no_interval():
    task = Classification(LabelSchema(classes=[0, 1], train_nodes=[95, 5], positive=1), Eval())
    _, *models = draw(50, 0, 0)
    rows = board_of(task, np.eye(50, dtype=int)[0], *models, np.arange(50)).rows()
    assert {row["low"] for row in rows} == {None}


def test_a_run_prints_and_stores_one_scoreboard_on_any_workers(cli):
    train = ("run", "generated", "--parts", 2, "--set", "train.epochs=3", "--set", "eval.samples=2", *UNTRACKED)
    said = cli(*train, "--out", "run").ok().err
    board = pd.read_csv("run/report/scoreboard.csv", index_col="model")
    test = pd.read_parquet("run/predictions.parquet").query("split == 'test'")
    accuracy = (test["label"] == test["prediction"]).mean()
    assert board["value"][MODEL] == pytest.approx(accuracy)
    assert board["value"][GAIN] == pytest.approx(accuracy - board["value"][NO_EDGES])
    binomial = 1.96 * np.sqrt(accuracy * (1 - accuracy) / len(test))
    assert board["high"][MODEL] - accuracy == pytest.approx(binomial, rel=0.5)
    assert f"this model {accuracy:.4g} ± " in said

    cli("eval", "run", "--out", "again", "--workers", 2, "--no-tracking").ok()
    pd.testing.assert_frame_equal(pd.read_csv("again/report/scoreboard.csv", index_col="model"), board, atol=2e-3)


@pytest.mark.pictures
def test_a_rare_class_is_drawn_by_its_own_probability():
    labels, log_odds, _ = draw(200_000, -6, 0)
    probabilities = 1 / (1 + np.exp(-log_odds))
    counts, promised, found = operating.reliability(probabilities, labels == 1)
    assert counts.sum() == len(labels)
    assert (promised < 0.03).sum() == 4
    assert (abs(found - promised) < 3.5 * np.sqrt(promised * (1 - promised) / counts)).all()
    for name, picture in operating.pictures(probabilities**2, probabilities, labels == 1, "test").items():
        Path(name).write_bytes(picture)
        assert picture.startswith(b"\x89PNG")
