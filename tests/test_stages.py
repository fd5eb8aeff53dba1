"""Partitioning in stages: a good cut from clusters, and one result on any workers and after any kill."""

import signal
from pathlib import Path

import numpy as np
import pytest
from scipy.sparse import block_diag

from bronx_gnn.distributed.world import World
from bronx_gnn.graph.rows import two_way
from bronx_gnn.partition.cut import clusters, metis
from bronx_gnn.partition.read.shards import Shards
from bronx_gnn.partition.write import PartWriter
from bronx_gnn.storage.location import locate
from tests.commands import BRONX, UNTRACKED, execute, torchrun
from tests.graphs import save_npz, small_graph
from tests.tables import FLAGS, frames, save

FROM_DISK = ("partition", *FLAGS, "--parts", 5, "--from-disk")
KILLED_IN = """
import importlib, os, sys
from bronx_gnn.cli.main import main
module, _, name = sys.argv.pop(1).partition(":")
calls = int(sys.argv.pop(1))
*owners, name = name.split(".")
owner = importlib.import_module(f"bronx_gnn.{module}")
for each in owners:
    owner = getattr(owner, each)
original = getattr(owner, name)
def dying(*args, **options):
    global calls
    calls -= 1
    if not calls:
        os.kill(os.getpid(), 9)
    return original(*args, **options)
setattr(owner, name, dying)
main()
"""


def fingerprint(folder):
    shards = Shards.open(locate(folder))
    shards.verify(shards.parts)
    return shards.manifest.fingerprint


@pytest.fixture
def expected(cli):
    save(*frames(small_graph(1500)))
    cli(*FROM_DISK, "--out", "one").ok()
    return fingerprint("one")


def share_cut(structure, assignment):
    edges = structure.tocoo()
    return np.mean(assignment[edges.row] != assignment[edges.col])


def test_clusters_are_cut_nearly_as_well_as_metis_cuts_the_whole(tmp_path, monkeypatch):
    structure = small_graph(30_000, degree=20).incoming
    monkeypatch.setattr(clusters, "MOST_EDGES_FOR_METIS", structure.nnz // 20)
    assignment = clusters.cut(structure, clusters.cluster(structure, 4, World()), 4, World(), tmp_path)
    assert share_cut(structure, assignment) < 1.15 * share_cut(
        structure, metis.cut_whole(structure, 4, "pymetis", tmp_path)
    )
    loads = np.bincount(assignment, np.diff(structure.indptr) + structure.nnz // 30_000)
    assert loads.max() <= 1.051 * loads.mean()


def test_a_hubs_leaves_and_nodes_without_edges_do_not_stay_alone():
    star = two_way(np.zeros(5000, int), np.arange(5000), 5000)
    structure = block_diag([star, type(star)((5000, 5000), dtype=bool)], format="csr")
    assert clusters.cluster(structure, 2, World()).max() < 3 * 2 * 64


def test_three_workers_make_the_shards_of_one(cli, expected):
    outcome = cli(*FROM_DISK, "--out", "three", "--workers", 3, "--scratch", "scr[a]tch's").ok()
    assert fingerprint("three") == expected
    assert outcome.out.count(expected) == 1
    assert not list(Path("scr[a]tch's").iterdir())


@pytest.mark.dgl
def test_under_torchrun_a_graph_that_fits_is_cut_as_by_one_process_and_then_trained_on(cli):
    save_npz("g.npz", small_graph(600))
    cli("partition", "g.npz", "--parts", 3, "--out", "one").ok()
    command = ("run", "g.npz", "--parts", 3, "--out", "run", "--device", "cpu", *UNTRACKED)
    assert torchrun(2, "-m", "--", "bronx_gnn", *command).ok().out.count("accuracy ") == 1
    assert fingerprint("run/shards") == fingerprint("one")


def test_a_job_that_is_killed_in_each_stage_in_turn_repeats_no_finished_one(cli, expected):
    deaths = [
        ("graph.workspace:_query_files", 1, None),
        ("partition.section:_node_table", 1, "Sorting"),
        ("partition.cut.propagation:Propagation._wishes", 30, "Sorting"),
        ("partition.cut.metis:cut_weighted", 1, "has been read"),
        ("partition.write:_write", 15, "Using the clusters"),
        ("distributed.replacement:commit", 1, "Keeping 2 parts"),
    ]
    for place, calls, phrase in deaths:
        outcome = execute(BRONX.with_name("python"), "-c", KILLED_IN, place, calls, *FROM_DISK, "--out", "killed")
        assert outcome.code == -signal.SIGKILL, outcome.err
        assert phrase is None or phrase in outcome.err
        cli("inspect", "killed").refused("no manifest.json")
    assert "Keeping 5 parts" in cli(*FROM_DISK, "--out", "killed").ok().err
    assert fingerprint("killed") == expected
    assert not list(Path("killed").glob(".*"))
    cli(*FROM_DISK, "--out", "killed", "--resume").ok()
    cli(*FROM_DISK, "--out", "killed", "--resume", "--parts", 4).refused("partition.parts=5")


def test_nothing_is_kept_from_a_job_on_other_tables(cli, monkeypatch, expected):
    save(*frames(small_graph(1500, seed=1)))
    write = PartWriter.write
    with monkeypatch.context() as patch:
        patch.setattr(PartWriter, "write", lambda self, part, folder: write(self, part, folder) if part < 2 else 1 / 0)
        with pytest.raises(ZeroDivisionError):
            cli(*FROM_DISK, "--out", "again")
    save(*frames(small_graph(1500)))
    assert "before" not in cli(*FROM_DISK, "--out", "again").ok().err
    assert fingerprint("again") == expected


def test_sources_and_shards_may_be_in_s3(cli, bucket, expected):
    for name in ("nodes.csv", "edges.csv"):
        (bucket / name).upload(Path(name))
    tables = ("--nodes", bucket / "nodes.csv", "--edges", bucket / "edges.csv", "--label", "label")
    cli("partition", *tables, "--parts", 5, "--from-disk", "--out", bucket / "shards").ok()
    assert fingerprint(bucket / "shards") == expected
