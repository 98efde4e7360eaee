"""Derivatives of features with respect to the state, also through a feedback control."""

from dataclasses import dataclass

import numpy as np

from sdefit.compute.arrays import Array
from sdefit.terms.basis import Basis, Features, Products


@dataclass(frozen=True, eq=False)
class Response:
    """How a feedback control follows the state: `jacobian` (d, n, P) and `hessian` (d, n, n, P)."""

    jacobian: Array
    hessian: Array


class Derivatives:
    """Features `values` (size, P), and their derivatives of the same shape along the states."""

    values: Array

    def first(self, i: int) -> Array:
        raise NotImplementedError

    def second(self, i: int, j: int) -> Array:
        raise NotImplementedError


def differentiate(features: Features, z: Array, response: Response | None = None) -> Derivatives:
    """The derivatives of `x ↦ φ(t, x, u(t, x))` at inputs `z` (D, P). No response means open loop."""
    if isinstance(features, Products):
        return _OfProducts(features, _OfBasis(features.basis, z, response))
    return _OfBasis(features, z, response)


class _OfBasis(Derivatives):
    """The chain rule, through the standardised inputs `y`: Eq. 56, and Eq. 57 as corrected."""

    def __init__(self, basis: Basis, z: Array, response: Response | None) -> None:
        domain, clipped = basis.domain, basis.domain.clip(z)
        self.basis, self.response = basis, response
        self.y = domain.standardise(clipped)
        self.gain = (clipped == z) / domain.scale[:, None]  # features are flat outside the box
        self.factors = self._factors(1.0, self.y)
        bumps, self.slope, self.curvature = basis.kernel.derivatives(self._exponent(1.0, self.y, self.y**2))
        waves = basis.pieces(z, clipped)[-1] if len(basis.waves) else np.empty((0, z.shape[1]))
        self.values = np.vstack([self.factors.prod(0), bumps, waves])
        self.flat_waves = np.zeros_like(waves)
        self.tangents = [self._tangent(i) for i in range(domain.n_states)]
        self.rises = [self._exponent(0.0, dy, 2 * self.y * dy) for dy in self.tangents]

    def first(self, i: int) -> Array:
        monomials = self._product_rule(self._factors(0.0, self.tangents[i]))
        return np.vstack([monomials, self.slope * self.rises[i], self.flat_waves])

    def second(self, i: int, j: int) -> Array:
        bend = np.zeros_like(self.y)
        if self.response:
            controls = self.basis.domain.controls
            bend[controls] = self.gain[controls] * self.response.hessian[:, i, j]
        along_i, along_j = (self._factors(0.0, self.tangents[k]) for k in (i, j))
        monomials = self._product_rule(self._factors(0.0, bend)) + sum(
            (along_i[k - 1] * along_j[k - 2] + along_i[k - 2] * along_j[k - 1]) * self.factors[k]
            for k in range(3)
        )
        exponent = self._exponent(0.0, bend, 2 * (self.y * bend + self.tangents[i] * self.tangents[j]))
        bumps = self.curvature * self.rises[i] * self.rises[j] + self.slope * exponent
        return np.vstack([monomials, bumps, self.flat_waves])

    def _tangent(self, i: int) -> Array:
        domain, dz = self.basis.domain, np.zeros_like(self.y)
        dz[domain.states][i] = 1
        if self.response:
            dz[domain.controls] = self.response.jacobian[:, i]
        return np.asarray(dz * self.gain)

    def _factors(self, constant: float, y: Array) -> Array:
        """The three factors (3, p, P) of each monomial, or their derivatives."""
        return np.asarray(np.vstack([np.full(y.shape[1], constant), y])[self.basis.monomials.T])

    def _product_rule(self, changes: Array) -> Array:
        return np.asarray(sum(changes[k] * self.factors[k - 1] * self.factors[k - 2] for k in range(3)))

    def _exponent(self, constant: float, y: Array, squares: Array) -> Array:
        """The bumps' exponents are linear in `[1, y, y²]`, and so are their derivatives."""
        return np.asarray(self.basis.exponent_matrix @ np.vstack([np.full(y.shape[1], constant), y, squares]))


class _OfProducts(Derivatives):
    def __init__(self, products: Products, basis: Derivatives) -> None:
        self.products, self.basis = products, basis
        self.factors = products.mixing @ basis.values
        self.slopes = [products.mixing @ basis.first(i) for i in range(products.domain.n_states)]
        self.values = self._both_ways(self.factors, self.factors) / 2

    def first(self, i: int) -> Array:
        return self._both_ways(self.slopes[i], self.factors)

    def second(self, i: int, j: int) -> Array:
        bends = self.products.mixing @ self.basis.second(i, j)
        return np.asarray(
            self._both_ways(bends, self.factors) + self._both_ways(self.slopes[i], self.slopes[j])
        )

    def _both_ways(self, f: Array, g: Array) -> Array:
        left, right = self.products.pairs
        return np.asarray(f[left] * g[right] + g[left] * f[right])
