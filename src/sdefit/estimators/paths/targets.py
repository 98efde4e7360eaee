"""What a step between exact readings says about each entry of the drift and the diffusion.

A coefficient's target involves the step's end, which is correlated with the noise, so the features there
cannot be regressors. Instead the pilot's error on the step is added to its value at the forecast middle, and
that sum is regressed on the features there. Each round contracts to the instrumental-variable estimate.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from sdefit.compute.arrays import Array, namespace
from sdefit.data.steps import Steps
from sdefit.estimators.paths.residuals import Residuals
from sdefit.estimators.paths.rows import LEAST_NOISE
from sdefit.model.learned import LearnedSDE
from sdefit.model.roots import diagonal_of

Entry: TypeAlias = tuple[int, ...]  # (i,) of the drift, or (i, j) of the diffusion, with i ≤ j

_LEAST_ROOT = LEAST_NOISE**0.5  # the diffusion's own rows are weighted by its square
_ALIKE = 0.2  # weights that are off by this share lose about its square of the information
_STEP_ERROR = 0.005  # of a step's squared deterministic move: what the time rule may leave in a residual


@dataclass(frozen=True, eq=False)
class Weighting:
    """The noise in one round's rows: each state's mean `diffusion`, and its variance `inflation`."""

    pilot: LearnedSDE
    diffusion: Array
    inflation: Array
    typical_step: float
    gap: float

    @cached_property
    def _pilot_variances(self) -> Array:
        return np.asarray(diagonal_of(self.pilot.diffusion_at(self.pilot.support)) + 1e-300)

    @cached_property
    def pilot_means(self) -> Array:
        return np.asarray(self._pilot_variances.mean(1, keepdims=True))

    @cached_property
    def shared(self) -> bool:
        """Whether every state's noise rises and falls alike, so that one set of weights serves them all."""
        logs = np.log(self._pilot_variances / self.pilot_means + _LEAST_ROOT)
        return bool((logs - logs.mean(0)).std(1).max() < _ALIKE)

    @cached_property
    def levels(self) -> Array:
        """Each state's squared residual per unit time, as the diffusion's rows expect it."""
        speeds = (self.pilot.drift_field(self.pilot.support) ** 2).mean(1)
        return np.asarray(self.diffusion + _STEP_ERROR * self.typical_step * speeds)

    def precision(self, entry: Entry, scatter: float) -> float:
        """What turns the relative weights of an entry's rows into unit noise."""
        i, j = entry[0], entry[-1]
        if len(entry) == 1:
            return 1 / float(self.diffusion[i] * self.inflation[i])
        # Squared residuals often `scatter` more than a Gaussian's, and a few jumps must not pass for signal.
        return 1 / max(float(self.levels[i] * self.levels[j]) * (1 + (i == j)), scatter)


class Target(NamedTuple):
    """For each step: its relative weight, the pilot's value at the instruments, and its error on the step."""

    weight: Any
    fitted: Any
    miss: Any


class Targets:
    """The targets of one chunk of steps, in any array API library."""

    def __init__(self, weighting: Weighting, steps: Steps) -> None:
        self.weighting, self.pilot, self.durations = weighting, weighting.pilot, steps.durations
        self.residuals = Residuals(steps, self.pilot.drift_field, weighting.gap)
        self.instruments = self.residuals.expected_middle

    def of(self, entry: Entry) -> Target:
        return self._drift(*entry) if len(entry) == 1 else self._diffusion(*entry)

    def _drift(self, i: int) -> Target:
        residuals = self.residuals
        weight = residuals.weight * self.durations / self._of_state(self._drift_noise, i)
        return Target(weight, residuals.drift_at_middle[i, :], residuals.values[i, :] / self.durations)

    def _diffusion(self, i: int, j: int) -> Target:
        residual, carried, noise = self.residuals.values, self.residuals.carried, self._diffusion_noise
        weight = self.residuals.weight / (self._of_state(noise, i) * self._of_state(noise, j))
        product = residual[i, :] * residual[j, :] - carried[i, :] * carried[j, :] / 12
        miss = product / self.durations - _entry(self._a_on_step, i, j)
        return Target(weight, namespace(miss).zeros_like(miss) + _entry(self._a_at_instruments, i, j), miss)

    def _of_state(self, noise: Any, i: int) -> Any:
        return namespace(noise).mean(noise, axis=0) if self.weighting.shared else noise[i, :]

    @cached_property
    def _drift_noise(self) -> Any:
        return self._relative(LEAST_NOISE)

    @cached_property
    def _diffusion_noise(self) -> Any:
        """Each state's squared residual, as a multiple of its level."""
        shares = namespace(self.durations).asarray(self.weighting.diffusion / self.weighting.levels)
        return 1 + shares[:, None] * (self._relative(_LEAST_ROOT) - 1)

    def _relative(self, floor: float) -> Any:
        """Each state's diffusion, as a multiple of its mean."""
        means = namespace(self.durations).asarray(self.weighting.pilot_means)
        return ((diagonal_of(self._a_at_instruments) + 1e-300) / means + floor) / (1 + floor)

    @cached_property
    def _a_at_instruments(self) -> Any:
        return self.pilot.diffusion_at(self.instruments)

    @cached_property
    def _a_on_step(self) -> Any:
        return (self._a_at_instruments + self.pilot.diffusion_at(self.residuals.mirrored_middle)) / 2


def _entry(a: Any, i: int, j: int) -> Any:
    return a[i, j, :] if a.ndim == 3 else a[i, :] if i == j else 0.0
