"""Manifests, and jobs against a real control plane."""

import json
import shlex
import urllib.error
import urllib.request
from pathlib import Path

import pytest
import yaml

from bronx_gnn.errors import JobFailed
from tests.graphs import make_shards, small_graph
from tests.kubelet import Kubelet, process_of
from tests.ports import reserve_port
from tests.runs import Job, assert_same_state, latest_step, metrics_of
from tests.services import await_answer, control_plane, running, wait_for

ROOT = Path(__file__).parents[1]
IMAGE = ("--image", "example/bronx:1")
TRAIN = ("train", "shards", "--out", "run", "--device", "cpu", "--threads", 1, "--no-tracking")


def rendered(cli, *args):
    outcome = cli("k8s", "render", "--name", "job", *IMAGE, *args).ok()
    return {manifest["kind"]: manifest for manifest in yaml.safe_load_all(outcome.out)}, outcome.err


def container_of(manifests):
    return manifests["Job"]["spec"]["template"]["spec"]["containers"][0]


def test_options_and_the_patch_reach_the_pod(cli):
    container = {"name": "bronx", "env": [{"name": "NCCL_DEBUG", "value": "INFO"}], "workingDir": None}
    Path("patch.yaml").write_text(json.dumps({"spec": {"template": {"spec": {"containers": [container]}}}}))
    options = "--machines 3 --gpus 2 --cpu 8 --memory 32Gi --volume-claim graphs --secret aws --service-account me "
    options += "--node-selector pool=a100 --toleration gpu=true:NoSchedule --toleration spot --patch patch.yaml"
    manifests, warnings = rendered(cli, *options.split(), "--", "train", "s", "--out", "r", "--run-name", "$(HOME) $$")
    pod, container = manifests["Job"]["spec"]["template"]["spec"], container_of(manifests)

    command, variables = process_of(
        {"spec": pod, "metadata": {"annotations": {"batch.kubernetes.io/job-completion-index": "2"}}}
    )
    added = ["--resume", "--workers", "2", "--device", "cuda"]
    assert command[1:] == ["train", *added, "s", "--out", "r", "--run-name", "$(HOME) $$"]
    assert {"PET_NNODES": "3", "PET_NODE_RANK": "2", "NCCL_DEBUG": "INFO"}.items() <= variables.items()
    assert container["resources"]["limits"] == {"cpu": "8", "memory": "32Gi", "nvidia.com/gpu": 2}
    assert container["envFrom"] == [{"secretRef": {"name": "aws"}}]
    assert "workingDir" not in container
    assert {"name": "data", "persistentVolumeClaim": {"claimName": "graphs"}} in pod["volumes"]
    assert (pod["serviceAccountName"], pod["nodeSelector"]) == ("me", {"pool": "a100"})
    assert pod["tolerations"] == [
        {"key": "gpu", "operator": "Equal", "value": "true", "effect": "NoSchedule"},
        {"key": "spot", "operator": "Exists"},
    ]
    assert "no --tracking-uri" in warnings


def test_a_fault_is_counted_once_for_a_machine_and_no_failure_is_retried_for_ever(cli):
    spec = rendered(cli, "--machines", 7, "--restarts", 3, "--", *TRAIN)[0]["Job"]["spec"]
    assert (spec["backoffLimitPerIndex"], spec["maxFailedIndexes"], "backoffLimit" in spec) == (3, 0, False)
    assert [rule["action"] for rule in spec["podFailurePolicy"]["rules"]] == ["FailJob"]


def test_other_commands_and_the_users_own_choices_are_left_as_they_are(cli):
    manifests, warnings = rendered(cli, "--", "partition", "cora", "--out", "s3://b/shards")
    assert container_of(manifests)["args"] == [
        "partition",
        "--resume",
        "--workers",
        "1",
        "cora",
        "--out",
        "s3://b/shards",
    ]
    assert not warnings
    own = ["train", "s", "--out=r", "--resume", "--workers=3", "--set", "train.parts_per_step=9"]
    manifests, warnings = rendered(cli, "--tracking-uri", "http://mlflow:5000", "--", *own)
    assert container_of(manifests)["args"] == own
    assert warnings == "Warning: r will vanish with its pod. Give --volume-claim, or an s3:// URI.\n"


@pytest.mark.parametrize(
    ("args", "phrase"),
    [
        (("--name", "My_Job", "--", *TRAIN), "lower-case"),
        (("--name", "1st", "--", *TRAIN), "starting with a letter"),
        (("--name", "j" * 61, "--machines", 11, "--", *TRAIN), "up to 60"),
        (("--secret", "a b", "--", *TRAIN), "--secret"),
        (("--memory", "16GB", "--", *TRAIN), "quantity"),
        (("--toleration", "a:Never", "--", *TRAIN), "--toleration"),
        (("--tracking-uri", "http://me:pw@mlflow", "--", *TRAIN), "password"),
        (("--patch", "rename.yaml", "--", *TRAIN), "may not change"),
        ((), 'after "--"'),
        (("--", "trian"), 'Did you mean "train"'),
        (("--machines", 2, "--", "tune", "cora"), "one machine"),
        (("--", "run", "cora"), "needs --out"),
        (("--", *TRAIN, "--overwrite"), "every restart"),
        (("--", *TRAIN, "--epochs", 3), "--epochs"),
        (("--", *TRAIN, "--set", "train.epoks=3"), 'Did you mean "train.epochs"'),
        (("--", *TRAIN, "--config", "absent.yaml"), "absent.yaml does not exist"),
        (("--", *TRAIN, "--config", "rename.yaml"), 'no setting "metadata.name"'),
        (
            ("--", "run", "--nodes", "user=n.csv", "--edges", "s3://b/e", "--out", "s3://b/r"),
            "n.csv is on this machine",
        ),
        (("--", "run", "--config", "tables.yaml", "--out", "s3://b/r"), "n.csv is on this machine"),
        (("--volume-claim", "v", "--", "predict", "..", "--out", "p.csv"), ".. is on this machine"),
        (("--tracking-uri", "http://localhost:5000", "--", *TRAIN), "that pod itself"),
        (("--tracking-uri", "http://127.0.0.1", "--", *TRAIN), "that pod itself"),
        (("--schedule", "weekly", "--", *TRAIN), "five fields"),
        (("--schedule", "@weekly", "--name", "j" * 51, "--", *TRAIN), "up to 50"),
        (("--schedule", "@weekly", "--wait", "--", *TRAIN), "never ends"),
    ],
)
def test_a_job_that_cannot_work_is_refused_without_a_cluster(cli, args, phrase):
    Path("rename.yaml").write_text("metadata: {name: other}")
    Path("tables.yaml").write_text("tables: {nodes: n.csv, edges: s3://b/e}")
    Path("n.csv").touch()
    cli("k8s", "submit", "--name", "job", *IMAGE, *args).refused(phrase)


def test_the_example_is_what_its_command_renders(cli):
    text = (ROOT / "k8s/example-job.yaml").read_text()
    header = " ".join(line.strip("#\\ ") for line in text.splitlines()[1:] if line.startswith("#"))
    assert list(yaml.safe_load_all(cli(*shlex.split(header)[1:]).ok().out)) == list(yaml.safe_load_all(text))


def test_the_mlflow_manifests_command_answers_to_its_service_names_alone(tmp_path):
    [pod] = [
        each["spec"]["template"]
        for each in yaml.safe_load_all((ROOT / "k8s/mlflow.yaml").read_text())
        if each["kind"] == "Deployment"
    ]
    command, variables = process_of(pod | {"metadata": {"namespace": "team"}})
    here = {"0.0.0.0": "127.0.0.1", "=5000": f"={(port := reserve_port())}", "/mlflow/": f"{tmp_path}/"}
    for theirs, ours in here.items():
        command = [command[0], *(word.replace(theirs, ours) for word in command[1:])]

    def answer(host):
        url = f"http://127.0.0.1:{port}/api/2.0/mlflow/experiments/get?experiment_id=0"
        try:
            with urllib.request.urlopen(urllib.request.Request(url, headers={"Host": host})) as page:
                return page.status
        except urllib.error.HTTPError as error:
            return error.code

    with running(["env", *(f"{name}={value}" for name, value in variables.items()), *command], "log") as server:
        await_answer(server, f"http://127.0.0.1:{port}/health")
        hosts = ("mlflow:5000", "mlflow.team.svc.cluster.local:5000", "localhost:5000", "mlflow.example:5000")
        assert [answer(host) for host in hosts] == [200, 200, 200, 403]


@pytest.fixture(scope="module")
def kubeconfig(tmp_path_factory):
    with control_plane(tmp_path_factory.mktemp("cluster")) as path:
        yield path


@pytest.fixture
def node(kubeconfig, monkeypatch):
    monkeypatch.setenv("KUBECONFIG", str(kubeconfig))
    with Kubelet(kubeconfig) as kubelet:
        yield kubelet


def submit(cli, name, *args):
    return cli("k8s", "submit", "--name", name, *IMAGE, "--volume-claim", "data", *args)


def status(cli, name):
    return json.loads(cli("k8s", "status", name, "--json").ok().out)


def objects(node, name, *options):
    return [
        each["kind"]
        for each in node.get("job,cronjob,configmap,service,networkpolicy", *options)["items"]
        if each["metadata"]["name"] == name
    ]


def test_a_job_finishes_and_does_so_again_with_a_pod_killed_midway(cli, node):
    make_shards(small_graph(), "shards", parts=2)
    settings = ("--set", "train.epochs=60", "--set", "train.patience=0", "--set", "train.checkpoint_seconds=0.1")
    submit(cli, "calm", "--machines", 2, "--", *TRAIN, *settings, "--out", "calm").ok()
    assert status(cli, "calm")["state"] == "pending"
    node.run_to_the_end("calm")
    assert cli("k8s", "status", "calm").ok().out.startswith("calm: succeeded")
    assert f"{metrics_of('calm')['test/nll']:.4f}" in cli("k8s", "logs", "calm").ok().out

    submit(cli, "rough", "--machines", 2, "--", *TRAIN, *settings).ok()
    node.run_until("rough", lambda: len(node.containers) == 4, "both pods to start")
    [victim] = [job for name, job in node.containers.items() if name.startswith("rough-1")]
    victim.until(lambda: latest_step("run") > 1, "a second checkpoint")
    victim.__exit__()
    assert latest_step("run") < 60
    node.run_to_the_end("rough")
    assert status(cli, "rough")["state"] == "succeeded"
    assert 137 in [pod["exit_code"] for pod in status(cli, "rough")["pods"]]
    assert "Resuming after step" in cli("k8s", "logs", "rough").ok().out
    assert_same_state("run", "calm")

    cli("k8s", "delete", "rough").ok()
    assert objects(node, "rough") == []
    cli("k8s", "status", "rough").refused('no job "rough"')
    node.kubectl("delete", "job", "calm", "--wait=false")
    wait_for(lambda: not objects(node, "calm"), "the Job's own objects to follow it", pause=0.5)


def test_two_pods_partition_and_train_under_settings_from_this_machine_while_submit_waits(cli, node, tmp_path_factory):
    file = tmp_path_factory.mktemp("laptop") / "mine.yaml"
    file.write_text("train: {epochs: 3}\neval: {samples: 2}\npartition: {parts: 3}")
    command = ("run", "generated", "--from-disk", "--config", file, "--out", "run", "--device", "cpu", "--no-tracking")
    with waiting(node, "both", "--machines", 2, "--", *command) as job:
        file.unlink()
        node.run_to_the_end("both")
        assert "both: succeeded" in job.outcome().ok().err
    assert "epochs: 3" in Path("run/config.yaml").read_text()
    alone = cli("partition", "generated", "--parts", 3, "--from-disk", "--out", "alone").ok().out
    assert alone in cli("k8s", "logs", "both").ok().out
    cli("k8s", "delete", "both").ok()
    assert objects(node, "both") == []


def waiting(node, name, *args):
    job = Job("k8s", "submit", "--wait", "--name", name, *IMAGE, "--volume-claim", "data", *args)
    job.until(lambda: "Job" in objects(node, name), "the Job to be there", pause=0.3)
    return job


def test_each_job_of_a_schedule_has_a_folder_of_its_own(cli, node):
    command = ("partition", "generated", "--parts", 2, "--from-disk", "--out", "weeks/")
    submit(cli, "weekly", "--schedule", "0 3 29 2 *", "--machines", 2, "--", *command).ok()
    cli("k8s", "status", "weekly").refused("not started a job yet")
    node.kubectl("create", "job", "weekly-1", "--from=cronjob/weekly")
    node.run_to_the_end("weekly-1")
    cli("inspect", "weeks/weekly-1", "--verify").ok()
    assert status(cli, "weekly")["name"] == "weekly-1"
    listed = {row["name"]: row["state"] for row in json.loads(cli("k8s", "list", "--json").ok().out)}
    assert (listed["weekly"], listed["weekly-1"]) == ("scheduled 0 3 29 2 *", "succeeded")
    assert "weekly-1  " in cli("k8s", "list").ok().out
    submit(cli, "never", "--schedule", "0 3 * * 9", "--", *command).refused("schedule")
    cli("k8s", "delete", "weekly").ok()
    wait_for(lambda: not objects(node, "weekly") + objects(node, "weekly-1"), "its Jobs to follow it", pause=0.5)


def test_bad_input_fails_the_job_without_retries_and_is_what_waiting_ends_with(cli, node):
    with waiting(node, "bad", "--machines", 2, "--", *TRAIN) as job:
        node.run_to_the_end("bad")
        job.outcome().refused("bad: failed")
    assert status(cli, "bad")["state"] == "failed"
    assert "exit code 2" in status(cli, "bad")["reason"]
    assert "does not hold shards" in cli("k8s", "status", "bad").ok().out
    assert len(node.containers) <= 2


def test_a_failed_submit_leaves_nothing_and_touches_nobody_elses(cli, node, monkeypatch):
    node.kubectl("create", "service", "clusterip", "taken", "--tcp=80")
    submit(cli, "taken", "--", *TRAIN).refused("already exists")
    cli("k8s", "delete", "taken").refused("no job")
    assert objects(node, "taken") == ["Service"]

    Path("typo.yaml").write_text("spec: {backofLimit: 3}")
    submit(cli, "half", "--patch", "typo.yaml", "--", *TRAIN).refused("backofLimit")
    submit(cli, "half", "--namespace", "absent", "--", *TRAIN).refused('"absent" not found')
    submit(cli, "half", "--context", "absent", "--", *TRAIN).refused("absent")
    submit(cli, "half", "--kubeconfig", "absent", "--", *TRAIN).refused("absent does not exist")

    from bronx_gnn.k8s.cluster import Cluster

    def losing_the_job(self, verb, kind, call=Cluster._call, **options):
        if (verb, kind) == ("create", "Job") and "dry_run" not in options:
            raise JobFailed("lost")
        return call(self, verb, kind, **options)

    with monkeypatch.context() as patch:
        patch.setattr(Cluster, "_call", losing_the_job)
        assert submit(cli, "half", "--", *TRAIN).code == 1
    assert objects(node, "half") == []

    assert "namespace default" in submit(cli, "half", "--context", "plain", "--", *TRAIN).ok().out
    assert sorted(objects(node, "half", "--namespace=default")) == ["Job", "NetworkPolicy", "Service"]
    for file in ("mlflow.yaml", "example-job.yaml"):
        node.kubectl("apply", "--dry-run=server", "--warnings-as-errors", f"--filename={ROOT / 'k8s' / file}")
