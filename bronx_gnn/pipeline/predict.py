"""What the workers of `bronx eval`, `predict`, `explain` and `suggest` do."""

import contextlib

import pyarrow as pa

from bronx_gnn import console
from bronx_gnn.analysis.suggestions import suggest
from bronx_gnn.config import dotted
from bronx_gnn.distributed.world import World
from bronx_gnn.eval import outputs, table_files
from bronx_gnn.eval.evaluation import Evaluation
from bronx_gnn.partition.read.decode import Decoder
from bronx_gnn.pipeline.claims import claim_outputs
from bronx_gnn.pipeline.jobs import EvalJob, Metrics
from bronx_gnn.pipeline.plan import sizing
from bronx_gnn.pipeline.scorer import Scorer
from bronx_gnn.tracking.artifacts import open_run


def run_prediction(job: EvalJob, world: World) -> Metrics:
    """Only `eval`, which writes no table, gives metrics."""
    outs = {"--out": job.out, "--edges-out": job.edges_out, "--labels": job.assessment}
    world.agree(
        {
            "--embeddings": job.embeddings,
            "--count": job.suggestions,
            **{flag: value is None for flag, value in outs.items()},
        }
    )
    with contextlib.ExitStack() as stack:
        world.on_leader(lambda: claim_outputs(job, stack))
        stack.enter_context(sizing.advising_on_memory(sizing.SMALLER_EVALUATION))
        trained = world.from_leader(lambda: open_run(job.run))
        scorer = Scorer(trained, dotted.changed(trained.settings, job.changes), world, job.resources, job.allow_import)
        decoder = scorer.decoder(stack.enter_context(scorer.shards_of(job.graph, {})) if job.graph else job.shards)
        if job.only is not None:
            _predict_few(job, scorer, decoder)
            return {}
        if job.explaining is not None:
            from bronx_gnn.pipeline.explain import explain

            print(explain(job.explaining, scorer, decoder))
            return {}
        if job.assessment is not None:
            from bronx_gnn.pipeline.assessment import assess  # Late, so that `predict` need not import the report.

            return assess(job.assessment, scorer, decoder)
        gives_metrics = not (job.out or job.edges_out)
        if gives_metrics:
            scorer.check_metrics_are_held_out(decoder)
        evaluation = write_outputs(job, scorer, decoder)
        world.gather(None)  # Before the shards of any tables go.
        return evaluation.metrics() if gives_metrics else {}


def write_outputs(job: EvalJob, scorer: Scorer, decoder: Decoder) -> Evaluation:
    with sizing.advising_on_memory(sizing.SMALLER_EVALUATION), contextlib.ExitStack() as stack:
        evaluation = scorer.evaluate(decoder, with_embeddings=job.embeddings)
        scorer.check_drift(decoder, evaluation, job.drift_out)
        # The files appear once both are written, and the predictions last, so a job that fails can be run again.
        if job.out is not None and not job.is_folder:
            write = stack.enter_context(outputs.leaders_writer(job.out, evaluation))
            if job.suggestions:
                write(_suggested(evaluation, job.suggestions))
            else:
                outputs.write_predictions(write, evaluation)
        if job.edges_out is not None:
            outputs.write_edges(stack.enter_context(outputs.leaders_writer(job.edges_out, evaluation)), evaluation)
        if job.out is not None and job.is_folder:
            outputs.write_own_predictions(job.out, evaluation)
    return evaluation


def _suggested(evaluation: Evaluation, count: int) -> pa.Table:
    table = suggest(evaluation, count)
    if len(table) < count and evaluation.world.leads:
        console.warn(f"the graph has only {console.count(len(table), 'unlabelled node')}.")
    return table


def _predict_few(job: EvalJob, scorer: Scorer, decoder: Decoder) -> None:
    from bronx_gnn.datasets.id_files import read_wanted  # Late, since scoring all nodes reads no table.
    from bronx_gnn.pipeline.few import FewScorer

    assert job.only is not None
    assert job.out is not None
    few = FewScorer(scorer, decoder)
    is_node = few.nodes.known.has
    wanted = read_wanted(job.only, decoder.schema, is_node)
    wanted.require(is_node(wanted.values), "is not a node that gets a prediction. Correct it, or remove it.")
    with table_files.table_writer(job.out) as write:
        write(few.predict(scorer, wanted.values, job.drift_out, with_embeddings=job.embeddings))
