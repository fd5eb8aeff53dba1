"""The keys by which nodes and edges find their noise."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from jaxtyping import Int, Int64
from torch import Tensor

from bronx_gnn.graph.categories import as_text

_OWN_KEY = r"^(0|[1-9][0-9]{0,8})$"
_HASH_KEY = "bronx-node-keys."
_IDS_AT_ONCE = 1 << 20


def node_keys(ids: pa.Array) -> np.ndarray:
    """A key for each id, which depends on no other id, nor on whether ids are stored as numbers or as text.

    A whole number below a billion is its own key, so a graph without ids is keyed by row. Any other id is hashed.
    """
    import pandas as pd

    if pa.types.is_integer(ids.type) and len(ids) and 0 <= pc.min(ids).as_py() <= pc.max(ids).as_py() < 10**9:
        return ids.cast(pa.int64()).to_numpy()
    keys = np.empty(len(ids), np.int64)
    for start in range(0, len(ids), _IDS_AT_ONCE):
        text = as_text(ids[start : start + _IDS_AT_ONCE])
        is_own = pc.match_substring_regex(text, _OWN_KEY).to_numpy(zero_copy_only=False)
        others = text.filter(~is_own).to_numpy(zero_copy_only=False)
        chunk = keys[start : start + _IDS_AT_ONCE]
        chunk[is_own] = text.filter(is_own).cast(pa.int64()).to_numpy()
        chunk[~is_own] = pd.util.hash_array(others, hash_key=_HASH_KEY, categorize=False).view(np.int64)
    return keys


def mixed_keys(keys: np.ndarray, *others: np.ndarray) -> np.ndarray:
    """Give a key for each row of some keys and some other 64-bit numbers, such as times."""
    import pandas as pd

    for values in others:
        keys = pd.util.hash_array(
            pd.util.hash_array(keys.view(np.uint64)) + np.ascontiguousarray(values).view(np.uint64)
        )
    return keys.view(np.int64)


def keys_within_kinds(keys: np.ndarray, kinds: np.ndarray, names: list[str]) -> np.ndarray:
    """Keys that differ for nodes of two kinds with one id. `kinds` are positions among `names`."""
    import pandas as pd

    of_kinds = pd.util.hash_array(np.array(names, object), hash_key=_HASH_KEY, categorize=False)
    return pd.util.hash_array(keys.view(np.uint64) + of_kinds[kinds]).view(np.int64)


def pair_keys(first: Int[Tensor, " n"], second: Int[Tensor, " n"]) -> Int64[Tensor, " n"]:
    """A key for each ordered pair. The sum wraps around, which for hashed keys does no harm."""
    return (first.long() << 32).add_(second)
