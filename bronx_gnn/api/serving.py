"""A run as MLflow serves it: rows of nodes and edges come in, and rows of predictions go out."""

import os
import threading
from collections.abc import Mapping
from typing import Any

import pandas as pd

from bronx_gnn.api.request import RequestReader
from bronx_gnn.api.runs import Run
from bronx_gnn.errors import BadInput
from bronx_gnn.tracking.example import prediction_types
from bronx_gnn.tracking.store import mlflow


class ServedRun:
    def __init__(self, path: str) -> None:
        self._run = Run(path, allow_import=os.environ.get("BRONX_ALLOW_IMPORT") == "1")
        self._run.model()  # So that a model which cannot be built fails as it is loaded.
        self._schema = self._run._trained.schema
        self._settings = self._run._trained.settings
        self._reader = RequestReader(self._schema, self._settings)
        self._lock = threading.Lock()

    def predict(self, model_input: Any, params: Mapping[str, Any] | None = None) -> pd.DataFrame:
        """One request is one graph."""
        try:
            graph, only = self._reader.read(model_input)
            with self._lock:  # A server calls from several threads, and the kernels share their buffers.
                predictions = self._run.predict(graph, only=only, device="cpu")
        except BadInput as error:
            raise mlflow().MlflowException.invalid_parameter_value(str(error)) from None
        served = predictions[list(prediction_types(self._schema, self._settings))]
        return served.assign(node_id=served["node_id"].astype(str)).reset_index(drop=True)
