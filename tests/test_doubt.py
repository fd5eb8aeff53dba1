"""`epistemic` covers the weights: its closed forms against sampling, and what it follows in a run."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn.metrics import roc_auc_score

import bronx_gnn
from benchmarks.doubt import graph
from bronx_gnn.config.schema import Eval
from bronx_gnn.graph.schema import LabelSchema, Target
from bronx_gnn.runs import checkpoint
from bronx_gnn.tasks.base import task_class
from bronx_gnn.tasks.calibration import Calibration, Predictive

SCHEMAS = {
    "classification": LabelSchema(classes=[0, 1, 2], train_nodes=[9, 9, 9]),
    "multilabel": LabelSchema(classes=[0, 1, 2], train_nodes=[9, 9, 9], all_train_nodes=20),
    "regression": LabelSchema(target=Target(mean=0, spread=1)),
}
SHORT = {"train.epochs": 40, "eval.samples": 4, "model.blocks": 2, "data.label_input": 0}


@pytest.mark.parametrize("name", SCHEMAS)
@pytest.mark.parametrize("variance", [0.05, 1.0, 25.0])
def test_the_closed_form_is_near_sampling_the_noise(name, variance):
    task = task_class(name)(SCHEMAS[name], Eval())
    generator = torch.Generator().manual_seed(0)
    outputs = torch.randn(30, 1, task.outputs, generator=generator)
    noise = variance**0.5 * torch.randn(30, 4000, task.outputs, generator=generator)
    if name == "regression":
        noise[..., 1] = 0
    sampled = Predictive(*(total / 4000 for total in task.sums(outputs + noise)))
    closed = task.widened(task.sums(outputs), torch.full((30,), variance))
    found, expected = (task.columns(each, Calibration(), None)["epistemic"].to_numpy() for each in (closed, sampled))
    # These are approximations: the mean is the probit's, and the entropy's split is exact only at its two ends.
    np.testing.assert_allclose(found, expected, rtol=0.25)
    torch.testing.assert_close(
        *(task.expected(each, Calibration()) for each in (closed, sampled)),
        rtol=0,
        atol=0.07 + variance**0.5 / 20 * (name == "regression"),
    )


def test_the_posterior_of_the_last_layer_is_bayesian_linear_regressions():
    source = graph(0, 300)
    source = replace(source, labels=source.features[:, 0])
    settings = SHORT | {"data.task": "regression", "model.kind": "bronx-mle", "model.trees": False}
    run = bronx_gnn.fit(source, out="run", settings=settings, experiment=None)
    table = run.predict(embeddings=True)
    weights = checkpoint.load(Path("run/checkpoints/best.safetensors")).tensors
    hidden = torch.nn.functional.layer_norm(
        torch.from_numpy(np.stack(table["embedding"])),
        (32,),
        weights["head.hidden.weight"],
        weights["head.hidden.bias"],
    )
    inputs = np.column_stack([hidden, np.ones(len(table))])
    temperature = run.metrics["train/temperature"] * source.labels[source.split == "train"].var()
    noise = table["aleatoric"].to_numpy() / temperature
    trains = (table["split"] == "train").to_numpy()
    precision = inputs[trains].T @ (inputs[trains] / noise[trains, None]) + np.eye(33) / float(
        weights["head.output.weight"].square().mean()
    )
    expected = temperature * np.sum(inputs @ np.linalg.inv(precision) * inputs, axis=1)
    np.testing.assert_allclose(table["epistemic"][trains], expected[trains], rtol=0.02)


def test_it_falls_with_more_labels_and_finds_features_outside_the_training_range():
    means = []
    for labels in (200, 2000):
        source = graph(0, labels)
        run = bronx_gnn.fit(source, out=f"run-{labels}", settings=SHORT, experiment=None)
        means.append(run.predict().query("split == 'test'")["epistemic"].mean())
    assert means[1] < means[0] / 2
    is_moved = np.arange(len(source.features)) % 10 == 0
    moved = run.predict(
        replace(source, features=source.features + 6 * is_moved[:, None]), settings={"eval.drift": "off"}
    )
    assert roc_auc_score(is_moved, moved["epistemic"]) > 0.95
