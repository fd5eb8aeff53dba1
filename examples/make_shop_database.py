"""Write a small shop's database to `shop.sqlite`, and questions about its customers to `churn.csv`. It is generated.

Customers order less as time goes by, and far less after a poor review. On the first of each month, `churn.csv`
asks of each customer who has ordered in the last 60 days whether they will go without an order for the next 30.
"""

import sqlite3
from pathlib import Path

import numpy as np
import pandas as pd

START = pd.Timestamp("2025-01-01")
DAYS = 540
SCHEMA = """
CREATE TABLE customers (
    customer_id INTEGER PRIMARY KEY, joined TEXT, plan TEXT, referrer_id INTEGER REFERENCES customers
);
CREATE TABLE products (product_id INTEGER PRIMARY KEY, category TEXT, price REAL);
CREATE TABLE orders (
    order_id INTEGER PRIMARY KEY, customer_id INTEGER REFERENCES customers, product_id INTEGER REFERENCES products,
    placed TEXT, amount REAL
);
CREATE TABLE reviews (order_id INTEGER REFERENCES orders, customer_id INTEGER REFERENCES customers, stars INTEGER);
"""
QUESTIONS = """
WITH RECURSIVE months(asked) AS (
    SELECT '2025-04-01' UNION ALL SELECT date(asked, '+1 month') FROM months WHERE asked < '2026-05-01'
)
SELECT customer_id, asked, max(placed) < asked AS churns
FROM months JOIN orders ON placed >= date(asked, '-60 days') AND placed < date(asked, '+30 days')
GROUP BY customer_id, asked HAVING min(placed) < asked
"""


def shop(customers: int = 1000, products: int = 40, seed: int = 0) -> dict[str, pd.DataFrame]:
    rng = np.random.default_rng(seed)
    joined = np.sort(rng.uniform(0, DAYS - 60, customers))
    plan = rng.choice(["free", "plus"], customers, p=[0.7, 0.3])
    price = rng.lognormal(3, 0.6, products).round(2)
    quality = rng.uniform(2.5, 5, products)
    orders = []
    reviews = []
    for customer, day in enumerate(joined):
        gap = rng.lognormal(2.8 - 0.4 * (plan[customer] == "plus"), 0.5)
        while (day := day + rng.exponential(gap)) < DAYS:
            product = rng.integers(products)
            orders.append((len(orders), customer, product, day, round(price[product] * rng.integers(1, 4), 2)))
            if rng.random() < 0.5:
                stars = int(np.clip(round(rng.normal(quality[product], 0.8)), 1, 5))
                reviews.append((len(orders) - 1, customer, stars))
                gap *= 6 if stars <= 2 else 1
            gap *= 1.03

    def dated(days: np.ndarray) -> pd.Index:
        return pd.Index(START + pd.to_timedelta(days, "D")).strftime("%Y-%m-%d %H:%M:%S")

    ids = np.arange(customers)
    referrer = pd.Series(rng.integers(ids.clip(1)), dtype="Int64").where((rng.random(customers) < 0.3) & (ids > 0))
    placed = pd.DataFrame(orders, columns=["order_id", "customer_id", "product_id", "placed", "amount"])
    return {
        "customers": pd.DataFrame({"customer_id": ids, "joined": dated(joined), "plan": plan, "referrer_id": referrer}),
        "products": pd.DataFrame(
            {
                "product_id": range(products),
                "category": rng.choice(["food", "games", "tools"], products),
                "price": price,
            }
        ),
        "orders": placed.assign(placed=dated(placed["placed"])),
        "reviews": pd.DataFrame(reviews, columns=["order_id", "customer_id", "stars"]),
    }


def write(tables: dict[str, pd.DataFrame], folder: Path) -> None:
    file = folder / "shop.sqlite"
    file.unlink(missing_ok=True)
    connection = sqlite3.connect(file)
    connection.executescript(SCHEMA)
    for name, table in tables.items():
        table.to_sql(name, connection, if_exists="append", index=False)
    pd.read_sql(QUESTIONS, connection).to_csv(folder / "churn.csv", index=False)
    connection.close()


if __name__ == "__main__":
    write(shop(), Path())
