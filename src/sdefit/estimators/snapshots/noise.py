"""The noise in weak rows, which depends on whether the snapshots show the same individuals.

The same individuals make the test functions' means wander, with independent changes. Fresh individuals
make the means themselves independent, so neighbouring changes are anticorrelated. Users need not say
which they have: the mix is estimated from a pilot model's residuals.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.linalg import block_diag
from scipy.linalg.lapack import dpttrf, dpttrs
from scipy.optimize import minimize

from sdefit.compute.arrays import Array
from sdefit.estimators.snapshots.quadrature import RESOLVED
from sdefit.estimators.snapshots.windows import Window

# Sampling noise in a cloud's shape is in the regressors too, and relaxes at a rate set by the diffusion.
# Least squares would explain it away by less diffusion, so the bumps' rows are trusted less, and the
# more so the narrower the bumps are.
_SHAPE_CAUTION = 7.0
_SPREAD_CAUTION = 3.0  # the same for covariances, where fresh samples make it matter
# Were the mean's rows free to have any noise, a poor pilot's whole misfit would be called noise.
# Nor may they have less than the shape's: a flexible drift can follow the mean exactly.
_MOST_MEAN_NOISE = 3.0
# Forecasts start from the first snapshot, so a misfit there must not be written off as its noise.
_ANCHOR = 0.1
_TIME_RULE_ERROR = 0.02  # of a second difference; the trapezoid rule's share is 1/12
_LONG_RULE_ERROR = 0.2  # of the change
_SETTLING_ORDERS = (1, 2, 100)  # how fast means, covariances and bumps settle, against the means


@dataclass(frozen=True, eq=False)
class RowNoise:
    """The mix of noises.

    Attributes
    ----------
    fresh : one for independent samples, zero for the same individuals
    wander : (2, n), what acts as each state's diffusion in the rows of the mean, and of the shape
    diffusion : (n,), the pilot's own mean diffusion
    """

    fresh: float
    wander: Array
    diffusion: Array

    @classmethod
    def of_sampling(cls, diffusion: Array) -> "RowNoise":
        return cls(1.0, np.zeros((2, len(diffusion))), diffusion)

    @classmethod
    def estimate(
        cls, windows: Sequence[Window], residuals: Sequence[Array], diffusion: Array, *, rough: bool
    ) -> "RowNoise":
        """Maximise the likelihood of `residuals`, taking each test function's series on its own.

        If the pilot is `rough`, the wander stands in for its `diffusion` where that is less.
        """

        def series(values: Sequence[Array]) -> Array:
            return np.concatenate([v.swapaxes(0, 1).reshape(-1, *v.shape[2:]) for v in values])

        levels = [np.einsum("ltt->lt", window.level_noise) for window in windows]
        ends = series([level[:-1] + level[1:] for level in levels])
        shared = series([np.vstack([level[1:-1], 0 * level[:1]]) for level in levels])[:-1]
        rates = series([np.einsum("ltt->lt", _wandering(w))[..., None] * _by_class(w) ** 2 for w in windows])
        errors, units = series(residuals), (ends @ (rates > 0)) / rates.sum(0)
        known = series([_long_interval_variances(window) for window in windows])

        def loss(logs: Array) -> tuple[float, Array]:
            fresh, wander = np.exp(logs[0]), units * np.exp(logs[1:])
            value, by_diagonal, by_off = _deviance(
                known + fresh * ends + rates @ wander, -fresh * shared, errors
            )
            by_fresh = by_diagonal @ ends - by_off @ shared
            return value, np.append(fresh * by_fresh, wander * (by_diagonal @ rates))

        start = np.full(1 + len(units), np.log(max((errors**2 / (known + ends)).mean() / 2, 1e-6)))
        bounds = [(-9.0, 30.0)] * len(start)
        found = minimize(
            loss, start.clip(-9, 30), jac=True, method="L-BFGS-B", bounds=bounds, options={"ftol": 1e-7}
        ).x
        wander = (units * np.exp(found[1:])).reshape(2, -1)
        wander[0] = np.clip(wander[0], wander[1], _MOST_MEAN_NOISE * np.maximum(wander[1], diffusion))
        return cls(float(np.exp(found[0])), wander, np.maximum(diffusion, wander[1]) if rough else diffusion)

    def whiten(self, window: Window, rows: Array) -> Array:
        """Make `rows` (L − 1, T, columns) independent with unit noise, by a block Cholesky recursion."""
        tests, directions, levels = window.tests, _by_class(window), self.fresh * window.level_noise
        levels[0] *= _ANCHOR
        caution = tests.directions**2 @ self.diffusion
        caution[: tests.n_states] = 0
        caution[: tests.first_bump] *= _SPREAD_CAUTION * min(self.fresh, 1)
        caution[tests.first_bump :] *= _SHAPE_CAUTION / tests.width**2
        rates = (directions * self.wander.ravel()) @ directions.T + np.diag(caution)
        own = _wandering(window) * rates + levels[:-1] + levels[1:]
        rule = _time_rule_errors(window) ** 2 + _long_interval_variances(window)
        own += rule[:, :, None] * np.eye(tests.size)
        white, link = np.empty_like(rows), np.zeros_like(own[0])
        for i, (covariance, block) in enumerate(zip(own, rows, strict=True)):
            inverse = np.linalg.inv(np.linalg.cholesky(covariance - link @ link.T))
            white[i] = inverse @ (block - link @ white[i - 1] if i else block)
            link = -levels[i + 1] @ inverse.T
        return white


def _deviance(diagonal: Array, off: Array, errors: Array) -> tuple[float, Array, Array]:
    """`log |C| + eᵀ C⁻¹ e` per error for a tridiagonal `C`, and its gradients in the two bands."""
    pivots, ratios, _ = dpttrf(diagonal, off)
    solved, count = dpttrs(pivots, ratios, errors)[0], len(errors)
    inverse = 1 / (pivots + dpttrf(diagonal[::-1], off[::-1])[0][::-1] - diagonal)  # the diagonal of C⁻¹
    by_off = -2 * (ratios * inverse[1:] + solved[:-1] * solved[1:])
    return (
        float(np.log(pivots).sum() + errors @ solved) / count,
        (inverse - solved**2) / count,
        by_off / count,
    )


def _wandering(window: Window) -> Array:
    products = window.slope_products
    return np.asarray((products[:-1] + products[1:]) / 2 * np.diff(window.times)[:, None, None])


def _time_rule_errors(window: Window) -> Array:
    """About how far off each interval's integral is: most where a test function changes pace quickly."""
    steps = np.diff(window.times)[:, None]
    errors, first = np.zeros_like(window.changes), window.tests.first_bump
    if len(steps) >= 3:
        bends = np.pad(np.diff(window.changes / steps, 2, axis=0), ((1, 1), (0, 0)), mode="edge")
        errors = _TIME_RULE_ERROR * bends * steps
    errors[window.abrupt, first:] = 10.0  # far more than a bump's mean can change
    return errors


def _long_interval_variances(window: Window) -> Array:
    """An interval that outlasts the clouds' settling multiplies its end's sampling noise by its length."""
    tests, n = window.tests, window.tests.n_states
    shares = (tests.directions / np.linalg.norm(tests.directions[:n], axis=0)) ** 2
    excess = np.maximum(np.outer(np.diff(window.times), shares @ window.rates / shares.sum(1)) - RESOLVED, 0)
    orders = np.repeat(_SETTLING_ORDERS, [n, tests.first_bump - n, len(tests.offsets)])
    sampling = (orders * excess) ** 2 * np.einsum("ltt->lt", window.level_noise[1:])
    return np.asarray(sampling + (_LONG_RULE_ERROR * np.minimum(excess, 1) * window.changes) ** 2)


def _by_class(window: Window) -> Array:
    """The test functions' directions (T, 2n): the linear ones' on the left, the others' on the right."""
    directions, n = window.tests.directions, window.tests.n_states
    return np.asarray(block_diag(directions[:n], directions[n:]))
