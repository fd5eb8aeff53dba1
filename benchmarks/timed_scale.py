"""How partitioning grows with the events of a generated shop, with and without an item that has a tenth of them.

It works from disk on two workers, each held to the cap by the kernel, and resumes.
"""

import argparse
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.harness import hardware, kept, table
from benchmarks.scale import WORKERS, watch
from bronx_gnn.partition import report
from bronx_gnn.partition.read.shards import Shards

CAP_GB = 6
SIZES = (1_000_000, 10_000_000)


def write_shop(folder: Path, events: int, share_of_hub: float) -> None:
    """A user has 20 purchases and an item 200, over two years. There is an example for every hundred."""
    rng = np.random.default_rng(0)

    def times(count: int) -> np.ndarray:
        return np.datetime64("2024-01-01", "s") + rng.integers(730 * 86_400, size=count)

    items = np.where(rng.random(events) < share_of_hub, 0, rng.integers(events // 200, size=events))
    purchases = pd.DataFrame({"user": rng.integers(events // 20, size=events), "item": items, "at": times(events)})
    purchases.assign(amount=rng.lognormal(size=events)).to_parquet(folder / "purchases.parquet")
    asked = purchases["user"][: events // 100]
    examples = pd.DataFrame({"user": asked, "at": times(len(asked)), "leaves": rng.random(len(asked)) < 0.2})
    examples.to_parquet(folder / "examples.parquet")


def measure(folder: Path, events: int, share_of_hub: float) -> list[float]:
    """Give the seconds, a worker's peak memory and the shards' bytes."""
    folder.mkdir(parents=True, exist_ok=True)
    write_shop(folder, events, share_of_hub)
    words = ["partition", f"--edges=user:buys:item={folder}/purchases.parquet", f"--examples={folder}/examples.parquet"]
    words += ["--label=leaves", "--time=at", "--edge-features=amount", f"--workers={WORKERS}", "--from-disk"]
    [cost] = watch([*words, "--out", folder / "shards", "--overwrite"], {"Partitioning": ""}, CAP_GB).values()
    return [*cost, report.summarise(Shards.open(folder / "shards").manifest)["bytes"]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default=Path("runs/timed-scale"))
    root = parser.parse_args().folder.absolute()
    rows = []
    for name, share in {"no hub": 0.0, "a hub": 0.1}.items():
        places = [root / f"{events}-{share}" for events in SIZES]
        found = [
            kept(place / "found.json", partial(measure, place, events, share))
            for place, events in zip(places, SIZES, strict=True)
        ]
        for events, (seconds, peak, size) in zip(SIZES, found, strict=True):
            growth = f"{seconds / found[0][0]:.1f}×, {size / found[0][2]:.1f}×"
            rows.append(
                [f"{events:,}, {name}", f"{seconds:.0f} s", f"{peak / 1e9:.1f} GB", f"{size / 1e6:.0f} MB", growth]
            )
    print(hardware(), table(["Events", "Time", "Peak of a worker", "Shards", "Growth of both"], rows), sep="\n")


if __name__ == "__main__":
    main()
