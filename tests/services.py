"""Real servers for tests to start (MLflow, S3, PostgreSQL, Kubernetes), and machines to start them on."""

import contextlib
import http.client
import http.server
import json
import os
import secrets
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import pytest

from tests.commands import execute
from tests.ports import reserve_port

S3_KEYS = {"AWS_ACCESS_KEY_ID": "test", "AWS_SECRET_ACCESS_KEY": "test-secret", "AWS_REGION": "us-east-1"}


def need(met, reason):
    if not met:
        (pytest.fail if os.environ.get("BRONX_REQUIRE_SERVICES") else pytest.skip)(reason)


def program(name):
    need(shutil.which(name), f"{name} is not installed; .ci/run shows where it comes from")
    return name


def wait_for(condition, what, seconds=180, pause=0.05):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, f"waited in vain for {what}"
        time.sleep(pause)
    return found


@contextlib.contextmanager
def running(command, log, **options):
    with Path(log).open("ab") as output:
        process = subprocess.Popen(
            list(map(str, command)), stdout=output, stderr=output, start_new_session=True, **options
        )
    try:
        yield process
    except Exception as error:
        error.add_note(f"The end of {log}:\n{Path(log).read_text(errors='replace')[-2000:]}")
        raise
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def await_answer(server, url, *options, inside=()):
    def answers():
        assert server.poll() is None, f"{server.args} has ended"
        return execute(*inside, program("curl"), "--silent", "--fail", "--max-time", 5, *options, url).code == 0

    wait_for(answers, url, pause=0.3)


@contextlib.contextmanager
def mlflow_server(folder, port=None, host="127.0.0.1", inside=()):
    """It serves `folder/mlflow.db`."""
    folder.mkdir(exist_ok=True)
    port = port or reserve_port()
    command = [*inside, sys.executable, "-m", "mlflow", "server", "--host", host, "--port", port, "--workers", 1]
    command += ["--backend-store-uri", f"sqlite:///{folder}/mlflow.db"]
    with running(
        command, folder / "log", cwd=folder, env=os.environ | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    ) as server:
        await_answer(server, f"http://{host}:{port}/health", inside=inside)
        yield f"http://{host}:{port}"


@contextlib.contextmanager
def s3_server(folder, host="127.0.0.1", inside=()):
    """SeaweedFS, with one empty bucket named `bucket`. It gives the variables that lead to it."""
    folder.mkdir()
    key = {"accessKey": S3_KEYS["AWS_ACCESS_KEY_ID"], "secretKey": S3_KEYS["AWS_SECRET_ACCESS_KEY"]}
    identity = {"name": "test", "credentials": [key], "actions": ["Admin", "Read", "Write", "List"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    ports = {
        f"{name}.port{kind}": reserve_port() for name in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")
    }
    command = [*inside, program("weed"), "server", f"-dir={folder}", f"-ip={host}", f"-ip.bind={host}", "-s3"]
    command += ["-s3.config=s3.json", "-master.telemetry=false", "-master.volumeSizeLimitMB=64", "-volume.max=30"]
    command += ["-s3.port.iceberg=0", *(f"-{name}={port}" for name, port in ports.items())]
    url = f"http://{host}:{ports['s3.port']}"
    signed = ("--aws-sigv4", "aws:amz:us-east-1:s3", "--user", ":".join(key.values()), "--request", "PUT")
    with running(command, folder / "log", cwd=folder) as server:
        await_answer(server, f"{url}/bucket", *signed, inside=inside)
        await_answer(server, f"{url}/bucket/ready", *signed, "--data", "", inside=inside)
        yield {"AWS_ENDPOINT_URL": url, **S3_KEYS}


POSTGRES_PASSWORD = "s3cr@t/#? word"


@contextlib.contextmanager
def postgres_server():
    """It gives its port on loopback. The user is `owner`. As root it runs as `nobody`, since it refuses root."""
    programs = Path(shutil.which(program("initdb"))).resolve().parent
    with tempfile.TemporaryDirectory(prefix="bronx-postgres-", dir="/tmp") as name:
        folder = Path(name)
        (folder / "password").write_text(POSTGRES_PASSWORD)
        options = {"cwd": folder}
        as_nobody = []
        if not os.geteuid():
            shutil.chown(folder, "nobody")
            # The programs may lie in a folder that only root can enter.
            keeps = "--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"
            as_nobody = [program("setpriv"), "--reuid=nobody", "--regid=nogroup", "--clear-groups", *keeps]
        making = ("-D", "data", "-U", "owner", "--pwfile=password", "--auth=scram-sha-256", "--no-sync", "-E", "UTF8")
        execute(*as_nobody, programs / "initdb", *making, "--locale=C", **options).ok()
        port = reserve_port()
        serving = ("-D", "data", "-p", port, "-h", "127.0.0.1", "-k", "", "-F")
        with running([*as_nobody, programs / "postgres", *serving], folder / "log", **options):
            wait_for(lambda: not execute(programs / "pg_isready", "-h", "127.0.0.1", "-p", port).code, "PostgreSQL")
            yield port


@contextlib.contextmanager
def control_plane(folder):
    """etcd, the API server and the Job controller, with no kubelet. It gives a kubeconfig for the namespace `team`."""
    store, peers, api = reserve_port(), reserve_port(), reserve_port()
    token, kubeconfig, key = secrets.token_hex(16), folder / "kubeconfig", folder / "accounts.key"
    (folder / "tokens.csv").write_text(f"{token},admin,admin,system:masters\n")
    execute(program("openssl"), "genrsa", "-out", key, 2048).ok()
    cluster = {"server": f"https://127.0.0.1:{api}", "certificate-authority": str(folder / "apiserver.crt")}
    contexts = {"team": {"namespace": "team"}, "plain": {}}
    configuration = {
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{"name": "c", "cluster": cluster}],
        "users": [{"name": "u", "user": {"token": token}}],
        "contexts": [
            {"name": name, "context": {"cluster": "c", "user": "u", **more}} for name, more in contexts.items()
        ],
        "current-context": "team",
    }
    kubeconfig.write_text(json.dumps(configuration))
    of_store = [f"--{side}-client-urls=http://127.0.0.1:{store}" for side in ("listen", "advertise")]
    of_store += [f"--listen-peer-urls=http://127.0.0.1:{peers}", f"--data-dir={folder}/etcd", "--unsafe-no-fsync"]
    of_api = [
        f"--etcd-servers=http://127.0.0.1:{store}",
        f"--secure-port={api}",
        f"--cert-dir={folder}",
        "--bind-address=127.0.0.1",
        "--advertise-address=127.0.0.1",
        "--endpoint-reconciler-type=none",
        f"--token-auth-file={folder}/tokens.csv",
        f"--service-account-key-file={key}",
        f"--service-account-signing-key-file={key}",
        "--service-account-issuer=https://127.0.0.1",
        "--service-cluster-ip-range=10.0.0.0/24",
        "--kubelet-preferred-address-types=InternalIP",
    ]
    of_controllers = [f"--kubeconfig={kubeconfig}", "--leader-elect=false", "--secure-port=0"]
    of_controllers.append("--controllers=job,cronjob,serviceaccount,garbagecollector,resourcequota")
    with contextlib.ExitStack() as stack:
        stack.enter_context(running([program("etcd"), *of_store], folder / "etcd.log"))
        server = stack.enter_context(running([program("kube-apiserver"), *of_api], folder / "api.log"))
        await_answer(server, f"{cluster['server']}/readyz", "--insecure", "--header", f"Authorization: Bearer {token}")
        stack.enter_context(running([program("kube-controller-manager"), *of_controllers], folder / "controllers.log"))
        kubectl = (program("kubectl"), "--kubeconfig", kubeconfig, "--cache-dir", folder / "cache")
        execute(*kubectl, "create", "namespace", "team").ok()
        # Pods that fall short of the strictest standard are refused.
        execute(*kubectl, "label", "namespace", "team", "pod-security.kubernetes.io/enforce=restricted").ok()
        wait_for(lambda: execute(*kubectl, "get", "serviceaccount", "default").code == 0, "the controllers", pause=0.3)
        yield kubeconfig


class Machines:
    """Two network namespaces, joined to each other and to nothing else."""

    addresses = ("10.77.0.1", "10.77.0.2")
    interface = "link"

    def __enter__(self):
        self._names = [f"bronx-{secrets.token_hex(4)}" for _ in self.addresses]
        need(execute(program("ip"), "netns", "add", self._names[0]).code == 0, "network namespaces need root")
        execute("ip", "netns", "add", self._names[1]).ok()
        ends = [("name", self.interface, "netns", name) for name in self._names]
        execute("ip", "link", "add", *ends[0], "type", "veth", "peer", *ends[1]).ok()
        for name, address in zip(self._names, self.addresses, strict=True):
            execute("ip", "-n", name, "address", "add", f"{address}/24", "dev", self.interface).ok()
            for device in (self.interface, "lo"):
                execute("ip", "-n", name, "link", "set", "dev", device, "up").ok()
        return self

    def __exit__(self, *_):
        for name in self._names:
            execute("ip", "netns", "delete", name)

    def inside(self, machine):
        return ("ip", "netns", "exec", self._names[machine])

    def refused_connections(self, machine):
        lines = execute(*self.inside(machine), "cat", "/proc/net/snmp").ok().out.splitlines()
        names, values = (line.split() for line in lines if line.startswith("Tcp:"))
        return int(values[names.index("AttemptFails")])

    def cut(self):
        execute("ip", "-n", self._names[1], "link", "set", "dev", self.interface, "down").ok()


@contextlib.contextmanager
def refusing_proxy(upstream, refuses, status=503):
    """It passes requests on to a server of the test's own, but gives `status` to those that `refuses(method, path)`."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def relay(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            code, headers, content = status, [("Content-Length", "0")], b""
            if not refuses(self.command, self.path):
                with contextlib.closing(http.client.HTTPConnection(upstream.removeprefix("http://"))) as server:
                    server.request(self.command, self.path, body, dict(self.headers))
                    answer = server.getresponse()
                    code, headers, content = answer.status, answer.getheaders(), answer.read()
            self.send_response(code)
            for name, value in headers:
                if name.lower() != "transfer-encoding":
                    self.send_header(name, value)
            self.end_headers()
            self.wfile.write(content)

        do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay
        protocol_version = "HTTP/1.1"

        def end_headers(self):
            self.send_header("Connection", "close")
            super().end_headers()

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as proxy:
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{proxy.server_port}"
        proxy.shutdown()
