"""A stand-in for a node: it runs each pod's own command as a process, reports its exit, and serves its log."""

import contextlib
import http.server
import json
import os
import re
import shutil
import ssl
import sys
import threading
from pathlib import Path

from tests.commands import execute
from tests.ports import reserve_port
from tests.runs import Job
from tests.services import wait_for


def expand(text, variables):
    """As the kubelet does to arguments and values."""
    return re.sub(r"\$\$|\$\((\w+)\)", lambda found: variables.get(found[1], found[0]) if found[1] else "$", text)


def process_of(pod):
    """The pod's command, and the variables that it gets."""
    [container], variables = pod["spec"]["containers"], {}
    for each in container["env"]:
        if "value" in each:
            variables[each["name"]] = expand(each["value"], variables)
        else:
            field, key = re.fullmatch(
                r"metadata\.(\w+)(?:\['(.*)'\])?", each["valueFrom"]["fieldRef"]["fieldPath"]
            ).groups()
            variables[each["name"]] = pod["metadata"][field][key] if key else pod["metadata"][field]
    program, *words = (expand(word, variables) for word in (*container["command"], *container["args"]))
    return [shutil.which(program, path=Path(sys.executable).parent), *words], variables


class Kubelet:
    """The current folder stands for the volume."""

    def __init__(self, kubeconfig):
        self._folder, self._kubeconfig = kubeconfig.parent, kubeconfig
        self._name, self._port = f"node-{os.urandom(4).hex()}", str(reserve_port())
        self._stack, self._reported = contextlib.ExitStack(), set()
        self.containers = {}

    def kubectl(self, *args, content=None):
        options = ("--kubeconfig", self._kubeconfig, "--cache-dir", self._folder / "cache")
        return execute("kubectl", *options, *args, input=content and json.dumps(content)).ok().out

    def get(self, *args):
        return json.loads(self.kubectl("get", *args, "--output=json"))

    def __enter__(self):
        containers = self.containers

        class Logs(http.server.BaseHTTPRequestHandler):
            def do_GET(self):
                self.send_response(200)
                self.end_headers()
                self.wfile.write(containers[self.path.split("/")[3]].log().encode())

            def log_message(self, *_):
                pass

        server = self._stack.enter_context(http.server.HTTPServer(("127.0.0.1", 0), Logs))
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        tls.load_cert_chain(self._folder / "apiserver.crt", self._folder / "apiserver.key")
        server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        self._stack.callback(server.shutdown)
        status = {
            "addresses": [{"type": "InternalIP", "address": "127.0.0.1"}],
            "daemonEndpoints": {"kubeletEndpoint": {"Port": server.server_port}},
        }
        node = {"apiVersion": "v1", "kind": "Node", "metadata": {"name": self._name}, "status": status}
        self.kubectl("create", "--filename=-", content=node)
        return self

    def __exit__(self, *_):
        self._stack.close()

    def run_until(self, job, condition, what):
        wait_for(lambda: self._turn(job) or condition(), what, seconds=400, pause=0.5)

    def run_to_the_end(self, job):
        def ended():
            return {"Complete", "Failed"} & {
                each["type"] for each in self.get("job", job)["status"].get("conditions", [])
            }

        self.run_until(job, ended, "the Job to end")

    def _turn(self, job):
        pods = self.get("pods", f"--selector=batch.kubernetes.io/job-name={job}")["items"]
        for pod in pods:
            name, deleted = pod["metadata"]["name"], "deletionTimestamp" in pod["metadata"]
            if name not in self.containers:
                if not deleted:
                    self._start(pod)
            elif (code := self.containers[name].process.poll()) is None:
                if deleted:
                    self.containers[name].process.terminate()
            elif name not in self._reported:
                self._reported.add(name)
                ending = {"exitCode": code if code >= 0 else 128 - code, "message": self.containers[name].log()[-2048:]}
                self._report(pod, "Failed" if code else "Succeeded", {"terminated": ending})

    def _start(self, pod):
        name, spec = pod["metadata"]["name"], pod["spec"]
        binding = {"apiVersion": "v1", "kind": "Binding", "metadata": {"name": name}, "target": {"name": self._name}}
        self.kubectl("create", "--filename=-", content=binding)
        command, variables = process_of(pod)
        if "PET_MASTER_ADDR" in variables:
            # There is no cluster DNS here. The name is the one that it would give the first pod.
            service = self.get("service", spec["subdomain"])
            assert service["spec"]["selector"].items() <= pod["metadata"]["labels"].items()
            assert variables["PET_MASTER_ADDR"] == f"{spec['hostname'].rpartition('-')[0]}-0.{spec['subdomain']}"
            variables |= {"PET_MASTER_ADDR": "127.0.0.1", "PET_MASTER_PORT": self._port}
        for volume in (each for each in spec["volumes"] if "configMap" in each):
            [mount] = [
                each["mountPath"] for each in spec["containers"][0]["volumeMounts"] if each["name"] == volume["name"]
            ]
            (self._folder / name).mkdir()
            for file, text in self.get("configmap", volume["configMap"]["name"])["data"].items():
                (self._folder / name / file).write_text(text)
            command = [word.replace(mount, str(self._folder / name)) for word in command]
        variables["HOME"] = str(Path.cwd())
        self.containers[name] = self._stack.enter_context(Job(launcher=command, env=variables))
        self._report(pod, "Running", {"running": {}})

    def _report(self, pod, phase, state):
        [container] = pod["spec"]["containers"]
        of_container = {"name": container["name"], "image": container["image"], "imageID": "", "restartCount": 0}
        status = {"phase": phase, "containerStatuses": [of_container | {"ready": phase == "Running", "state": state}]}
        change = json.dumps({"status": status})
        self.kubectl("patch", "pod", pod["metadata"]["name"], "--subresource=status", "--type=merge", "--patch", change)
