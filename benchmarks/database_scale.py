"""How reading a database grows with its rows, from a tenth of 50 million to all of them. It resumes.

The database is a generated shop, as a folder of Parquet tables, so its keys and times have to be found.
`bronx partition` reads it from disk on two workers, each held to the cap by the kernel.
"""

import argparse
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.harness import apart, hardware, kept, table
from benchmarks.scale import WORKERS, watch

CAP_GB = 6
SIZES = (5_000_000, 50_000_000)
SHARES = {"customers": 0.038, "products": 0.002, "orders": 0.3, "order_lines": 0.6, "reviews": 0.06}
"""Of all rows."""
ROWS_AN_EXAMPLE = 250
_START = np.datetime64("2024-01-01", "s")
_YEAR = 365 * 86_400


def write_shop(place: str, rows: int) -> None:
    """Customers join in one year, and order in the next. The lines of orders have no dates of their own."""
    rng = np.random.default_rng(0)
    customers, products, orders, lines, reviews = (round(share * rows) for share in SHARES.values())
    folder = Path(place, "shop")
    folder.mkdir(parents=True, exist_ok=True)

    def save(name: str, **columns: np.ndarray) -> None:
        pd.DataFrame(columns).to_parquet(folder / f"{name}.parquet")

    def times(count: int, year: int) -> np.ndarray:
        return _START + year * _YEAR + rng.integers(_YEAR, size=count)

    def popular(count: int) -> np.ndarray:
        return (products * rng.random(count) ** 3).astype(int)

    plans = rng.choice(["free", "plus"], customers)
    save("customers", customer_id=np.arange(customers), joined=times(customers, 0), plan=plans)
    save("products", product_id=np.arange(products), price=rng.lognormal(size=products))
    save(
        "orders", order_id=np.arange(orders), customer_id=rng.integers(customers, size=orders), placed=times(orders, 1)
    )
    amounts = rng.lognormal(size=lines)
    save("order_lines", order_id=rng.integers(orders, size=lines), product_id=popular(lines), amount=amounts)
    about = {"customer_id": rng.integers(customers, size=reviews), "product_id": popular(reviews)}
    save("reviews", **about, written=times(reviews, 1), stars=rng.integers(1, 6, reviews))
    count = rows // ROWS_AN_EXAMPLE
    asked = {"customer_id": rng.integers(customers, size=count), "asked": times(count, 1)}
    pd.DataFrame(asked).assign(churns=rng.random(count) < 0.2).to_parquet(Path(place, "churn.parquet"))


def measure(folder: Path, rows: int) -> list[float]:
    """Give the seconds, and a worker's peak memory."""
    apart(write_shop, str(folder), rows, threads=1, env={})
    words = ["partition", f"--database={folder}/shop", f"--examples={folder}/churn.parquet", "--label=churns"]
    words += [f"--workers={WORKERS}", "--from-disk", f"--out={folder}/shards", "--overwrite"]
    [cost] = watch(words, {"Partitioning": ""}, CAP_GB).values()
    return cost


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default=Path("runs/database-scale"))
    root = parser.parse_args().folder.absolute()
    found = {rows: kept(root / f"{rows}.json", partial(measure, root / str(rows), rows)) for rows in SIZES}
    shortest, _ = found[SIZES[0]]
    lines = [
        [f"{rows:,}", f"{seconds:.0f} s", f"{peak / 1e9:.1f} GB", f"{seconds / shortest:.1f}×"]
        for rows, (seconds, peak) in found.items()
    ]
    print(hardware(), table(["Rows", "Time", "Peak of a worker", "Growth"], lines), sep="\n")


if __name__ == "__main__":
    main()
