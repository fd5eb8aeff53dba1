"""Opening the MLflow store. This is the one place that imports MLflow."""

import contextlib
import logging
import os
from collections.abc import Iterator
from typing import Any

from filelock import FileLock

from bronx_gnn.errors import BadInput
from bronx_gnn.tracking.options import tracking_uri, without_password


def mlflow() -> Any:
    # Left alone, MLflow retries a dead server for four minutes in every call, and reports its use to its makers.
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "2")
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_BACKOFF_FACTOR", "1")
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_TIMEOUT", "20")
    os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
    os.environ.setdefault("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true")
    os.environ.setdefault("MLFLOW_LOGGING_LEVEL", "WARNING")
    import mlflow

    logging.getLogger("alembic").setLevel(logging.WARNING)
    return mlflow


@contextlib.contextmanager
def connecting() -> Iterator[Any]:
    """A client, for the first calls to the store. What goes wrong in them is the user's to put right."""
    uri = tracking_uri()
    try:
        with _lock(uri):
            yield mlflow().MlflowClient(uri)
    except BadInput:
        raise
    except Exception as error:  # MLflow lets through whatever its database or HTTP library raises.
        reason = (str(error).strip().splitlines() or [type(error).__name__])[0][:300]
        message = f"MLflow at {uri} cannot be used: {reason}\nCheck MLFLOW_TRACKING_URI, or pass --no-tracking."
        raise BadInput(without_password(message)) from None


def _lock(uri: str) -> contextlib.AbstractContextManager[Any]:
    """Processes that create one SQLite store at the same moment crash."""
    if not uri.startswith("sqlite:///"):
        return contextlib.nullcontext()
    return FileLock(uri.removeprefix("sqlite:///").partition("?")[0] + ".lock")
