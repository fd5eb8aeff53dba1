"""A set of ordered pairs of nodes."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from bronx_gnn.graph.rows import distinct


def codes_of(sources: np.ndarray, destinations: np.ndarray) -> np.ndarray:
    return sources.astype(np.int64) << 32 | destinations


def ends_of(codes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return codes >> 32, codes & 0xFFFFFFFF


@dataclass(frozen=True)
class PairSet:
    codes: np.ndarray
    """Rising."""

    _counts: dict[int, np.ndarray] = field(default_factory=dict, repr=False)

    @classmethod
    def of(cls, sources: np.ndarray, destinations: np.ndarray) -> "PairSet":
        return cls(distinct(codes_of(sources, destinations)))

    @cached_property
    def ends(self) -> tuple[np.ndarray, np.ndarray]:
        return ends_of(self.codes)

    def __or__(self, other: "PairSet") -> "PairSet":
        return PairSet(distinct(np.concatenate([self.codes, other.codes])))

    def both_ways(self) -> "PairSet":
        return self | PairSet.of(*self.ends[::-1])

    def has(self, sources: np.ndarray, destinations: np.ndarray) -> np.ndarray:
        codes = codes_of(sources, destinations)
        if not len(self.codes):
            return np.zeros(len(codes), bool)
        return self.codes.take(np.searchsorted(self.codes, codes), mode="clip") == codes

    def counts(self, end: int, nodes: int) -> np.ndarray:
        """Count the pairs that have each node as that end."""
        if end not in self._counts:
            self._counts[end] = np.bincount(self.ends[end], minlength=nodes).astype(np.int32)
        return self._counts[end]
