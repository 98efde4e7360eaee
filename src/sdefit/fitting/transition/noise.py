"""What a pilot model's residuals say about the noise in steps: diffusion, sensor noise, memory."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from sdefit.arrays import Array, namespace
from sdefit.fitting.rows import mean_jacobian
from sdefit.fitting.transition.memory import memory_factor
from sdefit.fitting.transition.steps import Pace, Steps
from sdefit.kernels.domain import TIME, stack_inputs
from sdefit.model.learned import LearnedSDE
from sdefit.model.roots import diagonal_of

_SIGNIFICANT = 4.0  # standard errors
_LEAST_CORRELATION = 0.01
_SHORT_SCALE = 0.4  # a length scale that few features are below, in standard deviations
# Shares of the mean diffusion below which no row's noise is believed. The diffusion's own rows are
# weighted by its square, so one dip in the pilot would otherwise decide the next fit.
DRIFT_FLOOR, DIFFUSION_FLOOR = 0.05, 0.25


@dataclass(frozen=True, eq=False)
class Residuals:
    """A pilot model's errors on some steps, in any array API library."""

    steps: Steps
    pilot: LearnedSDE
    pace: Pace

    @cached_property
    def trust(self) -> Any:
        return self.pace.trust(self.steps.durations)

    @cached_property
    def drift_at_start(self) -> Any:
        return self.pilot.drift_field(self.steps.start)

    @cached_property
    def current(self) -> Any:
        """`ΔX − ∫ b dt`, (n, P), by the trapezoid rule with the end correction of a linear system."""
        steps, x = self.steps, self.pilot.domain.states
        durations, change = steps.durations, self.pilot.drift_field(steps.end) - self.drift_at_start
        bend = namespace(change).asarray(self.jacobian / 12) @ change * durations
        return steps.end[x, :] - steps.start[x, :] - durations * (self.drift_at_start + change / 2 - bend)

    @cached_property
    def jacobian(self) -> Array:
        return mean_jacobian(self.pilot, self.pace.typical)

    @cached_property
    def _previous_parts(self) -> tuple[Any, Any]:
        steps, x = self.steps, self.pilot.domain.states
        duration, drift = steps.start[TIME, :] - steps.before[TIME, :], self.pilot.drift_field(steps.before)
        surprise = steps.start[x, :] - steps.before[x, :] - duration * drift
        return surprise, surprise - duration * (self.drift_at_start - drift) / 2

    @property
    def surprise(self) -> Any:
        """The previous step's error by Euler's rule, which does not involve the present control."""
        return self._previous_parts[0]

    @property
    def previous(self) -> Any:
        """`current` for the previous step; zero on a path's first step."""
        return self._previous_parts[1]


@dataclass(frozen=True, eq=False)
class StepNoise:
    """The noise in steps, per state.

    Attributes
    ----------
    diffusion : mean of `a`'s diagonal, including what the pilot's drift fails to explain
    sensor : variance of the measurement noise
    sensor_share : how much of it is left in a sum over steps
    memory : the factor by which correlation between steps lessens their information
    tails : the factor by which squared residuals scatter more than a Gaussian's
    control_response : (d, n), how a closed loop passes the last measurement on to the control
    pilot_mean : mean of the pilot's own diagonal, which turns it into relative weights
    """

    diffusion: Array
    sensor: Array
    sensor_share: float
    memory: Array
    tails: Array
    control_response: Array
    pilot_mean: Array

    @classmethod
    def measure(cls, residuals: Residuals, in_order: Residuals, pinned_sensor: Array | None) -> "StepNoise":
        """From a random sample of steps, and some steps in path order."""
        steps, pilot, trust = residuals.steps, residuals.pilot, residuals.trust
        now, paired = residuals.current, trust * steps.has_previous
        sensor = _sensor_variances(residuals, paired) if pinned_sensor is None else pinned_sensor**2
        squares, duration = now**2 @ trust, steps.durations @ trust
        diffusion = np.maximum(squares - 2 * sensor * trust.sum(), 0.01 * squares) / duration
        moves = (steps.end - steps.start)[pilot.domain.states] ** 2 @ trust / duration
        least = (
            1e-10 * moves + 1e-20 * pilot.domain.scale[pilot.domain.states] ** 2 / pilot.domain.scale[TIME]
        )
        response = np.zeros((pilot.domain.n_controls, len(sensor)))
        if sensor.any():
            response = _control_response(residuals, sensor > 0)
        mean = diagonal_of(pilot.diffusion_at(pilot.support)).mean(1)
        memory = memory_factor(in_order.steps, in_order.current * in_order.trust, diffusion + least, sensor)
        # Measurement noise cancels between neighbouring steps, as far as their features are alike.
        change = ((steps.start - steps.before) / pilot.domain.scale[:, None]) ** 2 @ paired
        share = min(1.0, float(change.sum() / max(paired.sum(), 1e-300)) / (2 * _SHORT_SCALE**2))
        noise = cls(diffusion + least, sensor, share, memory, np.ones_like(sensor), response, mean)
        return replace(noise, tails=noise._tails(residuals))

    def _tails(self, residuals: Residuals) -> Array:
        steps, now = residuals.steps, residuals.current
        diagonal = diagonal_of(residuals.pilot.diffusion_at(steps.start))
        local = np.stack(
            [level * self.relative(i, diagonal, DIFFUSION_FLOOR) for i, level in enumerate(self.diffusion)]
        )
        squares = now**2 + 2 * (self.sensor > 0)[:, None] * now * residuals.previous
        ratios = squares / (local * steps.durations + 2 * self.sensor[:, None])
        mean, square = (np.average(ratios**power, axis=1, weights=residuals.trust) for power in (1, 2))
        return np.asarray(np.maximum((square - mean**2) / (2 * np.maximum(mean, 1) ** 2), 1))

    def instruments(self, residuals: Residuals) -> Any:
        """Inputs that are close to each step's start, yet free of the noise in its measurement."""
        steps, domain = residuals.steps, residuals.pilot.domain
        if not self.sensor.any():
            return steps.start
        xp = namespace(steps.start)
        x = xp.where(
            xp.asarray(self.sensor > 0)[:, None],
            steps.before[domain.states, :],
            steps.start[domain.states, :],
        )
        u = steps.start[domain.controls, :] - xp.asarray(self.control_response) @ residuals.surprise
        return stack_inputs(steps.start[TIME, :], x, u)

    def relative(self, state: int, pilot_diagonal: Any, floor: float) -> Any:
        """The local diffusion of one state as a multiple of its mean."""
        local = pilot_diagonal[state, :] / float(self.pilot_mean[state] + 1e-300)
        return (local + floor) / (1 + floor)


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
    least = np.maximum(_SIGNIFICANT * np.linalg.norm(products, axis=1), _LEAST_CORRELATION * now**2 @ paired)
    # Its size is right only in the residuals of a pilot that allows for it.
    sums = np.minimum(products.sum(1), (residuals.current * residuals.previous) @ paired)
    return np.asarray(np.where(products.sum(1) < -least, -sums / max(paired.sum(), 1e-300), 0))


def _control_response(residuals: Residuals, noisy: Array) -> Array:
    steps, controls = residuals.steps, residuals.pilot.domain.controls
    change, surprise = (steps.start - steps.before)[controls], residuals.surprise * noisy[:, None]
    lengths = np.linalg.norm(surprise, axis=1) + 1e-300
    response = np.linalg.lstsq((surprise / lengths[:, None]).T, change.T)[0].T
    chance = np.linalg.norm(change, axis=1, keepdims=True) / len(steps) ** 0.5
    return np.asarray(np.where(np.abs(response) > _SIGNIFICANT * chance, response / lengths, 0))
