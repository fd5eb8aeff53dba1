"""`bronx reproduce theory`: the experiments of `theory`, as a page with pictures."""

from typing import Any

import networkx
import numpy as np
import scipy.sparse.csgraph
import torch
from scipy.sparse import csr_array

from bronx_gnn.datasets.dataset import Dataset
from bronx_gnn.diffusion.public import diffuse
from bronx_gnn.reproduce import theory
from bronx_gnn.reproduce.pages import THEORY_PICTURES, THEORY_START
from bronx_gnn.storage import files
from bronx_gnn.storage.location import Location
from bronx_gnn.tasks.plots import new_figure, png

_SCALE = 3.0
_SCALES = (0.0, 0.5, 1.0, 3.0)
_SAMPLES = 400_000


def write_theory(out: Location, graph: Dataset) -> str:
    """`graph` is for Figure 2. Gives the page."""
    club = networkx.karate_club_graph()
    incoming = csr_array(networkx.to_scipy_sparse_array(club, weight=None))
    figures = (
        (f"Theorem 3 and Figure 2: Dirichlet energy on {graph.name}", _energy(graph)),
        ("Theorem 4: Jacobians on Zachary's karate club", _jacobians(incoming)),
        ("Figure 3: the karate club, rewired by the diffusion", _rewiring(club, incoming)),
        ("Figure 4: the logit-normal", _densities()),
    )
    pictures = dict(zip(THEORY_PICTURES, figures, strict=True))
    sections = (f"## {title}\n\n![{title}]({name}.png)\n" for name, (title, _) in pictures.items())
    page = "\n".join([_rings(), _multisets(), *sections])
    files.write(out / "theory.md", page)
    for name, (_, figure) in pictures.items():
        files.write(out / f"{name}.png", png(figure))
    return page


def _with_error(samples: np.ndarray) -> str:
    return f"{samples.mean():.3f} ± {samples.std() / np.sqrt(len(samples)):.3f}"


def _rings() -> str:
    lines = [
        THEORY_START,
        "",
        "Mean output after 6 layers, with its standard error.",
        "",
    ]
    lines += ["| Edge sample | Ring of 3 | Ring of 6 |", "| --- | --- | --- |"]
    for title, shared in (("One for all layers", True), ("Drawn again for each", False)):
        means = (_with_error(theory.ring_outputs(size, 6, _SCALE, _SAMPLES, shared=shared)) for size in (3, 6))
        lines.append(f"| {title} | {' | '.join(means)} |")
    return "\n".join(lines) + "\n"


def _multisets() -> str:
    lines = [
        "## Theorem 2: one sum separates multisets",
        "",
        "| Multiset | Sum | Mean of ReLU(noisy sum − 4) |",
        "| --- | --- | --- |",
    ]
    for multiset in ((4.0,), (1.0, 3.0), (2.0, 2.0), (1.0, 1.0, 2.0)):
        activated = np.maximum(theory.aggregate(multiset, _SCALE, _SAMPLES) - 4, 0)
        lines.append(
            f"| {', '.join(f'{each:g}' for each in multiset)} | {sum(multiset):g} | {_with_error(activated)} |"
        )
    return "\n".join(lines) + "\n"


def _one_panel(**labels: Any) -> tuple[Any, Any]:
    figure = new_figure(5.2, 3.6)
    return figure, figure.subplots(subplot_kw=labels)


def _energy(graph: Dataset) -> Any:
    assert graph.features is not None
    # A random projection keeps distances, and so the energy, at a fraction of the cost.
    x = graph.features @ np.random.default_rng(0).standard_normal((graph.features.shape[1], 32)) / np.sqrt(32)
    figure, axes = _one_panel(xlabel="layers", ylabel="Dirichlet energy", yscale="log")
    for scale in _SCALES:
        axes.plot(theory.dirichlet_energies(graph.incoming, x, 10, scale, 20), "o-", label=f"noise {scale:g}")
    axes.legend(frameon=False)
    return figure


def _jacobians(incoming: csr_array) -> Any:
    hops = scipy.sparse.csgraph.shortest_path(incoming)
    figure, axes = _one_panel(xlabel="hops between the nodes", ylabel="mean Jacobian through 8 layers", yscale="log")
    for scale in _SCALES:
        mean = theory.jacobians(incoming, 8, scale, 500)
        axes.plot([mean[hops == each].mean() for each in range(int(hops.max()) + 1)], "o-", label=f"noise {scale:g}")
    axes.legend(frameon=False)
    return figure


def _rewiring(club: Any, incoming: csr_array) -> Any:
    """Diffusing the identity gives how much of each node reaches each other one."""
    ends = torch.from_numpy(np.stack(theory.symmetric(incoming).nonzero()))
    nodes = len(club)
    weights = torch.from_numpy(theory.draw(np.random.default_rng(0), (ends.shape[1], 3), _SCALE))
    reach = diffuse(ends, weights, torch.eye(nodes, dtype=torch.float64).unsqueeze(1).expand(-1, 3, -1), 3.0).numpy()
    matrices = [incoming.toarray() / 8, *(np.where(each > 0.04, each, 0) for each in reach.transpose(1, 0, 2))]
    figure = new_figure(12, 3.2)
    places = networkx.spring_layout(club, seed=0)
    for axes, matrix, title in zip(
        figure.subplots(1, 4), matrices, ("graph", "sample 1", "sample 2", "sample 3"), strict=True
    ):
        for v, u in np.argwhere(matrix):
            axes.plot(*np.stack([places[u], places[v]]).T, color="grey", linewidth=6 * matrix[v, u], alpha=0.5)
        colours = ["C0" if club.nodes[node]["club"] == club.nodes[0]["club"] else "C1" for node in club]
        axes.scatter(*np.stack(list(places.values())).T, c=colours, s=25, zorder=3)
        axes.set_title(title)
        axes.set_axis_off()
    return figure


def _densities() -> Any:
    weight = np.linspace(0.002, 0.998, 499)
    figure, axes = _one_panel(xlabel="edge weight", ylabel="density", ylim=(0, 5))
    for mean, scale in ((0, 0.4), (0, 1), (1, 1), (0, 3)):
        axes.plot(weight, theory.logit_normal_density(weight, mean, scale), label=f"mean {mean}, scale {scale}")
    axes.legend(frameon=False, fontsize="small", loc="upper center", ncols=2)
    return figure
