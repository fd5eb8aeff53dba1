"""Where the named data sets come from, pinned to a commit and to each file's git blob id."""

from dataclasses import dataclass

from bronx_gnn.graph.whole import Size


@dataclass(frozen=True)
class Remote:
    folder: str
    """Its place under `BRONX_DATA`."""
    url: str
    """The address of the folder that holds its files."""
    blob_ids: dict[str, str]
    has_own_checksums: bool = False
    """Whether reading a file shows any damage. A copy on disk is then not held to the bytes of the download."""


_PLANETOID_URL = "https://raw.githubusercontent.com/kimiyoung/planetoid/af6abf468a772cc055bec88c52e4d6f51b7c37e3/data"
_PLANETOID_FILES = {
    "cora": {
        "allx": "44d53b1fece343538e45592caac521d73c6f98d6",
        "ally": "04fbd0b083d09341fcf16b395c642329637f0542",
        "tx": "6e856d777401ee15dc8619db76c97d0a40ba2d60",
        "ty": "da1734ab670b5c8ecee78a9c30b35566df916f4b",
        "y": "58e30ef120d3553cfaac33ff28c6b5436dbef661",
        "graph": "4d3bf85dfc8b1c105a2c995597a1b3eed6947925",
        "test.index": "ded8092db4cd767a367eebe09003b954a5316f24",
    },
    "citeseer": {
        "allx": "592091071ac35b78599c722d0e60b1c655711728",
        "ally": "7503f81a0b6ac1cc21cb5a97073542a6b1dfe99c",
        "tx": "b2aff18aa1fc6f4f5e8c64db7643b59b24e42584",
        "ty": "3795f79df0cd1123f4478b77c148a5fbacc4cefb",
        "y": "e857ac49b611da98e101a068cf4855350274f68a",
        "graph": "a01dca663d0103c130f525017a4a9c313037e286",
        "test.index": "62d9e3d5ed53c66b069125af98529d76c70d9b3e",
    },
    "pubmed": {
        "allx": "3b86bccf08111c37c632a9dd8ab63db25ea76361",
        "ally": "4c8bcdc80882dd225fe4dd4fafd723baa616ac97",
        "tx": "eee4f3c988fde0da87a9ec7b01ca5e7863c1b1f1",
        "ty": "225a0bb9bb6430e3925d04688daf6a0da964c07a",
        "y": "e86670576c85340eeb2271b3c918bfa89322b2cf",
        "graph": "76eb87e628a6b9d43fc31ea42c8c6c8f3e52b404",
        "test.index": "41f6befcb7750cc4858cb852f2b349a9598cb2f4",
    },
}
PLANETOID = {
    name: Remote(name, _PLANETOID_URL, {f"ind.{name}.{suffix}": blob_id for suffix, blob_id in files.items()})
    for name, files in _PLANETOID_FILES.items()
}

_NPZ_URL = "https://raw.githubusercontent.com/shchur/gnn-benchmark/1e72912a0810cdf27ae54fd589a3b43358a2b161/data/npz"
_NPZ_FILES = {
    "coauthor-cs": {"ms_academic_cs.npz": "9bdd7da943d86b74297e8d32e99eb64245b52835"},
    "amazon-photo": {"amazon_electronics_photo.npz": "97323743cb56aca9dd611f5b4b46862c1c9c6bd9"},
}
BENCHMARK = {name: Remote(name, _NPZ_URL, files, has_own_checksums=True) for name, files in _NPZ_FILES.items()}

OGB_SIZES = {
    "ogbn-arxiv": Size(169_343, 2 * 1_166_243, 169_343 * 128),
    "ogbn-products": Size(2_449_029, 2 * 61_859_140, 2_449_029 * 100),
    "ogbn-papers100m": Size(111_059_956, 2 * 1_615_685_872, 111_059_956 * 128),
}
"""As published, so that a graph which cannot fit is refused before it is downloaded."""
