"""Tables as warehouses and Spark write them give the shards that a plain table does."""

from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from bronx_gnn.config.resolve import SettingsSources
from bronx_gnn.partition.read.decode import Decoder
from bronx_gnn.partition.read.shards import Shards
from bronx_gnn.pipeline.plan.settings import settings_for_shards

COUNT = 60
RANDOM = np.random.default_rng(0)
NODES = pd.DataFrame(
    {"id": 10 + 2 * np.arange(COUNT), "score": RANDOM.normal(size=COUNT).round(2), "label": np.arange(COUNT) % 2}
)
EDGES = pd.DataFrame(RANDOM.choice(NODES["id"], (200, 2)), columns=["source", "target"])
DAYS = pd.Series(pd.Timestamp("2025-01-20") + pd.to_timedelta(np.arange(200) // 2, "D"))
VECTORS = (RANDOM.normal(size=(COUNT, 3)) * (RANDOM.random((COUNT, 3)) < 0.7)).round(
    2
) + 0.0  # No -0.0, which prints apart.


@pytest.fixture
def fingerprint(cli):
    """Of the graph that some tables give. It takes frames, which are saved as CSV, and paths."""

    def of(nodes=NODES, edges=EDGES, *words):
        paths = []
        for role, table in (("nodes", nodes), ("edges", edges)):
            if isinstance(table, pd.DataFrame):
                table.to_csv(f"{role}.csv", index=False)
            paths += [f"--{role}", f"{role}.csv" if isinstance(table, pd.DataFrame) else table]
        of.outcome = cli(
            "partition", *paths, "--label", "label", "--parts", 1, "--out", "shards", "--overwrite", *words
        )
        if of.outcome.code:
            return None
        shards = Shards.open(Path("shards"))
        return [
            str(shards.read_all(name, shards.parts).to_pylist()) for name in ("nodes", "edges")
        ], shards.manifest.splits

    return of


def test_a_folder_of_parts_is_one_table_with_its_hive_keys(fingerprint):
    nodes = NODES.assign(region=np.repeat(["north east", "south"], COUNT // 2))
    for region, part in nodes.groupby("region"):
        folder = Path(f"parts/region={region.replace(' ', '%20')}")
        folder.mkdir(parents=True)
        part.drop(columns="region").to_csv(folder / "part-00000.csv.gz", index=False)
        (folder / "part-00001.csv").touch()
        (folder / ".part-00000.csv.crc").write_bytes(b"\0\1")
    Path("parts/_SUCCESS").touch()
    assert fingerprint("parts") == fingerprint(nodes) is not None


def test_a_backslash_may_escape_a_quote_and_a_path_may_end_in_one(fingerprint):
    for notes in (['said "late, again"', 'is 5"', "a\\b"], ["C:\\", "a, b\\", "plain"]):
        nodes = NODES.assign(note=np.resize(notes, COUNT))
        as_spark = (
            [note.replace("\\", "\\\\").replace('"', '\\"') for note in nodes["note"]]
            if '"' in notes[0]
            else nodes["note"]
        )
        rows = (
            f'{row.id},{row.score},{row.label},"{note}"\n'
            for row, note in zip(NODES.itertuples(), as_spark, strict=True)
        )
        Path("spark.csv").write_text("id,score,label,note\n" + "".join(rows))
        assert fingerprint("spark.csv") == fingerprint(nodes) is not None


@pytest.mark.parametrize(
    "write",
    [
        lambda days: days.dt.strftime("%Y%m%d"),
        lambda days: days.dt.strftime("%d-%b-%Y"),
        lambda days: days.dt.strftime("%B %-d, %Y %I:%M %p"),
        lambda days: days.dt.strftime("%a, %d %b %Y %H:%M:%S GMT"),
        lambda days: days.dt.strftime("%Y-%m-%d %H:%M:%S UTC"),
        lambda days: (days - pd.Timedelta(hours=8)).dt.strftime("%Y-%m-%d %H:%M:%S PST"),
        lambda days: (
            days.dt.tz_localize("UTC").dt.tz_convert("Europe/Paris").dt.strftime("%Y-%m-%d %H:%M:%S Europe/Paris")
        ),
        lambda days: (days + pd.Timedelta(hours=9)).dt.strftime("%Y-%m-%dT%H:%M:%S+09:00[Asia/Tokyo]"),
    ],
)
def test_times_may_be_compact_or_name_their_month_or_zone(fingerprint, write):
    words = ("--edge-time", "at", "--val-from", "2025-03-01T00:00Z", "--test-from", "2025-04-15T00:00Z")
    assert (
        fingerprint(NODES, EDGES.assign(at=write(DAYS)), *words)
        == fingerprint(NODES, EDGES.assign(at=DAYS), *words)
        is not None
    )


def test_a_zone_that_may_be_several_is_refused(fingerprint):
    fingerprint(NODES, EDGES.assign(at=DAYS.dt.strftime("%Y-%m-%d %H:%M:%S CST")), "--edge-time", "at")
    fingerprint.outcome.refused("line 2", "CST")


def test_vectors_of_postgresql_and_spark_are_lists(fingerprint):
    expected = fingerprint(NODES.assign(vector=[str(row) for row in VECTORS.tolist()]))
    assert (
        fingerprint(NODES.assign(vector=["{" + ",".join(map(str, row)) + "}" for row in VECTORS]))
        == expected
        is not None
    )
    vectors = [
        {"type": 0, "size": 3, "indices": np.flatnonzero(row), "values": row[row != 0]}
        if at % 2
        else {"type": 1, "size": None, "indices": None, "values": row}
        for at, row in enumerate(VECTORS)
    ]
    pq.write_table(pa.Table.from_pandas(NODES).append_column("vector", pa.array(vectors)), "spark.parquet")
    assert fingerprint("spark.parquet") == expected


@pytest.mark.parametrize(
    "write", ["|".join, ";".join, lambda tags: "{" + ",".join(f'"{tag}"' for tag in tags) + "}", str, list]
)
def test_tags_in_a_cell_are_a_flag_each(fingerprint, write):
    names = np.array(["comedy", "drama", "film noir", "sport"])
    has = np.random.default_rng(1).random((COUNT, 4)) < 0.5
    NODES.drop(columns="score").assign(genres=[write(names[row].tolist()) for row in has]).to_parquet("tags.parquet")
    assert fingerprint("tags.parquet") is not None
    shards = Shards.open(Path("shards"))
    nodes = Decoder(
        shards, shards.manifest.graph_schema, settings_for_shards(SettingsSources(), shards.manifest)
    ).nodes([("nodes", 0)])
    np.testing.assert_array_equal(nodes.features[nodes.ids.argsort()], has)


def test_masks_are_no_features_and_may_give_the_split(fingerprint):
    split = np.resize(["train", "val", "train", "test", ""], COUNT)
    masks = NODES.assign(**{f"{name}_mask": split == name for name in ("train", "val", "test")})
    assert fingerprint(masks) == fingerprint() is not None
    named = ("--split", "train_mask,val_mask,test_mask")
    assert fingerprint(masks, EDGES, *named) == fingerprint(NODES.assign(part=split), EDGES, "--split", "part")
    fingerprint(masks.assign(val_mask=True), EDGES, *named)
    fingerprint.outcome.refused("line 2", "a second split")


def test_a_named_range_index_is_the_ids(fingerprint):
    NODES.drop(columns="id").set_axis(pd.RangeIndex(10, 10 + 2 * COUNT, 2, name="customer")).to_parquet(
        "indexed.parquet"
    )
    assert "customer" not in pq.read_schema("indexed.parquet").names
    assert fingerprint("indexed.parquet") == fingerprint() is not None


def test_rows_may_leave_off_their_last_blanks(fingerprint):
    nodes = NODES.assign(closed=np.where(np.arange(COUNT) % 3, "2025-02-01", "\\N"))
    Path("short.csv").write_text(nodes.to_csv(index=False).replace(",\\N", "", 4))
    found = fingerprint("short.csv")
    assert "4 rows filled up with blanks" in fingerprint.outcome.err
    assert found == fingerprint(nodes) is not None


def test_headers_may_repeat_the_ends_name_or_stop_short(fingerprint):
    with_banks = EDGES.assign(first=10, second=12)[["first", "source", "second", "target"]]
    Path("repeated.csv").write_text("Bank,Account,To,Account\n" + with_banks.to_csv(index=False, header=False))
    assert fingerprint(NODES, "repeated.csv") == fingerprint() is not None

    numbers = np.random.default_rng(2).normal(size=(len(EDGES), 3)).round(2)
    rows = pd.concat([EDGES, pd.DataFrame(numbers)], axis=1).to_csv(index=False, header=False)
    Path("short.csv").write_text("user_id,item_id,features\n" + rows)
    whole = EDGES.assign(features=[str(row) for row in numbers.tolist()])
    named = ("--edge-features", "features")
    assert fingerprint(NODES, "short.csv", *named) == fingerprint(NODES, whole, *named) is not None


def test_a_blank_end_is_no_edge_where_unknown_nodes_are_dropped(fingerprint):
    edges = EDGES.assign(target=EDGES["target"].where(EDGES.index % 5 > 0))
    found = fingerprint(NODES, edges, "--set", "data.unknown_nodes=drop")
    assert "40 rows with a blank end" in fingerprint.outcome.err
    assert found == fingerprint(NODES, EDGES[EDGES.index % 5 > 0]) is not None
