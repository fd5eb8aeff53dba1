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
            graph, asked = self._reader.read(model_input)
            with self._lock:  # A server calls from several threads, and the kernels share their buffers.
                predictions = self._run.predict(graph, device="cpu", **asked)
        except BadInput as error:
            raise mlflow().MlflowException.invalid_parameter_value(str(error)) from None
        if asked["top"] is not None:
            return predictions.astype({"source": str, "destination": str})
        types = prediction_types(self._schema, self._settings)
        names = [name for name in ("node_id", "as_of", *self._schema.examples.id_columns) if name in types]
        # The ids of a table of examples may have come under other names, and those of nodes under none.
        ids = dict(zip(self._schema.examples.id_columns, (predictions.iloc[:, at] for at in range(2)), strict=False))
        served = predictions.assign(**ids, has_row=predictions.get("has_row", True))[list(types)]
        return served.astype(dict.fromkeys(names, str)).reset_index(drop=True)
