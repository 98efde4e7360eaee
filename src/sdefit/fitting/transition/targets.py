"""What each step says about each output, and how much it counts.

A coefficient's target involves the step's end, which is correlated with the noise, so the features there
cannot be regressors. Instead the pilot's error on the step is added to its value at the instruments, and that
sum is regressed on the features there. Each round contracts to the instrumental-variable estimate.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from sdefit.arrays import Array, namespace
from sdefit.fitting.layout import Output
from sdefit.fitting.transition.noise import StepNoise
from sdefit.fitting.transition.residuals import Residuals
from sdefit.fitting.transition.steps import Pace, Steps
from sdefit.model.learned import LearnedSDE
from sdefit.model.roots import diagonal_of

# Shares of the mean diffusion below which no row's noise is believed. The diffusion's own rows are
# weighted by its square, so one dip in the pilot would otherwise decide the next fit.
_DRIFT_FLOOR, _DIFFUSION_FLOOR = 0.05, 0.25
_STEP_ERROR = 0.005  # of a step's squared deterministic move: what the time rule may leave in a residual


@dataclass(frozen=True, eq=False)
class Weighting:
    """The noise in one round's rows. `copies` interleaved records repeat each path's own noise."""

    pilot: LearnedSDE
    noise: StepNoise
    pace: Pace
    copies: int
    sensor_is_known: bool

    @cached_property
    def uniform(self) -> bool:
        """Whether the noise is the same everywhere, so that outputs can share their weights."""
        return not (self.noise.sensor.any() or self.pilot.diffusion_field.inputs.any())

    @cached_property
    def levels(self) -> Array:
        """Each state's squared residual per unit time, as the diffusion's rows expect it."""
        speeds = (self.pilot.drift_field(self.pilot.support) ** 2).mean(1)
        sensor = 2 * self.noise.sensor / self.pace.typical
        return np.asarray(self.noise.diffusion + sensor + _STEP_ERROR * self.pace.typical * speeds)

    @cached_property
    def leak(self) -> float:
        """The share of the carried noise's square that is in a residual's: 1/12, but 1/2 of a sensor's."""
        sensors = 2 * self.noise.sensor / (2 * self.noise.sensor + self.noise.diffusion * self.pace.typical)
        return float(np.mean((1 - sensors) / 12 + sensors / 2))

    def entry_precisions(self, pattern: Array) -> Array:
        """For an output of the diffusion, the information in each entry of the upper triangle."""
        variances = np.outer(self.levels, self.levels) * (1 + np.eye(len(pattern)))
        return np.asarray(np.triu(pattern**2) / variances)

    def precision(self, output: Output, scatter: float) -> float:
        """What turns the relative weights of an output's rows into unit noise."""
        if output.is_drift:
            return float(output.pattern @ (1 / (self.noise.diffusion * self.noise.memory))) / self.copies
        # Squared residuals often `scatter` more than a Gaussian's, and a few jumps must not pass for signal.
        return 1 / max(1 / float(self.entry_precisions(output.pattern).sum()), scatter) / self.copies


class Target(NamedTuple):
    """For each step: its relative weight, the pilot's value at the instruments, and its error on the step."""

    weight: Any
    fitted: Any
    miss: Any


class Targets:
    """The targets of one chunk of steps, in any array API library."""

    def __init__(self, weighting: Weighting, steps: Steps) -> None:
        self.weighting, self.noise, self.pilot = weighting, weighting.noise, weighting.pilot
        self.residuals = residuals = Residuals(steps, self.pilot, weighting.pace)
        self.durations, self.trust = steps.durations, residuals.trust
        self.instruments = residuals.expected_middle
        if self.noise.sensor.any():
            self.instruments = residuals.middle_from_before(
                self.noise.sensor > 0, self.noise.control_response
            )
            # A first step has no earlier state to serve as its instrument.
            self.trust = self.trust * namespace(self.trust).astype(steps.has_previous, self.trust.dtype)

    def of(self, output: Output) -> Target:
        return (
            self._drift(int(output.pattern.argmax())) if output.is_drift else self._diffusion(output.pattern)
        )

    def _drift(self, i: int) -> Target:
        noise, weight = self.noise, self.trust * self.durations
        if not self.weighting.uniform:
            sensor = (
                2 * float(noise.sensor[i] / noise.diffusion[i]) * noise.sensor_share / self.weighting.copies
            )
            weight = weight / (self._relative(i, _DRIFT_FLOOR) + sensor / self.durations)
        return Target(weight, self._drift_at_instruments[i, :], self.residuals.current[i, :] / self.durations)

    def _diffusion(self, pattern: Array) -> Target:
        precisions = self.weighting.entry_precisions(pattern)
        weight = fitted = miss = 0.0
        for i, j in np.argwhere(precisions).tolist():
            share = float(precisions[i, j] / precisions.sum()) * self.trust
            if not self.weighting.uniform:
                share = share / (self._spread(i) * self._spread(j))
            weight, share = weight + share, share / float(pattern[i, j])
            fitted = fitted + share * _entry(self._a_at_instruments, i, j)
            miss = miss + share * (self._product(i, j) / self.durations - _entry(self._a_on_step, i, j))
        return Target(weight, fitted / (weight + 1e-300), miss / (weight + 1e-300))

    def _product(self, i: int, j: int) -> Any:
        """The product of two states' residuals, less what the drift and the sensors add to it."""
        residual, carried = self.residuals.current, self.residuals.carried
        product = residual[i, :] * residual[j, :] - self.weighting.leak * carried[i, :] * carried[j, :]
        if i != j or not self.noise.sensor[i]:
            return product
        if self.weighting.sensor_is_known:
            return product - 2 * float(self.noise.sensor[i])
        return product + 2 * residual[i, :] * self.residuals.previous[i, :]

    def _relative(self, i: int, floor: float) -> Any:
        """State `i`'s diffusion here, as a multiple of its mean."""
        return (self._variances[i, :] / float(self.noise.pilot_mean[i] + 1e-300) + floor) / (1 + floor)

    def _spread(self, i: int) -> Any:
        """State `i`'s squared residual here, as a multiple of its level."""
        local = float(self.noise.diffusion[i]) * (self._relative(i, _DIFFUSION_FLOOR) - 1)
        sensor = 2 * float(self.noise.sensor[i]) * (1 / self.durations - 1 / self.weighting.pace.typical)
        return 1 + (local + sensor) / float(self.weighting.levels[i])

    @cached_property
    def _drift_at_instruments(self) -> Any:
        if self.noise.sensor.any():
            return self.pilot.drift_field(self.instruments)
        return self.residuals.drift_at_middle

    @cached_property
    def _a_at_instruments(self) -> Any:
        return self.pilot.diffusion_at(self.instruments)

    @cached_property
    def _a_on_step(self) -> Any:
        at, residuals = self.pilot.diffusion_at, self.residuals
        expected = at(residuals.expected_middle) if self.noise.sensor.any() else self._a_at_instruments
        return (expected + at(residuals.mirrored_middle)) / 2

    @cached_property
    def _variances(self) -> Any:
        return diagonal_of(self._a_at_instruments)


def _entry(a: Any, i: int, j: int) -> Any:
    return a[i, j, :] if a.ndim == 3 else a[i, :] if i == j else 0.0
