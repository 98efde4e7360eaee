"""Monomials of the standardised inputs, up to degree three."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np

from sdefit.compute.arrays import Array, StoredArrays
from sdefit.data.domain import Domain, is_control
from sdefit.terms.protocol import Derivatives, Group, Inputs, Term
from sdefit.terms.radial import Kernel


@dataclass(frozen=True, eq=False)
class Monomials(Group):
    """`monomials` (p, 3) holds the factors of each, as indices into `[1, y]`: `(0, 0, 0)` is the constant."""

    monomials: Array
    keys = ("monomials",)
    is_polynomial = True

    @classmethod
    def of(cls, terms: Sequence["Monomial"], domain: Domain, kernel: Kernel) -> Self:
        return cls(1 + np.array([(*term.inputs, -1, -1, -1)[:3] for term in terms], int).reshape(-1, 3))

    @classmethod
    def load(cls, header: dict[str, Any], stored: StoredArrays, n_inputs: int) -> Self:
        monomials = stored.take("monomials", None, 3)
        if monomials.dtype.kind == "f" or ((monomials < 0) | (monomials > n_inputs)).any():
            raise ValueError(f"{stored.prefix}monomials must hold whole numbers from 0 to {n_inputs}")
        return cls(monomials)

    @cached_property
    def _factors(self) -> list[Array]:
        return [column.copy() for k, column in enumerate(self.monomials.T) if k == 0 or column.any()]

    def values(self, at: Inputs) -> Any:
        xp, (first, *others) = at.xp, self._factors
        products = xp.take(at.powers, xp.asarray(first), axis=0)
        for factor in others:
            products *= xp.take(at.powers, xp.asarray(factor), axis=0)
        return products

    def derivatives(self, at: Inputs, powers: Derivatives) -> Derivatives:
        index = self.monomials.T
        factors = powers.values[index]

        def product_rule(changes: Array) -> Any:
            return sum(changes[k] * factors[k - 1] * factors[k - 2] for k in range(3))

        def second(i: int, j: int) -> Any:
            f, g = powers.first(i)[index], powers.first(j)[index]
            cross = sum((f[k - 1] * g[k - 2] + f[k - 2] * g[k - 1]) * factors[k] for k in range(3))
            return product_rule(powers.second(i, j)[index]) + cross

        return Derivatives(factors.prod(0), lambda i: product_rule(powers.first(i)[index]), second)

    def inputs(self, n_inputs: int) -> Array:
        return np.asarray((self.monomials[:, :, None] == 1 + np.arange(n_inputs)).any(1))

    def embedded(self, places: Array, n_inputs: int) -> Self:
        return type(self)(np.append(0, 1 + places)[self.monomials])


@dataclass(frozen=True)
class Monomial(Term):
    """A product of up to three standardised inputs; of none, the constant."""

    inputs: tuple[int, ...]
    kind = Monomials
    whitening = np.eye(1)

    @property
    def degree(self) -> int:
        return len(self.inputs)

    def log_prior(self, n_states: int) -> float:
        # There are few powers of one input to choose from, and many products of several.
        value = -1.0 - self.degree if len(set(self.inputs)) > 1 else -1.5 - self.degree / 2
        # New controls often pass the old ones' range, where a power that was chosen by chance goes far wrong.
        return value - 4.0 * (sum(is_control(i, n_states) for i in self.inputs) > 1)

    def describe(self, rates: Array | None, domain: Domain, names: Sequence[str]) -> str:
        return "·".join(names[i] for i in self.inputs) or "constant"


CONSTANT = Monomial(())
