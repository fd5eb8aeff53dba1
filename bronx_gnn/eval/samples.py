"""How many samples of the edges a prediction needs."""

FEWEST_SAMPLES = 4
MOST_SAMPLES = 32
_TOLERANCE = 0.005
"""As a share of the NLL."""


def enough_samples(first: float, second: float, together: float, in_each: int = 1) -> int:
    """Give the least power of two whose NLL is near that of endless samples, or the most if the NLLs are NaN.

    The NLL of a mean of n samples exceeds its limit by about c / n. So c follows from the NLLs of two predictions with
    `in_each` samples, and that of their mean.
    """
    excess = in_each * (first + second - 2 * together)
    samples = FEWEST_SAMPLES
    while samples < MOST_SAMPLES and not excess / samples <= _TOLERANCE * abs(together):
        samples *= 2
    return samples
