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
    """Choose a number of buckets: a power of two at which few words share one."""
    _, pieces = _pieces(text)
    wanted = _BUCKETS_FOR_A_WORD * pc.count_distinct(pc.list_flatten(_words(pieces))).as_py()
    return min(_MOST_BUCKETS, max(_FEWEST_BUCKETS, 1 << wanted.bit_length()))


def hashed_words(text: pa.Array, buckets: int) -> csr_array:
    """Give log(1 + count) of each cell's hashed words, in rows of length 1. A blank is a row of zeros."""
    import pandas as pd

    of_cells, pieces = _pieces(text)
    lists = _words(pieces)
    words = pc.list_flatten(lists)
    hashes = pd.util.hash_array(words.to_numpy(False), hash_key=_HASH_KEY, categorize=False)
    is_word = pc.not_equal(words, "").to_numpy(False).astype(np.float32)
    of_pieces = csr_array((is_word, (hashes % buckets).astype(np.int32), lists.offsets), (len(pieces), buckets))
    counts = (of_cells @ of_pieces).sorted_indices().log1p()
    counts.data /= np.repeat(np.sqrt(counts.power(2).sum(axis=1)), np.diff(counts.indptr))
    return counts


def _pieces(text: pa.Array) -> tuple[csr_array, pa.Array]:
    """Split at spaces, and count each distinct piece in each cell. The slow patterns then see each piece only once."""
    lists = pc.ascii_split_whitespace(text.fill_null(""))
    pieces = pc.list_flatten(lists).dictionary_encode()
    ones = np.ones(len(pieces), np.float32)
    return csr_array((ones, pieces.indices, lists.offsets), (len(text), len(pieces.dictionary))), pieces.dictionary


def _words(text: pa.Array) -> pa.Array:
    # Arrow's own normalisation does not compose letters.
    plain = pa.array([unicodedata.normalize("NFKC", cell) for cell in text.to_pylist()], text.type)
    spaced = pc.replace_substring_regex(pc.utf8_lower(plain), _UNSPACED, r" \1 ")
    return pc.split_pattern_regex(spaced, _BETWEEN_WORDS)
