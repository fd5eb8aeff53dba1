"""Running the product as a user does."""

import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from bronx_gnn.pipeline.launch.torchrun import ON_ONE_MACHINE

BRONX = Path(sys.executable).with_name("bronx")
QUICK = ("--set", "train.epochs=4", "--set", "eval.samples=4", "--threads", "1")
TORCHRUN = (sys.executable, "-m", "torch.distributed.run")
UNTRACKED = (*QUICK, "--no-tracking")


class Outcome(NamedTuple):
    code: int
    out: str
    err: str

    def ok(self):
        assert self.code == 0, self.err
        return self

    def refused(self, *phrases):
        assert self.code == 2, self.err
        assert "Traceback" not in self.err
        assert not self.out
        for phrase in phrases:
            assert phrase in self.err, self.err

    def failed_for_now(self, *phrases):
        """With the exit code on which a scheduler tries again."""
        assert self.code == 1, self.err
        self._replace(code=2).refused(*phrases)


def execute(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=600, **options)
    return Outcome(done.returncode, done.stdout, done.stderr)


def bronx(*args, **options):
    return execute(BRONX, *args, **options)


def local_torchrun(workers):
    return (*TORCHRUN, f"--nproc-per-node={workers}", *ON_ONE_MACHINE)


def torchrun(workers, *args, **options):
    return execute(*local_torchrun(workers), *args, **options)


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}
