"""What we take from the `ogb` package: its table of data sets, its raw readers and its evaluator.

Its data set classes are left alone. They ask questions on standard input, write a cache into the data folder that
they cannot load again, and say nothing when the feature file is missing.
"""

import contextlib
import csv
import functools
import importlib
import io
import sys
from importlib import metadata
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np


@functools.cache
def catalogue() -> dict[str, dict[str, str]]:
    """Give the facts of each node-prediction set, by lower-case name. The file is read without the slow import."""
    with Path(str(metadata.distribution("ogb").locate_file("ogb/nodeproppred/master.csv"))).open() as file:
        (_, *names), *rows = csv.reader(file)
    return {name.lower(): {"name": name} | {row[0]: row[i] for row in rows} for i, name in enumerate(names, 1)}


def read_raw(folder: Path, *, binary: bool, typed: bool = False) -> dict[str, Any]:
    name = f"read_{'binary' if binary else 'csv'}_{'heterograph' if typed else 'graph'}_raw"
    read = getattr(_import("ogb.io.read_graph_raw"), name)
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        [graph] = read(str(folder))
    return graph


def official_accuracy(name: str, labels: np.ndarray, predictions: np.ndarray) -> float:
    evaluator = _import("ogb.nodeproppred").Evaluator(catalogue()[name]["name"])
    return evaluator.eval({"y_true": labels[:, None], "y_pred": predictions[:, None]})["acc"]


def _import(module: str) -> ModuleType:
    # With `outdated` it would ask the internet for a newer version, and it would load the other two for nothing.
    hidden = [name for name in ("outdated", "dgl", "torch_geometric") if name not in sys.modules]
    sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]
    try:
        return importlib.import_module(module)
    finally:
        for name in hidden:
            del sys.modules[name]
