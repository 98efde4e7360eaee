"""The most probable weights for which some symmetric matrices are positive semidefinite."""

from collections.abc import Sequence

import clarabel
import numpy as np
from scipy import sparse
from scipy.linalg import solve_triangular

from sdefit.compute.arrays import Array
from sdefit.model.roots import positive_power
from sdefit.regression.solve import Posterior


def pack(matrix: Array) -> Array:
    """The lower triangle by rows, scaled so that the Frobenius norm is kept: Clarabel's convention."""
    i, j = np.tril_indices(len(matrix))
    return np.asarray(matrix[i, j] * np.where(i == j, 1, np.sqrt(2)))


def unpack(packed: Array, order: int) -> Array:
    matrix = np.zeros((order, order))
    matrix[np.tril_indices(order)] = packed / pack(np.ones((order, order)))
    return matrix + np.tril(matrix, -1).T


def constrain_to_cones(posterior: Posterior, orders: Sequence[int]) -> Array:
    """The best weights whose last ones are packed matrices of these `orders`, each `⪰ 0`.

    The other weights are free, so they are eliminated: the solver sees the matrices' marginal posterior.
    """
    edges = np.cumsum([order * (order + 1) // 2 for order in orders])
    free = len(posterior.mean) - edges[-1]
    centre = posterior.mean[free:]

    def projected(packed: Array) -> Array:
        pieces = zip(np.split(packed, edges[:-1]), orders, strict=True)
        return np.concatenate([pack(positive_power(unpack(piece, order), 1)) for piece, order in pieces])

    if np.allclose(packed := projected(centre), centre, rtol=0, atol=1e-12):
        return np.concatenate([posterior.mean[:free], packed])
    rotation, upper = np.linalg.qr(posterior.covariance_factor[free:].T)
    whitening = solve_triangular(upper, np.eye(len(upper)), trans="T")
    # The solver stops within a tolerance of the cone, and the guarantee must be exact.
    packed = projected(centre + _least_move(whitening, centre, orders))
    move = rotation @ (whitening @ (packed - centre))
    return np.concatenate([posterior.mean[:free] + posterior.covariance_factor[:free] @ move, packed])


def _least_move(whitening: Array, centre: Array, orders: Sequence[int]) -> Array:
    """Minimise `‖whitening @ move‖` with `centre + move` in the cones."""
    options = clarabel.DefaultSettings()
    options.verbose, options.direct_solve_method = False, "faer"
    options.max_threads = 1  # so that the answer does not depend on the number of cores
    precision = whitening.T @ whitening
    solution = clarabel.DefaultSolver(
        sparse.csc_matrix(np.triu(precision) / np.sqrt(precision.diagonal().max())),
        np.zeros(len(centre)),
        sparse.csc_matrix(-np.eye(len(centre))),
        centre,
        [clarabel.PSDTriangleConeT(order) for order in orders],
        options,
    ).solve()
    if solution.status not in (clarabel.SolverStatus.Solved, clarabel.SolverStatus.AlmostSolved):
        raise ValueError(
            f'the solver for constraint="hard" stopped with {solution.status}; use constraint="soft"'
        )
    return np.array(solution.x)
