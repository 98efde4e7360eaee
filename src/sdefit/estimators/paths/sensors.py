"""Measurement noise: whether there is any, how large it is, and how it grows with the reading."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from sdefit.compute.arrays import Array, namespace
from sdefit.data.domain import TIME
from sdefit.estimators.paths.residuals import Residuals

_SIGNIFICANT, _SURE_OF_A_SENSOR = 4.0, 3.0  # standard errors; a sensor's noise has a known sign
_LEAST_CORRELATION = 0.01
_LEAST_SHARE = 0.25


def sensor_variances(residuals: Residuals) -> Array:
    """Measurement noise enters one step with a plus and the next with a minus."""
    steps, domain, paired = residuals.steps, residuals.pilot.domain, residuals.paired_trust
    before, start, end = (domain.standardise(z) for z in (steps.before, steps.start, steps.end))
    earlier = (before + start) * (steps.start[TIME] - steps.before[TIME])
    regressors = (start + end) * steps.durations
    earlier[TIME], regressors[TIME], start[TIME] = steps.start[TIME] - steps.before[TIME], steps.durations, 1
    # A wrong drift correlates the residuals too, so the test is on those of a fit that assumes no noise.
    instruments = start * residuals.trust
    error = np.linalg.lstsq(instruments @ regressors.T, instruments @ residuals.current.T, rcond=1e-9)[0].T
    now, previous = residuals.current - error @ regressors, residuals.previous - error @ earlier
    products = now * previous * paired
    chance = np.linalg.norm(products, axis=1)
    least = np.maximum(_SURE_OF_A_SENSOR * chance, _LEAST_CORRELATION * now**2 @ paired)
    # Its size is right only in the residuals of a pilot that allows for it.
    sums = np.minimum(products.sum(1), (residuals.current * residuals.previous) @ paired)
    return np.asarray(np.where(products.sum(1) < -least, -sums / max(paired.sum(), 1e-300), 0))


@dataclass(frozen=True, eq=False)
class Profile:
    """Each sensor's variance, as a multiple of its mean: a parabola (n, 3) in its own standardised state."""

    parabolas: Array

    @classmethod
    def measure(cls, residuals: Residuals, sensor: Array) -> "Profile":
        parabolas, x = np.tile([1.0, 0, 0], (len(sensor), 1)), _earlier_readings(residuals)
        for i in np.flatnonzero(sensor):
            powers, fit = np.vander(x[i], 3, increasing=True).T, parabolas[i]
            shares = -residuals.current[i] * residuals.previous[i] / sensor[i]
            for _ in range(2):  # the second time with the weights that the first implies
                weights = residuals.paired_trust / (1 + np.maximum(fit @ powers, 0)) ** 2
                solver = np.linalg.pinv(powers * weights @ powers.T) @ (powers * weights)
                fit = solver @ shares
            errors = np.linalg.norm(solver * (shares - fit @ powers), axis=1)
            if (np.abs(fit) > _SIGNIFICANT * errors)[1:].any():
                parabolas[i] = fit
        return cls(parabolas)

    def on(self, residuals: Residuals) -> Any:
        """The multiples (n, P) at some steps."""
        x = _earlier_readings(residuals)
        xp = namespace(x)
        level, slope, bend = (xp.asarray(column[:, None]) for column in self.parabolas.T)
        return xp.maximum(level + x * (slope + x * bend), _LEAST_SHARE)


def _earlier_readings(residuals: Residuals) -> Any:
    """A step's own readings would let its weight depend on its noise."""
    domain = residuals.pilot.domain
    return domain.standardise(residuals.steps.before)[domain.states, :]
