"""Normal equations: all that a fit keeps of its rows. They add, so blocks can be anywhere."""

from dataclasses import dataclass
from typing import Any

from sdefit.compute.arrays import Array, to_numpy


@dataclass(frozen=True, eq=False)
class NormalEquations:
    """`gram = AᵀA` and `moment = Aᵀy`, for `count` rows `A w ≈ y`."""

    gram: Array
    moment: Array
    count: int

    @classmethod
    def from_rows(cls, design: Any, targets: Any) -> "NormalEquations":
        """From `design` (unknowns, rows) and `targets` (rows,), in any array API library."""
        return cls(to_numpy(design @ design.T), to_numpy(design @ targets), targets.shape[0])

    def __add__(self, other: "NormalEquations") -> "NormalEquations":
        return NormalEquations(self.gram + other.gram, self.moment + other.moment, self.count + other.count)

    def in_terms_of(self, transform: Any) -> "NormalEquations":
        """The equations for `v`, where `w = transform @ v`. The transform may be sparse."""
        return NormalEquations(
            transform.T @ (transform.T @ self.gram).T, transform.T @ self.moment, self.count
        )
