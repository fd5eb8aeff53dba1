"""The Python interface, and its examples."""

import os
import runpy
import shutil
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import bronx_gnn
from tests.commands import UNTRACKED, bronx
from tests.graphs import make_shards, small_graph
from tests.oracles import dense_diffusion
from tests.runs import metrics_of
from tests.tables import FLAGS, frames, save

EXAMPLES = Path(__file__).parents[1] / "examples"
SHORT = {"settings": {"train.epochs": 4, "eval.samples": 4}, "experiment": None}


def tensors(graph):
    pairs = graph.incoming.tocoo()
    return (
        torch.tensor(np.stack([pairs.col, pairs.row])).long(),
        torch.tensor(graph.features),
        torch.tensor(graph.labels),
    )


def test_data_frames_give_what_the_command_gives_for_their_files(cli):
    edges, nodes = frames(small_graph())
    save(edges, nodes)
    cli("run", *FLAGS, "--split", "part", "--out", "run", *UNTRACKED).ok()
    environment = dict(os.environ)
    run = bronx_gnn.fit(bronx_gnn.Tables(edges, nodes.set_index("id"), label="label", split="part"), **SHORT)
    assert run.metrics == pytest.approx(metrics_of("run"), rel=1e-5)
    assert (run.classes, run.settings["train.epochs"], dict(os.environ)) == (["c0", "c1", "c2"], 4, environment)
    unlabelled = run.predict(bronx_gnn.Tables("edges.csv", nodes.drop(columns=["label", "part"])))
    pd.testing.assert_series_equal(
        unlabelled.set_index("node_id")["confidence"],
        pd.read_parquet("run/predictions.parquet").set_index("node_id")["confidence"][nodes["id"]],
        atol=1e-5,
        check_names=False,
    )


def test_arrays_and_dgl_and_pyg_graphs_give_what_shards_give(monkeypatch):
    from torch_geometric.data import Data

    graph = small_graph()
    edge_index, x, y = tensors(graph)
    masks = {f"{name}_mask": torch.tensor(graph.split == at) for at, name in enumerate(("train", "val", "test"))}
    given = [
        bronx_gnn.Arrays(
            edge_index.numpy(), graph.features, graph.labels, np.array(["train", "val", "test"])[graph.split]
        ),
        Data(x, edge_index, y=y[:, None], **masks),
    ]
    if sys.version_info < (3, 12):
        monkeypatch.setenv("DGLBACKEND", "pytorch")
        import dgl

        given.append(dgl.graph(tuple(edge_index), num_nodes=200))
        given[-1].ndata.update({"feat": x, "label": y, **masks})
    expected = bronx_gnn.fit(make_shards(graph, "shards").folder, **SHORT)
    for each in given:
        run = bronx_gnn.fit(each, **SHORT)
        assert run.metrics == pytest.approx(expected.metrics, rel=1e-5)
    assert run.predict(bronx_gnn.Arrays(edge_index, x))["prediction"].equals(expected.predict()["prediction"])


@pytest.mark.parametrize(
    ("graph", "phrase"),
    [
        (42, "cannot be read as a graph"),
        (bronx_gnn.Arrays([[0, 5], [1, 1]], labels=[0, 1]), "names node 5"),
        (bronx_gnn.Arrays([[0], [1]], np.ones((3, 2)), [0, 1]), "each of the 2 nodes"),
        (bronx_gnn.Arrays([[0], [1]], labels=[-1, -1]), "no training labels"),
        (bronx_gnn.Tables("e.csv", "n.csv", lable="y"), 'Did you mean "tables.label"'),
    ],
)
def test_bad_input_is_one_kind_of_error_and_writes_nothing(graph, phrase):
    with pytest.raises(bronx_gnn.BadInput, match=phrase):
        bronx_gnn.fit(graph, **SHORT)
    assert not list(Path().iterdir())


def test_the_plain_module_with_a_posterior_of_ones_own_is_the_diffusion_that_it_describes():
    class Sure(torch.nn.Module):
        """Every edge's logit is 0, with next to no spread."""

        def forward(self, x):
            ones = torch.ones(len(x), 4, 1)
            return ones, 0 * ones, -99 * ones

    edge_index, x, _ = tensors(small_graph(30))
    model = bronx_gnn.Bronx(12, 3, {"diffusion.time": 2, "diffusion.source": 0, "diffusion.tolerance": 1e-6}).eval()
    model.posterior = Sure()
    with_loops = torch.cat([edge_index, torch.arange(30).expand(2, -1)], dim=1)
    start = (x @ model.encoder.weight + model.encoder.bias).unsqueeze(1)
    expected = model.head.output(dense_diffusion(with_loops, torch.ones(with_loops.shape[1], 1), start, 2.0).relu())
    for features in (x, x.to_sparse()):
        torch.testing.assert_close(model(features, with_loops, samples=1).logits, expected, atol=2e-3, rtol=0)
    with pytest.raises(ValueError, match="names node 30"):
        model(x, edge_index + 1)


def test_a_run_that_names_a_class_imports_it_only_when_allowed(cli, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("mine.py").write_text((EXAMPLES / "custom_prior.py").read_text() + "\nopen('imported', 'w').close()\n")
    make_shards(small_graph(), "shards", parts=2)
    own = ("--set", "model.kind=mine:PrototypeBronx", "--workers", 2, "--device", "cpu")
    bronx("train", "shards", "--out", "run", *own, *UNTRACKED).ok()
    Path("imported").unlink()

    cli("eval", "run").refused("--allow-import")
    cli("train", "shards", "--out", "run", "--resume").refused("--allow-import")
    cli("run", "--config", "run/config.yaml", "--out", "again").refused("--allow-import")
    with pytest.raises(bronx_gnn.BadInput, match="allow"):
        bronx_gnn.Run("run").model()
    assert not Path("imported").exists()
    cli("eval", "run", "--allow-import").ok()
    assert type(bronx_gnn.Run("run", allow_import=True).model().prior).__name__ == "PrototypePrior"
    cli("run", "--set", "model.kind=pathlib:Path").refused("not a subclass")
    cli("run", "--set", "model.kind=absent:Model").refused("cannot be imported")


@pytest.mark.parametrize("example", ["own_tables.py", "custom_prior.py"])
def test_the_examples_run_and_learn(example, capsys, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    runpy.run_path(shutil.copy(EXAMPLES / example, "."), run_name="__main__")
    assert float(capsys.readouterr().out.split()[2].rstrip(",")) > 0.8
