"""The test accuracies that the paper prints."""

DATASETS = ("cora", "citeseer", "pubmed", "coauthor-cs", "amazon-photo")
PRESET_ROWS = {"bronx-paper": "paper", "bronx-defaults": "none"}
"""Rows for BRONX under another `--preset` than `tuned`."""

_TABLE_1 = {
    "gcn": (81.5, 70.3, 79.0, 91.1, 91.2),  # The last is printed as 01.2.
    "sgc": (),
    "fastgcn": (),
    "gat": (83.0, 72.5, 79.0, 91.3, 90.9),
    "grand-diffusion": (84.7, 73.6, 81.0, 92.9, 92.4),
    "dropedge": (82.8, 72.3, 79.6),
    "gdc": (82.2, 71.7),
    "grand-random": (85.4, 75.4, 82.7),
    "bronx-defaults": (),
    "bronx-paper": (85.5, 74.3, 83.0, 94.5, 92.8),
    "bronx": (85.5, 74.3, 83.0, 94.5, 92.8),
}
_ABLATION = {
    "bronx-mle": (83.5,),
    "bronx-prior": (80.1,),
    "bronx-plain-prior": (83.0,),
    "bronx-weights": (81.5,),
    "bronx": (85.5,),
}

MODELS = {"table1": tuple(_TABLE_1), "ablation": tuple(_ABLATION)}


def accuracy(model: str, dataset: str) -> float | None:
    """Give the published accuracy, in percent."""
    return dict(zip(DATASETS, (_ABLATION | _TABLE_1).get(model, ()), strict=False)).get(dataset)
