"""One generated shop, saved as each kind of database."""

import contextlib
import sqlite3
import uuid
from pathlib import Path
from urllib.parse import quote

import duckdb
import pandas as pd
import pyarrow as pa

from examples.make_shop_database import QUESTIONS, shop
from tests.services import POSTGRES_PASSWORD

PRIMARY = {"customers": "customer_id", "products": "product_id", "orders": "order_id"}
FOREIGN = {
    "customers": {"referrer_id": "customers"},
    "orders": {"customer_id": "customers", "product_id": "products"},
    "reviews": {"order_id": "orders", "customer_id": "customers"},
}


def small_shop(customers=40):
    """The tables, and the questions. Some orders have two reviews, so that table has no id."""
    tables = shop(customers, products=8)
    tables["reviews"] = pd.concat([tables["reviews"], tables["reviews"][::7]], ignore_index=True)
    with contextlib.closing(sqlite3.connect(":memory:")) as connection:
        tables["orders"].to_sql("orders", connection)
        return tables, pd.read_sql(QUESTIONS, connection)


def typed(table):
    """With dates as dates, and its rows in another order."""
    dated = {name: pd.to_datetime(table[name]).dt.as_unit("us") for name in ("joined", "placed") if name in table}
    return pa.Table.from_pandas(table.assign(**dated).sample(frac=1, random_state=1), preserve_index=False)


def as_csv(tables, folder="csv"):
    Path(folder).mkdir()
    for name, table in tables.items():
        table.to_csv(f"{folder}/{name}.csv", index=False)
    return folder


def as_parquet(tables):
    Path("parquet").mkdir()
    for name, table in tables.items():
        typed(table).to_pandas().to_parquet(f"parquet/{name}.parquet")
    return "parquet"


def as_delta(tables):
    """Each table's files also hold rows that have been overwritten."""
    import deltalake

    for name, table in tables.items():
        deltalake.write_deltalake(f"delta/{name}", typed(table[:5]))
        deltalake.write_deltalake(f"delta/{name}", typed(table), mode="overwrite")
    return "delta"


def as_sqlite(tables, file="shop.sqlite"):
    with contextlib.closing(sqlite3.connect(file)) as connection:
        for name, table in tables.items():
            columns = [
                quoted(column)
                + " PRIMARY KEY" * (PRIMARY.get(name) == column)
                + (f" REFERENCES {FOREIGN[name][column].upper()}" if column in FOREIGN.get(name, {}) else "")
                for column in table
            ]
            connection.execute(f"CREATE TABLE {quoted(name)} ({', '.join(columns)})")
            table.to_sql(name, connection, if_exists="append", index=False)
    return file


def as_duckdb(tables):
    with duckdb.connect("shop.duckdb") as connection:
        for name, table in tables.items():
            connection.register("given", typed(table))
            connection.execute(f"CREATE TABLE {quoted(name)} AS FROM given")
            if name in PRIMARY:
                connection.execute(f"ALTER TABLE {name} ADD PRIMARY KEY ({PRIMARY[name]})")
        connection.unregister("given")
    return "shop.duckdb"


def url_of(port, name, password=POSTGRES_PASSWORD):
    return f"postgresql://owner:{quote(password, safe='')}@127.0.0.1:{port}/{name}"


@contextlib.contextmanager
def postgres_cursor(url):
    from adbc_driver_postgresql import dbapi

    with dbapi.connect(url, autocommit=True) as connection, connection.cursor() as cursor:
        yield cursor


def as_postgres(tables, port):
    database = f"shop_{uuid.uuid4().hex}"
    with postgres_cursor(url_of(port, "postgres")) as cursor:
        cursor.execute(f"CREATE DATABASE {database}")
    with postgres_cursor(url_of(port, database)) as cursor:
        for name, table in tables.items():
            cursor.adbc_ingest(name, typed(table))
            if name in PRIMARY:
                cursor.execute(f"ALTER TABLE {name} ADD PRIMARY KEY ({PRIMARY[name]})")
            for column, target in FOREIGN.get(name, {}).items():
                cursor.execute(f"ALTER TABLE {name} ADD FOREIGN KEY ({column}) REFERENCES {target}")
            if "amount" in table:
                cursor.execute(f"ALTER TABLE {quoted(name)} ALTER amount TYPE numeric(10, 2)")
    return url_of(port, database)


def quoted(name):
    return '"' + name.replace('"', '""') + '"'
