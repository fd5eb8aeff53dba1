"""What the process from which `forked.py` makes its workers has done beforehand."""

import gc
import importlib

import torch

from bronx_gnn.noise.addressed import node_hash

gc.set_threshold(100_000)
for stage in ("partition", "train", "predict", "assessment"):
    importlib.import_module(f"bronx_gnn.pipeline.{stage}")
for library in ("torch._dynamo", "lightgbm", "matplotlib.figure", "scipy.stats", "sklearn.metrics", "pytest"):
    importlib.import_module(library)
node_hash("any", torch.arange(1))  # Numba takes half a second over a process's first kernel.
gc.freeze()
