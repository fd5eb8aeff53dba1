"""Fetching a run's files back from MLflow."""

import re
from pathlib import Path

from bronx_gnn.errors import BadInput
from bronx_gnn.tracking.store import client, reporting_failure

RUN_URI = "runs:/"


def download_run(uri: str, folder: Path) -> str:
    """Fill `folder` from `runs:/<id>`, and give the place of the run's own folder."""
    if not (found := re.fullmatch(rf"{RUN_URI}/?([\w-]+)/?", uri)):
        raise BadInput(f'"{uri}" should be {RUN_URI} and then the id of an MLflow run.')
    with reporting_failure():
        tags = client().get_run(found[1]).data.tags
        names = {file.path for file in client().list_artifacts(found[1])}
        if not {"run.json", "checkpoints"} <= names:
            raise BadInput(f"MLflow has no weights for {uri}. Wait for the run to end, or send it with `bronx sync`.")
        for name in names & {"run.json", "config.yaml", "calibration.json", "metrics.json", "checkpoints"}:
            client().download_artifacts(found[1], name, str(folder))
    return tags.get("run_folder", "")
