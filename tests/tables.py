"""Users' tables, and what is read from them."""

import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.sparse import csr_array

from benchmarks.shards import ByNode
from bronx_gnn.config.resolve import SettingsSources
from bronx_gnn.config.schema import Data, Settings
from bronx_gnn.graph.local import SparseRows
from bronx_gnn.partition.read.decode import Decoder
from bronx_gnn.pipeline.source import Inputs, Source
from tests.graphs import make_shards

NODES = """\
id,name,age,score,member,city,label
007,Zoë Adams,31,0.5,true,Köln,spam
NA,Bo Li,45,1.25,false,"Paris, TX",ham
9999999999999999999,Cy Dow,,-2.75,true,Köln,
d,Di Eco,28,1000.5,false,Oslo,spam
e,Ed Fay,60,3.0,true,Oslo,ham
"""
EDGES = """\
source,target,weight
007,NA,1.5
NA,9999999999999999999,2.0
d,e,0.25
e,007,4.0
"""
FLAGS = ("--edges", "edges.csv", "--nodes", "nodes.csv", "--label", "label")


def write(nodes=NODES, edges=EDGES, encoding="utf-8"):
    for name, content in (("nodes.csv", nodes), ("edges.csv", edges)):
        Path(name).write_bytes(content if isinstance(content, bytes) else content.encode(encoding))


def read_sections(like=None, **options):
    """Options are `tables.*` settings, or with a prefix of `data_`, `data.*` ones."""
    given = {"edges": "edges.csv", "nodes": "nodes.csv", "label": "label"} | options
    flags = {
        key.replace("_", ".", 1) if key.startswith("data_") else f"tables.{key}": value for key, value in given.items()
    }
    return Source.find(SettingsSources.checked(None, {}, flags), Inputs(like=like)).graphs().sections


def read(like=None, **options):
    [graph] = read_sections(like, **options)
    return ByNode(graph)


def splits(**options):
    """In the order of the rows."""
    examples = [graph.examples for graph in read_sections(observe="all", **options)]
    rows = np.concatenate([each.columns["index"] for each in examples])
    return np.concatenate([each.split for each in examples])[rows.argsort()].tolist()


def facts(graph):
    """Everything that training depends on."""
    with tempfile.TemporaryDirectory() as folder:
        shards = make_shards(graph, folder)
        nodes = Decoder(shards, shards.manifest.graph_schema, Settings(data=Data(scaling="none"))).nodes([("nodes", 0)])
    features = nodes[nodes.ids.argsort()].features
    if isinstance(features, SparseRows):
        features = csr_array((features.values, features.pattern.columns, features.pattern.offsets)).toarray()
    return {
        "ids": graph.ids.to_pylist(),
        "edges": graph.incoming.toarray().tolist(),
        "features": None if features is None else features.tolist(),
        "labels": [graph.classes[at] if at >= 0 else None for at in graph.labels],
        "split": graph.split.tolist(),
    }


def frames(graph, seed=0):
    """A graph as an edge table and a node table, with text ids and the rows shuffled."""
    ids, pairs = np.array([f"n{number:04}" for number in range(graph.num_nodes)]), graph.incoming.tocoo()
    features = graph.features.toarray() if hasattr(graph.features, "toarray") else graph.features
    nodes = pd.DataFrame(features).add_prefix("f")
    known = {
        "id": ids,
        "label": [f"c{label}" for label in graph.labels],
        "part": np.array(["train", "val", "test", ""])[graph.split],
    }
    edges = pd.DataFrame({"from": ids[pairs.col], "to": ids[pairs.row]})[pairs.row < pairs.col]
    nodes = pd.concat([pd.DataFrame(known), nodes], axis=1)
    return edges.sample(frac=1, random_state=seed), nodes.sample(frac=1, random_state=seed)


def save(edges, nodes):
    write(nodes.to_csv(index=False), edges.to_csv(index=False))


def probabilities_by_id(predictions):
    ids = predictions["node_id"].astype(str)
    return pd.DataFrame(np.stack(predictions["probabilities"]), ids).sort_index()
