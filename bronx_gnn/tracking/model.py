"""A finished run as an MLflow model: a pyfunc that holds the run's own files and names a module to load them."""

import base64
import hashlib
import re
import tempfile
import zipfile
from importlib import metadata
from pathlib import Path
from typing import Any

from bronx_gnn.runs.folder import MODEL_FILES, RunFolder
from bronx_gnn.storage import files
from bronx_gnn.tracking.example import OPTIONAL, example_request, prediction_types
from bronx_gnn.tracking.store import client, mlflow
from bronx_gnn.version import __version__

NAME = "model"
DATA = "run"
LOADER = "bronx_gnn.mlflow_model"
"""Stored models name it, so it stays for good."""
_DIGEST_TAG = "bronx.digest"
_PACKAGING = b"with a wheel"
"""It is in the digest, so that `bronx sync` logs a model again if it was packed in another way."""
_PINNED = ("torch", "numba", "numpy", "pandas", "pyarrow", "pyro-ppl", "mlflow")
_WHEEL = f"wheels/bronx_gnn-{__version__}-py3-none-any.whl"
"""The running bronx-gnn, which no index has. The path is relative to the model, where MLflow installs it from."""
_PACKAGE = Path(__file__).parents[1]
_INFO = f"bronx_gnn-{__version__}.dist-info"


def log_model(folder: RunFolder, run_id: str) -> None:
    """Log the model, unless the MLflow run has this very one. A resumed run gets another beside its first."""
    contents = {name: (folder.path / name).read_bytes() for name in MODEL_FILES if (folder.path / name).exists()}
    digest = hashlib.sha256(b"".join([_PACKAGING, *contents.values()])).hexdigest()
    run = client().get_run(run_id)
    outputs = run.outputs.model_outputs if run.outputs else []
    _delete_unfinished(run, {each.model_id for each in outputs})
    if any(client().get_logged_model(each.model_id).tags.get(_DIGEST_TAG) == digest for each in outputs):
        return
    entities = mlflow().entities
    tags = {_DIGEST_TAG: digest} | {name: value for name, value in run.data.tags.items() if name == "mlflow.user"}
    shape = {key: value for key, value in run.data.params.items() if key.startswith(("model.", "diffusion."))}
    with tempfile.TemporaryDirectory(prefix="bronx-") as scratch:
        for name, content in contents.items():
            files.write(Path(scratch, DATA, name), content)
        copy = RunFolder(Path(scratch, DATA))
        copy.write_info(folder.info_standing_alone())
        model = client().create_logged_model(run.info.experiment_id, NAME, run_id, tags, shape)
        _save(copy, Path(scratch, NAME), mlflow().models.Model(run_id=run_id, model_id=model.model_id))
        client().log_model_artifacts(model.model_id, str(Path(scratch, NAME)))
    client().finalize_logged_model(model.model_id, "READY")
    final = [point for point in folder.history().points if point[0] in folder.metrics()]
    last = max((step for _, step, _, _ in final), default=0)
    dataset = run.inputs.dataset_inputs[0].dataset
    of_dataset = {"dataset_name": dataset.name, "dataset_digest": dataset.digest}
    metrics = [
        entities.Metric(name, value, time, step, model_id=model.model_id, **of_dataset)
        for name, step, value, time in final
        if step == last and value == run.data.metrics.get(name)
    ]
    client().log_batch(run_id, metrics=metrics)
    # Last, as the mark that it is whole. Of several, `runs:/<id>/model` takes the one at the highest step.
    step = max([last, *(each.step + 1 for each in outputs)])
    client().log_outputs(run_id, [entities.LoggedModelOutput(model.model_id, step)])


def _delete_unfinished(run: Any, finished: set[str]) -> None:
    """Delete the run's models whose upload was cut short. `register_model` fails on one that is not an output."""
    unfinished = []
    token = None
    while True:
        page = client().search_logged_models([run.info.experiment_id], f"name = '{NAME}'", page_token=token)
        ours = (each for each in page if each.source_run_id == run.info.run_id and _DIGEST_TAG in each.tags)
        unfinished += [each.model_id for each in ours if each.model_id not in finished]
        token = page.token
        if not token:
            break
    for model_id in unfinished:
        client().delete_logged_model(model_id)


def _save(run: RunFolder, target: Path, description: Any) -> None:
    types = mlflow().types
    schema = run.info().graph_schema
    settings = run.settings()
    request = example_request(schema, settings)
    # The rows may be anything as far as MLflow goes, so that the reader of tables can say what is wrong with them.
    # It takes a request for one record only if some column is an array, as `only` is.
    anything = types.schema.AnyType()
    only = types.ColSpec(types.schema.Array(anything), "only", required=False)
    tables = [types.ColSpec(anything, name) for name in request if name not in OPTIONAL]
    inputs = types.Schema([*tables, only, *(types.ColSpec(anything, name, required=False) for name in OPTIONAL)])
    outputs = [
        types.ColSpec(types.schema.Array(types.DataType[kind]) if is_list else kind, name)
        for name, (kind, is_list) in prediction_types(schema, settings).items()
    ]
    versions = (re.sub(r"\+.*", "", f"{package}=={metadata.version(package)}") for package in _PINNED)
    mlflow().pyfunc.save_model(
        str(target),
        loader_module=LOADER,
        data_path=str(run.path),
        mlflow_model=description,
        signature=mlflow().models.ModelSignature(inputs, types.Schema(outputs)),
        input_example=request,
        pip_requirements=[_WHEEL, *versions],
    )
    _write_wheel(target / _WHEEL)


def _write_wheel(target: Path) -> None:
    """Pack the installed files again. A build would need the source tree, and a build backend from the network."""
    installed = metadata.distribution("bronx-gnn")
    sources = (file for file in sorted(_PACKAGE.rglob("*")) if file.suffix in (".py", ".yaml", ".typed"))
    contents = {file.relative_to(_PACKAGE.parent).as_posix(): file.read_bytes() for file in sources}
    description = re.sub(r"(?m)^Version: .*", f"Version: {__version__}", installed.read_text("METADATA") or "", count=1)
    contents[f"{_INFO}/METADATA"] = description.encode()
    contents[f"{_INFO}/WHEEL"] = b"Wheel-Version: 1.0\nGenerator: bronx-gnn\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
    for file in installed.files or ():
        if file.name in ("entry_points.txt", "LICENSE"):
            contents[f"{_INFO}/{Path(*file.parts[1:]).as_posix()}"] = file.read_binary()
    record = [f"{name},sha256={_digest(content)},{len(content)}\n" for name, content in contents.items()]
    contents[f"{_INFO}/RECORD"] = "".join([*record, f"{_INFO}/RECORD,,\n"]).encode()
    target.parent.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(target, "w", zipfile.ZIP_DEFLATED) as wheel:
        for name, content in contents.items():
            wheel.writestr(name, content)


def _digest(content: bytes) -> str:
    return base64.urlsafe_b64encode(hashlib.sha256(content).digest()).rstrip(b"=").decode()
