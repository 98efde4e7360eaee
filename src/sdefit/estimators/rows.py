"""What the kinds of rows share."""

from enum import Enum, auto
from typing import Any

import numpy as np

from sdefit.compute.arrays import Array
from sdefit.model.field import Field


class TooLittleData(ValueError):
    """The experiments give no rows of this kind."""


class Effort(Enum):
    """How much of the data to use. Only `ALL` takes time that grows with it."""

    FIRST_GLANCE = auto()
    GLANCE = auto()
    SAMPLE = auto()
    ALL = auto()

    @property
    def tempers(self) -> bool:
        """Whether correlated innovations count for less. At first, they only show that terms are missing."""
        return self is not Effort.FIRST_GLANCE

    @property
    def is_glance(self) -> bool:
        return self in (Effort.FIRST_GLANCE, Effort.GLANCE)


def extremes_first(z: Array) -> Array:
    """The inputs (D, P), after a copy of the points at which some input is least or greatest."""
    return np.hstack([z[:, z.argmin(1)], z[:, z.argmax(1)], z])


def series_weight(drift: Field, step: Any) -> Any:
    """One where a series in the drift's mean slope holds over `step`, fading to zero where it does not."""
    square = (drift.mean_rate / 2 * step) ** 2
    return 1 / (1 + square * square)
