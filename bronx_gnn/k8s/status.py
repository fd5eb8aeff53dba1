"""How a job is doing, from its Job and pods."""

from collections.abc import Sequence
from typing import Any

from bronx_gnn.k8s.manifests import CONTAINER, INDEX, Manifest

_STATES = {
    "Complete": "succeeded",
    "SuccessCriteriaMet": "succeeded",
    "Failed": "failed",
    "FailureTarget": "failed",
    "Suspended": "suspended",
}


def summarise(job: Manifest, pods: Sequence[Manifest]) -> dict[str, Any]:
    conditions = [each for each in job["status"].get("conditions", []) if each["status"] == "True"]
    last = next((each for each in reversed(conditions) if each["type"] in _STATES), None)
    of_pods = [_pod(pod) for pod in pods]
    under_way = "running" if any(pod["phase"] == "Running" for pod in of_pods) else "pending"
    return {
        "name": job["metadata"]["name"],
        "state": _STATES[last["type"]] if last else under_way,
        "reason": last.get("message", "") if last else "",
        "machines": job["spec"]["completions"],
        "failed_pods": job["status"].get("failed", 0),
        "pods": sorted(of_pods, key=lambda pod: pod["machine"]),
    }


def describe(summary: dict[str, Any]) -> str:
    lines = [f"{summary['name']}: {summary['state']}" + (f" ({summary['reason']})" if summary["reason"] else "")]
    for pod in summary["pods"]:
        ending = "" if pod["exit_code"] is None else f", exit code {pod['exit_code']}"
        lines.append(f"  machine {pod['machine']}  {pod['name']}  {pod['phase']}{ending}  {pod['detail']}".rstrip())
    return "\n".join(lines)


def exit_code(summary: dict[str, Any]) -> int | None:
    """The exit code of a job that has ended: 2 if a pod met bad input, and 1 for any other failure."""
    if summary["state"] != "failed":
        return 0 if summary["state"] == "succeeded" else None
    return 2 if any(pod["exit_code"] == 2 for pod in summary["pods"]) else 1


def overview(jobs: Sequence[Manifest], schedules: Sequence[Manifest]) -> list[dict[str, str]]:
    """Give a row for each Job and schedule. It goes by the Jobs' own counts, and asks for no pod."""
    rows = [(each, f"scheduled {each['spec']['schedule']}") for each in schedules]
    for job in jobs:
        state = summarise(job, [])["state"]
        rows.append((job, "running" if state == "pending" and job["status"].get("ready") else state))
    return [
        {"name": each["metadata"]["name"], "created": each["metadata"]["creationTimestamp"], "state": state}
        for each, state in rows
    ]


def machine_of(pod: Manifest) -> int:
    return int(pod["metadata"].get("annotations", {}).get(INDEX, 0))


def _pod(pod: Manifest) -> dict[str, Any]:
    status = pod.get("status", {})
    state: Manifest = next(
        (each["state"] for each in status.get("containerStatuses", []) if each["name"] == CONTAINER), {}
    )
    unmet: Manifest = next((each for each in status.get("conditions", []) if each["status"] == "False"), {})
    news = state.get("terminated") or state.get("waiting") or unmet
    # A failed container's message is the end of its log.
    lines = news.get("message", "").strip().splitlines()
    detail = next((line for line in reversed(lines) if line.startswith("Error:")), "".join(lines[-1:]))
    return {
        "name": pod["metadata"]["name"],
        "machine": machine_of(pod),
        "phase": status.get("phase", "Pending"),
        "exit_code": state.get("terminated", {}).get("exitCode"),
        "detail": news["reason"] if news.get("reason") == "OOMKilled" else detail or news.get("reason", ""),
    }
