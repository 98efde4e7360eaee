"""Square roots of diffusion matrices, with the paths on the last axis."""

from typing import Any

import numpy as np

from sdefit.compute.arrays import namespace


def root(a: Any, scale: Any = None) -> Any:
    """The lower triangular σ with σσᵀ = a, after negative eigenvalues are set to zero.

    `a` is (n, n, P), or (n, P) for diagonal matrices; the result has the same shape. Eigenvalues are
    those of `a` with each state divided by its `scale`, so that units do not matter.
    """
    xp = namespace(a)
    if a.ndim == 2:
        return xp.sqrt(xp.maximum(a, xp.zeros((), dtype=a.dtype)))
    factor, failed = _cholesky(a)
    if not xp.any(failed):
        return factor
    if not xp.all(xp.isfinite(a)):  # eigh would raise; the caller reports a divergence
        return xp.full_like(a, xp.nan)
    if scale is None:
        scale = xp.sqrt(xp.stack([xp.mean(xp.abs(a[i, i, :])) for i in range(a.shape[0])]))
        scale = xp.where(scale > 0, scale, xp.ones_like(scale))
    values, vectors = xp.linalg.eigh(xp.permute_dims(a, (2, 0, 1))[failed] / (scale[:, None] * scale))
    clipped = xp.permute_dims(scale[:, None] * vectors * root(values)[:, None, :], (1, 2, 0))
    repaired, _ = _cholesky(square(clipped))  # triangular again, so that σ is continuous in a
    slot = xp.cumulative_sum(xp.astype(failed, xp.int64)) - 1
    return xp.where(failed, xp.take(repaired, xp.where(failed, slot, xp.zeros_like(slot)), axis=2), factor)


def _cholesky(a: Any) -> tuple[Any, Any]:
    """Lower factors, and a mask of the matrices that are not positive semidefinite."""
    xp, n = namespace(a), a.shape[0]
    factor = xp.zeros_like(a)
    failed = xp.zeros(a.shape[2], dtype=xp.bool)
    for j in range(n):
        column = a[j:, j, :]
        if j:
            column = column - xp.sum(factor[j:, :j, :] * factor[j : j + 1, :j, :], axis=1)
        pivot = column[0, :]
        singular = pivot <= 1e-12 * xp.abs(a[j, j, :])
        if xp.any(singular):
            rounding = 1e-9 * xp.abs(a[j:, j, :])
            failed |= singular & xp.any(xp.abs(column) > rounding, axis=0)
            pivot = xp.where(singular, xp.full_like(pivot, xp.inf), pivot)
        factor[j:, j, :] = column / xp.sqrt(pivot)
    return factor, failed


def positive_power(matrices: Any, power: float) -> Any:
    """A power of symmetric `matrices` (..., k, k), after negative eigenvalues are set to zero."""
    values, vectors = namespace(matrices).linalg.eigh(matrices)
    return (vectors * values.clip(0)[..., None, :] ** power) @ vectors.mT


def square(factor: Any) -> Any:
    """σσᵀ for factors (n, n, P)."""
    return namespace(factor).sum(factor[:, None, :, :] * factor[None, :, :, :], axis=2)


def times_noise(factor: Any, noise: Any) -> Any:
    """σ ξ (n, P), for a factor from `root` and noise (n, P). K matrices serve K equal runs of paths."""
    if factor.ndim == 2:
        return factor * noise
    if factor.shape[2] == 1:
        return factor[:, :, 0] @ noise
    if factor.shape[2] < noise.shape[1]:
        return by_runs(namespace(factor).permute_dims(factor, (2, 0, 1)), noise)
    return namespace(factor).sum(factor * noise[None, :, :], axis=1)


def by_runs(matrices: Any, columns: Any) -> Any:
    """Products (k, P) of `matrices` (K, k, F), each with one of K equal runs of `columns` (F, P)."""
    (count, outputs, size), xp = matrices.shape, namespace(columns)
    if xp is np:  # straight into place, and without the functions' dispatch
        products = np.empty((outputs, count, columns.shape[1] // count), columns.dtype)
        np.matmul(matrices, columns.reshape(size, count, -1).swapaxes(0, 1), out=products.swapaxes(0, 1))
        return products.reshape(outputs, -1)
    runs = xp.permute_dims(xp.reshape(columns, (size, count, -1)), (1, 0, 2))
    return xp.reshape(xp.permute_dims(xp.asarray(matrices) @ runs, (1, 0, 2)), (outputs, -1))


def diagonal_of(a: Any) -> Any:
    """The variances (n, P) of either form of `a`."""
    return a if a.ndim == 2 else namespace(a).stack([a[i, i, :] for i in range(a.shape[0])])
