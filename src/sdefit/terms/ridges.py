"""Ridge functions `tanh(v · y + c)` of the standardised inputs, whose directions are learned."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from sdefit.compute.arrays import Array, StoredArrays
from sdefit.data.domain import Domain
from sdefit.terms.protocol import Derivatives, Group, Inputs, Term
from sdefit.terms.radial import Kernel


@dataclass(frozen=True, eq=False)
class Ridges(Group):
    """`ridges` (r, 1 + D) holds the offset and the direction of each."""

    ridges: Array
    keys = ("ridges",)

    @classmethod
    def of(cls, terms: Sequence["Ridge"], domain: Domain, kernel: Kernel) -> Self:
        return cls(np.array([term.coefficients for term in terms]).reshape(-1, 1 + domain.size))

    @classmethod
    def load(cls, header: dict[str, Any], stored: StoredArrays, n_inputs: int) -> Self:
        known = "ridges" in stored  # files of version 1 have none
        return cls(stored.take("ridges", None, 1 + n_inputs) if known else np.empty((0, 1 + n_inputs)))

    def values(self, at: Inputs) -> Any:
        return at.xp.tanh(at.xp.asarray(self.ridges) @ at.powers[: self.ridges.shape[1], :])

    def derivatives(self, at: Inputs, powers: Derivatives) -> Derivatives:
        values, size = self.values(at), self.ridges.shape[1]
        slopes = 1 - values**2

        def rise(i: int) -> Any:
            return self.ridges @ powers.first(i)[:size]

        def second(i: int, j: int) -> Any:
            return slopes * (self.ridges @ powers.second(i, j)[:size] - 2 * values * rise(i) * rise(j))

        return Derivatives(values, lambda i: slopes * rise(i), second)

    def inputs(self, n_inputs: int) -> Array:
        return np.asarray(self.ridges[:, 1:] != 0)

    def embedded(self, places: Array, n_inputs: int) -> Self:
        return type(self)(self.ridges @ np.eye(1 + n_inputs)[np.append(0, 1 + places)])


class Ridge(Term):
    """One ridge function, with its offset and direction as `coefficients` (1 + D,)."""

    kind = Ridges
    whitening = np.eye(1)

    def __init__(self, coefficients: Array) -> None:
        self.coefficients, self.inputs = coefficients, tuple(np.flatnonzero(coefficients[1:]).tolist())

    def log_prior(self, n_states: int) -> float:
        return -7.0  # the data picked its direction too

    def describe(self, rates: Array | None, domain: Domain, names: Sequence[str]) -> str:
        return f"tanh({', '.join(names[i] for i in self.inputs)})"
