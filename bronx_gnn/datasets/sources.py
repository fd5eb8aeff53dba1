"""From SOURCE to a graph."""

from dataclasses import replace
from pathlib import Path

from bronx_gnn.config import resolve
from bronx_gnn.config.dotted import Flat
from bronx_gnn.config.layout import is_server
from bronx_gnn.config.named_files import named_files
from bronx_gnn.config.schema import Data, Settings
from bronx_gnn.datasets import npz, ogb_folder, ogb_package, ogb_typed
from bronx_gnn.datasets.catalogue import BENCHMARK, OGB_SIZES, PLANETOID
from bronx_gnn.datasets.dataset import Dataset
from bronx_gnn.datasets.download import data_folder, fetch, fetch_archive
from bronx_gnn.datasets.generated import generate
from bronx_gnn.datasets.planetoid import read_planetoid
from bronx_gnn.errors import BadInput, suggest
from bronx_gnn.graph.split import NONE
from bronx_gnn.graph.whole import Size
from bronx_gnn.graph.workspace import IN_MEMORY, Workspace
from bronx_gnn.storage.location import Downloads, Location, locate

NAMES = ("generated", *PLANETOID, *BENCHMARK, *OGB_SIZES)


def is_name(source: str) -> bool:
    return source.lower() in NAMES or source == resolve.TABLES


def name_of(given: Flat, downloads: Downloads) -> str:
    """Give the graph's name, which says which preset is its own."""
    source = given["data.source"]
    if source == resolve.TABLES:
        keys = ("tables.examples", "tables.nodes", "tables.edges")
        files = (file for key in keys for _, file in named_files(given.get(key)))
        database = (given.get("tables.database") or source).partition("?")[0].rpartition("/")[2]
        return next((locate(file).name for file in files), database if not is_name(database) else source)
    if is_name(source):
        return source
    path = downloads.local(locate(source))
    return ogb_folder.name_of(path) if path.is_dir() else path.name


def absolute_paths(given: Flat) -> Flat:
    """Give the settings that say where the graph is, in a form that means the same from any folder."""
    paths = {key: _absolute_files(given.get(key)) for key in resolve.PATHS[:-1]}
    database = given.get("tables.database") or None
    paths["tables.database"] = database if database is None or is_server(database) else str(locate(database).resolve())
    return paths | {"data.source": absolute(given["data.source"]) if given.get("data.source") else None}


def _absolute_files(given: str | list[str] | None) -> str | list[str] | None:
    named = named_files(given or None)
    files = [absolute(file) if name is None else f"{name}={absolute(file)}" for name, file in named]
    return files[0] if len(files) == 1 else files or None


def absolute(source: str) -> str:
    if is_name(source):
        return source.lower()
    path = locate(source)
    return str(path.resolve()) if path.exists() else source


def size_of(settings: Settings, downloads: Downloads) -> Size | None:
    """Bound the graph's size without loading it or downloading a named one. None for tables and the small sets."""
    data = settings.data
    name = data.source.lower()
    path = downloads.local(locate(data.source))
    with_features = data.features != "none"
    if name in OGB_SIZES:
        path = data_folder() / _ogb_folder_name(name)
        if not ogb_folder.is_ogb_folder(path):
            return OGB_SIZES[name] if with_features else OGB_SIZES[name]._replace(feature_values=0)
    elif is_name(name):
        return None
    if ogb_folder.is_typed(path):
        return ogb_typed.size_of(path)
    if ogb_folder.is_ogb_folder(path):
        return ogb_folder.size_of(path, with_features=with_features)
    return npz.size_of(path, with_features=with_features) if _is_npz(path) else None


def files_of(paths: Flat) -> list[Location]:
    """List the files and folders that the settings `resolve.PATHS` name."""
    source = paths["data.source"]
    if source == resolve.TABLES:
        return resolve.table_files(paths)
    if source in OGB_SIZES:
        return [data_folder() / _ogb_folder_name(source)]
    return [] if is_name(source) else [locate(source)]


def typed_ogb_folder(data: Data, downloads: Downloads) -> Path | None:
    """Give the folder, if SOURCE is one in OGB's heterogeneous layout."""
    path = downloads.local(locate(data.source))
    return path if not is_name(data.source) and ogb_folder.is_typed(path) else None


def load(data: Data, downloads: Downloads | None = None, workspace: Workspace = IN_MEMORY) -> Dataset:
    downloads = downloads or Downloads()
    graph = _read(data, downloads.local(locate(data.source)), workspace)
    if data.task != "classification":
        raise BadInput(f"{data.source} is for classification. data.task={data.task} is for tables.")
    unlabelled = (graph.split != NONE) & (graph.labels == NONE)
    if unlabelled.any():
        raise BadInput(f"{graph.name}: node {unlabelled.argmax()} is in a split but has no label. Give it one.")
    if data.features == "none":
        return graph if graph.features is None else replace(graph, features=None)
    if graph.features is None:
        raise BadInput(f"{data.source} has no node features. To learn from labels alone, set data.features=none.")
    return graph


def _read(data: Data, path: Path, workspace: Workspace) -> Dataset:
    name = data.source.lower()
    with_features = data.features != "none"
    if name == "generated":
        return generate(split_seed=data.split_seed)
    if name in PLANETOID:
        return read_planetoid(fetch(PLANETOID[name]), name)
    if name in BENCHMARK:
        [file] = BENCHMARK[name].blob_ids
        return npz.read_npz(fetch(BENCHMARK[name]) / file, name, data.split_seed, with_features=with_features)
    if name in OGB_SIZES:
        url = ogb_package.catalogue()[name]["url"].replace("http://", "https://")
        folder = fetch_archive(url, _ogb_folder_name(name))
        return ogb_folder.read_ogb(folder, with_features=with_features, workspace=workspace)
    if _is_npz(path):
        return npz.read_npz(path, path.name, data.split_seed, with_features=with_features, workspace=workspace)
    if ogb_folder.is_ogb_folder(path):
        return ogb_folder.read_ogb(path, with_features=with_features, workspace=workspace)

    ogb_folder.check_supported(name)
    if path.exists():
        raise BadInput(f"{path} is not an .npz file, an OGB folder or shards. Give one of those, or a data set's name.")
    if path.suffix or len(path.parts) > 1:
        raise BadInput(f"{path} does not exist. Check the path.")
    raise BadInput(f'There is no data set "{data.source}". {suggest(name, NAMES)}')


def _is_npz(path: Path) -> bool:
    return path.is_file() and path.suffix.lower() == ".npz"


def _ogb_folder_name(name: str) -> str:
    return ogb_package.catalogue()[name]["name"].replace("-", "_")
