"""From SOURCE to a graph."""

from dataclasses import replace
from pathlib import Path

from bronx_gnn.config.schema import Data
from bronx_gnn.datasets.catalogue import BENCHMARK, PLANETOID
from bronx_gnn.datasets.download import fetch
from bronx_gnn.datasets.generated import generate
from bronx_gnn.datasets.npz import read_npz
from bronx_gnn.datasets.planetoid import read_planetoid
from bronx_gnn.errors import BadInput, suggest
from bronx_gnn.graph.whole import Graph

NAMES = ("generated", *PLANETOID, *BENCHMARK)


def name_of(source: str) -> str:
    """What the graph is called, and so which preset is its own."""
    return source.lower() if source.lower() in NAMES else Path(source).name


def absolute(source: str) -> str:
    """The same source, written so that it means the same from any folder."""
    path = Path(source).expanduser()
    return source.lower() if source.lower() in NAMES else str(path.resolve()) if path.exists() else source


def load(data: Data) -> Graph:
    graph = _read(data)
    if data.features == "none":
        return replace(graph, features=None)
    if graph.features is None:
        raise BadInput(f"{data.source} has no node features. To learn from labels alone, set data.features=none.")
    return graph


def _read(data: Data) -> Graph:
    name, path = data.source.lower(), Path(data.source).expanduser()
    if name == "generated":
        return generate(split_seed=data.split_seed)
    if name in PLANETOID:
        return read_planetoid(fetch(PLANETOID[name]), name)
    if name in BENCHMARK:
        [file] = BENCHMARK[name].blob_ids
        return read_npz(fetch(BENCHMARK[name]) / file, name, data.split_seed)
    if path.is_file() and path.suffix.lower() == ".npz":
        return read_npz(path, path.name, data.split_seed)
    if path.exists():
        raise BadInput(f"{path} is not an .npz file or a folder of shards. Give one of those, or a data set's name.")
    if path.suffix or len(path.parts) > 1:
        raise BadInput(f"{path} does not exist. Check the path.")
    raise BadInput(f'There is no data set "{data.source}". {suggest(name, NAMES)}')
