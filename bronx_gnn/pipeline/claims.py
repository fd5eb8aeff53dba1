"""Claiming the outputs of a scoring job. It replaces no input, and no file that we did not write."""

import contextlib

from bronx_gnn.config import resolve
from bronx_gnn.distributed import replacement
from bronx_gnn.distributed.lease import Lease
from bronx_gnn.errors import BadInput
from bronx_gnn.eval import table_files
from bronx_gnn.pipeline.jobs import EXPLANATION_FILES, Assessment, EvalJob
from bronx_gnn.runs.folder import RunFolder
from bronx_gnn.storage import files
from bronx_gnn.storage.layout import check_spares_inputs, check_writable
from bronx_gnn.storage.location import Location, locate
from bronx_gnn.tracking.options import is_in_mlflow


def claim_outputs(job: EvalJob, leases: contextlib.ExitStack) -> None:
    tables = [job.out, job.edges_out, job.drift_out]
    if job.explaining is not None:
        tables += [job.explaining.out / name for name in EXPLANATION_FILES]
    outputs = list(filter(None, [*tables, job.assessment.out if job.assessment else None]))
    for output in outputs:
        if [each.resolve() for each in outputs].count(output.resolve()) > 1:
            raise BadInput(f"Two outputs, such as --out and --edges-out, are both {output}. Give each its own file.")
    if job.out and job.is_folder:
        outputs += files.entries(job.out)
    check_spares_inputs(outputs, _inputs_of(job))

    if job.out and job.is_folder:
        _claim_folder(job.out, leases)
        table_files.check_folder_free(job.out, overwrite=job.overwrite)
    for path in filter(None, (None if job.is_folder else job.out, job.edges_out)):
        check_writable(path.parent)
        leases.enter_context(Lease(path.parent, file=path.name).held())
        table_files.check_free(path, overwrite=job.overwrite)
    if job.drift_out is not None:
        table_files.check_drift_report_free(job.drift_out)
    if job.explaining is not None:
        _claim_folder(job.explaining.out, leases)
        _check_explanation_free(job.explaining.out, overwrite=job.overwrite)
    if job.assessment is not None:
        _claim_folder(job.assessment.out, leases)
        _check_assessment_free(job.assessment)


def _inputs_of(job: EvalJob) -> list[Location]:
    inputs = resolve.table_files(job.graph.given) if job.graph else []
    if not is_in_mlflow(job.run):
        run = RunFolder(locate(job.run))
        inputs += [run.predictions, run.own_shards, run.report]
    return inputs + list(filter(None, [job.shards, job.only, job.assessment.labels if job.assessment else None]))


def _claim_folder(folder: Location, leases: contextlib.ExitStack) -> None:
    check_writable(folder)
    leases.enter_context(Lease(folder).held())
    replacement.finish(folder)


def _check_explanation_free(folder: Location, *, overwrite: bool) -> None:
    if RunFolder(folder).next.has_run():
        raise BadInput(f"{folder} holds a run that has not finished. Choose another --out.")
    *tables, picture = (folder / name for name in EXPLANATION_FILES)
    for table in tables:
        table_files.check_free(table, overwrite=overwrite)
    if picture.exists() and not any(table.exists() for table in tables):
        raise BadInput(f"{picture} exists, and is not of an explanation. Choose another --out.")


def _check_assessment_free(job: Assessment) -> None:
    """The report on drift comes first, and is all that a job which fails can leave."""
    found = {*files.entries(job.out), *files.entries(job.drift_out.parent)} - {job.drift_out}
    if any(not entry.name.startswith(files.WORKING_FILES) for entry in found - {job.drift_out.parent}):
        raise BadInput(f"{job.out} is not empty. Choose another --out.")
