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
