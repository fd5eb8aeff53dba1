"""Where in MLflow a caller's program wants a run."""

import enum
import os
import sys
from collections.abc import Mapping
from typing import Any

from bronx_gnn.tracking.options import TrackingOptions
from bronx_gnn.tracking.store import client, reporting_failure


class Experiment(enum.Enum):
    ACTIVE = enum.auto()
    """The experiment that the program has chosen in MLflow, or else the default one."""


def tracking_options(
    experiment: str | Experiment | None, run_name: str | None, tags: Mapping[str, Any]
) -> TrackingOptions:
    # A program that has not imported MLflow has no active run, and need not wait for the import.
    active = sys.modules["mlflow"].active_run() if "mlflow" in sys.modules and experiment is not None else None
    if experiment is Experiment.ACTIVE:
        # `mlflow.set_experiment` leaves its choice in the environment.
        number = active.info.experiment_id if active else os.environ.get("MLFLOW_EXPERIMENT_ID")
        with reporting_failure():
            name = client().get_experiment(number).name if number else os.environ.get("MLFLOW_EXPERIMENT_NAME")
    else:
        name = experiment
    pairs = [f"{key}={value}" for key, value in tags.items()]
    options = TrackingOptions.parse(name, run_name, pairs, enabled=experiment is not None)
    return options.model_copy(update={"active_run": active and active.info.run_id})
