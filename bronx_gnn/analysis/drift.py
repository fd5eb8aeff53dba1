"""Comparing a scored graph with the one that a run was trained on, column by column.

Every difference is one of shares of nodes: for numbers, the largest gap between the two cumulative distributions. It
counts as drift when it is large, and larger than two samples of one distribution would show.
"""

import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bronx_gnn.analysis.graph_sample import UNSEEN
from bronx_gnn.runs.profile import Distribution, Profile

ALL = "all nodes"
NEW = "the new nodes"
ASKED = "the nodes asked for"
_QUANTILES = np.linspace(0.025, 0.975, 39)
_MOST_CATEGORIES = 50
_LARGE = {"values": 0.1, "categories": 0.1, "blanks": 0.05, "unseen": 0.05}
_FALSE_ALARMS = 0.01
"""The most that chance may bring to a graph, over all of its columns."""


class Finding(NamedTuple):
    column: str
    aspect: str
    difference: float
    limit: float
    detail: str
    among: str = ALL
    """Which nodes were compared."""

    @property
    def has_drifted(self) -> bool:
        return self.difference > self.limit


def profile_of(sample: Mapping[str, pa.Array]) -> Profile:
    return Profile(columns={name: _distribution(values) for name, values in sample.items() if len(values)})


def compare(profile: Profile, sample: Mapping[str, pa.Array], among: str = ALL) -> list[Finding]:
    findings = []
    for name, before in profile.columns.items():
        if not len(sample.get(name, ())):
            continue
        for aspect, difference, sizes, detail in _differences(before, sample[name]):
            # The bound of Dvoretzky, Kiefer and Wolfowitz, which holds for any distribution.
            odds = 2 * len(_LARGE) * len(profile.columns) / _FALSE_ALARMS
            chance = math.sqrt(math.log(odds) / 2 * sum(1 / max(1, size) for size in sizes))
            findings.append(Finding(name, aspect, difference, _LARGE[aspect] + chance, detail, among))
    return findings


def as_table(findings: list[Finding]) -> pa.Table:
    columns = {name: [getattr(each, name) for each in findings] for name in ("column", "aspect", "has_drifted")}
    return pa.table(columns | {name: [getattr(each, name) for each in findings] for name in Finding._fields[2:]})


def _distribution(values: pa.Array) -> Distribution:
    known = values.drop_null()
    common: dict[str, Any] = {"nodes": len(values), "blank": values.null_count / len(values)}
    if not len(known):
        return Distribution(**common)
    if not pa.types.is_floating(values.type):
        shares = _shares(known)
        commonest = sorted(shares, key=lambda name: (name != UNSEEN, -shares[name], name))[:_MOST_CATEGORIES]
        return Distribution(**common, shares={name: shares[name] for name in commonest})
    numbers = np.sort(known.to_numpy())
    quantiles = np.unique(np.quantile(numbers, _QUANTILES, method="lower"))
    # Just above and just below each, so that neither rounding nor a value that many nodes share hides or feigns a gap.
    margin = 1e-4 * np.maximum(np.abs(quantiles), 1e-30)
    cuts = np.sort(np.concatenate([quantiles - margin, quantiles + margin]))
    return Distribution(**common, cuts=cuts.tolist(), at_most=_at_most(numbers, cuts).tolist())


def _differences(before: Distribution, values: pa.Array) -> Iterator[tuple[str, float, tuple[float, float], str]]:
    blank = values.null_count / len(values)
    yield "blanks", abs(blank - before.blank), (before.nodes, len(values)), _was(blank, before.blank, "blank")
    known = values.drop_null()
    sizes = (before.nodes * (1 - before.blank), len(known))
    if before.cuts and len(known):
        numbers = np.sort(known.to_numpy())
        gap = np.abs(_at_most(numbers, np.array(before.cuts)) - before.at_most).max()
        usual = np.interp([0.1, 0.5, 0.9], before.at_most, before.cuts)
        now = np.quantile(numbers, [0.1, 0.5, 0.9])
        detail = "the median is {1:.3g} and most values lie from {0:.3g} to {2:.3g}".format(*now)
        yield "values", float(gap), sizes, detail + ", against {1:.3g} and {0:.3g} to {2:.3g}".format(*usual)
    elif before.shares and len(known):
        shares = _shares(known)
        unseen = (shares.get(UNSEEN, 0.0), before.shares.get(UNSEEN, 0.0))
        yield "unseen", unseen[0] - unseen[1], sizes, _was(*unseen, "of categories that the run does not know")
        gaps = {name: abs(shares.get(name, 0.0) - share) for name, share in before.shares.items() if name != UNSEEN}
        for name in sorted(gaps, key=gaps.__getitem__)[-1:]:
            yield "categories", gaps[name], sizes, _was(shares.get(name, 0.0), before.shares[name], f'"{name}"')


def _was(now: float, before: float, what: str) -> str:
    return f"{now:.0%} are {what}, against {before:.0%}"


def _at_most(rising: np.ndarray, cuts: np.ndarray) -> np.ndarray:
    return np.searchsorted(rising, cuts, side="right") / len(rising)


def _shares(known: pa.Array) -> dict[str, float]:
    return {each["values"]: each["counts"] / len(known) for each in pc.value_counts(known).to_pylist()}
