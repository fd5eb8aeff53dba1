"""Opening the MLflow store. This is the one place that imports MLflow."""

import contextlib
import functools
import logging
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from filelock import FileLock

from bronx_gnn.errors import BadInput, Outage, is_passing
from bronx_gnn.tracking.options import KEY_TAG, tracking_uri, without_password

_SQLITE = "sqlite:///"


def mlflow() -> Any:
    # Left alone, MLflow retries a dead server for four minutes in every call, and reports its use to its makers.
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "1")
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_BACKOFF_FACTOR", "1")
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_TIMEOUT", "20")
    os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
    os.environ.setdefault("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true")
    os.environ.setdefault("MLFLOW_LOGGING_LEVEL", "WARNING")
    os.environ.setdefault("MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR", "false")
    import mlflow

    logging.getLogger("alembic").setLevel(logging.WARNING)
    logging.getLogger("urllib3").setLevel(logging.ERROR)
    return mlflow


def store_uri() -> str:
    uri = tracking_uri()
    # MLflow keeps one store for each URI, wherever the process has moved since.
    return f"{_SQLITE}{Path.cwd() / uri.removeprefix(_SQLITE)}" if uri.startswith(_SQLITE) else uri


def registry_uri() -> str:
    """The registry that MLflow's own functions would use beside our store. On Databricks that is Unity Catalog."""
    found = mlflow().get_registry_uri()
    return store_uri() if found == mlflow().get_tracking_uri() else found


def client() -> Any:
    return _client(store_uri())


def run_with_key(key: str, experiments: list[str]) -> Any:
    return next(iter(client().search_runs(experiments, f"tags.`{KEY_TAG}` = '{key}'", max_results=1)), None)


@functools.cache
def _client(uri: str) -> Any:
    with _lock(uri):
        opened = mlflow().MlflowClient(uri)
        opened.search_experiments(max_results=1)
    return opened


@contextlib.contextmanager
def reporting_failure() -> Iterator[None]:
    try:
        yield
    except BadInput:
        raise
    except Exception as error:  # MLflow lets through whatever its database or HTTP library raises.
        reason = (without_password(str(error)).strip().splitlines() or [type(error).__name__])[0][:300]
        kind = Outage if _is_outage(error) else BadInput
        raise kind(f"MLflow at {without_password(tracking_uri())} cannot be used: {reason}") from None


def _is_outage(error: BaseException | None) -> bool:
    """Tell an outage by what the error was raised from, since MLflow gives nearly all of its own the status 500."""
    import requests

    while error is not None:
        if isinstance(error, requests.ConnectionError | requests.Timeout | requests.exceptions.RetryError):
            return True
        if type(error).__name__ == "OperationalError":  # The name that every database driver gives it.
            return not tracking_uri().startswith(_SQLITE)
        status = re.search(r"failed with error code (\d+)|(\d+) Server Error", str(error))
        if status:
            return is_passing(int(status[1] or status[2]))
        error = error.__cause__ or error.__context__
    return False


def _lock(uri: str) -> contextlib.AbstractContextManager[Any]:
    """Lock a SQLite store, since processes that create one at the same moment crash."""
    if not uri.startswith(_SQLITE):
        return contextlib.nullcontext()
    return FileLock(uri.removeprefix(_SQLITE).partition("?")[0] + ".lock")
