"""How many samples of the edges a prediction needs."""

from collections.abc import Callable

FEWEST_SAMPLES = 4
MOST_SAMPLES = 32
_TOLERANCE = 0.005
"""As a share of the NLL."""


def enough_samples(nll_with: Callable[[int], float | None]) -> int:
    """Give the least power of two whose NLL is near that of endless samples.

    The NLL of a mean of n samples exceeds its limit by about c / n, so those of 1 and 2 samples give c.
    """
    one, two = nll_with(1), nll_with(2)
    if one is None or two is None:
        return MOST_SAMPLES
    excess = 2 * (one - two)
    samples = FEWEST_SAMPLES
    while samples < MOST_SAMPLES and excess / samples > _TOLERANCE * abs(two):
        samples *= 2
    return samples
