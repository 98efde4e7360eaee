"""The features that every learned function is a weighted sum of: their values, derivatives and file form."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from operator import add
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from sdefit.compute.arrays import Array, StoredArrays, namespace
from sdefit.data.domain import TIME, Domain
from sdefit.terms.kernels import Kernels
from sdefit.terms.polynomials import Monomials
from sdefit.terms.protocol import Derivatives, Group, Inputs, Term
from sdefit.terms.radial import Kernel
from sdefit.terms.ridges import Ridges
from sdefit.terms.waves import Waves

KINDS: tuple[type[Group], ...] = (Monomials, Kernels, Waves, Ridges)  # in the order of the features


class Response(NamedTuple):
    """How a feedback control follows the state: `jacobian` (d, n, P) and `hessian` (d, n, n, P)."""

    jacobian: Array
    hessian: Array


@dataclass(frozen=True, eq=False)
class Basis:
    """One group of features for each of `KINDS`. A group may be empty."""

    domain: Domain
    groups: tuple[Group, ...]

    @classmethod
    def of(cls, terms: Iterable[Term], domain: Domain, kernel: Kernel) -> "Basis":
        """The features of `terms`, kind by kind."""
        terms = list(terms)
        return cls(domain, tuple(k.of([t for t in terms if t.kind is k], domain, kernel) for k in KINDS))

    def __add__(self, other: "Basis") -> "Basis":
        return replace(self, groups=tuple(map(add, self.groups, other.groups)))

    @cached_property
    def size(self) -> int:
        return sum(group.size for group in self.groups)

    @cached_property
    def _present(self) -> list[Group]:
        return [group for group in self.groups if group.size]

    @cached_property
    def _needs_squares(self) -> bool:
        return any(group.needs_squares for group in self._present)

    def values(self, z: Any) -> Any:
        """Features (size, P) at inputs `z` (D, P), in any array API library."""
        xp = namespace(z)
        return xp.concat(self.pieces(z, self.domain.clip(z), xp))

    def pieces(self, z: Any, clipped: Any, xp: Any) -> list[Any]:
        """The features of each kind that is present, without the copy that joins them."""
        y, size = self.domain.standardise(clipped, xp), self.domain.size
        powers = xp.empty((1 + 2 * size if self._needs_squares else 1 + size, z.shape[1]), dtype=xp.float64)
        powers[0, :], powers[1 : 1 + size, :] = 1.0, y
        if self._needs_squares:
            powers[1 + size :, :] = y * y
        at = Inputs(xp, self.domain, z, powers)
        return [group.values(at) for group in self._present]

    def derivatives(self, z: Array, response: Response | None = None) -> Derivatives:
        """The derivatives of `x ↦ φ(t, x, u(t, x))` at inputs `z` (D, P). No response means open loop."""
        powers = _powers(self.domain, z, response)
        parts = [g.derivatives(Inputs(np, self.domain, z, powers.values), powers) for g in self._present]
        return Derivatives(
            np.vstack([part.values for part in parts]),
            lambda i: np.vstack([part.first(i) for part in parts]),
            lambda i, j: np.vstack([part.second(i, j) for part in parts]),
        )

    def without_unused(self, keep: Array) -> tuple["Basis", Array]:
        """A basis with at least the features in the mask `keep`, and the mask of those that it has."""
        masks = np.split(keep, np.cumsum([group.size for group in self.groups]))
        return replace(self, groups=tuple(g[mask] for g, mask in zip(self.groups, masks, strict=False))), keep

    def embedded(self, domain: Domain, places: Array) -> "Basis":
        """The same features in a larger `domain`, where the present inputs are at `places`."""
        return Basis(domain, tuple(group.embedded(places, domain.size) for group in self.groups))

    def where(self, test: Callable[[Group], bool]) -> Array:
        """The mask of the features whose group passes `test`."""
        return np.repeat([test(group) for group in self.groups], [group.size for group in self.groups])

    @property
    def inputs(self) -> Array:
        """Which inputs each feature depends on: (size, D) booleans."""
        return np.vstack([group.inputs(self.domain.size) for group in self.groups])

    @property
    def trending(self) -> Array:
        """The mask of the features that depend on time in a way that does not repeat."""
        return np.asarray(self.inputs[:, TIME] & ~self.where(lambda group: group.is_periodic))

    def saved(self) -> tuple[dict[str, Any], dict[str, Array]]:
        """The entries of a model file's header, and its arrays. `load_features` reads them."""
        header = {key: value for group in self.groups for key, value in group.header.items()}
        return header, {key: rows for group in self.groups for key, rows in group.arrays.items()}


def _powers(domain: Domain, z: Array, response: Response | None) -> Derivatives:
    """`[1, y, y²]` and its derivatives along the states: Eq. 56, and Eq. 57 as corrected."""
    clipped, zero = domain.clip(z), np.zeros(z.shape[1])
    y, gain = domain.standardise(clipped), (clipped == z) / domain.scale[:, None]  # flat outside the box
    dy = np.zeros((domain.n_states, *y.shape))
    dy[:, domain.states] = np.eye(domain.n_states)[:, :, None]
    if response:
        dy[:, domain.controls] = response.jacobian.swapaxes(0, 1)
    dy *= gain
    firsts = [np.vstack([zero, tangent, 2 * y * tangent]) for tangent in dy]

    def second(i: int, j: int) -> Array:
        bend = np.zeros_like(y)
        if response:
            bend[domain.controls] = gain[domain.controls] * response.hessian[:, i, j]
        return np.vstack([zero, bend, 2 * (y * bend + dy[i] * dy[j])])

    return Derivatives(np.vstack([1 + zero, y, y**2]), firsts.__getitem__, second)


@dataclass(frozen=True, eq=False)
class Products:
    """The products `φⱼ φₖ`, j ≤ k, of `φ = mixing @ basis`: the features of `Φᵀ W Φ`. See `Basis`."""

    basis: Basis
    mixing: Array

    @property
    def domain(self) -> Domain:
        return self.basis.domain

    @cached_property
    def pairs(self) -> tuple[Array, ...]:
        return np.triu_indices(len(self.mixing))

    @property
    def size(self) -> int:
        return len(self.pairs[0])

    def values(self, z: Any) -> Any:
        return self.pieces(z, self.domain.clip(z), namespace(z))[0]

    def pieces(self, z: Any, clipped: Any, xp: Any) -> list[Any]:
        factors = xp.asarray(self.mixing) @ xp.concat(self.basis.pieces(z, clipped, xp))
        first, second = (xp.take(factors, xp.asarray(index), axis=0) for index in self.pairs)
        return [first * second]

    def derivatives(self, z: Array, response: Response | None = None) -> Derivatives:
        basis, (left, right) = self.basis.derivatives(z, response), self.pairs
        factors = self.mixing @ basis.values
        slopes = [self.mixing @ basis.first(i) for i in range(self.domain.n_states)]

        def both_ways(f: Array, g: Array) -> Any:
            return f[left] * g[right] + g[left] * f[right]

        def second(i: int, j: int) -> Any:
            return both_ways(self.mixing @ basis.second(i, j), factors) + both_ways(slopes[i], slopes[j])

        return Derivatives(factors[left] * factors[right], lambda i: both_ways(slopes[i], factors), second)

    def without_unused(self, keep: Array) -> tuple["Products", Array]:
        return self, np.ones_like(keep)

    def embedded(self, domain: Domain, places: Array) -> "Products":
        return replace(self, basis=self.basis.embedded(domain, places))

    def where(self, test: Callable[[Group], bool]) -> Array:
        return np.zeros(self.size, bool)  # a product belongs to no group

    @property
    def inputs(self) -> Array:
        return np.tile(self.basis.inputs.any(0), (self.size, 1))

    @property
    def trending(self) -> Array:
        return np.full(self.size, self.mixing[:, self.basis.trending].any())

    def saved(self) -> tuple[dict[str, Any], dict[str, Array]]:
        header, arrays = self.basis.saved()
        return header, arrays | {"mixing": self.mixing}


Features: TypeAlias = Basis | Products


def load_features(header: dict[str, Any], stored: StoredArrays, domain: Domain) -> Features:
    basis = Basis(domain, tuple(kind.load(header, stored, domain.size) for kind in KINDS))
    return Products(basis, stored.take("mixing", None, basis.size)) if "mixing" in stored else basis
