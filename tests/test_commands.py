"""The commands, from arguments to files and exit codes."""

import json
import os
import pty
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
import scipy.stats
import torch

from bronx_gnn.runs import checkpoint
from bronx_gnn.train.loop import Loop
from tests.commands import BRONX, UNTRACKED, bronx, contents, execute, torchrun
from tests.graphs import make_shards, make_trainer, save_npz, small_graph, sparse_arrays
from tests.runs import metrics_of, predictions_of


def flip_a_bit(path, at):
    content = bytearray(Path(path).read_bytes())
    content[at] ^= 1
    Path(path).write_bytes(content)


@pytest.fixture
def shards():
    return make_shards(small_graph(), "shards", parts=3).folder


def test_help_imports_no_torch():
    outcome = execute(sys.executable, "-X", "importtime", "-m", "bronx_gnn", "--help").ok()
    imported = {line.rpartition("|")[2].strip() for line in outcome.err.splitlines()}
    assert "typer" in imported
    assert not imported & {"torch", "numpy", "mlflow", "pyarrow"}


def test_a_run_on_an_untidy_graph_predicts_each_node_once_and_can_be_repeated(cli):
    graph = small_graph(classes=2)
    matrix = np.triu(graph.incoming.toarray()) | np.eye(200, dtype=bool)
    matrix[:, -3:] = matrix[-3:] = False
    labels = np.where(np.arange(200) < 10, "", np.array(["spam", "ham"])[graph.labels])
    ids = [f"n{n}" for n in range(200)]
    save_npz("g.npz", graph, **sparse_arrays("adj", matrix), labels=labels, node_names=ids)
    outcome = cli("run", "g.npz", *UNTRACKED).ok()
    [run] = Path("runs").glob("g-*")
    assert "1 part with exact halos" in outcome.err

    table = pd.read_parquet(run / "predictions.parquet").set_index("node_id")
    assert sorted(table.index) == sorted(ids)
    assert table["label"][ids].fillna("").tolist() == labels.tolist()
    assert table["split"].isna().sum() == 10
    classes = json.loads(pq.read_schema(run / "predictions.parquet").metadata[b"classes"])
    probabilities = np.stack(table["probabilities"])
    assert classes == ["ham", "spam"]
    assert table["prediction"].tolist() == [classes[best] for best in probabilities.argmax(1)]
    np.testing.assert_allclose(table["confidence"], probabilities.max(1))
    np.testing.assert_allclose(
        table["epistemic"] + table["aleatoric"], scipy.stats.entropy(probabilities, axis=1), 1e-5, atol=1e-7
    )

    metrics, test = metrics_of(run), table.query("split == 'test'")
    assert metrics["test/accuracy"] == pytest.approx((test["prediction"] == test["label"]).mean())
    assert metrics["train/elbo"] == pytest.approx(metrics["train/log_likelihood"] - metrics["train/kl"])
    assert {"test/auroc", "val/average_precision"} <= set(metrics)
    assert f"{metrics['test/ece']:.4f}" in outcome.out

    cli("run", "--config", run / "config.yaml", "--out", "again", "--no-tracking", "--threads", 1).ok()
    assert metrics_of("again") == metrics
    shutil.move(run, "moved")
    evaluated = json.loads(cli("eval", "moved", "--json", "--threads", 1).ok().out)
    assert evaluated == {name: value for name, value in metrics.items() if not name.startswith("train/")}


def test_torchrun_and_workers_give_what_one_process_gives(cli, shards):
    Path("my.yaml").write_text("halo: {mode: sampled}")
    Path("random.py").write_text("raise SystemExit('a file in the current folder shadowed a library')")
    flags = ("--seed", 3, "--preset", "none", "--config", "my.yaml", "--device", "cpu", "--overwrite", *UNTRACKED)
    cli("train", shards, "--out", "one", *flags).ok()
    evaluated = json.loads(bronx("eval", "one", "--workers", 2, "--device", "cpu", "--json").ok().out)
    Path("random.py").unlink()
    names = ("--experiment", "e", "--run-name", "r", "--tag", "a=b")
    outcome = torchrun(2, "-m", "bronx_gnn", "train", shards, "--out", "two", *flags, *names).ok()
    assert outcome.out.count("accuracy") == 1

    assert metrics_of("two") == pytest.approx(metrics_of("one"), rel=1e-4)
    assert evaluated == pytest.approx({name: metrics_of("one")[name] for name in evaluated}, rel=1e-5)
    one, two = map(predictions_of, ("one", "two"))
    # It is divided by its spread, which is small enough to magnify the last bit.
    pd.testing.assert_series_equal(one.pop("ood_score"), two.pop("ood_score"), atol=1e-4)
    pd.testing.assert_frame_equal(one, two, atol=1e-5)


def test_a_damaged_shard_that_a_worker_finds_is_exit_2_and_costs_nothing(cli, shards):
    cli("train", shards, "--out", "run", *UNTRACKED).ok()
    before = contents("run")
    flip_a_bit(shards / "nodes/part-00001.parquet", 900)
    outcome = cli("train", shards, "--out", "run", "--overwrite", "--workers", 2, "--device", "cpu", *UNTRACKED)
    outcome.refused("nodes/part-00001.parquet is damaged")
    assert len(outcome.err.splitlines()) == 1
    assert contents("run") == before


@pytest.mark.parametrize(
    ("damage", "phrase"),
    [
        (lambda: Path("shards/edges/part-00002.parquet").unlink(), "edges/part-00002.parquet is damaged"),
        (lambda: os.truncate("shards/halo_nodes/part-00000.parquet", 50), "it has 50 bytes"),
        (lambda: flip_a_bit("shards/edges/part-00000.parquet", 100), "checksum"),
        (lambda: os.truncate("shards/manifest.json", 50), "manifest.json cannot be read"),
        (lambda: Path("shards/manifest.json").unlink(), "has no manifest.json"),
        (
            lambda: Path("shards/manifest.json").write_text('{"format": "bronx-shards", "version": 2}'),
            "damaged at name",
        ),
        (lambda: Path("shards/manifest.json").write_text('{"format": "bronx-shards", "version": 99}'), "Upgrade"),
    ],
)
def test_damaged_shards_are_refused(cli, shards, damage, phrase):
    damage()
    cli("inspect", shards, "--verify").refused(phrase)
    cli("train", shards, "--out", "run").refused(phrase)
    assert [path.name for path in Path().iterdir()] == ["shards"]


@pytest.mark.parametrize(
    ("args", "phrase"),
    [
        (("--parts", 3001), "3,000 nodes, so it cannot be cut into 3,001 parts"),
        (("--workers", 2, "--device", "cpu", "--set", "diffusion.solver=dopri5"), "cannot span workers"),
        (("--device", "cpu", "--set", "diffusion.backend=triton"), "does not run on cpu"),
        (("--device", "cuda", "--workers", 99), "GPU"),
        (("--set", "data.features=none", "--set", "data.label_input=0"), "no input"),
        (("--tag", "colour"), "key=value"),
        (("--config", "absent.yaml"), "absent.yaml cannot be read"),
        (("--workers", 0), "workers"),
    ],
)
def test_a_job_that_cannot_run_is_refused_before_anything_is_written(cli, args, phrase):
    cli("run", *args).refused(phrase)
    assert not list(Path().iterdir())


def test_only_our_own_work_is_replaced_and_only_when_asked(cli):
    save_npz("g.npz")
    for folder, name in (("theirs", "config.yaml"), ("notes", "notes.txt")):
        Path(folder).mkdir()
        Path(folder, name).write_text("precious")
    cli("run", "g.npz", "--out", "run", *UNTRACKED).ok()
    Path("run/notes.txt").write_text("precious")
    before, first = contents("."), metrics_of("run")

    cli("run", "g.npz", "--out", "run").refused("already holds a run", "--overwrite")
    cli("partition", "g.npz", "--out", "run/shards").refused("already holds shards")
    cli("run", "g.npz", "--out", "notes").refused("holds other work (notes.txt)")
    cli("run", "g.npz", "--out", "theirs", "--overwrite").refused("holds other work (config.yaml)")
    cli("partition", "g.npz", "--out", "g.npz/below").refused("is a file")
    cli("run", "g.npz", "--out", "run", "--overwrite", "--parts", 999).refused("999")
    assert contents(".") == before

    cli("run", "run/shards", "--out", "run", "--overwrite", "--seed", 1, *UNTRACKED).ok()
    assert metrics_of("run") != first
    assert Path("run/notes.txt").read_text() == "precious"
    cli("eval", "run").ok()


def test_eval_takes_other_shards_of_the_graph_and_refuses_what_does_not_match(cli, shards):
    cli("train", shards, "--out", "run", *UNTRACKED).ok()
    shutil.rmtree(shards)
    cli("eval", "run").refused("does not exist")
    make_shards(small_graph(), shards, parts=2)
    cli("eval", "run").refused("has changed since the run")
    found = json.loads(cli("eval", "run", "--shards", shards, "--json").ok().out)
    assert found["test/nll"] == pytest.approx(metrics_of("run")["test/nll"], rel=1e-5)

    cli("eval", "run", "--shards", make_shards(small_graph(features=5), "narrow").folder).refused("12 dense", "5 dense")
    cli("eval", "run", "--shards", make_shards(small_graph(classes=4), "more").folder).refused("the class 3")
    cli("eval", "shards").refused("does not hold a run")
    flip_a_bit("run/checkpoints/best.safetensors", -5)
    cli("eval", "run", "--shards", shards).refused("checksum")
    os.truncate("run/checkpoints/best.safetensors", 2000)
    cli("eval", "run", "--shards", shards).refused("best.safetensors is damaged")


def test_a_checkpoint_that_fails_halfway_leaves_the_one_before(monkeypatch):
    checkpoint.save(Path("c"), checkpoint.Checkpoint({"w": torch.ones(3)}, {"epoch": 1}))
    monkeypatch.setattr(os, "fsync", lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        checkpoint.save(Path("c"), checkpoint.Checkpoint({"w": torch.zeros(3)}, {"epoch": 2}))
    assert checkpoint.load(Path("c")).facts == {"epoch": 1}
    assert [path.name for path in Path().iterdir()] == ["c"]


@pytest.mark.parametrize("monitor", ["val/nll", "val/accuracy"])
def test_training_stops_when_patience_runs_out(monitor):
    overrides = ["eval.every=2", "train.patience=6", "train.learning_rate=0.2", f"train.monitor={monitor}"]
    history = list(Loop(*make_trainer(make_shards(small_graph(), "shards"), overrides)).steps())
    validated = [epoch for epoch in history if epoch.validated]
    best = (min if monitor == "val/nll" else max)(validated, key=lambda epoch: epoch.metrics[monitor])
    assert [epoch for epoch in history if epoch.is_best][-1] is best
    assert history[-1].number == best.number + 6


def test_without_validation_nodes_the_last_weights_are_kept(cli):
    graph = small_graph()
    make_shards(replace(graph, split=np.where(graph.split == 0, 0, -1)), "shards")
    outcome = cli("train", "shards", "--out", "run", "--set", "eval.every=1", *UNTRACKED).ok()
    assert "no validation or test nodes" in outcome.out
    assert metrics_of("run")["train/best_epoch"] == 4
    assert "more train.epochs" not in outcome.err


def test_a_run_whose_last_epoch_is_its_best_says_how_to_train_on(cli, shards):
    assert "more train.epochs" in cli("train", shards, "--out=run", "--set=eval.every=4", *UNTRACKED).ok().err
    cli("train", shards, "--out=run", "--resume", "--set=train.epochs=8", "--no-tracking").ok()
    assert metrics_of("run")["train/best_epoch"] == 8


def test_progress_is_a_bar_on_a_terminal_and_plain_lines_in_a_log(cli, shards):
    log = cli("train", shards, "--out", "log", *UNTRACKED).ok().err
    assert "Epoch 4/4  loss" in log
    assert not {"\x1b", "\r"} & set(log)

    screen, terminal = pty.openpty()
    command = [BRONX, "train", shards, "--out", "bar", *UNTRACKED]
    with subprocess.Popen(
        command, stderr=terminal, stdout=subprocess.DEVNULL, env=os.environ | {"TERM": "xterm", "COLUMNS": "120"}
    ) as job:
        os.close(terminal)
        shown = b""
        while b"Evaluating" not in shown:
            shown += os.read(screen, 1 << 16)
    os.close(screen)
    assert job.returncode == 0
    assert "━" in shown.decode()
