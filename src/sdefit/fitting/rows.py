"""What the search asks of a kind of rows."""

from enum import Enum, auto
from typing import Protocol

import numpy as np

from sdefit.arrays import Array
from sdefit.data.experiment import Names
from sdefit.fitting.equations import NormalEquations
from sdefit.fitting.layout import Layout
from sdefit.model.learned import LearnedSDE


class TooLittleData(ValueError):
    """The experiments give no rows of this kind."""


class Effort(Enum):
    """How much of the data to use. Only `ALL` takes time that grows with it."""

    GLANCE = auto()
    SAMPLE = auto()
    ALL = auto()


class Rows(Protocol):
    """Data as rows of a regression whose noise has been scaled to one."""

    @property
    def method(self) -> str: ...

    @property
    def names(self) -> Names: ...

    @property
    def count(self) -> int:
        """How many steps or individuals there are."""

    @property
    def couples_outputs(self) -> bool:
        """Whether one row involves several outputs, so that they must be solved together."""

    @property
    def inputs(self) -> Array:
        """A sample of the inputs (D, P) in random order; the first few span their whole range."""

    def typical_size(self, pattern: Array) -> float:
        """An order of magnitude for the output with this pattern."""

    def frequencies(self, pilot: LearnedSDE) -> list[float]:
        """Angular frequencies at which something may force the system periodically."""

    @property
    def sensor_noise(self) -> Array:
        """The standard deviation of each state's measurement noise, as last estimated."""

    def equations(self, layout: Layout, pilot: LearnedSDE, effort: Effort) -> list[NormalEquations]:
        """One system for all outputs if they are coupled, else one for each.

        `pilot` is the best model so far. It sets the rows' weights and their higher-order corrections.
        """


def extremes_first(z: Array) -> Array:
    """The inputs (D, P), after a copy of the points at which some input is least or greatest."""
    return np.hstack([z[:, z.argmin(1)], z[:, z.argmax(1)], z])


def mean_jacobian(pilot: LearnedSDE, step: float) -> Array:
    """The drift's mean slope in the state, faded out where `step` is too long for a series in it."""
    slope = pilot.drift_field.slope[:, pilot.domain.states]
    return np.asarray(slope / (1 + (np.abs(np.linalg.eigvals(slope)).max() * step / 2) ** 4))
