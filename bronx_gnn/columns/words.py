"""Text as counts of its words, hashed into buckets. It needs no vocabulary, so a new word costs no new feature."""

import unicodedata

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy.sparse import csr_array

_BETWEEN_WORDS = r"[^\pL\pM\pN]+"
_UNSPACED = r"([\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}])"
"""Scripts that put no space between words. Each of their characters counts as one."""
_HASH_KEY = "bronx-word-keys."
_FEWEST_BUCKETS = 256
_MOST_BUCKETS = 1 << 15
_BUCKETS_FOR_A_WORD = 4


def buckets_for(text: pa.Array) -> int:
    """A power of two at which few words share a bucket."""
    wanted = _BUCKETS_FOR_A_WORD * pc.count_distinct(pc.list_flatten(_words(text))).as_py()
    return min(_MOST_BUCKETS, max(_FEWEST_BUCKETS, 1 << wanted.bit_length()))


def hashed_words(text: pa.Array, buckets: int) -> csr_array:
    """The log of one more than each count, in rows of length 1. A blank is a row of zeros."""
    import pandas as pd

    lists = _words(text)
    is_word = pc.not_equal(pc.list_flatten(lists), "")
    words = pc.list_flatten(lists).filter(is_word).dictionary_encode()
    rows = pc.list_parent_indices(lists).filter(is_word).to_numpy()
    hashes = pd.util.hash_array(words.dictionary.to_numpy(False), hash_key=_HASH_KEY, categorize=False)
    columns = (hashes % buckets).astype(np.int32)[words.indices.to_numpy()]
    counts = csr_array((np.ones(len(rows), np.float32), (rows, columns)), shape=(len(text), buckets)).log1p()
    counts.data /= np.repeat(np.sqrt(counts.power(2).sum(axis=1)), np.diff(counts.indptr))
    return counts


def _words(text: pa.Array) -> pa.Array:
    # Arrow's own normalisation does not compose letters.
    plain = pa.array([unicodedata.normalize("NFKC", cell or "") for cell in text.to_pylist()], text.type)
    spaced = pc.replace_substring_regex(pc.utf8_lower(plain), _UNSPACED, r" \1 ")
    return pc.split_pattern_regex(spaced, _BETWEEN_WORDS)
