import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics as sk

from bronx_gnn.distributed.world import World
from bronx_gnn.tasks.tally import Tally, ranking


def score(probabilities, labels, pieces=1):
    batches, classes = (
        zip(probabilities.tensor_split(pieces), labels.tensor_split(pieces), strict=True),
        probabilities.shape[1],
    )
    return Tally.of(batches, classes, 1 if classes == 2 else None, World()).metrics()


@given(st.integers(1, 12), st.integers(0, 999))
def test_ranking_agrees_with_scikit_learn_where_scores_tie(levels, seed):
    rng = np.random.default_rng(seed)
    scores = rng.integers(levels, size=40) / levels
    labels = np.append(rng.random(38) < scores[:38], [True, False])
    expected = {
        "auroc": sk.roc_auc_score(labels, scores),
        "average_precision": sk.average_precision_score(labels, scores),
    }
    assert ranking(torch.from_numpy(scores), torch.from_numpy(labels)) == pytest.approx(expected)


@given(st.integers(2, 60), st.integers(2, 6), st.integers(1, 70), st.integers(0, 999))
def test_metrics_agree_with_scikit_learn_however_the_nodes_are_divided(nodes, classes, pieces, seed):
    generator = torch.Generator().manual_seed(seed)
    probabilities = (2 * torch.randn(nodes, classes, generator=generator)).double().softmax(1)
    labels = torch.randint(classes, (nodes,), generator=generator)
    p, y, predicted = probabilities.numpy(), labels.numpy(), probabilities.argmax(1).numpy()
    bins = np.digitize(p.max(1), np.linspace(0, 1, 16), right=True)
    gaps = [
        np.mean(bins == b) * abs(p.max(1)[bins == b].mean() - (predicted == y)[bins == b].mean()) for b in set(bins)
    ]
    expected = {
        "accuracy": sk.accuracy_score(y, predicted),
        "macro_f1": sk.f1_score(y, predicted, average="macro"),
        "nll": sk.log_loss(y, p, labels=range(classes)),
        "brier": np.square(p - np.eye(classes)[y]).sum(1).mean(),
        "ece": sum(gaps),
    }
    if classes == 2 and len(set(y)) == 2:
        expected |= {
            "auroc": sk.roc_auc_score(y, p[:, 1]),
            "average_precision": sk.average_precision_score(y, p[:, 1]),
        }
    assert score(probabilities, labels, pieces) == pytest.approx(expected)


def test_certain_predictions_fall_in_the_last_bin_and_keep_the_nll_finite():
    found = score(torch.tensor([[1.0, 0, 0], [1.0, 0, 0]]), torch.tensor([0, 1]))
    assert (found["ece"], found["brier"]) == (0.5, 1.0)
    assert 30 < found["nll"] < 40


def test_no_nodes_give_no_metrics():
    assert score(torch.empty(0, 2), torch.empty(0, dtype=torch.int64)) == {}
