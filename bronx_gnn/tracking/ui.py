"""`bronx ui`: MLflow's own pages, opened on the training runs."""

import os
import signal
import socket
import subprocess
import sys
import time
import webbrowser
from pathlib import Path

from bronx_gnn import console
from bronx_gnn.errors import BadInput, JobFailed
from bronx_gnn.tracking.options import DEFAULT_URI, tracking_uri, without_password
from bronx_gnn.tracking.store import client, reporting_failure

_HOST = "127.0.0.1"
"""MLflow has no authentication, so it is served to this machine alone."""


def open_ui(experiment: str | None, port: int, browse: bool) -> None:
    uri = tracking_uri()
    if uri == DEFAULT_URI and not Path("mlflow.db").exists():
        raise BadInput("There is no mlflow.db here. Go to the folder where you trained, or set MLFLOW_TRACKING_URI.")
    page = _runs_page(experiment)
    if uri.startswith(("http://", "https://")):
        _show(without_password(uri).rstrip("/") + page, browse)
        return
    if _listening(port):
        raise BadInput(f"Port {port} is in use. Choose another with --port.")

    # The store goes by way of the environment, since any user can read a password on a command line.
    environment = {
        "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
        "PYTHONSAFEPATH": "1",
        **os.environ,
        "MLFLOW_BACKEND_STORE_URI": uri,
    }
    command = [sys.executable, "-m", "mlflow", "server", "--host", _HOST, "--port", str(port), "--workers", "1"]
    for stop in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):  # A shell's background job starts with SIGINT ignored.
        signal.signal(stop, signal.default_int_handler)
    with subprocess.Popen(command, env=environment, stdout=sys.stderr, start_new_session=True) as server:
        try:
            while not _listening(port) and server.poll() is None:
                time.sleep(0.2)
            if server.poll() is None:
                _show(f"http://{_HOST}:{port}{page}", browse)
                console.say("Press Ctrl-C to stop.")
            raise JobFailed(f"The MLflow server ended with exit code {server.wait()}.")
        except KeyboardInterrupt:
            os.killpg(server.pid, signal.SIGTERM)  # The group, since MLflow starts a web server of its own.


def _runs_page(experiment: str | None) -> str:
    """Give the page of an experiment's runs. MLflow would open on its view for language models, which shows none."""
    with reporting_failure():
        if experiment is None:
            everything = [found.experiment_id for found in client().search_experiments(max_results=100)]
            latest = client().search_runs(everything, max_results=1)
            number = latest[0].info.experiment_id if latest else "0"
        elif (found := client().get_experiment_by_name(experiment)) is not None:
            number = found.experiment_id
        else:
            raise BadInput(f'The store has no experiment "{experiment}". Leave out --experiment to see the latest.')
    return f"/#/experiments/{number}/runs?workflowType=machine_learning"


def _listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((_HOST, port)) == 0


def _show(url: str, browse: bool) -> None:
    print(url, flush=True)
    if browse:
        webbrowser.open(url)
