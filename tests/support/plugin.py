"""Rules as a user would write them."""

import numpy as np

import aps

CLIP = 0.5


@aps.rule(state=["m"], lr=1e-4, beta1=0.9, beta2=0.99)
def lion(p, g, m, lr, beta1, beta2):
    direction = np.sign(beta1 * m + (1 - beta1) * g)
    return p - lr * direction, beta2 * m + (1 - beta2) * g


@aps.rule(lr=1.0)
def cautious(p, g, staleness, lr, step):
    """Clips, and trusts stale gradients less."""
    if abs(g) > CLIP:
        g = np.where(g > 0, CLIP, np.clip(g, -CLIP, 0))
    return p - lr * g / (1 + staleness) / step


@aps.rule()
def uncompilable(p, g):
    return p + len(open(g))  # noqa: PTH123
