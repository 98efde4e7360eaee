"""Choosing kernel centres by pivoted Cholesky."""

import numpy as np
from scipy.linalg import solve_triangular

from sdefit.compute.arrays import Array
from sdefit.terms.radial import Kernel, exponent_matrix


def choose_centres(
    kernel: Kernel, points: Array, rates: Array, limit: int, tolerance: float
) -> tuple[Array, Array]:
    """Add the worst-represented of the standardised `points` (P, D) until all are within `tolerance`.

    Returns the centres (m, D) and a matrix `T` (m, m) for which the functions `k(·, centres) @ T`
    are orthonormal in the kernel's Hilbert space.
    """
    powers = np.vstack([np.ones(len(points)), points.T, points.T**2])
    to_exponent = exponent_matrix(points, rates)
    factor = np.empty((min(limit, len(points)), len(points)))
    unexplained = np.ones(len(points))
    chosen = [int(np.argmin(np.square(points * rates).sum(1)))]
    for rank, row in enumerate(factor):
        pivot = chosen[-1]
        row[:] = kernel(to_exponent[pivot] @ powers, np) - factor[:rank, pivot] @ factor[:rank]
        row /= np.sqrt(unexplained[pivot])
        unexplained -= row * row
        worst = unexplained.max()
        if worst <= tolerance or rank + 1 == len(factor):
            break
        # Ties go to the first point, so that rounding, and with it the data's units, cannot decide.
        chosen.append(int(np.argmax(unexplained >= worst * (1 - 1e-4))))
    return points[chosen], solve_triangular(factor[: len(chosen), chosen], np.eye(len(chosen)))
