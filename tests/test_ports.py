"""A port that a test reserves is still free when its server starts."""

import contextlib
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from tests.ports import reserve_port

RESERVE_AND_WAIT = """
import sys
from tests.ports import reserve_port
print(*(reserve_port() for _ in range(150)), flush=True)
sys.stdin.read()
"""


def test_processes_that_run_together_never_get_a_port_twice():
    command = [sys.executable, "-c", RESERVE_AND_WAIT]
    options = {"cwd": Path(__file__).parents[1], "stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with contextlib.ExitStack() as stack:
        processes = [stack.enter_context(subprocess.Popen(command, **options)) for _ in range(3)]
        ports = [int(port) for process in processes for port in process.stdout.readline().split()]
    # As many draws without reservations would repeat about 20 times.
    assert len(set(ports)) == 450


def test_the_kernel_chooses_only_higher_ports():
    reserved = reserve_port()
    for _ in range(200):
        with socket.create_server(("127.0.0.1", 0)) as server:
            assert server.getsockname()[1] > reserved


def test_a_port_that_a_server_listens_on_is_not_given():
    with socket.create_server(("127.0.0.1", 0)) as server, pytest.raises(OSError, match="No port"):
        reserve_port(among=[server.getsockname()[1]])
