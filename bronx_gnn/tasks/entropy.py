"""What normal noise in the logits does to probabilities and to the two parts of their entropy, in closed form."""

import math

from torch import Tensor

_LEAST_ENTROPY = 1e-12


def flattening(variance: Tensor) -> Tensor:
    """Give what log odds are multiplied by, to average over noise of this variance in them (MacKay 1992)."""
    return (1 + math.pi / 8 * variance).rsqrt()


def aleatoric_share(aleatoric: Tensor, entropy: Tensor) -> Tensor:
    return (aleatoric / entropy).nan_to_num(1.0).clamp(0, 1)


def share_left(entropy: Tensor, variance: Tensor, information: Tensor) -> Tensor:
    """Give the share of the entropy that is no fault of the noise. `information` is the trace of Fisher's matrix.

    Weak noise accounts for `variance · information / 2`, and under strong noise the rest falls as the root of its
    variance. This joins the two, and for even odds it is the formula of Houlsby et al. (2011).
    """
    return (1 + variance * information / entropy.clamp_min(_LEAST_ENTROPY)).rsqrt()
