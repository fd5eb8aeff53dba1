"""`--database`: one shop from every kind of database, what is made of its keys and times, and what can go wrong."""

import contextlib
import json
import re
import socket
import sqlite3
import threading
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import yaml

import bronx_gnn
from bronx_gnn.api.request import RequestReader
from bronx_gnn.config.layout import password_apart, with_password
from bronx_gnn.database.hindsight import filled_in_later
from bronx_gnn.storage import files
from bronx_gnn.tables.derived import Held
from bronx_gnn.tracking.example import example_request
from tests import databases
from tests.commands import UNTRACKED
from tests.databases import as_csv, as_postgres, as_sqlite, small_shop, url_of
from tests.services import POSTGRES_PASSWORD, postgres_server

ASKED = ("--examples", "churn.csv", "--label", "churns")
BRIEF = ("--parts", 1, *UNTRACKED, "--set", "train.epochs=2", "--set", "eval.samples=1")


@pytest.fixture(scope="session")
def postgres():
    with postgres_server() as port:
        yield port


@pytest.fixture
def tables():
    tables, questions = small_shop()
    questions.to_csv("churn.csv", index=False)
    return tables


def understood(cli, database, *words):
    return cli("run", "--database", database, *ASKED, *words, "--dry-run").ok().err


def probabilities(cli, run, *words):
    cli("predict", run, *words, "--out", "found.parquet", "--overwrite").ok()
    return pd.read_parquet("found.parquet")["positive_probability"].to_numpy()


def trained(cli, database, out, *words):
    cli("run", "--database", database, *ASKED, *BRIEF, "--out", out, *words).ok()
    return pd.read_parquet(f"{out}/predictions.parquet")["positive_probability"].to_numpy()


def test_every_kind_of_database_gives_the_predictions_of_tables_joined_by_hand(cli, tables, postgres):
    expected = trained(cli, as_csv(tables), "run")
    assert expected.std() > 0.01
    savers = (databases.as_parquet, databases.as_delta, as_sqlite, databases.as_duckdb)
    for number, database in enumerate([*(save(tables) for save in savers), as_postgres(tables, postgres)]):
        np.testing.assert_allclose(trained(cli, database, f"run-{number}"), expected, atol=1e-5, err_msg=database)

    # Reviews with ids of their own, so that both ways draw the same noise.
    reviews = tables["reviews"].assign(review_id=range(len(tables["reviews"])))
    found = trained(cli, as_csv(tables | {"reviews": reviews}, "with-ids"), "with-ids-run")
    nodes = tables | {
        "reviews": reviews.assign(**{"(time)": tables["orders"]["placed"][reviews["order_id"]].to_numpy()})
    }
    ids = databases.PRIMARY | {"reviews": "review_id"}
    edges = {
        (name, column, target): pd.DataFrame({"source": nodes[name][ids[name]], "target": nodes[name][column]}).dropna()
        for name, keys in databases.FOREIGN.items()
        for column, target in keys.items()
    }
    kept = {
        name: table.drop(columns=[key for key in databases.FOREIGN.get(name, {}) if key != "product_id"]).rename(
            columns={ids[name]: "id"}
        )
        for name, table in nodes.items()
    }
    options = {
        "time": "joined,placed,(time),asked",
        "categorical": "product_id",
        "example_ids": "customers=customer_id",
    }
    by_hand = bronx_gnn.Tables(edges, kept, examples="churn.csv", label="churns", **options)
    settings = {"train.epochs": 2, "eval.samples": 1, "partition.parts": 1}
    run = bronx_gnn.fit(by_hand, settings=settings, experiment=None)
    np.testing.assert_allclose(run.predict()["positive_probability"], found, atol=1e-5)


@pytest.mark.pictures
def test_a_run_keeps_its_layout_for_scoring_and_serving_and_a_user_can_correct_it(cli, tables):
    expected = trained(cli, as_csv(tables), "run")
    assert Path("run/report/tables.png").read_bytes().startswith(b"\x89PNG")

    # A second column of dates and a new table would each have changed a guess.
    later = tables | {"orders": tables["orders"].assign(shipped="2030-01-01"), "notes": tables["orders"][["order_id"]]}
    again = probabilities(cli, "run", "--database", as_csv(later, "later"), "--examples", "churn.csv")
    np.testing.assert_allclose(again, expected, atol=1e-6)
    np.testing.assert_allclose(probabilities(cli, "run", "--examples", "churn.csv"), expected, atol=1e-6)
    cli(
        "predict",
        "run",
        "--database",
        as_csv({"orders": tables["orders"]}, "part"),
        "--as-of",
        "last",
        "--out",
        "x.csv",
    ).refused('no table "customers"')

    run = bronx_gnn.Run("run")
    stored = run._trained
    reader = RequestReader(stored.schema, stored.settings)
    assert len(run.predict(reader.read(example_request(stored.schema, stored.settings))[0])) == 1
    rows = {name: json.loads(table.to_json(orient="records")) for name, table in tables.items()}
    graph, _ = reader.read({"tables": rows, "examples": pd.read_csv("churn.csv").to_dict("records")})
    np.testing.assert_allclose(run.predict(graph)["positive_probability"], expected, atol=1e-6)

    config = yaml.safe_load(Path("run/config.yaml").read_text())
    config["tables"]["layout"] = [table for table in config["tables"]["layout"] if table["name"] != "reviews"]
    Path("corrected.yaml").write_text(yaml.safe_dump(config))
    said = cli("run", "--config", "corrected.yaml", "--dry-run").ok().err
    assert "orders:" in said
    assert "reviews" not in said


def test_no_row_from_after_an_examples_time_reaches_it_through_a_table_without_times(cli, tables):
    trained(cli, as_csv(tables), "run")
    questions = pd.read_csv("churn.csv").query("asked <= '2025-10-01'")
    questions.to_csv("early.csv", index=False)
    late = tables["orders"].query("placed >= '2025-10-01'")["order_id"]

    def with_stars_changed(is_changed, folder):
        reviews = tables["reviews"].assign(stars=tables["reviews"]["stars"].where(~is_changed, 1))
        return probabilities(
            cli, "run", "--database", as_csv(tables | {"reviews": reviews}, folder), "--examples", "early.csv"
        )

    expected = probabilities(cli, "run", "--examples", "early.csv")
    is_late = tables["reviews"]["order_id"].isin(late)
    np.testing.assert_array_equal(with_stars_changed(is_late, "late"), expected)
    assert np.abs(with_stars_changed(~is_late, "early") - expected).max() > 1e-3


def test_keys_are_found_by_names_and_values_and_odd_ones_are_counted(cli, tables):
    orders = tables["orders"].rename(columns={"product_id": "item"})
    orders["item"] = "sku-" + orders["item"].astype(str)
    orders["customer_id"] = orders["customer_id"].astype(object)
    orders.loc[:2, "customer_id"] = "\\N"
    orders.loc[3:4, "customer_id"] = 999
    orders["channel_id"] = orders["order_id"] % 3
    last = tables["orders"].groupby("customer_id")["order_id"].max()
    changed = {
        "orders": orders,
        "products": tables["products"].assign(product_id=lambda table: "sku-" + table["product_id"].astype(str)),
        "customers": tables["customers"].assign(last_order_id=last, total_spent=1.5),
        "weather": pd.DataFrame({"city": ["a", "b"], "degrees": [1.5, 2.5]}),
        "other_task": pd.read_csv("churn.csv").assign(split=lambda table: np.resize(["train", "test"], len(table))),
    }
    folder = as_csv(tables | changed)
    Path(folder, "tasks").mkdir()
    Path(folder, "tasks/returns.csv").write_text(Path("churn.csv").read_text())
    said = understood(cli, folder)
    for line in (
        "customer_id → customers (3 blank, 2 dangling)",
        "item → products (also a category)",
        "referrer_id → customers",
        "reviews: 220 rows, with no id, timed by the rows that it refers to".replace(
            "220", str(len(tables["reviews"]))
        ),
        "customers.last_order_id (it refers to later rows",
        "weather (no key",
        "other_task (a table of examples",
        "tasks (no table)",
        "check    customers.total_spent.",
    ):
        assert line in said, line
    assert "channel_id →" not in said


def test_a_code_that_names_each_of_a_few_rows_is_no_feature_however_many_rows_are_blank(cli):
    tables, questions = small_shop(120)
    questions.to_csv("churn.csv", index=False)
    numbers = tables["customers"]["customer_id"].rank().astype(int)
    code = ("X" + numbers.astype(str)).where(numbers <= 28, "\\N")
    customers = tables["customers"].assign(code=code, tier_code="T" + (numbers % 3).astype(str))
    said = cli("partition", "--database", as_csv(tables | {"customers": customers}), *ASKED, "--out=shards").ok().err
    assert "tier_code (3)" in said
    assert "customers.csv (an id or a name): code" in said


def test_what_is_ambiguous_is_asked_about(cli, tables):
    def refusal(folder, *words, **changed):
        return cli("run", "--database", as_csv(tables | changed, folder), *ASKED, "--dry-run", *words)

    orders = tables["orders"]
    refusal("two", orders=orders.assign(paid=orders["placed"])).refused(
        "has dates in placed, paid", "--time orders.placed"
    )
    assert "timed by placed" in understood(cli, "two", "--time", "orders.placed")
    assert "timed by placed" in understood(cli, "two", "--drop-columns", "orders.paid")
    refusal("gap", orders=orders.assign(placed=orders["placed"].where(orders.index != 5))).refused(
        "line 7", "placed may be its time"
    )
    refusal("unix", orders=orders.drop(columns="placed").assign(created_at=orders.index + 1.7e9)).refused(
        "created_at may be"
    )
    start = pd.Timestamp("1899-12-30")
    serials = (pd.to_datetime(orders["placed"]) - start) / pd.Timedelta(days=1)
    refusal("sheet", orders=orders.assign(placed=serials)).refused("placed may be its time", "--time orders.placed")
    refusal("millis", orders=orders.assign(placed=1.7e12 + 1e6 * orders.index)).refused("placed may be its time")
    refusal("word", orders=orders.assign(placed=orders["placed"].where(orders.index != 5, "soon"))).refused("line 7")
    refusal("oracle", orders=orders.assign(placed="07-JAN-25")).refused("line 2", "not an ISO date")
    prices = np.where(orders.index == 3, "#DIV/0!", (orders.index % 9 + 0.5).astype(str))
    slip = as_csv(tables | {"orders": orders.assign(amount=prices)}, "slip")
    cli("partition", "--database", slip, *ASKED, "--out", "shards").refused("line 5", "#DIV/0!")
    refusal("local", orders=orders.assign(placed="01/02/2025")).refused("line 2", "not an ISO date")
    refusal("typo", "--drop-columns", "amont").refused('No table has a column "amont"')
    refusal("edges", "--edges", "churn.csv").refused("--edges is not for a database")
    asked = pd.read_csv("churn.csv")
    asked.assign(churns="").to_csv("churn.csv", index=False)
    cli("partition", "--database", "edges", *ASKED, "--out", "shards").refused("no training labels")
    asked.assign(asked=(pd.to_datetime(asked["asked"]) - start).dt.days).to_csv("churn.csv", index=False)
    cli("partition", "--database", "edges", *ASKED, "--out", "shards").refused("asked may be its time")


@pytest.mark.parametrize("words", [(), ("--drop-columns=Came Back",)])
def test_what_was_filled_in_with_a_later_date_is_left_out_even_once_that_date_is(cli, tables, words):
    orders = tables["orders"]
    placed = pd.to_datetime(orders["placed"])
    is_back = orders.index % 4 > 0
    is_quoted = orders.index % 5 > 0
    later = {
        "fee": orders["amount"].where(is_back),
        "stage": np.where(is_back, "back", np.where(orders.index % 8, "out", "overdue")),
        "helper_customer_id": orders["customer_id"].where(is_back).astype("Int64"),
    }
    known = {"quoted": (placed - pd.Timedelta(days=2)).where(is_quoted), "tip": orders["amount"].where(is_quoted)}
    orders = orders.assign(**known, **{"Came Back": (placed + pd.Timedelta(days=9)).where(is_back)})
    folder = as_csv(tables | {"orders": orders.assign(**later)})
    said = understood(cli, folder, *words)
    assert re.findall(r"orders\.(\w+) \(filled in with Came Back", said) == list(later)
    assert "helper_customer_id →" not in said
    assert re.search("numeric: .*tip", said)
    assert "stage (3)" in understood(cli, folder, *words, "--categorical=stage")
    cli("run", "--database", folder, *ASKED, "--outcomes=fee").refused("--drop-columns", "a dated table")


@pytest.mark.parametrize("cell", [b"\xff", [1.5], {"a": 1}, pa.MonthDayNano([1, 2, 3])])
@pytest.mark.parametrize("back", ["2025-02-01", "1 Feb 2025", "01/02/2025", 20250201, pd.Timestamp("2025-02-01")])
def test_a_later_date_may_have_any_form_and_a_column_that_has_no_text_is_passed_over(cell, back):
    columns = {"placed": ["2025-01-01"] * 40, "back": [back, None] * 20, "fee": [1.5, None] * 20}
    content = pa.table(columns | {"odd": [cell, None] * 20})
    assert filled_in_later(Held("orders", content), content, "placed", ()) == {
        "fee": "filled in with back, which is later"
    }


CLOCKS = {
    "seconds": lambda days: 1_704_067_200 + 86_400 * days,
    "milliseconds": lambda days: 1_704_067_200_000 + 86_400_000 * days,
    "spreadsheet": lambda days: 45_292 + days,
    "compact": lambda days: CLOCKS["dates"](days).dt.strftime("%Y%m%d").astype(int),
    "dates": lambda days: pd.Timestamp("2024-01-01") + pd.to_timedelta(days, "D"),
    "steps": lambda days: days,
}


@pytest.mark.parametrize("as_text", [False, True])
@pytest.mark.parametrize("not_yet", [None, 0, -1])
@pytest.mark.parametrize(
    ("own", "other"),
    [
        *((own, other) for own in ("dates", "seconds", "spreadsheet") for other in ("milliseconds", "spreadsheet")),
        ("seconds", "compact"),
        ("steps", "steps"),
    ],
)
def test_a_later_time_that_is_a_number_is_left_out_and_an_earlier_one_is_not(own, other, not_yet, as_text):
    days = pd.Series(range(20, 220))
    is_back = days % 4 > 0
    rows = pd.DataFrame(
        {
            "placed": CLOCKS[own](days),
            "back_at": CLOCKS[other](days + 9).astype("Int64").where(is_back, not_yet),
            "fee": (days % 7).where(is_back),
            "quoted_at": CLOCKS[other](days - 9),
            "packing_time": 5 + days * 37 % 90,
            "account": 1_900_000_000 + days,
        }
    )
    content = pa.Table.from_pandas(rows.astype("string") if as_text else rows, preserve_index=False)
    found = filled_in_later(
        Held("orders", content), content, "placed", (), keys={"account"}, hides_dates=own == "dates"
    )
    assert set(found) == {"back_at", "fee"}


@pytest.mark.parametrize("thousands", ["", ",", ".", " "])
def test_a_database_leaves_out_later_unix_times_and_keeps_postcodes(cli, tables, thousands):
    orders = tables["orders"]
    seconds = (pd.to_datetime(orders["placed"]) - pd.Timestamp(0)).dt.total_seconds().astype(int)
    returned = (seconds + 800_000).where(orders.index % 4 > 0, 0).map("{:,}".format).str.replace(",", thousands)
    more = {"returned": returned, "postcode": 48_100 + orders.index % 90}
    said = understood(cli, as_csv(tables | {"orders": orders.assign(**more)}))
    assert re.findall(r"orders\.(\w+) \(a later time", said) == ["returned"]
    assert re.search("numeric: .*postcode", said)


@pytest.mark.parametrize("option", ["--label", "--split"])
def test_a_column_that_is_given_with_its_table_is_not_passed_over(cli, tables, option):
    words = {"--label": "plan", option: "customers.plan"}
    found = cli("run", "--database", as_csv(tables), *(f"{key}={value}" for key, value in words.items()), "--dry-run")
    found.refused("customers.plan", option)


def test_names_with_quotes_colons_and_sql_stay_text(cli, tables, postgres):
    name = 'a:b "c", d=e; DROP TABLE orders; --'
    odd = pd.DataFrame({"order_id": tables["orders"]["order_id"][::2].repeat(2), "x\"); SELECT 1; $y$ '": 2.5})
    with_odd = tables | {name: odd}
    for number, database in enumerate(
        (as_sqlite(with_odd), databases.as_duckdb(with_odd), as_postgres(with_odd, postgres))
    ):
        trained(cli, database, f"run-{number}")
        kinds = json.loads(Path(f"run-{number}/run.json").read_text())["graph_schema"]["tables"]["kinds"]
        [kind] = [kind for kind in kinds if kind["name"] == name]
        assert [column["name"] for column in kind["groups"]["features"]["columns"]] == [odd.columns[1]]
        assert f"orders: {len(tables['orders'])} rows" in understood(cli, database)


def test_a_password_reaches_no_output_file_or_job(cli, tables, postgres, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{Path('mlflow.db').absolute()}")
    url = as_postgres(tables, postgres)
    typed = url.replace(url.partition("owner:")[2].partition("@")[0], POSTGRES_PASSWORD)
    done = cli("run", "--database", typed, *ASKED, *(word for word in BRIEF if word != "--no-tracking")).ok()
    assert "s3cr" not in done.out + done.err
    written = [file for file in Path().rglob("*") if file.is_file()]
    assert Path("mlflow.db") in written
    assert not [file for file in written if b"s3cr" in file.read_bytes()]

    [run] = Path("runs").iterdir()
    cli("predict", run, "--examples", "churn.csv", "--out", "a.csv").refused("PGPASSWORD")
    monkeypatch.setenv("PGPASSWORD", POSTGRES_PASSWORD)
    cli("predict", run, "--examples", "churn.csv", "--out", "a.csv").ok()

    wrong = cli("run", "--database", url_of(postgres, "postgres", "hunter2"), *ASKED, "--out", "wrong")
    wrong.refused("password authentication failed")
    job = cli(
        "k8s",
        "render",
        "--name",
        "a",
        "--image",
        "b",
        "--",
        "run",
        "--database",
        url,
        "--label",
        "y",
        "--out",
        "s3://b/a",
    )
    job.refused("PGPASSWORD in a --secret")
    assert "hunter2" not in wrong.err
    assert "s3cr" not in job.err


@pytest.mark.parametrize("password", ["plain", "a@b/c?d#e:f", "p%40ss", "x&password=y"])
def test_a_password_comes_out_of_any_place_in_a_url(password):
    address = "postgresql://me@host:5432/shop?sslmode=require"
    assert password_apart(with_password(address, password)) == (address, password)
    typed = password.replace("%", "%25")
    assert password_apart(address.replace("me@", f"me:{typed}@")) == (address, password)


@contextlib.contextmanager
def relay_that_breaks(port, most_bytes):
    """A port that leads to the server's, until so many bytes have come back."""

    def carry(source, target, left):
        with contextlib.suppress(OSError):
            while left > 0 and (block := source.recv(1024)):
                target.sendall(block)
                left -= len(block)
        for each in (source, target):
            with contextlib.suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)

    def accept():
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(target=serve, args=(listener.accept()[0],), daemon=True).start()

    def serve(client):
        with client, socket.create_connection(("127.0.0.1", port)) as server:
            threading.Thread(target=carry, args=(client, server, float("inf")), daemon=True).start()
            carry(server, client, most_bytes)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=accept, daemon=True).start()
        yield listener.getsockname()[1]
        listener.shutdown(socket.SHUT_RDWR)


def test_a_lost_connection_is_worth_a_retry_and_leaves_nothing(cli, tables, postgres):
    url = as_postgres(tables | {"reviews": pd.concat([tables["reviews"]] * 500)}, postgres)
    with relay_that_breaks(postgres, 1_000_000) as port:
        lost = cli("run", "--database", url.replace(f":{postgres}/", f":{port}/"), *ASKED, "--out", "run")
    lost.failed_for_now("broke off")
    assert not [file for file in Path("run").rglob("*") if file.is_file()]
    cli("run", "--database", url.replace(f":{postgres}/", f":{port}/"), *ASKED, "--out", "run").failed_for_now(
        "does not answer"
    )


def test_keys_of_several_columns_and_too_many_tables_are_refused_by_name(cli, tables):
    with contextlib.closing(sqlite3.connect(as_sqlite(tables))) as connection:
        connection.execute("CREATE TABLE lines (a, b, FOREIGN KEY (a, b) REFERENCES orders (order_id, product_id))")
        cli("run", "--database", "shop.sqlite", *ASKED).refused("lines refers to orders by several columns (a, b)")
        connection.executescript("".join(f"CREATE TABLE t{number} (a);" for number in range(200)))
    cli("run", "--database", "shop.sqlite", *ASKED).refused("205 tables, and the limit is 200")
    cli("run", "--database", "churn.csv", *ASKED).refused("no SQLite or DuckDB file")
    cli("run", "--database", "absent", *ASKED).refused("absent cannot be read")


def test_a_folder_on_s3_and_a_label_in_one_of_its_tables(cli, tables, bucket):
    customers = tables["customers"].drop(columns="joined")
    static = {"customers": customers, "orders": tables["orders"].drop(columns="placed"), "products": tables["products"]}
    for name, table in static.items():
        files.write(bucket / f"shop/{name}.csv", table.to_csv(index=False))
    cli("run", "--database", bucket / "shop", "--label", "plan", *BRIEF, "--out", "run").ok()
    found = pd.read_parquet("run/predictions.parquet").sort_values("node_id")
    assert found["label"].tolist() == customers["plan"].tolist()
