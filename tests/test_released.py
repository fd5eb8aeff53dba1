"""The two promises: programs keep working, and stored files keep opening."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest
import safetensors
import safetensors.torch
import scipy.sparse
import torch

import bronx_gnn
from bronx_gnn.model.kinds import KINDS
from bronx_gnn.runs.folder import RUN
from bronx_gnn.tracking import store
from tests.commands import contents
from tests.released import stored, surface
from tests.runs import checkpoints_of, metrics_of
from tests.tables import probabilities_by_id

RUNS = sorted(file.parent for file in stored.HERE.glob("*/*/run.json"))


def test_nothing_public_has_gone_and_nothing_new_is_unrecorded(tmp_path):
    current, recorded = surface.current(tmp_path), surface.recorded()
    assert sorted(recorded - current) == [], "users rely on these"
    assert sorted(current - recorded) == [], "if these are to be kept for good, run: python -m tests.released.surface"
    assert (surface.PACKAGE / "py.typed").exists()


def test_every_kind_of_model_and_every_version_is_kept():
    assert {json.loads((run / "run.json").read_text())["version"] for run in RUNS} == set(range(1, RUN.version + 1))
    kinds = {bronx_gnn.Run(run).settings["model.kind"] for run in RUNS}
    assert kinds > set(KINDS)


@pytest.fixture(params=RUNS, ids=lambda run: f"{run.parent.name}-{run.name}")
def kept(request):
    return request.param


def assert_predicts_as_released(opened, kept, graph=None, as_of=None):
    expected = pd.read_parquet(kept / "predictions.parquet")
    # Another processor rounds otherwise, which can tip the set of the validation node whose own score is the threshold.
    steady = expected["split"] != "val"
    if opened.settings["data.label_input"]:  # Those releases predicted a training node from its own label.
        steady &= expected["split"] != "train"
    found = opened.predict(graph, device="cpu", as_of=as_of)
    if "has_row" in expected or "run_id" not in expected:  # Those of nodes were stored in the order of the parts.
        ids = [name for name in ("node_type", "node_id") if name in expected]
        found = expected[ids].merge(found, on=ids)
    found = found[expected.columns]
    pd.testing.assert_frame_equal(found[steady], expected[steady], atol=1e-4)


def test_a_released_run_predicts_as_it_did_from_its_shards_and_from_its_tables(cli, kept):
    run = shutil.copytree(kept, Path("run").absolute())
    cli("inspect", run / "shards", "--verify").ok()
    opened = bronx_gnn.Run(run, allow_import=True)
    assert_predicts_as_released(opened, kept)
    as_of = "own" if opened.settings["tables.edge_time"] or opened.settings["tables.time"] else None
    assert_predicts_as_released(opened, kept, stored.graph(stored.CASES[kept.name][0]), as_of)
    if Path(f"{kept}-edges.parquet").exists():
        edges = pd.read_parquet(f"{kept}-edges.parquet")
        pd.testing.assert_frame_equal(opened.edges(device="cpu")[edges.columns], edges, atol=1e-4)
    scores = {name: value for name, value in metrics_of(run).items() if not name.startswith("train/")}
    found = json.loads(cli("eval", run, "--json", "--allow-import").ok().out)
    assert {name: found[name] for name in scores} == pytest.approx(scores, abs=1e-4)


def test_a_released_run_starts_another_and_resumes(kept):
    run = shutil.copytree(kept, Path("run").absolute())
    settings = {"model.kind": bronx_gnn.Run(run).settings["model.kind"]}  # Naming it allows its import.
    options = {"experiment": None, "device": "cpu"}
    standing_still = {"train.epochs": 1, "train.learning_rate": 1e-9, "train.edge_learning_rate": 1e-9}
    warm = bronx_gnn.fit(run / "shards", out="warm", init_from=run, settings=settings | standing_still, **options)
    released = bronx_gnn.Run(run, allow_import=True).model()
    torch.testing.assert_close(dict(warm.model().named_parameters()), dict(released.named_parameters()))

    before = json.loads((run / "history.json").read_text())["points"]
    bronx_gnn.fit(
        run / "shards", out=run, settings=settings | {"train.epochs": stored.EPOCHS + 2}, resume=True, **options
    )
    after = json.loads((run / "history.json").read_text())["points"]
    assert all(point in after for point in before if point[1] <= stored.EPOCHS)
    assert [epoch for name, epoch, _, _ in after if name == "train/loss"] == list(range(1, stored.EPOCHS + 3))


def test_a_released_logged_model_answers_as_it_did_and_opens_from_a_registry():
    folder = shutil.copytree(stored.HERE / "0.5.0" / stored.LOGGED_MODEL, Path("model").absolute())
    expected = pd.read_parquet(stored.HERE / f"0.5.0/{stored.LOGGED_MODEL}-answer.parquet")
    found = store.mlflow().pyfunc.load_model(folder).predict(stored.request())
    pd.testing.assert_frame_equal(probabilities_by_id(found), probabilities_by_id(expected), atol=1e-4)
    assert list(found) == list(expected)

    store.client().create_registered_model("released")
    store.client().create_model_version("released", str(folder))
    found = bronx_gnn.Run("models:/released/1").predict(stored.graph("columns"))
    pd.testing.assert_frame_equal(probabilities_by_id(found), probabilities_by_id(expected), atol=1e-4)


@pytest.mark.parametrize(
    ("name", "command"),
    [
        ("shards/manifest.json", "eval"),
        ("run.json", "eval"),
        ("config.yaml", "eval"),
        ("calibration.json", "eval"),
        ("checkpoints/best.safetensors", "eval"),
        ("history.json", "resume"),
        ("the last checkpoint", "resume"),
    ],
)
def test_a_newer_format_is_refused_and_left_alone(cli, name, command):
    run = shutil.copytree(stored.HERE / "0.1.0/classification", Path("run"))
    file = checkpoints_of(run)[-1] if name == "the last checkpoint" else run / name
    if file.suffix == ".json":
        file.write_text(json.dumps(json.loads(file.read_text()) | {"version": 99}))
    elif file.suffix == ".yaml":
        file.write_text(file.read_text().replace("version: 1", "version: 99"))
    else:
        file.write_bytes(safetensors.torch.save(safetensors.torch.load(file.read_bytes()), {"version": "99"}))
    before = contents(run)
    arguments = ("eval", run) if command == "eval" else ("train", run / "shards", "--out", run, "--resume")
    cli(*arguments).refused(file.name, "version 99", "Upgrade")
    assert contents(run) == before


def weighted_run_and_a_heavier_graph():
    """A released run, and its own tables with one more edge, heavy and far from the rest."""
    run = shutil.copytree(stored.HERE / "0.1.0/edge-weights", Path("run"))
    tables = stored.graph("columns and words")
    edges, nodes, words = tables._inputs.values()
    far = pd.DataFrame({"source": ["y"], "target": ["z"], "weight": [10_000]})
    nodes = pd.concat([nodes, nodes[:2].assign(id=["y", "z"], label=None)])
    grown = bronx_gnn.Tables(pd.concat([edges, far]), nodes, features=scipy.sparse.vstack([words, words[:2]]))
    return run, grown


def test_a_released_run_finds_the_scale_of_its_weights_in_its_shards(capsys):
    run, grown = weighted_run_and_a_heavier_graph()
    expected = probabilities_by_id(pd.read_parquet(run / "predictions.parquet"))
    found = probabilities_by_id(bronx_gnn.Run(run).predict(grown))
    pd.testing.assert_frame_equal(found.loc[expected.index], expected, atol=1e-5)
    assert "shards are gone" not in capsys.readouterr().err
    shutil.rmtree(run / "shards")
    bronx_gnn.Run(run).predict(grown)
    assert "its shards are gone" in capsys.readouterr().err


@pytest.mark.parametrize("case", ["mlp-readout", "edge-weights", "regression"])
def test_released_shards_are_cut_again_into_raw_values_that_mean_the_same(cli, case):
    kept = stored.HERE / "0.1.0" / case
    cli("partition", kept / "shards", "--parts", 3, "--out", "again").ok()
    cli("predict", kept, "--shards", "again", "--out", "p.parquet").ok()
    found, expected = (
        pd.read_parquet(file)[["node_id", "aleatoric"]] for file in ("p.parquet", kept / "predictions.parquet")
    )
    pd.testing.assert_frame_equal(*(each.set_index("node_id").sort_index() for each in (found, expected)), atol=1e-4)
    colours = pd.read_parquet("again/nodes").sort_values("index")["features_0"].str["categories"].str["colour"]
    given = stored.graph(stored.CASES[case][0])._inputs["nodes"]["colour"]
    assert colours.fillna("").tolist() == given.fillna("").str.lower().tolist()


def test_a_released_search_is_continued_under_its_own_settings(cli):
    shutil.copy(stored.HERE / "0.1.0/search.trials.json", ".")
    before = json.loads(Path("search.trials.json").read_text())["trials"]
    shards = stored.HERE / "0.1.0/gcn/shards"
    cli("tune", shards, "--out", "search.yaml", "--trials", 3, "--set", "train.epochs=4", "--no-tracking").ok()
    assert json.loads(Path("search.trials.json").read_text())["trials"][:2] == before
    assert "noise_keys: row" in Path("search.yaml").read_text()
