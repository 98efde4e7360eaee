"""The features that every learned function is a weighted sum of, and the loop that evaluates them."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np

from sdefit.compute.arrays import Array, namespace
from sdefit.data.domain import TIME, Domain
from sdefit.terms.radial import Kernel, exponent_matrix


@dataclass(frozen=True, eq=False)
class Basis:
    """Monomials, then kernel bumps, then waves in time, of the standardised inputs.

    Attributes
    ----------
    monomials : (p, 3) integers
        The three factors of each, as indices into `[1, t, x, u]`: `(0, 0, 0)` is the constant.
    centres, rates : (m, D)
        Each bump's centre and inverse length scales. A rate of zero ignores that input.
    waves : (w, 2)
        Angular frequency and phase of `cos(ω t + φ)`.
    """

    domain: Domain
    kernel: Kernel
    monomials: Array
    centres: Array
    rates: Array
    waves: Array

    @classmethod
    def empty(cls, domain: Domain, kernel: Kernel) -> "Basis":
        no_bumps = np.empty((0, domain.size))
        return cls(domain, kernel, np.empty((0, 3), int), no_bumps, no_bumps, np.empty((0, 2)))

    @property
    def basis(self) -> "Basis":
        """Itself, so that either kind of `Features` has one."""
        return self

    @property
    def size(self) -> int:
        return len(self.monomials) + len(self.centres) + len(self.waves)

    @cached_property
    def exponent_matrix(self) -> Array:
        return exponent_matrix(self.centres, self.rates)

    @cached_property
    def _factors(self) -> list[Array]:
        return [np.ascontiguousarray(column) for column in self.monomials.T if column.any()] or [
            self.monomials[:, 0]
        ]

    def values(self, z: Any) -> Any:
        """Features (size, P) at inputs `z` (D, P), in any array API library."""
        xp = namespace(z)
        return xp.concat(self.pieces(z, self.domain.clip(z)))

    def pieces(self, z: Any, clipped: Any) -> list[Any]:
        """The features of each kind that is present, without the copy that joins them."""
        xp, size = namespace(z), self.domain.size
        y = self.domain.standardise(clipped)
        powers = xp.empty((1 + 2 * size if len(self.centres) else 1 + size, z.shape[1]), dtype=z.dtype)
        powers[0, :], powers[1 : 1 + size, :] = 1.0, y
        first, *others = self._factors
        products = xp.take(powers, xp.asarray(first), axis=0)
        for factor in others:
            products *= xp.take(powers, xp.asarray(factor), axis=0)
        pieces = [products]
        if len(self.centres):
            powers[1 + size :, :] = y * y
            pieces.append(self.kernel(xp.asarray(self.exponent_matrix) @ powers, xp))
        if len(self.waves):  # not clipped: a periodic forcing goes on past the record
            t = (z[TIME, :] - float(self.domain.mean[TIME])) / float(self.domain.scale[TIME])
            pieces.append(xp.cos(xp.asarray(self.waves[:, :1]) * t + xp.asarray(self.waves[:, 1:])))
        return pieces

    def without_unused(self, keep: Array) -> tuple["Basis", Array]:
        """A basis with at least the features in the mask `keep`, and the mask of those that it has."""
        monomials, bumps, waves = np.split(keep, np.cumsum([len(self.monomials), len(self.centres)]))
        smaller = replace(
            self,
            monomials=self.monomials[monomials],
            centres=self.centres[bumps],
            rates=self.rates[bumps],
            waves=self.waves[waves],
        )
        return smaller, keep

    @property
    def inputs(self) -> Array:
        """Which inputs each feature depends on: (size, D) booleans."""
        indices = np.arange(self.domain.size)
        in_monomials = (self.monomials[:, :, None] == 1 + indices).any(1)
        return np.vstack([in_monomials, self.rates > 0, np.tile(indices == TIME, (len(self.waves), 1))])


@dataclass(frozen=True, eq=False)
class Products:
    """The products `φⱼ φₖ`, j ≤ k, of `φ = mixing @ basis`: the features of `Φᵀ W Φ`."""

    basis: Basis
    mixing: Array

    @property
    def domain(self) -> Domain:
        return self.basis.domain

    @cached_property
    def pairs(self) -> tuple[Array, Array]:
        first, second = np.triu_indices(len(self.mixing))
        return first, second

    @property
    def size(self) -> int:
        return len(self.pairs[0])

    def values(self, z: Any) -> Any:
        xp = namespace(z)
        factors = xp.asarray(self.mixing) @ self.basis.values(z)
        first, second = (xp.take(factors, xp.asarray(index), axis=0) for index in self.pairs)
        return first * second

    def pieces(self, z: Any, clipped: Any) -> list[Any]:
        return [self.values(z)]

    def without_unused(self, keep: Array) -> tuple["Products", Array]:
        return self, np.ones_like(keep)

    @property
    def inputs(self) -> Array:
        return np.tile(self.basis.inputs.any(0), (self.size, 1))


Features: TypeAlias = Basis | Products
