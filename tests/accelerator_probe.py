"""Run by `test_accelerator.py`: jobs on the pretend accelerator, beside the same on the CPU."""

import gc
import json
import sys
from pathlib import Path

import torch

from bronx_gnn.analysis.report import make_report
from bronx_gnn.kernels.reference import Reference
from bronx_gnn.model.kinds import KINDS
from bronx_gnn.partition.cut import metis
from bronx_gnn.pipeline import train
from bronx_gnn.train.trainer import Trainer
from tests import pretend
from tests.device_cases import CASES, assert_same_answer, source_and_settings, train_resume_and_predict

FEW_KINDS = ("bronx", "bronx-weights", "gdc", "fastgcn")
REPORTED = ("blocks, exact", "regression, sampled", "typed, exact")


def main(mode):
    torch.set_num_threads(1)
    gc.set_threshold(100_000)
    in_a_step = {}
    step = Trainer.step

    def counting(trainer, number):
        before = pretend.syncs.copy()
        terms = step(trainer, number)
        in_a_step[name] = pretend.syncs - before  # The last counts. A job's first also makes what later ones keep.
        return terms

    Trainer.step = counting
    metis.choose_method = lambda *_, **__: "pymetis"  # DGL would take seconds to import for each cut.
    # A report takes longer than the rest of a job, and depends on the task alone.
    train.make_report = lambda *arguments: make_report(*arguments) if name in REPORTED else ({}, {})
    # Halos are sampled and runs resumed outside the model, so a few kinds stand for the others there.
    for case in (each for each in CASES if mode == "exact" or each not in KINDS or each in FEW_KINDS):
        gc.freeze()
        name = f"{case}, {mode}"
        source, settings = source_and_settings(case, mode)
        expected = train_resume_and_predict(source, settings, f"cpu/{name}", stops=[3])
        stops = [3] if case in KINDS and case not in FEW_KINDS else [1, 3]
        with pretend.pretending(Reference() if case == "the torch backend" else pretend.PretendBackend()):
            found = train_resume_and_predict(source, settings, f"device/{name}", stops)
        assert_same_answer(found, expected, name)
    gc.unfreeze()
    Path("found.json").write_text(json.dumps({"syncs": in_a_step, "races": pretend.races}))


if __name__ == "__main__":
    main(sys.argv[1])
