"""The paper's estimator exactly as section 8 states it: dense, plain, and for small problems.

It shares no numerical code with `fit`, so it serves as the oracle in tests and the baseline in
benchmarks. Matching N points takes memory of order N² and time of order N³. Controls are open loop,
the kernel is `exp(−γ‖z − z'‖²)` on unscaled inputs `z = (t, x, u)`, and the diffusion is scalar.
"""

from dataclasses import dataclass
from functools import cache

import numpy as np
from scipy.linalg import cho_factor, cho_solve, cholesky, solve_triangular
from scipy.optimize import nnls
from scipy.special import eval_hermitenorm

from sdefit.compute.arrays import Array
from sdefit.data.experiment import Experiment
from sdefit.estimators.strong.density import DensityDerivatives
from sdefit.model.sde import SDE

MAX_POINTS = 20_000  # the Gram matrix is 3.2 GB there
_ROWS = 100  # of a Gram matrix at a time


def density(run: Experiment, t: Array, x: Array, *, mu: float, nu: float, ridge: float) -> DensityDerivatives:
    """Eqs. 289 and 290 with a ridge, at times `t` (P,) and states `x` (P, n)."""
    n, lag = x.shape[1], run.times[:, None] - t
    gram = np.exp(-nu * (run.times[:, None] - run.times) ** 2) + ridge * np.eye(len(run.times))
    weights = np.linalg.solve(gram, np.exp(-nu * lag**2))
    rates = np.linalg.solve(gram, 2 * nu * lag * np.exp(-nu * lag**2))
    value, rate, gradient, hessian = (
        np.zeros(len(x)),
        np.zeros(len(x)),
        np.zeros(x.shape),
        np.zeros((*x.shape, n)),
    )
    for cloud, weight, change in zip(run.samples, weights, rates, strict=True):
        d = x[:, None] - cloud
        rho = mu**n * (2 * np.pi) ** (-n / 2) * np.exp(-(mu**2) / 2 * (d**2).sum(2)) / len(cloud)
        value += weight * rho.sum(1)
        rate += change * rho.sum(1)
        gradient -= mu**2 * np.einsum("p,pq,pqi->pi", weight, rho, d)
        hessian += mu**4 * np.einsum("p,pq,pqi,pqj->pij", weight, rho, d, d)
    return DensityDerivatives(value, rate, gradient, hessian - mu**2 * value[:, None, None] * np.eye(n))


@dataclass(frozen=True, eq=False)
class _Functionals:
    """At each of `points` (N, D), `f ↦ Σ c · ∂f`: a term is its `c` (N,) and the inputs that `∂` is along."""

    points: Array
    terms: list[tuple[Array, tuple[int, ...]]]

    @classmethod
    def values_at(cls, points: Array) -> "_Functionals":
        return cls(points, [(np.ones(len(points)), ())])


def _add_gram(total: Array, left: _Functionals, right: _Functionals, gamma: float) -> Array:
    """Add the scalar products of Eqs. 326 and 327 to `total`."""
    for start in range(0, len(total), _ROWS):
        rows = slice(start, start + _ROWS)
        total[rows] += _gram_rows(left, rows, right, np.sqrt(2 * gamma))
    return total


def _gram_rows(left: _Functionals, rows: slice, right: _Functionals, rate: float) -> Array:
    d = rate * (left.points[rows].T[:, :, None] - right.points.T[:, None, :])

    @cache
    def factor(axis: int, order: int) -> Array:
        """The recursions after Eq. 328 are those of the Hermite polynomials."""
        return np.asarray(rate**order * eval_hermitenorm(order, d[axis]))

    total = np.zeros(d.shape[1:])
    for c, first in left.terms:
        for e, second in right.terms:
            term, axes = np.outer((-1) ** len(first) * c[rows], e), first + second
            for axis in set(axes):
                term *= factor(axis, axes.count(axis))
            total += term
    return np.asarray(total * np.exp(-0.5 * (d**2).sum(0)))


@dataclass(frozen=True, eq=False)
class Solution:
    """Eqs. 311 to 316. `multipliers` is the dual variable γ: positive where a constraint is active."""

    gamma: float
    ridge: float
    drift_rows: list[_Functionals]
    diffusion_rows: _Functionals
    constraints: _Functionals
    coefficients: Array
    multipliers: Array

    def drift(self, z: Array) -> Array:
        """`b` (P, n) at inputs `z` (P, D)."""
        return np.column_stack([self._expand(z, rows, self.coefficients) for rows in self.drift_rows])

    def variance(self, z: Array) -> Array:
        """`σ₀²` (P,) at inputs `z` (P, D). Away from the constrained points it can be negative."""
        correction = self._expand(z, self.constraints, self.multipliers / self.ridge)
        return np.asarray(self._expand(z, self.diffusion_rows, self.coefficients) + correction)

    def as_sde(self) -> SDE:
        """The solution as a model to simulate, with negative variances set to zero."""

        def inputs(t: Array, x: Array, u: Array) -> Array:
            return np.column_stack([np.full(len(x), t), x, u])

        return SDE(
            lambda t, x, u: self.drift(inputs(t, x, u)),
            lambda t, x, u: np.multiply.outer(self.variance(inputs(t, x, u)).clip(0), np.eye(x.shape[1])),
        )

    def _expand(self, z: Array, rows: _Functionals, weights: Array) -> Array:
        gram = _add_gram(np.zeros((len(z), len(weights))), _Functionals.values_at(z), rows, self.gamma)
        return np.asarray(gram @ weights)


def match(
    z: Array, p: DensityDerivatives, *, gamma: float, ridge: float, constrained: Array, floor: float = 0.0
) -> Solution:
    """Solve Eq. 291 exactly.

    Parameters
    ----------
    z : (N, 1 + n + d)
        The points `(t, x, u)`, of all experiments together.
    p
        The density of each point's experiment there, from `density`.
    gamma, ridge
        The paper's γ (of the kernel) and λ.
    constrained : (I, 1 + n + d)
        Where the diffusion must be at least `floor`.
    """
    if len(z) > MAX_POINTS:
        raise ValueError(
            f'z has {len(z):,} points, and the limit is {MAX_POINTS:,}; use fit(method="strong")'
        )
    if len(z) != len(p.value):
        raise ValueError(f"z has {len(z)} rows and p has {len(p.value)}; give both at the same points")
    count, states = len(z), list(enumerate(p.gradient.T, start=1))
    drift = [_Functionals(z, [(-slope, ()), (-p.value, (i,))]) for i, slope in states]
    laplacian = np.trace(p.hessian, axis1=1, axis2=2)
    diffusion = _Functionals(
        z,
        [
            (laplacian / 2, ()),
            *((slope, (i,)) for i, slope in states),
            *((p.value / 2, (i, i)) for i, _ in states),
        ],
    )
    gram = np.diag(np.full(count, count * ridge))
    for rows in (*drift, diffusion):
        _add_gram(gram, rows, rows, gamma)
    factor = cho_factor(gram.T, overwrite_a=True, check_finite=False)
    standard = cho_solve(factor, p.time_derivative)

    values, size = _Functionals.values_at(constrained), len(constrained)
    cross = _add_gram(np.zeros((count, size)), diffusion, values, gamma)
    reply = cho_solve(factor, cross)
    quadratic = (_add_gram(np.zeros((size, size)), values, values, gamma) - cross.T @ reply) / ridge
    multipliers = np.zeros(size)
    if size:  # Eq. 317 with the floor, as non-negative least squares; the jitter is for rounding alone
        root = cholesky(quadratic + 1e-12 / ridge * np.eye(size), lower=True)
        target = solve_triangular(root, floor - cross.T @ standard, lower=True)
        multipliers = nnls(root.T, target, maxiter=100 * size)[0]
    return Solution(
        gamma, ridge, drift, diffusion, values, standard - reply @ multipliers / ridge, multipliers
    )
