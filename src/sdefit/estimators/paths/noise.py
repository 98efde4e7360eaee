"""What a pilot drift's residuals say about the noise in steps: diffusion, sensor noise, memory."""

from dataclasses import dataclass

import numpy as np

from sdefit.compute.arrays import Array
from sdefit.data.domain import TIME
from sdefit.estimators.paths.memory import memory_factor
from sdefit.estimators.paths.residuals import Residuals
from sdefit.estimators.paths.sensors import Profile, sensor_variances
from sdefit.estimators.paths.spectrum import Flat, flat_part


@dataclass(frozen=True, eq=False)
class StepNoise:
    """The noise in steps, per state.

    Attributes
    ----------
    diffusion : mean of `a`'s diagonal, including what the pilot's drift fails to explain
    sensor : variance of the measurement noise
    memory : the factor by which correlation between steps lessens their information
    flat : for the states with a noisy sensor, the diffusion as the spectrum of the steps in order shows it
    profile : how the measurement noise varies with the reading
    """

    diffusion: Array
    sensor: Array
    memory: Array
    flat: Flat
    profile: Profile

    @classmethod
    def measure(cls, residuals: Residuals, in_order: Residuals, pinned_sensor: Array | None) -> "StepNoise":
        """From a random sample of steps, and some steps in path order."""
        steps, pilot, trust = residuals.steps, residuals.pilot, residuals.trust
        sensor = sensor_variances(residuals) if pinned_sensor is None else pinned_sensor**2
        squares, duration = residuals.current**2 @ trust, steps.durations @ trust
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
        memory = memory_factor(in_order.steps, ordered, diffusion + least, sensor)
        return cls(diffusion + least, sensor, memory, flat, Profile.measure(residuals, sensor))
