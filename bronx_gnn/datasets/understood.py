"""The lines in which a reader of tables says what it understood."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow.compute as pc

from bronx_gnn import console
from bronx_gnn.datasets.node_values import Labels, NodeRows
from bronx_gnn.graph.categories import canonical
from bronx_gnn.graph.split import SPLITS
from bronx_gnn.graph.whole import RawFeatures
from bronx_gnn.storage.location import locate
from bronx_gnn.tasks.base import task_class

Line = tuple[str, str]
"""A title and its text."""


def say(lines: Iterable[Line], notes: Iterable[str]) -> None:
    every = [*lines, *(("note", note) for note in notes)]
    console.say("\n".join(f"{title:9}{text}" for title, text in every))


def of_labels(nodes: NodeRows, labels: Labels, count: int) -> list[Line]:
    """`count` is that of the nodes which could have one."""
    label_format = task_class(labels.schema.task).format
    known = labels.values[label_format.labelled(labels.values)]
    summary = "all blank"
    if len(known):
        blank = count - len(known)
        summary = label_format.summarise(known, labels.schema.classes) + (f"; {blank:,} unlabelled" if blank else "")
    sizes = ", ".join(f"{np.sum(labels.split == code):,} {name}" for code, name in enumerate(SPLITS))
    return [
        ("label", f"{console.listing(nodes.label_columns)}: {summary}" if nodes.label_columns else "none"),
        ("split", f"{sizes} ({labels.how_split})"),
    ]


def of_features(features: RawFeatures, file: Any) -> list[str]:
    by_kind = defaultdict(list)
    for column, values in features.columns:
        size = pc.count_distinct(canonical(values)).as_py() if column.is_categorical else column.length
        remarks = {f" ({size:,})": column.holds_text or column.kind == "list", " (blanks filled)": column.marks_missing}
        by_kind[column.kind].append(column.name + "".join(remark for remark, applies in remarks.items() if applies))
    lines = [f"{kind}: {console.listing(names)}" for kind, names in by_kind.items()]
    if features.matrix is not None:
        lines.append(
            f"{features.matrix.shape[1]:,} from {locate(file).name if isinstance(file, str) else 'the matrix'}"
        )
    return lines
