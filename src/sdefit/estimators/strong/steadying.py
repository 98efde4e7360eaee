"""Taking the sampling noise out of a moving frame, so that a density's time derivative is of use.

A fit does without this: its regression averages that noise, and smoothing twice would bias it.
"""

import numpy as np

from sdefit.compute.arrays import Array
from sdefit.estimators.strong.frame import Frame


def steady(frame: Frame, sizes: Array) -> Frame:
    """Smooth a frame that was measured on `sizes` (M,) individuals, in terms that keep it invertible."""
    smoother, roots, counts = _Smoother(frame.times), np.linalg.cholesky(frame.covariance), sizes[:, None]
    pivots = np.einsum("lii->li", roots)
    shear, (i, j) = roots / pivots[:, None], np.tril_indices(roots.shape[1], -1)
    shear[:, i, j] = smoother(shear[:, i, j], (pivots[:, i] / pivots[:, j]) ** 2 / counts)
    axes = shear * np.exp(smoother(np.log(pivots), 0.5 / counts))[:, None]
    mean = smoother(frame.mean, np.einsum("lii->li", frame.covariance) / counts)
    return Frame(frame.times, mean, axes @ axes.swapaxes(1, 2))


class _Smoother:
    """Penalises curvature in time, by as much as Mallows' Cp allows for the sampling noise."""

    def __init__(self, times: Array) -> None:
        steps = np.diff(times)[:, None] / np.ptp(times)
        bends = np.diff(np.diff(np.eye(len(times)), axis=0) / steps, axis=0) / np.sqrt(steps[1:] + steps[:-1])
        roughness, self.modes = np.linalg.eigh(bends.T @ bends)
        roughness = np.maximum(roughness, 1e-14 * roughness[-1])
        roughness[:2] = 0  # straight lines
        penalties = np.geomspace(0.01 / roughness[-1], 100 / roughness[2], 60)
        self.gains = 1 / (1 + np.outer(penalties, roughness))

    def __call__(self, values: Array, variances: Array) -> Array:
        """Smooth each column of `values` (M, k), whose entries have sampling `variances`."""
        level = values.mean(0)
        amplitudes = self.modes.T @ (values - level)
        # Where the same individuals are seen again, the noise is smoother than their number suggests.
        noise = np.minimum(1 / np.mean(1 / variances, 0), np.mean(amplitudes[len(values) // 2 :] ** 2, 0))
        risk = (1 - self.gains) ** 2 @ amplitudes**2 + 2 * np.outer(self.gains.sum(1), noise)
        return np.asarray(level + self.modes @ (self.gains[risk.argmin(0)].T * amplitudes))
