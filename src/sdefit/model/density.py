"""The density of a forecast, and the paper's distances between densities (Eqs. 3 and 4)."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from sdefit.compute.arrays import Array, as_floats, varies
from sdefit.compute.parallel import block_slices
from sdefit.data.experiment import Experiment
from sdefit.terms.radial import exponent_matrix

DensityFunction: TypeAlias = Callable[[float, Array], ArrayLike]

_HELD_OUT = 1000
_MOST_HALVINGS = 8
_NODES = 512  # for each part of the quadrature


@dataclass(frozen=True, eq=False)
class _Smoothed:
    """A Gaussian kernel density of the points `mean + factor @ y`, where y (P, n) has unit covariance.

    The kernels are drawn toward the mean by as much as they widen the cloud, so that the density keeps
    the sample's covariance, and has no smoothing bias where the law is Gaussian.
    """

    mean: Array
    factor: Array
    whitened: Array
    width: float

    @classmethod
    def of(cls, cloud: Array, t: float) -> "_Smoothed":
        count, n = cloud.shape
        if not varies(cloud).all() or np.linalg.eigvalsh(np.atleast_2d(np.corrcoef(cloud.T)))[0] < 1e-12:
            raise ValueError(
                f"the forecast has no density at t = {t:g}, where its paths do not spread in every "
                "direction; ask for a later time, or start from samples of an initial law"
            )
        mean, factor = cloud.mean(0), np.linalg.cholesky(np.atleast_2d(np.cov(cloud.T)))
        whitened = np.linalg.solve(factor, (cloud - mean).T).T
        held = np.arange(count) % max(count // _HELD_OUT, 4) == 0

        def fit(width: float) -> Array:
            return np.asarray(np.log(_mixture(whitened[~held], width, whitened[held]) + 1e-3 / 4**n))

        # Narrow the kernel while the held-out likelihood gains more than two standard errors.
        width = min(4 * count ** (-1 / (n + 4)), 1.0)
        current = fit(width)
        for _ in range(_MOST_HALVINGS):
            gain = fit(width / 2) - current
            if gain.mean() <= 2 * gain.std() / np.sqrt(len(gain)):
                break
            width, current = width / 2, current + gain
        return cls(mean, factor, whitened, width)

    def __call__(self, x: Array) -> Array:
        y = np.linalg.solve(self.factor, (x - self.mean).T).T
        return np.asarray(_mixture(self.whitened, self.width, y) / np.diagonal(self.factor).prod())


def _mixture(sample: Array, width: float, points: Array) -> Array:
    n = sample.shape[1]
    matrix = exponent_matrix(sample * np.sqrt(1 - width**2), np.full(n, 1 / width))
    powers = np.hstack([np.ones((len(points), 1)), points, points**2])
    total = np.zeros(len(points))
    for rows in block_slices(len(points), len(sample)):
        for part in block_slices(len(sample), rows.stop - rows.start):
            exponent = np.maximum(powers[rows] @ matrix[part].T, -700)  # underflow is slow
            total[rows] += np.exp(exponent).sum(1)
    return np.asarray(total / (len(sample) * (2 * np.pi * width**2) ** (n / 2)))


class ForecastDensity:
    """`p(t, x)` at the times of a `forecast`, smoothed from its paths. `SDE.density` builds one."""

    def __init__(self, forecast: Experiment) -> None:
        if len(forecast.states) < 10 * forecast.n_states:
            raise ValueError(f"a density needs n_paths of at least {10 * forecast.n_states}")
        self.forecast, self.times = forecast, forecast.times
        self._smoothed: dict[int, _Smoothed] = {}

    def __call__(self, t: float, x: ArrayLike) -> Array:
        """The density (P,) at one of `times` and at states `x` (P, n), or (P,) if there is one state."""
        points, n = as_floats(x, "x"), self.forecast.n_states
        if points.ndim > 2 or (points.shape[-1:] != (n,) and (n > 1 or points.ndim == 2)):
            raise ValueError(f"x must have shape (P, {n}), one state a row, not {points.shape}")
        return self._at(t)(points.reshape(-1, n))

    def _at(self, t: float) -> _Smoothed:
        i = int(np.abs(self.times - t).argmin())
        if not abs(self.times[i] - t) <= 1e-9 * np.ptp(self.times):
            raise ValueError(
                f"t = {t:g} is not one of the forecast's times (the nearest is {self.times[i]:g}); "
                "include it in the times given to density"
            )
        if i not in self._smoothed:
            self._smoothed[i] = _Smoothed.of(self.forecast.states[:, i], t)
        return self._smoothed[i]


class DensityErrors(NamedTuple):
    """The norms of Eq. 3 (L² in control, time and state) and Eq. 4 (the worst L² in state)."""

    l2: float
    sup: float


def density_errors(
    forecasts: ForecastDensity | Sequence[ForecastDensity],
    references: DensityFunction | Sequence[DensityFunction],
) -> DensityErrors:
    """How far forecast densities are from references that share their initial law.

    Parameters
    ----------
    forecasts : the result of `SDE.density`, or one for each of several controls
    references : as many densities `(t, x (P, n)) -> (P,)`: other forecasts, or closed forms
    """
    ours = list(forecasts) if isinstance(forecasts, Sequence) else [forecasts]
    theirs = list(references) if isinstance(references, Sequence) else [references]
    if not ours or len(ours) != len(theirs) or not all(isinstance(p, ForecastDensity) for p in ours):
        raise ValueError("forecasts must be results of model.density, with one reference for each")
    squares = [
        np.array([0, *(_squared_distance(p, q, t) for t in p.times[1:].tolist())])
        for p, q in zip(ours, theirs, strict=True)
    ]
    integrals = [np.trapezoid(values, p.times) for values, p in zip(squares, ours, strict=True)]
    return DensityErrors(float(np.sqrt(np.mean(integrals))), float(np.sqrt(max(map(np.max, squares)))))


def _squared_distance(p: ForecastDensity, q: DensityFunction, t: float) -> float:
    """∫ (p − q)² dx, by quasi-Monte Carlo over Gaussians that cover both."""
    from scipy.stats import qmc

    ours = p._at(t)
    other = (q._at(t), 1.3) if isinstance(q, ForecastDensity) else (ours, 4.0)
    covers = [(cloud.mean, widen * cloud.factor) for cloud, widen in ((ours, 1.3), other)]
    n = len(ours.mean)
    normal = qmc.MultivariateNormalQMC(np.zeros(n), rng=0).random(2 * _NODES).reshape(2, _NODES, n)
    x = np.vstack([mean + part @ factor.T for (mean, factor), part in zip(covers, normal, strict=True)])
    crowding = _NODES * sum(_Smoothed(mean, factor, np.zeros((1, n)), 1.0)(x) for mean, factor in covers)
    values = as_floats(q(t, x), "the reference density").ravel()
    if values.shape != (len(x),):
        raise ValueError(
            f"a reference must return one density for each of {len(x)} states, not {values.size}"
        )
    mass = (values / crowding).sum()
    if not isinstance(q, ForecastDensity) and abs(mass - 1) > 0.25:
        raise ValueError(
            f"at t = {t:g} the reference has mass {mass:.2f} near the forecast, so it is far away or not a "
            "density; pass the reference as a result of density(), which says where it lies"
        )
    return float(((ours(x) - values) ** 2 / crowding).sum())
