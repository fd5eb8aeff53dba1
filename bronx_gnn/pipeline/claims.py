"""Claiming the outputs of a job. It replaces no input, and no file that we did not write."""

import contextlib
from collections import Counter

from bronx_gnn.config import resolve
from bronx_gnn.distributed import replacement
from bronx_gnn.distributed.lease import Lease
from bronx_gnn.errors import BadInput
from bronx_gnn.eval import table_files
from bronx_gnn.pipeline.jobs import EXPLANATION_FILES, EvalJob, ExplainJob, PredictJob, ScoringJob, SuggestJob, TrainJob
from bronx_gnn.runs.folder import RunFolder
from bronx_gnn.storage import files
from bronx_gnn.storage.layout import check_spares_inputs, check_writable
from bronx_gnn.storage.location import Location, locate
from bronx_gnn.tracking.artifacts import absolute_run
from bronx_gnn.tracking.options import is_in_mlflow


def claim_folder(folder: Location, leases: contextlib.ExitStack, lease: Lease | None = None) -> None:
    """Hold a folder's lease, and complete any replacement that an earlier job left in it."""
    check_writable(folder)
    leases.enter_context((lease or Lease(folder)).held())
    replacement.finish(folder)


def claim_run_folder(job: TrainJob, lease: Lease, leases: contextlib.ExitStack) -> None:
    claim_folder(job.out, leases, lease)
    if job.overwrite and job.init_from and absolute_run(job.init_from) == str(job.out.resolve()):
        raise BadInput(f"{job.out} is the run to start from, which --overwrite would replace. Choose another --out.")


def claim_outputs(job: ScoringJob, leases: contextlib.ExitStack) -> None:
    if isinstance(job, PredictJob):
        _claim_predictions(job, leases)
    elif isinstance(job, SuggestJob):
        _check_outputs(job, [job.out])
        _claim_file(job.out, leases, overwrite=job.overwrite)
    elif isinstance(job, ExplainJob):
        _check_outputs(job, [job.out / name for name in EXPLANATION_FILES])
        claim_folder(job.out, leases)
        _check_explanation_free(job.out, overwrite=job.overwrite)
    elif isinstance(job, EvalJob) and job.out and job.drift_out:
        _check_outputs(job, [job.drift_out, job.out], job.labels)
        claim_folder(job.out, leases)
        table_files.check_drift_report_free(job.drift_out)
        _check_report_free(job.out, job.drift_out)


def _claim_predictions(job: PredictJob, leases: contextlib.ExitStack) -> None:
    outputs = list(filter(None, [job.out, job.edges_out, job.drift_out]))
    _check_outputs(job, outputs + (files.entries(job.out) if job.out and job.is_folder else []), job.only)
    if job.out and job.is_folder:
        claim_folder(job.out, leases)
        table_files.check_folder_free(job.out, overwrite=job.overwrite)
    for path in filter(None, (None if job.is_folder else job.out, job.edges_out)):
        _claim_file(path, leases, overwrite=job.overwrite)
    if job.drift_out is not None:
        table_files.check_drift_report_free(job.drift_out)


def _check_outputs(job: ScoringJob, outputs: list[Location], other_input: Location | None = None) -> None:
    for output, count in Counter(each.resolve() for each in outputs).items():
        if count > 1:
            raise BadInput(f"Two outputs, such as --out and --edges-out, are both {output}. Give each its own file.")
    inputs = resolve.table_files(job.graph.given) if job.graph else []
    if not is_in_mlflow(job.run):
        run = RunFolder(locate(job.run))
        inputs += [run.predictions, run.own_shards, run.report]
    check_spares_inputs(outputs, inputs + list(filter(None, [job.shards, other_input])))


def _claim_file(path: Location, leases: contextlib.ExitStack, *, overwrite: bool) -> None:
    check_writable(path.parent)
    leases.enter_context(Lease(path.parent, file=path.name).held())
    table_files.check_free(path, overwrite=overwrite)


def _check_explanation_free(folder: Location, *, overwrite: bool) -> None:
    if RunFolder(folder).next.has_run():
        raise BadInput(f"{folder} holds a run that has not finished. Choose another --out.")
    *tables, picture = (folder / name for name in EXPLANATION_FILES)
    for table in tables:
        table_files.check_free(table, overwrite=overwrite)
    if picture.exists() and not any(table.exists() for table in tables):
        raise BadInput(f"{picture} exists, and is not of an explanation. Choose another --out.")


def _check_report_free(out: Location, drift_out: Location) -> None:
    """Refuse a folder with more than a report on drift, which is all that a job that fails can leave."""
    found = {*files.entries(out), *files.entries(drift_out.parent)} - {drift_out}
    if any(not entry.name.startswith(files.WORKING_FILES) for entry in found - {drift_out.parent}):
        raise BadInput(f"{out} is not empty. Choose another --out.")
