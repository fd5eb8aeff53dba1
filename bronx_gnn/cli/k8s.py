"""`bronx k8s`."""

import json
import time
from typing import TYPE_CHECKING, Annotated

import yaml
from typer import Argument, Context, Exit, Option, Typer

from bronx_gnn import console
from bronx_gnn.cli import options as o
from bronx_gnn.config.yaml_file import read_yaml
from bronx_gnn.errors import BadInput
from bronx_gnn.k8s import manifests
from bronx_gnn.k8s import status as of_job
from bronx_gnn.k8s.request import JobRequest, check_name, parse_selectors, parse_toleration
from bronx_gnn.storage.location import locate

if TYPE_CHECKING:
    from bronx_gnn.k8s.cluster import Cluster

app = Typer(no_args_is_help=True, help="Run any bronx command as a Kubernetes Job.")

_SECONDS_BETWEEN_LOOKS = 2.0
_CLUSTER = "Cluster"
_EACH = "For each machine"
Name = Annotated[str, Argument(metavar="JOB")]
Kubeconfig = Annotated[str | None, Option(metavar="FILE", show_default="as kubectl", rich_help_panel=_CLUSTER)]
KubeContext = Annotated[str | None, Option(metavar="NAME", show_default="the current one", rich_help_panel=_CLUSTER)]
Namespace = Annotated[
    str | None, Option("--namespace", "-n", metavar="NAME", show_default="the context's", rich_help_panel=_CLUSTER)
]


@app.command("submit", help="Create the Job, its Service and its NetworkPolicy.")
@app.command("render", help="Print what submit would create. It needs no cluster.")
def render_or_submit(
    invocation: Context,
    name: Annotated[str, Option(metavar="JOB", help="Names the Job, its Service and its NetworkPolicy.")],
    image: Annotated[str, Option("--image", metavar="IMAGE", help="One built from k8s/Dockerfile.")],
    command: Annotated[list[str] | None, Argument(metavar="-- COMMAND...", help="What follows `bronx`.")] = None,
    machines: Annotated[int, Option(min=1, max=100_000, metavar="M", help="Pods that work together.")] = 1,
    gpus: Annotated[int, Option(min=0, metavar="G", rich_help_panel=_EACH)] = 0,
    workers: Annotated[
        int | None, Option(min=1, metavar="N", show_default="one for each GPU, or one", rich_help_panel=_EACH)
    ] = None,
    cpu: Annotated[str | None, Option(metavar="QUANTITY", help="Such as 8.", rich_help_panel=_EACH)] = None,
    memory: Annotated[str | None, Option(metavar="QUANTITY", help="Such as 32Gi.", rich_help_panel=_EACH)] = None,
    volume_claim: Annotated[str | None, Option(metavar="NAME", help="Mounted at /data, the working folder.")] = None,
    secret: Annotated[list[str] | None, Option(metavar="NAME", help="Its keys become variables. Repeatable.")] = None,
    service_account: Annotated[str | None, Option(metavar="NAME")] = None,
    node_selector: Annotated[list[str] | None, Option(metavar="LABEL=VALUE", help="Repeatable.")] = None,
    toleration: Annotated[list[str] | None, Option(metavar="KEY[=VALUE][:EFFECT]", help="Repeatable.")] = None,
    tracking_uri: Annotated[str | None, Option(metavar="URI", help="MLflow, as the pods reach it.")] = None,
    restarts: Annotated[int, Option(min=0, max=10_000, metavar="R", help="The faults to survive.")] = 10,
    patch: Annotated[str | None, Option(metavar="FILE.yaml", help="Merged into the Job.")] = None,
    schedule: Annotated[
        str | None, Option(metavar="CRON", help='Such as "0 3 * * 1". Each Job gets a folder of its own under --out.')
    ] = None,
    wait: Annotated[bool, Option("--wait", help="Wait for the job, and end with its exit code.")] = False,
    kubeconfig: Kubeconfig = None,
    context: KubeContext = None,
    namespace: Namespace = None,
) -> None:
    if wait and schedule:
        raise BadInput("A schedule never ends. Leave out --wait.")
    request = JobRequest(
        name=name,
        image=image,
        command=command or (),
        namespace=namespace,
        machines=machines,
        gpus=gpus,
        workers=workers,
        cpu=cpu,
        memory=memory,
        volume_claim=volume_claim,
        secrets=secret or (),
        service_account=service_account,
        node_selector=parse_selectors(node_selector or ()),
        tolerations=[parse_toleration(text) for text in toleration or ()],
        tracking_uri=tracking_uri,
        restarts=restarts,
        patch=read_yaml(locate(patch)) if patch else None,
        schedule=schedule,
    )
    commands = getattr(invocation.find_root().command, "commands", {})
    request.check(sorted(set(commands) - {"k8s", "ui"}))
    # As the pod will parse it, so that an unknown flag is refused here.
    verb, *words = request.arguments()
    request = request.with_files(commands[verb].make_context(f"bronx {verb}", words).params)
    rendered = manifests.render(request)
    for warning in request.warnings():
        console.warn(warning)
    if invocation.info_name == "render":
        print(yaml.safe_dump_all(json.loads(json.dumps(rendered, default=str)), sort_keys=False), end="")
        return
    cluster = _connect(name, kubeconfig, context, namespace)
    cluster.submit(rendered)
    what, how = ("schedule", "list") if schedule else ("job", f"status {name}")
    print(f"Created the {what} {name} in the namespace {cluster.namespace}. To see how it does: bronx k8s {how}")
    if wait:
        raise Exit(_wait_for(cluster, name))


def _wait_for(cluster: "Cluster", name: str) -> int:
    """Wait for a job to end, and give its exit code. Ctrl-C ends the waiting and leaves the job."""
    said = None
    while True:
        job = cluster.job(name)
        summary = of_job.summarise(job, cluster.pods(job))
        code = of_job.exit_code(summary)
        if of_job.describe(summary) != said:
            said = of_job.describe(summary)
            console.say(said)
        if code is not None:
            return code
        time.sleep(_SECONDS_BETWEEN_LOOKS)


@app.command("list")
def list_jobs(
    as_json: o.Json = False, kubeconfig: Kubeconfig = None, context: KubeContext = None, namespace: Namespace = None
) -> None:
    """List the jobs and schedules that bronx has made in a namespace."""
    cluster = _connect(None, kubeconfig, context, namespace)
    rows = of_job.overview(cluster.all("Job"), cluster.all("CronJob"))
    width = max((len(row["name"]) for row in rows), default=0)
    lines = [f"{row['name']:{width}}  {row['created']}  {row['state']}" for row in rows]
    print(json.dumps(rows, indent=1) if as_json else "\n".join(lines) or f"The namespace {cluster.namespace} has none.")


@app.command()
def status(
    name: Name,
    as_json: o.Json = False,
    kubeconfig: Kubeconfig = None,
    context: KubeContext = None,
    namespace: Namespace = None,
) -> None:
    """Say whether a job is pending, running, succeeded or failed, and why."""
    cluster = _connect(name, kubeconfig, context, namespace)
    job = cluster.job(name)
    summary = of_job.summarise(job, cluster.pods(job))
    print(json.dumps(summary, indent=1) if as_json else of_job.describe(summary))


@app.command()
def logs(
    name: Name,
    machine: Annotated[int, Option(min=0, metavar="I", help="Machine 0 shows the progress and the results.")] = 0,
    follow: Annotated[bool, Option("--follow", "-f", help="Keep printing until the pod ends.")] = False,
    kubeconfig: Kubeconfig = None,
    context: KubeContext = None,
    namespace: Namespace = None,
) -> None:
    """Print the log of a machine's latest pod."""
    cluster = _connect(name, kubeconfig, context, namespace)
    pods = [pod for pod in cluster.pods(cluster.job(name)) if of_job.machine_of(pod) == machine]
    if not pods:
        raise BadInput(f"{name} has no pod for machine {machine}. See: bronx k8s status {name}")
    for text in cluster.log(pods[-1], follow=follow):
        print(text, end="", flush=True)


@app.command()
def delete(name: Name, kubeconfig: Kubeconfig = None, context: KubeContext = None, namespace: Namespace = None) -> None:
    """Stop a job and remove its objects. Its pods write a checkpoint first, and the run folder stays."""
    _connect(name, kubeconfig, context, namespace).delete(name)
    print(f"Deleted the job {name}.")


def _connect(name: str | None, kubeconfig: str | None, context: str | None, namespace: str | None) -> "Cluster":
    if name is not None:
        check_name(name)
    from bronx_gnn.k8s.cluster import Cluster

    return Cluster(kubeconfig, context, namespace)
