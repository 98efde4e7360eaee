"""A drift's errors on steps between exact readings, by a rule that does not mistake noise for drift."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from sdefit.compute.arrays import Array
from sdefit.data.domain import TIME, split_inputs, stack_inputs
from sdefit.data.steps import Steps
from sdefit.estimators.paths.rows import gap_weight
from sdefit.estimators.rows import series_weight
from sdefit.model.field import Field


@dataclass(frozen=True, eq=False)
class Residuals:
    """Each property is (n, P) or, for inputs, (D, P), in the array API library of the steps."""

    steps: Steps
    drift: Field
    gap: float

    @cached_property
    def weight(self) -> Any:
        """It fades on gaps, and on steps that are too long for the drift."""
        return gap_weight(self.steps.durations, self.gap) * self._reach * self._reach

    @cached_property
    def expected_middle(self) -> Any:
        """The inputs halfway through each step, as forecast from its start."""
        half = self.steps.durations / 2
        return self._moved(self.steps.start, half, self._reach * half * self._drift_at_start)

    @cached_property
    def mirrored_middle(self) -> Any:
        """As far beyond the middle of a cubic through the step's ends as `expected_middle` falls short.

        The two differ by the step's noise, so together they spread as widely as the true middle does.
        """
        steps, bend = self.steps, self._drift_at_start - self._drift_at_end
        across = steps.start + steps.end - self.expected_middle
        return self._moved(across, 0.0, self._reach * steps.durations / 4 * bend)

    @cached_property
    def drift_at_middle(self) -> Any:
        return self.drift(self.expected_middle)

    @cached_property
    def values(self) -> Any:
        """`ΔX − ∫ b dt`, by Simpson's rule."""
        ends = (self._drift_at_start + self._drift_at_end) / 2
        middle = (self.drift_at_middle + self.drift(self.mirrored_middle)) / 2
        return self._moves - self.steps.durations * (ends + 2 * middle) / 3

    @cached_property
    def carried(self) -> Any:
        """`Δt J r`: how far the drift carries a step's noise, also into other states."""
        kicked = self.drift(self._moved(self.expected_middle, 0.0, self.values))
        return self._reach * self.steps.durations * (kicked - self.drift_at_middle)

    @cached_property
    def diffusion(self) -> Array:
        """The rate (n,) at which the residuals spread, but no less than rounding could give."""
        domain = self.drift.features.domain
        squares = (self.values**2 + 1e-10 * self._moves**2) @ self.weight
        least = 1e-20 * domain.scale[domain.states] ** 2 / domain.scale[TIME]
        return np.asarray(squares / (self.steps.durations @ self.weight) + least)

    def standardised(self, diffusion: Array | float) -> Array:
        return np.asarray(self.values * np.sqrt(self.weight / self.steps.durations / diffusion))

    @cached_property
    def _moves(self) -> Any:
        states = self.drift.features.domain.states
        return self.steps.end[states, :] - self.steps.start[states, :]

    @cached_property
    def _drift_at_start(self) -> Any:
        return self.drift(self.steps.start)

    @cached_property
    def _drift_at_end(self) -> Any:
        return self.drift(self.steps.end)

    @cached_property
    def _reach(self) -> Any:
        return series_weight(self.drift, self.steps.durations)

    def _moved(self, z: Any, time: Any, move: Any) -> Any:
        t, x, u = split_inputs(z, self.drift.features.domain.n_states)
        return stack_inputs(t + time, x + move, u)
