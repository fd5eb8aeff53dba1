"""An epoch on a generated graph beside PyG's GraphSAGE, on a GPU if there is one. It needs no download.

DGL's sampler has no CUDA build on PyPI, so neighbours are drawn on the device here, with replacement.
"""

import argparse
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn
from torch_geometric.nn import SAGEConv

from benchmarks import training
from benchmarks.diffusion import finished
from benchmarks.epoch_peers import BATCH, FAN_OUTS, WIDTH, layer_widths
from benchmarks.harness import bronx, hardware, seconds, table
from benchmarks.shards import write_shards
from bronx_gnn.datasets.dataset import Dataset
from bronx_gnn.datasets.generated import generate
from bronx_gnn.graph.rows import two_way
from bronx_gnn.graph.split import TRAIN, VAL
from bronx_gnn.machine import cores


def typed_tables(folder: Path, users: int = 80_000, items: int = 20_000) -> list[str]:
    rng = np.random.default_rng(0)
    words = ["--label=label", "--edge-features=amount"]
    for kind, count in {"user": users, "item": items}.items():
        nodes = pd.DataFrame(rng.normal(size=(count, 8))).add_prefix("f").rename_axis("id").reset_index()
        (nodes.assign(label=nodes["f0"] > 0) if kind == "user" else nodes).to_parquet(folder / f"{kind}.parquet")
        words.append(f"--nodes={kind}={folder}/{kind}.parquet")
    for name, kind, count in (("buys", "item", items), ("views", "item", items), ("pays", "user", users)):
        rows = 3 * users
        edges = {"source": rng.integers(users, size=rows), "target": rng.integers(count, size=rows)}
        pd.DataFrame(edges).assign(amount=rng.lognormal(size=rows)).to_parquet(folder / f"{name}.parquet")
        words.append(f"--edges=user:{name}:{kind}={folder}/{name}.parquet")
    return words


def sage_epochs(graph: Dataset, device: str) -> dict[str, Callable[[], None]]:
    incoming = graph.incoming
    arrays = (incoming.indptr.astype(int), incoming.indices.astype(int), graph.features, graph.labels)
    offsets, columns, features, labels = (torch.tensor(each, device=device) for each in arrays)
    train = torch.tensor(np.flatnonzero(graph.split == TRAIN), device=device)
    layers = nn.ModuleList(SAGEConv(*widths) for widths in layer_widths(graph)).to(device)
    optimiser = torch.optim.Adam(layers.parameters(), fused=True)
    whole = torch.sparse_csr_tensor(offsets, columns, torch.ones(len(columns), device=device), incoming.shape)

    def learn(logits: Tensor, nodes: Tensor) -> None:
        optimiser.zero_grad()
        nn.functional.cross_entropy(logits, labels[nodes]).backward()
        optimiser.step()

    def on_the_whole_graph() -> None:
        state = features
        for depth, layer in enumerate(layers):
            state = layer(state.relu() if depth else state, whole)
        learn(state[train], train)

    def states_of(nodes: Tensor, depth: int) -> Tensor:
        if depth < 0:
            return features[nodes]
        degrees = (offsets[nodes + 1] - offsets[nodes]).unsqueeze(1)
        picks = (torch.rand(len(nodes), FAN_OUTS[depth], device=device) * degrees).long()
        drawn = columns[(offsets[nodes].unsqueeze(1) + picks).clamp_max(len(columns) - 1)]
        needed, places = torch.cat([nodes.unsqueeze(1), drawn], dim=1).unique(return_inverse=True)
        state = states_of(needed, depth - 1)
        state = state.relu() if depth else state
        means = nn.functional.embedding_bag(places[:, 1:], state, mode="mean")
        return layers[depth].lin_l(means) + layers[depth].lin_r(state[places[:, 0]])

    def on_samples() -> None:
        for batch in train[torch.randperm(len(train), device=device)].split(BATCH):
            learn(states_of(batch, len(layers) - 1), batch)

    return {"GraphSAGE, fan-out 15/10/5, batch 1,024": on_samples, "GraphSAGE on the whole graph": on_the_whole_graph}


def with_a_hub(graph: Dataset) -> Dataset:
    others = np.arange(1, graph.num_nodes)
    return replace(graph, incoming=graph.incoming + two_way(np.zeros_like(others), others, graph.num_nodes))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=170_000)
    nodes = parser.parse_args().nodes
    device = "cuda" if torch.cuda.is_available() else "cpu"
    graph = generate(nodes, degree=14, features=WIDTH, classes=40)
    graph = replace(graph, split=np.where(np.arange(nodes) % 2, TRAIN, VAL).astype(graph.split.dtype))
    with TemporaryDirectory() as name:
        folder = Path(name)
        for kind, each in (("plain", graph), ("hub", with_a_hub(graph))):
            write_shards(each, np.zeros(nodes, np.int32), folder / kind, 1)
        bronx("partition", *typed_tables(folder, nodes // 2, nodes // 8), "--parts=1", "--out", folder / "typed")
        ours, of_hub, of_typed = (
            training.measure(folder / kind, "exact", 1, cores(), epochs=10)["seconds"]
            for kind in ("plain", "hub", "typed")
        )
    times = {"BRONX, exact": ours, "The same with a hub of all nodes": of_hub, "A typed graph of fewer edges": of_typed}
    times |= {name: seconds(finished(epoch, device), at_least=1) for name, epoch in sage_epochs(graph, device).items()}
    print(f"{hardware() if device == 'cpu' else torch.cuda.get_device_name()}; {nodes:,} generated nodes\n")
    rows = [[name, f"{time:.3f} s", f"{time / ours:.1f}×"] for name, time in times.items()]
    print(table(["Model", "Epoch", "Times as long as ours"], rows))


if __name__ == "__main__":
    main()
