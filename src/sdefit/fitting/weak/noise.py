"""The noise in weak rows, which depends on whether the snapshots show the same individuals.

The same individuals make the probes' means wander, so their changes are independent. Fresh individuals
make the means themselves independent, so neighbouring changes are anticorrelated. Users need not say
which they have: the mix is estimated from a pilot model's residuals.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.linalg.lapack import dpttrf, dpttrs
from scipy.optimize import minimize

from sdefit.arrays import Array
from sdefit.fitting.weak.windows import Window

_SHAPE_CAUTION = 5.0


@dataclass(frozen=True, eq=False)
class RowNoise:
    """`wander` (n,) acts as each state's diffusion; `fresh` is one for independent samples."""

    wander: Array
    fresh: float

    @classmethod
    def estimate(cls, windows: Sequence[Window], residuals: Sequence[Array]) -> "RowNoise":
        """Maximise the likelihood of `residuals`, taking each probe's series on its own."""

        def series(values: Sequence[Array]) -> Array:
            return np.concatenate([v.swapaxes(0, 1).reshape(-1, *v.shape[2:]) for v in values])

        levels = [np.einsum("ltt->lt", window.level_noise) for window in windows]
        ends = series([level[:-1] + level[1:] for level in levels])
        shared = series([np.vstack([level[1:-1], 0 * level[:1]]) for level in levels])[:-1]
        rates = series(
            [np.einsum("ltt->lt", _wandering(w))[..., None] * w.probes.directions**2 for w in windows]
        )
        errors, units = series(residuals), ends.sum() / rates.sum(0)

        def loss(logs: Array) -> float:
            fresh, wander = np.exp(logs[0]), units * np.exp(logs[1:])
            diagonal, off, _ = dpttrf(fresh * ends + rates @ wander, -fresh * shared)
            return float(np.log(diagonal).mean() + (errors * dpttrs(diagonal, off, errors)[0]).mean())

        start = np.full(1 + len(units), np.log(max((errors**2 / ends).mean() / 2, 1e-6)))
        bounds = [(-9.0, 30.0)] * len(start)
        found = minimize(loss, start.clip(-9, 30), method="L-BFGS-B", bounds=bounds, options={"ftol": 1e-7}).x
        return cls(units * np.exp(found[1:]), float(np.exp(found[0])))

    def whiten(self, window: Window, rows: Array) -> Array:
        """Make `rows` (L − 1, T, columns) independent with unit noise, by a block Cholesky recursion."""
        directions, levels = window.probes.directions, self.fresh * window.level_noise
        own = _wandering(window) * ((directions * self.wander) @ directions.T) + levels[:-1] + levels[1:]
        k = np.where(np.arange(len(directions)) >= window.probes.first_bump, _SHAPE_CAUTION, 0)
        own = own + np.einsum("ltt->lt", own)[:, :, None] * np.diag(k)
        white, link = np.empty_like(rows), np.zeros_like(own[0])
        for i, (covariance, block) in enumerate(zip(own, rows, strict=True)):
            inverse = np.linalg.inv(np.linalg.cholesky(covariance - link @ link.T))
            white[i] = inverse @ (block - link @ white[i - 1] if i else block)
            link = -levels[i + 1] @ inverse.T
        return white


def _wandering(window: Window) -> Array:
    products = window.slope_products
    return np.asarray((products[:-1] + products[1:]) / 2 * np.diff(window.times)[:, None, None])
