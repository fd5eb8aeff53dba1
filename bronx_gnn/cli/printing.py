"""Results, on standard output."""

from collections.abc import Mapping

from bronx_gnn.pipeline.jobs import TrainJob
from bronx_gnn.tracking.options import tracking_uri, without_password


def print_metrics(metrics: Mapping[str, float]) -> None:
    splits = [split for split in ("val", "test") if f"{split}/nll" in metrics]
    if not splits:
        print("The graph has no validation or test nodes, so there are no metrics.")
        return
    names = list(dict.fromkeys(key.partition("/")[2] for key in metrics if key.partition("/")[0] in splits))
    width = max(map(len, names))
    print(" " * width + "".join(f"{split:>9}" for split in splits))
    for name in names:
        values = (metrics.get(f"{split}/{name}") for split in splits)
        print(name.ljust(width) + "".join(" " * 9 if value is None else f"{value:9.4f}" for value in values))


def print_run(metrics: Mapping[str, float], job: TrainJob) -> None:
    print_metrics(metrics)
    print(f"\nThe run and its predictions are in {job.out}")
    if job.tracking.enabled:
        print(f"To see it in MLflow ({without_password(tracking_uri())}): bronx ui")
