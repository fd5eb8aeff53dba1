"""What a job does to the memory of the interpreter that calls it."""

import json
import platform
import sys

import pytest

from tests.commands import execute
from tests.graphs import make_shards, small_graph

PROGRAM = """
import json, numpy, psutil, bronx_gnn
from bronx_gnn.train.trainer import Trainer

def megabytes():
    return psutil.Process().memory_info().rss / 1e6

def kept_of_a_large_block():
    block = numpy.ones(400_000_000, "u1")
    with_it = megabytes()
    del block
    return 400 - (with_it - megabytes())

found = {}
step = Trainer.step
def measuring(*arguments):
    found.update(kept_in_a_step=kept_of_a_large_block(), in_a_step=megabytes())
    return step(*arguments)

Trainer.step = measuring
bronx_gnn.fit("shards", settings={"train.epochs": 1, "eval.samples": 1}, experiment=None)
print(json.dumps(found | {"afterwards": megabytes(), "kept_afterwards": kept_of_a_large_block()}))
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc's allocator is tuned")
def test_fit_reuses_freed_memory_while_it_trains_and_then_gives_it_back():
    make_shards(small_graph(), "shards")
    found = json.loads(execute(sys.executable, "-c", PROGRAM).ok().out)
    assert found["kept_in_a_step"] > 350
    assert found["kept_afterwards"] < 50
    assert found["afterwards"] < found["in_a_step"] - 100  # The report's libraries come in between.
