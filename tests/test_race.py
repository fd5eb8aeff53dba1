"""The race between shapes, and the trial of the evidence for edges."""

import re
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse

import bronx_gnn
from benchmarks.large_graphs import minesweeper
from bronx_gnn.datasets.generated import generate
from bronx_gnn.runs.folder import RunFolder


def test_a_deep_problem_with_few_labels_gets_one_winner_on_any_workers_and_a_resume_keeps_it(capfd):
    board = minesweeper(24)
    source = bronx_gnn.Arrays(board.edges, board.features, board.labels, board.split)
    settings = {
        "train.epochs": 180,
        "train.patience": 30,
        "eval.samples": 2,
        "model.trees": False,
        "partition.parts": 2,
    }
    scores = []
    for workers in (1, 2):
        bronx_gnn.fit(source, out=f"run-{workers}", settings=settings, workers=workers, experiment=None)
        [results] = re.findall(r"Raced 3 shapes for 30 epochs each, by val/nll: (.*)", capfd.readouterr().err)
        scores.append({shape: float(score) for shape, score in map(str.split, results.split(", "))})
        assert min(scores[-1], key=scores[-1].get) == "deep"
        assert RunFolder(Path(f"run-{workers}")).settings().model.blocks == 6
    assert scores[1] == pytest.approx(scores[0], rel=0.01)

    bronx_gnn.fit(source, out="run-1", settings=settings, resume=True, experiment=None)
    assert "Raced" not in capfd.readouterr().err
    assert RunFolder(Path("run-1")).settings().model.blocks == 6


def test_evidence_stays_off_where_the_edges_that_look_false_correct_noisy_features():
    made = generate(30_000, degree=6)
    source = bronx_gnn.Arrays(np.stack(scipy.sparse.triu(made.incoming).nonzero()), made.features, made.labels)
    settings = {"train.epochs": 10, "eval.samples": 2, "model.blocks": 0, "model.trees": False, "partition.parts": 1}
    run = bronx_gnn.fit(source, out="auto", settings=settings, experiment=None)
    assert run.metrics["graph/false_edge_share"] > 0.2
    assert RunFolder(Path("auto")).settings().model.evidence is False
    weighed = bronx_gnn.fit("auto/shards", out="on", settings=settings | {"model.evidence": True}, experiment=None)
    assert weighed.metrics["val/nll"] > 1.05 * run.metrics["val/nll"]
