"""What each step says about each entry of the drift and the diffusion, and how much it counts.

A coefficient's target involves the step's end, which is correlated with the noise, so the features there
cannot be regressors. Instead the pilot's error on the step is added to its value at the instruments, and that
sum is regressed on the features there. Each round contracts to the instrumental-variable estimate.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from sdefit.compute.arrays import Array, namespace
from sdefit.data.steps import Steps
from sdefit.estimators.paths.loops import Loop
from sdefit.estimators.paths.noise import StepNoise
from sdefit.estimators.paths.residuals import Residuals
from sdefit.estimators.paths.steps import Pace
from sdefit.model.learned import LearnedSDE
from sdefit.model.roots import diagonal_of
from sdefit.terms.basis import Features

Entry: TypeAlias = tuple[int, ...]  # (i,) of the drift, or (i, j) of the diffusion, with i ≤ j

# Shares of the mean diffusion below which no row's noise is believed. The diffusion's own rows are
# weighted by its square, so one dip in the pilot would otherwise decide the next fit.
_DRIFT_FLOOR, _DIFFUSION_FLOOR = 0.05, 0.25
_ALIKE = 0.2  # weights that are off by this share lose about its square of the information
_STEP_ERROR = 0.005  # of a step's squared deterministic move: what the time rule may leave in a residual


@dataclass(frozen=True, eq=False)
class Weighting:
    """The noise in one round's rows. `copies` interleaved records repeat each path's own noise."""

    pilot: LearnedSDE
    noise: StepNoise
    pace: Pace
    loop: Loop
    copies: int
    sensor_is_known: bool

    @cached_property
    def _pilot_variances(self) -> Array:
        return np.asarray(diagonal_of(self.pilot.diffusion_at(self.pilot.support)) + 1e-300)

    @cached_property
    def pilot_means(self) -> Array:
        return np.asarray(self._pilot_variances.mean(1, keepdims=True))

    @cached_property
    def shared(self) -> bool:
        """Whether every state's noise rises and falls alike, so that one set of weights serves them all."""
        logs = np.log(self._pilot_variances / self.pilot_means + _DIFFUSION_FLOOR)
        return not self.noise.sensor.any() and bool((logs - logs.mean(0)).std(1).max() < _ALIKE)

    @cached_property
    def levels(self) -> Array:
        """Each state's squared residual per unit time, as the diffusion's rows expect it."""
        speeds = (self.pilot.drift_field(self.pilot.support) ** 2).mean(1)
        sensor = 2 * self.noise.sensor / self.pace.typical
        return np.asarray(self.noise.diffusion + sensor + _STEP_ERROR * self.pace.typical * speeds)

    @cached_property
    def sensor_shares(self) -> Array:
        """How much of each state's squared residual is its sensor's."""
        sensor = 2 * self.noise.sensor
        return np.asarray(sensor / (sensor + self.noise.diffusion * self.pace.typical))

    @cached_property
    def sensor_ratios(self) -> Array:
        """Each sensor's noise in a step's row, as a multiple of the noise that lasts."""
        return np.asarray(self.sensor_shares / (1 - self.sensor_shares) / self.copies)

    def leak(self, durations: Any) -> Any:
        """The share of the carried noise's square that is in a residual's: 1/12, but 1/2 of a sensor's."""
        pairs = zip(self.noise.sensor.tolist(), self.noise.diffusion.tolist(), strict=True)
        shares = sum(2 * sensor / (2 * sensor + rate * durations) for sensor, rate in pairs if sensor)
        return 1 / 12 + (1 / 2 - 1 / 12) * shares / len(self.noise.sensor)

    def precision(self, entry: Entry, scatter: float) -> float:
        """What turns the relative weights of an entry's rows into unit noise."""
        i, j = entry[0], entry[-1]
        if len(entry) == 1:
            return 1 / float(self.noise.diffusion[i] * self.noise.memory[i] * self.copies)
        # Squared residuals often `scatter` more than a Gaussian's, and a few jumps must not pass for signal.
        return 1 / (max(float(self.levels[i] * self.levels[j]) * (1 + (i == j)), scatter) * self.copies)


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
            self.instruments = residuals.middle_from_before(weighting.loop, self.noise.sensor > 0)
            # A first step has no earlier state to serve as its instrument.
            self.trust = residuals.paired_trust
        elif weighting.loop.acts_within_steps.any():
            self.instruments = residuals.middle_from_opening(weighting.loop)

    def of(self, entry: Entry) -> Target:
        return self._drift(*entry) if len(entry) == 1 else self._diffusion(*entry)

    def sensor_gain(self, entry: Entry) -> Any | None:
        """For the drift of a state with a noisy sensor, what multiplies that noise in each step's row."""
        i = entry[0]
        if len(entry) > 1 or not self.noise.sensor[i]:
            return None
        size = math.sqrt(self.noise.sensor[i] * self.weighting.precision(entry, 0))
        return size * self._sensors[i, :] ** 0.5 * self.residuals.trust / self._of_state(self._drift_noise, i)

    def changes(self, features: Features, values: Any, block: slice) -> Any:
        """How the `values` of the features have changed since the step before each in `block`.

        A reading's error enters one step with a plus and the next with a minus, so only this change
        passes it on. At a path's ends nothing cancels.
        """
        steps = self.residuals.steps[block]
        earlier = features.values(self.instruments[:, block] - (steps.start - steps.before))
        inside = self.residuals.follows[block] & ~steps.is_last
        return namespace(values).where(inside, values - earlier, values)

    def _drift(self, i: int) -> Target:
        weight = self.trust * self.durations / self._of_state(self._drift_noise, i)
        return Target(weight, self._drift_at_instruments[i, :], self.residuals.current[i, :] / self.durations)

    def _diffusion(self, i: int, j: int) -> Target:
        weight = self.trust / (self._of_state(self._spreads, i) * self._of_state(self._spreads, j))
        miss = self._product(i, j) / self.durations - _entry(self._a_on_step, i, j)
        return Target(weight, namespace(miss).zeros_like(miss) + _entry(self._a_at_instruments, i, j), miss)

    def _product(self, i: int, j: int) -> Any:
        """The product of two states' residuals, less what the drift and the sensors add to it."""
        residual, carried = self.residuals.current, self.residuals.carried
        product = residual[i, :] * residual[j, :] - self._leak * carried[i, :] * carried[j, :]
        if not (self.noise.sensor[i] and self.noise.sensor[j]):
            return product
        if i == j and self.weighting.sensor_is_known:
            return product - 2 * float(self.noise.sensor[i])
        previous = self.residuals.previous
        return product + residual[i, :] * previous[j, :] + residual[j, :] * previous[i, :]

    def _of_state(self, noise: Any, i: int) -> Any:
        return namespace(noise).mean(noise, axis=0) if self.weighting.shared else noise[i, :]

    @cached_property
    def _drift_noise(self) -> Any:
        """The noise in each state's drift rows, as a multiple of its mean. A sensor's evens it out."""
        return self._relative(_DRIFT_FLOOR / (1 - self.weighting.sensor_shares))

    @cached_property
    def _leak(self) -> Any:
        return self.weighting.leak(self.durations)

    @cached_property
    def _sensors(self) -> Any:
        return self.noise.profile.on(self.residuals)

    @cached_property
    def _spreads(self) -> Any:
        """Each state's squared residual, as a multiple of its level."""
        noise, levels, xp = self.noise, self.weighting.levels, namespace(self.durations)
        local = self._relative(np.full(len(levels), _DIFFUSION_FLOOR))
        spreads = 1 + xp.asarray((noise.diffusion / levels)[:, None]) * (local - 1)
        if not noise.sensor.any():
            return spreads
        brevity = self._sensors / self.durations - 1 / self.weighting.pace.typical
        return spreads + xp.asarray((2 * noise.sensor / levels)[:, None]) * brevity

    def _relative(self, floors: Array) -> Any:
        """Each state's diffusion, as a multiple of its mean."""
        xp, variances = namespace(self.durations), diagonal_of(self._a_at_instruments) + 1e-300
        floor = xp.asarray(floors[:, None])
        return (variances / xp.asarray(self.weighting.pilot_means) + floor) / (1 + floor)

    @cached_property
    def _drift_at_instruments(self) -> Any:
        return self.residuals.drift_at_middle if self._are_plain else self.pilot.drift_field(self.instruments)

    @property
    def _are_plain(self) -> bool:
        return self.instruments is self.residuals.expected_middle

    @cached_property
    def _a_at_instruments(self) -> Any:
        return self.pilot.diffusion_at(self.instruments)

    @cached_property
    def _a_on_step(self) -> Any:
        at, residuals = self.pilot.diffusion_at, self.residuals
        expected = self._a_at_instruments if self._are_plain else at(residuals.expected_middle)
        return (expected + at(residuals.mirrored_middle)) / 2


def _entry(a: Any, i: int, j: int) -> Any:
    return a[i, j, :] if a.ndim == 3 else a[i, :] if i == j else 0.0
