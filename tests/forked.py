"""Workers that are forked from a process which has imported the libraries already.

They are real processes under torchrun's own agent, but a new interpreter would spend two thirds of a small job on its
imports. Only a torchrun inside pytest's process gets them, so those that `bronx` and `Job` start are new interpreters.
"""

import contextlib
import functools
import multiprocessing
import os
import runpy
import signal
import sys
import tempfile
from multiprocessing import forkserver
from pathlib import Path

import pytest


@functools.cache
def _server():
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["tests.fork_server"])
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(Path(__file__).parents[1]))  # It imports those before it has our own path.
        forkserver.ensure_running()
    return context


class ForkedWorker:
    """Stands in for torchrun's `SubprocessHandler` and its `Popen`. What it printed is passed on when it has ended."""

    def __init__(self, args, env, **_):
        self._folder = tempfile.TemporaryDirectory()
        self._process = _server().Process(target=_as_python, args=(args, os.environ | env, self._folder.name))
        self._process.start()
        self.pid = self._process.pid
        self.proc = self

    def poll(self):
        code = self._process.exitcode
        if code is not None:
            for file in Path(self._folder.name).glob("std*"):
                getattr(sys, file.name).write(file.read_text())
            self._folder.cleanup()
        return code

    def wait(self, timeout=None):
        self._process.join(timeout)
        return self.poll()

    def close(self, death_sig=signal.SIGTERM):
        with contextlib.suppress(ProcessLookupError):
            os.kill(self.pid, death_sig)


def _as_python(args, env, folder):
    """Do what `python -u -m MODULE ARGS` does."""
    os.environ.clear()
    os.environ.update(env)
    for name in ("stdout", "stderr"):
        with Path(folder, name).open("w") as file:
            os.dup2(file.fileno(), getattr(sys, name).fileno())
    sys.argv = list(args[args.index("-m") + 1 :])
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
