"""A small generated typed graph: users and items with tables, and devices without."""

import numpy as np
import pandas as pd

import bronx_gnn

SHORT = {"train.epochs": 6, "eval.samples": 2, "eval.every": 3}
IN_TIME = {"time": "joined", "edge_time": "at", "val_from": "2024-03-01", "test_from": "2024-04-01", "observe": "all"}
BUYS, USES, PAYS = ("user", "buys", "item"), ("user", "uses", "device"), ("user", "pays", "user")
FLAGS = (
    *("--nodes", "user=user.csv", "--nodes", "item=item.csv", "--label", "label", "--edge-features", "amount,channel"),
    *(word for triple in (BUYS, USES, PAYS) for word in ("--edges", f"{':'.join(triple)}={triple[1]}.csv")),
)


def shop(users=90, seed=0, item_prefix=""):
    """Edge and node frames by name. Unless items get a prefix, ids repeat across the kinds."""
    rng = np.random.default_rng(seed)

    def days(count):
        return pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(120, size=count), "D")

    def links(count, targets):
        return pd.DataFrame(
            {"from": rng.integers(users, size=count), "to": rng.choice(targets, count), "at": days(count)}
        )

    items = [f"{item_prefix}{number}" if item_prefix else number for number in range(12)]
    buys = links(4 * users, items)
    buys["amount"] = np.where(rng.random(len(buys)) < 0.1, np.nan, rng.normal(20, 30, len(buys)).round(1))
    buys["channel"] = rng.choice(["web", "app", None], len(buys))
    edges = {BUYS: buys, USES: links(users, [f"d{number}" for number in range(40)]), PAYS: links(users, range(users))}
    user = {"id": range(users), "joined": days(users), "score": rng.normal(size=users).round(3)}
    nodes = {
        "user": pd.DataFrame(user | {"label": rng.choice(["good", "bad"], users)}),
        "item": pd.DataFrame({"id": items, "price": rng.uniform(1, 9, 12).round(2), "colour": ["red", "blue"] * 6}),
    }
    return edges, nodes


def spenders(users=1200, seed=0):
    """A few shops that are hubs, and bad users who spend more. No user buys twice in one shop."""
    rng = np.random.default_rng(seed)
    is_bad = rng.random(users) < 0.2
    buys = pd.DataFrame({"from": rng.integers(users, size=3 * users), "to": rng.integers(30, size=3 * users)})
    buys = buys.drop_duplicates(ignore_index=True)
    buys["amount"] = rng.lognormal(3 + 1.5 * is_bad[buys["from"]]).round(2)
    return {BUYS: buys}, {"user": pd.DataFrame({"id": range(users), "score": rng.normal(size=users), "label": is_bad})}


def tables(edges, nodes, **options):
    return bronx_gnn.Tables(edges, nodes, **{"label": "label", "edge_features": "amount,channel", **options})


def fit(edges, nodes, out="run", settings=(), workers=1, **options):
    given = SHORT | dict(settings)
    return bronx_gnn.fit(tables(edges, nodes, **options), out=out, settings=given, workers=workers, experiment=None)


def save(edges, nodes):
    for key, frame in (edges | nodes).items():
        frame.to_csv(f"{key if isinstance(key, str) else key[1]}.csv", index=False)
