"""What the workers of `bronx eval` and `bronx predict` do."""

from bronx_gnn.errors import BadInput
from bronx_gnn.pipeline import outputs
from bronx_gnn.pipeline.evaluation import Evaluation
from bronx_gnn.pipeline.jobs import EvalJob, Metrics
from bronx_gnn.storage import tables
from bronx_gnn.world import World


def run_prediction(job: EvalJob, world: World) -> Metrics:
    world.agree({"--out": job.out is None, "--edges-out": job.edges_out is None})
    world.on_leader(lambda: _check_outputs(job))
    evaluation = Evaluation.of_run(job, world)
    if job.edges_out is not None:
        outputs.write_edges(job.edges_out, evaluation)
    if job.out is not None:
        outputs.write_predictions(job.out, evaluation)
    return evaluation.metrics()


def _check_outputs(job: EvalJob) -> None:
    for path in filter(None, (job.out, job.edges_out)):
        tables.check_free(path, overwrite=job.overwrite)
    if job.out and job.edges_out and job.out.resolve() == job.edges_out.resolve():
        raise BadInput(f"--out and --edges-out are both {job.out}. Give each a file of its own.")
