"""Opening a trained run, whose files may have to be fetched back from MLflow."""

import re
import tempfile
from pathlib import Path

from bronx_gnn.errors import BadInput
from bronx_gnn.runs.folder import MODEL_FILES, RunFolder
from bronx_gnn.runs.trained import Trained
from bronx_gnn.storage.location import locate
from bronx_gnn.tracking.model import DATA
from bronx_gnn.tracking.options import MODEL_URI, RUN_URI, is_in_mlflow
from bronx_gnn.tracking.store import client, mlflow, registry_uri, reporting_failure, run_with_key, store_uri


def open_run(run: str) -> Trained:
    """Open a folder, `runs:/<id>`, `models:/NAME@ALIAS` or `models:/NAME/VERSION`. None of a model's code runs."""
    if not is_in_mlflow(run):
        return Trained.read(RunFolder.for_reading(locate(run)))
    with tempfile.TemporaryDirectory(prefix="bronx-") as copy:
        if run.startswith(MODEL_URI):
            return Trained.read(RunFolder(_download_model(run, Path(copy))))
        original = _download_run(run, Path(copy))
        return Trained.read(RunFolder(Path(copy)), RunFolder(locate(original)))


def absolute_run(run: str) -> str:
    return run if is_in_mlflow(run) else str(locate(run).resolve())


def _download_model(uri: str, folder: Path) -> Path:
    with reporting_failure():
        client()
        stores = {"tracking_uri": store_uri(), "registry_uri": registry_uri()}
        model = Path(mlflow().artifacts.download_artifacts(uri, dst_path=str(folder), **stores))
    if not RunFolder(model / "data" / DATA).has_run():
        raise BadInput(f"{uri} is not a model that bronx has logged. Check the name.")
    return model / "data" / DATA


def _download_run(uri: str, folder: Path) -> str:
    """Fill `folder` from `runs:/<id>`, and give the place of the run's own folder. The id may be a `run_id` of ours."""
    found = re.fullmatch(rf"{RUN_URI}/?([\w-]+)(/|/model/?)?", uri)
    if not found:
        raise BadInput(f'"{uri}" should be {RUN_URI} and then the id of an MLflow run.')
    with reporting_failure():
        try:
            run = client().get_run(found[1])
        except mlflow().MlflowException:
            run = run_with_key(found[1], [each.experiment_id for each in client().search_experiments()])
            if run is None:
                raise
        names = {file.path for file in client().list_artifacts(run.info.run_id)}
        if not {"run.json", "checkpoints"} <= names:
            raise BadInput(f"MLflow has no weights for {uri}. Wait for the run to end, or send it with `bronx sync`.")
        for name in names & {file.partition("/")[0] for file in MODEL_FILES}:
            client().download_artifacts(run.info.run_id, name, str(folder))
    return run.data.tags.get("run_folder", "")
