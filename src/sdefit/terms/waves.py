"""Periodic forcing: cosines of time."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from sdefit.compute.arrays import Array, StoredArrays
from sdefit.data.domain import TIME, Domain
from sdefit.terms.protocol import Derivatives, Group, Inputs, Term
from sdefit.terms.radial import Kernel


@dataclass(frozen=True, eq=False)
class Waves(Group):
    """`waves` (w, 2) holds the angular frequency and the phase of each `cos(ω t + φ)`."""

    waves: Array
    keys = ("waves",)
    is_periodic = True

    @classmethod
    def of(cls, terms: Sequence["Wave"], domain: Domain, kernel: Kernel) -> Self:
        return cls(np.array([[t.frequency, phase] for t in terms for phase in (0, np.pi / 2)]).reshape(-1, 2))

    @classmethod
    def load(cls, header: dict[str, Any], stored: StoredArrays, n_inputs: int) -> Self:
        return cls(stored.take("waves", None, 2))

    def values(self, at: Inputs) -> Any:
        # Time is not clipped: a periodic forcing goes on past the record.
        xp, t = at.xp, (at.z[TIME, :] - float(at.domain.mean[TIME])) / float(at.domain.scale[TIME])
        return xp.cos(xp.asarray(self.waves[:, :1]) * t + xp.asarray(self.waves[:, 1:]))

    def derivatives(self, at: Inputs, powers: Derivatives) -> Derivatives:
        flat = np.zeros((self.size, at.z.shape[1]))
        return Derivatives(self.values(at), lambda i: flat, lambda i, j: flat)

    def inputs(self, n_inputs: int) -> Array:
        return np.tile(np.arange(n_inputs) == TIME, (self.size, 1))

    def embedded(self, places: Array, n_inputs: int) -> Self:
        return self


@dataclass(frozen=True)
class Wave(Term):
    """A cosine and a sine of standardised time."""

    frequency: float
    kind = Waves
    inputs = (TIME,)
    whitening = np.eye(2)

    @property
    def least_rate(self) -> float:
        return self.frequency / 2

    def log_prior(self, n_states: int) -> float:
        return -11.0  # the data picked its frequency too

    def describe(self, rates: Array | None, domain: Domain, names: Sequence[str]) -> str:
        return f"wave(period {2 * np.pi * domain.scale[TIME] / self.frequency:.4g})"
