"""Talking to the API server. This is the one place that imports the Kubernetes client."""

import codecs
import contextlib
import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import kubernetes
import pydantic
import urllib3
import yaml

from bronx_gnn.errors import BadInput, JobFailed, is_passing
from bronx_gnn.k8s.manifests import CONTAINER, JOB_LABEL, MANAGED, Manifest

_TIMEOUT_SECONDS = 30

_SERVICE_ACCOUNT_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")
_KINDS = {
    "Job": (kubernetes.client.BatchV1Api, "job"),
    "CronJob": (kubernetes.client.BatchV1Api, "cron_job"),
    "ConfigMap": (kubernetes.client.CoreV1Api, "config_map"),
    "Service": (kubernetes.client.CoreV1Api, "service"),
    "NetworkPolicy": (kubernetes.client.NetworkingV1Api, "network_policy"),
    "Pod": (kubernetes.client.CoreV1Api, "pod"),
}


class _Missing(BadInput):
    pass


class Cluster:
    def __init__(self, kubeconfig: str | None, context: str | None, namespace: str | None) -> None:
        configuration = kubernetes.client.Configuration()
        try:
            own_namespace = _configure(configuration, kubeconfig, context)
        except (kubernetes.config.ConfigException, OSError, yaml.YAMLError, TypeError, LookupError) as error:
            raise BadInput(
                f"No cluster is configured: {error}\nCheck --kubeconfig, KUBECONFIG and --context."
            ) from None
        configuration.retries = 2
        self.namespace = namespace or own_namespace
        self._host = configuration.host
        self._client = kubernetes.client.ApiClient(configuration)

    def submit(self, manifests: Sequence[Manifest]) -> None:
        """Create all the objects or none. The Job or CronJob comes last and owns the others, so they go with it."""
        name = manifests[-1]["metadata"]["name"]
        for manifest in reversed(manifests):
            self._call("create", manifest["kind"], body=manifest, dry_run="All", field_validation="Strict")
        created: list[Manifest] = []
        try:
            for manifest in manifests:
                created.append(self._call("create", manifest["kind"], body=manifest))
            *dependents, job = created
            owner = {"apiVersion": "batch/v1", "kind": job["kind"], "name": name, "uid": job["metadata"]["uid"]}
            change = [{"op": "add", "path": "/metadata/ownerReferences", "value": [owner]}]
            for dependent in dependents:
                self._call("patch", dependent["kind"], name=name, body=change)
        except BaseException:
            for made in reversed(created):
                with contextlib.suppress(BadInput, JobFailed):
                    self._delete(made)
            raise

    def job(self, name: str) -> Manifest:
        """Find the Job, or a schedule's latest."""
        job = self._ours("Job", name)
        if job is not None:
            return job
        if self._ours("CronJob", name) is None:
            raise self._no_job(name)
        started = self.all("Job", {JOB_LABEL: name})
        if not started:
            raise BadInput(f'The schedule "{name}" has not started a job yet. See: bronx k8s list')
        return started[-1]

    def all(self, kind: str, labels: dict[str, str] | None = None) -> list[Manifest]:
        """List the objects of a kind that bronx has made, the oldest first."""
        selector = ",".join(f"{name}={value}" for name, value in (MANAGED | (labels or {})).items())
        found = self._call("list", kind, label_selector=selector)["items"]
        return sorted(found, key=lambda each: each["metadata"]["creationTimestamp"])

    def pods(self, job: Manifest) -> list[Manifest]:
        """List a Job's pods, the oldest first."""
        selector = f"batch.kubernetes.io/controller-uid={job['metadata']['uid']}"
        pods = self._call("list", "Pod", label_selector=selector)["items"]
        return sorted(pods, key=lambda pod: pod["metadata"]["creationTimestamp"])

    def log(self, pod: Manifest, *, follow: bool) -> Iterator[str]:
        with self._reporting():
            answer = kubernetes.client.CoreV1Api(self._client).read_namespaced_pod_log(
                pod["metadata"]["name"],
                self.namespace,
                container=CONTAINER,
                follow=follow,
                _preload_content=False,
                _request_timeout=(_TIMEOUT_SECONDS, None if follow else _TIMEOUT_SECONDS),
            )
            yield from codecs.iterdecode(answer.stream(), "utf-8", errors="replace")

    def delete(self, name: str) -> None:
        """Delete a job's objects. Volumes and run folders stay."""
        kinds = ("CronJob", "Job", "ConfigMap", "Service", "NetworkPolicy")
        found = [each for kind in kinds if (each := self._ours(kind, name))]
        if not found:
            raise self._no_job(name)
        for each in found:
            self._delete(each)

    def _no_job(self, name: str) -> BadInput:
        return BadInput(f'The namespace "{self.namespace}" has no job "{name}" that bronx made. Check --namespace.')

    def _ours(self, kind: str, name: str) -> Manifest | None:
        try:
            found = self._call("read", kind, name=name)
        except _Missing:
            return None
        return found if MANAGED.items() <= found["metadata"].get("labels", {}).items() else None

    def _delete(self, found: Manifest) -> None:
        # Without a policy, a Job's pods would be left running.
        options = {"propagationPolicy": "Background", "preconditions": {"uid": found["metadata"]["uid"]}}
        with contextlib.suppress(_Missing):
            self._call("delete", found["kind"], name=found["metadata"]["name"], body=options)

    def _call(self, verb: str, kind: str, **options: Any) -> Manifest:
        """Ask for plain JSON, since the client's own classes fail on fields that a newer server has changed."""
        api, noun = _KINDS[kind]
        with self._reporting():
            method = getattr(api(self._client), f"{verb}_namespaced_{noun}")
            answer = method(
                namespace=self.namespace, _preload_content=False, _request_timeout=_TIMEOUT_SECONDS, **options
            )
            return json.loads(answer.data)

    @contextlib.contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except kubernetes.client.ApiException as error:
            message = error.reason
            with contextlib.suppress(ValueError, TypeError, LookupError):
                message = json.loads(error.body)["message"]
            if error.status == 409:
                raise BadInput(f"Kubernetes refused: {message}. Delete it first, or choose another --name.") from None
            ours = error.status >= 400 and not is_passing(error.status)
            kind = _Missing if error.status == 404 else BadInput if ours else JobFailed
            raise kind(f"Kubernetes refused: {message}") from None
        except pydantic.ValidationError as error:  # Newer clients check a body before they send it.
            first = error.errors()[0]
            raise BadInput(f"{'.'.join(map(str, first['loc'][1:]))}: {first['msg']}. Check --patch.") from None
        except urllib3.exceptions.HTTPError as error:
            raise JobFailed(f"The cluster at {self._host} cannot be reached: {error}") from None


def _configure(configuration: Any, kubeconfig: str | None, context: str | None) -> str:
    """Find the cluster as kubectl does, and give its default namespace."""
    file = kubeconfig or os.environ.get("KUBECONFIG") or str(Path("~/.kube/config").expanduser())
    in_a_pod = "KUBERNETES_SERVICE_HOST" in os.environ
    if in_a_pod and not (kubeconfig or context or os.environ.get("KUBECONFIG") or Path(file).exists()):
        kubernetes.config.load_incluster_config(configuration)
        return _SERVICE_ACCOUNT_NAMESPACE.read_text().strip()
    merged = kubernetes.config.kube_config.KubeConfigMerger(file).config
    if merged is None:
        raise kubernetes.config.ConfigException(f"{file} does not exist.")
    loader = kubernetes.config.kube_config.KubeConfigLoader(merged, context, config_base_path=None)
    loader.load_and_set(configuration)
    return loader.current_context["context"].get("namespace") or "default"
