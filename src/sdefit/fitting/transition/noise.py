"""What a pilot drift's residuals say about the noise in steps: diffusion, sensor noise, memory."""

from dataclasses import dataclass

import numpy as np

from sdefit.arrays import Array
from sdefit.fitting.transition.memory import memory_factor
from sdefit.fitting.transition.residuals import Residuals
from sdefit.fitting.transition.spectrum import Flat, flat_part
from sdefit.kernels.domain import TIME

_SIGNIFICANT, _SURE_OF_A_SENSOR = 4.0, 3.0  # standard errors; a sensor's noise has a known sign
_LEAST_CORRELATION = 0.01


@dataclass(frozen=True, eq=False)
class StepNoise:
    """The noise in steps, per state.

    Attributes
    ----------
    diffusion : mean of `a`'s diagonal, including what the pilot's drift fails to explain
    sensor : variance of the measurement noise
    memory : the factor by which correlation between steps lessens their information
    control_response : (d, n), how a closed loop passes the last measurement on to the control
    flat : for the states with a noisy sensor, the diffusion as the spectrum of the steps in order shows it
    """

    diffusion: Array
    sensor: Array
    memory: Array
    control_response: Array
    flat: Flat

    @classmethod
    def measure(cls, residuals: Residuals, in_order: Residuals, pinned_sensor: Array | None) -> "StepNoise":
        """From a random sample of steps, and some steps in path order."""
        steps, pilot, trust = residuals.steps, residuals.pilot, residuals.trust
        now, paired = residuals.current, trust * steps.has_previous
        sensor = _sensor_variances(residuals, paired) if pinned_sensor is None else pinned_sensor**2
        squares, duration = now**2 @ trust, steps.durations @ trust
        ordered = in_order.current * in_order.trust
        flat = flat_part(in_order.steps, ordered, sensor)
        lasting = np.where(
            flat.precision > 0, flat.variance * trust.sum(), squares - 2 * sensor * trust.sum()
        )
        diffusion = np.maximum(lasting, 0.01 * squares) / duration
        moves = (steps.end - steps.start)[pilot.domain.states] ** 2 @ trust / duration
        least = (
            1e-10 * moves + 1e-20 * pilot.domain.scale[pilot.domain.states] ** 2 / pilot.domain.scale[TIME]
        )
        response = np.zeros((pilot.domain.n_controls, len(sensor)))
        if sensor.any():
            response = _control_response(residuals, sensor > 0)
        memory = memory_factor(in_order.steps, ordered, diffusion + least, sensor)
        return cls(diffusion + least, sensor, memory, response, flat)


def _sensor_variances(residuals: Residuals, paired: Array) -> Array:
    """Measurement noise enters one step with a plus and the next with a minus."""
    steps, domain = residuals.steps, residuals.pilot.domain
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


def _control_response(residuals: Residuals, noisy: Array) -> Array:
    steps, controls = residuals.steps, residuals.pilot.domain.controls
    change, surprise = (steps.start - steps.before)[controls], residuals.surprise * noisy[:, None]
    lengths = np.linalg.norm(surprise, axis=1) + 1e-300
    response = np.linalg.lstsq((surprise / lengths[:, None]).T, change.T)[0].T
    chance = np.sqrt(change**2 @ (surprise**2).T) / lengths  # so a few large switches prove nothing
    return np.asarray(np.where(np.abs(response) > _SIGNIFICANT * chance, response / lengths, 0))
