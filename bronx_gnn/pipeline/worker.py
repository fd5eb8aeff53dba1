"""Each worker's main."""

import json
import os
import signal
import sys
import traceback
from pathlib import Path

from pydantic import TypeAdapter

from bronx_gnn import storage, world
from bronx_gnn.errors import BadInput, JobFailed
from bronx_gnn.pipeline import machine
from bronx_gnn.pipeline.evaluation import run_evaluation
from bronx_gnn.pipeline.jobs import Job, Metrics, TrainJob
from bronx_gnn.pipeline.training import run_training


def work(job: Job) -> Metrics:
    machine.use_threads(job.resources.threads, world.local_workers())
    machine.keep_freed_memory()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the MLflow run is closed.
    with world.join(job.resources.device) as joined:
        return run_training(job, joined) if isinstance(job, TrainJob) else run_evaluation(job, joined)


def main(mailbox: Path) -> int:
    """The other end of `launch`."""
    rank = os.environ["RANK"]
    try:
        metrics = work(TypeAdapter(Job).validate_json((mailbox / "job.json").read_bytes()))
    except KeyboardInterrupt:
        return 130
    except BadInput as error:
        storage.write_text(mailbox / f"bad-input-{rank}", str(error))
        return 2
    except JobFailed as error:
        storage.write_text(mailbox / f"failed-{rank}", str(error))
        return 1
    except Exception:
        storage.write_text(mailbox / f"crash-{rank}", traceback.format_exc())
        return 1
    if rank == "0":
        storage.write_text(mailbox / "metrics.json", json.dumps(metrics))
    return 0


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
