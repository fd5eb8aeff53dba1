"""What the workers of `bronx predict` and `suggest` do."""

import contextlib

from bronx_gnn import console
from bronx_gnn.analysis.suggestions import suggest
from bronx_gnn.distributed.world import World
from bronx_gnn.eval import outputs, table_files
from bronx_gnn.pipeline.jobs import Metrics, PredictJob, SuggestJob
from bronx_gnn.pipeline.scorer import Scorer, scoring
from bronx_gnn.storage.location import Location
from bronx_gnn.tracking.artifacts import open_run


def run_prediction(job: PredictJob, world: World) -> Metrics:
    if job.top is not None:
        _write_partners(job, job.top, world)
        return {}
    with scoring(job, world) as scorer:
        if job.only is None:
            write_predictions(job, scorer)
        else:
            _predict_only(job.only, job, scorer)
    return {}


def write_predictions(job: PredictJob, scorer: Scorer) -> None:
    evaluation = scorer.evaluate(job.drift_out, with_embeddings=job.embeddings)
    # The files appear once both are written, and the predictions last, so a job that fails can be run again.
    with contextlib.ExitStack() as stack:
        if job.out is not None and not job.is_folder:
            outputs.write_predictions(stack.enter_context(outputs.leaders_writer(job.out, evaluation)), evaluation)
        if job.edges_out is not None:
            outputs.write_edges(stack.enter_context(outputs.leaders_writer(job.edges_out, evaluation)), evaluation)
        if job.out is not None and job.is_folder:
            outputs.write_own_predictions(job.out, evaluation)


def _predict_only(file: Location, job: PredictJob, scorer: Scorer) -> None:
    from bronx_gnn.database.id_files import read_wanted  # Late, since scoring all nodes reads no table.

    assert job.out is not None
    is_node = scorer.known.lookup.has
    wanted = read_wanted(file, scorer.decoder.schema, is_node)
    wanted.require(is_node(wanted.values), "is not a node that gets a prediction. Correct it, or remove it.")
    with table_files.table_writer(job.out) as write:
        write(scorer.predict_only(wanted.values, job.drift_out, with_embeddings=job.embeddings))


def _write_partners(job: PredictJob, count: int, world: World) -> None:
    from bronx_gnn.database.id_files import read_wanted  # Late, as above.
    from bronx_gnn.pipeline.links import scoring_links

    assert job.out is not None
    with scoring_links(open_run(job.run), job, world) as scorer, table_files.table_writer(job.out) as write:
        only = job.only and read_wanted(job.only, scorer.predictor.schema, scorer.lookup()[0].has).values
        for table in scorer.top(count, only):
            write(table)


def run_suggestion(job: SuggestJob, world: World) -> Metrics:
    with scoring(job, world) as scorer:
        write_suggestions(job, scorer)
    return {}


def write_suggestions(job: SuggestJob, scorer: Scorer) -> None:
    evaluation = scorer.evaluate()
    table = suggest(evaluation, job.count)
    if len(table) < job.count and evaluation.world.leads:
        console.warn(f"the graph has only {console.count(len(table), 'unlabelled node')}.")
    with outputs.leaders_writer(job.out, evaluation) as write:
        write(table)
