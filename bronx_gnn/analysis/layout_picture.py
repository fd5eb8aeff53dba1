"""A database's tables and keys as a picture, for the report."""

from collections.abc import Sequence

import numpy as np

from bronx_gnn.config.layout import TableLayout
from bronx_gnn.tasks import plots

_LONGEST = 28
"""Characters of a name."""


def draw_layout(layout: Sequence[TableLayout]) -> bytes:
    """An arrow goes from a table to each that it refers to. Tables with a time of their own are blue."""
    import networkx as nx  # Late, since most runs have no database.

    graph = nx.DiGraph()
    graph.add_nodes_from(table.name for table in layout)
    for table in layout:
        for key in table.keys:
            earlier = graph.get_edge_data(table.name, key.table, {"keys": []})["keys"]
            graph.add_edge(table.name, key.table, keys=[*earlier, key.column[:_LONGEST]])
    places = nx.kamada_kawai_layout(graph.to_undirected())
    side = min(24, 4 + 1.8 * len(layout) ** 0.5)
    figure = plots.new_figure(1.3 * side, side, layout=None)
    axes = figure.add_axes((0, 0, 1, 1), xlim=(-1.3, 1.3), ylim=(-1.2, 1.2))
    axes.set_axis_off()
    style = {"ha": "center", "va": "center", "parse_math": False}
    boxes = {}
    for table in layout:
        own_keys = graph.get_edge_data(table.name, table.name, {"keys": []})["keys"]
        lines = [
            table.name[:_LONGEST],
            *([f"time: {table.time[:_LONGEST]}"] if table.time else []),
            *(f"{each} → itself" for each in own_keys),
        ]
        box = {"boxstyle": "round", "facecolor": "lightblue" if table.time else "whitesmoke"}
        boxes[table.name] = axes.text(
            *places[table.name], "\n".join(lines), fontsize=9, bbox=box, **style
        ).get_bbox_patch()
    for source, target, keys in graph.edges(data="keys"):
        if source != target:
            arrow = {"arrowstyle": "-|>", "color": "grey", "patchA": boxes[source], "patchB": boxes[target]}
            axes.annotate("", places[target], places[source], arrowprops=arrow)
            middle = np.average([places[source], places[target]], axis=0, weights=[0.55, 0.45])
            axes.text(*middle, "\n".join(keys), fontsize=7, backgroundcolor="white", zorder=4, **style)
    return plots.png(figure)
