"""This process's place in a job, from the variables that torchrun or Kubernetes has set. It needs no torch."""

import os


def under_torchrun() -> bool:
    return "LOCAL_RANK" in os.environ and "WORLD_SIZE" in os.environ


def one_of_many() -> bool:
    """Whether the same command is running elsewhere as part of this job."""
    if under_torchrun():
        return os.environ["WORLD_SIZE"] != "1"
    return os.environ.get("PET_NNODES", "1") not in ("1", "1:1")


def on_many_machines() -> bool:
    return one_of_many() and not (under_torchrun() and int(os.environ["WORLD_SIZE"]) == local_workers())


def leads() -> bool:
    """Whether this process is the one that speaks for the job."""
    return os.environ.get("RANK" if under_torchrun() else "PET_NODE_RANK", "0") == "0"


def local_workers() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))
