"""What a user would write in place of each feature: pandas, pymetis, DuckDB, PyG's GraphSAGE and scikit-learn.

Its uncertainty comes from dropout at prediction time, with as many passes as BRONX takes samples.
"""

import copy
import math
from dataclasses import dataclass
from pathlib import Path

import duckdb
import numpy as np
import pandas as pd
import pymetis
import torch
from scipy.sparse import csr_array
from sklearn import metrics
from sklearn.cluster import KMeans
from torch import Tensor, nn
from torch_geometric.explain import Explainer, GNNExplainer
from torch_geometric.nn import GraphSAGE
from torch_geometric.utils import k_hop_subgraph

from benchmarks.gcn import csr

IMPORTS = "torch, torch_geometric, pandas, pyarrow.parquet"


@dataclass(frozen=True)
class Graph:
    nodes: pd.DataFrame
    incoming: csr_array

    @classmethod
    def of(cls, nodes: pd.DataFrame, edges: pd.DataFrame) -> "Graph":
        ends = [pd.Index(nodes["id"]).get_indexer(edges[end]) for end in ("source", "target")]
        one_way = csr_array((np.ones(len(edges), np.float32), ends), (len(nodes),) * 2)
        return cls(nodes, (one_way + one_way.T).sign())

    @classmethod
    def read(cls, folder: Path) -> "Graph":
        return cls.of(*(pd.read_parquet(folder / f"{name}.parquet") for name in ("nodes", "edges")))

    @property
    def x(self) -> Tensor:
        return torch.tensor(self.nodes.filter(regex=r"^f\d").to_numpy(np.float32))

    def around(self, rows: np.ndarray, hops: int) -> tuple[Tensor, Tensor, Tensor]:
        """Give the features and the edges within so many hops, and where the rows are among them."""
        edge_index = torch.from_numpy(np.stack(self.incoming.nonzero())).long()
        kept, edges, places, _ = k_hop_subgraph(torch.from_numpy(rows), hops, edge_index, relabel_nodes=True)
        return self.x[kept], edges, places


def partition(graph: Graph, parts: int, out: Path) -> None:
    adjacency = pymetis.CSRAdjacency(graph.incoming.indptr, graph.incoming.indices)
    owner = np.asarray(pymetis.part_graph(parts, adjacency).vertex_part) if parts > 1 else np.zeros(len(graph.nodes))
    edges = pd.DataFrame(dict(zip(("destination", "source"), graph.incoming.nonzero(), strict=True)))
    for part in range(parts):
        graph.nodes[owner == part].to_parquet(out / f"nodes-{part}.parquet")
        edges[owner[edges["destination"]] == part].to_parquet(out / f"edges-{part}.parquet")


def summarise_pasts(folder: Path) -> None:
    """Give each example of `timed_scale`'s shop the summaries of its user's purchases. It builds no graph."""
    windows = {"all": "UNBOUNDED", "last_4": "3", "last_16": "15"}
    means = ", ".join(f"avg(amount) OVER (past ROWS {rows} PRECEDING) AS {name}" for name, rows in windows.items())
    for name in ("purchases", "examples"):
        duckdb.read_parquet(str(folder / f"{name}.parquet")).create_view(name)
    duckdb.sql(f"""
        SET threads = 1;
        SELECT * FROM examples e ASOF LEFT JOIN (
            SELECT *, {means}, count(*) OVER past AS n, min(amount) OVER past AS low, max(amount) OVER past AS high
            FROM purchases WINDOW past AS (PARTITION BY "user" ORDER BY "at")
        ) p ON e."user" = p."user" AND e."at" > p."at"
    """).write_parquet(str(folder / "summaries.parquet"))


def train(graph: Graph, layers: int) -> GraphSAGE:
    """Train until the validation loss has not fallen for 40 epochs, as our blocks do."""
    torch.manual_seed(0)
    x, adjacency = graph.x, csr(graph.incoming)
    labels = torch.tensor(graph.nodes["label"].fillna(0).to_numpy(np.int64))
    training, validating = (torch.tensor((graph.nodes["split"] == name).to_numpy()) for name in ("train", "val"))
    model = GraphSAGE(x.shape[1], 64, layers, int(labels.max()) + 1, dropout=0.3)
    optimiser = torch.optim.Adam(model.parameters(), lr=0.01, fused=True)
    best = (math.inf, 0, model)
    for epoch in range(1, 301):
        optimiser.zero_grad()
        nn.functional.cross_entropy(model.train()(x, adjacency)[training], labels[training]).backward()
        optimiser.step()
        if epoch % 5:
            continue
        with torch.no_grad():
            loss = float(nn.functional.cross_entropy(model.eval()(x, adjacency)[validating], labels[validating]))
        if loss < best[0]:
            best = (loss, epoch, copy.deepcopy(model))
        elif epoch - best[1] >= 40:
            break
    return best[2]


@torch.no_grad()
def probabilities(model: GraphSAGE, x: Tensor, edges: Tensor, samples: int) -> np.ndarray:
    return torch.stack([model.train()(x, edges).softmax(1) for _ in range(samples)]).mean(0).numpy()


def predict(model: GraphSAGE, graph: Graph, samples: int) -> pd.DataFrame:
    found = probabilities(model, graph.x, csr(graph.incoming), samples)
    return graph.nodes[["id"]].assign(prediction=found.argmax(1), probabilities=list(found))


def predict_few(model: GraphSAGE, graph: Graph, samples: int, rows: np.ndarray) -> np.ndarray:
    x, edges, places = graph.around(rows, model.num_layers)
    return probabilities(model, x, edges, samples)[places]


def score_edges(model: GraphSAGE, graph: Graph, samples: int) -> pd.DataFrame:
    """Score each edge by how far its ends' predictions agree."""
    found = probabilities(model, graph.x, csr(graph.incoming), samples)
    targets, sources = graph.incoming.nonzero()
    ends = {name: graph.nodes["id"].to_numpy()[rows] for name, rows in (("source", sources), ("target", targets))}
    return pd.DataFrame(ends | {"agreement": np.sum(found[sources] * found[targets], axis=1)})


def evaluate(model: GraphSAGE, graph: Graph, samples: int) -> list[float]:
    testing = (graph.nodes["split"] == "test").to_numpy()
    found = probabilities(model, graph.x, csr(graph.incoming), samples)[testing]
    labels = graph.nodes["label"][testing]
    return [metrics.log_loss(labels, found), metrics.f1_score(labels, found.argmax(1), average="macro")]


def suggest(model: GraphSAGE, graph: Graph, samples: int, count: int) -> np.ndarray:
    found = probabilities(model, graph.x, csr(graph.incoming), samples)
    clusters = KMeans(count, n_init=1, random_state=0).fit(found, sample_weight=1.01 - found.max(1))
    return metrics.pairwise_distances_argmin(clusters.cluster_centers_, found)


def explain(model: GraphSAGE, graph: Graph, row: int) -> Tensor:
    x, edges, places = graph.around(np.array([row]), model.num_layers)
    task = {"mode": "multiclass_classification", "task_level": "node", "return_type": "raw"}
    explainer = Explainer(model, GNNExplainer(), "model", task, "common_attributes", "object")
    return explainer(x, edges, index=int(places)).edge_mask
