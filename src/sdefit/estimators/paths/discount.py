"""How much less a drift's normal equations say when its state is read by a noisy sensor."""

import numpy as np

from sdefit.compute.arrays import Array
from sdefit.regression.solve import inverse_factor


def discounted(gram: Array, moment: Array, extra: Array) -> tuple[Array, Array]:
    """Equations of unit noise with the same solution, where the moment's covariance is `gram + extra`."""
    covariance = gram + extra
    unit = np.sqrt(1e-12 * covariance.diagonal() + 1e-300)  # a ridge, since the features overlap
    inverse = inverse_factor(covariance / np.outer(unit, unit))[0] / unit
    design = inverse @ gram
    return design.T @ design, design.T @ (inverse @ moment)


def chance_fit(gram: Array, is_monomial: Array, steps: int) -> Array:
    """The covariance that flexible features add to the moment, per unit of sensor noise in the rows.

    The readings' errors cancel between neighbouring steps only on average. With few steps for each feature,
    a kernel can follow what is left, so its part beyond the monomials is trusted less.
    """
    across = gram[is_monomial]
    beyond = gram - across.T @ np.linalg.pinv(across[:, is_monomial], 1e-10, hermitian=True) @ across
    return np.asarray(min(1, len(gram) / steps) * beyond)
