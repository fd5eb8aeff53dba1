"""Our scores of LightGBM's trees, beside its own."""

import lightgbm
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from bronx_gnn.errors import BadInput
from bronx_gnn.eval.tree_text import read_trees
from bronx_gnn.kernels.cpu.trees import scores_of


def boosted(rng, classes, leaves, rows=200):
    table = (rng.normal(size=(rows, 5)) * [1, 1e-4, 1e4, 1, 1]).astype(np.float32)
    table[:, 3] = np.round(table[:, 3])
    table[:, 4] *= rng.random(rows) < 0.3
    labels = (np.abs(table[:, 0] + 1e4 * table[:, 1] + table[:, 3] + 3 * table[:, 4]) * 2).astype(int) % max(2, classes)
    objective = {"objective": "multiclass", "num_class": classes} if classes > 1 else {}
    options = {"num_leaves": leaves, "min_data_in_leaf": 5, "verbose": -1, "num_threads": 1}
    return lightgbm.train(options | objective, lightgbm.Dataset(table, labels), 6), table


@given(st.integers(0, 2**32), st.lists(st.tuples(st.integers(1, 4), st.integers(2, 12)), min_size=1, max_size=3))
def test_they_agree_on_any_models_and_on_both_sides_of_every_threshold(seed, shapes):
    rng = np.random.default_rng(seed)
    # Eight rows are too few for a split, and give trees of one leaf.
    models, tables = zip(*(boosted(rng, *shape, rows=rng.choice([8, 200, 200])) for shape in shapes), strict=True)
    trees = read_trees(*(model.model_to_string() for model in models))
    thresholds = trees.thresholds[np.abs(trees.thresholds) > 1e-30]  # LightGBM takes anything smaller for 0.
    edges = np.concatenate([[0], thresholds, np.nextafter(thresholds, np.float32(np.inf))], dtype=np.float32)
    table = np.vstack([*tables, np.tile(edges[:, None], 5)])
    expected = np.column_stack([model.predict(table, raw_score=True, num_threads=1) for model in models])
    np.testing.assert_allclose(scores_of(trees, table), expected, rtol=1e-6, atol=1e-6)  # Sums in float32.


def test_a_score_is_the_same_alone_and_among_many_on_two_threads():
    model, table = boosted(np.random.default_rng(0), 3, 8, rows=5000)
    trees = read_trees(model.model_to_string())
    alone = scores_of(trees, table[-1:])
    torch.set_num_threads(2)
    assert np.array_equal(scores_of(trees, table)[-1:], alone)
    assert scores_of(trees, table[:0]).shape == (0, 3)


@pytest.mark.parametrize("child", [1, -3])
def test_a_child_that_its_tree_lacks_is_refused(child):
    text = boosted(np.random.default_rng(0), 1, 2)[0].model_to_string()
    with pytest.raises(BadInput, match="damaged"):
        read_trees(text.replace("left_child=-1", f"left_child={child}", 1))
