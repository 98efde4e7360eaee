"""Whether a model's errors on successive stretches of a path are independent, as they are without memory.

Sensor noise enters one step with a plus and the next with a minus, so it can hide memory at lag one. It
cancels inside a sum over a window of steps, and two windows with a step between them share none of it.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from sdefit.compute.arrays import Array
from sdefit.data.delays import acting_along
from sdefit.data.domain import split_inputs
from sdefit.data.experiment import Experiment
from sdefit.data.readings import resolution_of
from sdefit.data.steps import Steps
from sdefit.model.states import innovations
from sdefit.reporting.dynamics import Dynamics
from sdefit.reporting.pieces import sample_paths, steps_of

_SIGNIFICANT = 4.0  # standard errors
_LEAST_CORRELATION = 0.1
_LEAST_SHARE = 0.05  # of the movement; smaller errors, as on a noiseless state, are the time rule's own
_FEWEST_PAIRS = 30
_GAP = 4.0  # typical steps


@dataclass(frozen=True, eq=False)
class Echo:
    """How the summed errors of each state (n,) over a window of `length` steps repeat in the next one.

    `error` is the correlation's standard error, and `clear` says where it is both real and large.
    """

    length: int
    correlation: Array
    error: Array
    clear: Array


@dataclass(frozen=True, eq=False)
class Residuals:
    """A model's errors on steps that are in order along each path, of the measured states.

    Where states are hidden, a step alone has no error, and the filter's `innovations` (n, P) take its place.
    """

    dynamics: Dynamics
    steps: Steps
    innovations: Array | None = None

    @classmethod
    def of(cls, dynamics: Dynamics, runs: Sequence[Experiment]) -> "Residuals | None":
        """None if no path has a step."""
        model, parts = dynamics.model, sample_paths(runs)
        steps = steps_of([replace(part, control=acting_along(part, model.delays)) for part in parts])
        if steps is None or not model.n_hidden:
            return None if steps is None else cls(dynamics, steps)
        errors = steps_of([replace(part, observations=innovations(model, part)) for part in parts])
        assert errors is not None
        return cls(dynamics, steps, split_inputs(errors.end, parts[0].n_states)[1])

    def _states(self, z: Array) -> Array:
        return np.asarray(split_inputs(z, len(self.dynamics.measured.state))[1])

    @cached_property
    def step(self) -> float:
        return float(np.median(self.steps.durations))

    @cached_property
    def moves(self) -> Array:
        return self._states(self.steps.end - self.steps.start)

    @cached_property
    def errors(self) -> Array:
        """`ΔX − ∫ b dt`, (n, P), by the trapezoid rule."""
        if self.innovations is not None:
            return self.innovations
        drift = self.dynamics.drift(self.steps.start) + self.dynamics.drift(self.steps.end)
        return np.asarray(self.moves - self.steps.durations * drift / 2)

    @cached_property
    def unbroken(self) -> Array:
        """Which steps do not cross a gap in the record."""
        return np.asarray(self.steps.durations < _GAP * np.quantile(self.steps.durations, 0.8))

    @cached_property
    def resolution(self) -> Array:
        """The spacing of each state's readings, if the sensor is so coarse that they often repeat."""
        return resolution_of(self.moves)

    @cached_property
    def _place(self) -> Array:
        """How many steps came before each without a break; −1 on a step across a gap."""
        index = np.arange(len(self.steps))
        since_gap = index - np.maximum.accumulate(np.where(self.unbroken, 0, index + 1))
        return np.asarray(np.minimum(self.steps.places, since_gap))

    @cached_property
    def _totals(self) -> Array:
        return np.cumulative_sum(np.stack([self.errors, self.moves]), axis=2, include_initial=True)

    def echo(self, length: int, *, apart: int = 1) -> Echo | None:
        """Compare windows that are `apart` steps from each other; None if there are too few."""
        period = length + apart
        ends = 1 + np.flatnonzero((self._place >= period) & (self._place % period == length - 1))
        if len(ends) < _FEWEST_PAIRS:
            return None
        (late, moved), (early, _) = (
            self._totals[:, :, stop] - self._totals[:, :, stop - length] for stop in (ends, ends - period)
        )
        products = early * late
        total, error = products.sum(1), np.linalg.norm(products, axis=1)
        scale = np.linalg.norm(early, axis=1) * np.linalg.norm(late, axis=1) + 1e-300
        # A slow state's rounding error lasts for many steps, so it reaches across to the next window.
        rounding = len(ends) * self.resolution**2 / 12 * (total < 0) * apart
        least = np.maximum(_LEAST_CORRELATION * scale, _LEAST_SHARE**2 * (moved**2).sum(1))
        clear = np.abs(total) - rounding > np.maximum(_SIGNIFICANT * error, least)
        return Echo(length, total / scale, error / scale, clear)

    @cached_property
    def lag_one(self) -> Echo | None:
        return self.echo(1, apart=0)

    @cached_property
    def echoes(self) -> list[Echo]:
        """For windows of 1, 2, 4, ... steps, as far as there are enough of them."""
        echoes: list[Echo] = []
        while (echo := self.echo(2 ** len(echoes))) is not None:
            echoes.append(echo)
        return echoes

    @cached_property
    def forgetful(self) -> Array:
        """Which states' readings are nearly unrelated from one to the next, whatever the model says."""
        later = np.flatnonzero(self._place > 0)
        steps, before = self.steps[later], self.steps.start[:, later - 1]
        if len(steps) < _FEWEST_PAIRS:
            return np.zeros(len(self.moves), bool)
        last, *earlier = (x - x.mean(1)[:, None] for x in map(self._states, (steps.end, steps.start, before)))
        one, two = ((last * x).sum(1) / ((last**2).sum(1) + 1e-300) for x in earlier)
        # Sensor noise lowers both correlations alike, while fast dynamics lower the second far more.
        fades = (one < 0) | (two < one / math.e + 2 / len(steps) ** 0.5)
        return np.asarray((one < 1 / math.e) & fades & self.moves.any(1))
