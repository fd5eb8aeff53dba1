"""A small generated database in time: users who buy items and pay each other, with a question for some users."""

from typing import NamedTuple

import numpy as np
import pandas as pd

import bronx_gnn

START = pd.Timestamp("2024-01-01")
CUT_OFFS = {"val_from": "2024-03-01", "test_from": "2024-04-01"}
BUYS, PAYS = ("user", "buys", "item"), ("user", "pays", "user")
SHORT = {"train.epochs": 6, "eval.every": 3, "eval.samples": 2, "model.width": 16}


def day(numbers):
    return START + pd.to_timedelta(numbers, "D")


class Events(NamedTuple):
    users: pd.DataFrame
    items: pd.DataFrame
    buys: pd.DataFrame
    pays: pd.DataFrame
    examples: pd.DataFrame

    def tables(self, way="examples", **options):
        """The examples are the rows of their own table, the payments, or the users."""
        nodes = {"user": self.users if way == "nodes" else self.users.drop(columns="is_bad"), "item": self.items}
        of_way = {
            "examples": {"examples": self.examples, "label": "leaves", "time": "joined,when"},
            "edges": {"label": "refunded"},
            "nodes": {"label": "is_bad", "observe": "10d"},
        }[way]
        usual = {"time": "joined", "edge_features": "amount,channel", "outcomes": "refunded", **CUT_OFFS}
        return bronx_gnn.Tables({BUYS: self.buys, PAYS: self.pays}, nodes, **(usual | of_way | options))


def events(users=60, seed=0):
    """Times are whole days, so that many rows share one."""
    rng = np.random.default_rng(seed)
    joined = rng.integers(110, size=users)

    def links(count, targets, earliest):
        sources = rng.integers(users, size=count)
        days = np.maximum(joined[sources], earliest) + rng.integers(25, size=count)
        return pd.DataFrame(
            {"from": sources, "to": targets, "at": day(days), "amount": rng.normal(20, 9, count).round(1)}
        )

    payees = rng.integers(users, size=5 * users)
    asked = rng.integers(users, size=4 * users)
    return Events(
        users=pd.DataFrame(
            {
                "id": range(users),
                "joined": day(joined),
                "score": rng.normal(size=users).round(2),
                "is_bad": rng.random(users) < 0.4,
            }
        ),
        items=pd.DataFrame({"id": range(10), "price": rng.uniform(1, 9, 10).round(2)}),
        buys=links(6 * users, rng.integers(10, size=6 * users), 0).assign(
            channel=rng.choice(["web", "app", None], 6 * users)
        ),
        pays=links(5 * users, payees, joined[payees])
        .assign(refunded=rng.random(5 * users) < 0.3)
        .query("`from` != to"),
        examples=pd.DataFrame(
            {
                "user": asked,
                "when": day(joined[asked] + rng.integers(1, 30, size=len(asked))),
                "plan": rng.choice(["free", "paid"], len(asked)),
                "leaves": rng.random(len(asked)) < 0.4,
            }
        ),
    )


def fit(graph, out="run", settings=(), **options):
    return bronx_gnn.fit(graph, out=out, settings=SHORT | dict(settings), experiment=None, **options)
