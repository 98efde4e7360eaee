"""The two factors of Eq. 289: a Gaussian kernel over each snapshot, and kernel ridge weights over time."""

from dataclasses import dataclass

import numpy as np

from sdefit.compute.arrays import Array
from sdefit.compute.parallel import BLOCK_VALUES, check_cancelled, slices
from sdefit.estimators.strong.frame import Clouds

_REACH = 8.0  # bandwidths: the kernel is 1e-14 there


@dataclass(frozen=True)
class Bandwidths:
    """The hyperparameters of a density estimate. `StrongOptions` describes them."""

    bandwidth: float
    time_bandwidth: float
    time_ridge: float


def kernel_centres(shape: Array, bandwidth: float, *, moving: bool) -> Array:
    """Where a snapshot's kernels sit.

    A moving frame draws them in by as much as their width adds, so smoothing leaves the covariance
    as it was. That removes the bias in the diffusion, and a bandwidth of one is a Gaussian fit.
    """
    if not moving:
        return shape
    return np.asarray(np.sqrt(1 - bandwidth**2) * (shape if bandwidth < 1 else shape[:1]))


def smooth(centres: Array, bandwidth: float, y: Array, *, derivatives: bool = False) -> Array:
    """The mean of the kernels at `y` (J, n): one column, then the gradient and the flattened Hessian."""
    n, origin = y.shape[1], centres[0]
    c, y = np.ascontiguousarray((centres - origin).T) / bandwidth, (y - origin) / bandwidth
    near = np.flatnonzero(((y > c.min(1) - _REACH) & (y < c.max(1) + _REACH)).all(1))
    ones = np.ones((1, len(centres)))
    left = np.column_stack([y, np.ones(len(y)), -0.5 * (y * y).sum(1)])
    right = np.vstack([c, -0.5 * (c * c).sum(0), ones])
    powers = np.vstack([ones, c, (c[:, None] * c).reshape(n * n, -1)]) if derivatives else ones
    sums = np.zeros((len(y), len(powers)))
    for block in slices(len(near), max(BLOCK_VALUES // len(centres), 4)):
        check_cancelled()
        exponent = left[near[block]] @ right
        np.maximum(exponent, -300, out=exponent)  # subnormal numbers are slow
        sums[near[block]] = np.exp(exponent, out=exponent) @ powers.T
    sums /= len(centres) * (2 * np.pi * bandwidth**2) ** (n / 2)
    if not derivatives:
        return sums
    value, first, second = np.split(sums, [1, 1 + n], axis=1)
    gradient = first - value * y
    hessian = second.reshape(-1, n, n) - first[:, :, None] * y[:, None] - y[:, :, None] * gradient[:, None]
    hessian -= value[:, :, None] * np.eye(n)
    return np.hstack([value, gradient / bandwidth, hessian.reshape(-1, n * n) / bandwidth**2])


class TimeWeights:
    """The weight of each snapshot at any time. In a moving frame they sum to one, so mass is conserved."""

    def __init__(self, clouds: Clouds, bandwidth: float, ridge: float) -> None:
        self.times, self.bandwidth = clouds.times, bandwidth
        gram = self._kernel(self.times)[0] + np.diag(ridge * clouds.sizes.mean() / clouds.sizes)
        self.inverse = np.linalg.inv(gram)
        self.level = np.zeros(len(gram))
        if clouds.moving:
            total = self.inverse.sum(1)
            self.level = total / total.sum()
            self.inverse = self.inverse - np.outer(total, self.level)

    def at(self, t: Array) -> tuple[Array, Array]:
        """The weights (M, P), and their rates of change."""
        kernel, rate = self._kernel(t)
        return self.inverse @ kernel + self.level[:, None], self.inverse @ rate

    def left_out(self) -> Array:
        """Column `l` holds the weights at time `l` of an estimate that never saw snapshot `l`."""
        return np.asarray(np.eye(len(self.times)) - self.inverse / np.diag(self.inverse))

    def _kernel(self, t: Array) -> tuple[Array, Array]:
        lag = (self.times[:, None] - t) / self.bandwidth
        kernel = np.exp(-0.5 * np.minimum(lag**2, 200))
        return kernel, kernel * lag / self.bandwidth
