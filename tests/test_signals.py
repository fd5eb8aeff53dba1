"""A signal stops a job wherever it lands, and only once."""

import contextlib
import signal
import sys
import time
from pathlib import Path

import pytest

from bronx_gnn import signals
from bronx_gnn.errors import Interrupted
from tests.commands import UNTRACKED, execute
from tests.graphs import make_shards, small_graph

SIGNALLED_IN_TORCHS_IMPORT = """
import signal, sys
from bronx_gnn.cli.main import main

def signal_once(event, arguments):
    if event == "import" and arguments[0] == "numpy" and "torch" in sys.modules and not sent:
        sent.append(True)
        signal.raise_signal(number)

sent = []
number = int(sys.argv.pop(1))
sys.addaudithook(signal_once)
main()
"""


@pytest.mark.parametrize(("number", "workers"), [(signal.SIGTERM, 2), (signal.SIGINT, 1)])
def test_a_signal_that_torch_swallows_as_it_is_imported_still_stops_the_command(number, workers):
    make_shards(small_graph(), "shards", parts=2)
    command = ("train", "shards", "--out", "run", "--workers", workers, *UNTRACKED)
    outcome = execute(sys.executable, "-c", SIGNALLED_IN_TORCHS_IMPORT, number.value, *command)
    assert outcome.code == 128 + number, outcome.err
    assert not Path("run").exists()


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_swallowed_signal_comes_again_and_one_that_is_being_obeyed_does_not(number):
    stages = []

    def work():
        try:
            with contextlib.suppress(BaseException):
                signal.raise_signal(number)
            for _ in range(3000):
                time.sleep(0.01)
            stages.append("finished")
        finally:
            time.sleep(0.3)
            stages.append("closed")

    with pytest.raises(Interrupted) as stop, signals.stopping_at_once():
        work()
    assert (stop.value.signal_number, stages) == (number, ["closed"])
