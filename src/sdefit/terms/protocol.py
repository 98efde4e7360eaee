"""What a kind of term provides. To add one, write a `Term` and its `Group`, and list it in `basis.KINDS`."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from sdefit.compute.arrays import Array, StoredArrays
from sdefit.data.domain import Domain
from sdefit.terms.radial import Kernel


class Inputs(NamedTuple):
    """Inputs `z` (D, P), and the `powers` `[1, y, y²]` of `y`: `z` clipped to the box, and standardised.

    `xp` is an array API namespace, or one that builds symbolic expressions under the same names.
    """

    xp: Any
    domain: Domain
    z: Any
    powers: Any


class Derivatives(NamedTuple):
    """Features `values` (size, P), and their derivatives of the same shape along the states i and j."""

    values: Array
    first: Callable[[int], Array]
    second: Callable[[int, int], Array]


@dataclass(frozen=True, eq=False)
class Group(ABC):
    """The features of all the terms of one kind, which are evaluated together.

    The fields named in `keys` are arrays with a row for each feature. The model file uses the same names.
    """

    keys: ClassVar[tuple[str, ...]]
    is_polynomial: ClassVar[bool] = False
    is_periodic: ClassVar[bool] = False
    has_length_scales: ClassVar[bool] = False
    needs_squares: ClassVar[bool] = False  # `Inputs.powers` may stop before `y²` otherwise

    @classmethod
    @abstractmethod
    def of(cls, terms: Sequence[Any], domain: Domain, kernel: Kernel) -> Self:
        """The features of `terms`, in their order. There may be none."""

    @classmethod
    @abstractmethod
    def load(cls, header: dict[str, Any], stored: StoredArrays, n_inputs: int) -> Self:
        """The group whose `header` and `arrays` were saved. Raises ValueError if they do not fit."""

    @abstractmethod
    def values(self, at: Inputs) -> Any:
        """The features (size, P), as arrays or as expressions."""

    @abstractmethod
    def derivatives(self, at: Inputs, powers: Derivatives) -> Derivatives:
        """The chain rule, from the derivatives of `at.powers`."""

    @abstractmethod
    def inputs(self, n_inputs: int) -> Array:
        """Which inputs each feature depends on: (size, D) booleans."""

    @abstractmethod
    def embedded(self, places: Array, n_inputs: int) -> Self:
        """The same features in a domain of `n_inputs`, where the present inputs are at `places`."""

    @property
    def header(self) -> dict[str, Any]:
        return {}

    @property
    def arrays(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in self.keys}

    @property
    def size(self) -> int:
        return len(getattr(self, self.keys[0]))

    def __getitem__(self, keep: Array) -> Self:
        return replace(self, **{key: rows[keep] for key, rows in self.arrays.items()})

    def __add__(self, other: Self) -> Self:
        return replace(
            self, **{key: np.vstack([rows, other.arrays[key]]) for key, rows in self.arrays.items()}
        )


class Term(ABC):
    """`size` features of some `inputs`, which selection takes or leaves as a whole.

    `whitening` (size, size) turns weights with a standard normal prior into those of the features.
    `degree` is infinite unless the term is a polynomial. `least_rate` is the inverse length scale that a
    kernel needs to represent it.
    """

    kind: ClassVar[type[Group]]
    inputs: tuple[int, ...]
    whitening: Array

    @abstractmethod
    def log_prior(self, n_states: int) -> float:
        """The log prior odds that a drift has this term."""

    @abstractmethod
    def describe(self, rates: Array | None, domain: Domain, names: Sequence[str]) -> str:
        """The term in words, in the data's units. `rates` are the inverse length scales that were chosen."""

    @property
    def size(self) -> int:
        return len(self.whitening)

    @property
    def degree(self) -> float:
        return math.inf

    @property
    def least_rate(self) -> float:
        return 0.0


def is_affine(term: Term) -> bool:
    return term.degree <= 1
