"""The names of kinds and relations, which match whatever their letter case."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from bronx_gnn.errors import BadInput
from bronx_gnn.graph.categories import canonical
from bronx_gnn.tables.cells import Cells

MOST_NAMES = 1000


class Names:
    """A growing list, in which each name keeps its first spelling."""

    def __init__(self, known: Sequence[str] = ()) -> None:
        self.spellings: list[str] = []
        self._positions: dict[str, int] = {}
        for name in known:
            self.position(name)

    def position(self, name: str) -> int:
        [key] = canonical(pa.array([name])).to_pylist()
        if key not in self._positions:
            self._positions[key] = len(self.spellings)
            self.spellings.append(name)
        return self._positions[key]

    def spelling(self, name: str) -> str:
        return self.spellings[self.position(name)]

    def of_cells(self, cells: Cells, noun: str) -> np.ndarray:
        """Give the position of each cell's name."""
        cells.require(cells.text.is_valid(), f"is blank. Give the row a {noun}, or remove it.")
        encoded = cells.text.dictionary_encode()
        names = encoded.dictionary.to_pylist()
        if len(names) > MOST_NAMES:
            raise BadInput(
                f"{cells.name} has {len(names):,} {noun}s, and the limit is {MOST_NAMES:,}. Check the column."
            )
        positions = {name: self.position(name) for name in sorted(names)}
        return np.array([positions[name] for name in names], np.int16)[encoded.indices.to_numpy()]
