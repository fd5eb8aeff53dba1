"""The objects that make up a job: a NetworkPolicy, a headless Service, any settings, and an Indexed Job."""

import posixpath
from typing import Any

from bronx_gnn.errors import BadInput
from bronx_gnn.k8s.request import CONFIG, JOB_NAME, VOLUME, JobRequest

Manifest = dict[str, Any]

CONTAINER = "bronx"
MANAGED = {"app.kubernetes.io/managed-by": "bronx"}
JOB_LABEL = "app.kubernetes.io/instance"
INDEX = "batch.kubernetes.io/job-completion-index"
_PORT = 29500
_NAME_OF_THE_JOB = "batch.kubernetes.io/job-name"
_USER = 10001
_SECONDS_TO_CHECKPOINT = 90
"""torchrun waits this long for its workers after SIGTERM, and Kubernetes a little longer for torchrun."""


def render(request: JobRequest) -> list[Manifest]:
    """Make the objects in the order of their creation, so that no pod ever runs without its policy."""
    labels = {**MANAGED, JOB_LABEL: request.name}

    def make(api: str, kind: str, spec: Manifest | None, **others: Any) -> Manifest:
        metadata = {"name": request.name, "namespace": request.namespace, "labels": labels}
        return merge({}, {"apiVersion": api, "kind": kind, "metadata": metadata, "spec": spec, **others})

    # gloo and NCCL listen on ports of their own choosing, so all are open to the job and none to anyone else.
    own_pods = {"matchLabels": labels}
    policy = {"podSelector": own_pods, "policyTypes": ["Ingress"], "ingress": [{"from": [{"podSelector": own_pods}]}]}
    service = {
        "clusterIP": "None",
        "publishNotReadyAddresses": True,
        "selector": labels,
        "ports": [{"name": "rendezvous", "port": _PORT}],
    }
    job = make("batch/v1", "Job", _job(request, labels))
    patched = merge(job, request.patch or {})
    if _identity(patched) != _identity(job):
        raise BadInput("--patch may not change the Job's kind, name, namespace or its own labels. Use the options.")
    if request.schedule is not None:
        # One at a time, since its Jobs share the Service.
        template = {key: patched[key] for key in ("metadata", "spec")}
        template["metadata"] = merge(template["metadata"], {"name": None, "namespace": None})
        schedule = {"schedule": request.schedule, "concurrencyPolicy": "Forbid", "jobTemplate": template}
        patched = make("batch/v1", "CronJob", schedule)
    objects = [make("networking.k8s.io/v1", "NetworkPolicy", policy), make("v1", "Service", service)]
    if request.config is not None:
        objects.append(make("v1", "ConfigMap", None, data={posixpath.basename(CONFIG): request.config}))
    return [*objects, patched]


def merge(base: Any, patch: Any) -> Any:
    """Mappings merge, and so do lists of named things, by name. Null removes a key, and anything else replaces."""
    if isinstance(patch, dict):
        base = base if isinstance(base, dict) else {}
        merged = base | {key: merge(base.get(key), value) for key, value in patch.items()}
        return {key: value for key, value in merged.items() if value is not None}
    if _is_named(patch):
        by_name = {item["name"]: item for item in base} if _is_named(base) else {}
        return list(merge(by_name, {item["name"]: item for item in patch}).values())
    return patch


def _is_named(items: Any) -> bool:
    if not isinstance(items, list) or not items:
        return False
    return all(isinstance(item, dict) and isinstance(item.get("name"), str) for item in items)


def _identity(job: Manifest) -> list[Any]:
    def at(*path: str) -> Any:
        value: Any = job
        for key in path:
            value = value.get(key) if isinstance(value, dict) else None
        return value

    places = (("metadata", "labels"), ("spec", "template", "metadata", "labels"))
    labels = [at(*place, label) for place in places for label in (*MANAGED, JOB_LABEL)]
    return [at("kind"), at("metadata", "name"), at("metadata", "namespace"), *labels]


def _job(request: JobRequest, labels: dict[str, str]) -> Manifest:
    bad_input = {"containerName": CONTAINER, "operator": "In", "values": [2]}
    return {
        "completionMode": "Indexed",
        "completions": request.machines,
        "parallelism": request.machines,
        # A fault ends every pod. Counted over the whole Job, each of them would double the wait before the restart.
        "backoffLimitPerIndex": request.restarts,
        "maxFailedIndexes": 0,
        "podReplacementPolicy": "Failed",
        # Evictions count too. One for filling the node's disk looks like any other, and would be retried for ever.
        "podFailurePolicy": {"rules": [{"action": "FailJob", "onExitCodes": bad_input}]},
        # The first pod writes the results. Another that restarted after that would wait for its peers for ever.
        "successPolicy": {"rules": [{"succeededIndexes": "0"}]} if request.machines > 1 else None,
        "template": {"metadata": {"labels": labels}, "spec": _pod(request)},
    }


def _pod(request: JobRequest) -> Manifest:
    volumes: dict[str, tuple[str, Manifest]] = {
        "tmp": ("/tmp", {"emptyDir": {}}),
        "shm": ("/dev/shm", {"emptyDir": {"medium": "Memory"}}),
    }
    if request.volume_claim:
        volumes["data"] = (VOLUME, {"persistentVolumeClaim": {"claimName": request.volume_claim}})
    if request.config is not None:
        volumes["settings"] = (posixpath.dirname(CONFIG), {"configMap": {"name": request.name}})
    amounts = {"cpu": request.cpu, "memory": request.memory, "nvidia.com/gpu": request.gpus or None}
    container = {
        "name": CONTAINER,
        "image": request.image,
        "command": ["bronx"],
        "args": [_literal(word) for word in request.arguments()],
        "workingDir": VOLUME if request.volume_claim else "/tmp",
        "env": _environment(request),
        "envFrom": [{"secretRef": {"name": secret}} for secret in request.secrets] or None,
        # With limits, since the workers share out the cores and check the memory that those allow.
        "resources": {"requests": amounts, "limits": amounts} if any(amounts.values()) else None,
        "volumeMounts": [{"name": name, "mountPath": path} for name, (path, _) in volumes.items()],
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "securityContext": {
            "allowPrivilegeEscalation": False,
            "readOnlyRootFilesystem": True,
            "capabilities": {"drop": ["ALL"]},
        },
    }
    return {
        "restartPolicy": "Never",
        "subdomain": request.name,
        "serviceAccountName": request.service_account,
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
        "terminationGracePeriodSeconds": _SECONDS_TO_CHECKPOINT + 30,
        "nodeSelector": request.node_selector or None,
        "tolerations": list(request.tolerations) or None,
        "securityContext": {
            "runAsNonRoot": True,
            "runAsUser": _USER,
            "runAsGroup": _USER,
            "fsGroup": _USER,
            "fsGroupChangePolicy": "OnRootMismatch",
            "seccompProfile": {"type": "RuntimeDefault"},
        },
        "containers": [container],
        "volumes": [{"name": name, **source} for name, (_, source) in volumes.items()],
    }


def _environment(request: JobRequest) -> list[Manifest]:
    # torch asks for the user's name, and the image may have none for this number.
    values = {"HOME": "/tmp", "USER": "bronx", "PET_SHUTDOWN_TIMEOUT": str(_SECONDS_TO_CHECKPOINT)}
    if request.volume_claim:  # So that a pod which restarts goes on with its download.
        values["BRONX_DATA"] = f"{VOLUME}/bronx-data"
    if request.tracking_uri:
        values["MLFLOW_TRACKING_URI"] = request.tracking_uri
    rank = []
    if request.machines > 1:
        # A static rendezvous, and no restarts by torchrun: Kubernetes replaces every pod, and they resume.
        values |= {
            "PET_NNODES": str(request.machines),
            "PET_MASTER_ADDR": f"{JOB_NAME if request.schedule else request.name}-0.{request.name}",
            "PET_MASTER_PORT": str(_PORT),
        }
        rank = [{"name": "PET_NODE_RANK", "valueFrom": {"fieldRef": {"fieldPath": f"metadata.annotations['{INDEX}']"}}}]
    # First, since a value can name only the variables before it.
    of_job = {"name": "JOB_NAME", "valueFrom": {"fieldRef": {"fieldPath": f"metadata.labels['{_NAME_OF_THE_JOB}']"}}}
    plain = ({"name": name, "value": _literal(value)} for name, value in values.items())
    return [*([of_job] if request.schedule else []), *plain, *rank]


def _literal(text: str) -> str:
    """Escape `$(NAME)`, in whose place Kubernetes would put a variable's value, a secret's perhaps."""
    return text.replace("$", "$$").replace(JOB_NAME, "$(JOB_NAME)")
